"""Tiny decision models, and their logits as laya computes them."""

import json
import random
import shutil

import laya
import numpy as np
import pytest
import torch
import transformers as tf
from laya.calibrate import records_from_labeled
from laya.common import DecisionModel
from safetensors.torch import save_file
from scipy.special import softmax

from support import tiny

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


def probabilities(answer):
    return list(answer["probabilities"].values()) if "probabilities" in answer else [1 - answer["noul"], answer["noul"]]


def assert_answers_use(answers, folder, temperatures):
    """`answers` are a package's for the first state."""
    logits = raw_logits(folder, STATES[:1])
    for name, bucket in BUCKETS.items():
        expected = softmax(logits[name][0] / temperatures[bucket])
        assert probabilities(answers[name]) == pytest.approx(expected, abs=2e-4)
        assert expected != pytest.approx(softmax(logits[name][0] / 4), abs=2e-3)


def laya_answers(folder):
    return laya.load(str(folder), device="cpu").predict(STATES[0], QUESTIONS)["answers"]
