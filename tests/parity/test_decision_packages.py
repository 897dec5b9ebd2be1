"""Decision models in laya and thx01 themselves. REGRAFT_PEER_DECISION names an environment with both and no regraft."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import regraft
from support import tiny
from support.deciding import (
    CONFIG,
    QUESTIONS,
    STATES,
    answered,
    assert_answers_use,
    decision_model,
    probabilities,
    raw_logits,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*this checkpoint ships")
ASK = """
import importlib, json, sys
asked, found = json.load(sys.stdin), []
for package, folder, states, questions in asked:
    agent = importlib.import_module(package).load(folder, device="cpu")
    found.append([agent.predict(state, questions)["answers"] for state in states])
print(json.dumps(found))
"""


def ask(*requests):
    """For each (package, folder, states, questions), the answers for each state."""
    python = Path(os.environ["REGRAFT_PEER_DECISION"]) / "bin" / "python"
    done = subprocess.run(
        [python, "-I", "-c", ASK], input=json.dumps(requests, default=str), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("rule", ["exact", "thx01"])
def test_a_soup_loads_and_answers_with_its_new_temperatures(rule, tmp_path, out):
    parents = [decision_model(tmp_path / f"parent{drift}", drift=drift) for drift in (1, 2)]
    truth, rows = answered(raw_logits(decision_model(tmp_path / "middle")))
    result = regraft.soup(parents, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows), weights="3,7", rule=rule)
    saved = tiny.read_json(out / CONFIG)["temperature_by_options"]
    for answers in ask(*((package, out, STATES, QUESTIONS) for package in ("laya", "thx01"))):
        assert_answers_use(answers[0], out, saved)
        # The package's own probabilities put the rows' loss where regraft put it, but for the cross-validation.
        given = [probabilities(own[name])[truth[name][at]["label"]] for at, own in enumerate(answers) for name in own]
        assert -np.log(given).mean() <= min(result.before.log_loss.value, result.after.log_loss.value)
    if rule == "exact":
        assert regraft.verify(out).faults == []  # Loading rewrote nothing.


def test_questions_are_put_as_thx01_puts_them(tmp_path, out):
    folder, states = decision_model(tmp_path / "model"), [tiny.sentences(9), "w5"]
    question = QUESTIONS["topic"] | {"criteria": dict(zip("abcd", tiny.sentences(4, length=9), strict=True))}
    rows = [{"state": state, "questions": {"q": question}, "gold": {"q": "b"}} for state in states]
    result = regraft.calibrate(folder, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows), rule="thx01")
    (answers,) = ask(("thx01", folder, states, {"q": question}))
    expected = -np.log([answer["q"]["probabilities"]["b"] for answer in answers]).mean()
    assert result.before.log_loss.value == pytest.approx(expected, abs=1e-3)
