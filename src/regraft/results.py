"""What all results share. Result types import no torch, so that showing one is quick."""

from enum import StrEnum, auto
from functools import cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable data that converts to and from JSON."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    @classmethod
    def compact(cls, **fields: Any) -> Self:
        """One of very many. Its fields are neither checked nor copied, and it shares the set of their names."""
        return cls.model_construct(_set_of(*fields), **fields)


class Result(Record):
    """What a function returns and its command prints."""

    version: int = 1
    notes: list[str] = []
    """What regraft did on its own account."""
    warnings: list[str] = []
    """What may make the outcome differ from what was wanted."""


class Relation(StrEnum):
    """How two models' weights stand to each other."""

    SAME = auto()
    CAST = auto()
    CHANGED = auto()
    UNRELATED = auto()
    OTHER_ARCHITECTURE = auto()


@cache
def _set_of(*names: str) -> set[str]:
    return set(names)
