"""llama.cpp as a judge. REGRAFT_PEER_LLAMA names an environment with its programs."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

PROMPT = "Wrap the text so that it fits in lines of no more than the given width, and return a list of the lines."
AWKWARD = "Hello  world,\n\n\tit's 12345.6 o'clock!   naïve café 😀 中文 don'T\r\n  x = f(y)  "


def peer(name):
    if not (folder := os.environ.get(f"REGRAFT_PEER_{name}")):
        pytest.skip(f"REGRAFT_PEER_{name} is not set")
    return Path(folder)


def llama(program, *arguments):
    command = [peer("LLAMA") / "bin" / f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def ids_in_llama_cpp(file, text, folder):
    (folder / "prompt").write_bytes(text.encode())
    return json.loads(llama("tokenize", "-m", file, "-f", folder / "prompt", "--ids", "--no-escape", "--log-disable"))


def distance_in_llama_cpp(model, file, folder, *options):
    """How far the last logits for PROMPT are from those of transformers, as a share of their norm."""
    saving = ["--save-logits", "--logits-output-dir", folder / "logits", "--tensor-filter", "none"]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "-t", 1]
    llama("debug", "-m", file, "-p", PROMPT, *saving, *exact, *options)
    ids = np.fromfile(folder / f"logits/llamacpp-{file.stem}-tokens.bin", np.int32)
    logits = np.fromfile(folder / f"logits/llamacpp-{file.stem}.bin", np.float32)
    assert len(ids) > 16  # Past the tiny models' sliding windows.
    with torch.no_grad():
        wanted = model(input_ids=torch.tensor(ids).long()[None]).logits[0, -1]
    return float((torch.from_numpy(logits) - wanted).norm() / wanted.norm())
