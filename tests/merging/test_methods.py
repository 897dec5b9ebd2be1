"""Each merge method against its formula written plainly, and each kernel against its method."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import regraft
from regraft.merging import merged as values
from regraft.merging.kernels import floats, top_k
from regraft.merging.methods import registry, task_vectors
from regraft.merging.methods.registry import methods
from support import ROOT, tiny

BUILT_IN = [name for name, method in methods().items() if method.is_built_in]
SPECTRAL = ["tsv", "iso_c", "iso_cts", "wudi"]
RANDOM = ["dare_linear", "dare_ties", "della", "della_linear"]
WEIGHTS = [0.6, 0.3, 0.2]
OTHER_VALUES = {"max_iter": 0, "epsilon": 0.3, "alpha": 0.01, "time": 0.5}
# In these settings each of a method's parameters matters.
CONTEXT = {"nuslerp": {"nuslerp_flatten": False}, "ramplus_tl": {"epsilon": 0.2}}


def family(shape=(6, 8), count=3, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    base = torch.randn(shape, generator=generator)
    shared = torch.randn(shape, generator=generator)
    models = [base + 0.2 * shared + 0.3 * torch.randn(shape, generator=generator) for _ in range(count)]
    return base.to(dtype), [model.to(dtype) for model in models]


@pytest.fixture
def merged(tmp_path):
    """Merges bare tensors through the public function."""
    runs = iter(range(1000))

    def run(method, base, models, weights=WEIGHTS, options=None, **parameters):
        folder = tmp_path / str(next(runs))
        folder.mkdir()
        for name, tensor in [*enumerate(models), *[("base", base)] * (base is not None)]:
            save_file({"w": tensor.contiguous()}, folder / f"{name}.safetensors")
        entries = [{"model": folder / f"{place}.safetensors"} for place in range(len(models))]
        for entry, weight in zip(entries, weights if "weight" in methods()[method].parameters else [], strict=False):
            entry["parameters"] = {"weight": weight}
        recipe = {"merge_method": method, "models": entries, "parameters": parameters}
        recipe |= {} if base is None else {"base_model": folder / "base.safetensors"}
        regraft.merge(recipe, folder / "out", **options or {})
        return load_file(folder / "out/model.safetensors")["w"]

    return run


def inputs_for(name, base, models):
    method = methods()[name]
    settings = {key: value for key, value in {"t": 0.3, "density": 0.5}.items() if key in method.parameters}
    return (None if method.base == "none" else base, models[: method.most]), settings


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=1e-5, rtol=1e-5)


@pytest.fixture(params=["kernels", "torch"])
def either_path(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(values, "KERNEL_DEVICES", ())


def test_the_manual_lists_every_method():
    manual = (ROOT / "docs/merge.md").read_text().partition("## Methods")[2]
    listed = {name for row in re.findall(r"(?m)^\| (`.*?) \|", manual) for name in re.findall(r"`(\w+)`", row)}
    assert listed == set(BUILT_IN)


@pytest.mark.parametrize("name", BUILT_IN)
class TestContract:
    @pytest.mark.parametrize("shape", [(), (1,), (7,), (6, 8), (3, 4, 5)])
    def test_keeps_shape_and_dtype_and_is_finite(self, name, shape, merged):
        given, settings = inputs_for(name, *family(shape, dtype=torch.bfloat16))
        result = merged(name, *given, **settings)
        assert (result.shape, result.dtype) == (shape, torch.bfloat16)
        assert result.isfinite().all()

    @pytest.mark.parametrize("scale", [0, 1])
    def test_equal_inputs_come_back(self, name, scale, merged):
        same = scale * family()[0]
        given, settings = inputs_for(name, same, [same] * 3)
        close(merged(name, *given, **settings), same)

    def test_does_not_depend_on_workers_or_on_the_kernels(self, name, merged, monkeypatch):
        shape = (33000, 32) if name in SPECTRAL else (1100, 1000)  # Both hold more than a block.
        given, settings = inputs_for(name, *family(shape, count=2, dtype=torch.bfloat16))
        first = merged(name, *given, options={"workers": 1, "dtype": "fp32"}, **settings)
        assert torch.equal(first, merged(name, *given, options={"workers": 3, "dtype": "fp32"}, **settings))
        monkeypatch.setattr("regraft.merging.merged.KERNEL_DEVICES", ())
        close(first, merged(name, *given, options={"dtype": "fp32"}, **settings))

    def test_each_parameter_has_an_effect_and_the_same_on_both_paths(self, name, merged, monkeypatch):
        given, settings = inputs_for(name, *family((12, 16)))
        settings |= CONTEXT.get(name, {})
        usual = merged(name, *given, **settings)
        for key, parameter in methods()[name].parameters.items():
            if key == "weight":
                change = {"weights": WEIGHTS[::-1]}
            else:
                now = settings.get(key, parameter.default)
                change = {key: not now if isinstance(now, bool) else OTHER_VALUES.get(key, 0.4)}
            changed = merged(name, *given, **settings | change)
            assert not torch.equal(changed, usual), key
            with monkeypatch.context() as patch:
                patch.setattr(values, "KERNEL_DEVICES", ())
                close(merged(name, *given, **settings | change), changed)


@pytest.mark.usefixtures("either_path")
def test_a_methods_definition_is_what_runs(merged, monkeypatch):
    def without_election(weight, density, lambda_, normalize, rescale):
        return task_vectors.TaskVectorSum(weight, 2 * lambda_, normalize, task_vectors.Largest(density))

    monkeypatch.setitem(registry._METHODS, "ties", replace(methods()["ties"], arithmetic=without_election))
    base, models = family()
    kept = [largest(model - base, 0, 19) for model in models]
    close(merged("ties", base, models, density=0.4), family_formula(base, kept, elect=False, normalize=True, scale=2))


def largest(change, first, last):
    order = change.abs().flatten().argsort(descending=True, stable=True)
    mask = torch.zeros(change.numel())
    mask[order[first:last]] = 1
    return change * mask.view(change.shape)


def family_formula(base, kept, *, elect, normalize, scale=1.0):
    weights = torch.tensor(WEIGHTS).view(-1, 1, 1)
    votes = weights * torch.stack(kept)
    mask = votes.sign() == torch.where(votes.sum(0) >= 0, 1, -1) if elect else torch.ones_like(votes)
    divisor = (mask * weights).sum(0)
    return base + scale * (mask * votes).sum(0) / (torch.where(divisor == 0, 1, divisor) if normalize else 1)


def arc(a, b, t):
    angle = torch.cosine_similarity(a.flatten(), b.flatten(), dim=0).acos()
    return (((1 - t) * angle).sin() * a + (t * angle).sin() * b) / angle.sin()


@pytest.mark.usefixtures("either_path")
def test_linear(merged):
    _, models = family()
    total = sum(weight * model for weight, model in zip(WEIGHTS, models, strict=True))
    close(merged("linear", None, models), total / sum(WEIGHTS))
    close(merged("linear", None, models, normalize=False), total)
    close(merged("passthrough", None, models[:1], scale=0.5), models[0] / 2)


def test_sums_are_rounded_once(merged):
    _, models = family((64, 64), dtype=torch.bfloat16)
    exact = sum(weight * model.double() for weight, model in zip([0.5, 0.25, 0.25], models, strict=True))
    assert torch.equal(merged("linear", None, models, [0.5, 0.25, 0.25]), exact.bfloat16())


@pytest.mark.parametrize(
    ("name", "ranks", "elect", "normalize"),
    [
        ("task_arithmetic", (0, 48), False, False),
        ("ties", (0, 19), True, True),
        ("breadcrumbs", (4, 23), False, False),
        ("breadcrumbs_ties", (4, 23), True, False),
    ],
)
@pytest.mark.usefixtures("either_path")
def test_task_vectors(merged, name, ranks, elect, normalize):
    base, models = family()
    kept = [largest(model - base, *ranks) for model in models]
    settings = {"density": 0.4, "gamma": 0.1}
    close(merged(name, base, models, **settings), family_formula(base, kept, elect=elect, normalize=normalize))
    flipped = merged(name, base, models, normalize=not normalize, **settings | {"lambda": 0.7})
    close(flipped, family_formula(base, kept, elect=elect, normalize=not normalize, scale=0.7))


def test_ties_keeps_an_exact_count_among_equal_changes(merged):
    base = torch.zeros(1500, 1000, dtype=torch.bfloat16)
    model = torch.randint(1, 4, base.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(merged("ties", base, [model], [1], density=0.6).float(), largest(model.float(), 0, 900_000))


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.usefixtures("either_path")
def test_random_methods_keep_their_share_and_the_l1_norm(merged, name):
    base, (model,) = family((300, 200), count=1)
    change = merged(name, base, [model], [1], density=0.3) - base
    assert (change != 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert change.abs().sum() == pytest.approx(float((model - base).abs().sum()), rel=1e-4)
    assert not torch.equal(change, merged(name, base, [model], [1], {"seed": 1}, density=0.3) - base)
    ranks = (model - base).abs().argsort(1).argsort(1)
    rise = (change != 0)[ranks >= 180].float().mean() - (change != 0)[ranks < 20].float().mean()
    assert rise == pytest.approx(0.27 * ("della" in name), abs=0.03)


def test_models_draw_independent_masks(merged):
    base = torch.zeros(300, 200)
    result = merged("dare_linear", base, [base + 1, base + 2], [1, 1], density=0.5, rescale=False)
    assert result.long().flatten().bincount() / result.numel() == pytest.approx([0.25] * 4, abs=0.01)


@pytest.mark.usefixtures("either_path")
def test_slerp(merged):
    base, (a, b, _) = family()
    close(merged("slerp", base, [a], t=0.3), arc(base, a, 0.3))
    near = 1.5 * base + 0.001 * a
    close(merged("slerp", base, [near], t=0.3), 0.7 * base + 0.3 * near)
    close(merged("slerp", base, [0 * a], t=0.3), math.sin(0.35 * math.pi) * base)
    close(merged("nuslerp", None, [a, b]), arc(a, b, 1 / 3))
    close(merged("nuslerp", base, [a, b]), base + arc(a - base, b - base, 1 / 3))
    by_rows = torch.stack([arc(x, y, 1 / 3) for x, y in zip(a, b, strict=True)])
    close(merged("nuslerp", None, [a, b], nuslerp_flatten=False), by_rows)
    close(merged("nuslerp", None, [a.T, b.T], nuslerp_flatten=False, nuslerp_row_wise=True), by_rows.T)


def test_means_on_the_sphere(merged):
    _, models = family()
    weights = torch.tensor(WEIGHTS) / sum(WEIGHTS)
    direction = sum(weight * model / model.norm() for weight, model in zip(weights, models, strict=True))
    length = sum(weight * model.norm() for weight, model in zip(weights, models, strict=True))
    close(merged("multislerp", None, models), direction / direction.norm() * length)
    mean = merged("karcher", None, models, max_iter=100, tol=1e-9)
    assert mean.norm() == pytest.approx(np.mean([model.norm() for model in models]), rel=1e-5)
    point = (mean / mean.norm()).requires_grad_()
    sum(torch.cosine_similarity(point.flatten(), own.flatten(), dim=0).acos() ** 2 for own in models).backward()
    assert point.grad.norm() < 1e-4


def test_model_stock(merged):
    base, (a, b, _) = family()
    for filter_wise, shape in ((False, (1, -1)), (True, base.shape)):
        cosine = torch.cosine_similarity((a - base).view(shape), (b - base).view(shape)).view(-1, 1)
        t = 2 * cosine / (1 + cosine)
        close(merged("model_stock", base, [a, b], filter_wise=filter_wise), t * (a + b) / 2 + (1 - t) * base)


def test_nearswap_and_ram(merged):
    base = torch.zeros(4)
    a, b = torch.tensor([1, 0.05, -2, 0]), torch.tensor([3.0, 0, 0, 0])
    close(merged("nearswap", base, [a], t=0.1), torch.tensor([0.1, 0.05, -0.1, 0]))
    close(merged("ram", base, [a, b]), torch.tensor([2, 0.05, -2, 0]))
    close(merged("ramplus_tl", base, [a, b], r=0.2, alpha=1), torch.tensor([2, 0.055, -2.2, 0]))


def test_sce(merged):
    base, models = family()
    changes = torch.stack(models) - base
    changes = changes * (largest(changes.var(0), 0, 24) != 0)
    shares = changes.square().mean((1, 2), keepdim=True) / changes.square().mean((1, 2)).sum()
    agree = shares * (changes.sign() == torch.where(changes.sum(0) >= 0, 1, -1))
    close(merged("sce", base, models, select_topk=0.5), base + (agree * changes).sum(0) / agree.sum(0).clamp(min=1e-6))


def test_arcee_fusion(merged):
    base, (model, *_) = family((20, 30))
    p, q = model.softmax(-1) + 1e-8, base.softmax(-1) + 1e-8
    score = (model - base).abs() * (p * (p / q).log()).sum(-1, keepdim=True)
    low, median, high = score.quantile(torch.tensor([0.25, 0.5, 0.75]), interpolation="lower")
    expected = torch.where(score >= median + 1.5 * (high - low), model, base)
    assert not torch.equal(expected, base)
    assert torch.equal(merged("arcee_fusion", base, [model]), expected)


def polar(matrix):
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right


def tops(matrices, count):
    parts = [torch.linalg.svd(matrix, full_matrices=False) for matrix in matrices]
    return [(left[:, :count], sizes[:count], right[:count]) for left, sizes, right in parts]


def joined(triplets):
    left, sizes, right = zip(*triplets, strict=True)
    return polar(torch.cat(left, 1)), torch.cat(sizes), polar(torch.cat(right))


class TestSpectral:
    base, models = family((20, 15), dtype=torch.float64)
    changes = torch.stack(models) - base

    def change(self, merged, name, **settings):
        return merged(name, self.base, self.models, [0.2] * 3, **settings) - self.base

    def test_tsv(self, merged):
        left, sizes, right = joined(tops(self.changes, 5))
        close(self.change(merged, "tsv", **{"lambda": 0.5}), 0.5 * left @ sizes.diag() @ right)

    def test_iso_c(self, merged):
        total = self.changes.sum(0)
        close(self.change(merged, "iso_c"), torch.linalg.svdvals(total).mean() * polar(total))

    def test_iso_cts(self, merged):
        (common,) = tops([self.changes.sum(0)], 12)
        left, sizes, right = joined([common, *tops(self.changes - common[0] @ common[0].T @ self.changes, 1)])
        close(self.change(merged, "iso_cts"), sizes.mean() * left @ right)

    def test_wudi_descends_its_loss(self, merged):
        def loss(delta):
            return sum(((delta - change) @ change.T).square().sum() / change.square().sum() for change in self.changes)

        delta = self.changes.sum(0)
        for _ in range(400):
            delta = delta - 0.005 * torch.func.grad(loss)(delta) / 2
        torch.testing.assert_close(self.change(merged, "wudi", time=2), delta, atol=2e-3, rtol=0)
        assert torch.func.grad(loss)(self.change(merged, "wudi", time=1e6)).norm() < 1e-9

    def test_what_is_no_matrix_gets_the_mean_change(self, merged):
        base, models = family((7,))
        mean = sum(weight * model for weight, model in zip(WEIGHTS, models, strict=True)) / sum(WEIGHTS)
        close(merged("tsv", base, models), mean)

    def test_a_conv1d_is_taken_by_its_inputs(self, merged, tmp_path, out):
        name = "transformer.h.0.mlp.c_fc.weight"
        folders = [tiny.save(tiny.disturb(tiny.build("gpt2"), name, seed=at), tmp_path / f"m{at}") for at in range(3)]
        regraft.merge(folders[1:], out, base=folders[0], method="wudi")
        base, *models = (tiny.tensors_in(folder)[name].T for folder in folders)
        close(tiny.tensors_in(out)[name].T, merged("wudi", base, models, [1, 1]))

    @pytest.mark.parametrize(
        ("name", "kind", "targets"),
        [
            *((name, "llama", {"target_modules": ["q_proj", "up_proj", "embed_tokens"]}) for name in SPECTRAL),
            ("wudi", "gpt2", {"target_modules": ["c_attn"]}),
            ("wudi", "gpt-oss", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}),
        ],
    )
    def test_loras_give_the_dense_result_with_no_dense_svd(self, name, kind, targets, tmp_path, out, monkeypatch):
        base = tiny.save(tiny.build(kind), tmp_path / "base")
        loras = [tiny.with_lora(tiny.build(kind), seed=rank, r=rank, **targets) for rank in (2, 3)]
        saved = [tiny.save(lora, tmp_path / f"lora{at}", save_embedding_layers=False) for at, lora in enumerate(loras)]
        parents = [f"{base}+{folder}" for folder in saved]
        dense = [tiny.save(lora.merge_and_unload(), tmp_path / f"dense{at}") for at, lora in enumerate(loras)]
        regraft.merge(dense, tmp_path / "dense", base=base, method=name, weights=[1, 2])
        sizes = []
        for function in ("svd", "eigh"):

            def recorded(matrix, real=getattr(torch.linalg, function), **options):  # noqa: B008
                sizes.append(max(matrix.shape))
                return real(matrix, **options)

            monkeypatch.setattr(torch.linalg, function, recorded)
        regraft.merge(parents, out, base=base, method=name, weights=[1, 2])
        assert max(sizes) == 5
        torch.testing.assert_close(tiny.tensors_in(out), tiny.tensors_in(tmp_path / "dense"), atol=1e-4, rtol=0)


def test_edges_are_defined_or_refused(merged):
    base, models = family()
    assert torch.equal(merged("dare_ties", base, models, density=0), base)
    assert (merged("ties", base, models[:1], density=0) != base).sum() == 1
    assert merged("ties", base, models, [1, -1, 0]).isfinite().all()
    assert merged("multislerp", None, [base, -base], [1, 1]).isfinite().all()
    assert merged("karcher", None, [base, -base]).isfinite().all()
    with pytest.raises(regraft.RegraftError, match="sum to 0"):
        merged("linear", None, models, [1, -1, 0])
    with pytest.raises(regraft.RegraftError, match="density ± epsilon"):
        merged("della", base, models, density=0.9)
    with pytest.raises(regraft.RegraftError, match=r"^w (reaches 2e\+05, which )?overflows float16"):
        merged("linear", None, [(2e5 + base).bfloat16()] * 2, options={"dtype": "fp16"})
    with pytest.raises(regraft.RegraftError, match=r"w in .*1\.safetensors holds NaN"):
        merged("linear", None, [base, base * math.nan])


def test_a_user_adds_a_method(merged):
    @regraft.merge_method(elementwise=True)
    def boldest(base, models, weights, *, scale=1.0):
        changes = torch.stack([weight * (model - base) for model, weight in zip(models, weights, strict=True)])
        return base + scale * changes.gather(0, changes.abs().argmax(0, keepdim=True))[0]

    @regraft.merge_method
    def transposed(models):
        return models[0].T

    base, models = family()
    close(merged("boldest", base, models, scale=0.5), boldest(base, models, WEIGHTS, scale=0.5))
    with pytest.raises(regraft.RegraftError, match="must return a tensor in its inputs' shape"):
        merged("transposed", None, models)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_kernels_convert_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(getattr(torch, dtype))
    every = every[every.isfinite()]
    wide = np.empty(len(every), np.float32)
    floats.widen(every.view(torch.uint8).numpy(), floats.KINDS[dtype], 0, wide)
    assert np.array_equal(wide.view(np.int32), every.float().view(torch.int32).numpy())
    halfway = (wide[1:] / 2 + wide[:-1] / 2).astype(np.float32)
    values = np.concatenate([wide, halfway, np.nextafter(halfway, 0), halfway * np.float32(1.0001), [7e4]], dtype="f4")
    stored = np.empty(2 * len(values), np.uint8)
    floats.narrow(values, stored, floats.KINDS[dtype], 0)
    assert np.array_equal(stored, torch.from_numpy(values).to(every.dtype).view(torch.uint8).numpy())


@given(st.lists(st.floats(-4, 4, width=32) | st.sampled_from([0.0, 1.0, 1.001]), min_size=1, max_size=40), st.data())
def test_a_cut_selects_what_a_stable_sort_does(values, data):
    scores, count = np.array(values, np.float32), data.draw(st.integers(0, len(values)))
    pieces = [range(start, min(start + 7, len(values))) for start in range(0, len(values), 7)]
    ((cut,),) = top_k.find_thresholds(lambda piece: [scores[piece.start : piece.stop]], pieces, [[count]])
    chosen = (scores > cut.score) | ((scores == cut.score) & (np.arange(len(values)) < cut.position))
    assert set(np.flatnonzero(chosen)) == set(np.argsort(-scores, kind="stable")[:count])
