"""What an adapter needs and PEFT's files have no place for. Stock PEFT ignores all of it."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, NonNegativeInt

from regraft.formats.fingerprint import Fingerprint
from regraft.formats.jsonfiles import Json, dump_json
from regraft.formats.local_paths import public_config, short_name
from regraft.results import Record
from regraft.tensors.hashing import file_digest
from regraft.tensors.value import Value

SIDECAR = "regraft_adapter.json"
EXTRA_TENSORS = "regraft_extra.safetensors"
PATCH = "regraft_patch.safetensors"

_VERSION = 2
SCALING = {"lora_alpha": 8, "alpha_pattern": {}, "use_rslora": False}
_BOUND_FIELDS = SCALING | {
    "trainable_token_indices": None,
    "init_lora_weights": True,
    "alora_invocation_tokens": None,
    "layer_replication": None,
}
"""The fields of PEFT's config that change an adapter's effect but not its tensors' shapes, with their defaults."""

FloatName = Literal["bfloat16", "float16", "float32", "float64"]


def _as_stored(config: Any) -> Any:
    """A config without local paths. Sidecars were once written with null for the infinite end of Mamba's limit."""
    if not isinstance(config, dict):
        return config
    match config.get("time_step_limit"):
        case [low, None]:
            config = config | {"time_step_limit": [low, math.inf]}
    return public_config({key: _as_stored(part) for key, part in config.items()})


_Config = Annotated[dict[str, Any], AfterValidator(_as_stored)]
_KEEPS_INFINITY = ConfigDict(ser_json_inf_nan="constants")


class Binding(Record):
    """The base that an adapter belongs to."""

    model_config = _KEEPS_INFINITY

    fingerprint: Fingerprint
    components: Fingerprint | None = None
    """The weights beside the base's own. A live model has none to show."""
    settings: dict[str, _Config] | None = None
    """The base's config and other settings, by their files."""
    adapter_settings: dict[str, Any] | None = None
    """The fields of the adapter's own config that decide what its tensors do."""
    source: Annotated[str, AfterValidator(short_name)] | None = None
    """What the base was called, for messages."""
    label: str | None = None
    """The caller's own id for it."""
    loaded_as: str | None = None
    """A live base's dtype or quantization."""
    dtype: FloatName | None = None
    """The dtype that a quantized base had before it was quantized."""
    origin: Fingerprint | None = None
    """The fingerprint of the checkpoint which a live base was loaded from, where loading changed the values."""
    codes: Fingerprint | None = None
    """For a base that is stored in bitsandbytes' 4 or 8 bits: its tensors as they are stored, before decoding."""
    seal: str | None = None
    """A hash of the names, shapes and configs that were found to fit. While they stand, they need no second look."""


class PatchedTensor(Record):
    names: list[str]
    """Several, if it is tied."""
    dtype: FloatName
    precision: FloatName
    """The dtype that it was rounded to, which is narrower than `dtype` in a model that was upcast."""
    rounds_twice: bool
    lengths: list[NonNegativeInt]
    """The bytes of each block's corrections; 0 where there are none."""


class Patch(Record):
    """How to get from base + adapter to the fine-tune, bit for bit."""

    tensors: list[PatchedTensor]
    keys: list[str]
    """The fine-tune's names on disk."""
    fingerprint: Fingerprint
    """The fine-tune's fingerprint."""
    digest: str
    """The hash of `tensors`, and of every tensor in the adapter's folder."""


class AdapterTarget(Record):
    """One adapted module or parameter of a live model."""

    name: str
    rank: int
    scale: float
    """The multiplier of BA, with alpha and rsLoRA folded in."""
    dropout: float
    base_shape: tuple[int, ...] | None = None
    base_dtype: str | None = None


class TensorSchema(Record):
    shape: tuple[int, ...]
    dtype: str
    """In the live model, whatever it is stored as."""
    trainable: bool | None = None


class Schema(Record):
    """What a live model must look like to take the adapter."""

    layers: int | None
    targets: list[AdapterTarget]
    tensors: dict[str, TensorSchema]


class Sidecar(Record):
    model_config = _KEEPS_INFINITY

    format: Literal["regraft-adapter"] = "regraft-adapter"
    version: int = _VERSION
    model_class: str | None = None
    """The class whose module names the adapter uses."""
    config: _Config | None = None
    """The fine-tune's config.json, where it differs from the base's."""
    overwrites: list[str] = []
    """Parameters that the adapter replaces though no PEFT setting can list them."""
    extra_tensors: list[str] = []
    """Tensors that the class does not load, stored in a file of their own under their names on disk."""
    base: Binding | None = None
    patch: Patch | None = None
    live: Schema | None = None

    def describing(self, config: Json, extra_tensors: list[str]) -> "Sidecar":
        """The sidecar to write beside this adapter config and these extra tensors."""
        update = {"adapter_settings": bound_fields(config) or None, "seal": None}
        base = self.base and self.base.model_copy(update=update)
        return self.model_copy(update={"version": _VERSION, "base": base, "extra_tensors": extra_tensors})

    def sealed(self, tensors: Mapping[str, Value], config: Json, base_config: Json) -> "Sidecar":
        assert self.base is not None
        specs = {name: (value.spec.dtype, value.spec.shape) for name, value in tensors.items()}
        fields = self.model_dump(mode="json", exclude={"base", "live"})
        seal = file_digest(json.dumps([specs, config, base_config, fields], sort_keys=True).encode())
        return self.model_copy(update={"base": self.base.model_copy(update={"seal": seal})})

    def as_file(self) -> bytes:
        return dump_json(self.model_dump(mode="json"))


def bound_fields(config: Json) -> Json:
    if not config:
        return {}
    return {field: default if config.get(field) is None else config[field] for field, default in _BOUND_FIELDS.items()}
