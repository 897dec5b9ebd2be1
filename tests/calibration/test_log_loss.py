"""The fit and its figures, judged by closed forms, scipy and a plain loop."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_expit, log_softmax, softmax

import regraft
from regraft import Calibration, RegraftError
from regraft.calibration.log_loss import Scored, best_temperature
from support import FROZEN, tiny
from support.cli import run
from support.temperatures import GRID, loss, optimum, target


def drawn(count, temperature, *, options=(2, 3, 7), seed=0, soft=False, **fields):
    """Rows whose labels follow softmax(logits / temperature)."""
    random, rows = np.random.default_rng(seed), []
    for width in random.choice(options, count):
        logits = 3 * random.standard_normal(width)
        truth = softmax(logits / temperature)
        label = random.dirichlet(5 * truth + 0.1).tolist() if soft else int(random.choice(width, p=truth))
        rows.append({"logits": logits.tolist(), "label": label, **fields})
    return rows


@pytest.fixture
def fit(tmp_path, out):
    def calibrate(rows, **options):
        file = tiny.write_rows(tmp_path / "logits.jsonl", rows)
        return regraft.calibrate(logits=file, output=out, overwrite=True, **options)

    return calibrate


class TestTheFit:
    def test_a_closed_form(self, fit, out):
        result = fit([{"logits": [0.5, 0], "label": int(at >= 90)} for at in range(100)])
        assert result.temperature == pytest.approx(0.5 / math.log(9), rel=1e-12)
        assert (result.at_bound, result.warnings) == (False, [])
        assert tiny.read_json(out / "calibration.json")["temperature"] == result.temperature
        assert Calibration.load(out).probabilities([0.5, 0]) == pytest.approx([0.9, 0.1])
        assert regraft.verify(out, [result.source]).faults == []

    @pytest.mark.parametrize("gap", [0.5, 500])
    @pytest.mark.parametrize(("label", "bound", "side"), [(0, 0.05, "lower"), (1, 20, "upper")])
    def test_a_bound_is_flagged(self, fit, gap, label, bound, side):
        result = fit([{"logits": [gap, 0], "label": label}] * 100)
        assert (result.temperature, result.at_bound) == (bound, True)
        assert f"hit its {side} bound" in result.warnings[0]

    def test_the_bounds_are_options(self, fit):
        assert fit(drawn(200, 3), max_temperature=1.5).temperature == 1.5
        assert fit(drawn(200, 1), min_temperature=4).temperature == 4

    def test_logits_that_say_nothing(self, fit):
        result = fit([{"logits": [1, 1], "label": at % 2} for at in range(50)])
        assert (result.temperature, result.at_bound) == (1, False)

    @pytest.mark.parametrize("soft", [False, True])
    @pytest.mark.parametrize("truth", [0.3, 2.5])
    def test_it_is_scipys_optimum_and_beats_the_grid(self, fit, soft, truth):
        rows = drawn(150, truth, soft=soft)
        found = fit(rows).temperature
        assert found == pytest.approx(optimum(lambda t: loss(rows, t)), rel=1e-6)
        assert loss(rows, found) <= min(loss(rows, t) for t in GRID)

    @given(
        st.lists(st.tuples(*[st.floats(-1, 1, allow_subnormal=False)] * 3, st.integers(0, 2)), min_size=1, max_size=9),
        st.sampled_from([1e-3, 1, 30, 1e4]),
        st.sampled_from([0.05, 1, 20]),
    )
    def test_no_temperature_is_better_whatever_the_start(self, rows, scale, start):
        logits, labels = scale * np.array(rows)[:, :3], np.array(rows)[:, 3].astype(int)
        at = np.arange(len(rows))
        scored = Scored.of("softmax", logits.ravel(), np.eye(3)[labels].ravel(), at * 0 + 3, at, None, None)
        found = best_temperature(scored.blocks(2, 0), (0.05, 20), start)
        losses = [-log_softmax(logits / t, 1)[at, labels].sum() for t in [found, *np.geomspace(0.05, 20, 60)]]
        assert losses[0] <= min(losses) * (1 + 1e-9) + 1e-12

    @pytest.mark.parametrize("width", [1, 4])
    def test_sigmoid_heads(self, fit, out, width):
        random = np.random.default_rng(0)
        logits = 3 * random.standard_normal((300, width))
        labels = (random.random(logits.shape) < expit(logits / 2)).astype(int)
        rows = [{"logits": z.tolist(), "label": y.squeeze().tolist()} for z, y in zip(logits, labels, strict=True)]
        result = fit(rows, link="sigmoid" if width > 1 else None)
        best = optimum(lambda t: -log_expit((2 * labels - 1) * logits / t).mean())
        assert result.temperature == pytest.approx(best, rel=1e-6)
        assert result.before.brier.value == pytest.approx(((expit(logits) - labels) ** 2).mean())
        assert tiny.read_json(out / "calibration.json")["link"] == "sigmoid"
        assert Calibration.load(out).probabilities(logits) == pytest.approx(expit(logits / result.temperature))


class TestProbabilities:
    @pytest.mark.parametrize(
        ("values", "options"),
        [([0.018, 0.982], {}), ([1.8, 98.2], {}), ([0.0162, 0.8838], {}), ([0.982], {"link": "sigmoid"})],
        ids=["shares", "percent", "the likeliest few", "sigmoid"],
    )
    def test_they_are_refused_or_converted(self, fit, values, options):
        rows = [{"logits": values, "label": int(at >= 10)} for at in range(100)]
        with pytest.raises(RegraftError, match=r"look like probabilities: .* --logits-are probabilities"):
            fit(rows, **options)
        converted = fit(rows, **options, logits_are="probabilities")
        assert converted.temperature == pytest.approx(math.log(0.982 / 0.018) / math.log(9))
        assert fit(rows, **options, logits_are="logits").temperature != pytest.approx(converted.temperature, rel=0.1)

    def test_padded_arrays_give_the_fit_of_their_logits(self, fit, tmp_path, out):
        rows, table = drawn(200, 2), np.full((200, 7), -np.inf)
        for place, row in zip(table, rows, strict=True):
            place[: len(row["logits"])] = softmax(row["logits"])
        np.savez(file := tmp_path / "shares.npz", logits=table, label=[row["label"] for row in rows])
        with pytest.raises(RegraftError, match="sum to 1"):
            regraft.calibrate(logits=file, output=out)
        converted = regraft.calibrate(logits=file, output=out, logits_are="probabilities")
        assert converted.calibration.buckets == pytest.approx(fit(rows).calibration.buckets)

    def test_a_rounded_zero_is_small_and_a_negative_number_is_refused(self, fit):
        rows = [{"logits": [0.9998, 0.0002], "label": 0}] * 90 + [{"logits": [1, 0], "label": 1}] * 10
        result = fit(rows, logits_are="probabilities")
        floored = [row | {"logits": np.log(np.maximum(row["logits"], 1e-4))} for row in rows]
        assert result.temperature == pytest.approx(optimum(lambda t: loss(floored, t)), rel=1e-5)
        assert "10 times in all, as 0.0001" in result.warnings[0]
        with pytest.raises(RegraftError, match=r"Row 101 of .* has -2, which is no probability"):
            fit([*rows, {"logits": [-2, 0], "label": 0}], logits_are="probabilities")


class TestBuckets:
    def test_a_small_one_falls_back_to_its_type_and_then_to_all(self, fit, out):
        large, small = drawn(40, 3, options=[4], type="choice"), drawn(39, 0.5, options=[12], type="choice")
        rare = drawn(39, 1, options=[2], type="noul")
        result, saved = fit(large + small + rare), Calibration.load(out / "calibration.json")
        assert (list(saved.types), list(saved.buckets)) == (["choice"], ["choice:3-5"])
        assert [group.name for group in result.groups if group.temperature is None] == ["noul", "choice:11+", "noul:2"]
        for rows, pool in ((large, large), (small, large + small), (rare, large + small + rare)):
            expected = softmax(np.array(rows[0]["logits"]) / optimum(lambda t, pool=pool: loss(pool, t)))
            assert saved.probabilities(rows[0]["logits"], type=rows[0]["type"]) == pytest.approx(expected, rel=1e-5)
        assert len(fit(large + small + rare, min_count=39).calibration.buckets) == 3

    def test_by_any_column(self, fit):
        english, french = drawn(60, 3, Lang="EN"), drawn(60, 0.7, Lang="fr")
        english[-1]["Lang"] = " ｅn"  # noqa: RUF001
        saved = fit(english + french, by="lang").calibration
        assert saved.buckets == pytest.approx(
            {"EN": optimum(lambda t: loss(english, t)), "fr": optimum(lambda t: loss(french, t))}, rel=1e-6
        )
        assert saved.probabilities([1, 0], bucket="en")[0] == pytest.approx(expit(1 / saved.buckets["EN"]))
        assert saved.probabilities([1, 0], bucket="de")[0] == pytest.approx(expit(1 / saved.temperature))

    def test_the_rule_of_thx01(self, fit):
        parts = {
            "choice:2": drawn(45, 1.3, options=[2], type="choice"),
            "choice:6-10": drawn(45, 9, options=[6, 10], type="choice"),
        }
        saved = fit(
            [*parts["choice:2"], *parts["choice:6-10"], *drawn(39, 3, options=[5], type="score")], rule="thx01"
        ).calibration
        expected = {name: min(GRID, key=lambda t, rows=rows: loss(rows, t)) for name, rows in parts.items()}
        assert saved.buckets == expected
        assert saved.types == {"choice": round(float(np.median(list(expected.values()))), 3), "score": 1.0}


class TestFigures:
    def test_the_last_bin_holds_certainty(self, fit):
        before = fit([{"logits": [math.log(92 / 8), 0], "label": 0}, {"logits": [900, 0], "label": 1}]).before
        assert before.calibration_error.value == pytest.approx(0.46)
        assert [(one.low, one.predictions, one.accuracy) for one in before.reliability] == [(0.9, 2, 0.5)]

    def test_they_are_those_of_a_plain_loop(self, fit):
        rows = drawn(300, 2, soft=True)
        before = fit(rows, bins=7).before
        pairs = [(softmax(row["logits"]), target(row)) for row in rows]
        sure, right = np.array([(p.max(), y[p.argmax()]) for p, y in pairs]).T
        gaps = [abs((sure - right)[(sure > at / 7) & (sure <= (at + 1) / 7)].sum()) for at in range(7)]
        assert before.log_loss.value == pytest.approx(loss(rows, 1))
        assert before.brier.value == pytest.approx(np.mean([((p - y) ** 2).sum() for p, y in pairs]))
        assert before.accuracy.value == pytest.approx(right.mean())
        assert before.calibration_error.value == pytest.approx(sum(gaps) / 300)

    def test_gains_are_cross_validated(self, fit):
        rows = drawn(20, 1)
        result = fit(rows, folds=20)
        left_out = [loss([row], optimum(lambda t, row=row: loss([r for r in rows if r is not row], t))) for row in rows]
        assert result.after.log_loss.value == pytest.approx(np.mean(left_out), rel=1e-6)
        assert result.after.log_loss.value > loss(rows, result.temperature)

    def test_overfitted_buckets_are_not_kept(self, fit, out):
        rows = [row | {"id": at // 4} for at, row in enumerate(drawn(200, 1))]
        result = fit(rows, by="id", min_count=2)
        assert Calibration.load(out).buckets == {}
        assert result.temperature == pytest.approx(optimum(lambda t: loss(rows, t)), rel=1e-6)
        assert result.log_loss_change.low < 0
        assert "Kept one temperature" in result.notes[0]

    def test_a_fit_that_is_clearly_worse_than_none_is_not_kept(self, fit, out):
        """The two rows ask for opposite corrections, so each is judged under the wrong one."""
        result = fit([{"logits": [2, 0], "label": label} for label in ([0.99, 0.01], [0.7, 0.3])])
        assert (Calibration.load(out).temperature, result.log_loss_change.value) == (1, 0)
        assert "Kept a temperature of 1" in result.notes[0]

    @pytest.mark.parametrize("count", [400, 4000])
    def test_an_interval_is_as_wide_as_theory_says(self, fit, count):
        result = fit([{"logits": [math.log(4), 0], "label": int(at % 5 == 0)} for at in range(count)])
        accuracy, error = result.before.accuracy, result.before.calibration_error
        assert accuracy.high - accuracy.low == pytest.approx(2 * 1.96 * math.sqrt(0.16 / count), rel=0.15)
        assert error.low == 0 < error.high


class TestTheClass:
    V1 = FROZEN / "v1" / "calibration"

    def test_version_1_keeps_opening(self):
        saved = Calibration.load(self.V1)
        batch = torch.tensor([[1.0, 0, -math.inf], [1, 0, 0]], requires_grad=True)
        expected = [[*softmax([1 / 4, 0]), 0], softmax([1 / 3, 0, 0])]
        assert saved.probabilities(batch, type="choice") == pytest.approx(np.array(expected))
        assert saved.probabilities([1, 0]) == pytest.approx(softmax([1 / 2, 0]))

    def test_what_it_refuses(self, tmp_path):
        for logits in ([math.nan, 0], [math.inf, 0], [[1, 0], [1]], []):
            with pytest.raises(RegraftError, match="logits"):
                Calibration(temperature=2).probabilities(logits)
        for content, message in (('{"version": 2}', "Upgrade"), ('{"version": 1, "temperature": 0}', "temperature")):
            (tmp_path / "calibration.json").write_text(content)
            with pytest.raises(RegraftError, match=message):
                Calibration.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_temperature": 0}, "--min-temperature"),
        ({"max_temperature": math.nan}, "--max-temperature"),
        ({"rule": "laya"}, "exact or thx01"),
        ({"rule": "thx01", "max_temperature": 2}, "own grid"),
        ({"link": "probit"}, "softmax or sigmoid"),
        ({"folds": 1, "bins": 0, "min_count": 0}, "3 problems"),
        ({"shuffle_options": "9:5"}, "as 5:24"),
        ({"shuffle_options": "5:9"}, "decision models"),
        ({"model": "x"}, "either MODEL"),
        ({"by": "lang"}, "Line 1 .* no `lang`; it has logits, label"),
    ],
)
def test_bad_options(fit, out, options, message):
    with pytest.raises(RegraftError, match=message):
        fit(drawn(9, 1), **options)
    assert not out.exists()


def test_the_command(tmp_path, out):
    file = tiny.write_rows(tmp_path / "logits.jsonl", drawn(200, 3, type="[b]x\x1b"))
    assert "Dry run" in run("calibrate", "--logits", file, "-o", out, "--dry-run").stdout
    printed = run("calibrate", "--logits", file, "-o", out).stdout
    assert all(part in printed for part in ("a clear gain", r"[b]x\x1b:3-5", "5-fold cross-validated"))
    again = run("calibrate", "--logits", file, "-o", out, "--overwrite", "--json").stdout
    assert regraft.CalibrateResult.model_validate_json(again).calibration == Calibration.load(out)
