"""One description for an SAE, and how each library's tensors and config map to it. It holds no tensor's data."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

from regraft import wording
from regraft.errors import RegraftError, refuse_if
from regraft.formats.container import WeightsFile
from regraft.formats.jsonfiles import Json
from regraft.models.running.sites import Site
from regraft.tensors.reader import Reader
from regraft.tensors.value import Stored

Architecture = Literal["relu", "topk", "abstopk", "groupmax", "batchtopk", "jumprelu", "gated"]
Normalisation = Literal["none", "constant_norm_rescale", "layer_norm"]


@dataclass(frozen=True)
class FeatureMatrix:
    """A direction for each feature, stored as [features, width] or, if `transposed`, as [width, features]."""

    stored: Stored
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.spec.shape[::-1] if self.transposed else self.stored.spec.shape


@dataclass(frozen=True, kw_only=True)
class SaeLayout:
    """With u the prepared input, a feature's pre-activation is gain·(u · encoder) + bias."""

    architecture: Architecture
    encoder: FeatureMatrix
    bias: Stored
    decoder: FeatureMatrix
    decoder_bias: Stored
    subtracts_bias: bool = True
    k: int | None = None
    threshold: Stored | None = None
    is_log_threshold: bool = False
    gate_bias: Stored | None = None
    log_gain: Stored | None = None
    scales_by_decoder_norm: bool = False
    normalisation: Normalisation = "none"
    center: bool = False
    may_center: bool = False
    """Whether it may have been trained on centred activations, though its files do not say so."""
    input_scale: float | None = 1.0
    """None where the files say that there is one, but not what it is."""
    head: int | None = None
    """The one attention head that it reads."""
    site: Site | None = None
    trained_on: str | None = None
    obstacle: str | None = None
    """Why it cannot encode. Its directions serve for a bank all the same."""
    doubt: str | None = None
    """What had to be assumed about which features are active."""

    @property
    def features(self) -> int:
        return self.encoder.shape[0]

    @property
    def width(self) -> int:
        return self.encoder.shape[1]

    @property
    def ignores_mean(self) -> bool:
        """Whether a token's mean over the width is taken off before it is encoded."""
        return self.center or self.normalisation == "layer_norm"

    @property
    def stored(self) -> list[Stored]:
        vectors = (self.bias, self.decoder_bias, self.threshold, self.gate_bias, self.log_gain)
        return [self.encoder.stored, self.decoder.stored, *filter(None, vectors)]


_DICTIONARY_CLASSES: dict[str, Architecture] = {
    "AutoEncoder": "relu",
    "AutoEncoderNew": "relu",
    "AutoEncoderTopK": "topk",
    "BatchTopKSAE": "batchtopk",
    "MatryoshkaBatchTopKSAE": "batchtopk",
    "JumpReluAutoEncoder": "jumprelu",
    "GatedAutoEncoder": "gated",
}
_SAELENS_ARCHITECTURES: dict[str, Architecture] = {
    "standard": "relu",
    "jumprelu": "jumprelu",
    "topk": "topk",
    "abstopk": "abstopk",
    "gated": "gated",
    "batchtopk": "batchtopk",
    "matryoshka_batchtopk": "batchtopk",
}
_SAELENS_ROLES = {
    "hook_resid_pre": "resid_pre",
    "hook_resid_mid": "resid_mid",
    "hook_resid_post": "resid_post",
    "hook_attn_out": "attn_out",
    "hook_mlp_out": "mlp_out",
    "attn.hook_z": "attn_heads",
    "mlp.hook_post": "mlp_neurons",
}
# Only SAELens's catalogue says that these were trained on a centred stream.
_CENTRED_RELEASES = re.compile(r"GPT2-Small-(SAEs-Reformatted|Feature-Splitting)|gpt2-small-mlp-out-saes")
_GEMMA_SCOPE_ROLES = {"res": "resid_post", "mlp": "mlp_out", "att": "attn_heads"}


@dataclass
class _Tensors:
    """Hands out a file's tensors by name, so that those which nothing explains are left over."""

    label: str
    left: dict[str, Stored]

    def has(self, *names: str) -> bool:
        return any(name in self.left or f"{name}.t" in self.left for name in names)

    def optional(self, *names: str) -> Stored | None:
        return next((self.left.pop(name) for name in names if name in self.left), None)

    def required(self, *names: str) -> Stored:
        if (value := self.optional(*names)) is None:
            raise RegraftError(f"{self.label} lacks the tensor {names[0]}, so it is no SAE that regraft reads.")
        return value

    def matrix(self, **transposed: bool) -> FeatureMatrix:
        """The keywords are its possible names, with whether each means [width, features]."""
        forms = {f"{name}{suffix}": flag != bool(suffix) for name, flag in transposed.items() for suffix in ("", ".t")}
        name = next((name for name in forms if name in self.left), next(iter(forms)))
        return FeatureMatrix(self.required(name), forms[name])

    def number(self, name: str) -> float | None:
        value = self.left.get(name)
        if value is None or value.spec.numel != 1:
            return None
        return float(value.read(Reader(), range(1)))

    def refuse(self, what: object, known: object = None) -> NoReturn:
        others = f" It reads {known}." if known else ""
        raise RegraftError(f"{self.label} is {what}, which regraft does not read.{others}")


def read_layout(weights: WeightsFile, config: Json, label: str) -> SaeLayout:
    tensors = _Tensors(label, {name.lower(): value for name, value in weights.tensors.items()})
    path = weights.file.path
    if tensors.has("w_skip", "affine_skip_connection") or "transcoders" in path.as_posix().partition("gemma-scope")[2]:
        tensors.refuse("a transcoder, or has a skip connection")
    if isinstance(config.get("trainer"), dict):
        layout = _dictionary_learning(tensors, config)
    elif tensors.has("encoder.weight") and tensors.has("w_dec"):
        layout = _sparsify(tensors, config, path)
    elif "d_sae" in config or "expansion_factor" in config or path.name == "sae_weights.safetensors":
        layout = _saelens(tensors, config, path)
    elif path.suffix.lower() == ".npz" or path.name == "params.safetensors" or "hf_hook_point_in" in config:
        layout = _gemma_scope(tensors, config, path)
    else:
        layout = _dictionary_learning(tensors, {})
    if unknown := [value.name for value in tensors.left.values()]:
        tensors.refuse(f"a {layout.architecture} SAE with the further tensors {wording.listing(unknown)}")
    refuse_if(_misfits(layout, config), f"{label} is not a consistent SAE")
    return layout


def _common(tensors: _Tensors, architecture: Architecture, **settings: Any) -> SaeLayout:
    encoder = tensors.matrix(**{"encoder.weight": False, "w_enc": True})
    decoder = tensors.matrix(**{"decoder.weight": True, "w_dec": False})
    if architecture == "gated":
        settings |= {"gate_bias": tensors.required("b_gate", "gate_bias"), "log_gain": tensors.required("r_mag")}
    if architecture in ("jumprelu", "batchtopk"):
        settings["is_log_threshold"] = not tensors.has("threshold", "topk_threshold")
        settings["threshold"] = tensors.required("threshold", "topk_threshold", "log_threshold")
    return SaeLayout(
        architecture=architecture,
        encoder=encoder,
        decoder=decoder,
        bias=tensors.required(*("b_mag", "mag_bias") if architecture == "gated" else ("b_enc", "encoder.bias")),
        decoder_bias=tensors.required("b_dec", "bias", "decoder_bias", "decoder.bias"),
        **settings,
    )


def _dictionary_learning(tensors: _Tensors, config: Json) -> SaeLayout:
    trainer, doubt, obstacle = config.get("trainer", {}), None, None
    k, threshold = tensors.number("k") or trainer.get("k"), tensors.number("threshold")
    name = trainer.get("dict_class") or _class_of(tensors, k, threshold)
    if str(name) not in _DICTIONARY_CLASSES:
        tensors.refuse(f"a dictionary_learning {name}", ", ".join(_DICTIONARY_CLASSES))
    architecture = _DICTIONARY_CLASSES[name]
    if architecture == "batchtopk" and threshold is not None and threshold < 0:
        doubt = f"The threshold of {tensors.label} was never fitted, so every positive pre-activation counts as active."
    elif k and "dict_class" not in trainer and name == "BatchTopKSAE":
        obstacle = (
            "TopK and BatchTopK both save a k and a threshold, and keep different features. Put its config.json beside "
            'it, or one that holds {"trainer": {"dict_class": "BatchTopKSAE"}} or "AutoEncoderTopK".'
        )
    layout = _common(
        tensors,
        architecture,
        k=int(k) if isinstance(k, float) else k,
        subtracts_bias=name not in ("AutoEncoderNew", "JumpReluAutoEncoder"),
        scales_by_decoder_norm=name == "AutoEncoder" and tensors.has("bias"),
        site=_dictionary_site(trainer, config.get("buffer") or {}),
        trained_on=trainer.get("lm_name"),
        obstacle=obstacle,
        doubt=doubt,
    )
    for unused in ("k", "threshold", "group_sizes"):
        tensors.optional(unused)
    return layout


def _class_of(tensors: _Tensors, k: object, threshold: float | None) -> str:
    if tensors.has("r_mag"):
        return "GatedAutoEncoder"
    if tensors.has("w_enc"):
        return "MatryoshkaBatchTopKSAE" if tensors.has("group_sizes") else "JumpReluAutoEncoder"
    if tensors.has("threshold") and (threshold is None or threshold >= 0 or not k):
        return "BatchTopKSAE"
    return "AutoEncoderTopK" if k else "AutoEncoderNew" if tensors.has("decoder.bias") else "AutoEncoder"


def _dictionary_site(trainer: Json, buffer: Json) -> Site | None:
    """`submodule_name` is free text, such as resid_post_layer_3."""
    layer, name = trainer.get("layer"), str(trainer.get("submodule_name") or "resid")
    is_input = buffer.get("io") == "in"
    if re.fullmatch(r"[\w.]+\.\d+(\.[\w.]+)?", name):
        return Site(f"{name}.input" if is_input else name)
    if "embed" in name.lower():
        return Site(role="embed")
    if not str(layer).isdecimal():
        return None
    if part := re.search(r"mlp|att|resid_(pre|mid)", name.lower()):
        role = part[0] if part[1] else f"{part[0].replace('att', 'attn')}_{'in' if is_input else 'out'}"
        return Site(role=role, block=int(str(layer)))
    return Site(role="resid_pre" if is_input else "resid_post", block=int(str(layer)))


def _saelens(tensors: _Tensors, config: Json, path: Path) -> SaeLayout:
    settings = config | (config.get("metadata") or {})
    name = str(settings.get("architecture", "standard"))
    # Before version 6 the activation was set apart from the architecture, under one key in training and another after.
    functions = (settings.get(key) for key in ("activation_fn_str", "activation_fn"))
    function = next((str(stated) for stated in functions if stated not in (None, "", "relu")), None)
    if not config:
        name = "gated" if tensors.has("r_mag") else "jumprelu" if tensors.has("threshold", "log_threshold") else name
    elif function and function != name:
        name = function if name == "standard" else f"{name} with the activation {function}"
    if name not in _SAELENS_ARCHITECTURES:
        tensors.refuse(f"a SAELens {name}", ", ".join(_SAELENS_ARCHITECTURES))
    normalisation = settings.get("normalize_activations") or "none"
    lacks_scale = normalisation in (True, "expected_average_only_in")
    obstacle = None if config else f"{tensors.label} has no cfg.json beside it, which says how it encodes."
    if not lacks_scale and normalisation not in ("none", "constant_norm_rescale", "layer_norm"):
        obstacle = f"{tensors.label} needs its input normalised by {normalisation}, which regraft does not do."
    if (scaling := tensors.optional("scaling_factor", "finetuning_scaling_factor")) and not _is_ones(scaling):
        tensors.refuse(f"a SAELens SAE with a tuned {scaling.name}")
    hook = settings.get("hook_name") or settings.get("hook_point")
    centres = (settings.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights")
    is_writing = bool(re.search(r"hook_(resid|embed|\w+_out)", str(hook)))
    return _common(
        tensors,
        _SAELENS_ARCHITECTURES[name],
        k=(settings.get("activation_fn_kwargs") or {}).get("k") or settings.get("k", None if function else 100),
        subtracts_bias=bool(settings.get("apply_b_dec_to_input", True)),
        scales_by_decoder_norm=bool(settings.get("rescale_acts_by_decoder_norm")),
        normalisation="none" if lacks_scale or obstacle else normalisation,
        input_scale=None if lacks_scale else 1.0,
        center=is_writing and bool(centres or _CENTRED_RELEASES.search(str(path))),
        may_center=is_writing and centres is None,
        head=settings.get("hook_head_index", settings.get("hook_point_head_index")),
        site=_saelens_site(hook, settings.get("hf_hook_name")),
        trained_on=settings.get("model_name"),
        obstacle=obstacle,
    )


def _saelens_site(hook: object, module: object) -> Site | None:
    if hook == "hook_embed":
        return Site(role="embed")
    if (parts := re.fullmatch(r"blocks\.(\d+)\.(.+)", str(hook))) and parts[2] in _SAELENS_ROLES:
        return Site(role=_SAELENS_ROLES[parts[2]], block=int(parts[1]))
    return Site(str(module or hook)) if module or hook else None


def _sparsify(tensors: _Tensors, config: Json, path: Path) -> SaeLayout:
    activation = config.get("activation", "topk")
    if config.get("transcode"):
        tensors.refuse("a sparsify transcoder")
    if activation not in ("topk", "groupmax"):
        tensors.refuse(f"a sparsify {activation}", "topk, groupmax")
    is_module = re.search(r"\.\d+(\.|$)|^(embed_tokens|embed_in|wte)$", path.parent.name)
    return _common(
        tensors,
        activation,
        k=config.get("k", 32) if config else 1,
        site=Site(path.parent.name) if is_module else None,
        obstacle=None if config else f"{tensors.label} has no cfg.json beside it, which gives its k.",
    )


def _gemma_scope(tensors: _Tensors, config: Json, path: Path) -> SaeLayout:
    source = config.get("hf_hook_point_in")
    if config.get("hf_hook_point_out", source) != source:
        tensors.refuse("a Gemma Scope transcoder")
    if (name := config.get("architecture", "jump_relu")) != "jump_relu":
        tensors.refuse(f"a Gemma Scope {name}", "jump_relu")
    layout = _common(tensors, "jumprelu", subtracts_bias=False, trained_on=config.get("model_name"))
    if source:
        return replace(layout, site=Site(str(source)))
    # The first release has no config: its repository's name and its folders say where it reads.
    if not (parts := re.search(r"gemma-scope-[^/]*-(res|mlp|att)\b.*/(?:layer_(\d+)|embedding)/", path.as_posix())):
        return layout
    if parts[2] is None:  # These saw the embeddings before Gemma scales them.
        return replace(layout, site=Site(role="embed"), input_scale=layout.width**-0.5)
    return replace(layout, site=Site(role=_GEMMA_SCOPE_ROLES[parts[1]], block=int(parts[2])))


def _is_ones(value: Stored) -> bool:
    return bool((Reader().whole(value) == 1).all())


def _misfits(layout: SaeLayout, config: Json) -> list[str]:
    if len(layout.encoder.shape) != 2 or not layout.encoder.stored.spec.numel:
        return [f"{layout.encoder.stored.name} has the shape {list(layout.encoder.shape)}, and is no matrix."]
    features, width = layout.encoder.shape
    shapes: dict[Stored | None, list[tuple[int, ...]]] = {
        layout.decoder.stored: [(width, features) if layout.decoder.transposed else (features, width)],
        layout.decoder_bias: [(width,)],
        **{vector: [(features,)] for vector in (layout.bias, layout.gate_bias, layout.log_gain)},
        layout.threshold: [(features,), (), (1,)],
    }
    size = f"{features:,} features of width {width:,}"
    problems = [
        f"{value.name} has the shape {list(value.spec.shape)}; {size} need {list(allowed[0])}."
        for value, allowed in shapes.items()
        if value and value.spec.shape not in allowed
    ]
    problems += [f"{value.name} holds {value.spec.dtype}." for value in layout.stored if not value.spec.is_float]
    settings = config.get("trainer") or config
    stated = {"d_in": width, "activation_dim": width, "d_sae": features, "dict_size": features, "num_latents": features}
    problems += [
        f"Its config has {key} {settings[key]}; its tensors have {size}."
        for key, actual in stated.items()
        if settings.get(key) and settings[key] != actual
    ]
    if layout.architecture in ("topk", "abstopk", "groupmax"):
        fits = type(layout.k) is int and 0 < layout.k <= features
        if not fits or (layout.architecture == "groupmax" and features % (layout.k or 1)):
            problems.append(f"Its k is {layout.k}, which does not suit a {layout.architecture} over {size}.")
    return problems
