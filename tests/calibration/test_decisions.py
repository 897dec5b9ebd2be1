"""Decision models, judged by the laya package."""

import shutil
import sys

import numpy as np
import pytest
from laya import train
from safetensors.torch import save_file

import regraft
from regraft import RegraftError
from support import tiny
from support.deciding import (
    BUCKETS,
    CONFIG,
    QUESTIONS,
    STATES,
    answered,
    assert_answers_use,
    decision_model,
    laya_answers,
    raw_logits,
)
from support.temperatures import GRID, loss, optimum

pytestmark = pytest.mark.filterwarnings("ignore:.*this checkpoint ships")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return decision_model(tmp_path_factory.mktemp("decision") / "model")


@pytest.fixture(scope="module")
def truth(model):
    return answered(raw_logits(model))


@pytest.fixture
def data(truth, tmp_path):
    return tiny.write_rows(tmp_path / "data.jsonl", truth[1])


def test_laya_answers_with_the_refitted_temperatures(model, truth, data, out):
    before = tiny.snapshot(model)
    result = regraft.calibrate(model, out, data=data, shard_size="1KB")
    expected = {BUCKETS[name]: np.clip(optimum(lambda t, r=own: loss(r, t)), 0.5, 5) for name, own in truth[0].items()}
    config = tiny.read_json(out / CONFIG)
    assert config["temperature_by_options"] == pytest.approx(expected, rel=1e-4)  # The stale bucket is gone.
    assert config["temperature"] == pytest.approx(list(expected.values()), rel=1e-4)
    shipped = [loss(own, 5 if name == "holds" else 4) for name, own in truth[0].items()]
    assert result.before.log_loss.value == pytest.approx(np.mean(shipped), rel=1e-5)
    assert_answers_use(laya_answers(out), out, expected)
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


LAYAS_ANSWERS = [
    {"gold": {"holds": {"probabilities": {"true": 1.0, "false": 0.0}, "label": "true"}}},
    {"gold": {"topic": {"probabilities": {"w11": 3, "w13": 1}}, "level": {"probabilities": {"0": 0.2, "2": 0.8}}}},
    {"gold": {"holds": {"probabilities": {"true": 0.9}}, "level": {"probabilities": {"1": 0}}}},
    {"expected": {"topic": "w12", "level": 1.25, "holds": "yes"}},
    {"expected": {"topic": " ", "level": "2", "holds": 0}},
    {"gold": {"holds": {"probabilities": {"true": 0.3, "false": 0.7}}}, "expected": {"holds": True, "level": 0}},
]


def loss_in_layas_trainer(model, rows):
    losses = []
    for row in rows:
        for name, question in row["questions"].items():
            asked = row | {"questions": {name: question}}
            for item in train.items_from_rows(tiny.tokenizer(mask_token="w4"), [asked], 128, 48)[0]:
                (logits,) = raw_logits(model, [row["state"]], asked["questions"])[name]
                losses.append(loss([{"logits": logits, "label": item["target"]}], 1))
    return len(losses), pytest.approx(np.mean(losses), rel=1e-4)


def test_the_rows_of_layas_trainer_are_read_as_it_reads_them(tmp_path, out):
    model = decision_model(tmp_path / "model", temperature=[1, 1, 1], temperature_by_options={})
    rows = [{"state": STATES[at], "questions": QUESTIONS, **answers} for at, answers in enumerate(LAYAS_ANSWERS)]
    result = regraft.calibrate(model, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows))
    assert (result.questions, result.before.log_loss.value) == loss_in_layas_trainer(model, rows)

    table = tmp_path / "data.csv"
    table.write_text("text,label\nw5 w6,w12\nw7,w10\nw8,\nw9 w5,w12\n")
    result = regraft.calibrate(model, out, data=table, overwrite=True)
    assert (result.questions, result.before.log_loss.value) == loss_in_layas_trainer(model, train.read_data(str(table)))


def test_components_and_sub_folders_come_along(data, tmp_path, out):
    model = decision_model(tmp_path / "model")
    (model / "router").mkdir()
    (model / "router/config.json").write_text("{}")
    save_file({"weight": tiny.noise(2, 32)}, model / "router/model.safetensors")
    regraft.calibrate(model, out, data=data, shard_size="1KB")
    assert {str(name) for name in tiny.snapshot(out).keys() ^ tiny.snapshot(model).keys()} == {"regraft.json"}
    for part in (".", "router"):
        tiny.assert_same_bits(out / part, model / part)


def test_what_described_the_old_temperatures_is_gone(data, tmp_path, out):
    training = {"laya_train": {"epochs": 3}, "laya_train_calibration": {}, "abstention_thresholds": {"noul:2": 0.9}}
    folder = decision_model(tmp_path / "model", training=training)
    (folder / "calibration.json").write_text('{"version": 2, "temperature": [3, 3, 3]}')
    (folder / "config.json").write_text('{"model_type": "modernbert"}')
    regraft.calibrate(folder, out, data=data)
    assert tiny.read_json(out / CONFIG)["training"] == {"laya_train": {"epochs": 3}}
    assert not (out / "calibration.json").exists()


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


def test_a_choice_that_thx01_answers_in_rounds_is_fitted_at_their_sizes(model, tmp_path, out):
    tiny.edit_json(folder := shutil.copytree(model, tmp_path / "thx01") / CONFIG, tournament_above=8)
    questions = {"many": QUESTIONS["topic"] | {"criteria": [f"w{at}" for at in range(10, 22)]}}
    rows = [{"state": state, "questions": questions, "gold": {"many": "w11"}} for state in STATES[:8]]
    result = regraft.calibrate(folder.parent, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows))
    assert {group.name for group in result.groups} == {"choice", "choice:3-5", "choice:6-10"}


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
        ({"gold": {"holds": {"probabilities": {"true": -1}}}}, {}, "not all numbers from 0 up"),
        ({"gold": {"topic": {"probabilities": {"w99": 1}}}}, {}, "unknown label 'w99'"),
        ({"gold": None, "expected": {"level": 2.5}}, {}, "unknown label 2.5"),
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
