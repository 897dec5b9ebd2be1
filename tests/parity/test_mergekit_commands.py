"""The same files in mergekit-multi, mergekit-pytorch and mergekit-moe 0.1.5, in fp32."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import regraft
from support import tiny

RUN = """
import json, sys
from importlib.metadata import entry_points
for name, *arguments in json.load(sys.stdin):
    entry_points(group="console_scripts")[name].load().main(arguments, standalone_mode=False)
"""
STAGES = """
merge_method: slerp
base_model: sparse
models: [{model: mean}]
parameters: {t: [0.2, 0.7]}
dtype: float32
---
name: sparse
merge_method: ties
base_model: $llama0
models: [{model: mean}, {model: $llama2}]
parameters: {weight: 0.6, density: 0.4}
dtype: float32
---
name: mean
merge_method: linear
models: [{model: $llama1, parameters: {weight: 2}}, {model: $llama2, parameters: {weight: 1}}]
dtype: float32
"""
BARE = """
merge_method: ties
base_model: $0.safetensors
models: [{model: $1.safetensors, parameters: {weight: 0.6}}, {model: $2.pt, parameters: {weight: 0.3}}]
parameters: {density: 0.5}
"""
EXPERTS = """
base_model: $KIND0
dtype: float32
experts:
  - {source_model: $KIND1, positive_prompts: [w4 w5 w6, w7 w8 w9], negative_prompts: [w44 w45 w46]}
  - {source_model: $KIND2, positive_prompts: [w24 w25 w26], residual_scale: 0.5}
"""
SHARED = "shared_experts: [{source_model: $KIND0, positive_prompts: [w30 w31], residual_scale: 0.25}]"
MIXTURES = {
    **{mode: ("llama", f"gate_mode: {mode}") for mode in ("hidden", "hidden_avg", "cheap_embed")},
    "qwen2": ("qwen2", f"gate_mode: cheap_embed\n{SHARED}"),
    "llama as qwen": ("llama", f"gate_mode: hidden\narchitecture: qwen\n{SHARED}"),
    "qwen3": ("qwen3", "gate_mode: hidden\nexperts_per_token: 1"),
}
RECIPES = {"stages": STAGES, "bare": BARE}
RECIPES |= {name: (EXPERTS + more).replace("KIND", kind) for name, (kind, more) in MIXTURES.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The models, each recipe, and the peer's output for it."""
    folder = tmp_path_factory.mktemp("commands")
    for seed in range(3):
        for kind in ("llama", "qwen2", "qwen3"):
            model = tiny.disturb(tiny.build(class_name=f"{kind.title()}ForCausalLM"), seed=seed)
            tiny.save(tiny.tokenizer(), tiny.save(model, folder / f"{kind}{seed}"))
        tensors = {f"unet.{name}": tensor for name, tensor in model.state_dict().items()}
        save_file(tensors, folder / f"{seed}.safetensors")
        torch.save(tensors, folder / f"{seed}.pt")
    for name, recipe in RECIPES.items():
        (folder / f"{name}.yaml").write_text(recipe.replace("$", f"{folder}/"))
    between = str(folder / "between")  # mergekit would look a relative path up on the Hub.
    commands = [
        ["mergekit-multi", "stages.yaml", "--out-path", "peer stages", "--intermediate-dir", between],
        ["mergekit-pytorch", "bare.yaml", "peer bare"],
        *(["mergekit-moe", f"{name}.yaml", f"peer {name}"] for name in MIXTURES),
    ]
    python = Path(os.environ["REGRAFT_PEER_MERGEKIT"]).absolute() / "bin" / "python"
    done = subprocess.run(
        [python, "-I", "-c", RUN], input=json.dumps(commands), capture_output=True, text=True, cwd=folder
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.mark.parametrize("name", ["stages", "bare"])
def test_the_same_merge(folder, name, out):
    regraft.merge(folder / f"{name}.yaml", out)
    assert tiny.tensors_in(out)
    torch.testing.assert_close(tiny.tensors_in(out), tiny.tensors_in(folder / f"peer {name}"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", MIXTURES)
def test_the_same_mixture(folder, name, out):
    regraft.moe(folder / f"{name}.yaml", out)
    ours, theirs = tiny.load(out), tiny.load(folder / f"peer {name}")
    assert type(ours) is type(theirs)
    assert ours.config.num_experts_per_tok == theirs.config.num_experts_per_tok
    experts = [tiny.load(folder / f"{MIXTURES[name][0]}{seed}").state_dict() for seed in (1, 2)]
    for key, tensor in theirs.state_dict().items():
        if key in experts[0]:  # The peer drops the experts' changes to these.
            torch.testing.assert_close(ours.state_dict()[key], (experts[0][key] + experts[1][key]) / 2)
            continue
        # The peer runs the prompts in bf16.
        tolerance = 0.01 if key.endswith("gate.weight") else 0
        torch.testing.assert_close(
            ours.state_dict()[key], tensor, atol=tolerance, rtol=0, msg=lambda m, key=key: f"{key}: {m}"
        )
