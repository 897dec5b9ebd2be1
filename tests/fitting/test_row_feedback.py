"""Feedback between rows, against the conditional means that it should give."""

import gguf
import numpy as np
import pytest
import torch

from regraft.encoding.encoder import Coded
from regraft.encoding.encoders import ENCODERS
from regraft.fitting import row_feedback
from regraft.fitting.hessians import damped
from regraft.fitting.row_feedback import in_turns
from support import tiny
from support.weights import heavy_tailed


def gradients_of_heads(rows, tokens):
    """Each head of 64 rows has a few directions that matter."""
    directions = torch.block_diag(*tiny.noise(rows, 4).split(64))
    return (directions @ tiny.noise(directions.shape[1], tokens) + 0.3 * tiny.noise(rows, tokens)).numpy()


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_S"])
@pytest.mark.parametrize("rows", [512, 192])
def test_errors_cancel_on_other_tokens_and_the_rows_keep_their_places(name, rows):
    weights, encoder = heavy_tailed(rows, 256), ENCODERS[name]
    seen, unseen = np.split(gradients_of_heads(rows, 2000), 2, axis=1)
    data, values = in_turns(weights, seen, encoder.encode)
    assert np.array_equal(gguf.dequantize(data, gguf.GGMLQuantizationType[name]), values)
    fed, alone = (np.square(unseen.T @ (one - weights)).sum() for one in (values, encoder.rounded(weights)))
    assert fed < 0.5 * alone


def test_each_turn_aims_at_what_is_best_if_the_later_rows_were_free(monkeypatch):
    monkeypatch.setattr(row_feedback, "_DAMPINGS", (0.3,))
    weights, gradients, aims = np.sign(heavy_tailed(64, 32)), gradients_of_heads(64, 400), []
    values = in_turns(weights, gradients, lambda rows: aims.append(rows) or Coded(rows, rows + 0.1)).values

    moment = torch.from_numpy(gradients @ gradients.T).double()
    order = moment.diagonal().argsort(descending=True).view(16, 4).flip(1).flatten()
    moment = moment.diagonal_scatter(damped(moment.diagonal(), 0.3))[order][:, order].numpy()
    errors = (weights - values)[order]
    for first, aim in zip(range(0, 64, 4), aims, strict=True):
        moves = np.linalg.solve(moment[first:, first:], moment[first:, :first] @ errors[:first])
        assert aim == pytest.approx(weights[order][first : first + 4] + moves[:4], abs=1e-4)


@pytest.mark.parametrize("scale", [1, 0])
def test_gradients_that_predict_nothing_change_nothing(scale):
    weights, encoder = heavy_tailed(256, 256), ENCODERS["Q4_0"]
    given = in_turns(weights, scale * tiny.noise(256, 300).numpy(), encoder.encode)
    assert np.array_equal(given.data, encoder.encode(weights).data)
