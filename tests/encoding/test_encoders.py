"""Each type's bytes, as the `gguf` package reads them, and its search, against trying everything."""

import gguf
import numpy as np
import pytest
import torch

from regraft.encoding.codebooks import FromCodebook
from regraft.encoding.encoders import ENCODERS
from regraft.encoding.scaled_rows import Float8Rows, Int4Groups
from regraft.formats.gguf.blocks import BLOCK_TYPES
from support.weights import heavy_tailed

UNEVEN = np.random.default_rng(1).lognormal(0, 1, 512).astype(np.float32)


def decoded(name, data):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_any_bytes_decode_as_in_the_gguf_package(name):
    data = np.random.default_rng(0).integers(0, 256, (300, BLOCK_TYPES[name].nbytes), np.uint8)
    ours, theirs = (np.nan_to_num(one, nan=1) for one in (BLOCK_TYPES[name].decode(data), decoded(name, data)))
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("importance", [None, UNEVEN], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", ENCODERS)
def test_the_gguf_package_decodes_the_values_that_were_chosen(name, importance):
    weights, encoder = heavy_tailed(40), ENCODERS[name]
    weights[0], weights[1], weights[2], weights[3, 1:], weights[4] = 0, 0.5, -0.5, 0, 1e-20
    weights[5], weights[6, :32] = np.abs(weights[5]), 300
    data, values = encoder.encode(weights, importance)
    np.testing.assert_array_equal(decoded(name, data), values)
    assert not values[[0, 4]].any()
    if not isinstance(encoder, FromCodebook):  # No entry has a zero, and few are flat.
        rtol, atol = (0.02, 2e-3) if name.startswith("IQ4") else (0.01, 1e-4)
        np.testing.assert_allclose(values[:5], weights[:5], rtol=rtol, atol=atol)
    bits, factor = int(name.removeprefix("I")[1]), 2 if name == "IQ3_XXS" else 1.8
    assert np.linalg.norm(values[7:] - weights[7:]) < factor * 2.0**-bits * np.linalg.norm(weights[7:])


@pytest.mark.parametrize("name", ENCODERS)
def test_a_row_does_not_depend_on_the_others(name):
    weights = heavy_tailed(40)
    assert np.array_equal(*(ENCODERS[name].encode(rows, UNEVEN).data[-3:] for rows in (weights, weights[-3:])))


def test_q8_0_has_ggmls_bytes():
    weights = torch.from_numpy(heavy_tailed(400)).bfloat16().float().numpy()
    assert np.array_equal(ENCODERS["Q8_0"].encode(weights).data, gguf.quantize(weights, gguf.GGMLQuantizationType.Q8_0))


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_the_search_beats_ggmls_plain_scales(name):
    weights = heavy_tailed()
    theirs = decoded(name, gguf.quantize(weights, gguf.GGMLQuantizationType[name]))
    assert np.linalg.norm(ENCODERS[name].rounded(weights) - weights) < 0.98 * np.linalg.norm(theirs - weights)


def test_the_search_comes_close_to_trying_every_scale_and_minimum():
    weights = heavy_tailed(2)
    data, values = ENCODERS["Q4_K"].encode(weights, UNEVEN)
    units = data.reshape(-1, 144)[:, :4].copy().view(np.float16).astype(np.float32).repeat(8, axis=0)
    steps = units[:, 0, None, None, None] * np.arange(1, 64)[:, None, None]
    shifted = weights.reshape(-1, 1, 1, 32) + units[:, 1, None, None, None] * np.arange(64)[:, None]
    misses = shifted - steps * np.rint(shifted / steps).clip(0, 15)
    least = (misses**2 * np.tile(UNEVEN, 2).reshape(-1, 1, 1, 32)).sum(-1).min((1, 2)).sum()
    assert 0.9999 < ((values - weights) ** 2 * UNEVEN).sum() / least < 1.03


@pytest.mark.parametrize("name", ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"])
def test_no_entry_of_the_codebook_is_nearer(name):
    weights, encoder, entries = heavy_tailed(4), ENCODERS[name], BLOCK_TYPES[name].codebook
    values, shape = encoder.encode(weights, UNEVEN).values, (-1, 1, entries.shape[1])
    # A step divides a group's values into magnitudes that the codebook has; the first of them gives the candidates.
    groups = np.abs(values).reshape(-1, BLOCK_TYPES[name].group_size)
    steps = [
        next(step for step in group[0] / np.unique(entries) if are_entries(group / step, entries)) for group in groups
    ]
    candidates = np.sign(values).reshape(shape) * np.repeat(steps, groups.shape[1]).reshape(shape) * entries
    costs = np.tile(UNEVEN, 4).reshape(shape)
    least = (costs * (candidates - weights.reshape(shape)) ** 2).sum(-1).min(1)
    np.testing.assert_allclose((costs * (values - weights).reshape(shape) ** 2).sum((1, 2)), least, rtol=1e-3)


def are_entries(magnitudes, entries):
    return np.isclose(magnitudes.reshape(-1, 1, entries.shape[1]), entries).all(2).any(1).all()


@pytest.mark.parametrize("width", [512, 510])
def test_fp8_codes_are_torchs(width):
    weights = (heavy_tailed() * np.logspace(-6, 0, 512, dtype=np.float32))[:, :width]
    data, values = Float8Rows("fp8", "float32").encode(weights)
    steps = data[:, width:].copy().view(np.float32)
    expected = torch.from_numpy(weights * (1 / steps)).to(torch.float8_e4m3fn)
    assert np.array_equal(data[:, :width], expected.view(torch.uint8))
    assert np.array_equal(values, expected.float().numpy() * steps)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("size", [1, 1e-4])
def test_int4_scales_are_those_of_their_dtype(dtype, size):
    data, values = Int4Groups("w4a16", dtype, 128).encode(size * heavy_tailed())
    steps = torch.from_numpy(data[:, 256:].copy()).view(getattr(torch, dtype)).float().numpy()
    levels = np.stack([data[:, :256] & 15, data[:, :256] >> 4], -1).reshape(24, 512).astype(np.float32) - 8
    assert np.array_equal(values, levels * steps.repeat(128, axis=1))
    assert np.linalg.norm(values - size * heavy_tailed()) < 0.16 * size * np.linalg.norm(heavy_tailed())


@pytest.mark.parametrize("encoder", [*ENCODERS.values(), Int4Groups("w4a16", "float16", 32)], ids=lambda one: one.name)
@pytest.mark.parametrize("importance", [None, UNEVEN], ids=["plain", "weighted"])
def test_a_scale_that_overflows_shows_in_the_values(encoder, importance):
    weights = heavy_tailed(2)
    weights[1, 5] = -1e12
    assert np.isfinite(encoder.encode(weights, importance).values).all(axis=1).tolist() == [True, False]


@pytest.mark.parametrize("name", [name for name in ENCODERS if not name.startswith("IQ2")])
def test_a_lone_outlier_is_not_cut_off(name):
    """In IQ2 it must be, as the smallest level is a fifth of the largest."""
    weights = heavy_tailed(8)
    weights[:, 70] = 3
    for importance in (None, np.ones(512, np.float32)):
        np.testing.assert_allclose(ENCODERS[name].encode(weights, importance).values[:, 70], 3, rtol=0.2)
