"""The three forms of a diffusion model: a diffusers pipeline, one component's folder, and a single file."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.components import is_index, is_shard
from regraft.formats.jsonfiles import Json, dump_json
from regraft.tensors.names import in_component, split_component
from regraft.tensors.spec import Spec

MODEL_INDEX = "model_index.json"
COMPONENT_WEIGHTS = "diffusion_pytorch_model"
_WEIGHTS = re.compile(rf"({COMPONENT_WEIGHTS}|model|pytorch_model)(\.\w+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?")
_SHARD = re.compile(r"(?P<stem>[^.]+?)(?P<variant>\.\w+)?-\d+-of-\d+(?P<late>\.\w+)?\.safetensors")
# Only a denoiser embeds a time step.
_TIME_STEP = re.compile(r"(^|\.)(time_embed\w*|time_in|time_text_embed|t_embedder|timestep_embed\w*|tmlp)\.")
IN_BUNDLE = "model.diffusion_model."
_AROUND_DENOISER = (IN_BUNDLE, "diffusion_model.", "net.")
_OF_DIFFUSERS = ("down_blocks", "time_text_embed", "single_transformer_blocks")
_BUNDLED_ENCODERS = {
    "cond_stage_model.transformer.": "text_encoder",
    "cond_stage_model.model.": "text_encoder",
    "conditioner.embedders.0.transformer.": "text_encoder",
    "conditioner.embedders.0.model.": "text_encoder_2",
    "conditioner.embedders.1.model.": "text_encoder_2",
    "text_encoders.clip_l.transformer.": "text_encoder",
    "text_encoders.clip_g.transformer.": "text_encoder_2",
    "text_encoders.t5xxl.transformer.": "text_encoder_3",
}
_OTHER_BUNDLED = ("first_stage_model.", "vae.", "model_ema.", "conditioner.", "cond_stage_model.", "text_encoders.")
_OF_THE_OLD_WEIGHTS = re.compile(r"modelspec\.hash|sshs_\w*hash|_quantization_metadata")

Duty = Literal["denoiser", "clip", "second clip", "t5", "other"]


class Network(NamedTuple):
    """One of the networks in a diffusion model."""

    name: str
    """The folder that diffusers would keep it in."""
    duty: Duty
    prefix: str
    """What the names of its tensors start with."""
    is_original: bool = False
    """Whether its tensors have its authors' names, and not those of diffusers or transformers."""

    def holds(self, tensor: str) -> bool:
        return tensor.startswith(self.prefix) and bool(self.prefix or not tensor.startswith(_OTHER_BUNDLED))


def is_diffusion(checkpoint: Checkpoint) -> bool:
    return bool(networks_of(checkpoint))


def networks_of(checkpoint: Checkpoint) -> tuple[Network, ...]:
    """None, unless it is a diffusion model."""
    config, names = checkpoint.config, checkpoint.root_tensors
    if MODEL_INDEX in checkpoint.files and not names:
        return tuple(_in_pipeline(checkpoint))
    if name := _denoiser_kind(config):
        return (Network(name, "denoiser", ""),)
    # A single file may lie beside a config, such as that of its authors' own class.
    if {"model_type", "architectures"}.isdisjoint(config) and any(map(_TIME_STEP.search, names)):
        return tuple(_in_single_file(names))
    return (Network(str(config.get("_class_name")), "other", ""),) if "_diffusers_version" in config else ()


def denoiser_of(networks: Iterable[Network]) -> Network | None:
    return next((network for network in networks if network.duty == "denoiser"), None)


def network_config(checkpoint: Checkpoint, network: Network) -> Json:
    """diffusers' config for a denoiser. A single file has none."""
    if not checkpoint.root_tensors:
        return checkpoint.json(f"{network.name}/{sidefiles.CONFIG}")
    return checkpoint.config if _denoiser_kind(checkpoint.config) else {}


def with_network_config(checkpoint: Checkpoint, network: Network, config: Json) -> Checkpoint:
    file = sidefiles.CONFIG if checkpoint.root_tensors else f"{network.name}/{sidefiles.CONFIG}"
    return replace(checkpoint, files={**checkpoint.files, file: dump_json(config)})


def pipeline_entries(names: Collection[str], model_index: Json) -> dict[str, str]:
    """Each listed component's weights file or index, by a name that is the same for every variant of it."""
    entries = {}
    for folder in model_index:
        inside = [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]
        if entry := best_variant(inside):
            stem = COMPONENT_WEIGHTS if entry.startswith(COMPONENT_WEIGHTS) else "model"
            entries[f"{folder}/{stem}.safetensors"] = f"{folder}/{entry}"
    return entries


def best_variant(names: Collection[str]) -> str | None:
    """safetensors before a pickle, and the plain weights before a variant such as `fp16`."""

    def preference(name: str) -> tuple[bool, int, str]:
        return ".safetensors" not in name, name.count(".") - (2 if is_index(name) else 0), name

    return min(filter(_WEIGHTS.fullmatch, names), key=preference, default=None)


def as_safetensors(file: str) -> str:
    """A weights file's name in an output. A pickle is never written where a loader takes safetensors."""
    path = PurePosixPath(file)
    return str(path.with_name(re.sub("^pytorch_model", "model", path.name)).with_suffix(".safetensors"))


def indexes_of(weights: Mapping[str, Mapping[str, Spec]]) -> dict[str, bytes]:
    """The index of each set of shards among these files, under the name that its variant has."""
    sets: dict[str, list[PurePosixPath]] = {}
    for path in map(PurePosixPath, filter(is_shard, weights)):
        if shard := _SHARD.fullmatch(path.name):
            index = f"{shard['stem']}.safetensors.index{shard['variant'] or shard['late'] or ''}.json"
            sets.setdefault(str(path.with_name(index)), []).append(path)
    return {
        index: dump_json(
            {
                "metadata": {"total_size": sum(spec.nbytes for path in paths for spec in weights[str(path)].values())},
                "weight_map": {name: path.name for path in paths for name in weights[str(path)]},
            }
        )
        for index, paths in sets.items()
    }


def still_true(metadata: Mapping[str, str]) -> dict[str, str]:
    """A header's metadata without the hashes of the weights that it came with, or how those were quantized."""
    return {key: text for key, text in metadata.items() if not _OF_THE_OLD_WEIGHTS.match(key)}


def _denoiser_kind(config: Json) -> str | None:
    kind = str(config.get("_class_name")) if "_diffusers_version" in config else ""
    return "unet" if "UNet" in kind else "transformer" if re.search("Transformer|(DiT|UVit)2DModel", kind) else None


def _in_pipeline(checkpoint: Checkpoint) -> Iterator[Network]:
    members: dict[str, list[str]] = {}
    for component, name in map(split_component, checkpoint.tensors):
        members.setdefault(str(component), []).append(name)
    for component, names in members.items():
        folder = component.partition("/")[0]
        duty = "denoiser" if folder in ("unet", "transformer") else _encoder_duty(folder, names)
        yield Network(folder, duty, in_component(component, ""))


def _in_single_file(names: Collection[str]) -> Iterator[Network]:
    prefix = next((start for start in _AROUND_DENOISER if any(name.startswith(start) for name in names)), "")
    tops = {name.removeprefix(prefix).partition(".")[0] for name in names if name.startswith(prefix)}
    kind = "unet" if tops & {"input_blocks", "down_blocks"} else "transformer"
    yield Network(kind, "denoiser", prefix, is_original=tops.isdisjoint(_OF_DIFFUSERS))
    for start, folder in _BUNDLED_ENCODERS.items():
        if inside := [name.removeprefix(start) for name in names if name.startswith(start)]:
            yield Network(folder, _encoder_duty(folder, inside), start, is_original=start.endswith(".model."))


def _encoder_duty(folder: str, names: Collection[str]) -> Duty:
    if not folder.startswith("text_encoder"):
        return "other"
    if any(name.startswith("encoder.block.") for name in names):
        return "t5"
    return "clip" if folder == "text_encoder" else "second clip"
