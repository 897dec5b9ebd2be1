"""Adapters for diffusion models, read and written: kohya's names, ComfyUI's generic ones, and diffusers'.

A module goes by its stem: its key without the suffix that names a tensor's role.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from regraft import wording
from regraft.adapters.adapter import Adapter, AdapterFiles, Factors, Term, read_sidecar
from regraft.adapters.peft import PREFIX, config_at_scale_one
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.diffusion import Duty, Network, as_safetensors, still_true
from regraft.checkpoint.folders import ADAPTER_CONFIG, DIFFUSERS_ADAPTER
from regraft.checkpoint.sidefiles import SideFiles
from regraft.data.tables import as_number
from regraft.errors import RegraftError, refuse_if
from regraft.formats.container import WeightsFile
from regraft.formats.jsonfiles import Json, parse_json
from regraft.formats.peft_config import PeftConfig, read_peft_config
from regraft.formats.receipt import Entry
from regraft.formats.sidecar import SIDECAR
from regraft.tensors.reader import Reader
from regraft.tensors.rows import gather_rows
from regraft.tensors.spec import Spec
from regraft.tensors.value import Bytes, Raw, Stored, Value

KOHYA, COMFYUI, DIFFUSERS = "kohya", "comfyui", "diffusers"
_CONFIGS = "lora_adapter_metadata"
_USUAL_FILE = "lora.safetensors"
TEXT_MODEL = "text_model."

_KOHYA_STEMS: dict[str, Duty] = {
    "lora_unet_": "denoiser",
    "lora_transformer_": "denoiser",
    "lycoris_": "denoiser",
    "lora_te_": "clip",
    "lora_te1_": "clip",
    "lora_te2_": "second clip",
    "lora_te3_": "t5",
}
_COMFYUI_STEMS: dict[str, Duty] = {
    "diffusion_model.": "denoiser",
    "text_encoders.clip_l.transformer.": "clip",
    "text_encoders.clip_h.transformer.": "clip",
    "text_encoders.clip_g.transformer.": "second clip",
    "text_encoders.t5xxl.transformer.": "t5",
}
_FOLDER = re.compile(r"(unet|transformer(_\d|_ref)?|text_encoder(_\d)?|text_conditioner|connectors)\.")
_OTHER_STEMS = (PREFIX, "conditional_transformer.")
LEADING_QKV = ".linear1_qkv"
"""ComfyUI's name for the rows of q, k and v, which come first in the `linear1` of Flux."""
_LOHA = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2")
_LOKR = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2")
_ROLES = {
    **dict.fromkeys(("lora_down.weight", "lora_A.weight", "lora.down.weight", "lora_linear_layer.down.weight"), "a"),
    **dict.fromkeys(("lora_up.weight", "lora_B.weight", "lora.up.weight", "lora_linear_layer.up.weight"), "b"),
    **dict.fromkeys(("dora_scale", "lora_magnitude_vector", "lora_magnitude_vector.weight"), "magnitude"),
    "lora_A.default.weight": "a",
    "lora_B.default.weight": "b",
    "lora_mid.weight": "core",
    "lora_B.bias": "bias",
    "alpha": "alpha",
    "set_weight": "whole",
    "diff": "weight change",
    "w_norm": "weight change",
    "diff_b": "bias change",
    "b_norm": "bias change",
    **{name: name for name in (*_LOHA, *_LOKR)},
}
_KEY = re.compile(rf"(?P<stem>.+?)\.(?P<suffix>{'|'.join(map(re.escape, _ROLES))})")
# Before it used PEFT, diffusers kept an attention layer's LoRA in its processor, under the UNet's names for the layers.
_IN_PROCESSOR = re.compile(r"(?P<parent>\w+)(\.processor)?\.to_(?P<layer>q|k|v|out)_lora\.(?=(down|up)\.weight$)")
_XLABS_LAYERS = {
    "qkv_lora1": ".img_attn.qkv",
    "qkv_lora2": ".txt_attn.qkv",
    "proj_lora1": ".img_attn.proj",
    "proj_lora2": ".txt_attn.proj",
    "qkv_lora": LEADING_QKV,
    "proj_lora": ".linear2",
}
_XLABS = re.compile(rf"(?:diffusion_model\.)?(\w+_blocks\.\d+)\.processor\.({'|'.join(_XLABS_LAYERS)})\.(down|up)\.")
_RESPELLINGS = (
    # Black Forest Labs' control LoRAs replace the norms of q and k.
    (re.compile(r"((query|key)_norm|norm_(added_)?[qk])\.(scale|weight)$"), r"\1.set_weight"),
    (re.compile(r"\.diff_m$"), ".modulation.diff"),
    (re.compile(r"\.to\.([qkv])\."), r".to_\1."),
    (re.compile(r"^lora_unet__"), "lora_unet_"),
    (re.compile(rf"^(unet|transformer)\.{re.escape(PREFIX)}"), r"\1."),
)
_EMBEDDING = re.compile(r"bundle_emb\.|emb_params$")
# DiffSynth trains MiniMax-H3 with q, k and v interleaved by head. Every published single file has them stacked.
_INTERLEAVED, _INTERLEAVED_HEAD = re.compile(r"blocks\.\d+\.attn\.qkv_proj\.lora_B\.default\.weight$"), 128
# No language model has these layers.
_OF_A_DENOISER = re.compile(
    r"(double|single|transformer|down|up|input|output)_blocks\.|mid(dle)?_block\.|\.to_[qkv]$"
    r"|blocks\.\d+\.(attn\.w[qkvo]|(self|cross)_attn\.[qkvo])$"
)
_NETWORK_ALPHA = "alpha"
_DESCRIBES_FACTORS = re.compile(rf"{_CONFIGS}|ss_network_|{_NETWORK_ALPHA}$")
_CLIP_PART = re.compile(r"(text_model[._])?(encoder[._]layers|embeddings|final_layer_norm)")
_CLIP_LINEAR = re.compile(r"text_model_encoder_layers_\d+_(mlp_fc[12]|self_attn_([qkv]|out)_proj)")
_UNET_LAYOUTS = (
    re.compile(r"(input_blocks|middle_block|output_blocks)[._]"),
    re.compile(r"(down_blocks|mid_block|up_blocks)[._]"),
)
_SHOWN_FROM_HEADER = ("ss_base_model_version", "ss_sd_model_name", "modelspec.architecture", "modelspec.trigger_phrase")
_ANY_SHAPE = ("magnitude", "bias", "alpha", "whole", "weight change", "bias change")


class Address(NamedTuple):
    """What a stem says: its dialect, which network it means, and the module there."""

    dialect: str
    network: str
    """A duty, or in diffusers' dialect a folder."""
    module: str


class StoredModule(NamedTuple):
    kind: str
    alpha: Value | None
    rank: int | None
    """The rank that divides alpha; None where alpha is not used."""


@dataclass(frozen=True, kw_only=True)
class DiffusionAdapter(Adapter):
    modules: Mapping[str, StoredModule]
    configs: Mapping[str, PeftConfig]
    """What diffusers keeps in the header, for each network."""

    @property
    def files(self) -> SideFiles:
        """A trainer's folder may hold anything, so files travel only with an adapter that regraft wrote."""
        return super().files if SIDECAR in self.checkpoint.files else {}

    @property
    def stems(self) -> list[str]:
        return list(
            dict.fromkeys([*self.factors, *(key.rpartition(".")[0] for key in (*self.differences, *self.whole))])
        )

    @property
    def header(self) -> Mapping[str, str]:
        return _main_file(self.checkpoint)[1].metadata

    @property
    def settings(self) -> Json:
        kinds = sorted({module.kind for module in self.modules.values()})
        networks = Counter(address_of(stem).network for stem in self.stems)
        stated = {key: self.header[key] for key in _SHOWN_FROM_HEADER if key in self.header}
        return {"kinds": kinds, "networks": dict(networks), "use_dora": self.is_dora} | stated

    @property
    def layer_names(self) -> list[str]:
        """A flattened name has no last part, so this takes all after the number of its block."""
        modules = (flat(address_of(stem).module) for stem in self.factors)
        return sorted({re.sub(r".*(blocks?|layers|attentions|resnets)(_\d+)+_", "", module) for module in modules})

    @cached_property
    def spellings(self) -> dict[str, str]:
        """One of each module's keys, as the file has it."""
        return {parsed[0]: key for key in self.tensors if (parsed := _parsed(key)) and parsed[1] != "alpha"}

    def keys_of(self, stems: Iterable[str]) -> dict[str, dict[str, int]]:
        """Each of these modules' keys in the file, as `lora_targets` takes them."""
        keys: dict[str, dict[str, int]] = {stem: {} for stem in stems}
        for key, value in self.tensors.items():
            stem, role = _parsed(key) or ("", "")
            if stem in keys and role in ("a", "b", "alpha", "whole"):
                keys[stem][key] = value.spec.shape[0] if role == "b" else 0
        return keys

    def scale_of(self, stem: str) -> float:
        module, address = self.modules[stem], address_of(stem)
        if module.rank is None:
            return 1.0
        if module.alpha is not None:
            alpha = float(Reader().whole(module.alpha))
            if not math.isfinite(alpha):
                raise RegraftError(f"{stem}.alpha in {self.label} is {alpha}.")
            return (alpha or module.rank) / module.rank  # kohya's trainer reads 0 as the rank.
        if config := self.configs.get(address.network):
            return config.alpha_of(address.module) / (math.sqrt(module.rank) if config.use_rslora else module.rank)
        return self.network_alpha / module.rank if self.network_alpha else 1.0

    @cached_property
    def network_alpha(self) -> float | None:
        """One alpha for all modules, which some trainers put in the header in place of alpha tensors."""
        alpha = as_number(self.header.get(_NETWORK_ALPHA))
        has_others = self.configs or any(module.alpha for module in self.modules.values())
        return alpha if alpha and math.isfinite(alpha) and not has_others else None

    def unmergeable(self) -> Iterator[str]:
        return iter(dict.fromkeys(reason for config in self.configs.values() for reason in config.unmergeable()))

    def terms(self) -> tuple[dict[str, Term], list[str]]:
        return {stem: Term(factors, self.scale_of(stem)) for stem, factors in self.factors.items()}, []

    def as_saved(self) -> AdapterFiles:
        name, _ = _main_file(self.checkpoint)
        return AdapterFiles(as_safetensors(name), self.tensors, metadata=still_true(self.header))


@dataclass(frozen=True)
class _Alpha(Raw):
    number: int

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        return np.array([self.number], "<f4").view(np.uint8)


def address_of(stem: str) -> Address:
    for dialect, starts in ((KOHYA, _KOHYA_STEMS), (COMFYUI, _COMFYUI_STEMS)):
        for start, duty in starts.items():
            if stem.startswith(start):
                return Address(dialect, duty, stem.removeprefix(start))
    if folder := _FOLDER.match(stem):
        return Address(DIFFUSERS, folder[1], stem[folder.end() :])
    # A model's own `save_lora_adapter` writes no prefix.
    return Address(DIFFUSERS, "denoiser", stem.removeprefix(next(filter(stem.startswith, _OTHER_STEMS), "")))


def stem_of(
    dialect: str, network: Network, tensor: str, *, has_one_encoder: bool, is_clip_h: bool = False
) -> str | None:
    """The stem under which a dialect's loaders look for a change to this tensor; None if it cannot name the network."""
    # ComfyUI renames the `scale` of Flux's norms to `weight`, and knows any other parameter only by its whole name.
    module = re.sub(r"\.(weight|bias)$|(?<=_norm)\.scale$", "", tensor)
    is_parameter = module == tensor
    if network.duty in ("clip", "second clip") and module.startswith(("encoder.", "embeddings.", "final_layer_norm")):
        module = TEXT_MODEL + module  # transformers has dropped this prefix, and every loader of adapters expects it.
    if dialect == DIFFUSERS:
        return f"{network.name}.{module}" if _FOLDER.fullmatch(f"{network.name}.") else None
    if network.duty == "other":
        return None
    # kohya's trainers name only what they can train. ComfyUI reads the rest from the same file, under its own names.
    if dialect == COMFYUI or is_parameter or is_beyond_clip_layers(module):
        start = next(start for start, duty in _COMFYUI_STEMS.items() if duty == network.duty)
        return (start.replace("clip_l", "clip_h") if is_clip_h else start) + module
    starts = {
        "denoiser": "lora_unet_",
        "clip": "lora_te_" if has_one_encoder else "lora_te1_",
        "second clip": "lora_te2_",
        "t5": "lora_te3_",
    }
    return starts[network.duty] + flat(module)


def is_beyond_clip_layers(module: str) -> bool:
    """Whether it is a norm or an embedding of CLIP. ComfyUI knows those only by its generic names."""
    return bool(_CLIP_PART.match(module)) and not _CLIP_LINEAR.fullmatch(flat(module))


def is_unet_attention(stem: str) -> bool:
    """diffusers gives these kohya modules the UNet's most common alpha, whatever their own."""
    return bool(re.match(r"lora_unet_.*_transformer_blocks_\d+_attn[12]_to_", stem))


def flat(module: str) -> str:
    return module.replace(".", "_")


def lookup_key(name: str) -> str:
    """What every spelling of a module's or tensor's name within one layout has in common."""
    return flat(name).removeprefix(flat(TEXT_MODEL))


def naming_clashes(adapters: Sequence[DiffusionAdapter]) -> Iterator[str]:
    """Without the base, two names for one layer cannot be summed. Loaders would keep one and drop the other."""
    stems: dict[tuple[str, str], str] = {}
    layouts: dict[re.Pattern[str], str] = {}
    pairs = []
    for stem in dict.fromkeys(stem for adapter in adapters for stem in adapter.stems):
        _, network, module = address_of(stem)
        network = "denoiser" if network in ("unet", "transformer") else network
        if (other := stems.setdefault((network, lookup_key(module)), stem)) != stem:
            pairs.append([other, stem])
        layouts |= {layout: stem for layout in _UNET_LAYOUTS if layout.match(module) and layout not in layouts}
    if len(layouts) > 1:
        pairs.insert(0, list(layouts.values()))
    for first, second in pairs[:1]:
        yield (
            f"They name their layers in two ways, as in {first} and {second}. If they are for one model, "
            "`regraft adapter convert` with that model gives each the same names."
        )


def is_for_diffusion(checkpoint: Checkpoint) -> bool:
    """PEFT's files go by their name or their prefix, unless they lack a config and name a denoiser's layers.

    Any other LoRA is taken for a diffusion model's.
    """
    stems = [parsed[0] for parsed in map(_parsed, checkpoint.root_tensors) if parsed]
    if ADAPTER_CONFIG not in checkpoint.files and any(map(_OF_A_DENOISER.search, stems)):
        return True
    if not _main_file(checkpoint)[0].startswith("adapter_model."):
        return any(not stem.startswith(PREFIX) for stem in stems)
    # Some trainers save ComfyUI's names in PEFT's folder. ComfyUI reads no config, so that must have no scale.
    config = checkpoint.json(ADAPTER_CONFIG)
    has_scale = config.get("lora_alpha") != config.get("r") or config.get("use_rslora") or config.get("alpha_pattern")
    return not has_scale and any(address_of(stem).dialect != DIFFUSERS for stem in stems)


def read_diffusion(checkpoint: Checkpoint) -> DiffusionAdapter:
    checkpoint, sidecar, extra, corrections = read_sidecar(checkpoint)
    checkpoint, embeddings = _noting_embeddings(checkpoint)
    roles, problems = _by_stem({key: value for key, value in checkpoint.root_tensors.items() if key not in embeddings})
    factors, modules, whole, differences = {}, {}, {}, {}
    for stem, parts in roles.items():
        if "whole" in parts:
            whole[f"{stem}.weight"] = parts.pop("whole")
        for parameter in ("weight", "bias"):
            if f"{parameter} change" in parts:
                differences[f"{stem}.{parameter}"] = parts.pop(f"{parameter} change")
        try:
            if parts.keys() - {"alpha"} or (parts and f"{stem}.weight" not in differences):
                factors[stem], modules[stem] = _module(parts)
        except ValueError as error:
            problems.append(f"{stem} {error}.")
    refuse_if(problems, f"{checkpoint.label} is not a sound adapter")
    (source,) = checkpoint.sources
    alphas = (key for key in checkpoint.root_tensors if key.endswith(".alpha"))
    adapter = DiffusionAdapter(
        checkpoint=replace(checkpoint, sources=(replace(source, decoded=frozenset(alphas)),)),
        dialect=address_of(next(iter(roles))).dialect,
        sidecar=sidecar,
        factors=factors,
        whole=whole,
        differences=differences,
        extra=extra,
        corrections=corrections,
        modules=modules,
        configs=_configs(checkpoint),
    )
    return replace(adapter, checkpoint=replace(adapter.checkpoint, notes=(*checkpoint.notes, *_scale_notes(adapter))))


def write_diffusion(
    dialect: str,
    factors: Mapping[str, Factors],
    differences: Mapping[str, Value],
    whole: Mapping[str, Value],
    like: Sequence[Adapter] = (),
) -> AdapterFiles:
    """Factors by their stems, at scale 1, which every loader reads alike. `like` are the adapters that it came from."""
    tensors: dict[str, Value] = {}
    # diffusers would misread alphas that differ there. With none at all, every loader takes the scale to be 1.
    has_alphas = len({module.rank for module in factors.values()}) < 2 or not any(map(is_unet_attention, factors))
    for stem, module in factors.items():
        if dialect == DIFFUSERS:
            parts = {"lora_A.weight": module.a, "lora_B.weight": module.b, "lora_magnitude_vector": module.magnitude}
        else:
            alpha = _Alpha(Spec("float32", ()), module.rank) if has_alphas else None
            parts = {"lora_down.weight": module.a, "lora_up.weight": module.b, "alpha": alpha}
            parts["dora_scale"] = module.magnitude
        parts["lora_B.bias"] = module.bias
        tensors |= {f"{stem}.{suffix}": value for suffix, value in parts.items() if value is not None}
    for key, value in differences.items():
        stem, _, parameter = key.rpartition(".")
        tensors[f"{stem}.{'diff_b' if parameter == 'bias' else 'diff'}"] = value
    tensors |= {f"{key.rpartition('.')[0]}.set_weight": value for key, value in whole.items()}

    sources = [adapter.as_saved() for adapter in like if isinstance(adapter, DiffusionAdapter)]
    file = DIFFUSERS_ADAPTER if dialect == DIFFUSERS else _USUAL_FILE
    if len(sources) == 1 and (like[0].dialect == DIFFUSERS) == (dialect == DIFFUSERS):
        file = sources[0].file
    # A sum is not any one of its parts, so it keeps only what their headers agree on.
    agreed = {
        key: text
        for source in sources[:1]
        for key, text in source.metadata.items()
        if not _DESCRIBES_FACTORS.match(key) and all(other.metadata.get(key) == text for other in sources)
    }
    return AdapterFiles(file, tensors, metadata=agreed | _header(dialect, factors))


def _parsed(key: str) -> tuple[str, str] | None:
    """A key's stem and its tensor's role."""

    def layer_itself(match: re.Match[str]) -> str:
        if match["parent"] == "self_attn":
            return f"self_attn.{match['layer']}_proj.lora."
        return f"{match['parent']}.to_{match['layer'].replace('out', 'out.0')}.lora."

    key = _IN_PROCESSOR.sub(layer_itself, key) if "_lora." in key else key
    key = _XLABS.sub(lambda at: f"diffusion_model.{at[1]}{_XLABS_LAYERS[at[2]]}.lora_{at[3]}.", key)
    for pattern, replacement in _RESPELLINGS:
        key = pattern.sub(replacement, key)
    match = _KEY.fullmatch(key)
    return (match["stem"], _ROLES[match["suffix"]]) if match else None


def _noting_embeddings(checkpoint: Checkpoint) -> tuple[Checkpoint, list[str]]:
    """A LoRA may bring the textual inversions that it was trained with. They are no part of a model's weights."""
    if not (keys := [key for key in checkpoint.root_tensors if _EMBEDDING.match(key)]):
        return checkpoint, []
    (source,), reason = checkpoint.sources, "It is a textual inversion, which a model has no place for."
    left_out = (*source.left_out, *(Entry(tensor=key, action="dropped", reason=reason) for key in keys))
    warning = (
        f"The embeddings in {checkpoint.label} are left out of what is merged or rewritten, so install them on their "
        f"own: {wording.listing(keys)}."
    )
    sources = (replace(source, left_out=left_out),)
    return replace(checkpoint, sources=sources, warnings=(*checkpoint.warnings, warning)), keys


def _scale_notes(adapter: DiffusionAdapter) -> Iterator[str]:
    if adapter.network_alpha:
        yield f"Took alpha = {adapter.network_alpha:g} from the header of {adapter.label}."
    elif not adapter.configs and any(key.startswith(PREFIX) and not one.alpha for key, one in adapter.modules.items()):
        yield f"{adapter.label} has PEFT's names and no {ADAPTER_CONFIG}, so its scale is 1, as in diffusers."


def _main_file(checkpoint: Checkpoint) -> tuple[str, WeightsFile]:
    return next(iter(checkpoint.sources[0].weights.items()))


def _by_stem(tensors: Mapping[str, Value]) -> tuple[dict[str, dict[str, Value]], list[str]]:
    roles: defaultdict[str, dict[str, Value]] = defaultdict(dict)
    problems, unknown = [], []
    for name, value in tensors.items():
        if (parsed := _parsed(name)) is None:
            unknown.append(name)
            continue
        (stem, role), spec = parsed, value.spec
        if roles[stem].setdefault(role, value) is not value:
            problems.append(f"{name} is stored under two names.")
        elif role == "alpha":
            problems += [] if spec.numel == 1 else [f"{name} is not one number."]
        elif not (spec.is_float and spec.numel):
            problems.append(f"{name} is {spec.dtype if spec.numel else 'empty'}, and must hold 16- or 32-bit floats.")
        elif len(spec.shape) < 2 and role not in _ANY_SHAPE:
            problems.append(f"{name} is not a matrix.")
        elif _INTERLEAVED.search(name) and spec.shape[0] % (3 * _INTERLEAVED_HEAD) == 0:
            rows = np.arange(spec.shape[0]).reshape(-1, 3, _INTERLEAVED_HEAD).swapaxes(0, 1)
            roles[stem][role] = gather_rows([value], rows.ravel())
    if unknown:
        problems.append(f"regraft does not know what {wording.listing(unknown, 3)} would do to a model.")
    return dict(roles), problems


def _module(parts: Mapping[str, Value]) -> tuple[Factors, StoredModule]:
    kinds = {
        "LoHa" if role in _LOHA else "LoKr" if role in _LOKR else "LoRA" for role in parts if role not in _ANY_SHAPE
    }
    if len(kinds) > 1:
        raise ValueError(f"has the tensors of both a {' and a '.join(sorted(kinds))}")
    kind = kinds.pop() if kinds else "LoRA"
    rank: int | None
    if kind == "LoRA":
        if lacking := [factor for factor in "ab" if factor not in parts]:
            raise ValueError(f"lacks its {lacking[0].upper()} factor")
        factors, rank = Factors(parts["a"], parts["b"]), parts["a"].spec.shape[0]
        if "core" not in parts and math.prod(factors.b.spec.shape[1:]) != rank:
            raise ValueError(f"has A {list(factors.a.spec.shape)} and B {list(factors.b.spec.shape)}, of other ranks")
    if kind != "LoRA" or "core" in parts:
        from regraft.adapters import lycoris  # It imports torch, which the usual LoRA is opened without.

        if kind == "LoRA":
            factors, kind = lycoris.with_core(parts["a"], parts["core"], parts["b"]), "Tucker LoCon"
        else:
            factors, rank = lycoris.loha(parts) if kind == "LoHa" else lycoris.lokr(parts)
    magnitude = parts.get("magnitude")
    # LyCORIS stores one norm for each input as [1, in, ...], and PEFT a convolution's for each output as [1, out, ...].
    is_by_input = (
        isinstance(magnitude, Stored) and magnitude.name.endswith("dora_scale") and magnitude.spec.shape[:1] == (1,)
    )
    factors = replace(factors, bias=parts.get("bias"), magnitude=magnitude, magnitude_by_input=is_by_input)
    return factors, StoredModule(kind, parts.get("alpha"), rank)


def _configs(checkpoint: Checkpoint) -> dict[str, PeftConfig]:
    """diffusers keeps PEFT's configs in the header, as one object whose keys start with their networks."""
    label, text = f"{_CONFIGS} in {checkpoint.label}", _main_file(checkpoint)[1].metadata.get(_CONFIGS)
    fields: defaultdict[str, dict[str, object]] = defaultdict(dict)
    for key, value in parse_json(text.encode(), label).items() if text else ():
        address = address_of(key)
        fields[address.network][address.module] = value
    return {network: read_peft_config(content, label) for network, content in fields.items()}


def _header(dialect: str, factors: Mapping[str, Factors]) -> dict[str, str]:
    """Without its config diffusers guesses the targets by their suffixes, which goes wrong with mixed ranks."""
    ranks = {stem: module.rank for stem, module in factors.items()}
    if dialect != DIFFUSERS:
        rank = str(max(ranks.values())) if len(set(ranks.values())) == 1 else "Dynamic"
        return {"ss_network_module": "networks.lora", "ss_network_dim": rank, "ss_network_alpha": rank}
    if any(stem.startswith(_OTHER_STEMS) or re.search(r"(double|single)_blocks\.", stem) for stem in factors):
        return {}  # diffusers renames these modules as it loads them, and a config would keep their old names.
    networks: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for stem in factors:
        address = address_of(stem)
        networks[stem.removesuffix(address.module)][address.module.removeprefix(TEXT_MODEL)] = stem
    fields: dict[str, object] = {}
    for start, stems in networks.items():
        usual = config_at_scale_one({module: ranks[stem] for module, stem in stems.items()})["r"]
        # Some text encoders have the prefix in memory and others do not.
        exactly = {rf"^(?:text_model\.)?{re.escape(module)}": ranks[stem] for module, stem in stems.items()}
        pattern = {key: rank for key, rank in exactly.items() if rank != usual}
        config = {
            "r": usual,
            "lora_alpha": usual,
            "rank_pattern": pattern,
            "alpha_pattern": pattern,
            "target_modules": list(stems),
            "use_dora": any(factors[stem].magnitude for stem in stems.values()),
            "lora_bias": any(factors[stem].bias for stem in stems.values()),
        }
        fields |= {start + key: value for key, value in config.items()}
    return {_CONFIGS: json.dumps(fields)}
