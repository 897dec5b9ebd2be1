"""What `compare` scores in a conversation, against stock transformers on the template's own text."""

import json
import math

import pytest
import torch

import regraft
from support import tiny
from support.texts import TEMPLATE, kl, saved

WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<s> {% if m.tool_calls %}{{ m.tool_calls[0].function.name }} "
    "{{ m.tool_calls[0].function.arguments.x }}{% else %}{{ m.content }}{% endif %} </s> {% endfor %}"
)
CUTS_THOUGHTS = (
    "{% for m in messages %}<s> {{ m.content if loop.last else m.content.split('w9 ')[-1] }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> {% endif %}"
)
ASKED = {"role": "user", "content": "w4 w5"}


def pair_with(template, tmp_path):
    models = tiny.build(), tiny.disturb(tiny.build(), size=0.05)
    return [saved(model, tmp_path / name, chat_template=template) for model, name in zip(models, "ab", strict=True)]


@torch.no_grad()
def predicted(folder, text, count):
    """The log-probabilities of a text's last tokens, and those tokens."""
    ids = torch.tensor(tiny.tokenizer()(text).input_ids)
    return tiny.load(folder)(ids[None, :-1]).logits[0, -count:].log_softmax(-1), ids[-count:]


def calling(content):
    call = {"id": "1", "type": "function", "function": {"name": "w7", "arguments": json.dumps({"x": "w8"})}}
    return {"messages": [ASKED, {"role": "assistant", "content": content, "tool_calls": [call]}]}


@pytest.mark.parametrize("content", ["", None])
def test_a_tool_call_is_scored_with_the_rows_tools(content, tmp_path):
    pair, row = pair_with(WITH_TOOLS, tmp_path), calling(content) | {"tools": [{"function": {"name": "w6"}}], "id": 3}
    result = regraft.compare(*pair, text=[row] * 6)
    wanted = kl(*(predicted(one, "w6 <s> w4 w5 </s> <s> w7 w8 </s>", 3)[0] for one in pair))
    assert (result.rows[0].predictions, result.rows[0].kl.value) == (18, pytest.approx(wanted, rel=1e-4))
    assert [note.rpartition(": ")[2] for note in result.notes] == ["`id`."]


def test_a_tool_call_is_scored_though_the_template_writes_none(tmp_path):
    result = regraft.compare(*pair_with(TEMPLATE, tmp_path), text=[calling(None)] * 6)
    assert result.rows[0].predictions > 18
    assert "writes no tool calls" in result.notes[0]


def test_each_answer_is_scored_though_the_template_cuts_earlier_thoughts(tmp_path):
    pair, answers = pair_with(CUTS_THOUGHTS, tmp_path), ["w10 w11 w9 w12", "w13 w9 w14"]
    turns = [turn for answer in answers for turn in (ASKED, {"role": "assistant", "content": answer})]
    (row,) = regraft.compare(*pair, text=[{"messages": turns}] * 3).rows
    texts = [f"<s> w4 w5 </s> <s> {answers[0]}", f"<s> w4 w5 </s> <s> w12 </s> <s> w4 w5 </s> <s> {answers[1]}"]
    scored = [predicted(pair[0], text, len(answer.split())) for text, answer in zip(texts, answers, strict=True)]
    nats = -sum(float(rows.gather(1, tokens[:, None]).sum()) for rows, tokens in scored)
    assert row.bits_per_byte_a.value == pytest.approx(nats / math.log(2) / len("".join(answers)), rel=1e-4)


def test_text_that_begins_with_the_start_token_gets_it_once(tmp_path):
    pair, lines = pair_with(None, tmp_path), tiny.sentences(4)
    plain, started = (regraft.compare(*pair, text=[{"text": start + line} for line in lines]) for start in ("", "<s>"))
    assert (plain.rows[0].kl, plain.rows[0].bits_per_byte_a) == (started.rows[0].kl, started.rows[0].bits_per_byte_a)


def test_models_that_differ_only_past_a_sliding_window_are_told_apart(tmp_path):
    settings = {"class_name": "MistralForCausalLM", "max_position_embeddings": 2048}
    pair = [saved(tiny.build(sliding_window=size, **settings), tmp_path / str(size)) for size in (None, 600)]
    (tmp_path / "long.txt").write_text("\n".join(tiny.sentences(200)))
    far, near = (
        regraft.compare(*pair, text=tmp_path / "long.txt", max_tokens=500, context=size) for size in (None, 512)
    )
    assert far.rows[0].kl.value > 1e-6 > 10 * near.rows[0].kl.value


def test_more_text_than_goes_through_the_blocks_at_once(tmp_path, monkeypatch):
    pair, rows = pair_with(None, tmp_path), [{"text": line} for line in tiny.sentences(60)]
    at_once = regraft.compare(*pair, text=rows).rows[0]
    monkeypatch.setattr("regraft.models.running.examples.WAVE_TOKENS", 600)
    assert regraft.compare(*pair, text=rows).rows[0] == at_once
