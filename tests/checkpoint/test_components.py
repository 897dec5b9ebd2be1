"""A model is more than its root weights: its components, and the settings that decide its outputs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import regraft
from regraft import RegraftError
from support import tiny
from support.cli import run
from support.embedders import DENSE, POOLING, embedder


def account_of(folder):
    return {entry["tensor"]: entry for entry in tiny.read_json(folder / "regraft.json")["account"]}


@pytest.fixture
def pair(tmp_path):
    return embedder(tmp_path / "first", 0), embedder(tmp_path / "second", 1)


class TestComponents:
    def test_they_are_averaged(self, pair, out):
        regraft.merge(pair, out)
        first, second = (load_file(folder / DENSE)["linear.weight"] for folder in pair)
        torch.testing.assert_close(load_file(out / DENSE)["linear.weight"], (first + second) / 2)
        assert account_of(out)[f"{DENSE}:linear.weight"]["action"] == "merged"
        assert regraft.verify(out, pair).ok

    def test_they_are_diffed(self, pair):
        result = regraft.diff(*pair)
        assert {change.name: change.status for change in result.tensors}[f"{DENSE}:linear.weight"] == "changed"
        assert not result.sides.settings

    def test_they_are_extracted_and_restored(self, pair, out, tmp_path):
        regraft.extract(*pair, tmp_path / "adapter", exact=True)
        assert regraft.apply(pair[0], tmp_path / "adapter", out).exact
        assert load_file(out / DENSE)["linear.weight"].equal(load_file(pair[1] / DENSE)["linear.weight"])

    def test_a_pickle_is_the_same_component(self, pair, out):
        weights = load_file(pair[1] / DENSE)
        regraft.merge(pair, expected := out.with_name("expected"))
        torch.save(weights, pair[1] / "2_Dense/pytorch_model.bin")
        (pair[1] / DENSE).unlink()
        regraft.merge(pair, out)
        assert (out / DENSE).read_bytes() == (expected / DENSE).read_bytes()

    @pytest.mark.parametrize("file", ["value_head.safetensors", "sparse_linear.pt", "heads/value/model.safetensors"])
    def test_a_further_file_of_weights(self, file, base, tuned, adapter, out):
        is_pickle = file.endswith(".pt")
        for folder, size in ((base, 1.0), (tuned, 3.0)):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (torch.save if is_pickle else save_file)({"summary.weight": torch.full((1, 32), size)}, folder / file)
        regraft.merge([base, tuned], out)
        regraft.apply(base, adapter, applied := out.with_name("applied"))
        for folder, size in ((out, 2.0), (applied, 1.0)):
            saved = torch.load(folder / file) if is_pickle else load_file(folder / file)
            assert saved["summary.weight"].equal(torch.full((1, 32), size))
            assert regraft.verify(folder).ok
        tiny.load(out)

    def test_one_that_only_the_fine_tune_has(self, base, out):
        tuned = shutil.copytree(base, out.with_name("with-head"))
        save_file({"summary.weight": torch.ones(1, 32)}, tuned / "value_head.safetensors")
        assert regraft.diff(base, tuned).verdict == "the same weights; it adds value_head.safetensors"

    def test_a_sub_folder_that_is_a_link(self, pair, out, tmp_path):
        for name in ("1_Pooling", "2_Dense"):
            (pair[0] / name).rename(tmp_path / name)
            (pair[0] / name).symlink_to(tmp_path / name, target_is_directory=True)
        (pair[0] / "itself").symlink_to(pair[0], target_is_directory=True)
        (pair[0] / "above").symlink_to(tmp_path, target_is_directory=True)
        regraft.merge(pair, out)
        assert {path.name for path in out.iterdir() if path.is_dir()} == {"1_Pooling", "2_Dense"}
        assert (out / DENSE).is_file()

    def test_copies_of_the_model_are_left_out_and_accounted_for(self, base, tuned, out):
        shutil.copytree(tuned, base / "best")
        renamed = {f"original.{name}": tensor for name, tensor in tiny.tensors_in(tuned).items()}
        save_file(renamed, base / "export.safetensors")
        torch.save({"lr": 1.0}, base / "optimizer.pt")
        result = regraft.merge([base, tuned], out)
        assert [path.name for path in out.rglob("*.safetensors")] == ["model.safetensors"]
        assert not result.warnings
        account = account_of(out)
        assert account["best/model.safetensors"]["action"] == "dropped"
        assert set(account["export.safetensors"]["sources"]) == renamed.keys()

    def test_a_second_model_of_the_same_shape_is_named(self, base, tuned, out):
        tiny.save(tiny.build(seed=1), tuned / "query_encoder")
        assert any("Left out query_encoder/" in line for line in regraft.extract(base, tuned, out).warnings)

    def test_a_pickle_that_holds_other_things_is_named(self, base):
        torch.save({"head": {"weight": torch.ones(1)}}, base / "head.pt")
        assert "head.pt" in regraft.inspect(base).warnings[0]

    def test_one_of_the_same_shape_that_the_config_names_is_merged(self, base, tuned, out):
        for seed, folder in enumerate((base, tuned), 1):
            tiny.save(tiny.build(seed=seed), folder / "query_encoder")
            tiny.edit_json(folder / "config.json", query_model="query_encoder")
        assert not regraft.merge([base, tuned], out).warnings
        first, second, merged = (tiny.load(one / "query_encoder").lm_head.weight for one in (base, tuned, out))
        torch.testing.assert_close(merged, (first + second) / 2)

    @pytest.mark.parametrize("file", ["spk_dict.pt", "voices.pt"])
    def test_a_pickle_of_other_things_that_the_model_loads_is_carried(self, file, base, tuned, out, tmp_path):
        for size, folder in enumerate((base, tuned)):
            torch.save({"voice": {"cond": torch.ones(size + 1)}}, folder / file)
            tiny.edit_json(folder / "config.json", voices="voices.pt")
        assert not regraft.extract(base, tuned, tmp_path / "adapter").warnings
        regraft.apply(base, tmp_path / "adapter", out)
        assert (out / file).read_bytes() == (tuned / file).read_bytes()
        assert regraft.verify(out, [base]).ok

    def test_tensors_of_the_users_data_are_no_part(self, base, adapter, out):
        torch.save({"input_ids": torch.arange(9)}, base / "train_tokens.pt")
        regraft.apply(base, adapter, out)
        assert not (out / "train_tokens.pt").exists()
        assert account_of(out)["train_tokens.pt"]["action"] == "dropped"

    def test_a_damaged_one_is_refused(self, pair, out):
        (pair[1] / DENSE).write_bytes((pair[1] / DENSE).read_bytes()[:-9])
        with pytest.raises(RegraftError, match=r"2_Dense/model\.safetensors is truncated"):
            regraft.merge(pair, out)

    def test_a_receipt_that_took_one_for_a_plain_file_still_verifies(self, pair, out):
        from blake3 import blake3

        regraft.merge(pair, out)
        receipt = tiny.read_json(out / "regraft.json")
        for recorded, folder in zip(receipt["inputs"], pair, strict=True):
            content = (folder / DENSE).read_bytes()
            recorded["files"][DENSE] = {"size": len(content), "digest": blake3(content).hexdigest()}
        (out / "regraft.json").write_text(json.dumps(receipt))
        assert regraft.verify(out, pair).faults == []


class TestSettings:
    @pytest.fixture
    def pair(self, tmp_path):
        pooling = POOLING | {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
        tuned = embedder(tmp_path / "tuned", 1, pooling=pooling, prompts={"query": "w5 "}, length=16)
        return embedder(tmp_path / "base", 0), tuned

    def test_they_are_reported(self, pair):
        result = regraft.diff(*pair)
        assert {change.field: change.tuned for change in result.sides.settings} == {
            "1_Pooling/config.json:pooling_mode_cls_token": True,
            "1_Pooling/config.json:pooling_mode_mean_tokens": False,
            "config_sentence_transformers.json:prompts.query": "w5 ",
            "sentence_bert_config.json:max_seq_length": 16,
        }
        assert "the settings differ" in result.verdict
        assert "max_seq_length" in run("diff", *pair).stdout

    @pytest.mark.parametrize("file", ["model_head.pkl", "whitening/mean.npy"])
    def test_fitted_parts_that_are_not_read(self, file, base, tuned, out, tmp_path):
        for folder in (base, tuned):
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(folder.name.encode())
            if "/" in file:
                tiny.edit_json(folder / "config.json", whitening=file)
        assert file in regraft.diff(base, tuned).verdict
        assert file in regraft.merge([base, tuned], tmp_path / "merged").warnings[0]
        regraft.extract(base, tuned, tmp_path / "adapter")
        regraft.apply(base, tmp_path / "adapter", out)
        assert (out / file).read_bytes() == b"tuned"

    @pytest.mark.parametrize("exact", [False, True])
    def test_they_are_restored(self, pair, exact, out, tmp_path):
        regraft.extract(*pair, tmp_path / "adapter", exact=exact)
        regraft.apply(pair[0], tmp_path / "adapter", out)
        for name in ("1_Pooling/config.json", "config_sentence_transformers.json", "sentence_bert_config.json"):
            assert tiny.read_json(out / name) == tiny.read_json(pair[1] / name)
