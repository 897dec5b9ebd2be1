"""Rounding: the encoders, error feedback, budgets, and the outputs for vLLM and transformers."""

import itertools
import json
import random

import pytest
import torch
import transformers as tf

import regraft
from regraft import RegraftError
from regraft.fitting.gptq import gptq_quantize
from regraft.quantizing import aims, rounding, row_jobs
from regraft.quantizing.allocation import allocate
from support import ggufs, tiny, vocabs
from support.cli import run
from support.fits import stock_kl, watch_splits
from support.weights import WIDE


@pytest.fixture
def model(tmp_path):
    return ggufs.save(ggufs.build("llama3"), tmp_path / "model")


@pytest.fixture
def text(tmp_path):
    chooser = random.Random(0)
    return tiny.write_rows(
        tmp_path / "text.jsonl", [" ".join(chooser.choices(vocabs.OLD_WORDS, k=40)) for _ in range(40)]
    )


def divergence(reference, other, ids):
    with torch.no_grad():
        wanted, given = (side(ids).logits.float().log_softmax(-1) for side in (reference, other))
    return (wanted.exp() * (wanted - given)).sum(-1).mean().item()


def test_the_receipt_has_the_error_of_the_values_as_saved(tmp_path, out):
    folder = ggufs.save(ggufs.build("mistral", **WIDE, num_hidden_layers=3), tmp_path / "model")
    regraft.quantize(folder, tmp_path / "whole", to="F32")
    result = regraft.quantize(folder, out, to="Q4_K_M")
    (_, types, rounded), whole = ggufs.read(out), ggufs.read(tmp_path / "whole")[2]
    assert {name for name, kind in types.items() if kind == "Q6_K"} == {
        "output.weight",
        "blk.2.attn_v.weight",
        "blk.2.ffn_down.weight",
    }
    assert (types["blk.0.attn_output.weight"], types["blk.0.attn_q.weight"]) == ("Q5_0", "Q4_K")
    for tensor in result.tensors:
        assert tensor.error == pytest.approx(
            ((rounded[tensor.name] - whole[tensor.name]).norm() / whole[tensor.name].norm()).item(), rel=1e-3
        )
    assert result.size == sum(path.stat().st_size for path in out.iterdir() if path.name != "regraft.json")


@pytest.mark.parametrize("with_text", [False, True])
def test_the_bytes_do_not_depend_on_the_workers(model, text, tmp_path, with_text):
    for workers in (1, 3):
        fitting = {"text": text, "max_tokens": 1000} if with_text else {}
        regraft.quantize(model, tmp_path / str(workers), to="Q4_0", workers=workers, **fitting)
    assert (tmp_path / "1/model.gguf").read_bytes() == (tmp_path / "3/model.gguf").read_bytes()


def test_a_dry_run_gives_the_size(model, out):
    planned = regraft.quantize(model, out, to="Q5_K_M", text="self", dry_run=True)
    assert not out.exists()
    assert planned.files[0].size == regraft.quantize(model, out, to="Q5_K_M").files[0].size
    assert regraft.quantize(model, out, to="Q5_K_M", dry_run=True, overwrite=True).size == regraft.verify(out).size


@pytest.mark.parametrize(
    ("to", "value"), [("F16", 2e5), ("Q4_0", 1e7), ("Q8_0", 1e30), ("Q5_K_M", -1e30), ("Q4_0", torch.nan)]
)
def test_values_that_a_type_cannot_hold(model, out, to, value):
    tiny.edit_tensors(model, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3, 3].fill_(value))
    with pytest.raises(RegraftError, match=r"blk\.1\.ffn_up\.weight reaches|up_proj\.weight .* NaN"):
        regraft.quantize(model, out, to=to)
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what to write"),
        ({"to": "IQ1_S"}, "must be one of IQ2_XXS"),
        ({"to": "fp8", "budget": "1GB"}, "does not go with --to fp8"),
        ({"to": "w4a16", "like": "a.gguf"}, "does not go with --to w4a16"),
        ({"to": "Q8_0", "base_as": "nf4"}, r"model\+ADAPTER"),
        ({"budget": "10KB"}, r"needs --budget \d+(\.\d)?KB"),
    ],
)
def test_options_that_make_no_sense(model, out, options, message):
    with pytest.raises(RegraftError, match=message):
        regraft.quantize(model, out, **options)


class TestText:
    @pytest.mark.parametrize("name", ["llama3", "mixtral", "gpt2"])
    def test_the_fit_is_closer_on_other_text(self, name, text, tmp_path):
        original = ggufs.build(name, initializer_range=0.1)
        for matrix in (parameter for parameter in original.parameters() if parameter.ndim > 1):
            matrix.data *= torch.logspace(-1, 0.3, matrix.shape[-2])[:, None]  # Trained layers' inputs are uneven too.
        folder, divergences = ggufs.save(original, tmp_path / "model"), []
        ids = torch.tensor(vocabs.byte_level()(" " + " ".join(vocabs.OLD_WORDS * 8)).input_ids).view(12, -1)
        for options in ({}, {"text": text, "no_self": True}):
            result = regraft.quantize(folder, tmp_path / "out", to="Q4_0", overwrite=True, **options)
            regraft.merge([tmp_path / "out"], tmp_path / "back", method="passthrough", overwrite=True)
            divergences.append(divergence(original, tiny.load(tmp_path / "back"), ids))
        assert divergences[1] < 0.85 * divergences[0]
        assert result.fit.final.name == "gptq"
        assert all(tensor.error for tensor in result.tensors if tensor.type != "F32")

    @pytest.mark.parametrize("name", ["llama3", "gpt2"])
    def test_gradients_follow_their_rows_into_the_file(self, name, text, tmp_path, out, monkeypatch):
        """Where a dimension of the queries and keys is zero, so are its gradients. A Llama's rows are reordered."""
        original, seen, in_turns = ggufs.build(name), [], row_jobs.in_turns
        half = original.config.hidden_size // original.config.num_attention_heads // 2
        for key, parameter in original.named_parameters():
            if "q_proj" in key or "k_proj" in key:
                parameter.data[1::half] = 0
            elif "c_attn" in key:
                parameter.data[..., 1 : 2 * original.config.hidden_size : half] = 0
        monkeypatch.setattr(row_jobs, "in_turns", lambda *given: seen.append(given) or in_turns(*given))
        regraft.quantize(ggufs.save(original, tmp_path / "model"), out, to="Q4_0", text=text, no_self=True)
        assert len(seen) == original.config.num_hidden_layers * (1 if name == "gpt2" else 2)
        for weights, gradients, _ in seen:
            assert not weights.any(1).all()
            assert (weights.any(1) == gradients.any(1)).all()

    @pytest.mark.parametrize("adds_start", [False, True])
    def test_a_text_may_begin_as_its_tokenizer_begins_it(self, adds_start, text, tmp_path, monkeypatch):
        """The first position has an embedding unlike the others', and there the start token hides its own."""
        original, divergences = ggufs.build("gpt2", initializer_range=0.1), []
        tokenizer = vocabs.donors(vocabs.OLD_WORDS) if adds_start else vocabs.byte_level()
        embedding, places = original.transformer.wte.weight.data, original.transformer.wpe.weight.data
        places[0] = 3 * places[0]
        embedding[tokenizer.bos_token_id] -= places[0]
        folder = ggufs.save(original, tmp_path / "model", tokenizer)
        ids = torch.tensor([tokenizer(f" {word}").input_ids[:1] for word in vocabs.OLD_WORDS])
        for first_tokens in (rounding.first_tokens, lambda _: []):
            monkeypatch.setattr(rounding, "first_tokens", first_tokens)
            regraft.quantize(folder, tmp_path / "out", to="Q4_0", text=text, no_self=True, overwrite=True)
            divergences.append(
                divergence(original, tiny.load(ggufs.read_back(tmp_path / "out", tmp_path / "back")), ids)
            )
        assert divergences[0] == divergences[1] if adds_start else divergences[0] < 0.7 * divergences[1]

    def test_a_large_matrix_is_aimed_in_pieces(self, model, text, tmp_path, out, monkeypatch):
        regraft.quantize(model, tmp_path / "whole", to="Q4_0", text=text, no_self=True)
        monkeypatch.setattr(aims, "_CHUNK_ELEMENTS", 2048)
        regraft.quantize(model, out, to="Q4_0", text=text, no_self=True)
        torch.testing.assert_close(ggufs.read(out)[2], ggufs.read(tmp_path / "whole")[2])

    def test_a_fit_that_does_worse_is_not_kept(self, model, text, tmp_path, out, monkeypatch):
        monkeypatch.setattr(row_jobs, "gptq_quantize", lambda weights, **more: gptq_quantize(0.7 * weights, **more))
        result = regraft.quantize(model, out, to="Q5_0", text=text, no_self=True)
        assert [step.kept for step in result.fit.steps] == [True, False]
        assert result.tensors == regraft.quantize(model, tmp_path / "plain", to="Q5_0").tensors
        assert (out / "model.gguf").read_bytes() == (tmp_path / "plain/model.gguf").read_bytes()

    def test_the_model_can_write_its_own(self, model, out):
        assert (
            "its own text"
            in run("quantize", model, "--to", "q4_0", "--text", "self", "--max-tokens", 900, "-o", out).stdout
        )


class TestBudget:
    def test_bytes_go_where_they_matter(self, text, tmp_path, out):
        original = ggufs.build("llama3")
        original.model.layers[0].mlp.down_proj.weight.data *= 1e-3
        folder = ggufs.save(original, tmp_path / "model")
        fixed = regraft.quantize(folder, tmp_path / "fixed", to="Q5_0", text=text, no_self=True)
        result = regraft.quantize(folder, out, budget=fixed.files[0].size, text=text, no_self=True)
        assert 0.97 * fixed.files[0].size < result.files[0].size <= fixed.files[0].size
        assert result.fit.final.divergence < fixed.fit.final.divergence
        sizes = {tensor.name: tensor.size for tensor in result.tensors}
        assert sizes["blk.0.ffn_down.weight"] < sizes["blk.1.ffn_down.weight"]

    def test_types_that_do_worse_give_way_to_the_plain_mix_of_that_size(self, model, text, tmp_path, out, monkeypatch):
        fixed = regraft.quantize(model, tmp_path / "fixed", to="Q8_0")
        monkeypatch.setattr("regraft.quantizing.allocation.allocate", lambda options, _: dict.fromkeys(options, 0))
        result = regraft.quantize(model, out, budget=fixed.files[0].size + 2000, text=text, no_self=True)
        assert [tensor.type for tensor in result.tensors] == [tensor.type for tensor in fixed.tensors]

    def test_the_allocation_is_the_best_one(self):
        options = {
            name: [(bits, weight * 4.0**-bits) for bits in (4, 5, 6)]
            for name, weight in zip("abcd", (1, 3, 20, 90), strict=True)
        }
        for spare in range(9):
            fitting = [
                picks for picks in itertools.product(*options.values()) if sum(size for size, _ in picks) <= 16 + spare
            ]
            chosen = [options[name][index] for name, index in allocate(options, spare).items()]
            assert tuple(chosen) == min(fitting, key=lambda picks: sum(cost for _, cost in picks))


class TestChangesToDequantizedWeights:
    def adapter(self, folder, alpha):
        return tiny.save(tiny.with_lora(ggufs.build("llama3"), target_modules=["q_proj"], lora_alpha=alpha), folder)

    def test_a_small_change_widens_its_tensors_and_the_rest_are_copied(self, model, tmp_path, out):
        regraft.quantize(model, tmp_path / "coded", to="Q4_0")
        stack = f"{tmp_path / 'coded'}+{self.adapter(tmp_path / 'adapter', 0.5)}"
        result = regraft.quantize(stack, out, to="Q4_0")
        assert "of the change to 2 tensors would survive" in result.warnings[-1]
        regraft.quantize(stack, tmp_path / "whole", to="F32")
        old, new, wanted = (ggufs.read(tmp_path / name)[2] for name in ("coded", "out", "whole"))
        for tensor in result.tensors:
            change, kept = (side[tensor.name] - old[tensor.name] for side in (wanted, new))
            if "attn_q" in tensor.name:
                assert tensor.type != "Q4_0"
                assert (kept * change).sum() / change.square().sum() == pytest.approx(1, abs=0.15)
            else:
                assert not kept.any()

    def test_a_large_one_does_not(self, model, tmp_path, out):
        regraft.quantize(model, tmp_path / "coded", to="Q8_0")
        result = regraft.quantize(f"{tmp_path / 'coded'}+{self.adapter(tmp_path / 'adapter', 8)}", out, to="Q8_0")
        assert [(tensor.type, round(tensor.surviving, 1)) for tensor in result.tensors if tensor.surviving] == [
            ("Q8_0", 1)
        ] * 2

    def test_where_there_is_no_wider_type_it_is_refused(self, model, tmp_path, out):
        regraft.quantize(model, tmp_path / "coded", to="w4a16")
        with pytest.raises(RegraftError, match="Add the change to the unquantized weights"):
            regraft.quantize(f"{tmp_path / 'coded'}+{self.adapter(tmp_path / 'adapter', 0.2)}", out, to="w4a16")

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    @pytest.mark.parametrize("found_by", ["--base", "the receipt", "the values"])
    def test_a_model_that_was_merged_earlier(self, found_by, dtype, model, tmp_path, out):
        coded, merged = tmp_path / "coded", tmp_path / "merged"
        regraft.quantize(model, coded, to="Q4_0")
        regraft.apply(coded, self.adapter(tmp_path / "adapter", 1), merged, dtype=dtype)
        regraft.quantize(merged, tmp_path / "whole", to="F32")
        old, wanted = ggufs.read(coded)[2], ggufs.read(tmp_path / "whole")[2]
        if found_by == "the values":  # Another file has taken the place of the one in the receipt.
            regraft.quantize(model, coded, to="Q8_0", overwrite=True)
        result = regraft.quantize(merged, out, to="Q4_0", base=coded if found_by == "--base" else None)
        assert ("By its values" in result.warnings[-1]) == (found_by == "the values")
        _, types, new = ggufs.read(out)
        queries = [f"blk.{layer}.attn_q.weight" for layer in range(2)]
        assert [name for name in types if "blk" in name and types[name] not in ("Q4_0", "F32")] == queries
        for name in queries:
            change, kept = wanted[name] - old[name], new[name] - old[name]
            assert (kept * change).sum() / change.square().sum() == pytest.approx(1, abs=0.15)

    @pytest.mark.parametrize("to", ["Q4_0", "Q4_K_M", "w4a16", "fp8"])
    def test_dequantized_and_pruned_weights_are_no_change(self, to, tmp_path, out):
        original = ggufs.build("llama3", **WIDE, num_hidden_layers=1)
        regraft.quantize(ggufs.save(original, tmp_path / "model"), tmp_path / "coded", to="Q4_0")
        regraft.merge([tmp_path / "coded"], tmp_path / "back", method="passthrough", dtype="bfloat16")
        (tmp_path / "back/regraft.json").unlink()
        tiny.edit_tensors(tmp_path / "model", lambda own: [own[key][..., ::2].zero_() for key in own])
        for folder in ("back", "model"):
            assert regraft.quantize(tmp_path / folder, out, to=to, dry_run=True).warnings == []

    def test_a_base_that_is_not_quantized_has_no_use(self, model, out):
        with pytest.raises(RegraftError, match="no use without --like"):
            regraft.quantize(model, out, to="Q4_0", base=model)

    def test_a_recipe_is_measured_from_its_quantized_parent(self, model, tmp_path, out):
        regraft.quantize(model, tmp_path / "coded", to="Q4_0")
        parents = [
            {"model": str(parent), "parameters": {"weight": weight}}
            for parent, weight in ((tmp_path / "coded", 0.5), (model, 0.5))
        ]
        (tmp_path / "recipe.yaml").write_text(json.dumps({"merge_method": "linear", "models": parents}))
        result = regraft.quantize(tmp_path / "recipe.yaml", out, to="Q4_0")
        assert "would survive" in result.warnings[-1]
        assert all(tensor.surviving >= 0.9 for tensor in result.tensors if tensor.type != "F32")


class TestCompressedTensors:
    @pytest.fixture(autouse=True)
    def library(self):
        pytest.importorskip("compressed_tensors")

    @pytest.mark.parametrize("to", ["fp8", "w4a16"])
    @pytest.mark.parametrize("name", ["llama3", "mixtral", "gpt-neox"])
    def test_transformers_loads_it_and_gives_the_kl_of_the_receipt(self, name, to, tmp_path, out, monkeypatch):
        original, splits = ggufs.build(name), watch_splits(monkeypatch)
        text = tiny.write_rows(tmp_path / "text.jsonl", [" ".join(vocabs.OLD_WORDS[at : at + 30]) for at in range(16)])
        result = regraft.quantize(ggufs.save(original, tmp_path / "model"), out, to=to, text=text, no_self=True)
        assert stock_kl(original, tiny.load(out), splits[0].held_out) == pytest.approx(
            result.fit.final.divergence, rel=1e-2
        )
        assert all("layers" in tensor.name and "gate.weight" not in tensor.name for tensor in result.tensors)
        assert "lm_head" in tiny.read_json(out / "config.json")["quantization_config"]["ignore"]

    def test_towers_and_odd_widths_stay_as_they_are(self, tmp_path, out):
        original = tiny.build("llava").bfloat16()
        result = regraft.quantize(tiny.save(original, tmp_path / "model"), out, to="W4A16")
        assert {tensor.name.split(".")[0] for tensor in result.tensors} == {"language_model"}
        assert "down_proj" in result.notes[0]
        loaded = tiny.load(out, quantization_config=tf.CompressedTensorsConfig(dequantize=True))
        same = {
            name
            for name, tensor in original.state_dict().items()
            if torch.equal(loaded.state_dict()[name], tensor.float())
        }
        assert len(original.state_dict()) - len(same) == len(result.tensors) == 12

    def test_a_model_without_linear_layers(self, tmp_path, out):
        with pytest.raises(RegraftError, match="no linear layers"):
            regraft.quantize(tiny.save(tiny.build("gpt2"), tmp_path / "model"), out, to="fp8")


def test_a_recipe_is_merged_as_it_is_quantized(model, tmp_path, out):
    other = ggufs.save(ggufs.build("llama3", seed=3), tmp_path / "other")
    recipe = tmp_path / "recipe.yaml"
    parents = [{"model": str(parent)} for parent in (model, other)]
    recipe.write_text(
        json.dumps({"merge_method": "slerp", "base_model": str(model), "models": parents, "parameters": {"t": 0.3}})
    )
    regraft.merge([recipe], tmp_path / "merged")
    regraft.quantize(tmp_path / "merged", tmp_path / "stepwise", to="Q5_0")
    regraft.quantize(recipe, out, to="Q5_0")
    torch.testing.assert_close(ggufs.read(out)[2], ggufs.read(tmp_path / "stepwise")[2], atol=0, rtol=0)
    assert regraft.verify(out, [recipe, model, other]).ok


def test_a_qlora_goes_onto_the_base_as_it_was_trained(model, tmp_path, out):
    adapter = tiny.save(tiny.with_lora(ggufs.build("llama3"), target_modules=["q_proj"]), tmp_path / "adapter")
    regraft.apply(model, adapter, tmp_path / "merged", base_as="nf4")
    regraft.quantize(tmp_path / "merged", tmp_path / "stepwise", to="Q8_0")
    regraft.quantize(f"{model}+{adapter}", out, to="Q8_0", base_as="NF4")
    torch.testing.assert_close(ggufs.read(out)[2], ggufs.read(tmp_path / "stepwise")[2], atol=0, rtol=0)


def test_a_fine_tune_keeps_its_chat_template_through_extract_and_apply(tmp_path, out):
    tokenizer = vocabs.donors()
    tuned = ggufs.save(tiny.plant(ggufs.build("llama3"), "q_proj"), tmp_path / "tuned", tokenizer)
    tokenizer.chat_template, tokenizer.eos_token = None, "<|begin|>"
    base = ggufs.save(ggufs.build("llama3"), tmp_path / "base", tokenizer)
    regraft.extract(base, tuned, tmp_path / "adapter")
    regraft.apply(base, tmp_path / "adapter", tmp_path / "merged")
    for source in (tmp_path / "merged", f"{base}+{tmp_path / 'adapter'}"):
        assert regraft.quantize(source, out, to="Q8_0", overwrite=True).stop_tokens[0] == "<|end|>"
        assert ggufs.read(out)[0]["tokenizer.chat_template"] == vocabs.TEMPLATE


def test_a_small_update_is_rounded_only_to_the_outputs_own_type(tmp_path, out):
    original = ggufs.build("qwen3").bfloat16()
    trained = tiny.with_lora(original, target_modules=["q_proj"], lora_alpha=0.05, modules_to_save=["model.norm"])
    stack = f"{ggufs.save(original, tmp_path / 'base')}+{tiny.save(trained, tmp_path / 'adapter')}"
    assert regraft.quantize(stack, out, to="F32").warnings == []
    layer = trained.base_model.model.model.layers[0].self_attn.q_proj
    kept = ggufs.read(out)[2]["blk.0.attn_q.weight"] - layer.weight.float()
    torch.testing.assert_close(kept, layer.get_delta_weight("default").float(), atol=1e-7, rtol=1e-3)
    assert "small for BF16" in regraft.quantize(stack, out, to="BF16", overwrite=True).warnings[0]
