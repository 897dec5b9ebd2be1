"""The same recipes in mergekit 0.1.5, in fp32. REGRAFT_PEER_MERGEKIT names its environment."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers as tf
import yaml

import regraft
from support import tiny

RUN = """
import json, sys, traceback
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
for output, recipe in json.load(sys.stdin).items():
    try:
        options = MergeOptions(random_seed=0, write_model_card=False, quiet=True, lora_merge_cache=output + "-lora")
        run_merge(MergeConfiguration.model_validate(recipe), output, options)
    except Exception:
        open(output + ".error", "w").write(traceback.format_exc())
"""
TWO = "models: [{model: $a, parameters: {weight: 0.6}}, {model: $b, parameters: {weight: 0.3}}]"
THREE = TWO[:-1] + ", {model: $c, parameters: {weight: -0.2}}]"
ONE, BASE = "models: [{model: $a}]", "base_model: $base"
EXACT = {
    "linear": ("linear", THREE),
    "linear, not normalised": ("linear", THREE, "parameters: {normalize: false}"),
    "slerp": ("slerp", BASE, ONE, "parameters: {t: 0.3}"),
    "nuslerp": ("nuslerp", TWO),
    "nuslerp on a base": ("nuslerp", BASE, TWO),
    "nuslerp by rows": ("nuslerp", BASE, TWO, "parameters: {nuslerp_flatten: false}"),
    "nuslerp by columns": ("nuslerp", BASE, TWO, "parameters: {nuslerp_flatten: false, nuslerp_row_wise: true}"),
    "multislerp": ("multislerp", THREE),
    "multislerp on a base": ("multislerp", BASE, THREE, "parameters: {normalize_weights: false}"),
    "karcher": ("karcher", THREE),
    "task_arithmetic": ("task_arithmetic", BASE, THREE, "parameters: {lambda: 0.8}"),
    "task_arithmetic, normalised": ("task_arithmetic", BASE, THREE, "parameters: {normalize: true}"),
    "ties": ("ties", BASE, THREE, "parameters: {density: 0.4}"),
    "ties, rescaled": ("ties", BASE, TWO, "parameters: {density: 0.4, rescale: true, normalize: false}"),
    "breadcrumbs": ("breadcrumbs", BASE, THREE, "parameters: {density: 0.6, gamma: 0.1}"),
    "breadcrumbs that do not fit": ("breadcrumbs", BASE, THREE, "parameters: {density: 0.95, gamma: 0.1}"),
    "breadcrumbs_ties": ("breadcrumbs_ties", BASE, THREE, "parameters: {density: 0.6}"),
    "dare_ties at full density": ("dare_ties", BASE, THREE),
    "model_stock": ("model_stock", BASE, THREE),
    "model_stock by rows": ("model_stock", BASE, THREE, "parameters: {filter_wise: true}"),
    "nearswap": ("nearswap", BASE, ONE, "parameters: {t: 0.005}"),
    "sce": ("sce", BASE, THREE),
    "sce, selecting": ("sce", BASE, THREE, "parameters: {select_topk: 0.3}"),
    "arcee_fusion": ("arcee_fusion", BASE, ONE),
    "ram": ("ram", BASE, THREE, "parameters: {epsilon: 0.01}"),
    "ramplus_tl": ("ramplus_tl", BASE, THREE, "parameters: {epsilon: 0.01, r: 0.3, alpha: 5}"),
    "passthrough": (
        "passthrough",
        "slices:",
        "- sources: [{model: $a, layer_range: [0, 3]}]",
        "- sources: [{model: $b, layer_range: [1, 4], parameters: {scale: [{filter: o_proj, value: [0, 1]}]}}]",
    ),
    "gradients and filters": (
        "slerp",
        BASE,
        "slices: [{sources: [{model: $base, layer_range: [0, 4]}, {model: $a, layer_range: [0, 4]}]}]",
        "parameters:",
        "  t: [{filter: self_attn, value: [0, 0.5, 0.3, 0.7, 1]}, {filter: mlp, value: [1, 0]}, {value: [0.4, 1]}]",
    ),
    "slices and precedence": (
        "ties",
        BASE,
        "slices:",
        "- sources:",
        "  - {model: $base, layer_range: [0, 3]}",
        "  - {model: $a, layer_range: [1, 4], parameters: {weight: [{filter: layers.2, value: 2}], normalize: true}}",
        "  parameters: {density: [0.3, 0.9], lambda: [{filter: layers.2, value: 0.5}]}",
        "- sources: [{model: $base, layer_range: [3, 4]}, {model: $b, layer_range: [3, 4]}]",
        "parameters: {weight: [0.2, 0.8], density: 0.5, normalize: false}",
    ),
    "an adapter": ("linear", "models: [{model: $base+$lora}, {model: $b}]", "parameters: {weight: 1}"),
    "a union of tokenizers": (
        "linear",
        "models: [{model: $a}, {model: $wider}, {model: $b}]",
        "parameters: {weight: 1}",
        "tokenizer:",
        "  pad_to_multiple_of: 8",
        "  tokens:",
        "    w5: {source: $b, force: true}",
        "    w6: {source: {kind: zero}, force: true}",
        "    <new>: {source: {kind: model_token, model: $a, token: w9}}",
    ),
}
RANDOM = {
    name: (name, BASE, TWO, "parameters: {density: 0.4}")
    for name in ("dare_linear", "dare_ties", "della", "della_linear")
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The models, and the peer's output for each recipe."""
    folder, shape = tmp_path_factory.mktemp("parity"), {"num_hidden_layers": 4, "intermediate_size": 512}
    for seed, name in enumerate(("base", "a", "b", "c", "wider")):
        size = 65 if name == "wider" else 64  # The peer gives several new tokens their ids in any order.
        model = tiny.build(vocab_size=size, **shape)
        tiny.save(model if name == "base" else tiny.disturb(tiny.disturb(model, seed=9), seed=seed), folder / name)
        tiny.save(tiny.tokenizer(size), folder / name)
    tiny.save(tiny.with_lora(tiny.load(folder / "base"), target_modules=["q_proj"]), folder / "lora")
    recipes = {str(folder / f"peer {name}"): recipe(folder, name) for name in EXACT | RANDOM}
    python = Path(os.environ["REGRAFT_PEER_MERGEKIT"]) / "bin" / "python"
    done = subprocess.run([python, "-I", "-c", RUN], input=json.dumps(recipes), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def recipe(folder, name):
    method, *lines = (EXACT | RANDOM)[name]
    return yaml.safe_load("\n".join(lines).replace("$", f"{folder}/")) | {"merge_method": method, "dtype": "float32"}


def both(folder, name, out):
    error = folder / f"peer {name}.error"
    assert not error.exists(), error.read_text()
    regraft.merge(recipe(folder, name), out)
    return tiny.tensors_in(out), tiny.tensors_in(folder / f"peer {name}")


@pytest.mark.parametrize("name", EXACT)
def test_the_same_weights(folder, name, out):
    torch.testing.assert_close(*both(folder, name, out), atol=1e-5, rtol=0)
    for field in ("num_hidden_layers", "vocab_size"):
        assert len({tiny.read_json(own / "config.json")[field] for own in (out, folder / f"peer {name}")}) == 1
    ours, theirs = (tf.AutoTokenizer.from_pretrained(own).get_vocab() for own in (out, folder / f"peer {name}"))
    assert ours == theirs


@pytest.mark.parametrize("name", RANDOM)
def test_the_same_distribution(folder, name, out):
    base, first = tiny.tensors_in(folder / "base"), tiny.tensors_in(folder / "a")
    ours, theirs, own = (
        torch.cat([(side[key] - base[key]).flatten() for key in base]) for side in (*both(folder, name, out), first)
    )
    for among in (own.abs() < own.abs().median(), own.abs() >= own.abs().median()):
        for figure in (lambda x: (x != 0).float(), torch.abs, torch.square, lambda x: x * own):
            a, b = figure(ours)[among].double(), figure(theirs)[among].double()
            assert abs(a.mean() - b.mean()) < 4 * ((a - b).var() / len(a)).sqrt()
