"""A GGUF's Modelfile. Ollama reads neither the sampling defaults nor, before 0.30, the chat template in the header."""

from collections.abc import Sequence
from typing import NamedTuple

from regraft.exporting.gguf.about import SAMPLING
from regraft.exporting.gguf.export import GgufExport
from regraft.exporting.ollama.gaps import can_think, gaps_of, takes_tools
from regraft.exporting.ollama.go_template import go_template
from regraft.exporting.ollama.own_template import OwnTemplate
from regraft.formats.gguf.file import ARCHITECTURE

MODELFILE = "Modelfile"
_NEWER = "Ollama 0.30 or later"
_WITH_BUILT_IN_PROMPT = ("gemma4", "nemotron_h", "nemotron_h_moe")
_CRASHING = ("qwen3vl", "qwen3vlmoe")
_WITHOUT_MMPROJ = ("gemma4", "qwen35", "qwen35moe")
"""Given an mmproj file, an older Ollama turns to its copy of llama.cpp, which does not know these."""
_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}


class Modelfile(NamedTuple):
    content: bytes
    limits: list[str]
    """Sentences on what Ollama does not do as the model would."""


def modelfile(export: GgufExport, parts: Sequence[str], mmproj: str | None) -> Modelfile:
    lines, limits = [f"FROM ./{part}" for part in parts], [f"A split GGUF needs {_NEWER}."] * (len(parts) > 1)
    if (architecture := export.fields[ARCHITECTURE]) in _CRASHING:
        limits.append(f"A {architecture} model needs {_NEWER}.")
    if mmproj and architecture in _WITHOUT_MMPROJ:
        limits.append(f"For images, use {_NEWER}, and add this line to the Modelfile: FROM ./{mmproj}")
    elif mmproj:
        lines.append(f"FROM ./{mmproj}")
    if f"{architecture}.pooling_type" not in export.fields:
        template, limit = _template(export)
        limits += [limit] if limit else []
        lines += [f'TEMPLATE """{template}"""'] if template else []
        # A Modelfile has no escapes, so a token that could end its line or its quotes stays in the GGUF alone.
        lines += [f'PARAMETER stop "{stop}"' for stop in export.stop_tokens if stop.isprintable() and '"' not in stop]
        stated = ((parameter, export.about.get(SAMPLING + key)) for key, parameter in _PARAMETERS.items())
        lines += [f"PARAMETER {parameter} {value}" for parameter, value in stated if value is not None]
    lines += [f"# {limit}" for limit in limits]
    return Modelfile("".join(f"{line}\n" for line in lines).encode(), limits)


def _template(export: GgufExport) -> tuple[str | None, str | None]:
    """The TEMPLATE, and what it lacks. A newer Ollama prefers the GGUF's template if that can do more."""
    own, architecture = OwnTemplate(export.fields), export.fields[ARCHITECTURE]
    if not own.source:
        return None, None
    if architecture in _WITH_BUILT_IN_PROMPT:
        return None, f"Ollama gives every {architecture} model a built-in prompt, in place of its chat template."
    if (gaps := gaps_of(own)) is None:
        return None, f"No Ollama TEMPLATE gives this model's prompt, so chatting needs {_NEWER}, which runs its own."
    lacking = ["tool calls"] * (takes_tools(own) and not gaps.calls) + ["thinking"] * (
        can_think(own) and not gaps.thinks
    )
    return go_template(gaps), f"For {' and '.join(lacking)}, use {_NEWER}." if lacking else None
