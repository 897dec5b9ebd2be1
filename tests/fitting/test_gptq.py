"""Error feedback, against the recursion that the paper gives."""

import gguf
import numpy as np
import pytest
import torch

from regraft.encoding.encoder import Encoder
from regraft.encoding.encoders import ENCODERS
from regraft.encoding.scaled_rows import Float8Rows, Int4Groups
from regraft.fitting.gptq import Ldl, backwards, gptq_quantize
from regraft.fitting.hessians import Hessian, damped
from support import tiny
from support.weights import heavy_tailed


def correlated(width):
    return tiny.noise(2000, width) @ (torch.eye(width) + 0.2 * tiny.noise(width + 1, width)[1:])


def factored(inputs, damping, group_size=32):
    hessian = Hessian(inputs.shape[1], "cpu", torch.float32, backwards(inputs.square().sum(0), group_size))
    hessian.add(inputs)
    return Ldl.of(hessian.sure_factor(damping).lower, hessian.order)


def error(values, weights, inputs):
    return np.linalg.norm((values - weights) @ inputs.numpy().T)


@pytest.mark.parametrize(
    ("encoder", "levels"),
    [
        (ENCODERS["Q4_K"], range(16)),
        (ENCODERS["Q3_K"], range(-4, 4)),
        (ENCODERS["IQ4_NL"], gguf.quants.IQ4_NL.kvalues),
        (Int4Groups("w4a16", "float32", 128), range(-8, 8)),
    ],
    ids=lambda one: getattr(one, "name", ""),
)
def test_with_the_scales_that_it_chose_feedback_equals_gptq_as_published(encoder, levels, monkeypatch):
    weights, inputs, size, finished = heavy_tailed(8, 512), correlated(512), encoder.group_size(512), []
    finish = Encoder.finish
    monkeypatch.setattr(
        Encoder, "finish", lambda self, tiles, rows: finished.append(tiles) or finish(self, tiles, rows)
    )
    feedback = factored(inputs, 0.01, size)
    given = gptq_quantize(weights, encoder, feedback, torch.float32).values
    steps, offsets = np.split(finished[0].steps[0, :, :8], 2)

    moment = (inputs.T @ inputs).double()
    moment.diagonal().copy_(damped(moment.diagonal(), 0.01))
    inverse, moving, values = moment.inverse().numpy(), weights.astype(np.float64), np.zeros_like(weights)
    for column in feedback.order:
        grid = np.outer(steps[column // size], levels) - offsets[column // size, :, None]
        values[:, column] = grid[range(8), np.abs(grid - moving[:, column, None]).argmin(1)]
        moving -= np.outer((moving[:, column] - given[:, column]) / inverse[column, column], inverse[column])
        inverse -= np.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    assert np.isclose(given, values).mean() > 0.999


@pytest.mark.parametrize("name", ENCODERS)
def test_every_type_gains_and_stores_the_values_that_it_chose(name):
    weights, inputs, encoder = heavy_tailed(8, 512), correlated(512), ENCODERS[name]
    data, values = gptq_quantize(weights, encoder, factored(inputs, 0.01), torch.bfloat16)
    assert np.array_equal(gguf.dequantize(data, gguf.GGMLQuantizationType[name]), values)
    assert error(values, weights, inputs) < 0.85 * error(encoder.rounded(weights), weights, inputs)


def test_rows_of_any_width_gain():
    weights, inputs, encoder = heavy_tailed(8, 301), correlated(301), Float8Rows("fp8", "bfloat16")
    values = gptq_quantize(weights, encoder, factored(inputs, 0.01), torch.float32).values
    assert error(values, weights, inputs) < 0.85 * error(encoder.rounded(weights), weights, inputs)


@pytest.mark.parametrize("run", [64, 1])
def test_a_matrix_may_store_its_columns_in_another_order(run):
    columns = np.random.default_rng(0).permutation(np.arange(256).reshape(-1, run)).reshape(-1)
    weights, inputs, encoder = heavy_tailed(64, 256), correlated(256), ENCODERS["Q4_K"]
    given, wanted = (
        error(gptq_quantize(weights, encoder, feedback, torch.float32).values, weights, inputs[:, columns])
        for feedback in (factored(inputs, 0.01).for_columns(columns), factored(inputs[:, columns], 0.01))
    )
    assert given == pytest.approx(wanted, rel=0.02)


def test_inputs_that_the_text_leaves_idle_still_serve_other_text():
    encoder, weights, inputs = ENCODERS["Q4_0"], heavy_tailed(64, 256), correlated(256)
    inputs[:, ::4] *= 0.02
    given = gptq_quantize(weights, encoder, factored(inputs, 0.6), torch.float32).values
    fitted, plain = (np.linalg.norm((values - weights)[:, ::4]) for values in (given, encoder.rounded(weights)))
    assert fitted < 1.3 * plain
