"""What `quantize` needs to know of an output format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.encoding.encoder import Encoder
from regraft.engine.writer import Plan
from regraft.formats.gguf.routes import Route, restore
from regraft.tensors.value import Value

Types = Mapping[str, str]
"""Each output tensor's type."""
TIED = "It is a copy of the embedding, which llama.cpp uses as the head."


@dataclass(frozen=True)
class Export(ABC):
    """A model, and how its tensors become those of an output."""

    checkpoint: Checkpoint
    routes: Mapping[str, Route]
    """By the names in the output."""
    dropped: Mapping[str, str]
    """The tensors that have no place in it, each with the reason."""

    @property
    def tied_copies(self) -> list[str]:
        return [name for name, reason in self.dropped.items() if reason is TIED]

    @property
    def copied(self) -> dict[str, Value]:
        """The model's tensors that go into the output as they are."""
        taken = {source for route in self.routes.values() for source in route.sources} | self.dropped.keys()
        return {name: value for name, value in self.checkpoint.tensors.items() if name not in taken}

    @cached_property
    def weights(self) -> dict[str, Value]:
        """The output's tensors before they are rounded."""
        return {name: route.convert(self.checkpoint.tensors) for name, route in self.routes.items()}

    @abstractmethod
    def encoder_of(self, type_name: str) -> Encoder | None:
        """None for a type of plain floats."""

    @abstractmethod
    def encode(self, name: str, type_name: str) -> Value:
        """A tensor as it is stored, rounded to nearest."""

    @abstractmethod
    def decode(self, name: str, type_name: str, stored: Value) -> Value: ...

    @abstractmethod
    def plan(self, types: Types, stored: Mapping[str, Value]) -> Plan: ...

    def wider_types(self, name: str, type_name: str) -> list[str]:
        """What this tensor may be stored as instead, the narrowest first."""
        return []

    @property
    def summary(self) -> dict[str, Any]:
        """The fields of the result that only this format has."""
        return {}

    def restored(self, types: Types, stored: Mapping[str, Value]) -> dict[str, Value]:
        """The model's tensors behind some of the output's, with the values that those hold."""
        decoded = {name: self.decode(name, types[name], value) for name, value in stored.items()}
        sources = {source for name in stored for source in self.routes[name].sources}
        sharing = {name: route for name, route in self.routes.items() if not sources.isdisjoint(route.sources)}
        return restore(sharing, self.weights | decoded)
