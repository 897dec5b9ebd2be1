"""How a diffusion model's original names become diffusers', found by passing row numbers through its converters.

The converters only rename, slice, join and transpose, so the numbers that come out say where each row went. They are
not all public; tests hold them to what diffusers' loaders do.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft import wording
from regraft.checkpoint.diffusion import IN_BUNDLE
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json
from regraft.quiet import quietly

RowNumbers = NDArray[np.int64]
_ROWS = 1 << 24
"""A probe holds its tensor's number times this, plus its row."""
_PROBE_RANK = 2
UNET_CLASS = "UNet2DConditionModel"
_LEAST_LIKENESS = 0.5
_LOADS_AS = {"Cosmos": "Anima"}
"""Anima is a Cosmos model, and only its loader renames anything."""
_Converter = Callable[[dict[str, Tensor]], Any]


class RowsOf(NamedTuple):
    """Some rows of a tensor, in the order in which another tensor has them."""

    name: str
    rows: RowNumbers
    is_transposed: bool = False
    """Whether the other has them as its columns."""


class Renaming(NamedTuple):
    tensors: dict[str, RowsOf]
    """By diffusers' names, the original tensor's rows that each consists of."""
    config: Json
    """As much of diffusers' config as its converters read."""


def renaming_of(shapes: Mapping[str, tuple[int, ...]], network: str) -> Renaming:
    """What diffusers makes of a network in a single file. Without a converter for it, that is no tensors."""
    with _diffusers() as diffusers:
        from diffusers.loaders import single_file_model, single_file_utils

        if network == "unet":
            config = _unet_config(shapes)
            convert = partial(single_file_utils.convert_ldm_unet_checkpoint, config=config)
            return Renaming(_follow(convert, shapes, IN_BUNDLE), config)
        if network != "transformer":
            encoder = SimpleNamespace(config=SimpleNamespace(hidden_size=shapes.get("ln_final.weight", (0,))[0]))
            convert = partial(single_file_utils.convert_open_clip_checkpoint, encoder, prefix=IN_BUNDLE)
            return Renaming(_follow(convert, shapes, IN_BUNDLE), {})

        # Many converters accept any file. The right one gives the names that its class has.
        best, highest = Renaming({}, {}), _LEAST_LIKENESS
        classes = single_file_model.SINGLE_FILE_LOADABLE_CLASSES
        for kind in sorted((kind for kind in classes if "Transformer" in kind), key=len):
            tensors = _follow(partial(classes[kind]["checkpoint_mapping_fn"], config={}), shapes)
            if tensors and (likeness := _likeness(tensors, getattr(diffusers, kind, None))) > highest:
                best, highest = Renaming(tensors, {"_class_name": kind}), likeness
        return best


def tensor_targets(name: str, shape: tuple[int, ...], config: Json) -> dict[str, RowsOf]:
    """What diffusers makes of one original tensor of this class. Empty where its converter wants a whole model."""
    with _diffusers() as diffusers:
        classes = diffusers.loaders.single_file_model.SINGLE_FILE_LOADABLE_CLASSES
        convert = classes.get(str(config.get("_class_name")), {}).get("checkpoint_mapping_fn")
        return _follow(partial(convert, config=config), {name: shape}) if convert else {}


def lora_targets(keys: Mapping[str, int], config: Json) -> dict[str, RowsOf]:
    """The modules that diffusers would load a LoRA into, each with the rows of the B factor that it gets.

    `keys` are those of the LoRA's file, with the number of rows for a B factor and 0 for any other tensor. A module's
    name starts with that of its network, unless the converter forgets it, and then the pipeline does not load it.
    """
    names, kind = list(keys), str(config.get("_class_name"))

    def probe(place: int, key: str) -> Tensor:
        if keys[key]:
            return _probe(place, (keys[key], 1)).repeat(1, _PROBE_RANK)
        return torch.tensor(float(_PROBE_RANK)) if key.endswith(".alpha") else torch.ones(_PROBE_RANK, 1)

    # A converter fails in its own way on names or sizes that it was not written for.
    with _diffusers() as diffusers, suppress(Exception):
        probes = {key: probe(place, key) for place, key in enumerate(names)}
        if "UNet" in kind:
            loader = diffusers.loaders.StableDiffusionXLLoraLoaderMixin
            converted = loader.lora_state_dict(probes, unet_config=SimpleNamespace(**config))[0]
        else:
            converted = _lora_loader(diffusers, kind).lora_state_dict(probes)
        if not any(".lora_B." in key for key in converted):
            converted = diffusers.utils.convert_unet_state_dict_to_peft(converted)
        ups = {key.removesuffix(".lora_B.weight"): up for key, up in converted.items() if key.endswith("lora_B.weight")}
        return {module: rows for module, up in ups.items() if (rows := _traced(up[:, :1], names))}
    return {}


def _lora_loader(diffusers: Any, kind: str) -> Any:
    """The loader of the longest family name that a class starts with, as LTX2 for LTX2Video; or else its pipeline."""
    family = kind.partition("Transformer")[0]
    family = _LOADS_AS.get(family, family)
    starts = (f"{family[:length]}LoraLoaderMixin" for length in range(len(family), 0, -1))
    name = next((name for name in starts if hasattr(diffusers.loaders, name)), None)
    return getattr(diffusers.loaders, name) if name else getattr(diffusers, f"{family}Pipeline")


@contextmanager
def _diffusers() -> Iterator[Any]:
    """Its converters log advice about files that the user did not give them."""
    try:
        import diffusers
        import diffusers.loaders.single_file_model
    except ImportError:
        raise RegraftError(
            "This needs the map between a model's original names and those of diffusers, which diffusers has. "
            "Run `pip install 'regraft[diffusion]'`."
        ) from None
    with quietly():
        yield diffusers


def _follow(convert: _Converter, shapes: Mapping[str, tuple[int, ...]], prefix: str = "") -> dict[str, RowsOf]:
    names = [name for name, shape in shapes.items() if shape]
    probes = {prefix + name: _probe(place, shapes[name]) for place, name in enumerate(names)}
    with suppress(Exception):  # As in `lora_targets`.
        traced = {key.removeprefix(prefix): _traced(tensor, names) for key, tensor in convert(probes).items()}
        return {key: rows for key, rows in traced.items() if rows}
    return {}


def _likeness(names: Collection[str], model_class: Any) -> float:
    """The share of all names that both these and the class have, whatever their layers."""
    with suppress(Exception), torch.device("meta"), torch.random.fork_rng(devices=[]):
        depths = inspect.signature(model_class.__init__).parameters.keys() & {"num_layers", "num_single_layers"}
        expected = model_class(**dict.fromkeys(depths, 2)).state_dict()
        ours, theirs = (set(map(wording.without_indexes, side)) for side in (names, expected))
        return len(ours & theirs) / len(ours | theirs)
    return 0.0


def _probe(place: int, shape: tuple[int, ...]) -> Tensor:
    # No number is 0, which a converter would take for a part that a LoRA leaves alone.
    rows = torch.arange(shape[0], dtype=torch.float64) + (place + 1) * _ROWS
    return rows.view(-1, *(1 for _ in shape[1:]))


def _traced(tensor: Any, names: list[str]) -> RowsOf | None:
    """None for a tensor that was computed, or joined from several."""
    if not (isinstance(tensor, Tensor) and tensor.ndim and tensor.numel()):
        return None
    is_transposed = len(tensor) != tensor.numel()
    if is_transposed and tensor.shape != (1, tensor.numel()):
        return None
    numbers = tensor.flatten().double().numpy()
    places, rows = np.divmod(numbers.astype(np.int64), _ROWS)
    if (numbers % 1).any() or (places != places[0]).any() or not 0 < places[0] <= len(names):
        return None
    return RowsOf(names[places[0] - 1], rows, is_transposed)


def _unet_config(names: Collection[str]) -> Json:
    """Each level has its blocks and then a step down. Only SDXL's kind of UNet also embeds the image's size."""
    numbers = [(int(block[1]), ".op." in name) for name in names if (block := re.match(r"input_blocks\.(\d+)\.", name))]
    first_step = min((number for number, is_step in numbers if is_step), default=max(numbers, default=(0,))[0] + 1)
    added = "text_time" if "label_emb.0.0.weight" in names else None
    return {"_class_name": UNET_CLASS, "layers_per_block": first_step - 1, "addition_embed_type": added}
