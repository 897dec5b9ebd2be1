"""A model's tensors and side files, and the stored inputs that they come from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from regraft.checkpoint import sidefiles
from regraft.checkpoint.config import text_field, with_field
from regraft.checkpoint.sidefiles import SideFiles
from regraft.errors import RegraftError
from regraft.formats.container import WeightsFile
from regraft.formats.jsonfiles import Json, dump_json
from regraft.formats.receipt import Entry
from regraft.tensors.names import in_component, is_in_component
from regraft.tensors.spec import Spec, main_dtype
from regraft.tensors.value import Stored, Value


@dataclass(frozen=True)
class Location:
    """Where an argument led."""

    label: str
    """The argument as it was typed."""
    path: Path
    hub_id: str | None = None
    revision: str | None = None
    headers: Mapping[str, WeightsFile] = field(default_factory=dict, compare=False)
    """Of the weights files that were left on the Hub."""

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


@dataclass(frozen=True)
class Source:
    """One input on disk."""

    location: Location
    weights: Mapping[str, WeightsFile]
    files: Mapping[str, Path]
    decoded: frozenset[str] = frozenset()
    """The codes and scales that dequantizing used up."""
    components: Mapping[str, str] = field(default_factory=dict)
    """For each file of `weights` that is not the root's, its component."""
    left_out: tuple[Entry, ...] = ()
    """The folder's other weights, which are no part of the model."""

    @property
    def named(self) -> Iterator[tuple[str, Stored]]:
        """Each stored tensor, with its component in its name."""
        for file, weights in self.weights.items():
            yield from zip(self.names_in(file), weights.tensors.values(), strict=True)

    def names_in(self, file: str) -> list[str]:
        component = self.components.get(file)
        return [in_component(component, name) if component else name for name in self.weights[file].tensors]

    @property
    def stored(self) -> list[Stored]:
        return [value for weights in self.weights.values() for value in weights.tensors.values()]


class Unrounded(NamedTuple):
    """What is known of a tensor that is computed from 16-bit weights, and held in fp32 until it is saved."""

    dtype: str
    """The dtype of those weights."""
    origins: tuple[Value, ...] = ()
    """The weights before the change. Its update is its distance from the nearest of them."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    label: str
    tensors: Mapping[str, Value]
    """By their names on disk. A component's have its file in their names, so every operation treats them as any other.

    A component is a sub-folder or a further file of weights: a sentence-transformers module, a value head.
    """
    files: SideFiles
    sources: tuple[Source, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    unread: tuple[Entry, ...] = ()
    """The tensors of its sources that applying an adapter left behind, such as a head that was replaced."""
    unrounded: Mapping[str, Unrounded] = field(default_factory=dict)
    """The tensors that an adapter or a merge has changed and nothing has rounded yet; see `engine.rounding`."""

    @cached_property
    def dtype(self) -> str:
        """The dtype in which most of it would be saved."""
        return main_dtype(map(self.saved_spec, self.tensors))

    def saved_spec(self, name: str) -> Spec:
        spec = self.tensors[name].spec
        return spec.as_dtype(self.unrounded[name].dtype) if name in self.unrounded else spec

    def origins_of(self, name: str) -> tuple[Value, ...]:
        """The stored or rounded weights that a tensor is an update to, or else the tensor itself."""
        return (name in self.unrounded and self.unrounded[name].origins) or (self.tensors[name],)

    @cached_property
    def config(self) -> Json:
        return self.json(sidefiles.CONFIG)

    @cached_property
    def root_tensors(self) -> dict[str, Value]:
        return {name: value for name, value in self.tensors.items() if not is_in_component(name)}

    @property
    def declared_class(self) -> str | None:
        match self.config.get("architectures"):
            case [str(name), *_]:
                return name
        return None

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which `generate` stops."""
        ids = self.json(sidefiles.GENERATION_CONFIG).get("eos_token_id", text_field(self.config, "eos_token_id"))
        return [number for number in (ids if isinstance(ids, list) else [ids]) if type(number) is int]

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """By name, from wherever they are kept. A template file overrides the tokenizer's config."""
        templates = {
            Path(name).stem.replace("chat_template", "default"): sidefiles.read_bytes(content).decode(errors="replace")
            for name, content in sidefiles.select(self.files, sidefiles.CHAT_TEMPLATE).items()
            if name.endswith(".jinja")
        }
        inline = self._inline_templates()
        return {name: template.replace("\r\n", "\n") for name, template in (templates or inline).items()}

    def _inline_templates(self) -> dict[str, str]:
        file = "chat_template.json" if self.json("chat_template.json") else sidefiles.TOKENIZER_CONFIG
        stated = self.json(file).get("chat_template")
        if isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
            stated = {entry.get("name"): entry.get("template") for entry in stated}
        templates = {} if stated is None else stated if isinstance(stated, dict) else {"default": stated}
        if not all(isinstance(part, str) for pair in templates.items() for part in pair):
            raise RegraftError(
                f"The chat_template in {file} of {self.label} must be a string, or a list of objects that each have a "
                "`name` and a `template`."
            )
        return templates

    def with_stops(self, ids: list[int]) -> "Checkpoint":
        stated = ids if len(ids) > 1 else ids[0]
        if sidefiles.GENERATION_CONFIG not in self.files:
            return self.with_config(with_field(self.config, "eos_token_id", stated))
        generation = dump_json(self.json(sidefiles.GENERATION_CONFIG) | {"eos_token_id": stated})
        return replace(self, files={**self.files, sidefiles.GENERATION_CONFIG: generation})

    def with_config(self, config: Json) -> "Checkpoint":
        if config == self.config:
            return self
        return replace(self, files={**self.files, sidefiles.CONFIG: dump_json(config)})

    def json(self, name: str) -> Json:
        return sidefiles.read_json(self.files, name, self.label)
