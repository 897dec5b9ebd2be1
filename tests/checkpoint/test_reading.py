"""Checkpoints as they are really found, and as they are really broken."""

import codecs
import json
import shutil
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import regraft
from regraft import RegraftError
from support import tiny


def same(first, second):
    result = regraft.diff(first, second)
    return result.verdict == "the same weights" and not result.sides.changed


def as_pickle(folder, **options):
    torch.save(tiny.tensors_in(folder), folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()


@pytest.fixture
def sharded(tmp_path):
    return tiny.save(tiny.build(), tmp_path / "sharded", max_shard_size="30KB")


@pytest.fixture
def twin(base, tmp_path):
    return shutil.copytree(base, tmp_path / "twin")


class TestOtherForms:
    def test_shards(self, base, sharded):
        assert len(regraft.inspect(sharded).shards) > 1
        assert same(base, sharded)

    @pytest.mark.parametrize("zipped", [True, False])
    def test_a_pickle_gives_the_same_adapter(self, zipped, base, tuned, tmp_path):
        regraft.extract(base, tuned, tmp_path / "clean")
        for folder in (base, tuned):
            as_pickle(folder, _use_new_zipfile_serialization=zipped)
        regraft.extract(base, tuned, tmp_path / "pickled")
        torch.testing.assert_close(*(tiny.tensors_in(tmp_path / name) for name in ("clean", "pickled")), atol=0, rtol=0)
        assert regraft.verify(tmp_path / "pickled", [base, tuned]).ok

    @pytest.mark.parametrize("view", [lambda t: t.t().contiguous().t(), lambda t: torch.stack([-t, t])[1]])
    def test_a_pickle_of_views(self, view, base, twin):
        torch.save({name: view(tensor) for name, tensor in tiny.tensors_in(twin).items()}, twin / "pytorch_model.bin")
        (twin / "model.safetensors").unlink()
        assert same(base, twin)

    def test_sharded_pickles(self, base, sharded):
        index = tiny.read_json(sharded / "model.safetensors.index.json")["weight_map"]
        tensors = tiny.tensors_in(sharded)
        for file in sharded.glob("model*"):
            file.unlink()
        places = {name: f"pytorch_{shard.replace('.safetensors', '.bin')}" for name, shard in index.items()}
        for shard in set(places.values()):
            torch.save({name: tensors[name] for name in places if places[name] == shard}, sharded / shard)
        (sharded / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
        assert same(base, sharded)

    def test_a_hub_cache_folder(self, base, tuned, out, tmp_path):
        cache = tmp_path / "models--org--name"
        snapshot = cache / "snapshots" / "abc"
        snapshot.mkdir(parents=True)
        base.rename(cache / "blobs")
        for blob in (cache / "blobs").iterdir():
            (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
        (cache / "refs").mkdir()
        (cache / "refs" / "main").write_text("abc")
        assert same(cache, snapshot)
        regraft.extract(cache, tuned, out)
        assert tiny.read_json(out / "adapter_config.json")["base_model_name_or_path"] == "org/name"
        regraft.apply(snapshot, out, tmp_path / "merged")
        assert not any(file.is_symlink() for file in (tmp_path / "merged").iterdir())

    def test_json_with_a_byte_order_mark(self, sharded, adapter, out, tmp_path):
        regraft.apply(sharded, adapter, tmp_path / "clean")
        for file in [*sharded.glob("*.json"), *adapter.glob("*.json")]:
            file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
        regraft.apply(sharded, adapter, out)
        tiny.assert_same_outputs(tiny.load(out), tiny.load(tmp_path / "clean"))

    def test_the_index_decides(self, base, tuned, sharded, adapter, out):
        shutil.copy(tuned / "model.safetensors", sharded / "model.safetensors")
        shutil.copy(tuned / "model.safetensors", sharded / "consolidated.safetensors")
        assert same(base, sharded)
        assert "consolidated.safetensors" in regraft.apply(sharded, adapter, out).warnings[0]
        assert [file.name for file in out.glob("*.safetensors")] == ["model.safetensors"]

    def test_one_weights_file(self, base, sharded):
        assert same(base, base / "model.safetensors")
        with pytest.raises(RegraftError, match="one shard of"):
            regraft.inspect(next(sharded.glob("*00001-of*")))

    def test_gpt2_as_published(self, tmp_path, out):
        model = tiny.build("gpt2")
        resaved, published = tiny.save(model, tmp_path / "resaved"), tiny.save(model, tmp_path / "published")
        masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 64, 64).tril() for layer in (0, 1)}
        tiny.edit_tensors(published, lambda own: {k.removeprefix("transformer."): v for k, v in own.items()} | masks)
        assert same(published, resaved)
        assert same(resaved, published)
        tuned = tiny.save(tiny.plant(model, "c_attn"), tmp_path / "tuned")
        assert not regraft.extract(published, tuned, out, strict=True).notes
        tiny.assert_same_outputs(tiny.in_peft(tiny.load(published), out), model)

    @pytest.mark.parametrize("wrapper", ["_orig_mod.", "_fsdp_wrapped_module."])
    def test_a_wrapper_prefix(self, wrapper, base, twin):
        tiny.edit_tensors(twin, lambda own: {wrapper + name: tensor for name, tensor in own.items()})
        assert same(base, twin)
        assert wrapper[:-1] in regraft.diff(base, twin).notes[0]

    def test_side_files_and_sub_folders(self, base, adapter, out):
        kept = ["LICENSE", "1_Pooling/config.json", "2_Dense/model.safetensors", "modules.json"]
        left = ["README.md", "onnx/model.onnx", "onnx/config.json", "checkpoint-5/config.json", ".git/HEAD", "tf.h5"]
        for name in kept + left:
            (base / name).parent.mkdir(exist_ok=True)
            (base / name).write_text('[{"path": ""}, {"path": "2_Dense"}]')
        save_file({"linear.weight": torch.ones(2, 2)}, base / "2_Dense/model.safetensors")
        regraft.apply(base, adapter, out)
        assert [name for name in kept + left if (out / name).exists()] == kept
        assert regraft.verify(out).ok


class TestBrokenFiles:
    def test_every_problem_is_listed_at_once(self, sharded, base, out):
        first, second, *_ = sorted(sharded.glob("*.safetensors"))
        first.write_bytes(first.read_bytes()[:-100])
        second.unlink()
        (base / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
        (base / "config.json").write_text("{")
        with pytest.raises(RegraftError) as refusal:
            regraft.extract(base, sharded, out)
        causes = ["model.safetensors is a Git LFS pointer", "config.json is not valid JSON"]
        causes += [f"{first} is truncated", f"{second} is missing"]
        assert all(cause in problem for cause, problem in zip(causes, refusal.value.problems, strict=True))

    @pytest.mark.parametrize(
        ("header", "nbytes", "message"),
        [
            ("{", 0, "damaged header"),
            ("[]", 0, "not a JSON object"),
            ('{"a": 1}', 0, "a lacks a valid dtype"),
            ('{"a": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}}', 4, "a lacks a valid"),
            ('{"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}', 4, "shape of a does not fit"),
            ('{"a": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}', 1, "stores a as F4"),
            ('{"a": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}}', 8, "a leaves a gap"),
            ('{"a": ONE, "b": ONE}', 4, "b overlaps"),
            ('{"a": ONE, "a": ONE}', 4, "a is listed twice"),
            ('{"a": ONE}', 3, "is truncated"),
            ('{"a": ONE}', 5, "after its last tensor"),
        ],
    )
    def test_a_damaged_header(self, header, nbytes, message, tmp_path):
        text = header.replace("ONE", '{"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}').encode()
        (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(nbytes))
        with pytest.raises(RegraftError, match=message):
            regraft.inspect(tmp_path)

    @given(position=st.integers(0, 150), byte=st.integers(0, 255), cut=st.integers(0, 3))
    def test_any_damage_is_refused_or_harmless(self, position, byte, cut, tmp_path_factory):
        file = tmp_path_factory.mktemp("fuzz") / "model.safetensors"
        save_file({"a": torch.ones(3, 2), "b": torch.ones(4, dtype=torch.int16)}, file)
        content = bytearray(file.read_bytes())
        content[position % len(content)] = byte
        file.write_bytes(content[: len(content) - cut])
        try:
            assert regraft.inspect(file).size == 32
        except RegraftError as refusal:
            assert str(file) in str(refusal)

    @pytest.mark.parametrize("shard", ["../base/model.safetensors", "/model.safetensors", r"..\model.safetensors"])
    def test_an_index_cannot_leave_its_folder(self, shard, sharded):
        tiny.edit_json(sharded / "model.safetensors.index.json", weight_map={"a": shard})
        with pytest.raises(RegraftError, match="not inside its folder"):
            regraft.inspect(sharded)

    def test_shards_without_their_index(self, sharded):
        (sharded / "model.safetensors.index.json").unlink()
        with pytest.raises(RegraftError, match="but no index"):
            regraft.inspect(sharded)

    def test_a_pickle_that_would_run_code(self, tmp_path):
        class Payload:
            def __reduce__(self):
                return (open, (str(tmp_path / "ran"), "w"))

        torch.save({"weight": Payload()}, tmp_path / "pytorch_model.bin")
        with pytest.raises(RegraftError, match="objects other than tensors"):
            regraft.inspect(tmp_path)
        assert not (tmp_path / "ran").exists()

    def test_a_truncated_pickle(self, base):
        as_pickle(base)
        (base / "pytorch_model.bin").write_bytes((base / "pytorch_model.bin").read_bytes()[:5000])
        with pytest.raises(RegraftError, match=r"pytorch_model\.bin is truncated"):
            regraft.inspect(base)

    @pytest.mark.parametrize("value", [torch.nan, -torch.inf])
    @pytest.mark.parametrize("name", ["model.layers.1.self_attn.q_proj.weight", "model.norm.weight"])
    def test_a_value_that_is_not_finite(self, name, value, base, tuned, adapter, out):
        for folder in (base, tuned):
            tiny.edit_tensors(folder, lambda own: own[name].view(-1)[7].fill_(value))
        for run in (lambda: regraft.extract(base, tuned, out), lambda: regraft.apply(base, adapter, out)):
            with pytest.raises(RegraftError, match=f"{name} in .* NaN or infinite"):
                run()
        with pytest.raises(RegraftError, match=name):
            regraft.diff(base, tuned)
        assert not out.exists()

    def test_an_infinite_bound_is_no_damage(self, base, adapter, out):
        tiny.edit_tensors(base, lambda own: own | {"clip_max": torch.tensor(torch.inf)})
        regraft.apply(base, adapter, out, dtype="bf16")
        assert tiny.tensors_in(out)["clip_max"] == torch.inf

    @pytest.mark.parametrize("name", ["model.layers.1.self_attn.q_proj.weight", "model.norm.weight"])
    def test_an_overflow(self, name, adapter, out, tmp_path):
        base = tiny.save(tiny.build().bfloat16(), tmp_path / "bf16")
        tiny.edit_tensors(base, lambda own: own[name].view(-1)[0].fill_(2e5))
        with pytest.raises(RegraftError, match=rf"{name} reaches 2e\+05, which overflows float16"):
            regraft.apply(base, adapter, out, dtype="float16")
        assert not out.exists()


class TestOtherFormats:
    @pytest.mark.parametrize(
        ("scheme", "tensors"),
        [
            ("FP8", {"a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn)}),
            ("GPTQ or AWQ", {"a.qweight": torch.ones(2, 2, dtype=torch.int32)}),
            ("bitsandbytes", {"a.weight": torch.ones(2, 1, dtype=torch.uint8), "a.weight.absmax": torch.ones(1)}),
            ("MXFP4", {"experts.down_proj_blocks": torch.ones(2, 2, dtype=torch.uint8)}),
        ],
    )
    def test_codes_that_cannot_be_decoded(self, scheme, tensors, base, tuned, out):
        tiny.edit_tensors(base, lambda own: own | tensors)
        assert regraft.inspect(base).quantization == scheme
        with pytest.raises(RegraftError, match=rf"is quantized \({scheme}\)"):
            regraft.extract(base, tuned, out)

    def test_a_quantized_config(self, base, adapter, out):
        tiny.edit_json(base / "config.json", quantization_config={"quant_method": "aqlm"})
        with pytest.raises(RegraftError, match=r"quantized \(aqlm\)"):
            regraft.apply(base, adapter, out)
