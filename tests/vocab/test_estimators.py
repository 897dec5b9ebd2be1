"""The batched pursuit against the textbook's."""

import pytest
import torch
from torch.nn.functional import normalize

from regraft.vocab.estimators import pursue


def problem(atoms, width, targets=12):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(atoms + targets, width, generator=generator)
    return normalize(rows[:atoms], dim=1), rows[atoms:]


def textbook(atoms, target, k):
    chosen, residual = [], target
    for _ in range(k):
        chosen.append(int((atoms @ residual).abs().argmax()))
        residual = target - atoms[chosen].T @ torch.linalg.lstsq(atoms[chosen].T, target).solution
    return residual


@pytest.mark.parametrize(("k", "allowed"), [(1, 1.0001), (8, 1.01), (64, 1.15)])
def test_the_weights_are_least_squares_and_leave_about_what_the_textbook_does(k, allowed):
    """Noise is the worst case for a shortlist, since no atom stays good for long."""
    atoms, targets = problem(2000, 192)
    chosen, weights, residuals = pursue(atoms, targets, k)
    best = torch.linalg.lstsq(atoms[chosen].mT, targets[..., None]).solution[..., 0]
    torch.testing.assert_close(weights, best, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(residuals, targets - (weights[:, None] @ atoms[chosen])[:, 0], atol=1e-4, rtol=0)
    assert residuals.norm() <= allowed * torch.stack([textbook(atoms, target, k) for target in targets]).norm()


def test_a_sparse_target_is_recovered_and_further_atoms_get_no_weight():
    atoms, _ = problem(500, 64)
    chosen, weights, residuals = pursue(atoms, (3 * atoms[7] - 2 * atoms[99])[None], 40)
    used = weights[0].abs() > 1e-5
    assert dict(zip(chosen[0, used].tolist(), weights[0, used].tolist(), strict=True)) == pytest.approx({7: 3, 99: -2})
    assert residuals.norm() < 1e-5


def test_atoms_that_repeat_or_span_too_little_need_no_huge_weight():
    atoms, targets = problem(5, 16)
    _, weights, residuals = pursue(atoms.repeat(30, 1), targets, 16)
    outside = targets - targets @ torch.linalg.pinv(atoms) @ atoms
    torch.testing.assert_close(residuals, outside, atol=1e-4, rtol=0)
    assert weights.abs().max() < 10
