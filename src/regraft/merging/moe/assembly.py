"""The mixture's class and config, and its tensors under the names and in the layout in which that class saves them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import TIE_FLAG
from regraft.engine.job import seed_for
from regraft.errors import RegraftError, refuse_if
from regraft.formats.jsonfiles import Json
from regraft.merging.moe.recipe import TO_TRAIN, Expert, MoeRecipe
from regraft.models.architecture import Architecture
from regraft.models.configs import NoClass
from regraft.models.view import ModelView
from regraft.tensors.derived import Joined, cast, rounded
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Tiled, Value
from regraft.workspace import Workspace

IN_MLP = re.compile(r"(?P<mlp>.*\.layers\.\d+\.mlp)\.(?P<rest>.+)")
_SILENT_WIDTH = 256  # Any width would do for an expert of zeros, but runtimes split and quantize in such blocks.
_NEARLY_ZERO = 2.0**-20  # llama.cpp takes a shared gate's sigmoid as silu(x) / x, which is NaN at 0. fp16 holds this.
_LARGEST_LOGIT = 3e4  # fp16 holds twice this.


class MoeFamily(NamedTuple):
    name: str
    """It is the family's name in a recipe."""
    class_name: str
    model_type: str
    dense_types: tuple[str, ...]
    has_shared_expert: bool = False
    normalises: bool = True
    """Whether every runtime scales the chosen experts' weights to a sum of 1. For Qwen2-MoE, llama.cpp never does."""


_FAMILIES = (
    MoeFamily("Mixtral", "MixtralForCausalLM", "mixtral", ("llama", "mistral")),
    MoeFamily(
        "Qwen MoE",
        "Qwen2MoeForCausalLM",
        "qwen2_moe",
        ("qwen2", "llama", "mistral"),
        has_shared_expert=True,
        normalises=False,
    ),
    MoeFamily("Qwen3 MoE", "Qwen3MoeForCausalLM", "qwen3_moe", ("qwen3",)),
)


@dataclass(frozen=True)
class Perturbed(Tiled):
    """(weight + noise_scale · N(0, 1)) · scale, in fp32 and rounded once."""

    name: str
    weight: Value
    noise_scale: float
    scale: float
    seed: int

    @property
    def tile(self) -> int:
        return self.spec.block_size

    @property
    def segment(self) -> int:
        return self.tile  # Each block has its own seed, so that no way of reading changes the noise.

    def compute(self, reader: Reader, span: range) -> Tensor:
        values = self.weight.read(reader, span).cpu().float()
        if self.noise_scale:
            generator = torch.Generator().manual_seed(seed_for(self.seed, f"{self.name} {span.start}"))
            values = values + self.noise_scale * torch.randn(len(span), dtype=torch.float32, generator=generator)
        return rounded(values * self.scale, self.spec.torch_dtype, self.name)


@dataclass(frozen=True)
class Filled(Value):
    number: float = 0.0

    def read(self, reader: Reader, span: range) -> Tensor:
        return torch.full((len(span),), self.number, dtype=self.spec.torch_dtype)


@dataclass(frozen=True)
class Mixture:
    architecture: Architecture
    files: Checkpoint
    """It has the side files, and the base's tensors that are no part of its class."""
    parameters: Mapping[str, Value]
    """They go by their names in memory, without tied aliases."""
    dtype: str
    needs_decisive_routers: bool
    """Whether whatever weight a router gives to the experts that it does not choose is lost."""

    @property
    def mlps(self) -> list[str]:
        return [name.removesuffix(".gate.weight") for name in self.parameters if name.endswith(".mlp.gate.weight")]

    def decisive(self, mlp: str, router: Tensor) -> Tensor:
        """A router that makes the same choices, and loses no weight to the experts that it does not choose."""
        if not self.needs_decisive_routers:
            return router
        gains = Reader().whole(self.parameters[f"{mlp.removesuffix('mlp')}post_attention_layernorm.weight"]).float()
        bound = (router.cpu() * gains).norm(dim=1).max() * len(gains) ** 0.5  # Of its logits, behind an RMS norm.
        largest = max(float(bound), float(router.abs().max()))
        return router * (_LARGEST_LOGIT / largest) if largest else router

    def with_parameters(self, values: Mapping[str, Value]) -> "Mixture":
        return replace(self, parameters={**self.parameters, **values})

    @property
    def checkpoint(self) -> Checkpoint:
        groups = self.architecture.saved_groups({name: value.spec for name, value in self.parameters.items()})
        tensors = {key: value for group in groups for key, value in group.store(self.parameters).items()}
        tensors |= self.files.tensors
        return replace(self.files, tensors=wording.in_natural_order(tensors))


def choose_family(recipe: MoeRecipe, base: Checkpoint) -> MoeFamily:
    """`architecture` may be the start of a family's name or of its class's, as in mergekit."""
    kind = base.config.get("model_type")
    if not (families := [family for family in _FAMILIES if kind in family.dense_types]):
        known = sorted({kind for family in _FAMILIES for kind in family.dense_types})
        raise RegraftError(
            f"{base.label} is a {kind or 'model without a model_type'}, and transformers has no mixture of experts "
            f"with the same layers. The base must be one of {', '.join(known)}."
        )
    if wanted := recipe.architecture:
        offered = " or ".join(family.name for family in families)
        families = [
            family
            for family in families
            if any(
                name.lower().startswith(wanted.lower()) for name in (family.name, family.class_name, family.model_type)
            )
        ]
        if not families:
            raise RegraftError(f"regraft does not make a {wanted} from a {kind}. Set architecture to {offered}.")
    if recipe.shared and not any(family.has_shared_expert for family in families):
        raise RegraftError(f"A {families[0].class_name} has no shared expert. Take shared_experts out of the recipe.")
    return next(family for family in families if family.has_shared_expert or not recipe.shared)


def assemble(
    work: Workspace, recipe: MoeRecipe, family: MoeFamily, dense: ModelView, experts: Sequence[ModelView]
) -> Mixture:
    """Put the experts' MLPs into a dense model, and in its dtype. The routers are zero."""
    dtype = dense.checkpoint.dtype
    base, summary = dense.checkpoint, f"{dense.checkpoint.label} cannot become a {family.class_name}"
    base = base.with_config(_config(work, recipe, family, base))
    try:
        architecture = work.classes.build(base, family.class_name)
    except NoClass as reason:
        raise RegraftError(f"{summary}: {reason}") from None
    config = architecture.model.config.to_diff_dict() | {"dtype": dtype}
    config.pop("_name_or_path", None)
    refuse_if(_misfits(architecture, dense), summary)

    # A router that is to be trained must stay soft. It starts near even, so its experts make up for the others' share.
    loses_weight = not family.normalises and recipe.experts_per_token < len(recipe.routed)
    is_soft = loses_weight and recipe.gate_mode == TO_TRAIN
    gain = len(recipe.routed) / recipe.experts_per_token if is_soft else 1.0
    parameters: dict[str, Value] = {}
    for name, shape in architecture.shapes.items():
        spec = Spec(dtype, shape)
        if match := IN_MLP.fullmatch(name):
            parameters[name] = _of_mlp(match["mlp"], match["rest"], spec, recipe, experts, work.seed, gain)
        elif name not in dense.tensors:  # Qwen has biases where Llama has none.
            parameters[name] = Filled(spec)
        elif name not in dense.ties or not config.get(TIE_FLAG):
            parameters[name] = dense.tensors[name]
    files = replace(base.with_config(config), tensors=dense.extra)
    return Mixture(architecture, files, parameters, dtype, loses_weight and not is_soft)


def _of_mlp(
    mlp: str, rest: str, spec: Spec, recipe: MoeRecipe, views: Sequence[ModelView], seed: int, gain: float
) -> Value:
    # A shared expert's gate that stays at zero lets half through.
    gains = [gain] * len(recipe.routed) + [1 if len(recipe.gated) > len(recipe.routed) else 2]

    def weight(number: int, expert: Expert, projection: str) -> Value:
        value, name = views[number].tensors[f"{mlp}.{projection}.weight"], f"{mlp}.{projection} of expert {number}"
        scale = expert.residual_scale * gains[number] if projection == "down_proj" else 1.0
        if expert.noise_scale or scale != 1:
            return Perturbed(value.spec.as_dtype(spec.dtype), name, value, expert.noise_scale, scale, seed)
        return cast(value, spec.dtype, name)

    match rest.split("."):
        case ["experts", stack]:
            projections = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
            parts = (weight(*pair, projection) for pair in enumerate(recipe.routed) for projection in projections)
            return Joined(spec, tuple(parts))
        case ["shared_expert", projection, "weight"] if recipe.shared:
            return weight(len(recipe.routed), recipe.shared, projection)
        case ["shared_expert_gate", "weight"]:
            return Filled(spec, _NEARLY_ZERO)
    return Filled(spec)


def _config(work: Workspace, recipe: MoeRecipe, family: MoeFamily, base: Checkpoint) -> Json:
    """Take every field that the two classes share from the dense model, defaults included, since those differ."""
    dense = work.classes.normalised(base)
    known = work.classes.normalised(base.with_config({"model_type": family.model_type}))
    config = {field: value for field, value in dense.items() if field in known or field == "head_dim"}
    width, window = dense["intermediate_size"], dense.get("sliding_window")
    kinds = (
        dense.get("layer_types") or ["sliding_attention" if window else "full_attention"] * dense["num_hidden_layers"]
    )
    if len(set(kinds)) > 1 and "layer_types" not in known:
        raise RegraftError(
            f"Only some layers of {base.label} have a sliding window, which a {family.class_name} cannot express."
        )
    slides = "sliding_attention" in kinds
    fields = {
        "num_local_experts": len(recipe.routed),
        "num_experts": len(recipe.routed),
        "num_experts_per_tok": recipe.experts_per_token,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width if recipe.shared else min(width, _SILENT_WIDTH),
        "norm_topk_prob": family.normalises,
        "layer_types": kinds,
        "use_sliding_window": slides,
        "sliding_window": window if slides else None,
    }
    config |= {field: value for field, value in fields.items() if field in known}
    if not family.normalises:  # llama.cpp also needs a Qwen2-MoE to store its head.
        config[TIE_FLAG] = False
    return config | {"model_type": family.model_type, "architectures": [family.class_name]}


def _misfits(architecture: Architecture, dense: ModelView) -> Iterator[str]:
    shapes = dense.architecture.shapes
    in_mlps = [name for name in shapes if IN_MLP.fullmatch(name) and name.endswith(".weight")]
    if unplaced := [name for name in shapes if name not in architecture.shapes and name not in in_mlps]:
        yield f"That class has no place for {wording.listing(unplaced, 3)}."
    needed = (name for name in architecture.shapes if not (IN_MLP.fullmatch(name) or name.endswith("_proj.bias")))
    if missing := [name for name in needed if name not in dense.tensors]:
        yield f"It lacks {wording.listing(missing, 3)}. The base must be a causal language model."
