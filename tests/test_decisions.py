"""Decision models, judged by the laya and thx01 packages."""

import json
import random
import shutil
import sys

import laya
import numpy as np
import pytest
import thx01
import tiny
import torch
import transformers as tf
from laya.calibrate import records_from_labeled
from laya.common import DecisionModel
from safetensors.torch import save_file
from scipy.special import softmax
from test_fitting import GRID, loss, optimum

import regraft
from regraft import RegraftError

pytestmark = pytest.mark.filterwarnings("ignore:.*this checkpoint ships")
CONFIG = "rl_agent_config.json"
QUESTIONS = {
    "topic": {"type": "choice", "instructions": "w6 w7", "criteria": {f"w{at}": None for at in range(10, 14)}},
    "level": {"type": "score", "instructions": "w8", "criteria": ["w20", "w21", "w22"]},
    "holds": {"type": "noul", "instructions": "w9"},
}
BUCKETS = {"topic": "choice:3-5", "level": "score:3-5", "holds": "noul:2"}
STATES = tiny.sentences(40, length=6)


def decision_model(folder, *, drift=0, **settings):
    ids = {"pad_token_id": 0, "bos_token_id": 1, "cls_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}
    config = tf.ModernBertConfig(**tiny.TEXT | ids | {"max_position_embeddings": 128})
    torch.manual_seed(0)
    model = tiny.disturb(DecisionModel(tf.ModernBertModel(config), head_layers=1, n_act=2), size=0.25)
    tiny.disturb(model, size=0.02 * bool(drift), seed=drift)
    config.save_pretrained(folder / "encoder")
    tiny.tokenizer(cls_token="<s>", sep_token="</s>", mask_token="w4").save_pretrained(folder / "tokenizer")
    save_file(model.state_dict(), folder / "model.safetensors")
    own = {"encoder": "./tiny", "head_layers": 1, "act_costs": {"ask": 1}, "max_len": 128, "head_max_len": 48}
    stale = {"temperature": [4, 4, 4], "temperature_by_options": {"choice:11+": 0.1006, "noul:2": 9}}
    (folder / CONFIG).write_text(json.dumps(own | stale | settings))
    return folder


def raw_logits(folder, states=STATES, questions=QUESTIONS):
    """From a copy, because loading rewrites a file."""
    agent = laya.load(str(shutil.copytree(folder, folder.with_name(f"{folder.name}-copy"))), device="cpu")
    records = records_from_labeled(agent, [(state, questions, dict.fromkeys(questions, (0,))) for state in states])
    shutil.rmtree(folder.with_name(f"{folder.name}-copy"))
    return {
        name: [np.float64(record[1]) for record in records[at :: len(questions)]] for at, name in enumerate(questions)
    }


def answered(logits):
    """Rows for `loss` by question, and the same answers as rows for regraft."""
    chooser = random.Random(0)
    rows = {
        name: [{"logits": z, "label": chooser.choices(range(len(z)), softmax(z / 1.5))[0]} for z in own]
        for name, own in logits.items()
    }
    gold = [
        {"topic": f"w{10 + topic['label']}", "level": level["label"], "holds": bool(holds["label"])}
        for topic, level, holds in zip(*rows.values(), strict=True)
    ]
    return rows, [
        {"state": state, "questions": QUESTIONS, "gold": own} for state, own in zip(STATES, gold, strict=True)
    ]


def assert_answers_use(folder, temperatures):
    logits = raw_logits(folder, STATES[:1])
    for package in (laya, thx01):
        answers = package.load(str(folder), device="cpu").predict(STATES[0], QUESTIONS)["answers"]
        for name, bucket in BUCKETS.items():
            expected = softmax(logits[name][0] / temperatures[bucket])
            found = answers[name].get("probabilities") or {
                "false": 1 - answers[name]["noul"],
                "true": answers[name]["noul"],
            }
            assert list(found.values()) == pytest.approx(expected, abs=2e-4)
            assert expected != pytest.approx(softmax(logits[name][0] / 4), abs=2e-3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return decision_model(tmp_path_factory.mktemp("decision") / "model")


@pytest.fixture(scope="module")
def truth(model):
    return answered(raw_logits(model))


@pytest.fixture
def data(truth, tmp_path):
    return tiny.write_rows(tmp_path / "data.jsonl", truth[1])


def test_both_packages_answer_with_the_refitted_temperatures(model, truth, data, out):
    before = tiny.snapshot(model)
    result = regraft.calibrate(model, out, data=data, shard_size="1KB")
    expected = {BUCKETS[name]: np.clip(optimum(lambda t, r=own: loss(r, t)), 0.5, 5) for name, own in truth[0].items()}
    config = tiny.read_json(out / CONFIG)
    assert config["temperature_by_options"] == pytest.approx(expected, rel=1e-4)  # The stale bucket is gone.
    assert config["temperature"] == pytest.approx(list(expected.values()), rel=1e-4)
    shipped = [loss(own, 5 if name == "holds" else 4) for name, own in truth[0].items()]
    assert result.before.log_loss.value == pytest.approx(np.mean(shipped), rel=1e-5)
    assert_answers_use(out, expected)
    assert regraft.verify(out, [model, data]).faults == []
    assert tiny.snapshot(model) == before


def test_the_rule_of_thx01(model, truth, tmp_path, out):
    rows = [*truth[1][:-1], truth[1][-1] | {"gold": truth[1][-1]["gold"] | {"level": None}}]
    result = regraft.calibrate(model, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows), rule="thx01")
    topic, holds = (min(GRID, key=lambda t, name=name: loss(truth[0][name], t)) for name in ("topic", "holds"))
    config = tiny.read_json(out / CONFIG)
    assert config["temperature_by_options"] == {"choice:3-5": topic, "noul:2": holds}
    assert config["temperature"] == [topic, 1.0, holds]
    assert "1 question with no gold answer" in result.notes[0]


def test_the_fit_stays_in_the_loaders_range(model, truth, tmp_path, out):
    rows = [
        row | {"gold": {"level": int(level["logits"].argmax()), "holds": not holds["logits"].argmax()}}
        for row, level, holds in zip(truth[1], truth[0]["level"], truth[0]["holds"], strict=True)
    ]
    result = regraft.calibrate(model, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows))
    assert tiny.read_json(out / CONFIG)["temperature"] == [result.temperature, 0.5, 5]
    assert result.at_bound
    assert "no choice questions" in result.warnings[0]


@pytest.mark.parametrize("layout", ["sequential", "parallel"])
def test_questions_are_put_as_laya_puts_them(layout, tmp_path, out):
    folder = decision_model(tmp_path / "model", option_layout=layout, temperature=[1, 1, 1])
    states = [tiny.sentences(9), {"text": " w5 w6 "}]
    question = {
        "type": "choice",
        "instructions": {"é": " w7 "},
        "criteria": ["w10", "w11", 12],
        "option_order": [2, 0, 1],
    }
    rows = [{"state": state, "questions": {"q": question}, "gold": {"q": 12}} for state in states]
    result = regraft.calibrate(folder, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows))
    expected = loss([{"logits": z, "label": 0} for z in raw_logits(folder, states, {"q": question})["q"]], 1)
    assert (result.before.log_loss.value, result.truncated) == (pytest.approx(expected, rel=1e-4), 1)


def test_questions_are_put_as_thx01_puts_them(tmp_path, out):
    folder, states = decision_model(tmp_path / "model"), [tiny.sentences(9), "w5"]
    question = QUESTIONS["topic"] | {
        "criteria": dict(zip(("a", "b", "c", "d"), tiny.sentences(4, length=9), strict=True))
    }
    rows = [{"state": state, "questions": {"q": question}, "gold": {"q": "b"}} for state in states]
    result = regraft.calibrate(folder, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows), rule="thx01")
    answers = thx01.load(str(folder), device="cpu").predict_batch(states, {"q": question})
    expected = -np.log([answer["answers"]["q"]["probabilities"]["b"] for answer in answers]).mean()
    assert result.before.log_loss.value == pytest.approx(expected, abs=1e-3)


def test_shuffled_subsets_keep_the_answer_and_fill_every_bucket(model, tmp_path, monkeypatch):
    from regraft.calibration.decisions import Decisions

    seen, score = [], Decisions.score
    monkeypatch.setattr(Decisions, "score", lambda self, *rest: seen.append(self.questions) or score(self, *rest))
    questions = QUESTIONS | {"many": QUESTIONS["topic"] | {"criteria": [f"w{at}" for at in range(10, 40)]}}
    rows = [{"state": state, "questions": questions, "gold": {"topic": "w11", "many": "w11"}} for state in STATES[:8]]
    data = tiny.write_rows(tmp_path / "data.jsonl", rows)
    for at, seed in enumerate((0, 0, 1)):
        result = regraft.calibrate(model, tmp_path / str(at), data=data, shuffle_options="5:24", seed=seed, min_count=8)
    assert set(result.calibration.buckets) == {"choice:3-5", "choice:6-10", "choice:11+"}
    assert seen[0] == seen[1] != seen[2]
    offered = [list(question.content[1]["criteria"]) for question in seen[0]]
    assert {options[question.target.index(1)] for options, question in zip(offered, seen[0], strict=True)} == {"w11"}
    assert all(sorted(options) == list(QUESTIONS["topic"]["criteria"]) for options in offered[::4])
    assert len({tuple(options) for options in offered[::4]}) > 1
    assert all(5 <= len(options) <= 24 for at, options in enumerate(offered) if at % 4)


def test_questions_that_do_not_fit_are_counted(model, truth, tmp_path, out):
    odd = {"many": QUESTIONS["topic"] | {"criteria": list(range(99))}, "one": QUESTIONS["level"] | {"criteria": ["w5"]}}
    rows = [*truth[1][:3], {"state": "w5", "questions": odd, "gold": {"many": 3, "one": 0}}]
    result = regraft.calibrate(model, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows))
    assert (result.questions, result.skipped) == (9, 2)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"gold": {"topic": "w99"}}, {}, "Line 1 of .* asks 'topic', which has the unknown label 'w99'"),
        ({"gold": {"level": 3}}, {}, "unknown label 3; it must be an index from 0 to 2"),
        ({"gold": {"holds": "maybe"}}, {}, "unknown label 'maybe'"),
        ({"gold": {"other": 1}}, {}, "not among its questions"),
        ({"gold": {}}, {}, "No row has a question"),
        ({"gold": "w10"}, {}, "needs `gold` as an object"),
        ({"questions": QUESTIONS | {"holds": {"type": "bool", "instructions": "w9"}}}, {}, "the types are"),
        ({"questions": QUESTIONS | {"topic": {"type": "choice", "instructions": "w9"}}}, {}, "`criteria`"),
        ({}, {"by": "state"}, "--by cannot be used"),
        ({}, {"min_temperature": 6}, "from 0.5 to 5"),
    ],
)
def test_what_is_refused(model, truth, tmp_path, out, fields, options, message):
    with pytest.raises(RegraftError, match=message):
        regraft.calibrate(model, out, data=tiny.write_rows(tmp_path / "d.jsonl", [truth[1][0] | fields]), **options)


def test_a_model_that_its_loader_would_refuse(data, tmp_path, out):
    with pytest.raises(RegraftError, match=r"head\.layers\.1\..* is missing"):
        regraft.calibrate(decision_model(tmp_path / "model", head_layers=2), out, data=data)


def test_without_the_extra(model, data, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "laya.common", None)
    with pytest.raises(RegraftError, match=r"pip install 'regraft\[laya\]'"):
        regraft.calibrate(model, out, data=data)
