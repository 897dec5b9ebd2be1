"""Reading each library's files, against its formulas. tests/parity holds them against the libraries themselves."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import regraft
from regraft import RegraftError
from regraft.models.running.examples import Batch, Example
from regraft.models.running.memory import open_running
from regraft.models.running.sites import Site
from regraft.models.running.taps import find_place
from regraft.sae.arguments import open_sae
from regraft.sae.autoencoder import largest
from regraft.workspace import Workspace
from support import saes, tiny
from support.saes import jumprelu, pre, top_k

OWN = saes.weights()
X = 3 * tiny.noise(40, saes.WIDTH)
RAW = X @ OWN["W_enc"] + OWN["b_enc"]
GATE = {"b_gate": -OWN["threshold"], "b_mag": OWN["b_enc"], "r_mag": OWN["threshold"] - 0.4}
PRODUCT = pre(X) - OWN["b_enc"]
GROUPS = pre(X).view(40, 2, -1)

CASES = {
    "standard": (saes.saelens, {"architecture": "standard"}, pre(X).relu()),
    "jumprelu": (saes.saelens, {}, jumprelu(X)),
    "no subtraction": (saes.saelens, {"apply_b_dec_to_input": False}, RAW * (OWN["threshold"] < RAW)),
    "topk": (saes.saelens, {"architecture": "topk", "k": 5}, top_k(pre(X), 5)),
    "topk before version 6": (
        saes.saelens,
        {"architecture": "standard", "activation_fn_str": "topk", "activation_fn_kwargs": {"k": 3}},
        top_k(pre(X), 3),
    ),
    "topk as version 3 trains it": (
        saes.saelens,
        {"architecture": "standard", "activation_fn": "topk", "activation_fn_kwargs": {"k": 3}},
        top_k(pre(X), 3),
    ),
    "rescaled topk": (
        saes.saelens,
        {"architecture": "topk", "k": 5, "rescale_acts_by_decoder_norm": True},
        top_k(pre(X) * OWN["W_dec"].norm(dim=1), 5),
    ),
    "abstopk": (saes.saelens, {"architecture": "abstopk", "k": 4}, top_k(pre(X).abs(), 4) * pre(X).sign()),
    "gated": (
        saes.saelens,
        {"architecture": "gated", "own": saes.without(OWN, "b_enc") | GATE},
        (PRODUCT + GATE["b_gate"] > 0) * (GATE["r_mag"].exp() * PRODUCT + GATE["b_mag"]).relu(),
    ),
    "constant norm": (
        saes.saelens,
        {"normalize_activations": "constant_norm_rescale"},
        jumprelu(X * 32**0.5 / X.norm(dim=1, keepdim=True)),
    ),
    "layer norm": (
        saes.saelens,
        {"normalize_activations": "layer_norm"},
        jumprelu((X - X.mean(1, keepdim=True)) / (X.std(1, keepdim=True) + 1e-5)),
    ),
    "centred": (
        saes.saelens,
        {"metadata": {"model_from_pretrained_kwargs": {"center_writing_weights": True}}},
        jumprelu(X - X.mean(1, keepdim=True)),
    ),
    "batchtopk": (saes.dictionary_learning, {}, pre(X) * (pre(X) > 0.4)),
    "the same keys as topk": (saes.dictionary_learning, {"dict_class": "AutoEncoderTopK"}, top_k(pre(X), 2)),
    "sparsify": (saes.sparsify, {}, top_k(pre(X), 2)),
    "groupmax": (saes.sparsify, {"activation": "groupmax"}, top_k(GROUPS, 1).flatten(1)),
    "gemma scope": (saes.gemma_scope, {}, RAW * (OWN["threshold"] < RAW)),
    "compressed": (saes.gemma_scope, {"save": np.savez_compressed}, RAW * (OWN["threshold"] < RAW)),
}


@pytest.mark.parametrize("case", CASES)
def test_encoding(case, tmp_path):
    write, settings, expected = CASES[case]
    found = saes.loaded(write(tmp_path, **settings)).encode(X)
    assert (found != 0).equal(expected != 0)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_of_five_positive_pre_activations_a_topk_keeps_two(tmp_path):
    own = OWN | {"b_enc": torch.tensor([1.0, 5, 2, 4, 3, *[-1] * 43])}
    found = saes.loaded(saes.sparsify(tmp_path, own)).encode(own["b_dec"][None])
    assert found[0].tolist() == [0, 5, 0, 4, *[0] * 44]


@given(st.integers(1, 12), st.sampled_from([256, 1000, 1024]), st.booleans())
def test_the_quick_top_k_is_torchs(k, columns, with_ties):
    values = tiny.noise(7, columns).round() if with_ties else tiny.noise(7, columns)
    kept = largest(values, k)
    assert values.gather(1, kept).sort(descending=True).values.equal(values.topk(k).values)
    assert all(len(set(row)) == k for row in kept.tolist())


def test_float64_is_rounded_before_it_reaches_a_device(base, tmp_path):
    """MPS has no float64. `--device mps --simulate` refuses it too."""
    model, text = saes.model_in(base), tiny.write_rows(tmp_path / "text.jsonl", tiny.sentences(9))
    for dtype in (torch.float32, torch.float64):
        sae = saes.saelens(tmp_path / f"sae-{dtype}", {name: tensor.to(dtype) for name, tensor in OWN.items()})
        regraft.sae_scan(model, sae, tmp_path / str(dtype), text=text, maemm=True)
        execution = tiny.read_json(tmp_path / str(dtype) / "regraft.json")["execution"]
        assert "retried_on_cpu" not in execution
    single, double = (load_file(tmp_path / f"torch.float{bits}/max_acts.safetensors") for bits in (32, 64))
    assert single["max_acts"].equal(double["max_acts"])


def test_a_matrix_of_several_blocks_is_transposed(tmp_path):
    own = saes.weights(features=5000, width=300)
    assert saes.loaded(saes.saelens(tmp_path, own)).encoder.equal(own["W_enc"].T)


@pytest.mark.parametrize(
    ("write", "settings", "message"),
    [
        (saes.saelens, {"architecture": "matching_pursuit"}, "is a SAELens matching_pursuit"),
        (saes.saelens, {"architecture": "standard", "activation_fn": "tanh-relu"}, "is a SAELens tanh-relu"),
        (saes.saelens, {"architecture": "standard", "activation_fn": "topk"}, "Its k is None"),
        (saes.saelens, {"activation_fn_str": "topk"}, "is a SAELens jumprelu with the activation topk"),
        (saes.saelens, {"own": OWN | {"W_skip": torch.eye(32)}}, "is a transcoder"),
        (saes.saelens, {"own": OWN | {"gain": torch.ones(3)}}, "further tensors gain"),
        (saes.saelens, {"d_sae": 50}, "has d_sae 50; its tensors have 48 features"),
        (saes.saelens, {"own": OWN | {"b_dec": torch.ones(31)}}, r"b_dec has the shape \[31\]"),
        (saes.dictionary_learning, {"dict_class": "CrossCoder"}, "is a dictionary_learning CrossCoder"),
        (saes.sparsify, {"transcode": True}, "is a sparsify transcoder"),
        (saes.sparsify, {"k": 99}, "Its k is 99"),
    ],
)
def test_what_is_not_read_is_refused_by_name(write, settings, message, tmp_path):
    with pytest.raises(RegraftError, match=message):
        open_sae(write(tmp_path, **settings))


def test_the_files_say_where_an_sae_reads(tmp_path):
    def site(folder):
        return open_sae(folder).layout.site

    assert site(saes.saelens(tmp_path / "a", hook="blocks.3.hook_mlp_out")) == Site(role="mlp_out", block=3)
    assert site(saes.dictionary_learning(tmp_path / "b")) == Site(role="resid_post", block=0)
    assert site(saes.sparsify(tmp_path / "layers.1.mlp")) == Site("layers.1.mlp")
    folder = saes.gemma_scope(tmp_path / "gemma-scope-2b-pt-att" / "layer_12" / "width_16k")
    assert site(folder) == Site(role="attn_heads", block=12)
    (folder / "config.json").write_text(json.dumps({"hf_hook_point_in": "model.layers.4.output"}))
    assert site(folder) == Site("model.layers.4.output")
    assert site(saes.dictionary_learning(tmp_path / "bare", dict_class=None)) is None


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3"])
def test_the_parts_of_a_block_add_up(family, tmp_path):
    folder = tiny.save(tiny.build(family), tmp_path)
    batch = Batch(tuple(Example({"input_ids": ids}) for ids in tiny.IDS["input_ids"].tolist()))

    def read(role, block=1):
        with Workspace("test", {}) as work:
            checkpoint = work.load(work.open_model("model", folder))
            (model,) = open_running(work.runner, work.classes, [checkpoint], tokens=0, whole=role != "resid_pre")
            tap = model.tap(find_place(model.architecture.model, Site(role=role, block=block), "m"))
            return next(tap.read([batch]))

    assert read("resid_pre").equal(read("resid_post", 0))
    torch.testing.assert_close(read("resid_pre") + read("attn_out"), read("resid_mid"))
    torch.testing.assert_close(read("resid_mid") + read("mlp_out"), read("resid_post"))


def test_only_the_path_is_downloaded_from_the_hub(hub, out):
    for layer in ("layer_0", "layer_1"):
        saes.dictionary_learning(hub.remote / layer)
        saes.max_acts(hub.remote / layer / "acts.pt")
    tokenizer = {path.name for path in saes.model_in(hub.remote).glob("*.json")} - {"generation_config.json"}
    assert regraft.sae_bank("org/name:layer_1/ae.pt", "org/name:layer_1/acts.pt", out, tokenizer="org/name").rows
    assert hub.downloaded == {"layer_1/ae.pt", "layer_1/config.json", "layer_1/acts.pt", *tokenizer}


def test_an_sae_in_a_dataset_repository(hub):
    hub.kind = "dataset"
    saes.sparsify(hub.remote / "layers.3")
    assert open_sae("org/name:layers.3").layout.site == Site("layers.3")
