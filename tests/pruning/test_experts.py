"""`prune --experts`, judged by stock transformers."""

from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from regraft import RegraftError
from regraft.engine import progress
from regraft.pruning import expert_search
from support import pruned, tiny
from support.fits import watch_splits
from support.pruned import model_of, prune
from support.texts import saved

EIGHT = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DEEPSEEK = EIGHT | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
DEEPSEEK |= {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
DEEPSEEK |= {"num_key_value_heads": 4}
MODELS = {
    "MixtralForCausalLM": {"num_local_experts": 8},
    "GptOssForCausalLM": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "GraniteMoeForCausalLM": {"num_local_experts": 8},
    # Its head is as wide as the experts are many, which must not make its norms look like theirs.
    "Qwen3MoeForCausalLM": EIGHT | {"num_experts": 8},
    "DeepseekV3ForCausalLM": DEEPSEEK,
    "Gemma4ForCausalLM": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16}
    | {"hidden_size_per_layer_input": 0, "global_head_dim": 8},
    "Llama4ForCausalLM": {"num_local_experts": 8, "intermediate_size_mlp": 48},
}


@pytest.mark.parametrize("class_name", MODELS)
def test_all_that_has_an_entry_for_each_expert_follows(class_name, tmp_path, out, monkeypatch):
    pruned.without_repair(monkeypatch)
    whole = model_of(class_name, **MODELS[class_name])
    for name, buffer in whole.named_buffers():
        if "correction_bias" in name:
            buffer += 0.05 * tiny.noise(8)
    result = prune(saved(whole, tmp_path / "whole"), out, experts="75%")
    output = tiny.load(out)
    assert {len(kept) for kept in result.experts.by_layer.values()} == {6}
    assert any(kept != list(range(6)) for kept in result.experts.by_layer.values())
    torch.testing.assert_close(
        output.state_dict(), pruned.with_experts(whole, output, result.experts.by_layer).state_dict(), atol=0, rtol=0
    )
    assert tiny.outputs(output).isfinite().all()
    if class_name == "DeepseekV3ForCausalLM":
        assert [sum(expert < 4 for expert in kept) for kept in result.experts.by_layer.values()] == [3]


def test_one_bar_covers_the_choice_and_the_repair(tmp_path, out, monkeypatch):
    bars, shown = [], []

    def track_time(_, seconds):
        bars.append(seconds)
        return nullcontext(lambda *state: shown.append(state))

    monkeypatch.setattr(progress.Display, "track_time", track_time)
    prune(saved(model_of("MixtralForCausalLM", num_local_experts=8), tmp_path / "whole"), out, experts="75%")
    titles, done = zip(*shown, strict=True)
    assert [title[:11] for title in dict.fromkeys(titles) if "Step" in title] == [f"Step {n} of 5" for n in range(1, 6)]
    assert len(bars) == 1
    assert all(earlier <= later * (1 + 1e-9) for earlier, later in pairwise([*done, *bars]))


def test_the_scores_are_those_of_their_formulas_and_the_best_on_validation_text_is_taken(tmp_path, out, monkeypatch):
    pruned.without_repair(monkeypatch)
    splits, found, saliencies = watch_splits(monkeypatch), {}, expert_search.saliencies
    monkeypatch.setattr(expert_search, "saliencies", lambda *given: found.update(saliencies(*given)) or found)
    whole = model_of("MixtralForCausalLM", num_local_experts=8)
    result = prune(saved(whole, tmp_path / "whole"), out, experts=5)

    layer, calls, streams = whole.model.layers[1], [], []
    layer.register_forward_pre_hook(lambda _, given: streams.append(given[0][0].norm(dim=1)))
    with torch.no_grad(), layer.mlp.experts.register_forward_pre_hook(lambda _, given: calls.append(given)):
        for example in splits[0].training:
            whole(torch.tensor([example.ids["input_ids"]]))
    states, chosen, gates = map(torch.cat, zip(*calls, strict=True))
    sizes = torch.stack([layer.mlp.experts(states, chosen, gates * (chosen == n)).norm(dim=1) for n in range(8)])
    shares = sizes / torch.cat(streams)
    wanted = {"reap": sizes.sum(1) / (sizes > 0).sum(1), "sum": sizes.mean(1), "power 3": (shares**3).mean(1)}
    for way, scores in wanted.items():
        torch.testing.assert_close(found[way]["model.layers.1"].float(), scores, atol=0, rtol=1e-4)
    best = min(result.experts.tried, key=result.experts.tried.get)
    assert result.experts.by_layer["model.layers.1"] == sorted(found[best]["model.layers.1"].topk(5).indices.tolist())


def test_separate_experts_that_no_text_reaches_go_at_no_cost(tmp_path, out, monkeypatch):
    pruned.without_repair(monkeypatch)
    settings = {"num_experts": 4, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "router_bias": True}
    whole = tiny.build("t5", class_name="SwitchTransformersForConditionalGeneration", num_decoder_layers=2, **settings)
    for name, bias in whole.named_parameters():
        if name.endswith("router.classifier.bias"):
            bias.data[1] = -1e4
    result = prune(saved(whole, tmp_path / "whole"), out, experts=3)
    assert list(result.experts.by_layer.values()) == [[0, 2, 3]] * 2
    tiny.assert_same_outputs(tiny.load(out), whole, "t5")


def test_gates_that_grow_when_experts_go_are_scaled_back(tmp_path, out):
    """Each router is flat, so every gate is 1/8 before and 1/4 after, and the experts are alike."""
    whole = model_of("OlmoeForCausalLM", num_experts=8, num_experts_per_tok=2, norm_topk_prob=False)
    for layer in whole.model.layers:
        layer.mlp.gate.weight.data *= 1e-4
        for stack in layer.mlp.experts.parameters():
            stack.data = stack.data[:1].repeat(8, 1, 1)
    cut, scaled, *_ = prune(saved(whole, tmp_path / "whole"), out, experts=4).fit.steps
    assert scaled.name == "gates" and scaled.divergence < 1e-4 * cut.divergence
    torch.testing.assert_close(tiny.outputs(tiny.load(out)), tiny.outputs(whole), atol=1e-3, rtol=0)


def test_a_draft_layer_follows_the_experts_and_the_layers(tmp_path, out, monkeypatch):
    pruned.without_repair(monkeypatch)
    folder = saved(model_of("DeepseekV3ForCausalLM", **DEEPSEEK, num_hidden_layers=4), tmp_path / "whole")
    tiny.edit_json(folder / "config.json", num_hidden_layers=3, num_nextn_predict_layers=1)
    result = prune(folder, out, experts=4, layers=2)
    before, after, kept = tiny.tensors_in(folder), tiny.tensors_in(out), result.experts.by_layer["model.layers.1"]
    assert after["model.layers.2.mlp.gate.weight"].equal(before["model.layers.3.mlp.gate.weight"][kept])
    assert after["model.layers.2.mlp.gate.e_score_correction_bias"].shape == (4,)
    name = "model.layers.{}.mlp.experts.{}.up_proj.weight"
    assert after[name.format(2, 3)].equal(before[name.format(3, kept[3])])
    assert name.format(2, 4) not in after
    assert any("draft head" in note for note in result.notes)
    tiny.load(out)


def test_fp8_experts_are_copied_and_the_spared_modules_renumbered(tmp_path, out):
    def to_fp8(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[f"{name}_scale_inv"] = tensors[name].abs().max().view(1, 1) / 400
            tensors[name] = (tensors[name] / tensors[f"{name}_scale_inv"]).to(torch.float8_e4m3fn)

    folder = saved(model_of("Qwen3MoeForCausalLM", **EIGHT, num_experts=8, num_hidden_layers=3), tmp_path / "whole")
    tiny.edit_tensors(folder, to_fp8)
    spared = ["lm_head", *(f"model.layers.{layer}.self_attn" for layer in range(3))]
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": spared}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    result = prune(folder, out, experts=4, layers=2)
    before, after = tiny.bits_in(folder), tiny.bits_in(out)
    (layer,) = {0, 1, 2} - {*result.layers.dropped, min({0, 1, 2} - {*result.layers.dropped})}
    name = "model:model.layers.{}.mlp.experts.{}.down_proj.{}"
    for new, old in enumerate(result.experts.by_layer["model.layers.1"]):
        for part in ("weight", "weight_scale_inv"):
            assert after[name.format(1, new, part)] == before[name.format(layer, old, part)]
    assert tiny.read_json(out / "config.json")["quantization_config"] == settings | {
        "modules_to_not_convert": spared[:3]
    }
    assert result.fit.changed and not any("Dequantized" in note for note in result.notes)


def test_stacks_of_mxfp4_blocks_are_cut_without_decoding(tmp_path, out, monkeypatch):
    def to_mxfp4(tensors):
        generator = torch.Generator().manual_seed(0)
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 123, shape, generator=generator, dtype=torch.uint8)

    pruned.without_repair(monkeypatch)
    whole = model_of("GptOssForCausalLM", **MODELS["GptOssForCausalLM"], intermediate_size=32)
    folder = saved(whole, tmp_path / "whole")
    tiny.edit_tensors(folder, to_mxfp4)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    kept = prune(folder, out, experts=5).experts.by_layer["model.layers.1"]
    before, after = (load_file(one / "model.safetensors") for one in (folder, out))
    assert before.keys() == after.keys()
    for name in (name for name in before if name.startswith("model.layers.1.mlp.")):
        assert after[name].equal(before[name][kept])


@pytest.mark.parametrize(
    ("class_name", "experts", "message"),
    [
        ("LlamaForCausalLM", 2, "is dense: it has no experts"),
        ("MixtralForCausalLM", 9, "Keep 2 to 8"),
        ("MixtralForCausalLM", 1, "a token uses 2. Keep 2 to 8"),
        ("MixtralForCausalLM", "150%", "Keep 2 to 8"),
        ("DeepseekV3ForCausalLM", 5, "in 2 groups that must stay equal.*Keep 4, 6 or 8"),
    ],
)
def test_what_cannot_be_kept_is_refused_with_what_can(class_name, experts, message, tmp_path, out):
    with pytest.raises(RegraftError, match=message):
        prune(saved(model_of(class_name, **MODELS.get(class_name, {})), tmp_path / "whole"), out, experts=experts)
    assert not out.exists()
