"""An adapter, whichever format it came in, and the folder that regraft writes around one."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.folders import ADAPTER_CONFIG, read_weights
from regraft.checkpoint.settings import setting_files
from regraft.checkpoint.sidefiles import SideFiles
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, dump_json, parse_versioned
from regraft.formats.safetensors import Safetensors
from regraft.formats.sidecar import EXTRA_TENSORS, PATCH, SIDECAR, Sidecar
from regraft.tensors.names import is_in_component, split_component
from regraft.tensors.value import Value

_TRAVELLING = (*sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE, *sidefiles.PROCESSOR, sidefiles.GENERATION_CONFIG)
_WRAPPER_PARTS = ("base_layer", "token_adapter")
_ADAPTER_KEY = re.compile(r"(^|\.)lora_|[._]lora\d?\.|\.(hada|lokr)_w|\.(diff|diff_b|w_norm|set_weight)$")


@dataclass(frozen=True)
class Factors:
    """One module's low-rank change B·A. A is [rank, in, *kernel], and B is [out, rank, 1, ...]."""

    a: Value
    b: Value
    for_embedding: bool = False
    bias: Value | None = None
    magnitude: Value | None = None
    """A DoRA's norms."""
    magnitude_by_input: bool = False
    """Whether there is a norm for each input, where the usual DoRA has one for each output."""
    product: Value | None = None
    """B·A itself, where that is quicker to compute another way."""

    @property
    def rank(self) -> int:
        return self.a.spec.shape[0]

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape of B·A, with any kernel flattened."""
        return self.b.spec.shape[0], math.prod(self.a.spec.shape[1:])


@dataclass(frozen=True)
class Term:
    """A module's change as far as it shows without the base: `scale` · BA, for each of `experts` matrices."""

    factors: Factors
    scale: float
    experts: int = 1
    parameters: tuple[str, ...] = ()
    """The parameters that it may stand for, where it adapts a parameter and not a layer."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the change, with outputs before inputs."""
        outputs, inputs = self.factors.b.spec.shape[0], self.factors.a.spec.shape[1:]
        return (self.experts, outputs, *inputs) if self.experts > 1 else (outputs, *inputs)


@dataclass(frozen=True, kw_only=True)
class Adapter(ABC):
    """What all formats share. Modules go by their paths in the file, without what names a tensor's role."""

    checkpoint: Checkpoint
    dialect: str
    sidecar: Sidecar
    factors: Mapping[str, Factors]
    whole: Mapping[str, Value] = field(default_factory=dict)
    """Tensors that replace the base's."""
    differences: Mapping[str, Value] = field(default_factory=dict)
    """Tensors that are added to the base's."""
    token_rows: Mapping[str, Value] = field(default_factory=dict)
    extra: Mapping[str, Value] = field(default_factory=dict)
    """Tensors that the format has no place for, by their names in the base's files."""
    corrections: Mapping[str, Value] = field(default_factory=dict)
    """The exact patch's codes."""

    @property
    def label(self) -> str:
        return self.checkpoint.label

    @property
    def tensors(self) -> Mapping[str, Value]:
        """The tensors of its main weights file."""
        return self.checkpoint.root_tensors

    @property
    def components(self) -> dict[str, Value]:
        """The weights that lie beside it, such as a value head."""
        return {name: value for name, value in self.checkpoint.tensors.items() if is_in_component(name)}

    @property
    def files(self) -> SideFiles:
        """The side files that it brings to its base."""
        return sidefiles.select(self.checkpoint.files, _TRAVELLING) | setting_files(self.checkpoint.files)

    @property
    def card(self) -> Path | None:
        """Its model card. One beside a lone file may be about anything."""
        cards = (source.location.folder / sidefiles.CARD for source in self.checkpoint.sources if self.config_file)
        return next(filter(Path.is_file, cards), None)

    @property
    def ranks(self) -> list[int]:
        return sorted({factors.rank for factors in self.factors.values()})

    @property
    def model_class(self) -> str | None:
        return self.sidecar.model_class

    @property
    def task(self) -> str | None:
        return None

    @property
    def config_file(self) -> Json:
        """The contents of its config file, in a format that has one."""
        return {}

    @property
    def settings(self) -> Json:
        """What its files say about it, for people to read."""
        return {key: value for key, value in self.config_file.items() if value}

    @property
    def layer_names(self) -> list[str]:
        """The kinds of layer that it adapts, such as `q_proj`."""
        return sorted({unwrapped(path).rpartition(".")[2] for path in self.factors})

    @property
    def is_dora(self) -> bool:
        return any(factors.magnitude is not None for factors in self.factors.values())

    def unmergeable(self) -> Iterator[str]:
        """Why W + BA would not be what this adapter computes."""
        return iter(())

    @abstractmethod
    def terms(self) -> tuple[dict[str, Term], list[str]]:
        """Each module's change, and the problems with those that cannot be read without the base."""

    @abstractmethod
    def as_saved(self) -> "AdapterFiles":
        """The same tensors and config, to be written again."""

    def unbound(self) -> Self:
        """The adapter as another tool sees it: without its binding and its patch."""
        return replace(self, sidecar=self.sidecar.model_copy(update={"base": None, "patch": None}))


def unwrapped(path: str) -> str:
    """A path without the parts that PEFT's wrappers insert."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPER_PARTS)


def is_adapter(checkpoint: Checkpoint) -> bool:
    files = [file for source in checkpoint.sources for file in source.weights if file not in source.components]
    if files and all(file.startswith("adapter_model.") for file in files):
        return True
    is_model = not {"model_type", "architectures", "_class_name"}.isdisjoint(checkpoint.config)
    return not is_model and any(map(_ADAPTER_KEY.search, checkpoint.root_tensors))


def read_sidecar(checkpoint: Checkpoint) -> tuple[Checkpoint, Sidecar, dict[str, Value], dict[str, Value]]:
    """The checkpoint with regraft's files among its sources, the sidecar, the extra tensors and the corrections."""
    sidecar = Sidecar()
    if SIDECAR in checkpoint.files:
        sidecar = parse_versioned(Sidecar, checkpoint.files[SIDECAR], f"{SIDECAR} in {checkpoint.label}")
    checkpoint, extra = _with_file(checkpoint, EXTRA_TENSORS, sidecar.extra_tensors or None)
    patched = [name for entry in sidecar.patch.tensors for name in entry.names[:1]] if sidecar.patch else None
    checkpoint, corrections = _with_file(checkpoint, PATCH, patched)
    return checkpoint, sidecar, extra, corrections


@dataclass(frozen=True)
class AdapterFiles:
    """An adapter as its format's own tools would save it."""

    file: str
    tensors: Mapping[str, Value]
    config: Json = field(default_factory=dict)
    """The contents of adapter_config.json, in a format that has one."""
    metadata: Mapping[str, str] = field(default_factory=dict)


def plan_folder(
    adapter: AdapterFiles,
    sidecar: Sidecar,
    *,
    base_config: Json | None = None,
    files: SideFiles | None = None,
    extra: Mapping[str, Value] | None = None,
    components: Mapping[str, Value] | None = None,
    corrections: Mapping[str, Value] | None = None,
) -> Plan:
    """Every adapter that regraft writes goes through here. `base_config` seals one that was found to fit its base."""
    sidecar = sidecar.describing(adapter.config, list(extra or {}))
    if base_config is not None:
        sidecar = sidecar.sealed(adapter.tensors, adapter.config, base_config)
    weights: dict[str, Mapping[str, Value]] = {adapter.file: adapter.tensors}
    if extra:
        weights[EXTRA_TENSORS] = extra
    if sidecar.patch:
        weights[PATCH] = corrections or {}
    beside: dict[str, dict[str, Value]] = {}
    for key, value in (components or {}).items():
        file, name = split_component(key)
        beside.setdefault(str(file), {})[name] = value
    side_files = {**(files or {}), SIDECAR: sidecar.as_file()}
    if adapter.config:
        side_files[ADAPTER_CONFIG] = dump_json(adapter.config)
    return Plan(
        {**weights, **beside},
        side_files,
        {adapter.file: Safetensors(adapter.metadata)},
        {file: file for file in beside},
    )


def _with_file(checkpoint: Checkpoint, name: str, listed: list[str] | None) -> tuple[Checkpoint, dict[str, Value]]:
    """Open one of the weights files that only the sidecar knows of."""
    if listed is None:
        return checkpoint, {}
    (source,) = checkpoint.sources
    weights = read_weights(source.location.folder / name, f"{name} in {checkpoint.label}")
    if set(weights.tensors) != set(listed):
        raise RegraftError(f"{weights.file.label} does not hold the tensors that {SIDECAR} lists. Download it again.")
    source = replace(source, weights={**source.weights, name: weights})
    return replace(checkpoint, sources=(source,)), dict(weights.tensors)
