"""The closed-form refit of one layer, against least squares in fp64."""

import pytest
import torch

from regraft.merging.fit import ridge
from regraft.merging.fit.ridge import LayerRows, Regression, TeacherLayer


def rows_of(inputs, importance=1.0):
    return LayerRows(inputs, torch.arange(len(inputs)) % 4 == 0, torch.full((len(inputs),), importance))


def two_texts(count, width, outputs=64):
    """Each text uses directions of its own, and has a teacher of its own."""
    torch.manual_seed(0)
    weight = torch.randn(outputs, width)
    inputs = [torch.randn(count, 4) @ torch.randn(4, width) + 0.05 * torch.randn(count, width) for _ in range(2)]
    return weight, inputs, [weight + torch.randn_like(weight) for _ in inputs]


@pytest.mark.parametrize(("count", "width"), [(60, 16), (20, 96)], ids=["more rows", "more inputs"])
def test_the_refit_is_the_weighted_ridge_solution(count, width):
    weight, inputs, weights = two_texts(count, width)
    bias, importances = torch.randn(64), (1.0, 3.0)
    teachers = [TeacherLayer(z + 0.1 * z.flip(1), w, bias + 0.1) for z, w in zip(inputs, weights, strict=True)]
    refit = Regression(list(map(rows_of, inputs, importances))).refit(weight, bias, teachers)

    z = torch.cat(inputs).double()
    x = [
        torch.lerp(z, t.inputs, refit.alpha) @ t.weight.T + t.bias - bias for z, t in zip(inputs, teachers, strict=True)
    ]
    scale = torch.tensor(importances).repeat_interleave(count).double().sqrt()[:, None]
    damping = (refit.ridge * z.square().sum(1).median() * scale.square().sum() / width).sqrt()
    left = torch.cat([z * scale, damping * torch.eye(width)])
    right = torch.cat([torch.cat(x) * scale, damping * weight.T])
    assert torch.allclose(refit.weight.double(), torch.linalg.lstsq(left, right).solution.T, atol=2e-3)


def test_one_layer_serves_two_teachers_on_inputs_that_it_has_not_seen():
    weight, inputs, weights = two_texts(200, 32)
    teachers = [TeacherLayer(z[:100], w) for z, w in zip(inputs, weights, strict=True)]
    refit = Regression([rows_of(z[:100]) for z in inputs]).refit(weight, None, teachers)
    for z, wanted in zip(inputs, weights, strict=True):
        assert (z[100:] @ (refit.weight - wanted).T).norm() < 0.1 * (z[100:] @ (weight - wanted).T).norm()


def test_a_layer_makes_up_for_the_errors_before_it():
    weight, (x, _), _ = two_texts(200, 32)
    refit = Regression([rows_of(0.5 * x)]).refit(weight, None, [TeacherLayer(x, weight)])
    assert refit.alpha == 1
    assert (0.5 * x @ refit.weight.T - x @ weight.T).norm() < 0.02 * (x @ weight.T).norm()


def test_noise_is_not_fitted_and_a_right_layer_is_left_alone():
    torch.manual_seed(0)
    weight, z = torch.randn(64, 32), torch.randn(40, 32)
    regression = Regression([rows_of(z)])
    assert regression.refit(weight, None, [TeacherLayer(z, weight)]) is None
    refit = regression.refit(weight, None, [TeacherLayer(z + torch.randn_like(z), weight)])
    assert refit is None or refit.ridge == max(ridge.RIDGES)


def test_huge_rows_are_fitted_and_do_not_set_the_ridge():
    weight, (z, _), (wanted, _) = two_texts(200, 32)
    z[::25] = 1e4 * torch.randn(32)
    fitted = Regression([rows_of(z)]).refit(weight, None, [TeacherLayer(z, wanted)]).weight
    for row in z[:2]:
        assert ((fitted - wanted) @ row).norm() < 0.05 * ((weight - wanted) @ row).norm()


def test_a_low_rank_change_keeps_what_the_inputs_use():
    delta, (z, _), _ = two_texts(200, 32)
    a, b = Regression([rows_of(z)]).low_rank(delta, 4)
    u, s, vh = torch.linalg.svd(delta, full_matrices=False)
    assert (a.shape, b.shape) == ((4, 32), (64, 4))
    assert (z @ (b @ a - delta).T).norm() < 0.1 * (z @ (u[:, :4] * s[:4] @ vh[:4] - delta).T).norm()
