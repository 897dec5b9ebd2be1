"""Distilling the scales."""

import gguf
import numpy as np
import pytest
import torch

import regraft
from regraft.encoding.encoders import ENCODERS
from regraft.fitting import distill
from regraft.formats.gguf.blocks import BLOCK_TYPES
from support import ggufs, tiny, vocabs
from support.weights import WIDE, heavy_tailed

FITTING = {"text": [{"text": " ".join(vocabs.OLD_WORDS[at : at + 30])} for at in range(16)], "no_self": True}


@pytest.mark.parametrize("name", ENCODERS)
def test_every_type_takes_a_gain_for_each_row(name):
    data, values = ENCODERS[name].encode(50 * heavy_tailed(4, 512))
    gains = np.array([1, 0.9, 1.2, 2], np.float32)
    scaled = gguf.dequantize(BLOCK_TYPES[name].scaled(data, gains), gguf.GGMLQuantizationType[name])
    assert np.abs(scaled - values * gains[:, None]).max() < 2e-3 * np.abs(values).max()


@pytest.mark.parametrize(("name", "sizes"), [("llama3", WIDE), ("mixtral", WIDE), ("gpt2", {"n_embd": 256})])
def test_the_file_is_the_model_that_was_trained(name, sizes, tmp_path, out, monkeypatch):
    """Gains are drawn at random in the place of training, and are large, so that a misplaced one would show."""
    folder, logits = ggufs.save(ggufs.build(name, **sizes), tmp_path / "model"), []

    def predict(model, batch):
        with torch.no_grad(), model.fast(False):
            logits.append(model.forward(batch).rows)

    def train(model, trainable, steps, _):
        batch = distill.Batch((steps[0][0][0][0].example,))
        predict(model, batch)
        for gain in trainable.gains.values():
            gain += 0.3 * tiny.noise(*gain.shape).to(gain.device)
        model.weights.gains = trainable.gains
        predict(model, batch)
        model.weights.gains = {}
        model.replace(forms[0].weights_of(trainable.parts()))
        predict(model, batch)
        return True

    forms, run = [], distill.Distillation.run
    monkeypatch.setattr(distill.Distillation, "run", lambda step, one: forms.append(one.form) or run(step, one))
    monkeypatch.setattr(distill, "train", train)
    result = regraft.quantize(folder, out, to="Q3_K_S", **FITTING)
    before, trained, stored = logits
    assert (stored - trained).norm() < 0.03 * (before - trained).norm()
    assert [(step.name, step.kept) for step in result.fit.steps[1:]] == [("gptq", True), ("scales", False)]


def test_narrow_files_gain_and_their_errors_are_as_saved(tmp_path, out):
    folder = ggufs.save(ggufs.build("llama3", **WIDE), tmp_path / "model")
    result = regraft.quantize(folder, out, to=["Q2_K", "Q4_K_M"], **FITTING)
    assert [file.fit.final.name for file in result.files] == ["scales", "gptq"]
    regraft.quantize(folder, tmp_path / "whole", to="F32")
    rounded, whole = ggufs.read(out / result.files[0].file)[2], ggufs.read(tmp_path / "whole")[2]
    for one in result.tensors:
        error = (rounded[one.name] - whole[one.name]).norm() / whole[one.name].norm()
        assert one.error == pytest.approx(error.item(), rel=1e-3)
