"""The closed-form refit of one layer, against least squares in fp64; and EoRA against a full SVD."""

import pytest
import torch

from regraft.fitting import regression
from regraft.fitting.cholesky import Cholesky
from regraft.fitting.damping import best_damping
from regraft.fitting.eora import best_factors, root_of
from regraft.fitting.hessians import Hessian, damped
from regraft.fitting.layers import Layer, Linear, Tokens
from regraft.quantizing import aims
from support import tiny


def layer_of(own, teachers, texts):
    """`texts` has each teacher's tokens. Every fourth is for validation."""

    def tokens(validation):
        for text in texts:
            chosen = (torch.arange(len(text.inputs)) % 4 == 0) == validation
            yield Tokens(*(None if part is None else part[chosen] for part in text[:4]), text.teacher)

    width = own.weight.shape[1]
    return Layer(["a.weight"], None, width, "cpu", torch.float32, tokens, lambda _: own, lambda at, _: teachers[at])


def two_texts(count, width):
    """Each text uses directions of its own, and has a teacher of its own."""
    torch.manual_seed(0)
    weight = torch.randn(64, width)
    inputs = [torch.randn(count, 4) @ torch.randn(4, width) + 0.05 * torch.randn(count, width) for _ in range(2)]
    return weight, inputs, [weight + torch.randn_like(weight) for _ in inputs]


@pytest.mark.parametrize(("count", "width"), [(60, 16), (20, 96)], ids=["more rows", "more inputs"])
@pytest.mark.parametrize("alpha", [1.0, 0.5])
def test_the_change_is_the_weighted_ridge_solution(count, width, alpha, monkeypatch):
    monkeypatch.setattr(regression, "DAMPINGS", (0.3,))
    monkeypatch.setattr(regression, "ALPHAS", (alpha,))
    (weight, inputs, weights), bias = two_texts(count, width), torch.randn(64)
    texts = [
        Tokens(z, z + 0.1 * z.flip(1), 0.1 * torch.randn(count, 64), torch.full((count,), 1.0 + 2 * at), at)
        for at, z in enumerate(inputs)
    ]
    changes, _ = regression.regress(layer_of(Linear(weight, bias), [Linear(one, bias + 0.1) for one in weights], texts))

    z, counts = torch.cat(inputs).double(), torch.cat([text.weights for text in texts]).double()[:, None]
    targets = [
        torch.lerp(text.inputs, text.taught, alpha) @ theirs.T + alpha * text.drift + 0.1
        for text, theirs in zip(texts, weights, strict=True)
    ]
    hessian = z.T @ (counts * z)
    hessian.diagonal().copy_(damped(hessian.diagonal(), 0.3))
    wanted = torch.linalg.solve(hessian, z.T @ (counts * (torch.cat(targets) - z @ weight.double().T))).T
    torch.testing.assert_close(changes["a.weight"].double(), wanted, atol=1e-3, rtol=1e-3)


def test_each_text_gets_its_own_teachers_outputs_despite_a_huge_position():
    weight, inputs, weights = two_texts(200, 32)
    inputs[0][1] = 1000 * torch.randn(32)
    texts = [Tokens(z, z.clone(), None, torch.ones(200), at) for at, z in enumerate(inputs)]
    changes, _ = regression.regress(layer_of(Linear(weight, None), [Linear(one, None) for one in weights], texts))
    for z, theirs in zip(inputs, weights, strict=True):
        before, after = ((z[2:] @ (one - theirs).T).norm() for one in (weight, weight + changes["a.weight"]))
        assert after < 0.1 * before


def test_nothing_changes_where_the_targets_are_noise():
    torch.manual_seed(0)
    own, inputs = Linear(torch.randn(64, 96), None), torch.randn(40, 96)
    texts = [Tokens(inputs, inputs + torch.randn(40, 96), None, torch.ones(40), 0)]
    change = regression.regress(layer_of(own, [own], texts))[0].get("a.weight", torch.zeros(1))
    assert change.norm() < 0.05 * own.weight.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-3)])
def test_a_hessian_and_its_factor_by_panels_equal_the_whole_ones(dtype, tolerance):
    inputs, order = tiny.noise(3000, 1100) + tiny.noise(3000, 1), torch.randperm(1100)
    hessian, whole = Hessian(1100, "cpu", dtype, order), (inputs.T @ inputs)[order][:, order].double()
    for part in inputs.split(1000):
        hessian.add(part)
    assert (hessian.lower - whole).tril().norm() < tolerance * whole.tril().norm()
    whole.diagonal().copy_(damped(whole.diagonal(), 1))
    factor, right, lower = hessian.sure_factor(1, dtype), tiny.noise(5, 1100), torch.linalg.cholesky(whole)
    assert (factor.lower - lower).norm() < 10 * tolerance * lower.norm()
    wanted = right.double() @ whole.inverse()
    assert (factor.solve(right) - wanted).norm() < 20 * tolerance * wanted.norm()


def test_a_matrix_that_is_not_positive_has_no_factor():
    assert Cholesky.of(torch.ones(300, 300), torch.cat([torch.full((299,), 2.0), torch.full((1,), 0.5)])) is None


def test_few_rows_get_more_damping_than_many():
    rows, chosen = tiny.noise(6000, 256) @ (torch.eye(256) + 0.1 * tiny.noise(257, 256)[1:]), []
    for count in (100, 5000):
        hessian = Hessian(256, "cpu", torch.float32, torch.arange(256))
        hessian.add(rows[:count])
        chosen.append(best_damping(hessian, [rows[5000:]]))
    assert chosen[0] > 2 * chosen[1]


@pytest.mark.parametrize("rank", [3, 20])
def test_eora_leaves_what_a_full_svd_would(rank):
    change, (inputs, _), _ = two_texts(200, 48)
    hessian = Hessian(48, "cpu", torch.float32)
    hessian.add(inputs)
    a, b = best_factors(change, hessian, rank)
    least = torch.linalg.svdvals(change @ root_of(hessian))[rank:].norm()
    assert float(((change - b @ a) @ root_of(hessian)).norm()) == pytest.approx(float(least), rel=0.01)


def test_a_few_rows_with_a_huge_drift_do_not_spoil_a_quantized_layers_correction():
    torch.manual_seed(0)
    inputs, weight, wanted = torch.randn(4000, 32), torch.randn(16, 32), 0.1 * torch.randn(16, 32)

    def shift(drift):
        tokens = Tokens(inputs, inputs, drift, torch.full((4000,), 1 / 4000), 0)
        layer = layer_of(Linear(weight, None), [Linear(weight, None)], [tokens])
        return aims._shift(layer, aims._factored(layer, 32))

    drift = inputs @ wanted.T
    clean = shift(drift)
    assert torch.cosine_similarity(clean.flatten(), wanted.flatten(), dim=0) > 0.99
    drift[::99] = 300 * torch.randn(41, 16)
    assert (shift(drift) - clean).norm() < 0.15 * clean.norm()
