"""The vision towers that regraft writes as llama.cpp's mmproj files: their settings, names and layouts.

A tower's fields are those of its `vision_config`, with the defaults of its transformers class.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import AliasChoices, Field

from regraft.formats.gguf.families import PositiveFloat, Size
from regraft.formats.gguf.families.modules import interleaved, whole
from regraft.formats.gguf.file import ARCHITECTURE, Metadata
from regraft.formats.gguf.routes import Function, Route, Shape, order
from regraft.formats.jsonfiles import Json, validated
from regraft.results import Record

Routes = dict[str, Route]
Colours = Annotated[list[float], Field(min_length=3, max_length=3)] | float

PATCHES = "v.patch_embd.weight"
ROW_BREAK = "v.token_embd.img_break"
_ALIASES = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")
# llama.cpp has only the tanh form of GELU, and takes the quick one where a file names none.
_ACTIVATIONS: dict[str, Metadata] = {"quick_gelu": {}}
_ACTIVATIONS |= {name: {"clip.use_gelu": True} for name in ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")}
_ACTIVATIONS |= {name: {"clip.use_silu": True} for name in ("silu", "swish")}
_GATED_MLP = {f"ffn_{x}": f"{x}_proj" for x in ("gate", "up", "down")}
_ATTENTION = {f"attn_{x}": f"{x}_proj" for x in "qkv"} | {"attn_out": "o_proj"}
# Early files of these types have two names the wrong way round, which llama.cpp also assumes where both are square.
_ONCE_MISNAMED = ("qwen2vl_merger", "qwen2.5vl_merger", "gemma3")
_SWAPPED = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}


class Pixels(Record):
    """How an image processor turns bytes into the tower's inputs."""

    image_mean: Colours
    image_std: Colours
    do_normalize: bool = True
    rescale_factor: PositiveFloat = 1 / 255

    @property
    def fields(self) -> Metadata:
        """llama.cpp always divides by 255, and then normalizes."""
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        return {
            f"clip.vision.image_{key}": (np.broadcast_to(value, 3) / (255 * self.rescale_factor)).astype(np.float32)
            for key, value in {"mean": mean, "std": std}.items()
        }


_HALVES = Pixels(image_mean=0.5, image_std=0.5)
_CLIP = Pixels(image_mean=[0.48145466, 0.4578275, 0.40821073], image_std=[0.26862954, 0.26130258, 0.27577711])


class Tower(Record, ABC):
    projector_type: ClassVar[str]
    parts: ClassVar[tuple[str, ...]]
    """What the names of its tensors start with."""
    unused: ClassVar[tuple[str, ...]] = ()
    """Likewise, for those that a checkpoint may hold and the model never runs."""
    pixels: ClassVar[Pixels]
    """As the family is released."""
    fixed: ClassVar[Json] = {}
    """Config fields for which llama.cpp has only this value."""
    row_break: ClassVar[str | None] = None
    """The token whose embedding ends each row of an image."""

    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    patch_size: Size
    hidden_act: str
    layer_norm_eps: PositiveFloat = 1e-6

    @classmethod
    def of(cls, config: Json, label: str) -> Self:
        return validated(cls, _settings(config), f"The vision_config of {label}")

    @abstractmethod
    def routes(self, text_width: int) -> Routes:
        """Their sources are named as `plain_name` gives them."""

    @abstractmethod
    def own_keys(self) -> Metadata:
        """Those under `clip.vision` that not every tower has."""

    def fields(self, text_width: int) -> Metadata:
        keys = {
            "patch_size": self.patch_size,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "block_count": self.num_hidden_layers,
            "projection_dim": text_width,
            "attention.head_count": self.num_attention_heads,
            "attention.layer_norm_epsilon": self.layer_norm_eps,
        }
        return {
            ARCHITECTURE: "clip",
            "general.type": "mmproj",
            "clip.has_vision_encoder": True,
            "clip.projector_type": self.projector_type,
            **_ACTIVATIONS[self.hidden_act],
            **{f"clip.vision.{key}": value for key, value in (keys | self.own_keys()).items()},
        }

    def inexpressible(self, config: Json) -> Iterator[str]:
        """Each setting with which llama.cpp would compute something else."""
        stated = _settings(config)
        for key, value in self.fixed.items():
            if stated.get(key, value) != value:
                yield f"its {key} is {stated[key]!r}, and llama.cpp always takes {value!r}"
        if self.hidden_act not in _ACTIVATIONS:
            yield f"llama.cpp has no {self.hidden_act} activation"
        if self.hidden_size % (2 * self.num_attention_heads):
            yield "its heads do not have one even size"

    @property
    def kernel(self) -> Shape:
        """The shape of the convolution that embeds a patch."""
        return self.hidden_size, 3, self.patch_size, self.patch_size

    def _layers(self, stack: str, modules: Mapping[str, str], *, bias: bool = False) -> Routes:
        width, inner = self.hidden_size, self.intermediate_size
        shapes: dict[str, Shape] = dict.fromkeys(_ATTENTION, (width, width)) | {"attn_qkv": (3 * width, width)}
        shapes |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
        shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (width // self.num_attention_heads,))
        if width == inner and self.projector_type in _ONCE_MISNAMED:
            modules = {_SWAPPED.get(kind, kind): module for kind, module in modules.items()}
        routes: Routes = {}
        for layer in range(self.num_hidden_layers):
            for kind, module in modules.items():
                routes |= _module(
                    f"v.blk.{layer}.{kind}", f"{stack}.{layer}.{module}", shapes.get(kind, (width,)), bias
                )
        return routes


class _Qwen(Tower):
    parts = ("visual.",)
    fixed: ClassVar[Json] = {"spatial_merge_size": 2, "temporal_patch_size": 2, "rope_theta": 10_000}

    num_hidden_layers: Size = Field(32, validation_alias=AliasChoices("depth", "num_hidden_layers"))
    num_attention_heads: Size = Field(16, validation_alias=AliasChoices("num_heads", "num_attention_heads"))

    def _patches(self) -> Routes:
        """The kernel spans two frames, and llama.cpp has a convolution for each."""
        width, colours, side, _ = self.kernel
        source = {"visual.patch_embed.proj.weight": (width, colours, 2, side, side)}
        rows = np.arange(width * colours * 2 * side).reshape(-1, 2, side)
        names = PATCHES, f"{PATCHES}.1"
        return {
            name: Route(source, self.kernel, rows=order(rows[:, frame].ravel())) for frame, name in enumerate(names)
        }

    def _merger(self, names: tuple[str, str], modules: tuple[str, str], text_width: int) -> Routes:
        merged = 4 * self.hidden_size
        first = _module(names[0], modules[0], (merged, merged), bias=True)
        return first | _module(names[1], modules[1], (text_width, merged), bias=True)


class _Qwen2(_Qwen):
    pixels = _CLIP

    patch_size: Size = 14

    def own_keys(self) -> Metadata:
        return {"image_size": 40 * self.patch_size}  # Images have any size, and llama.cpp only wants some number.

    def _routes(self, mlp: Mapping[str, str], text_width: int, *, norm_bias: bool) -> Routes:
        width = self.hidden_size
        routes = self._patches() | self._layers("visual.blocks", {"ln1": "norm1", "ln2": "norm2"}, bias=norm_bias)
        routes |= self._layers("visual.blocks", {"attn_out": "attn.proj"} | _inside("mlp", mlp), bias=True)
        for name, fused in self._layers("visual.blocks", {"attn_qkv": "attn.qkv"}, bias=True).items():
            for part, rows in zip("qkv", np.arange(3 * width).reshape(3, width), strict=True):
                routes[name.replace("qkv", part)] = Route(fused.sources, (width, *fused.shape[1:]), rows=order(rows))
        routes |= _module("v.post_ln", "visual.merger.ln_q", (width,), norm_bias)
        return routes | self._merger(("mm.0", "mm.2"), ("visual.merger.mlp.0", "visual.merger.mlp.2"), text_width)


class Qwen2Vl(_Qwen2):
    projector_type = "qwen2vl_merger"

    hidden_size: Size = Field(1280, validation_alias="embed_dim")
    hidden_act: str = "quick_gelu"

    @classmethod
    def of(cls, config: Json, label: str) -> Self:
        stated = {"embed_dim": 1280, "mlp_ratio": 4} | _settings(config)
        is_whole = all(isinstance(stated[key], int | float) for key in ("embed_dim", "mlp_ratio"))
        inner = int(stated["embed_dim"] * stated["mlp_ratio"]) if is_whole else None
        return super().of({"vision_config": stated | {"intermediate_size": inner}}, label)

    def routes(self, text_width: int) -> Routes:
        return self._routes({"ffn_up": "fc1", "ffn_down": "fc2"}, text_width, norm_bias=True)


class Qwen25Vl(_Qwen2):
    projector_type = "qwen2.5vl_merger"
    fixed: ClassVar[Json] = _Qwen.fixed | {"window_size": 112}

    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    hidden_act: str = "silu"
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    def routes(self, text_width: int) -> Routes:
        return self._routes(_GATED_MLP, text_width, norm_bias=False)

    def own_keys(self) -> Metadata:
        return super().own_keys() | {"n_wa_pattern": self._period}

    def inexpressible(self, config: Json) -> Iterator[str]:
        yield from super().inexpressible(config)
        layers = range(self.num_hidden_layers)
        if any((layer in self.fullatt_block_indexes) != ((layer + 1) % self._period == 0) for layer in layers):
            yield "its fullatt_block_indexes do not repeat with one period, which is all that llama.cpp can state"

    @property
    def _period(self) -> int:
        return min((layer for layer in self.fullatt_block_indexes if layer >= 0), default=self.num_hidden_layers) + 1


class Qwen35(_Qwen):
    projector_type = "qwen3vl_merger"
    pixels = _HALVES

    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: Size = Field(27, validation_alias=AliasChoices("depth", "num_hidden_layers"))
    patch_size: Size = 16
    hidden_act: str = "gelu_pytorch_tanh"
    num_position_embeddings: Size = 2304

    def routes(self, text_width: int) -> Routes:
        width = self.hidden_size
        layer = {"ln1": "norm1", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
        layer |= {"ln2": "norm2", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
        return {
            **self._patches(),
            "v.patch_embd.bias": whole("visual.patch_embed.proj.bias", width),
            **_module("v.position_embd", "visual.pos_embed", (self.num_position_embeddings, width)),
            **self._layers("visual.blocks", layer, bias=True),
            **_module("v.post_ln", "visual.merger.norm", (width,), bias=True),
            **self._merger(("mm.0", "mm.2"), ("visual.merger.linear_fc1", "visual.merger.linear_fc2"), text_width),
        }

    def own_keys(self) -> Metadata:
        return {"image_size": math.isqrt(self.num_position_embeddings) * self.patch_size, "spatial_merge_size": 2}


class Qwen3Vl(Qwen35):
    """Some layers have a merger of their own, whose output is added to an early layer of the language model."""

    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)

    def routes(self, text_width: int) -> Routes:
        routes = super().routes(text_width)
        for index, layer in enumerate(self.deepstack_visual_indexes):
            name, module = f"v.deepstack.{layer}", f"visual.deepstack_merger_list.{index}"
            routes |= _module(f"{name}.norm", f"{module}.norm", (4 * self.hidden_size,), bias=True)
            names, modules = (f"{name}.fc1", f"{name}.fc2"), (f"{module}.linear_fc1", f"{module}.linear_fc2")
            routes |= self._merger(names, modules, text_width)
        return routes

    def own_keys(self) -> Metadata:
        is_listed = np.isin(np.arange(self.num_hidden_layers), self.deepstack_visual_indexes)
        return super().own_keys() | {"is_deepstack_layers": is_listed}

    def inexpressible(self, config: Json) -> Iterator[str]:
        yield from super().inexpressible(config)
        if self.own_keys()["is_deepstack_layers"].sum() != len(self.deepstack_visual_indexes):
            yield "its deepstack_visual_indexes name a layer twice, or one that it lacks"


class Gemma3(Tower):
    projector_type = "gemma3"
    parts = ("vision_tower.", "multi_modal_projector.")
    unused = ("vision_tower.head.",)
    pixels = _HALVES

    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    patch_size: Size = 16
    hidden_act: str = "gelu_pytorch_tanh"
    image_size: Size = 224
    mm_tokens_per_image: Size = 256

    def routes(self, text_width: int) -> Routes:
        width, embeddings = self.hidden_size, "vision_tower.embeddings"
        layer = {"ln1": "layer_norm1"} | _inside("self_attn", _ATTENTION | {"attn_out": "out_proj"})
        layer |= {"ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
        norm = "multi_modal_projector.mm_soft_emb_norm.weight"
        projection = "multi_modal_projector.mm_input_projection_weight"
        return {
            **_module("v.patch_embd", f"{embeddings}.patch_embedding", self.kernel, bias=True),
            **_module("v.position_embd", f"{embeddings}.position_embedding", (self._side**2, width)),
            **self._layers("vision_tower.encoder.layers", layer, bias=True),
            **_module("v.post_ln", "vision_tower.post_layernorm", (width,), bias=True),
            "mm.soft_emb_norm.weight": whole(norm, width, function=Function.PLUS_ONE),
            "mm.input_projection.weight": whole(projection, width, text_width),
        }

    def own_keys(self) -> Metadata:
        pooled = self._side // math.isqrt(self.mm_tokens_per_image)
        return {"image_size": self.image_size, "projector.scale_factor": pooled}

    @property
    def _side(self) -> int:
        return self.image_size // self.patch_size


class Gemma4(Tower):
    projector_type = "gemma4v"
    parts = ("vision_tower.", "embed_vision.")
    pixels = Pixels(image_mean=0.0, image_std=1.0, do_normalize=False)
    fixed: ClassVar[Json] = {"rope_theta": 100}

    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    patch_size: Size = 16
    hidden_act: str = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    layer_norm_eps: PositiveFloat = Field(1e-6, validation_alias="rms_norm_eps")
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    pooling_kernel_size: Size = 3
    position_embedding_size: Size = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False

    def routes(self, text_width: int) -> Routes:
        width, stack, embedder = self.hidden_size, "vision_tower.encoder.layers", "vision_tower.patch_embedder"
        norms = {"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"}
        norms |= {"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"}
        norms |= {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
        colours_first = np.arange(3 * self.patch_size**2).reshape(-1, 3).T.ravel()
        flat, positions = (width, len(colours_first)), (2, self.position_embedding_size, width)
        routes = {
            PATCHES: whole(f"{embedder}.input_proj.weight", *flat, columns=order(colours_first)),
            "v.position_embd.weight": whole(f"{embedder}.position_embedding_table", *positions),
            **self._layers(stack, norms),
            **_module("mm.input_projection", "embed_vision.embedding_projection", (text_width, width)),
        }
        bounds = ("input_min", "input_max", "output_min", "output_max") if self.use_clipped_linears else ()
        for name, route in self._layers(stack, _inside("self_attn", _ATTENTION) | _inside("mlp", _GATED_MLP)).items():
            name, module = (weight.removesuffix(".weight") for weight in (name, *route.sources))
            routes |= _module(name, f"{module}.linear", route.shape)
            routes |= {f"{name}.{bound}": Route({f"{module}.{bound}": ()}, (1,)) for bound in bounds}
        for name in ("std_bias", "std_scale") if self.standardize else ():
            routes[f"v.{name}"] = whole(f"vision_tower.{name}", width)
        return routes

    def own_keys(self) -> Metadata:
        return {"image_size": 14 * self.patch_size, "projector.scale_factor": self.pooling_kernel_size}

    def inexpressible(self, config: Json) -> Iterator[str]:
        yield from super().inexpressible(config)
        if {self.num_attention_heads, self.num_key_value_heads} != {self.hidden_size / self.head_dim}:
            yield "its queries and keys are not as wide as its layers, which llama.cpp takes them to be"


class Mistral3(Tower):
    projector_type = "pixtral"
    parts = ("vision_tower.", "multi_modal_projector.")
    pixels = _CLIP
    fixed: ClassVar[Json] = {"rope_theta": 10_000, "vision_feature_layer": -1, "projector_hidden_act": "gelu"}
    row_break = "[IMG_BREAK]"

    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 16
    patch_size: Size = 16
    hidden_act: str = "gelu"
    layer_norm_eps: PositiveFloat = 1e-5
    image_size: Size = 1024
    spatial_merge_size: Size = 2
    multimodal_projector_bias: bool = False

    def routes(self, text_width: int) -> Routes:
        width, projector, bias = self.hidden_size, "multi_modal_projector", self.multimodal_projector_bias
        layer = {"ln1": "attention_norm", "ln2": "ffn_norm"}
        layer |= _inside("attention", _ATTENTION) | _inside("feed_forward", _GATED_MLP)
        merged = (width, width * self.spatial_merge_size**2)
        routes = {
            **_module("v.patch_embd", "vision_tower.patch_conv", self.kernel),
            **_module("v.pre_ln", "vision_tower.ln_pre", (width,)),
            **self._layers("vision_tower.transformer.layers", layer),
            **_module("mm.input_norm", f"{projector}.norm", (width,)),
            **_module("mm.patch_merger", f"{projector}.patch_merger.merging_layer", merged),
            **_module("mm.1", f"{projector}.linear_1", (text_width, width), bias),
            **_module("mm.2", f"{projector}.linear_2", (text_width, text_width), bias),
        }
        rows = interleaved(self.num_attention_heads, width // self.num_attention_heads)
        rotated = (name for name in routes if name.endswith(("attn_q.weight", "attn_k.weight")))
        return routes | {name: Route(routes[name].sources, (width, width), rows=rows) for name in rotated}

    def own_keys(self) -> Metadata:
        return {"image_size": self.image_size, "spatial_merge_size": self.spatial_merge_size}


TOWERS: dict[str, type[Tower]] = {
    "qwen2_vl": Qwen2Vl,
    "qwen2_5_vl": Qwen25Vl,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "mistral3": Mistral3,
}
"""By the `model_type` of the whole model."""


def plain_name(name: str) -> str:
    """A tensor's name without the parts that depend on the version of transformers that saved it."""
    return _ALIASES.sub("", name)


def _settings(config: Json) -> dict[str, Any]:
    """The tower's section, with its RoPE's settings and those of the projector, which are at the config's top."""
    section = config["vision_config"]
    rope = section.get("rope_parameters")
    beside = ("mm_tokens_per_image", "spatial_merge_size", "multimodal_projector_bias", "projector_hidden_act")
    stated = {key: config.get(key) for key in (*beside, "vision_feature_layer")} | section
    return {
        key: value for key, value in (stated | (rope if isinstance(rope, dict) else {})).items() if value is not None
    }


def _inside(parent: str, modules: Mapping[str, str]) -> dict[str, str]:
    return {kind: f"{parent}.{module}" for kind, module in modules.items()}


def _module(name: str, module: str, shape: Shape, bias: bool = False) -> Routes:
    shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return {f"{name}.{kind}": whole(f"{module}.{kind}", *shapes[kind]) for kind in shapes}
