"""An mmproj in llama.cpp's libmtmd, with the language model that was written beside it."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import regraft
from support import mtmd, towers
from support.llama_cpp import peer


def distance(ours, wanted):
    return float((torch.from_numpy(ours) - wanted).norm() / wanted.norm())


@pytest.mark.parametrize(
    ("name", "to", "vision"),
    [(name, to, {}) for name in towers.MODELS for to in ("F32", "F16")]
    + [(name, "F32", {"intermediate_size": 32}) for name in ("gemma3", "qwen2.5-vl", "qwen3.5")],
)
def test_llama_cpp_sees_what_transformers_does(name, to, vision, tmp_path, out):
    libraries, model = peer("LLAMA") / "lib", towers.build(name, **vision)
    result = regraft.quantize(towers.save(name, model, tmp_path / "model"), out, to=to)
    np.save(tmp_path / "image.npy", towers.image(name))
    files = out / "model.gguf", out / result.mmproj, tmp_path / "image.npy", tmp_path / "seen.npz"
    done = subprocess.run([sys.executable, "-I", mtmd.__file__, libraries, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    seen, wanted = np.load(files[-1]), towers.features(name, model)
    if name.startswith("gemma4"):
        # llama.cpp b9222 normalizes after the projection, not before, so only each token's direction can be right.
        assert distance(seen["embeddings"], torch.rms_norm(wanted, wanted.shape[1:])) < 1e-3
        return
    assert distance(seen["embeddings"], wanted) < 1e-3
    # This shows the positions that the language model gives an image. Its cache is in fp16 here.
    assert distance(seen["logits"], towers.logits(name, model, seen["before"], len(wanted), seen["after"])) < 5e-3
