"""llama.cpp's converter, quantizer and judge. What they have once made or measured is kept in a folder."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3
from harness import Command, run_once

CONTEXT = 512
"""`llama-perplexity` scores the second half of each chunk of this many tokens."""


class Closeness(NamedTuple):
    divergence: float
    percentile_99: float
    same_top: float


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    converter: Path
    threads: int

    def convert(self, model: Path, file: Path) -> Command:
        return [sys.executable, self.converter / "convert_hf_to_gguf.py", model, "--outtype", "auto", "--outfile", file]

    def imatrix(self, whole: Path, text: Path, file: Path) -> Command:
        return self._reading("llama-imatrix", whole, text, "--no-ppl", "-o", file)

    def quantize(self, whole: Path, file: Path, mix: str, *options: str | Path) -> Command:
        return [self.programs / "llama-quantize", *options, whole, file, mix, str(self.threads)]

    def perplexity(self, file: Path, text: Path, logits: Path, *options: str) -> Command:
        return self._reading("llama-perplexity", file, text, "--kl-divergence-base", logits, *options)

    def _reading(self, program: str, file: Path, text: Path, *options: str | Path) -> Command:
        sizes = ["-c", str(CONTEXT), "-b", str(CONTEXT), "-t", str(self.threads)]
        return [self.programs / program, "-m", file, "-f", text, "--no-escape", *sizes, *options]


@dataclass(frozen=True)
class Judge:
    """Of files against one unquantized model."""

    llama_cpp: LlamaCpp
    whole: Path
    chunks: int

    def closeness(self, file: Path, text: Path) -> Closeness:
        stem = self.whole.parent / "judged" / f"{text.stem}-{digest(text)}-{self.chunks}"
        logits, result = stem.with_suffix(".logits"), Path(f"{stem}-{digest(file)}.json")
        if not result.exists():
            made(logits, lambda path: self.llama_cpp.perplexity(self.whole, text, path, "--chunks", str(self.chunks)))
            command = self.llama_cpp.perplexity(file, text, logits, "--kl-divergence")
            log = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
            labels = (rb"Mean\s+KLD", rb"99\.0%\s+KLD", rb"Same top p")
            result.write_text(json.dumps([float(re.search(label + rb":\s+(\S+)", log)[1]) for label in labels]))
        return Closeness(*json.loads(result.read_text()))


def made(file: Path, command_for: Callable[[Path], Command]) -> Path:
    """The file, from an earlier run or from the command that writes it. An interrupted command leaves none."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        run_once(command_for(partial := file.with_stem("partial")))
        partial.rename(file)
    return file


def digest(file: Path) -> str:
    return blake3().update_mmap(file).hexdigest(8)
