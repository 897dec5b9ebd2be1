"""The encoders against ggml's, and the mixes against `llama-quantize`'s."""

import ctypes
import re
import subprocess

import gguf
import numpy as np
import pytest

import regraft
from regraft.encoding.encoders import ENCODERS
from regraft.exporting.gguf.mixes import MAIN_TYPES, bits_of, types_in_mix
from support import ggufs
from support.llama_cpp import peer
from support.weights import WIDE, heavy_tailed


def by_ggml(name, weights, importance):
    library = ctypes.CDLL(str(next((peer("LLAMA") / "lib").glob("libggml-base.*"))))
    kind = gguf.GGMLQuantizationType[name]
    data = np.empty(gguf.quant_shape_to_byte_shape(weights.shape, kind), np.uint8)
    source, target, imatrix = (
        None if array is None else ctypes.c_void_p(array.ctypes.data) for array in (weights, data, importance)
    )
    library.ggml_quantize_chunk(kind.value, source, target, *map(ctypes.c_int64, (0, *weights.shape)), imatrix)
    return gguf.dequantize(data, kind)


@pytest.mark.parametrize("spread", [None, 0.5, 1.5], ids=["plain", "weighted", "with outliers"])
@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_is_no_worse_than_ggmls(name, spread):
    weights, costs = heavy_tailed(256, 2048), np.random.default_rng(0).lognormal(0, spread or 0, 2048).astype("float32")
    ours = ENCODERS[name].encode(weights, costs if spread else None).values
    theirs = by_ggml(name, weights, costs if spread or name.startswith("IQ2") else None)  # Those need an imatrix.
    assert (costs * (ours - weights) ** 2).sum() <= (costs * (theirs - weights) ** 2).sum()


def write_imatrix(file):
    """Only its presence decides on types."""
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_array("imatrix.datasets", ["text"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    writer.add_tensor("none.in_sum2", np.ones((1, 32), np.float32))
    writer.add_tensor("none.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def types_in_llama_cpp(file, mix, *options):
    command = [peer("LLAMA") / "bin/llama-quantize", "--dry-run", *options, file, mix]
    log = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stderr
    lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+),[^(\n]*(?:\((\w+)\))?", log)
    return {name: (new or old).upper() for name, old, new in lines}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"num_hidden_layers": 16}),
        ("llama3", {"num_key_value_heads": 1, "hidden_size": 288}),
        ("qwen2", {"num_hidden_layers": 80, "hidden_size": 256, "intermediate_size": 32, "num_key_value_heads": 1}),
        ("qwen3-moe", {}),
        ("mixtral", {"num_local_experts": 8}),
        ("gpt2", {}),
        ("granite-shared", {}),
        ("qwen3.5-moe", {"num_hidden_layers": 18, "layer_types": ["linear_attention", "full_attention"] * 9}),
    ],
)
def test_the_mixes_are_llama_quantizes(name, settings, tmp_path, out):
    settings = WIDE | {"num_hidden_layers": 9, "head_dim": 64} | settings
    folder, whole = ggufs.save(ggufs.build(name, **settings), tmp_path / "model"), tmp_path / "whole/model.gguf"
    regraft.quantize(folder, whole.parent, to="F32")
    write_imatrix(tmp_path / "imatrix.gguf")
    fields, _, tensors = ggufs.read(whole)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    cases = [(mix, bits_of(main) < 4) for mix, main in MAIN_TYPES.items()] + [("IQ4_XS", True), ("IQ4_NL", True)]
    for mix, has_text in cases:
        theirs = types_in_llama_cpp(whole, mix, *(["--imatrix", tmp_path / "imatrix.gguf"] if has_text else []))
        assert types_in_mix(mix, shapes, fields, has_text=has_text) == theirs, mix
    planned = regraft.quantize(folder, out, to="IQ4_NL", text="self", dry_run=True).tensors
    assert {tensor.name: tensor.type for tensor in planned}.items() <= theirs.items()
