"""What all results share. Result types import no torch, so that showing one is quick."""

from enum import StrEnum, auto
from functools import cache
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, SerializationInfo, SerializerFunctionWrapHandler, WrapSerializer

_T = TypeVar("_T")
_FOR_OUTPUT = "for an output"


def _unless_for_output(value: object, serialize: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
    if info.context == _FOR_OUTPUT:
        return type(value)() if isinstance(value, str | list | dict) else None
    return serialize(value)


Private = Annotated[_T, WrapSerializer(_unless_for_output)]
"""Marks a field that holds the user's text, as in `worst: Private[list[Passage]]`.

The caller, the terminal and `--json` get it. In an output folder it is empty if it is text, a list or a dict, and
otherwise None, which its type must then allow.
"""


class Record(BaseModel):
    """Immutable data that converts to and from JSON."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    @classmethod
    def compact(cls, **fields: Any) -> Self:
        """One of very many. Its fields are neither checked nor copied, and it shares the set of their names."""
        return cls.model_construct(_set_of(*fields), **fields)

    def public_json(self) -> dict[str, Any]:
        """The record as JSON data, with every `Private` field in it emptied, however deep."""
        return self.model_dump(mode="json", context=_FOR_OUTPUT)


class PrivateNote(str):
    """A note that no output holds. `Workspace.finish` makes them, since validation would leave a plain string."""

    __slots__ = ()


class Result(Record):
    """What a function returns and its command prints."""

    version: int = 1
    notes: list[str] = []
    """What regraft did on its own account."""
    warnings: list[str] = []
    """What may make the outcome differ from what was wanted."""

    def public_json(self) -> dict[str, Any]:
        return super().public_json() | {"notes": [note for note in self.notes if not isinstance(note, PrivateNote)]}


class Estimate(Record):
    """A figure and its 95% interval."""

    value: float
    low: float
    high: float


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
