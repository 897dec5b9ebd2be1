"""A vec bank for training on."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from regraft.options import PathLike
from regraft.sae.arguments import open_bank


class Bank(Dataset[dict[str, Any]]):
    """A vec bank as a torch `Dataset`, whoever wrote it. An item is a record, with its row in fp32 as `vector`.

    Args:
        folder: The bank, or `org/name[:path]` on the Hub.

    Attributes:
        records: The lines of `records.jsonl`.
        width: The length of a vector.
        held_out: The features that were held out for scoring.
    """

    def __init__(self, folder: PathLike) -> None:
        files = open_bank(folder)
        self._stored = files.vectors
        self.records = files.records
        self.width = files.vectors.spec.shape[1]
        self.held_out = files.split.eval if files.split else []

    @cached_property
    def vectors(self) -> np.memmap[Any, Any]:
        """All rows, mapped read-only."""
        return np.memmap(self._stored.file.path, self._stored.spec.dtype, "r", shape=self._stored.spec.shape)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        record = self.records[index]
        return {**record, "vector": torch.from_numpy(np.array(self.vectors[record["vec_idx"]], np.float32))}

    def __getstate__(self) -> dict[str, Any]:
        """A loader's workers map the file themselves. Pickling the map would copy all of it."""
        return {name: value for name, value in vars(self).items() if name != "vectors"}
