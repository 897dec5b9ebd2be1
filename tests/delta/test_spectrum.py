"""The fast linear algebra, against its naive twins."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from regraft.delta.difference import Difference, Matrix
from regraft.delta.rank import Vote
from regraft.delta.svd import Sketch, analyse
from regraft.tensors.derived import Resident
from regraft.tensors.reader import Reader


def difference(base, tuned):
    return Difference(Reader(), Matrix(Resident.of(base), Resident.of(tuned), len(base), seed=0))


def with_spectrum(values, rows=400, columns=300):
    left, right = (torch.linalg.qr(torch.randn(size, len(values)))[0] for size in (rows, columns))
    return left * values @ right.T


def merged(rank, size, dtype, rows=600, columns=500):
    torch.manual_seed(rank)
    base = (0.02 * torch.randn(rows, columns)).to(dtype)
    change = torch.randn(rows, rank) @ torch.randn(rank, columns) * (0.02 * size / rank**0.5)
    return base, change


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("size", [0.003, 0.01, 0.1, 2])
@pytest.mark.parametrize("rank", [1, 2, 4, 16, 40])
def test_the_planted_rank_is_found(rank, size, dtype):
    base, change = merged(rank, size, dtype)
    for tuned in ((base + change).to(dtype), base + change.to(dtype), (base + change).to(dtype).float()):
        spectrum, _ = analyse(difference(base, tuned))
        assert (spectrum.rank, spectrum.is_low) == (rank, True)


def test_a_high_rank_is_found():
    base, change = merged(128, 0.05, torch.bfloat16)
    assert analyse(difference(base, (base + change).bfloat16()))[0].rank == 128


def test_a_base_that_was_rounded_before_training():
    base, change = merged(8, 0.02, torch.float32)
    assert analyse(difference(base, (base.bfloat16() + change).bfloat16()))[0].rank == 8


def test_a_change_that_was_computed_in_half_precision():
    base, change = merged(8, 0.02, torch.float32)
    assert analyse(difference(base, base + change.bfloat16()))[0].rank == 8


@pytest.mark.parametrize("size", [0.0005, 0.002, 0.01, 0.2])
def test_a_full_change_is_not_taken_for_a_lora(size):
    base, change = merged(1, size, torch.bfloat16)
    full = 0.02 * size * torch.randn(base.shape) + 0.2 * change
    assert not analyse(difference(base, (base + full).bfloat16()))[0].is_low


def test_a_rank_that_fades_into_the_noise_follows_the_vote():
    base, _ = merged(1, 1, torch.bfloat16, 400, 300)
    spectra = [
        analyse(difference(base, (base + with_spectrum(0.05 * decay ** torch.arange(8))).bfloat16()))[0]
        for decay in (0.9, 0.9, 0.55)
    ]
    assert spectra[2].rank < 8
    assert [Vote.among(spectra).rank_for(spectrum) for spectrum in spectra] == [8, 8, 8]


@pytest.mark.parametrize("decay", [0, 0.25, 0.5, 1, 2])
@pytest.mark.parametrize("rank", [1, 16, 64])
def test_the_error_is_within_a_percent_of_a_full_svds(rank, decay):
    torch.manual_seed(0)
    values = torch.arange(1.0, 301) ** -decay
    change = with_spectrum(values)
    sketch = Sketch(difference(torch.zeros_like(change), change), rank)
    sketch.converge(rank)
    left, right = sketch.factors(rank)
    error = float((change.double() - left.double() @ right.double()).norm())
    assert error <= 1.01 * values[rank:].norm()
    assert sketch.residual(sketch.difference, left, right) ** 0.5 == pytest.approx(error, rel=1e-3)


@given(rows=st.integers(1, 40), columns=st.integers(1, 40), rank=st.integers(1, 50))
def test_any_shape_gives_the_best_factors(rows, columns, rank):
    change = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    rank = min(rank, rows, columns)
    sketch = Sketch(difference(torch.zeros_like(change), change), rank)
    sketch.converge(rank)
    left, right = sketch.factors(rank)
    assert (change - left @ right).norm() <= 1.01 * torch.linalg.svdvals(change)[rank:].norm() + 1e-4


def test_the_compiled_loop_equals_the_torch_formula(monkeypatch):
    base, change = merged(4, 0.05, torch.bfloat16, rows=1100, columns=1001)
    tuned, found = (base + change).bfloat16(), []
    for fused in (True, False):
        monkeypatch.setattr("regraft.delta.difference.is_fused", lambda *_, fused=fused: fused)
        own = difference(base, tuned)
        assert torch.cat([block for _, block in own.blocks()]).equal(tuned.float() - base.float())
        found.append((own.energy, own.noise.energy, own.noise.edge))
    assert found[0] == pytest.approx(found[1], rel=1e-5)
    rounding = tuned.double() - (base + change).double()
    assert found[0][1] == pytest.approx(float(rounding.square().sum()), rel=0.02)
    assert found[0][2] == pytest.approx(float(torch.linalg.matrix_norm(rounding, 2)), rel=0.15)
