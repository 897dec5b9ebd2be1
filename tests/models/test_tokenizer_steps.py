"""A tokenizer that transformers saved again, which for GPT2Tokenizer drops whatever else its file had."""

import json

import pytest
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

import regraft
from support import tiny
from support.merges import said

TEXT = "a  12"


def digit_splitting(folder, tokenizer_class):
    """As SmolLM2's is published."""
    tokens = ["<|endoftext|>", "a", "1", "2", "Ġ", "12", "ĠĠ"]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, [("1", "2"), ("Ġ", "Ġ")]))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    return tf.AutoTokenizer.from_pretrained(folder)


def ids_by_the_file(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids


@pytest.mark.parametrize("command", ["apply", "merge"])
def test_a_dropped_step_is_put_back(command, base, tuned, adapter, out):
    tokenizer = digit_splitting(base, "GPT2Tokenizer")
    tokenizer.add_tokens(["<tool>"])
    for folder in (adapter, tuned):
        tiny.save(tokenizer, folder)
    assert ids_by_the_file(adapter) != ids_by_the_file(base)
    if command == "apply":
        result = regraft.apply(base, adapter, out)
    else:
        result = regraft.merge([tuned], out, base=base, method="task_arithmetic")
    assert said(result.notes, "Digits")
    assert ids_by_the_file(out) == ids_by_the_file(base)
    assert tf.AutoTokenizer.from_pretrained(out).encode(f"{TEXT}<tool>") == tokenizer.encode(f"{TEXT}<tool>")


def test_a_step_that_was_taken_out_on_purpose_stays_out(base, adapter, out):
    tokenizer = digit_splitting(base, "PreTrainedTokenizerFast")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    regraft.apply(base, tiny.save(tokenizer, adapter), out)
    assert ids_by_the_file(out) == tokenizer.encode(TEXT) != ids_by_the_file(base)


def test_diff_shows_it(base, tuned):
    tiny.save(digit_splitting(base, "GPT2Tokenizer"), tuned)
    assert said(regraft.diff(base, tuned).sides.tokenizer, "Digits, ByteLevel → ByteLevel")
    tiny.edit_json(tuned / "tokenizer_config.json", add_prefix_space=True)
    assert said(regraft.diff(base, tuned).sides.tokenizer, "pre-tokenizer")
