"""Stored data keeps opening. The files in `frozen` were written by the release that introduced their format."""

import json
import shutil

import pytest
import torch
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import regraft
from regraft.tensors.hashing import is_finite, narrowest
from regraft.tensors.spec import Spec
from regraft.tensors.value import as_bytes
from regraft.views.fits import divergence_in_words
from support import FROZEN, tiny

V1 = FROZEN / "v1"
V2 = V1.with_name("v2")


def raw(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


class TestVersion1:
    def test_receipts(self):
        assert regraft.verify(V1 / "exact", [V1 / "base", V1 / "tuned"]).faults == []
        assert regraft.verify(V1 / "training").faults == []

    def test_a_binding(self):
        assert regraft.adapter_check(V1 / "base", V1 / "exact").faults == []
        assert "model.layers.0.self_attn.q_proj.weight" in regraft.adapter_check(V1 / "tuned", V1 / "exact").differing

    def test_a_patch(self, out):
        assert regraft.apply(V1 / "base", V1 / "exact", out).exact
        tiny.assert_same_bits(out, V1 / "tuned")

    def test_a_record_and_its_training_state(self):
        model = tiny.with_lora(tiny.load(V1 / "base"), target_modules=["v_proj"], r=2, seed=9)
        trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
        optimizer = torch.optim.AdamW(trainable)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        state = regraft.TrainingState.load(V1 / "training")
        assert state.restore_into(model, optimizer, scheduler, base_id="frozen") == {"batch": 2}
        torch.testing.assert_close([own.data for own in trainable], list(tiny.tensors_in(V1 / "training").values()))
        assert scheduler.get_last_lr() == pytest.approx([0.001])
        assert all(optimizer.state[tensor]["step"] == 1 and tensor.grad.any() for tensor in trainable)


class TestSidecarVersion2:
    """An adapter for the base of version 1, which had a pooling config and a value head beside it when it was bound."""

    @pytest.fixture
    def base(self, tmp_path):
        base = shutil.copytree(V1 / "base", tmp_path / "base")
        (base / "1_Pooling").mkdir()
        (base / "1_Pooling" / "config.json").write_text('{"pooling_mode": "mean"}')
        save_file({"weight": torch.ones(3)}, base / "value_head.safetensors")
        return base

    def test_it_applies(self, base, out):
        assert regraft.apply(base, V2 / "bound", out).bound
        expected = tiny.in_peft(tiny.load(base), V2 / "bound").merge_and_unload().bfloat16()
        torch.testing.assert_close(tiny.load(out).bfloat16().state_dict(), expected.state_dict())

    def test_all_that_it_binds(self, base, tmp_path):
        adapter = shutil.copytree(V2 / "bound", tmp_path / "adapter")
        tiny.edit_json(adapter / "adapter_config.json", lora_alpha=99)
        tiny.edit_json(base / "config.json", hidden_act="gelu")
        tiny.edit_json(base / "1_Pooling" / "config.json", pooling_mode="cls")
        save_file({"weight": torch.zeros(3)}, base / "value_head.safetensors")
        faults = " ".join(regraft.adapter_check(base, adapter).faults)
        assert [name for name in ("lora_alpha", "hidden_act", "pooling_mode", "value_head") if name not in faults] == []

    def test_version_1_bound_only_the_weights(self, base):
        tiny.edit_json(base / "config.json", hidden_act="gelu")
        assert regraft.adapter_check(base, V1 / "training").ok


def test_comparing_bits_can_fail(tmp_path):
    """Many tests rest on this helper."""
    with pytest.raises(AssertionError, match="holds no weights"):
        tiny.assert_same_bits(tmp_path / "missing", tmp_path / "missing too")
    patch = shutil.copytree(V1 / "exact", tmp_path / "copy") / "regraft_patch.safetensors"
    tiny.assert_same_bits(V1 / "exact", patch.parent)
    content = patch.read_bytes()
    patch.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(AssertionError):
        tiny.assert_same_bits(V1 / "exact", patch.parent)


def test_hashes_are_as_the_manual_defines_them(base, adapter, out, tmp_path):
    table = torch.randn(1100, 1000)
    table[:1048] = table[:1048].bfloat16()
    save_file({"table": table}, tmp_path / "model.safetensors")
    parts = [b"bfloat16", blake3(raw(table[:1048].bfloat16())).digest(), b"float32", blake3(raw(table[1048:])).digest()]
    line = f"table 1100,1000 {blake3(b''.join(parts)).hexdigest()}\n"
    assert regraft.fingerprint(tmp_path / "model.safetensors").id == f"1:{blake3(line.encode()).hexdigest()}"

    regraft.apply(base, adapter, out)
    files, content = tiny.read_json(out / "regraft.json")["files"], (out / "model.safetensors").read_bytes()
    header, tensors = content[: 8 + int.from_bytes(content[:8], "little")], tiny.tensors_in(out)
    names = [name for name in json.loads(header[8:]) if name in tensors]
    digests = [blake3(blake3(raw(tensors[name])).digest()).digest() for name in names]
    assert [files["model.safetensors"]["tensors"][name] for name in names] == [one.hex()[:8] for one in digests]
    assert files["model.safetensors"]["digest"] == blake3(header + b"".join(digests)).hexdigest()
    assert files["config.json"]["digest"] == blake3((out / "config.json").read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("shape", "size"),
    [((5_000_000,), 2**20), ((49152, 576), 1820 * 576), ((8, 4096, 3000), 349 * 3000), ((900, 64, 7, 7), 334 * 3136)],
)
def test_block_sizes(shape, size):
    assert len(Spec("float32", shape).blocks()[0]) == size


@given(
    st.lists(
        st.floats(width=16) | st.floats(width=32) | st.sampled_from([1.0, -0.0, 3e38, 2**-24]), min_size=1, max_size=4
    ),
    st.sampled_from(["bfloat16", "float16", "float32", "float64"]),
)
def test_the_bit_tricks_agree_with_torch(numbers, dtype):
    tensor = torch.tensor([0.5] * 300 + numbers).to(getattr(torch, dtype))
    assert is_finite(as_bytes(tensor), dtype) == bool(tensor.isfinite().all())
    if not tensor.isnan().any():
        casts = (tensor.to(own) for own in (torch.bfloat16, torch.float16, torch.float32, torch.float64))
        expected = next(cast for cast in casts if cast.double().equal(tensor.double()))
        name, data = narrowest(as_bytes(tensor), dtype)
        assert (name, data.tobytes()) == (Spec.of(expected).dtype, raw(expected))


@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("extract", lambda result: result["comparison"]["kl"]["value"]),
        ("quantize", lambda result: result["held_out"]["kl"]),
        ("moe", lambda result: result["experts"][1]["fit"]["kl"]),
        ("merge", lambda result: result["fit"]["steps"][-1]["scores"][1]["divergence"]),
    ],
)
def test_the_page_of_an_earlier_fit_keeps_its_figure(command, place, tmp_path):
    folder = FROZEN / "v2" / "fits" / command
    regraft.report(folder, tmp_path / "page.html")
    assert (
        f">{divergence_in_words(place(tiny.read_json(folder / 'regraft.json')['result']))}<"
        in (tmp_path / "page.html").read_text()
    )
