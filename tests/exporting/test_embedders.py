"""Embedders and rerankers as GGUF, and back. What llama.cpp computes with them is judged in tests/parity."""

import json
import subprocess
import sys

import pytest
import torch
import transformers as tf
from gguf import PoolingType

import regraft
from regraft.errors import RegraftError
from support import embedders, ggufs, tiny

CLASSIFIER = "ForSequenceClassification"
MEAN, LAST = {"pooling_mode": "mean"}, {"pooling_mode_lasttoken": True}
PROMPTS = {"prompts": {"query": "Find: ", "document": ""}}


@pytest.fixture
def bert(tmp_path):
    return embedders.list_modules(embedders.save("bert", tmp_path / "bert"), Pooling=MEAN)


def write(path, content):
    path.write_text(json.dumps(content))


def read_back(out):
    regraft.merge([out / "model.gguf"], out.with_name("back"), method="passthrough")
    return out.with_name("back")


@torch.no_grad()
def outputs(folder, *texts):
    inputs = tf.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    model_class = getattr(tf, tiny.read_json(folder / "config.json")["architectures"][0])
    return inputs.input_ids, model_class.from_pretrained(folder)(inputs.input_ids)[0]


@pytest.mark.parametrize("name", [name for name in embedders.FAMILIES if name != "qwen3"])
def test_an_encoder_comes_back_with_its_tokenizer_and_pooling(name, tmp_path, out):
    folder = embedders.list_modules(
        embedders.save(name, tmp_path / "model"), Pooling={"pooling_mode": "cls"}, Normalize={}
    )
    result = regraft.quantize(folder, out, to="F32")
    assert not result.warnings
    fields = ggufs.read(out)[0]
    assert fields[f"{result.architecture}.pooling_type"] == PoolingType.CLS
    assert fields[f"{result.architecture}.attention.causal"] is False
    back, text = read_back(out), f"  É {embedders.LINES[3]}  ﬁ 中"
    torch.testing.assert_close(outputs(back, text), outputs(folder, text))
    assert tiny.read_json(back / "1_Pooling/config.json")["pooling_mode_cls_token"]


@pytest.mark.parametrize("name", ["xlm-roberta", "modernbert"])
def test_a_reranker_comes_back_with_its_head(name, tmp_path, out):
    folder = embedders.save(name, tmp_path / "model", CLASSIFIER, id2label={0: "apart", 1: "alike"})
    regraft.quantize(folder, out, to="F32")
    back = read_back(out)
    torch.testing.assert_close(outputs(back, *embedders.LINES[:2]), outputs(folder, *embedders.LINES[:2]))
    assert tiny.read_json(back / "config.json")["id2label"] == {"0": "apart", "1": "alike"}


def test_a_pretrained_bert_as_it_was_first_published_is_a_mean_embedder(tmp_path, out):
    folder = embedders.save("bert", tmp_path / "model", "ForPreTraining")
    wanted = tiny.tensors_in(folder)["bert.embeddings.LayerNorm.bias"]
    early = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new, old in early.items():
        tiny.edit_tensors(folder, lambda held, new=new, old=old: {key.replace(new, old): held[key] for key in held})
    result = regraft.quantize(folder, out, to="F32")
    assert not result.warnings
    assert "takes the mean" in result.notes[0]
    assert {name.removeprefix("bert.").partition(".")[0] for name in result.dropped} == {"cls", "pooler"}
    fields, _, tensors = ggufs.read(out)
    assert fields["bert.pooling_type"] == PoolingType.MEAN
    assert tensors["token_embd_norm.bias"].equal(wanted)


def test_a_qwen3_embedder_needs_no_head_and_keeps_its_pooling_in_a_second_gguf(tmp_path, out):
    folder = embedders.list_modules(embedders.save("qwen3", tmp_path / "model"), Pooling=LAST)
    tiny.edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=False)
    write(folder / "config_sentence_transformers.json", PROMPTS)
    result = regraft.quantize(folder, out, to="F16")
    assert result.notes == ["llama.cpp adds no prompt, so start each text with its own: 'Find: ' (query)."]
    regraft.quantize(out / "model.gguf", tmp_path / "again", to="Q8_0")
    for fields, _, tensors in map(ggufs.read, (out, tmp_path / "again")):
        assert (fields["qwen3.pooling_type"], fields["tokenizer.ggml.add_eos_token"]) == (PoolingType.LAST, True)
        assert "output.weight" not in tensors


def test_a_qwen3_reranker_has_two_rows_of_its_head_and_its_prompt(tmp_path, out):
    folder = embedders.save("qwen3", tmp_path / "model", "ForCausalLM", embedders.judge())
    embedders.list_modules(folder, LogitScore={"true_token_id": 9, "false_token_id": 4})
    write(
        folder / "sentence_bert_config.json", {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    )
    assert not regraft.quantize(folder, out, to="F32").warnings
    fields, _, tensors = ggufs.read(out)
    assert tensors["cls.output.weight"].equal(tiny.tensors_in(folder)["lm_head.weight"][[9, 4]])
    assert fields["tokenizer.chat_template.rerank"] == "<s>query: {query}</s><s>document: {document}</s><s>judge:"
    assert fields["qwen3.pooling_type"] == PoolingType.RANK

    embedders.list_modules(folder, LogitScore={"true_token_id": 512})
    with pytest.raises(RegraftError, match=r"rows of lm_head\.weight that it does not have"):
        regraft.quantize(folder, tmp_path / "refused", to="F32")


def test_a_bert_that_needs_token_types_is_refused_as_a_reranker(tmp_path, out):
    with pytest.raises(RegraftError, match="token types"):
        regraft.quantize(embedders.save("bert", tmp_path / "pairs", CLASSIFIER, num_labels=1), out, to="F32")
    texts = embedders.save("bert", tmp_path / "texts", CLASSIFIER, id2label={0: "negative", 1: "positive"})
    assert not regraft.quantize(texts, out, to="F32").warnings


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"id2label": {0: "CONTRADICTION", 1: "NEUTRAL", 2: "ENTAILMENT"}}, "compare two texts"),
        ({"id2label": {0: "no", 1: "yes"}, "finetuning_task": "mrpc"}, "compare two texts"),
        ({"num_labels": 3}, "name them under id2label"),
    ],
)
def test_a_bert_classifier_that_may_be_given_pairs_is_refused(settings, cause, tmp_path, out):
    with pytest.raises(RegraftError, match=cause):
        regraft.quantize(embedders.save("bert", tmp_path / "pairs", CLASSIFIER, **settings), out, to="F32")


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ({"Pooling": MEAN, "Dense": {}}, "its Dense module"),
        ({"SpladePooling": {}}, "its SpladePooling module"),
        ({"Pooling": {"pooling_mode": "max"}}, "pools by max"),
        ({"Pooling": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}}, "pools by cls and mean"),
        ({"Pooling": MEAN | {"include_prompt": False}}, "skips the prompt"),
    ],
)
def test_modules_that_llama_cpp_does_not_compute_are_refused(modules, cause, bert, out):
    write(embedders.list_modules(bert, **modules) / "config_sentence_transformers.json", PROMPTS)
    with pytest.raises(RegraftError, match=cause):
        regraft.quantize(bert, out, to="Q8_0")


@pytest.mark.parametrize(
    ("name", "head", "settings", "cause"),
    [
        ("bert", "Model", {"hidden_act": "relu"}, "hidden_act"),
        ("bert", "Model", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("bert", "ForTokenClassification", {}, "no place for classifier"),
        ("distilbert", CLASSIFIER, {}, "classifier"),
        ("modernbert", CLASSIFIER, {"classifier_pooling": "cls"}, "first token"),
        ("modernbert", "Model", {"hidden_activation": "silu"}, "hidden_activation"),
    ],
)
def test_an_encoder_that_llama_cpp_would_run_otherwise_is_refused(name, head, settings, cause, tmp_path, out):
    with pytest.raises(RegraftError, match=cause):
        regraft.quantize(embedders.save(name, tmp_path / "model", head, **settings), out, to="Q8_0")


def test_capitals_are_kept_as_the_tokenizers_class_would(bert, out):
    def lowers():
        result = regraft.quantize(bert, out, to="Q8_0", overwrite=True)
        return ggufs.read(out)[0]["tokenizer.ggml.normalizer.lowercase"], "newer than b9222" in str(result.warnings)

    assert lowers() == (True, False)
    tiny.edit_json(bert / "tokenizer_config.json", do_lower_case=False, strip_accents=True)
    assert tf.AutoTokenizer.from_pretrained(bert).tokenize("B") == ["B"]
    assert lowers() == (False, True)
    write(bert / "sentence_bert_config.json", {"do_lower_case": True})
    assert lowers() == (True, False)


def test_no_torch_is_imported(bert, out):
    program = "import sys, regraft; regraft.quantize(*sys.argv[1:], to='F16'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, bert, out], text=True).strip() == "False"


@pytest.mark.parametrize("name", ["xlm-roberta", "reranker"])
def test_text_fits_the_rounding(name, tmp_path, out):
    if name == "reranker":
        folder = embedders.save("qwen3", tmp_path / "model", "ForCausalLM", embedders.judge())
        embedders.list_modules(folder, LogitScore={"true_token_id": 9, "false_token_id": 4})
    else:
        folder = embedders.list_modules(embedders.save(name, tmp_path / "model"), Pooling=MEAN)
    rows = [f"{first} {second}" for first in embedders.LINES for second in embedders.LINES]
    result = regraft.quantize(folder, out, to="Q4_0", text=tiny.write_rows(tmp_path / "text.jsonl", rows))
    assert result.fit.measure == ("kl" if name == "reranker" else "cosine")
    assert result.fit.changed
    assert result.fit.final.divergence < result.fit.steps[0].divergence
