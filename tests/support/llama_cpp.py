"""llama.cpp as a judge. REGRAFT_PEER_LLAMA names an environment with its programs, and REGRAFT_PEER_CONVERTER the
folder of its converter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

PROMPT = "Wrap the text so that it fits in lines of no more than the given width, and return a list of the lines."
AWKWARD = "Hello  world,\n\n\tit's 12345.6 o'clock!   naïve café 😀 中文 don'T\r\n  x = f(y)  "
# For these, the converter's header and tokenizer are ours key for key.
ALIKE = ["llama", "llama3", "mistral", "mixtral", "qwen2", "qwen3", "qwen3-moe", "gemma2", "gemma3", "phi3", "gpt2"]
# The converter knows a splitting rule by a hash of token ids, so it cannot know one on a tiny or borrowed vocabulary.
# It also asks GPT-NeoX's config for `rotary_pct`, which transformers renames on loading.
CONVERT = """
import runpy, sys
sys.path.insert(0, "gguf-py")
from conversion.base import ModelBase, TextModel
loaded = ModelBase.load_hparams
def load_hparams(*arguments, **options):
    config = loaded(*arguments, **options)
    if config["model_type"] == "gpt_neox":
        config["rotary_pct"] = config["rope_parameters"]["partial_rotary_factor"]
    return config
ModelBase.load_hparams = staticmethod(load_hparams)
by_hash = TextModel.get_vocab_base_pre
def rule_of(self, given):
    return "gpt-2" if len(given) < 1000 else "qwen2" if "Qwen2" in type(given).__name__ else by_hash(self, given)
TextModel.get_vocab_base_pre = rule_of
for model in sys.argv[1:]:
    sys.argv = ["", model, "--outtype", "f32", "--outfile", f"{model}.gguf"]
    runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""


def peer(name):
    if not (folder := os.environ.get(f"REGRAFT_PEER_{name}")):
        pytest.skip(f"REGRAFT_PEER_{name} is not set")
    return Path(folder)


def llama(program, *arguments):
    command = [peer("LLAMA") / "bin" / f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def convert(*folders):
    """Each model to FOLDER.gguf. One process spares the converter's imports."""
    subprocess.run([sys.executable, "-c", CONVERT, *folders], cwd=peer("CONVERTER"), check=True)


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
