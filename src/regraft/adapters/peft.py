"""PEFT's folder, read and written."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations

from regraft import wording
from regraft.adapters.adapter import Adapter, AdapterFiles, Factors, Term, read_sidecar, unwrapped
from regraft.checkpoint.checkpoint import Checkpoint, Location
from regraft.checkpoint.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from regraft.errors import RegraftError, refuse_if
from regraft.formats.jsonfiles import Json
from regraft.formats.peft_config import PEFT_VERSION, PeftConfig, rank_pattern, read_peft_config
from regraft.formats.sidecar import AdapterTarget
from regraft.tensors.value import Value

PEFT = "peft"
PREFIX = "base_model.model."
BASE_NAME = "base_model_name_or_path"
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_SUFFIXES = {
    "a": ".lora_A.weight",
    "b": ".lora_B.weight",
    "embedding_a": ".lora_embedding_A",
    "embedding_b": ".lora_embedding_B",
    "bias": ".lora_B.bias",
    "magnitude": ".lora_magnitude_vector",
}
_ROLES = {suffix: role for role, suffix in _SUFFIXES.items()} | {".lora_magnitude_vector.weight": "magnitude"}
_LORA_PART = re.compile(r"\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.|$)")


@dataclass(frozen=True, kw_only=True)
class PeftAdapter(Adapter):
    config: PeftConfig

    @property
    def ranks(self) -> list[int]:
        # A stack of experts has a rank for each, which its shape alone does not show.
        config = self.config
        layers = [factors for path, factors in self.factors.items() if config.targets(path) is not False]
        stacks = map(config.rank_of, config.target_parameters or [])
        return sorted({*(factors.rank for factors in layers), *stacks})

    @property
    def model_class(self) -> str | None:
        named = self.sidecar.model_class or (self.config.auto_mapping or {}).get("base_model_class")
        return named if isinstance(named, str) else None

    @property
    def task(self) -> str | None:
        return self.config.task_type

    @property
    def config_file(self) -> Json:
        return self.checkpoint.json(ADAPTER_CONFIG)

    def unmergeable(self) -> Iterator[str]:
        return self.config.unmergeable()

    def terms(self) -> tuple[dict[str, Term], list[str]]:
        config, terms, problems = self.config, {}, []
        owners: dict[str, list[str]] = {}
        for path in self.factors:
            owners.setdefault(unwrapped(path), []).append(path)
        for owner, paths in owners.items():
            parameters = self._parameters_of(owner)
            readings = set(self._readings(paths, parameters or (owner,)))
            if not parameters and paths != [owner]:
                problems.append(f"{owner} is part of a MultiheadAttention, whose LoRA is not rewritten.")
            elif config.targets(owner) is False and not parameters and not config.ensure_weight_tying:
                problems.append(f"{owner} has factors, but the config does not target it.")
            elif len(readings) != 1:
                problems.append(f"The shapes of {owner} do not fit {'one' if readings else 'its'} rank in the config.")
            else:
                for path, (scale, experts) in zip(paths, readings.pop(), strict=True):
                    terms[path] = Term(self.factors[path], scale, experts, parameters)
        return terms, problems

    def as_saved(self) -> AdapterFiles:
        return AdapterFiles(ADAPTER_WEIGHTS, self.tensors, self.config_file)

    def targets(self) -> Iterator[AdapterTarget]:
        """The adapted modules and parameters, as the config describes them."""
        config = self.config
        for owner in dict.fromkeys(map(unwrapped, self.factors)):
            for name in self._parameters_of(owner) or (owner,):
                yield AdapterTarget(
                    name=name, rank=config.rank_of(name), scale=config.scale_of(name), dropout=config.lora_dropout
                )

    def _parameters_of(self, owner: str) -> tuple[str, ...]:
        names = sorted({f"{owner}.{name.rpartition('.')[2]}" for name in self.config.target_parameters or []})
        return () if self.config.targets(owner) else tuple(filter(self.config.targets_parameter, names))

    def _readings(self, paths: list[str], names: tuple[str, ...]) -> Iterator[tuple[tuple[float, int], ...]]:
        """Each path's scale and number of experts, for each way of naming the paths that fits their shapes.

        PEFT's keys do not say which of a module's parameters they adapt, but all of them have as many experts.
        """
        config = self.config
        for order in permutations(names, len(paths)):
            counts = set()
            for path, name in zip(paths, order, strict=True):
                a, b = self.factors[path].a.spec.shape, self.factors[path].b.spec.shape
                fits = len(a) == len(b) > 1 and a[0] == b[1] and a[0] % config.rank_of(name) == 0
                counts.add(a[0] // config.rank_of(name) if fits else 0)
            if len(counts) == 1 and (experts := counts.pop()) and (experts == 1 or names != (unwrapped(paths[0]),)):
                yield tuple((config.scale_of(name), experts) for name in order)


def read_peft(checkpoint: Checkpoint) -> PeftAdapter:
    label = checkpoint.label
    if ADAPTER_CONFIG not in checkpoint.files:
        raise RegraftError(
            f"{label} is not a PEFT adapter: it has no {ADAPTER_CONFIG}. Nor are its tensors named as in kohya's, "
            f"ComfyUI's or diffusers' adapters: {wording.listing(checkpoint.root_tensors, 2)}."
        )
    config = read_peft_config(checkpoint.json(ADAPTER_CONFIG), f"{ADAPTER_CONFIG} in {label}")
    checkpoint, sidecar, extra, corrections = read_sidecar(checkpoint)

    problems = []
    if misprefixed := [key for key in checkpoint.root_tensors if not key.startswith(PREFIX)]:
        problems.append(f"{wording.listing(misprefixed, 2)}: PEFT would skip a name that does not start with {PREFIX}")
    roles: defaultdict[str, dict[str, Value]] = defaultdict(dict)
    token_rows, whole = {}, {}
    for key, value in checkpoint.root_tensors.items():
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
    return PeftAdapter(
        checkpoint=checkpoint,
        dialect=PEFT,
        sidecar=sidecar,
        factors=factors,
        whole=whole,
        token_rows=token_rows,
        extra=extra,
        corrections=corrections,
        config=config,
    )


def write_peft(
    factors: Mapping[str, Factors], whole: Mapping[str, Value], token_rows: Mapping[str, Value], config: Json
) -> AdapterFiles:
    """`factors` go by their paths in the file, and `whole` by the names of the model's parameters."""
    tensors: dict[str, Value] = {}
    for path, module in factors.items():
        kind = "embedding_" if module.for_embedding else ""
        parts = {f"{kind}a": module.a, f"{kind}b": module.b, "bias": module.bias, "magnitude": module.magnitude}
        tensors |= {path + _SUFFIXES[role]: value for role, value in parts.items() if value is not None}
    wrappers = Counter(map(unwrapped, factors))
    for name, value in whole.items():
        owner, _, parameter = name.rpartition(".")
        tensors[".".join(filter(None, [owner, *("base_layer" for _ in range(wrappers[owner])), parameter]))] = value
    tensors |= {path + TOKEN_ROWS: rows for path, rows in token_rows.items()}
    return peft_files(tensors, config)


def peft_files(tensors: Mapping[str, Value], config: Json) -> AdapterFiles:
    """For tensors that already have PEFT's keys, less the prefix."""
    return AdapterFiles(ADAPTER_WEIGHTS, {PREFIX + key: value for key, value in tensors.items()}, config)


def config_at_scale_one(ranks: Mapping[str, int], stacks: Mapping[str, int] | None = None) -> Json:
    """The start of a config in which each alpha is its rank. `stacks` are modules whose parameters share a rank."""
    stacks = stacks or {}
    usual = Counter([*ranks.values(), *stacks.values()] or [1]).most_common(1)[0][0]
    pattern = {rf"^{re.escape(owner)}\.\w+": rank for owner, rank in stacks.items()} | rank_pattern(ranks, usual)
    return {
        "peft_type": "LORA",
        "peft_version": PEFT_VERSION,
        "inference_mode": True,
        "r": usual,
        "lora_alpha": usual,
        "lora_dropout": 0.0,
        "rank_pattern": pattern,
        "alpha_pattern": pattern,
    }


def hub_name(base: Checkpoint) -> str | None:
    """The id under which the Hub has this very model, and not just a repository that holds it in some folder."""
    location = base.sources[0].location
    return location.hub_id if len(base.sources) == 1 and location.folder.name == location.revision else None


def naming_base(base: Checkpoint) -> Json:
    """The fields that name a base. Adapters get shared, so they hold its Hub id, or else the path as it was typed."""
    location = base.sources[0].location
    if len(base.sources) > 1:
        return {BASE_NAME: None, "revision": None}
    if name := hub_name(base):
        return {BASE_NAME: name, "revision": location.revision if "@" in location.label else None}
    return {BASE_NAME: _typed_folder(location), "revision": None}


def _typed_folder(location: Location) -> str:
    return location.label if location.path.is_dir() else location.label.removesuffix(location.path.name) or "."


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
