"""Merging whole models: alignment, slices, side files and receipts."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import regraft
from regraft import RegraftError
from regraft.engine.digests import digest_of
from regraft.merging.layout.layer_fields import Reordering
from regraft.merging.merge import publish_merge
from regraft.merging.merged import FusedTaskVectors
from regraft.merging.merger import open_merger
from regraft.merging.recipes.request import MergeOptions, MergeRequest
from regraft.tensors.derived import Resident
from regraft.tensors.reader import Reader
from regraft.workspace import Workspace
from support import tiny
from support.cli import run
from support.embedders import DENSE, POOLING, embedder
from support.merges import renumber, said

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def make(tmp_path):
    def saved(name, family="llama", *, seed=0, tokens=None, dtype=torch.float32, **settings):
        folder = tiny.save(tiny.disturb(tiny.build(family, **settings), seed=seed).to(dtype), tmp_path / name)
        if tokens:
            tiny.tokenizer(tokens).save_pretrained(folder)
        return folder

    return saved


def assert_mean(out, *folders, names=None):
    merged, inputs = tiny.tensors_in(out), [tiny.tensors_in(folder) for folder in folders]
    assert names or merged.keys() == inputs[0].keys()
    for name in names or merged:
        if merged[name].is_floating_point():
            torch.testing.assert_close(merged[name], sum(own[name] for own in inputs) / len(inputs), msg=name)


def linear(*models, **more):
    return {"merge_method": "linear", "models": [{"model": own} for own in models], "parameters": {"weight": 1}} | more


def stacked(model, *ranges):
    return [{"sources": [{"model": model, "layer_range": own}]} for own in ranges]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_any_architecture_is_averaged_and_loads(make, out, family):
    a, b = make("a", family), make("b", family, seed=1)
    result = regraft.merge([a, b], out)
    assert_mean(out, a, b)
    assert not result.warnings
    tiny.load(out)
    assert regraft.verify(out).ok


def test_unfamiliar_tensors_are_merged_too(make, out):
    a, b = make("a", attention_bias=True), make("b", seed=1, attention_bias=True)
    for number, folder in enumerate((a, b)):
        extra = {"probe.gain": torch.full((3,), float(number)), "probe.none": torch.zeros(0, 2)}
        tiny.edit_tensors(folder, lambda tensors, extra=extra: tensors | extra)
    regraft.merge([a, b], out)
    assert_mean(out, a, b)
    account = tiny.read_json(out / "regraft.json")["account"]
    assert {entry["tensor"] for entry in account} == tiny.tensors_in(a).keys()


def test_a_plain_merge_imports_neither_torch_nor_transformers(make, out):
    a, b, base = (make(name, seed=seed, tokens=64) for seed, name in enumerate("abc"))
    code = "import sys, regraft; regraft.merge(sys.argv[1:3], sys.argv[4], base=sys.argv[3], method='ties', "
    code += "parameters={'density': 0.5}); assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code, a, b, base, out], check=True)


class TestTokens:
    def test_rows_are_aligned_by_token(self, make, out):
        a, b = make("a", tokens=64), make("b", seed=1, tokens=64)
        shuffled = shutil.copytree(b, b.with_name("shuffled"))
        order = torch.cat([torch.arange(4), 4 + torch.randperm(60, generator=torch.Generator().manual_seed(0))])
        renumber(shuffled, lambda number: int(order.argsort()[number]))
        tiny.edit_tensors(shuffled, lambda own: own | {name: own[name][order] for name in (EMBEDDING, HEAD)})
        assert said(regraft.merge([a, shuffled], out).notes, "Moved", "shuffled")
        assert_mean(out, a, b)
        regraft.merge([a, shuffled], out, files_from=shuffled, overwrite=True)
        expected = (tiny.tensors_in(a)[HEAD] + tiny.tensors_in(b)[HEAD]) / 2
        torch.testing.assert_close(tiny.tensors_in(out)[HEAD], expected[order])
        assert (out / "tokenizer.json").read_bytes() == (shuffled / "tokenizer.json").read_bytes()

    def test_a_table_with_its_tokens_on_another_axis_follows(self, make, out):
        a, b = make("a", "bart", tokens=64), make("b", "bart", tokens=64)
        bias = torch.arange(64.0)[None]
        tiny.edit_tensors(a, lambda own: own | {"final_logits_bias": bias})
        tiny.edit_tensors(b, lambda own: own | {"final_logits_bias": bias[:, [*range(4), *range(63, 3, -1)]]})
        renumber(b, lambda number: number if number < 4 else 67 - number)
        regraft.merge([a, b], out)
        assert torch.equal(tiny.tensors_in(out)["final_logits_bias"], bias)

    @pytest.mark.parametrize("section", [{}, {"tokenizer": {"source": "union"}}, {"tokenizer_source": "base"}])
    def test_padding_is_kept(self, make, out, section):
        a = make("a", tokens=60)
        regraft.merge(linear(a, shutil.copytree(a, a.with_name("b")), **section), out)
        tiny.assert_same_bits(a, out)
        regraft.merge([a, a], out, overwrite=True)
        tiny.assert_same_bits(a, out)

    def test_extra_tokens_are_kept(self, make, out):
        a, b = make("a", tokens=64), make("b", seed=1, tokens=66, vocab_size=66)
        ours, theirs = tiny.tensors_in(a)[EMBEDDING], tiny.tensors_in(b)[EMBEDDING]
        assert not regraft.merge([a, b], out).warnings
        torch.testing.assert_close(tiny.load(out).model.embed_tokens.weight[64:], theirs[64:])
        assert said(regraft.merge([a, b], out, files_from=a, overwrite=True).warnings, "'w64'", "union")
        torch.testing.assert_close(tiny.load(out).model.embed_tokens.weight, (ours + theirs[:64]) / 2)
        regraft.merge(linear(a, b, tokenizer={"pad_to_multiple_of": 8}), out, overwrite=True)
        assert tf.AutoTokenizer.from_pretrained(out).encode("w65 w5") == [65, 5]
        table = tiny.load(out).model.embed_tokens.weight
        torch.testing.assert_close(table[64:66], theirs[64:])
        torch.testing.assert_close(table[66:], table[:66].mean(0).expand(6, -1))

    def test_a_lacking_token_is_the_bases_or_the_owners_mean(self, make, out):
        a, b = make("a", tokens=66, vocab_size=66), make("b", seed=1, tokens=66, vocab_size=66)
        short = make("short", seed=2, tokens=64)
        rows = [tiny.tensors_in(own)[HEAD][64:] for own in (a, b)]
        regraft.merge([a, b, short], out)
        torch.testing.assert_close(tiny.tensors_in(out)[HEAD][64:], sum(rows) / 2)
        regraft.merge([b, short], out, base=a, method="task_arithmetic", weights=[1, 1], overwrite=True)
        torch.testing.assert_close(tiny.tensors_in(out)[HEAD][64:], rows[1])

    def test_a_token_that_no_model_has_a_row_for_gets_the_mean(self, make, out):
        a = make("a", tokens=66)
        regraft.merge(linear(a, tokenizer={"pad_to_multiple_of": 2}), out)
        torch.testing.assert_close(tiny.tensors_in(out)[HEAD][64:], tiny.tensors_in(a)[HEAD].mean(0).expand(2, -1))

    def test_rules_for_single_tokens(self, make, out):
        a, b = make("a", tokens=64), make("b", seed=1, tokens=64)
        tokens = {
            "w5": {"source": b, "force": True},
            "w6": {"source": b},
            "w7": {"source": {"kind": "zero"}, "force": True},
            "<end>": {"source": {"kind": "model_token", "model": a, "token": "</s>"}},
            "<start>": {"source": {"kind": "model_token", "model": b, "token_id": 1}},
        }
        regraft.merge(linear(a, b, tokenizer={"source": a, "tokens": tokens}), out)
        ours, theirs, table = (tiny.tensors_in(own)[EMBEDDING] for own in (a, b, out))
        expected = torch.stack([theirs[5], (ours[6] + theirs[6]) / 2, 0 * ours[7], ours[2], theirs[1]])
        ids = tf.AutoTokenizer.from_pretrained(out).convert_tokens_to_ids(list(tokens))
        torch.testing.assert_close(table[ids], expected)
        assert tiny.load(out).config.vocab_size == 66

    def test_the_tokenizers_source_gives_the_stop_ids(self, make, out):
        a, b = make("a", tokens=64), make("b", seed=1, vocab_size=66, eos_token_id=65)
        tiny.tokenizer(66, eos_token="w65").save_pretrained(b)
        regraft.merge(linear(a, b, tokenizer_source=b), out)
        model = tiny.load(out)
        assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (65, [65, 2])
        assert tf.AutoTokenizer.from_pretrained(out).eos_token_id == 65

    def test_other_rows_without_a_tokenizer_are_refused(self, make, out):
        with pytest.raises(RegraftError, match=r"66 token rows.*no tokenizer"):
            regraft.merge([make("a", tokens=64), make("b", vocab_size=66)], out)
        with pytest.raises(RegraftError, match=r"other shapes.*\[66, 32\]"):
            regraft.merge([make("c"), make("b", vocab_size=66)], out)


class TestNames:
    def test_a_tied_head_with_an_untied_one(self, make, out):
        a, b = make("a", tie_word_embeddings=True), make("b", seed=1)
        regraft.merge([a, b], out)
        model, ours, theirs = tiny.load(out), tiny.tensors_in(a), tiny.tensors_in(b)
        assert not model.config.tie_word_embeddings
        torch.testing.assert_close(model.lm_head.weight, (ours[EMBEDDING] + theirs[HEAD]) / 2)
        torch.testing.assert_close(model.model.embed_tokens.weight, (ours[EMBEDDING] + theirs[EMBEDDING]) / 2)

    def test_a_tie_that_is_stored_twice_stays_a_tie(self, make, out):
        folders = [make(name, seed=seed, tie_word_embeddings=True) for seed, name in enumerate("abc")]
        for folder in folders:
            tiny.edit_tensors(folder, lambda own: own | {HEAD: own[EMBEDDING].clone()})
        result = regraft.merge(folders[1:], out, base=folders[0], method="dare_ties", parameters=["density=0.5"])
        assert result.dropped == [HEAD]
        assert tiny.load(out).config.tie_word_embeddings

    def test_gpt2_as_published_with_its_fine_tune(self, make, out):
        a, b = make("a", "gpt2"), make("b", "gpt2", seed=1)
        old = shutil.copytree(a, a.with_name("old"))
        mask = {"h.0.attn.bias": torch.ones(1, 1, 64, 64).tril()}
        tiny.edit_tensors(old, lambda own: {key.removeprefix("transformer."): own[key] for key in own} | mask)
        assert regraft.merge([old, b], out).dropped == ["h.0.attn.bias"]
        assert_mean(out, a, b)

    def test_a_head_that_the_lead_has_no_place_for(self, make, out):
        a, b = make("a", "bert", class_name="BertModel"), make("b", "bert", class_name="BertForSequenceClassification")
        tiny.edit_json(a / "config.json", gradient_checkpointing=False, position_embedding_type="absolute")
        (warning,) = regraft.merge([a, b], out).warnings
        assert "no place for classifier." in warning

    @pytest.mark.parametrize(("class_name", "command"), [("BertModel", "diff"), ("BertForMaskedLM", "compare")])
    def test_the_next_command_suits_the_class(self, class_name, command, make, out):
        model = make("a", "bert", class_name=class_name)
        assert f"next: regraft {command} " in run("merge", model, model, "-o", out).stdout

    def test_a_dropped_sub_model_is_kept(self, make, out):
        a, b = make("a", "llava"), make("b", "llava", seed=1)
        tiny.edit_tensors(b, lambda own: {name: own[name] for name in own if "vision_tower" not in name})
        assert said(regraft.merge([b, a], out).warnings, "without a sub-model")
        assert_mean(out, a, names=[name for name in tiny.tensors_in(a) if "vision_tower" in name])
        assert_mean(out, a, b, names=list(tiny.tensors_in(b)))

    def test_other_tensors_are_refused_together(self, make, out):
        others = [make("biased", attention_bias=True), make("wide", intermediate_size=50), make("gpt", "gpt2")]
        with pytest.raises(RegraftError) as refusal:
            regraft.merge([make("a"), *others[:2]], out)
        assert said(refusal.value.problems, "lacks", "proj.bias")
        assert said(refusal.value.problems, "other shapes", "[32, 50]")
        with pytest.raises(RegraftError, match="a gpt2 and a llama cannot be merged"):
            regraft.merge([make("a"), others[2]], out)
        with pytest.raises(RegraftError, match=r"lacks.*layers\.2"):
            regraft.merge([make("a"), make("deep", num_hidden_layers=3)], out)
        assert not out.exists()

    def test_classifiers_on_a_base_without_their_head(self, make, out):
        a, b = make("a", "bert-classifier"), make("b", "bert-classifier", seed=1)
        result = regraft.merge([a, b], out, base=make("base", "bert", seed=2), method="task_arithmetic")
        assert said(result.warnings, "no such head")
        assert_mean(out, a, b)
        assert isinstance(tiny.load(out), tf.BertForSequenceClassification)


class TestLabels:
    def test_rows_are_aligned_by_label(self, make, out):
        a = make("a", "bert-classifier", id2label={0: "NEGATIVE", 1: "POSITIVE"})
        b = shutil.copytree(a, a.with_name("b"))
        tiny.edit_json(b / "config.json", id2label={"0": "positive", "1": "negative"})
        tiny.edit_tensors(b, lambda own: own | {name: own[name].flip(0) for name in own if "classifier" in name})
        regraft.merge([a, b], out)
        tiny.assert_same_bits(a, out)

    def test_other_labels_are_refused_and_unnamed_ones_reported(self, make, out):
        a = make("a", "bert-classifier", id2label={0: "NEGATIVE", 1: "POSITIVE"})
        with pytest.raises(RegraftError, match=r"\[POSITIVE, NEUTRAL\].*\[NEGATIVE, POSITIVE\]"):
            regraft.merge([a, make("b", "bert-classifier", id2label={0: "POSITIVE", 1: "NEUTRAL"})], out)
        assert said(regraft.merge([make("c", "bert-classifier"), a], out).warnings, "does not name its labels")
        assert tiny.load(out).config.id2label[1] == "POSITIVE"


class TestDTypes:
    def test_a_wider_tensor_is_spared_and_listed(self, make, out):
        a, b = make("a", dtype=torch.bfloat16), make("b", seed=1, dtype=torch.bfloat16)
        for folder in (a, b):
            tiny.edit_tensors(folder, lambda own: own | {"router.bias": torch.tensor([1.0001, 2.0001])})
        assert regraft.merge(linear(a, b, dtype="bfloat16"), out).spared == ["router.bias"]
        assert torch.equal(tiny.tensors_in(out)["router.bias"], torch.tensor([1.0001, 2.0001]))

    def test_dtype_rounds_the_inputs_and_out_dtype_the_output(self, make, out):
        a, b = make("a"), make("b", seed=1)
        regraft.merge(linear(a, b, dtype="bfloat16", out_dtype="float32"), out)
        expected = sum(tiny.tensors_in(own)[HEAD].bfloat16().float() for own in (a, b)) / 2
        assert torch.equal(tiny.tensors_in(out)[HEAD], expected)
        regraft.merge([a, b], out, dtype="fp16", overwrite=True)
        assert tiny.load(out, dtype="auto").dtype == torch.float16

    def test_buffers_are_copied_or_refused(self, make, out):
        a, b = make("a"), make("b", seed=1)
        buffers = {"ids": torch.tensor([2**40 + 1, 3]), "on": torch.tensor([True]), "limit": torch.tensor(torch.inf)}
        for folder in (a, b):
            tiny.edit_tensors(folder, lambda own: own | buffers)
        regraft.merge([a, b], out, weights="1,3", parameters=["normalize=false"])
        assert all(torch.equal(tiny.tensors_in(out)[name], buffers[name]) for name in buffers)
        tiny.edit_tensors(b, lambda own: own | {"ids": torch.tensor([2**40 + 1, 4])})
        with pytest.raises(RegraftError, match=r"cannot be averaged.*ids"):
            regraft.merge([a, b], out, overwrite=True)


class TestSlices:
    def test_layers_are_restacked_and_the_lists_follow(self, make, out):
        kinds = ["sliding_attention", "full_attention", "sliding_attention"]
        a = make("a", "gemma3", num_hidden_layers=3, layer_types=kinds, sliding_window=4)
        regraft.merge({"merge_method": "passthrough", "slices": stacked(a, [0, 2], [1, 3])}, out)
        assert tiny.load(out).config.layer_types == [kinds[at] for at in (0, 1, 1, 2)]
        by_hand = tiny.load(a)
        by_hand.model.layers = torch.nn.ModuleList(by_hand.model.layers[at] for at in (0, 1, 1, 2))
        by_hand.config.num_hidden_layers, by_hand.config.layer_types = 4, [kinds[at] for at in (0, 1, 1, 2)]
        expected = by_hand(**tiny.IDS, use_cache=False).logits
        torch.testing.assert_close(tiny.outputs(tiny.load(out)), expected)

    def test_the_account_of_dropped_layers_survives_a_fit(self, make, out):
        a, name = make("a", num_hidden_layers=3), "model.layers.1.mlp.up_proj.weight"
        request = MergeRequest.of_data({"merge_method": "passthrough", "slices": stacked(a, [0, 1], [2, 3])})
        with Workspace("merge", {}) as work:
            merger = open_merger(work, request, MergeOptions())
            work.set_output(out)
            result = publish_merge(work, merger, merger.merge().with_fitted({name: Resident.of(tiny.noise(48, 32))}))
        assert Counter(plan.action for plan in result.tensors) == {"copied": 20, "fitted": 1}
        assert sorted(result.dropped) == sorted(f"model.layers.1.{rest}" for rest in layer(a, 1))
        entries = {
            one["action"]: one["reason"]
            for one in tiny.read_json(out / "regraft.json")["account"]
            if one["tensor"] == name
        }
        assert "comes from model.layers.2.mlp" in entries["fitted"]
        assert "another layer" in entries["dropped"]

    def test_a_list_of_layer_numbers_follows(self, make, out):
        a = make("a", "qwen2-moe", num_hidden_layers=3, mlp_only_layers=[0])
        result = regraft.merge({"merge_method": "passthrough", "slices": stacked(a, [1, 2], [0, 1])}, out)
        assert tiny.load(out).config.mlp_only_layers == [1]
        assert result.dropped
        assert all(".layers.2." in name for name in result.dropped)

    def test_embeddings_come_from_the_first_slice_and_the_head_from_the_last(self, make, out):
        a, b = make("a"), make("b", seed=1)
        regraft.merge({"merge_method": "passthrough", "slices": stacked(a, [0, 1]) + stacked(b, [0, 2])}, out)
        assert_mean(out, a, names=[EMBEDDING, "model.layers.0.mlp.up_proj.weight"])
        assert_mean(out, b, names=[HEAD, "model.norm.weight"])
        assert len(tiny.load(out).model.layers) == 3

    def test_modules(self, make, out):
        a, b = make("a", "llava"), make("b", "llava", seed=1)
        modules = {"text_decoder": {"slices": stacked(a, [0, 2], [1, 2])}, "vision_tower": {"models": [{"model": b}]}}
        assert said(regraft.merge({"merge_method": "passthrough", "modules": modules}, out).warnings, "projector")
        config = tiny.load(out).config
        assert (config.text_config.num_hidden_layers, config.vision_config.num_hidden_layers) == (3, 2)
        assert_mean(out, b, names=[name for name in tiny.tensors_in(b) if "vision_tower" in name])
        with pytest.raises(RegraftError, match=r"one stack of layers.*modules"):
            regraft.merge({"merge_method": "passthrough", "slices": stacked(a, [0, 1])}, out, overwrite=True)

    def test_an_encoder_and_a_decoder_are_counted_apart(self, make, out):
        a = make("a", "t5")

        def recipe(*ranges):
            rest = {"models": [{"model": a}]}
            return {
                "merge_method": "passthrough",
                "modules": {"decoder": {"slices": stacked(a, *ranges)}, "default": rest},
            }

        regraft.merge(recipe([0, 2], [1, 2]), out)
        assert [len(side.block) for side in (tiny.load(out).encoder, tiny.load(out).decoder)] == [2, 3]
        with pytest.raises(RegraftError, match="relative_attention_bias"):
            regraft.merge(recipe([1, 2]), out, overwrite=True)


def with_draft(folder, seed=0):
    """As GLM-4.5 is published: one more numbered layer than the config counts, which the class does not load."""
    count = tiny.read_json(folder / "config.json")["num_hidden_layers"]
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=1)

    def added(tensors):
        last = {name: tensor for name, tensor in tensors.items() if f".layers.{count - 1}." in name}
        draft = {name.replace(f".{count - 1}.", f".{count}.", 1): tensor + 1 + seed for name, tensor in last.items()}
        return tensors | draft | {f"model.layers.{count}.eh_proj.weight": tiny.noise(32, 64) + seed}

    tiny.edit_tensors(folder, added)
    return folder


def layer(folder, number):
    prefix = f"model.layers.{number}."
    return {name.removeprefix(prefix): tensor for name, tensor in tiny.tensors_in(folder).items() if prefix in name}


GLM = {"class_name": "Glm4MoeForCausalLM", "num_hidden_layers": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
GLM |= {"moe_intermediate_size": 16, "first_k_dense_replace": 1}
GEMMA4 = {"class_name": "Gemma4ForCausalLM", "num_hidden_layers": 4, "global_head_dim": 16, "sliding_window": 4}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 8}
SPELLINGS = {
    "a step": ("qwen2-moe", {"decoder_sparse_step": 2}, {"decoder_sparse_step": 1, "mlp_only_layers": [0, 3]}),
    "repeated patterns": (
        "gpt-neox",
        {"class_name": "GPTNeoForCausalLM", "attention_types": [[["global", "local"], 2]], "window_size": 4},
        {"attention_types": [[["global", "local", "local", "global", "local"], 1]]},
    ),
    "a cycle": (
        "llama",
        {"class_name": "RecurrentGemmaForCausalLM", "lru_width": 32},
        {"block_types": ["recurrent"] * 3 + ["attention", "recurrent"]},
    ),
    "a pattern of letters": (
        "llama",
        {"class_name": "NemotronHForCausalLM", "hybrid_override_pattern": "M*-M"} | MAMBA,
        {"hybrid_override_pattern": "M**-M", "num_hidden_layers": 5, "layers_block_type": None},
    ),
}


class TestWhatFollowsALayer:
    def passthrough(self, out, *slices):
        return regraft.merge({"merge_method": "passthrough", "slices": list(slices)}, out, overwrite=True)

    def test_a_draft_layer_comes_after_the_layers(self, make, out):
        a = with_draft(make("a", **GLM))
        assert not self.passthrough(out, *stacked(a, [0, 3], [1, 4])).warnings
        assert tiny.load(out).config.num_hidden_layers == 6
        torch.testing.assert_close(layer(out, 5), layer(a, 3))
        torch.testing.assert_close(layer(out, 6), layer(a, 4))
        with pytest.raises(RegraftError, match="has 4 layers"):
            self.passthrough(out, *stacked(a, [0, 5]))

    def test_a_gradient_ends_before_a_draft_layer(self, make, out):
        a, b = with_draft(make("a")), with_draft(make("b", seed=1))
        result = regraft.merge([a, b], out, method="slerp", parameters={"t": [0, 1]}, dry_run=True)
        shares = {plan.name: plan.parameters["t"] for plan in result.tensors}
        assert [shares[f"model.layers.{at}.mlp.up_proj.weight"] for at in range(3)] == [0, 1, 0]

    @pytest.mark.parametrize(
        "head", ["mtp.layers.0", "model.mtp_layers.0", "model.mtp.layers.0", "eagle_module.layers.1"]
    )
    def test_a_draft_head_stays_whole_by_any_name(self, make, out, head):
        a, b = make("a"), make("b", seed=1)
        names = (f"{head}.mlp.up_proj.weight", f"{head.partition('.layers')[0]}.embed_proj.weight")
        for number, folder in enumerate((a, b)):
            tensors = {name: torch.full((4,), float(number)) for name in names}
            tiny.edit_tensors(folder, lambda stored, tensors=tensors: stored | tensors)
        self.passthrough(out, *stacked(a, [0, 2]), *stacked(b, [1, 2]))
        assert len(tiny.load(out).model.layers) == 3
        assert_mean(out, b, names=names)

    @pytest.mark.parametrize("name", SPELLINGS)
    def test_a_repeated_layer_that_is_skipped_changes_nothing(self, make, out, name):
        family, settings, expected = SPELLINGS[name]
        a = make("a", family, **{"num_hidden_layers": 4} | settings)
        if name == "a pattern of letters":  # As such models are published.
            config = tiny.read_json(a / "config.json") | {"hybrid_override_pattern": "M*-M", "num_hidden_layers": 4}
            del config["layers_block_type"]
            (a / "config.json").write_text(json.dumps(config))
        assert not self.passthrough(out, *stacked(a, [0, 2], [1, 4])).warnings
        written = tiny.read_json(out / "config.json")
        assert {field: written.get(field) for field in expected} == expected
        model = tiny.load(out)
        layers = next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
        layers[2].register_forward_hook(lambda _, given, made: given[:2] if isinstance(made, tuple) else given[0])
        torch.testing.assert_close(*(one(**tiny.IDS, use_cache=False).logits for one in (model, tiny.load(a))))

    def test_a_list_that_is_as_long_by_chance_stays(self, make, out):
        a = make("a", class_name="FalconH1ForCausalLM", mlp_multipliers=[0.5, 2.0], mamba_d_ssm=128, mamba_d_state=4)
        self.passthrough(out, *stacked(a, [1, 2], [0, 1]))
        assert tiny.load(out).config.mlp_multipliers == [0.5, 2.0]

    def test_a_period_that_no_longer_holds_is_named(self, make, out):
        a = make("a", class_name="SmolLM3ForCausalLM", num_hidden_layers=4, no_rope_layer_interval=2)
        assert not self.passthrough(out, *stacked(a, [0, 4], [2, 4])).warnings
        assert said(self.passthrough(out, *stacked(a, [0, 2], [1, 4])).warnings, "no_rope_layer_interval")
        assert tiny.load(out).config.no_rope_layers == [1, 0, 0, 1, 0]

    def test_a_scale_that_depends_on_the_place_is_refused(self, make, out):
        a = make("a", "gpt2", scale_attn_by_inverse_layer_idx=True)
        with pytest.raises(RegraftError, match=r"runs otherwise.*scaling"):
            self.passthrough(out, *stacked(a, [1, 2], [0, 1]))

    @pytest.mark.parametrize(
        ("before", "after"),
        [
            ({"ple_layer_ids": [2, 4]}, {"ple_layer_ids": [2, 3, 5]}),
            ({"kv_source_layers": [0, 1, 1, 3]}, {"kv_source_layers": [0, 1, 2, 2, 4]}),
            ({"moe_layers_enum": "1,3,4"}, {"moe_layers_enum": "1,2,4,5"}),
            ({"compress_ratios": [0, 4, 128, 4, 9]}, {"compress_ratios": [0, 4, 4, 128, 4, 9]}),
            ({"moe_layer_end_index": 2, "num_hash_layers": 1}, {"moe_layer_end_index": 3, "num_hash_layers": 1}),
            ({"per_layer_config": {"01": "x", "04": "y"}}, {"per_layer_config": {"1": "x", "2": "x", "5": "y"}}),
            (
                {"linear_attn_config": {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "head_dim": 8}},
                {"linear_attn_config": {"kda_layers": [1, 2, 3, 4], "full_attn_layers": [5], "head_dim": 8}},
            ),
            ({"eos_token_id": [0, 1, 2, 3], "vision_config": {"depth": 4, "fullatt_block_indexes": [1]}}, {}),
        ],
        ids=lambda fields: next(iter(fields), "nothing"),
    )
    def test_other_spellings_follow(self, before, after):
        reordering = Reordering([("a", layer) for layer in (0, 1, 1, 2, 3)], {"a": 4}, "a", drafts=1)
        assert reordering.changes({"a": before}) == after

    def test_a_count_of_first_layers_follows(self, make, out):
        a = make("a", **GLM)
        self.passthrough(out, *stacked(a, [0, 1], [0, 4]))
        assert tiny.load(out).config.first_k_dense_replace == 2

    @pytest.mark.parametrize("ranges", [([2, 4], [0, 2]), ([0, 4], [2, 4]), ([0, 2], [2, 4])])
    def test_tables_with_a_part_for_each_layer_follow(self, make, out, ranges):
        a, b = make("a", **GEMMA4), make("b", seed=1, **GEMMA4)
        assert not self.passthrough(out, *stacked(a, ranges[0]), *stacked(b, ranges[1])).warnings
        pairs = [
            (tiny.load(folder).model, at) for folder, span in zip((a, b), ranges, strict=True) for at in range(*span)
        ]
        model = tiny.load(out).model
        for name, axis in (("embed_tokens_per_layer", 1), ("per_layer_model_projection", 0)):
            parts = [getattr(parent, name).weight.narrow(axis, 8 * at, 8) for parent, at in pairs]
            assert torch.equal(getattr(model, name).weight, torch.cat(parts, axis))
        assert [block.self_attn.head_dim for block in model.layers] == [8, 16] * (len(pairs) // 2)
        assert model(**tiny.IDS).last_hidden_state.isfinite().all()

    def test_such_a_table_is_merged_with_each_layers_parameters(self, make, out):
        a, b = make("a", **GEMMA4), make("b", seed=1, **GEMMA4)
        slices = [
            {"sources": [{"model": model, "layer_range": span} for model in (a, b)], "parameters": {"t": t}}
            for span, t in (([2, 4], 1), ([0, 2], 0))
        ]
        regraft.merge({"merge_method": "slerp", "base_model": a, "slices": slices}, out)
        ours, theirs, table = (tiny.tensors_in(folder)["model.embed_tokens_per_layer.weight"] for folder in (a, b, out))
        torch.testing.assert_close(table, torch.cat([theirs[:, 16:], ours[:, :16]], 1))

    def test_a_tensor_that_grows_and_cannot_be_placed_is_refused(self, make, out):
        a = make("a", "wav2vec2", class_name="Wav2Vec2ForSequenceClassification", use_weighted_layer_sum=True)
        modules = {"encoder": {"slices": stacked(a, [1, 2], [0, 1])}, "default": {"models": [{"model": a}]}}
        with pytest.raises(RegraftError, match="layer_weights grows with the number of layers"):
            regraft.merge({"merge_method": "passthrough", "modules": modules}, out)

    def test_a_layer_that_would_run_otherwise_is_refused(self, make, out):
        a = make("a", **GEMMA4 | {"global_head_dim": 8})
        recipe = {"merge_method": "passthrough", "slices": stacked(a, [0, 3])}
        with pytest.raises(RegraftError, match=r"runs otherwise.*layers\.2"):
            regraft.merge(recipe, out)
        assert said(regraft.merge(recipe, out, lenient=True).warnings, "runs otherwise", "layers.2")

    def test_an_empty_last_slice_gives_the_head(self, make, out):
        a, b = make("a"), make("b", seed=1)
        self.passthrough(out, *stacked(a, [0, 2]), *stacked(b, [2, 2]))
        assert_mean(out, b, names=[HEAD, "model.norm.weight"])
        assert_mean(out, a, names=tiny.tensors_in(a).keys() - {HEAD, "model.norm.weight"})


class TestWhatOnlySomeHave:
    @pytest.mark.parametrize("options", [{}, {"method": "task_arithmetic"}])
    def test_a_draft_layer_counts_as_unchanged(self, make, out, options):
        base, tuned = with_draft(make("base")), make("tuned", seed=1)
        result = regraft.merge([tuned, base], out, base=base, **options)
        assert said(result.notes, "tuned", "does not load", "kept from")
        torch.testing.assert_close(layer(out, 2), layer(base, 2))
        assert_mean(out, base, tuned, names=list(tiny.tensors_in(tuned)))

    def test_a_value_head_is_carried_or_merged(self, make, out):
        base, a, b = (make(name, seed=seed) for seed, name in enumerate(("base", "a", "b")))
        for number, folder in enumerate((b, a, base), 1):
            save_file({"v_head.weight": torch.full((1, 32), 2.0**number)}, folder / "value_head.safetensors")
            regraft.merge([a, b], out, base=base, method="task_arithmetic", weights=[1, 1], overwrite=True)
            expected = {1: 2, 2: (2 + 4) / 2, 3: 2 + 4 - 8}[number]
            assert (load_file(out / "value_head.safetensors")["v_head.weight"] == expected).all()

    def test_a_component_brings_its_files(self, make, out, tmp_path):
        plain, tuned = make("plain", "bert", class_name="BertModel", tokens=64), embedder(tmp_path / "tuned", 1)
        assert said(regraft.merge([plain, tuned], out).notes, "plain lacks a component", DENSE)
        for name in ("2_Dense/config.json", "1_Pooling/config.json", "modules.json", "sentence_bert_config.json"):
            assert (out / name).read_bytes() == (tuned / name).read_bytes()
        torch.testing.assert_close(load_file(out / DENSE), load_file(tuned / DENSE))

    def test_other_pooling_prompts_and_lengths_are_named(self, tmp_path, out):
        a = embedder(tmp_path / "a", 0)
        assert not regraft.merge([a, embedder(tmp_path / "b", 1)], out, dry_run=True).warnings
        pooling = POOLING | {"pooling_mode_cls_token": True}
        other = embedder(tmp_path / "c", 1, pooling=pooling, prompts={"query": "q: "}, length=16)
        with pytest.raises(RegraftError, match=r"pooling_mode_cls_token.*--files-from"):
            regraft.merge([a, other], out)
        warnings = regraft.merge([a, other], out, files_from=a).warnings
        assert all(said(warnings, field) for field in ("pooling_mode_cls_token", "prompts.query", "max_seq_length"))


class TestRounding:
    @pytest.mark.parametrize("method", ["linear", "karcher", "task_arithmetic"])
    def test_the_share_that_is_lost_is_reported(self, method, tmp_path, out):
        base = tiny.save(tiny.build().bfloat16(), tmp_path / "base")
        tuned = tiny.save(tiny.disturb(tiny.build(), size=3e-4).bfloat16(), tmp_path / "tuned")
        options = {"method": method, "base": base, "weights": None if method == "karcher" else [3, 1]}
        options |= {"weights": [0.25, 0]} if method == "task_arithmetic" else {}
        result = regraft.merge([tuned, base], out, dtype="bf16", **options)
        assert said(result.warnings, "rounding", "--dtype float32")
        wide = regraft.merge([tuned, base], tmp_path / "wide", **options)
        assert not said(wide.warnings, "rounding")
        exact, *others = (tiny.tensors_in(folder) for folder in (tmp_path / "wide", out, base, tuned))
        error, *changes = (torch.stack([(exact[key] - other[key]).norm() for key in exact]) for other in others)
        change = changes[0] if method == "task_arithmetic" else torch.minimum(*changes)
        assert result.lost_to_rounding == pytest.approx(float(error.norm() / change.norm()), rel=1e-3)

    def test_a_large_change_or_none_draws_no_warning(self, make, out):
        a, b = make("a", dtype=torch.bfloat16), make("b", seed=1, dtype=torch.bfloat16)
        assert not regraft.merge([a, b], out).warnings
        assert not regraft.merge([a, a], out, weights=[0.3, 0.7], overwrite=True).warnings


class TestSideFiles:
    @pytest.mark.parametrize(
        ("name", "expected"),
        [
            ("chatml", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
            ("alpaca", "### Instruction:\nHi\n\n### Response:\n"),
            ("mistral", "<s> [INST] Hi [/INST]"),
            ("exaone", "[|system|][|endofturn|]\n[|user|]Hi\n[|assistant|]"),
            ("llama3", "<s><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|><|start_header_id|>assistant"),
            ("auto", "theirs"),
            ("{{ messages[0].content }}!", "Hi!"),
        ],
    )
    def test_chat_templates(self, make, out, name, expected):
        a, b = make("a", tokens=64), make("b", seed=1)
        tiny.tokenizer(chat_template="theirs").save_pretrained(b)
        regraft.merge(linear(a, b, chat_template=name), out)
        chat = tf.AutoTokenizer.from_pretrained(out).apply_chat_template
        assert chat([{"role": "user", "content": "Hi"}], tokenize=False, add_generation_prompt=True).startswith(
            expected
        )

    def test_a_folder_that_is_no_transformers_model(self, tmp_path, out):
        folders = [tmp_path / name for name in "ab"]
        for number, folder in enumerate(folders):
            (folder / "encoder").mkdir(parents=True)
            (folder / "encoder/config.json").write_text('{"width": 2}')
            (folder / "rl_agent_config.json").write_text(json.dumps({"temperature": [1, 1 + number, 1]}))
            save_file({"scorer.0.weight": torch.full((2,), float(number))}, folder / "model.safetensors")
        assert said(regraft.merge(folders, out).warnings, "stale", "soup")
        assert_mean(out, *folders)
        assert (out / "encoder/config.json").read_text() == '{"width": 2}'
        tiny.edit_json(folders[1] / "rl_agent_config.json", option_layout="parallel")
        with pytest.raises(RegraftError, match="option_layout"):
            regraft.merge(folders, out, overwrite=True)


def test_an_adapter_replaced_in_place_is_read_afresh(base, adapter, out):
    for seed in (5, 6):
        wrapped = tiny.with_lora(tiny.build(), seed=seed, target_modules=["q_proj"])
        wrapped.save_pretrained(adapter)
        recipe = {"merge_method": "passthrough", "models": [{"model": {"model": base, "lora": adapter}}]}
        regraft.merge(recipe, out, overwrite=True)
        tiny.assert_same_outputs(tiny.load(out), wrapped)
    regraft.merge([f"{base}+{adapter}", base], out, weights=[1, 0], overwrite=True)
    tiny.assert_same_outputs(tiny.load(out), wrapped)


def test_a_receipt_repeats_the_merge_or_says_what_changed(make, out, tmp_path):
    a, b, base = (make(name, seed=seed) for seed, name in enumerate("abc"))
    regraft.merge([a, b], out, base=base, method="della", parameters={"density": 0.5}, seed=7, dtype="bf16")
    regraft.merge(out / "regraft.json", tmp_path / "again")
    tiny.assert_same_bits(out, tmp_path / "again")
    assert "merge_method: della" in (out / "README.md").read_text()
    make("b", seed=9)
    with pytest.raises(RegraftError, match=r"b has changed since.*model\.safetensors"):
        regraft.merge(out / "regraft.json", tmp_path / "third")


def test_an_older_receipt_repeats_although_other_files_count_now(tmp_path, out):
    pair = [embedder(tmp_path / name, seed) for seed, name in enumerate("ab")]
    (pair[0] / "train_report.json").write_text("{}")
    save_file({"v_head.weight": torch.ones(1, 32)}, pair[0] / "value_head.safetensors")
    regraft.merge(pair, out)
    receipt = tiny.read_json(out / "regraft.json")
    receipt["version"] = 1
    receipt["options"].pop("counts_components", None)
    for entry, folder in zip(receipt["inputs"], pair, strict=True):
        entry["files"].pop("value_head.safetensors", None)
        for name in (name for name in (DENSE, "train_report.json") if (folder / name).exists()):
            entry["files"][name] = digest_of(folder / name).model_dump()
    tiny.edit_json(out / "regraft.json", **receipt)
    regraft.merge(out / "regraft.json", tmp_path / "again")
    tiny.assert_same_bits(out, tmp_path / "again")
    save_file({"linear.weight": torch.ones(8, 32)}, pair[1] / DENSE)
    with pytest.raises(RegraftError, match=r"b has changed since.*2_Dense"):
        regraft.merge(out / "regraft.json", tmp_path / "third")


def test_notes_name_their_model(base, adapter, out):
    tiny.edit_tensors(
        adapter, lambda tensors: {key.replace(".layers", "._orig_mod.layers"): tensors[key] for key in tensors}
    )
    (note,) = regraft.merge([f"{base}+{adapter}", base], out).notes
    assert note.startswith(f"{base}+{adapter}: ")


def test_the_card_has_hub_ids_and_only_paths_that_were_typed(make, tmp_path, out):
    make("cache/models--org--name/snapshots/0123")
    make("local", seed=1)
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps(linear("cache/models--org--name", "local")))
    regraft.merge(recipe, out)
    card = (out / "README.md").read_text()
    assert "base_model:\n- org/name\n" in card
    assert "- `org/name`\n- `local`\n" in card
    assert str(tmp_path) not in card


def test_statistics_are_reused_while_only_weights_change(make, monkeypatch):
    base, a, b = (make(name, seed=seed) for seed, name in enumerate("xab"))

    def request(weights, density):
        return MergeRequest.of_models([a, b], weights, "ties", base, {"density": density})

    with Workspace("merge", {"device": "cpu"}) as work:
        merger = open_merger(work, request([1, 1], 0.5), MergeOptions())
        merger.measured(merger.merge().checkpoint.tensors)
        calls, measure = [], FusedTaskVectors.measure
        monkeypatch.setattr(FusedTaskVectors, "measure", lambda *given: calls.append(1) or measure(*given))
        tensors = merger.merge(merger.parse(request([1, 3], 0.5).data)).checkpoint.tensors
        reused = merger.measured(tensors)[HEAD]
        assert not calls
        assert torch.equal(Reader().whole(reused), Reader().whole(tensors[HEAD]))
        merger.measured(merger.merge(merger.parse(request([1, 3], 0.4).data)).checkpoint.tensors)
        assert len(calls) == 1 + len(tensors)


def test_a_full_disk_is_seen_before_any_work(make, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10, 5, 5))
    with pytest.raises(RegraftError, match=r"needs .* its disk has 5 B free"):
        regraft.merge([make("a"), make("b")], out)


@pytest.mark.hub
def test_a_real_merge_writes_sense(published, out):
    base, instruct = (published(f"HuggingFaceTB/SmolLM2-135M{kind}") for kind in ("", "-Instruct"))
    assert not regraft.merge([instruct], out, base=base, method="task_arithmetic").warnings
    tokenizer = tf.AutoTokenizer.from_pretrained(out)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = tiny.load(out).generate(**prompt, max_new_tokens=200, do_sample=False)
    assert "Paris" in tokenizer.decode(answer[0])
    assert tokenizer.decode(answer[0]).endswith("<|im_end|>")
