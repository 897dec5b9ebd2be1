"""What all results share. Result types import no torch, so that showing one is quick."""

from enum import StrEnum, auto

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable data that converts to and from JSON."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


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
