"""The steps by which a tokenizer.json prepares a text, which saving it again can change.

transformers builds some classes of tokenizer anew from their vocabulary, and saves what it built. SmolLM2's thus loses
the step that splits digits. transformers never notices, but llama.cpp and all else that reads the file itself do.
"""

from collections.abc import Callable, Iterator
from typing import Any

from regraft.checkpoint import sidefiles
from regraft.checkpoint.sidefiles import SideFiles
from regraft.formats.jsonfiles import Json, dump_json
from regraft.models.vocabulary import BACKEND_FILE

_PARTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers"}
# Offsets never change an id, and older files leave out a default.
_INERT, _DEFAULTS = ("trim_offsets",), {"use_regex": True, "split": True}


def steps_of(files: SideFiles, label: str) -> list[Json]:
    return list(_steps(sidefiles.read_json(files, BACKEND_FILE, label)))


def with_lost_steps(
    load: Callable[[SideFiles], Any | None], original: SideFiles, resaved: SideFiles, label: str
) -> tuple[SideFiles, list[str]]:
    """`resaved` with the steps of `original` that saving it dropped, and a note of those. It loads as it did before."""
    old, new = (sidefiles.read_bytes(files.get(BACKEND_FILE, b"")) for files in (original, resaved))
    if not (old and new) or old == new:
        return resaved, []
    before, after = (sidefiles.read_json(files, BACKEND_FILE, label) for files in (original, resaved))
    had, has = list(_steps(before)), list(_steps(after))
    lost = [str(step.get("type")) for step in had if step not in has]
    if not lost or any(step not in had for step in has):
        return resaved, []
    restored = {**resaved, BACKEND_FILE: dump_json(after | {part: before.get(part) for part in _PARTS})}
    from regraft.models.tokenizers import rules_of

    # If loading reads these steps, then they were taken out on purpose.
    backends = [getattr(load(files), "backend_tokenizer", None) for files in (resaved, restored)]
    is_alike = None not in backends and rules_of(backends[0]) == rules_of(backends[1])
    note = f"Saving the tokenizer of {label} again had dropped its {' and '.join(lost)} step, which is put back."
    return (restored, [note]) if is_alike else (resaved, [])


def _steps(content: Json) -> Iterator[Json]:
    for part, listed in _PARTS.items():
        stated = content.get(part) or {}
        for step in stated.get(listed, [stated]) if isinstance(stated, dict) and stated else ():
            yield {key: value for key, value in step.items() if key not in _INERT and _DEFAULTS.get(key) != value}
