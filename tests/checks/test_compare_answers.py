"""The answers that `compare` shows side by side, against greedy decoding in stock transformers."""

import html

import pytest
import torch

import regraft
from regraft.checks.answers import parting
from regraft.checks.results import END
from support import tiny
from support.cli import run
from support.texts import TEMPLATE, saved

ROWS = [{"prompt": line, "completion": "w7 w8 w9 w10"} for line in tiny.sentences(8, length=6)]
NASTY = "<b>w5</b> [red]\x1b[2J"


@pytest.fixture
def pair(tmp_path):
    """Only the first has a chat template."""
    first = saved(tiny.build(), tmp_path / "a", chat_template=TEMPLATE)
    return first, saved(tiny.disturb(tiny.build(), size=0.004), tmp_path / "b")


def greedy(folder, prompt):
    tokenizer = tiny.tokenizer()
    ids = torch.tensor([tokenizer(f"<s> {prompt} </s> <s>").input_ids])
    tokens = tiny.load(folder).generate(ids, max_new_tokens=48, do_sample=False)[0, ids.shape[1] :]
    return [END if token == "</s>" else token for token in tokenizer.convert_ids_to_tokens(tokens)]


def test_they_part_where_greedy_decoding_of_the_same_tokens_does(pair, monkeypatch):
    monkeypatch.setattr("regraft.models.running.model.RunningModel.fast_dtype", torch.float32)
    prompts = regraft.compare(*pair, text=ROWS).prompts
    assert len(prompts) == 3
    for answered in prompts:
        wanted = [greedy(folder, answered.prompt) for folder in pair]
        assert [[piece.strip() for piece in answer.pieces] for answer in answered.answers] == wanted
        first = next(at for at, (a, b) in enumerate(zip(*wanted, strict=False)) if a != b)
        assert [answer.parts_at for answer in answered.answers] == [first, first]


@pytest.mark.parametrize(
    ("first", "second", "places"),
    [
        (["a", " the", " cat"], ["a", " then"], (1, 1)),
        (["a", "b", " c"], ["ab", " d"], (2, 1)),
        (["a", END], ["a", " b"], (1, 1)),
        (["a", "b", END], ["ab", END], None),
        (["a", " b"], ["a b", " c"], None),
    ],
)
def test_the_place_is_the_start_of_a_token_in_both(first, second, places):
    assert parting(first, second) == places


def test_nothing_is_generated_for_plain_text_or_where_every_token_agrees(pair):
    assert regraft.compare(*pair, text=[{"text": line} for line in tiny.sentences(8)]).prompts == []
    assert regraft.compare(pair[0], pair[0], text=ROWS).prompts == []


def test_a_model_that_does_not_fit_whole_is_not_made_to_generate(pair, monkeypatch):
    monkeypatch.setattr("regraft.models.running.memory.Footprint.further_weights", 1 << 60)
    result = regraft.compare(*pair, text=ROWS)
    assert (result.prompts, result.rows[0].kl.value > 0) == ([], True)
    assert "No answers are shown" in result.notes[-1]


def test_a_prompt_stays_text_and_out_of_output_folders(pair, tmp_path, out):
    text = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"prompt": f"{NASTY} {row['prompt']}"} for row in ROWS])
    printed = run("compare", *pair, "--text", text, "--html", tmp_path / "page.html").stdout
    page, harmless = (tmp_path / "page.html").read_text(encoding="utf-8"), NASTY.replace("\x1b", "\\x1b")
    assert (printed.count(harmless), printed.count("[[") - 1) == (3, 6)
    assert (page.count(html.escape(harmless)), page.count("<mark>")) == (3, 6)
    regraft.merge(pair, out)
    run("compare", *pair, "--text", text, "--html", out / "page.html")
    assert "[red]" not in (out / "page.html").read_text(encoding="utf-8")
