"""Models with thousands of tensors: the grouped receipt, and the memory that listing them takes."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import regraft
from regraft import RegraftError
from regraft.engine import memory
from regraft.formats import tensor_groups
from regraft.formats.local_paths import PublicNames
from regraft.formats.receipt import Receipt, encode_receipt, read_receipt
from regraft.options import parse_size
from regraft.results import Private, Record, Result
from support import FROZEN, tiny
from support.cli import named_size

V2 = FROZEN / "v2"
CHANGED = "model.layers.1.experts.17.up.weight"


def experts(folder, seed, layers=2, count=24):
    generator = torch.Generator().manual_seed(seed)
    names = [
        f"model.layers.{i}.experts.{j}.{part}.weight"
        for i in range(layers)
        for j in range(count)
        for part in ("up", "down")
    ]
    folder.mkdir(parents=True)
    tensors = {name: torch.randn(2, 2, generator=generator) for name in ("model.norm.weight", *names)}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def pair(tmp_path):
    return [experts(tmp_path / name, seed) for seed, name in enumerate("ab")]


def damage(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {CHANGED: tensors[CHANGED] + 1}, folder / "model.safetensors", metadata={"format": "pt"})


parts = st.sampled_from(["0", "1", "2", "3", "10", "01", "a", "", "{", "{0..1}", "{{1..1}", "}", "\n"])
names = st.lists(parts, min_size=1, max_size=4).map(".".join)


@given(st.lists(st.tuples(st.booleans(), st.lists(names, min_size=1, max_size=2).map(tuple)), max_size=30))
def test_patterns_stand_for_exactly_the_names_that_were_folded(rows):
    expanded = [
        (key, row)
        for key, patterns in tensor_groups.fold(rows)
        for row in zip(*map(tensor_groups.expand, patterns), strict=True)
    ]
    assert sorted(expanded) == sorted(rows)


def test_a_layer_that_has_moved_folds_in_step_with_its_source():
    rows = [(None, (f"h.{i}.e.{j}", f"h.{i + 4}.e.{j}")) for i in range(3) for j in (0, 1, 2, 5)]
    assert [patterns for _, patterns in tensor_groups.fold(rows)] == [
        ("h.{0..2}.e.{0..2}", "h.{4..6}.e.{0..2}"),
        ("h.{0..2}.e.5", "h.{4..6}.e.5"),
    ]


def test_a_receipt_with_patterns_says_what_the_result_does(tmp_path, out):
    pair = [experts(tmp_path / name, seed, count=64) for seed, name in enumerate("ab")]
    recipe = {
        "merge_method": "linear",
        "models": [{"model": model.name, "parameters": {"weight": [1, place]}} for place, model in enumerate(pair)],
    }
    with chdir(tmp_path):
        result = regraft.merge(recipe, out.name)
    stored, read = tiny.read_json(out / "regraft.json"), read_receipt(out, "")
    patterns = [f"model.layers.{{0..1}}.experts.{{0..63}}.{part}.weight" for part in ("down", "up")]
    assert [entry["tensor"] for entry in stored["account"]] == [*patterns, "model.norm.weight"]
    assert len(stored["result"]["tensors"]) == 5
    assert read.result == result.model_dump(mode="json")
    names = load_file(out / "model.safetensors").keys()
    assert {entry.tensor for entry in read.account} == read.files["model.safetensors"].tensors.keys() == names

    regraft.merge(out / "regraft.json", out.with_name("again"))
    tiny.assert_same_bits(out.with_name("again"), out)
    damage(pair[1])
    with pytest.raises(RegraftError, match="has changed since"):
        regraft.merge(out / "regraft.json", out.with_name("third"))


def test_a_short_run_is_listed_in_the_same_version(pair, out):
    regraft.merge(pair, out)
    stored = tiny.read_json(out / "regraft.json")
    assert stored["version"] == 2
    assert {entry["tensor"] for entry in stored["account"]} == load_file(out / "model.safetensors").keys()


def test_private_fields_are_emptied_in_a_long_list_too():
    class Row(Record):
        name: str
        passage: Private[str]

    class Rows(Result):
        rows: list[Row]
        hidden: Private[list[str]]
        worst: Private[Row | None]

    rows = [Row(name=f"layers.{at}", passage="secret") for at in range(70)]
    result = Rows(rows=rows, hidden=[f"secret.{at}" for at in range(70)], worst=rows[0])
    receipt = Receipt(command="x", options={}, inputs=[], account=[], result={}, files={})
    stored = json.loads(encode_receipt(receipt, result, PublicNames({})))["result"]
    assert (stored["rows"], stored["hidden"], stored["worst"]) == (
        [{"name": "layers.{0..69}", "passage": ""}],
        [],
        None,
    )
    assert result.model_dump_json().count("secret") == 141


class TestVersion2:
    @pytest.fixture
    def merged(self, tmp_path):
        return Path(shutil.copytree(V2 / "merged", tmp_path / "merged"))

    def test_it_verifies_and_makes_a_page(self, merged):
        assert tiny.read_json(merged / "regraft.json")["version"] == 2
        assert regraft.verify(merged, [V2 / "b", V2 / "a"]).faults == []
        assert "97 tensors, by linear" in Path(regraft.report(merged).output).read_text()

    def test_it_names_the_tensor_that_changed(self, merged):
        damage(merged)
        assert regraft.verify(merged).faults == [f"model.safetensors has changed, in {CHANGED}."]

    @pytest.mark.parametrize(
        ("fields", "message"),
        [
            ({"account": [{"tensor": "a.{0..999999}.{0..999999}", "action": "merged"}]}, "more than 2,000,000"),
            ({"files": {"f": {"size": 1, "digest": "", "tensors": {"a.{0..1}": "0" * 8}}}}, "one digest for each"),
            ({"grouped": ["method"]}, "no list of tensors"),
            ({"result": {"tensors": [{"name": "a.{0..1}", "base": {"tensor": "b"}}]}}, "are not as many"),
        ],
    )
    def test_damaged_patterns_are_refused(self, fields, message, merged):
        tiny.edit_json(merged / "regraft.json", **fields)
        with pytest.raises(RegraftError, match=f"regraft.json in .* is damaged: .*{message}"):
            regraft.verify(merged)


def test_the_list_of_tensors_counts_against_the_memory(pair, out, monkeypatch):
    monkeypatch.setattr(memory, "_STORED_TENSOR", 1_000_000)
    with pytest.raises(RegraftError, match=r"--memory is 300 MB\. Run it with --memory 490MB"):
        regraft.merge(pair, out, memory="300MB", device="cpu")
    assert regraft.merge(pair, out, memory="490MB", device="cpu").memory == 490_000_000


def test_what_an_extraction_keeps_of_each_matrix_counts_too(base, tuned, out, monkeypatch):
    def named():
        with pytest.raises(RegraftError) as refusal:
            regraft.extract(base, tuned, out, memory="1MB")
        return parse_size(named_size(refusal.value), "--memory")

    usual = named()
    monkeypatch.setattr("regraft.lora.extraction.planner._KEPT_PER_MATRIX", 10_000_000)
    assert named() - usual == pytest.approx(10_000_000 * len(tiny.tensors_in(base)), abs=10_000_000)
