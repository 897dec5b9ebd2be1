"""`extract --exact`, and `apply` with its patch."""

from fractions import Fraction

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import regraft
from regraft import RegraftError
from regraft.adapters import patch
from support import tiny

WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}


@pytest.fixture
def rebuilt(tmp_path, out):
    def run(base_model, tuned_model, **options):
        base, tuned = tiny.save(base_model, tmp_path / "base"), tiny.save(tuned_model, tmp_path / "tuned")
        result = regraft.extract(base, tuned, out, exact=True, **options)
        applied = regraft.apply(base, out, tmp_path / "rebuilt")
        tiny.assert_same_bits(tmp_path / "rebuilt", tuned)
        assert applied.exact
        assert applied.fingerprint == regraft.fingerprint(tuned).id
        return result

    return run


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rounds_twice", [False, True])
@pytest.mark.parametrize("rank", [4, 20])
def test_the_factors_beat_the_svds(dtype, rounds_twice, rank, rebuilt, tmp_path, out):
    base, tuned = tiny.build(**WIDE).to(dtype), tiny.build(**WIDE).to(dtype)
    change = torch.randn(384, rank) @ torch.randn(rank, 256) * (6e-4 / rank**0.5)
    tuned.model.layers[0].mlp.up_proj.weight.data += change.to(dtype) if rounds_twice else change
    result = rebuilt(base, tuned)
    regraft.extract(tmp_path / "base", tmp_path / "tuned", tmp_path / "plain")
    errors = [
        (change - own["base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"] @ next(iter(own.values()))).norm()
        for own in map(tiny.tensors_in, (out, tmp_path / "plain"))
    ]
    # In fp32 the SVD is already as close as fp32 factors can be.
    assert errors[0] <= errors[1] / (1 if dtype == torch.float32 else 2.5 if rank == 4 else 1.5)
    assert result.patch.corrected < 0.25 * result.patch.elements
    assert not result.warnings
    tiny.in_peft(tiny.load(tmp_path / "base"), out)


def test_rounding_twice_is_noticed(rebuilt, out):
    base, tuned = tiny.build(**WIDE).bfloat16(), tiny.build(**WIDE).bfloat16()
    tuned.model.layers[0].mlp.up_proj.weight.data += (0.005 * tiny.noise(384, 2) @ tiny.noise(2, 256)).bfloat16()
    result = rebuilt(base, tuned)
    assert tiny.read_json(out / "regraft_adapter.json")["patch"]["tensors"][0]["rounds_twice"]
    assert result.patch.corrected < 0.03 * result.patch.elements


@pytest.mark.parametrize("family", ["qwen2-tied", "gpt2", "t5", "resnet", "mixtral", "gpt-oss", "nomic-bert", "llava"])
def test_a_full_fine_tune_is_exact_too_with_a_warning(family, rebuilt):
    result = rebuilt(tiny.build(family).bfloat16(), tiny.disturb(tiny.build(family)).bfloat16(), rank=2)
    assert "the patch will be large" in result.warnings[0]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda model: model, lambda model: model.bfloat16()),
        (lambda model: model.bfloat16(), lambda model: model.bfloat16().float()),
        (lambda model: model.bfloat16(), lambda model: model.half()),
        (lambda model: model.double(), lambda model: model.double()),
    ],
)
def test_a_fine_tune_in_another_dtype(before, after, rebuilt, tmp_path):
    tuned = tiny.plant(before(tiny.build("qwen2-tied")).float(), "q_proj", "embed_tokens")
    rebuilt(before(tiny.build("qwen2-tied")), after(tiny.disturb(tuned, "model.norm")))
    assert tiny.load(tmp_path / "rebuilt", dtype="auto").dtype == tuned.dtype


def test_the_sign_of_a_zero(rebuilt):
    base, tuned = tiny.build(), tiny.plant(tiny.build(), "q_proj")
    base.model.norm.weight.data[0], tuned.model.norm.weight.data[0] = 0.0, -0.0
    rebuilt(base, tuned)


def test_weights_of_several_blocks(rebuilt, monkeypatch, block_elements):
    block_elements(200)
    monkeypatch.setattr("regraft.delta.difference.BLOCK_ELEMENTS", 200)
    monkeypatch.setattr("regraft.delta.difference.KEPT_ELEMENTS", 0)
    rebuilt(tiny.build("mixtral").bfloat16(), tiny.plant(tiny.build("mixtral"), "proj").bfloat16())


def test_a_new_head(tmp_path, rebuilt):
    base = tiny.build("bert").half()
    classifier = tf.BertForSequenceClassification.from_pretrained(tiny.save(base, tmp_path / "base"), dtype="float32")
    rebuilt(base, tiny.plant(classifier, "query").half())


def test_the_fine_tunes_own_names_on_disk(tmp_path, out):
    base = tiny.save(tiny.build("gpt2"), tmp_path / "base")
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    tiny.edit_tensors(base, lambda own: {k.removeprefix("transformer."): v for k, v in own.items()} | masks)
    tuned = tiny.save(tiny.plant(tiny.build("gpt2"), "c_attn"), tmp_path / "tuned")
    for first, second in ((base, tuned), (tuned, base)):
        regraft.extract(first, second, out, exact=True, overwrite=True)
        regraft.apply(first, out, tmp_path / "rebuilt", overwrite=True)
        tiny.assert_same_bits(tmp_path / "rebuilt", second)


class TestApplying:
    @pytest.fixture
    def pair(self, tmp_path):
        base = tiny.save(tiny.build().bfloat16(), tmp_path / "base")
        tuned = tiny.save(tiny.plant(tiny.build().bfloat16(), "proj").bfloat16(), tmp_path / "tuned")
        regraft.extract(base, tuned, tmp_path / "adapter", exact=True)
        return base, tuned, tmp_path / "adapter"

    def test_lazily_resharded_and_upcast(self, pair, tmp_path, out):
        base, tuned, adapter = pair
        assert regraft.fingerprint(f"{base}+{adapter}") == regraft.fingerprint(tuned)
        upcast = tiny.save(tiny.load(base), tmp_path / "upcast", max_shard_size="30KB")
        regraft.apply(upcast, adapter, out, workers=3)
        tiny.assert_same_bits(out, tuned)
        assert (
            regraft.apply(base, adapter, out, dtype="fp32", overwrite=True).fingerprint == regraft.fingerprint(tuned).id
        )

    def test_another_base_is_refused(self, pair, out):
        _, tuned, adapter = pair
        with pytest.raises(RegraftError, match="bound to another base"):
            regraft.apply(tuned, adapter, out)
        result = regraft.apply(tuned, adapter, out, any_base=True)
        assert not result.exact
        assert "The patch was not used" in result.warnings[1]

    @pytest.mark.parametrize("file", ["regraft_patch.safetensors", "adapter_model.safetensors"])
    def test_a_flipped_bit_is_refused(self, file, pair, out):
        base, tuned, adapter = pair
        tensors = {name: own.clone() for name, own in load_file(adapter / file).items()}
        max(tensors.values(), key=torch.numel).view(torch.uint8).view(-1)[4] ^= 1
        save_file(tensors, adapter / file)
        for run in (lambda: regraft.apply(base, adapter, out), lambda: regraft.diff(tuned, f"{base}+{adapter}")):
            with pytest.raises(RegraftError, match="changed after they were written"):
                run()
        assert not regraft.adapter_check(base, adapter).ok

    def test_a_missing_patch_is_refused(self, pair, out):
        base, _, adapter = pair
        (adapter / "regraft_patch.safetensors").unlink()
        with pytest.raises(RegraftError, match=r"regraft_patch\.safetensors .* is missing"):
            regraft.apply(base, adapter, out)

    def test_an_edited_table_is_refused(self, pair, out):
        base, tuned, adapter = pair
        patch = tiny.read_json(adapter / "regraft_adapter.json")["patch"]
        patch["tensors"] = [entry | {"rounds_twice": not entry["rounds_twice"]} for entry in patch["tensors"]]
        tiny.edit_json(adapter / "regraft_adapter.json", patch=patch)
        for run in (lambda: regraft.apply(base, adapter, out), lambda: regraft.diff(tuned, f"{base}+{adapter}")):
            with pytest.raises(RegraftError, match="changed after they were written"):
                run()

    def test_wrong_arithmetic_is_caught_by_the_fingerprint(self, pair, out, monkeypatch):
        base, _, adapter = pair
        monkeypatch.setattr(patch, "ordered_product", lambda left, right: 1.01 * left @ right)
        with pytest.raises(RegraftError, match="does not rebuild its fine-tune"):
            regraft.apply(base, adapter, out)
        assert not out.exists()


def test_the_product_is_the_one_that_the_format_defines(monkeypatch):
    left, right = (tiny.noise(5, 9) * 10 ** tiny.noise(9)).double(), tiny.noise(9, 37).double()
    expected = torch.zeros(5, 37, dtype=torch.float64)
    for row, column in torch.cartesian_prod(torch.arange(5), torch.arange(37)).tolist():
        for a, b in zip(left[row].tolist(), right[:, column].tolist(), strict=True):
            expected[row, column] = float(Fraction(expected[row, column].item()) + Fraction(a) * Fraction(b))
    assert patch.ordered_product(left, right).equal(expected)
    monkeypatch.setattr(patch, "_COMPILED_FROM", 0)
    assert patch.ordered_product(left, right).equal(expected)


@given(st.binary(min_size=64, max_size=64), st.sampled_from([torch.bfloat16, torch.float32, torch.float64]))
def test_any_bits_can_be_corrected_to_any_others(content, dtype):
    actual, predicted = torch.frombuffer(bytearray(content), dtype=dtype).chunk(2)
    code, count = patch.encode(actual, predicted)
    assert bool(count) == (content[:32] != content[32:])
    assert not count or patch.decode(code, predicted).tobytes() == content[:32]


def test_the_compiled_pass_is_the_one_in_torch(rebuilt, tmp_path, out, monkeypatch):
    base = tiny.build(**WIDE).bfloat16()
    rebuilt(base, tiny.plant(tiny.build(**WIDE).bfloat16(), "up_proj").bfloat16())
    monkeypatch.setattr("regraft.lora.extraction.intervals._COMPILED_FROM", 1 << 30)
    for name, exact in (("naive", True), ("plain", False)):
        regraft.extract(tmp_path / "base", tmp_path / "tuned", tmp_path / name, exact=exact)
    compiled, naive, plain = (
        b @ a for a, b in (tiny.tensors_in(own).values() for own in (out, tmp_path / "naive", tmp_path / "plain"))
    )
    assert (compiled - naive).norm() < 0.02 * (compiled - plain).norm()
