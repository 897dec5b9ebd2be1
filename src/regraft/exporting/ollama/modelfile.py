"""A GGUF's Modelfile. Ollama reads neither the stop tokens nor the sampling defaults from the header."""

from collections.abc import Sequence

from regraft.exporting.gguf.about import SAMPLING
from regraft.exporting.gguf.export import GgufExport

MODELFILE = "Modelfile"
JINJA_OLLAMA = "0.30"
"""The first version that runs a GGUF's own chat template, and that takes a split GGUF."""
_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}


def modelfile(export: GgufExport, files: Sequence[str]) -> bytes:
    lines = [f"FROM ./{file}" for file in files]
    # A Modelfile has no escapes, so a token that could end its line or its quotes stays in the GGUF alone.
    lines += [f'PARAMETER stop "{token}"' for token in export.stop_tokens if token.isprintable() and '"' not in token]
    stated = ((parameter, export.about.get(SAMPLING + key)) for key, parameter in _PARAMETERS.items())
    lines += [f"PARAMETER {parameter} {value}" for parameter, value in stated if value is not None]
    return "".join(f"{line}\n" for line in lines).encode()
