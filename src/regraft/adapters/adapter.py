"""A PEFT LoRA folder, read from its headers."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.folders import ADAPTER_CONFIG, read_weights
from regraft.checkpoint.sidefiles import SideFiles
from regraft.errors import RegraftError, refuse_if
from regraft.formats.jsonfiles import parse_versioned
from regraft.formats.peft_config import PeftConfig, read_peft_config
from regraft.formats.sidecar import EXTRA_TENSORS, PATCH, SIDECAR, Sidecar
from regraft.tensors.value import Value

PREFIX = "base_model.model."
TRAVELLING = (*sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE, *sidefiles.PROCESSOR, sidefiles.GENERATION_CONFIG)
"""The side files that an adapter may bring to its base."""

_WRAPPER_PARTS = ("base_layer", "token_adapter")
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_ROLES = {
    ".lora_A.weight": "a",
    ".lora_B.weight": "b",
    ".lora_embedding_A": "embedding_a",
    ".lora_embedding_B": "embedding_b",
    ".lora_B.bias": "bias",
    ".lora_magnitude_vector": "magnitude",
    ".lora_magnitude_vector.weight": "magnitude",
}
_LORA_PART = re.compile(r"\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.|$)")
_OTHER_FORMATS = {
    "kohya": re.compile(r"\.lora_(down|up)\.weight$|^lora_(unet|te\d?)_"),
    "diffusers": re.compile(r"^(unet|transformer|text_encoder(_\d)?|diffusion_model)\..*[._]lora[._]"),
}


@dataclass(frozen=True)
class Factors:
    """One module's low-rank change, as PEFT stores it."""

    a: Value
    b: Value
    for_embedding: bool = False
    bias: Value | None = None
    magnitude: Value | None = None


@dataclass(frozen=True)
class Adapter:
    """Its tensors are keyed as in the file, less the prefix and the suffix that names their role."""

    checkpoint: Checkpoint
    config: PeftConfig
    sidecar: Sidecar
    factors: Mapping[str, Factors]
    token_rows: Mapping[str, Value]
    whole: Mapping[str, Value]
    extra: Mapping[str, Value]
    corrections: Mapping[str, Value]

    @property
    def label(self) -> str:
        return self.checkpoint.label

    @property
    def files(self) -> SideFiles:
        return sidefiles.select(self.checkpoint.files, TRAVELLING)

    @property
    def ranks(self) -> list[int]:
        # A stack of experts has a rank for each, which its shape alone does not show.
        config = self.config
        ranks = {own.a.spec.shape[0] for path, own in self.factors.items() if config.targets(path) is not False}
        return sorted(ranks | {config.rank_of(name) for name in config.target_parameters or []})

    @property
    def model_class(self) -> str | None:
        named = self.sidecar.model_class or (self.config.auto_mapping or {}).get("base_model_class")
        return named if isinstance(named, str) else None


def unwrapped(path: str) -> str:
    """A path without the parts that PEFT's wrappers insert."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPER_PARTS)


def is_adapter(checkpoint: Checkpoint) -> bool:
    if all(name.startswith("adapter_model.") for source in checkpoint.sources for name in source.weights):
        return True
    return not checkpoint.config and any("lora_" in name or ".lora." in name for name in checkpoint.tensors)


def read_adapter(checkpoint: Checkpoint) -> Adapter:
    """Sort the tensors by role. Whether they fit a base is a question for `placement`."""
    label = checkpoint.label
    if ADAPTER_CONFIG not in checkpoint.files:
        for name, pattern in _OTHER_FORMATS.items():
            if any(map(pattern.search, checkpoint.tensors)):
                raise RegraftError(f"{label} is a {name} adapter. regraft reads PEFT adapters only.")
        raise RegraftError(f"{label} is not a PEFT adapter: it has no {ADAPTER_CONFIG}.")
    config = read_peft_config(checkpoint.json(ADAPTER_CONFIG), f"{ADAPTER_CONFIG} in {label}")
    sidecar = Sidecar()
    if SIDECAR in checkpoint.files:
        sidecar = parse_versioned(Sidecar, checkpoint.files[SIDECAR], f"{SIDECAR} in {label}")
    checkpoint, extra = _with_file(checkpoint, EXTRA_TENSORS, sidecar.extra_tensors or None)
    patched = [name for entry in sidecar.patch.tensors for name in entry.names[:1]] if sidecar.patch else None
    checkpoint, corrections = _with_file(checkpoint, PATCH, patched)

    problems = []
    if misprefixed := [key for key in checkpoint.tensors if not key.startswith(PREFIX)]:
        problems.append(f"{wording.listing(misprefixed, 2)}: PEFT would skip a name that does not start with {PREFIX}")
    roles: defaultdict[str, dict[str, Value]] = defaultdict(dict)
    token_rows, whole = {}, {}
    for key, value in checkpoint.tensors.items():
        name = key.removeprefix(PREFIX)
        if suffix := next((suffix for suffix in _ROLES if name.endswith(suffix)), None):
            roles[name.removesuffix(suffix)][_ROLES[suffix]] = value
            if not (value.spec.is_float and value.spec.numel):
                problems.append(f"{name} is {'not floating-point' if value.spec.numel else 'empty'}.")
        elif _LORA_PART.search(name):
            problems.append(f"{name} is not named as PEFT saves it. Save the adapter with save_pretrained.")
        elif name.endswith(TOKEN_ROWS):
            token_rows[name.removesuffix(TOKEN_ROWS)] = value
        else:
            whole[name] = value
    factors = {}
    for path, parts in roles.items():
        try:
            factors[path] = _factors(parts, config)
        except ValueError as error:
            problems.append(f"{path} {error}.")
    refuse_if(problems, f"{label} is not a sound adapter")
    return Adapter(checkpoint, config, sidecar, factors, token_rows, whole, extra, corrections)


def _factors(parts: dict[str, Value], config: PeftConfig) -> Factors:
    for_embedding = "embedding_a" in parts or "embedding_b" in parts
    a, b = ("embedding_a", "embedding_b") if for_embedding else ("a", "b")
    if a not in parts or b not in parts:
        raise ValueError(f"lacks its {'A' if a not in parts else 'B'} factor")
    if for_embedding and ("a" in parts or "b" in parts):
        raise ValueError("has the factors of both an embedding and a linear layer")
    for role, flag in (("bias", "lora_bias"), ("magnitude", "use_dora")):
        if (role in parts) != getattr(config, flag):
            raise ValueError(f"{'has a' if role in parts else 'lacks its'} {role}, but {flag} is {role not in parts}")
    return Factors(parts[a], parts[b], for_embedding, parts.get("bias"), parts.get("magnitude"))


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
