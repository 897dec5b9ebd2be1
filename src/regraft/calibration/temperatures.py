"""`calibration.json`: fitted temperatures, and applying them."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from regraft.checkpoint import sidefiles
from regraft.checkpoint.decision import size_bucket
from regraft.data.tables import as_text, folded
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import parse_versioned
from regraft.results import Record

FILE = sidefiles.CALIBRATION

Link = Literal["softmax", "sigmoid"]
Floats = NDArray[np.float64]
_Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Calibration(Record):
    """Fitted temperatures. `Calibration.load(path).probabilities(logits)` applies them, and needs no torch."""

    format: Literal["regraft-calibration"] = "regraft-calibration"
    version: int = 1
    link: Link = "softmax"
    temperature: _Temperature
    """The global value."""
    types: dict[str, _Temperature] = {}
    buckets: dict[str, _Temperature] = {}
    by: str | None = None
    """The column whose values are the buckets. Without one they are question type and option count, as `choice:3-5`."""
    folded: _Temperature = 1.0
    """What the model beside this file already divides its logits by."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a `calibration.json`, or the one in a folder."""
        file = Path(path).expanduser()
        file = file / FILE if file.is_dir() else file
        if not file.is_file():
            raise RegraftError(f"{os.fspath(path)} is neither a {FILE} nor a folder that holds one.")
        return parse_versioned(cls, file, os.fspath(path))

    def temperature_for(self, *, type: str | None = None, bucket: object = None) -> float:
        """The bucket's temperature, else the type's, else the global one."""
        return _find(self.buckets, bucket) or _find(self.types, type) or self.temperature

    def probabilities(self, logits: Any, *, type: str | None = None, bucket: object = None) -> Floats:
        """Calibrated probabilities, in the shape of `logits`.

        Args:
            logits: One row or a batch, as lists, an array or a tensor. Minus infinity pads a row with fewer options.
            type: The question type, if the rows that were fitted had one.
            bucket: The value of the `by` column. Without such a column the bucket follows from the option count.
        """
        try:
            values = np.array(logits.tolist() if hasattr(logits, "detach") else logits, np.float64)
        except (TypeError, ValueError):
            raise RegraftError("The logits must be numbers in rows of one length. Pad short rows with -inf.") from None
        rows = np.atleast_1d(values)
        options = np.isfinite(rows).sum(-1, keepdims=True)
        if not (rows < np.inf).all() or not options.all():
            raise RegraftError("The logits hold NaN or infinity, or a row with no option.")
        for count in np.unique(options):
            name = size_bucket(type and as_text(type), count) if bucket is None and self.by is None else bucket
            np.divide(rows, self.temperature_for(type=type, bucket=name) / self.folded, rows, where=options == count)
        total = np.logaddexp(0, rows) if self.link == "sigmoid" else np.logaddexp.reduce(rows, -1, keepdims=True)
        probabilities: Floats = np.exp(rows - total)
        return probabilities.reshape(values.shape)


def _find(table: dict[str, float], name: object) -> float | None:
    if name is None:
        return None
    text = as_text(name)
    return table.get(text) or next((value for key, value in table.items() if folded(key) == folded(text)), None)
