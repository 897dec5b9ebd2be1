"""Where an output's inputs are on this machine. A receipt gets published, so this stays in the user's state folder."""

import json
import os
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from regraft.errors import RegraftError
from regraft.formats.jsonfiles import dump_json, parse_versioned
from regraft.formats.receipt import Receipt
from regraft.results import Record
from regraft.tensors.hashing import file_digest


class Whereabouts(Record):
    version: int = 1
    working_folder: str | None = None
    places: dict[str, str] = {}
    """The path behind each name in the receipt that is not as it was typed."""

    def find(self, name: str) -> str | None:
        """The file or folder that the receipt calls so, if it is still there."""
        typed = self.working_folder and str(Path(self.working_folder, name))
        place = self.places.get(name.rstrip("/"), typed)
        return place if place and os.path.exists(place) else None  # noqa: PTH110 - pathlib raises on some names.


def remember(receipt: Receipt, whereabouts: Whereabouts) -> None:
    file = _file_for(receipt)
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = file.with_name(f".{uuid4().hex}")
    partial.write_bytes(dump_json(whereabouts.model_dump()))
    partial.replace(file)


def recall(receipt: Receipt) -> Whereabouts:
    """It is empty for a receipt that was written elsewhere."""
    with suppress(OSError, RegraftError):
        return parse_versioned(Whereabouts, _file_for(receipt), "The inputs' whereabouts")
    return Whereabouts()


def _file_for(receipt: Receipt) -> Path:
    """It goes by the inputs' names and contents, so the output may be moved or copied."""
    inputs = [(one.source, sorted(file.digest for file in one.files.values())) for one in receipt.inputs]
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state, "regraft", "inputs", f"{file_digest(json.dumps(inputs).encode())[:32]}.json")
