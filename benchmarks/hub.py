"""The real models that the benchmarks run on."""

from pathlib import Path

from huggingface_hub import snapshot_download


def downloaded(name: str) -> Path:
    wanted = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*"))
