"""`soup`, judged by averages taken by hand and run in stock transformers and laya."""

import gc
import shutil
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import regraft
from regraft import Calibration, RegraftError
from regraft.calibration.classifiers import Classifier
from regraft.calibration.log_loss import random_parts
from regraft.calibration.soup import greedy, sweep
from regraft.engine.job import seed_for
from regraft.formats.container import Container
from support import deciding, tiny
from support.classifiers import LABELS, best, classifier, labelled, sampled, stock_logits
from support.cli import run
from support.deciding import CONFIG, decision_model
from support.temperatures import GRID, loss, optimum

pytestmark = pytest.mark.filterwarnings("ignore:.*this checkpoint ships")
TEXTS = tiny.sentences(120, length=5)


def moved(source, folder, size, seed=1):
    return tiny.save(tiny.tokenizer(), tiny.save(tiny.disturb(tiny.load(source), size=size, seed=seed), folder))


def by_hand(parents, weights, folder):
    model, states = tiny.load(parents[0]), [tiny.load(parent).state_dict() for parent in parents]
    model.load_state_dict({key: sum(w * own[key] for w, own in zip(weights, states, strict=True)) for key in states[0]})
    return tiny.save(tiny.tokenizer(), tiny.save(model, folder))


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("truth"))


@pytest.fixture(scope="module")
def shares(truth):
    """Soft labels, whose loss is least for `truth` itself at T = 2, on any of the rows."""
    return (stock_logits(truth, TEXTS) / 2).softmax(-1).tolist()


@pytest.fixture(scope="module")
def parents(truth, tmp_path_factory):
    """On either side of `truth`, which is 0.7 of the first and 0.3 of the second."""
    return [moved(truth, tmp_path_factory.mktemp("parent"), size) for size in (0.03, -0.07)]


@pytest.fixture
def data(shares, tmp_path):
    return labelled(tmp_path / "data.jsonl", shares, TEXTS)


def test_given_weights(parents, tmp_path, out):
    logits = stock_logits(by_hand(parents, (0.25, 0.75), tmp_path / "average"), TEXTS)
    data = labelled(tmp_path / "data.jsonl", sampled(logits), TEXTS)
    result = regraft.soup(parents, out, data=data, weights="1,3")
    assert (result.weights, result.search, result.trials, result.judged_rows) == ([0.25, 0.75], None, [], 120)
    assert result.temperature == pytest.approx(best(logits.numpy(), sampled(logits)), rel=1e-4)
    torch.testing.assert_close(stock_logits(out, TEXTS), logits / result.temperature, atol=1e-4, rtol=1e-4)
    assert result.soup == result.after
    for at, parent in enumerate(result.parents):
        alone = regraft.calibrate(parents[at], tmp_path / str(at), data=data)
        assert (parent.figures, parent.temperature) == (alone.after, alone.temperature)
    account = {entry["tensor"]: entry["action"] for entry in tiny.read_json(out / "regraft.json")["account"]}
    assert account.keys() == tiny.tensors_in(out).keys()
    assert [name for name, action in account.items() if "temperature" in action] == sorted(result.head)
    assert regraft.verify(out, [*parents, data]).faults == []


def test_a_sweep_finds_the_truth_and_writes_only_that(truth, parents, data, out, monkeypatch):
    created, create = [], Container.create
    monkeypatch.setattr(Container, "create", lambda *arguments: created.append(arguments[1]) or create(*arguments))
    result = regraft.soup(parents, out, data=data)
    assert (result.search, result.weights, len(created)) == ("sweep", [0.7, 0.3], 1)
    assert [trial.weights[1] for trial in result.trials] == [step / 10 for step in range(11)]
    torch.testing.assert_close(stock_logits(out, TEXTS), stock_logits(truth, TEXTS) / 2, atol=1e-3, rtol=1e-3)
    assert all(parent.log_loss_over_soup.low > 0 for parent in result.parents)
    assert (result.better_parent, result.warnings) == (None, [])


def test_the_search_and_the_verdict_see_different_rows(parents, shares, data, tmp_path):
    searched = random_parts(np.arange(120), 2, seed_for(0, "search")) == 0
    changed = [own if is_searched else own[::-1] for own, is_searched in zip(shares, searched, strict=True)]
    first = regraft.soup(parents, tmp_path / "a", data=data)
    second = regraft.soup(parents, tmp_path / "b", data=labelled(tmp_path / "changed.jsonl", changed, TEXTS))
    assert (first.trials, first.search_rows, first.judged_rows) == (second.trials, 60, 60)
    for folder, figures in ((tmp_path / "b", second.soup), (parents[1], second.parents[1].figures)):
        answers = stock_logits(folder, TEXTS).argmax(-1)
        assert figures.accuracy.value == pytest.approx(np.array(changed)[range(120), answers][~searched].mean())


def test_a_searched_soup_gives_way_to_a_parent_that_is_clearly_better(parents, shares, tmp_path, out):
    searched = random_parts(np.arange(120), 2, seed_for(0, "search")) == 0
    of_parent = (stock_logits(parents[1], TEXTS) / 2).softmax(-1).tolist()
    labels = np.where(searched[:, None], shares, of_parent).tolist()
    result = regraft.soup(parents, out, data=labelled(tmp_path / "mixed.jsonl", labels, TEXTS))
    assert min(result.trials, key=lambda trial: trial.log_loss).weights == [0.7, 0.3]
    assert (result.weights, result.better_parent) == ([0, 1], None)
    expected = stock_logits(parents[1], TEXTS) / result.temperature
    torch.testing.assert_close(stock_logits(out, TEXTS), expected, atol=1e-5, rtol=1e-5)


def test_a_greedy_search_leaves_out_what_does_harm(truth, data, tmp_path, out):
    models = [moved(truth, tmp_path / str(size), size) for size in (0.5, 0.04, -0.04)]
    result = regraft.soup(models, out, data=data)
    assert (result.search, result.weights, len(result.trials)) == ("greedy", [0, 0.5, 0.5], 5)
    assert result.temperature == pytest.approx(2, rel=1e-3)


def test_ties_go_to_the_even_mixture_and_to_the_smaller_soup():
    assert sweep(lambda _: 1.0) == (0.5, 0.5)
    assert greedy(lambda _: 1.0, 3) == (1, 0, 0)


def test_it_says_when_a_parent_is_better(truth, parents, data, out):
    shown = run("soup", parents[1], truth, "--data", data, "--weights", "0.5,0.5", "-o", out)
    assert f"warning: {truth} is better than the soup" in shown.stderr
    assert f"0.5 × {truth}" in shown.stdout
    assert tiny.read_json(out / "regraft.json")["result"]["better_parent"] == truth.name

    shown = run("soup", parents[1], truth, "--data", data, "-o", out, "--overwrite")
    assert f"No average beat {truth}" in shown.stderr
    assert "chosen" in next(line for line in shown.stdout.splitlines() if line.startswith("  0,1 "))


def test_labels_in_another_order(parents, data, tmp_path):
    model = tiny.load(parents[1])
    model.config.id2label, model.config.label2id = dict(enumerate(LABELS[::-1])), None
    for tensor in model.classifier.parameters():
        tensor.data = tensor.data.flip(0)
    flipped = tiny.save(tiny.tokenizer(), tiny.save(model, tmp_path / "flipped"))
    plain = regraft.soup(parents, tmp_path / "a", data=data, weights=[1, 1], workers=1)
    other = regraft.soup([parents[0], flipped], tmp_path / "b", data=data, weights=[1, 1], workers=3)
    tiny.assert_same_bits(tmp_path / "a", tmp_path / "b")
    assert other.parents[1].figures == plain.parents[1].figures
    regraft.soup([flipped, parents[0]], tmp_path / "c", data=data, weights=[1, 1], files_from=parents[0])
    tiny.assert_same_bits(tmp_path / "a", tmp_path / "c")


def test_components_come_along_and_a_parents_reports_and_data_do_not(parents, data, tmp_path, out):
    parents = [shutil.copytree(parent, tmp_path / f"parent{at}") for at, parent in enumerate(parents)]
    kept = {"2_Dense/config.json", "2_Dense/model.safetensors", "value_head.safetensors", "LICENSE"}
    left = {"train_report.json", "data/rows.jsonl", "data/card.json", "train/run.py", "dev.csv", "eval_results.json"}
    left |= {"model.safetensors.part", "config.json.bak", "export.nemo"}
    for size, parent in zip((1.0, 5.0), parents, strict=True):
        for file in (parent / name for name in kept | left):
            file.parent.mkdir(exist_ok=True)
            save_file({"w": torch.full((3,), size)}, file) if file.suffix == ".safetensors" else file.write_text("{}")
    regraft.soup(parents, out, data=data, weights="3,1")
    regraft.calibrate(parents[0], tmp_path / "alone", data=data)
    for folder, size in ((out, 2.0), (tmp_path / "alone", 1.0)):
        assert {name.as_posix() for name in tiny.snapshot(folder)} & (kept | left) == kept
        for name in ("2_Dense/model.safetensors", "value_head.safetensors"):
            assert load_file(folder / name)["w"].tolist() == [size] * 3
    assert regraft.verify(out, [*parents, data]).faults == []


def test_one_model_is_in_memory_at_a_time(parents, data, out, monkeypatch):
    loaded, load = [], Classifier.load

    def watched(task, checkpoint):
        assert all(earlier() is None for earlier in loaded)
        model = load(task, checkpoint)
        loaded.append(weakref.ref(model.weight("classifier.weight").untyped_storage()))
        return model

    monkeypatch.setattr(Classifier, "load", watched)
    gc.disable()  # The command line rarely collects.
    try:
        regraft.soup(parents, out, data=data, weights="1,1")
    finally:
        gc.enable()
    assert len(loaded) == 3


def test_language_models_get_a_new_calibration_file(base, adapter, tmp_path, out):
    tiny.save(tiny.tokenizer(), base)
    (base / "calibration.json").write_text(Calibration(temperature=9, buckets={"11+": 9}).model_dump_json())
    rows = [{"prompt": text, "choices": ["w5", "w6 w7"], "label": int(at % 9 == 0)} for at, text in enumerate(TEXTS)]
    data = tiny.write_rows(tmp_path / "data.jsonl", rows[:40])
    result = regraft.soup([base, f"{base}+{adapter}"], out, data=data, weights="1,1", dtype="bf16")
    assert Calibration.load(out) == result.calibration == regraft.calibrate(out, tmp_path / "b", data=data).calibration
    assert {tensor.dtype for tensor in tiny.tensors_in(out).values()} == {torch.bfloat16}
    regraft.apply(base, adapter, tmp_path / "half", scale=0.5)
    torch.testing.assert_close(
        tiny.load(out).state_dict(), tiny.load(tmp_path / "half").state_dict(), atol=1e-6, rtol=2**-8
    )


def test_what_is_refused(parents, base, data, tmp_path, out):
    broken = moved(parents[1], tmp_path / "broken", 0)
    tiny.edit_tensors(broken, lambda tensors: tensors["classifier.bias"].fill_(torch.nan))
    for models, options, message in (
        (parents[:1], {}, "two or more"),
        (str(parents[0]), {}, "two or more"),
        (parents, {"weights": "1"}, "2 numbers"),
        (parents, {"weights": "1,-1"}, "sum to more than 0"),
        (parents, {"rule": "thx01"}, "decision models"),
        (parents, {"rule": "thx01", "dtype": "bf16"}, "Leave out --dtype"),
        (parents, {"data": labelled(tmp_path / "few.jsonl", [0, 1, 2], TEXTS[:3])}, "too few rows"),
        ([parents[0], classifier(tmp_path / "other", labels=["a", "b", "c"])], {}, "labels"),
        ([parents[0], base], {}, "cannot be"),
        ([parents[0], broken], {"weights": "1,1"}, "classifier.bias"),
    ):
        with pytest.raises(RegraftError, match=message):
            regraft.soup(models, out, **{"data": data} | options)
    with pytest.raises(RegraftError, match="input"):
        regraft.soup(parents, parents[1], data=data, overwrite=True)
    assert "from a sweep search" in run("soup", *parents, "--data", data, "-o", out, "--dry-run").stdout
    assert not out.exists()


class TestDecisionModels:
    @pytest.fixture
    def parents(self, tmp_path):
        folders = [decision_model(tmp_path / f"parent{at}", drift=at, run=at) for at in (1, 2)]
        for at, folder in enumerate(folders, 1):
            tiny.edit_json(folder / "encoder" / "config.json", note=at)
            tiny.edit_json(folder / "tokenizer" / "tokenizer_config.json", note=at)
        return folders

    @pytest.fixture
    def rows(self, tmp_path):
        return deciding.answered(deciding.raw_logits(decision_model(tmp_path / "middle")))

    def losses(self, folder, rows):
        """For each bucket, the loss as a function of the temperature, from laya's own logits."""
        logits = deciding.raw_logits(folder)
        own = {name: [row | {"logits": z} for row, z in zip(rows[name], logits[name], strict=True)] for name in logits}
        return {bucket: lambda t, name=name: loss(own[name], t) for name, bucket in deciding.BUCKETS.items()}

    def test_laya_answers_with_the_new_temperatures(self, parents, rows, tmp_path, out):
        regraft.soup(parents, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows[1]))
        expected = {bucket: np.clip(optimum(own), 0.5, 5) for bucket, own in self.losses(out, rows[0]).items()}
        assert tiny.read_json(out / CONFIG)["temperature_by_options"] == pytest.approx(expected, rel=1e-4)
        deciding.assert_answers_use(deciding.laya_answers(out), out, expected)
        assert regraft.verify(out, parents).faults == []

    def test_the_rule_of_thx01(self, parents, rows, tmp_path, out):
        data = tiny.write_rows(tmp_path / "data.jsonl", rows[1])
        (parents[0] / "config.json").write_text('{"dtype": "float16"}')
        regraft.soup(parents, out, data=data, weights="0.3,0.7", rule="thx01")
        assert tiny.read_json(out / "config.json") == {"dtype": "float16"}
        first, second = map(tiny.tensors_in, parents)
        expected = {name: (0.3 * first[name] + 0.7 * second[name]).half() for name in first}
        torch.testing.assert_close(tiny.tensors_in(out), expected, atol=0, rtol=0)
        for part in ("encoder", "tokenizer"):
            assert tiny.snapshot(out / part) == tiny.snapshot(parents[0] / part)
        fitted = {bucket: min(GRID, key=own) for bucket, own in self.losses(out, rows[0]).items()}
        temperatures = {"temperature": list(fitted.values()), "temperature_by_options": fitted}
        assert tiny.read_json(out / CONFIG) == tiny.read_json(parents[1] / CONFIG) | temperatures

    def test_layouts_are_not_mixed(self, parents, rows, tmp_path, out):
        tiny.edit_json(parents[1] / CONFIG, option_layout="parallel")
        with pytest.raises(RegraftError, match="option_layout"):
            regraft.soup(parents, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows[1]))


def test_a_plain_merge_of_calibrated_models_points_here(parents, data, tmp_path, out):
    assert regraft.merge(parents, out, dry_run=True).warnings == []
    regraft.calibrate(parents[0], tmp_path / "calibrated", data=data)
    (warning,) = regraft.merge([tmp_path / "calibrated", parents[1]], out).warnings
    assert "stale" in warning
    assert "regraft soup" in warning
