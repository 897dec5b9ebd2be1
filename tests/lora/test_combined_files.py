"""The files of a sum of adapters, as transformers reads them once it is applied."""

import shutil

import pytest
import transformers as tf

import regraft
from regraft import RegraftError
from support import tiny
from support.merges import said


def twins(adapter, *tokenizers):
    return [tiny.save(one, shutil.copytree(adapter, adapter.with_name(f"a{at}"))) for at, one in enumerate(tokenizers)]


def test_the_heaviest_chat_gives_the_template_and_each_its_stop(base, adapter, tmp_path, out):
    chats = (tiny.tokenizer(eos_token=stop, chat_template=stop) for stop in ("w5", "w6"))
    adapters = twins(adapter, tiny.tokenizer(), *chats)
    result = regraft.adapter_combine(adapters, tmp_path / "sum", weights=[1, 0.2, 0.5])
    assert said(result.warnings, "chat templates")
    regraft.apply(base, tmp_path / "sum", out)
    assert tf.AutoTokenizer.from_pretrained(out).chat_template == "w6"
    assert tiny.load(out).generation_config.eos_token_id == [6, 2, 5]


def test_one_id_for_two_tokens_is_refused(adapter, out):
    tokenizers = [tiny.tokenizer(60, additional_special_tokens=[token]) for token in ("<a>", "<b>")]
    with pytest.raises(RegraftError, match="add different tokens"):
        regraft.adapter_combine(twins(adapter, *tokenizers), out)
