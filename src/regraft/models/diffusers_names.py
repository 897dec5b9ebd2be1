"""How a diffusion model's original names become diffusers', found by passing row numbers through its converters.

regraft keeps no table of its own. The converters only rename, slice and join, so the numbers that come out say where
each row went. They are not all public; tests/test_diffusion.py holds them to what diffusers' loaders do.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json
from regraft.models.configs import quietly

_ROWS = 1 << 24
"""A probe holds its tensor's number times this, plus its row."""
_IN_BUNDLE = "model.diffusion_model."
_PROBE_RANK = 2


class RowsOf(NamedTuple):
    """Some rows of a tensor, in the order in which another tensor has them."""

    name: str
    rows: tuple[int, ...]


Renaming = dict[str, RowsOf]
"""By diffusers' names, the original tensor's rows that each consists of."""


def renamings(shapes: Mapping[str, tuple[int, ...]], network: str) -> Iterator[Renaming]:
    """For a network with its original names, what each of the converters that accept it makes of it."""
    names = list(shapes)
    with _diffusers():
        from diffusers.loaders import single_file_model, single_file_utils

        classes = single_file_model.SINGLE_FILE_LOADABLE_CLASSES
    converters: list[Callable[[dict[str, Tensor]], Any]]
    if network == "unet":
        converters = [lambda probes: single_file_utils.convert_ldm_unet_checkpoint(probes, _unet_config(names))]
    elif network == "transformer":
        functions = (entry["checkpoint_mapping_fn"] for kind, entry in classes.items() if "Transformer" in kind)
        converters = [partial(function, config={}) for function in dict.fromkeys(functions)]
    else:
        encoder = SimpleNamespace(config=SimpleNamespace(hidden_size=shapes.get("ln_final.weight", (0,))[0]))
        converters = [partial(single_file_utils.convert_open_clip_checkpoint, encoder, prefix=_IN_BUNDLE)]
    for convert in converters:
        probes = {_IN_BUNDLE + name: _probe(place, shapes[name]) for place, name in enumerate(names) if shapes[name]}
        if converted := _attempt(convert, probes):
            traced = {key: _traced(tensor, names) for key, tensor in converted.items()}
            yield {key: rows for key, rows in traced.items() if rows}


def lora_targets(stem: str, rows: int, config: Json) -> dict[str, tuple[int, ...]]:
    """The modules that diffusers would load this kohya stem's LoRA into, each with the rows of B that it gets."""
    kind = str(config.get("_class_name"))
    family = "StableDiffusionXL" if "UNet" in kind else kind.partition("Transformer")[0]
    with _diffusers():
        from diffusers import loaders
        from diffusers.utils import convert_unet_state_dict_to_peft

        loader = getattr(loaders, f"{family}LoraLoaderMixin", None)

    def convert(probes: dict[str, Tensor]) -> Any:
        if "UNet" not in kind:
            return loader.lora_state_dict(probes) if loader else None
        converted = loader and loader.lora_state_dict(probes, unet_config=SimpleNamespace(**config))[0]
        return convert_unet_state_dict_to_peft(converted)

    up = torch.arange(1.0, rows + 1).unsqueeze(1).repeat(1, _PROBE_RANK)
    probes = {"lora_down.weight": torch.ones(_PROBE_RANK, 1), "lora_up.weight": up, "alpha": torch.tensor(_PROBE_RANK)}
    converted = _attempt(convert, {f"{stem}.{suffix}": probe for suffix, probe in probes.items()})
    return {
        key.partition(".")[2].removesuffix(".lora_B.weight"): tuple(int(row) - 1 for row in tensor[:, 0].tolist())
        for key, tensor in converted.items()
        if key.endswith(".lora_B.weight")
    }


@contextmanager
def _diffusers() -> Iterator[None]:
    """Its converters log advice about files that the user did not give them."""
    try:
        from diffusers.utils import logging as its_logging
    except ImportError:
        raise RegraftError(
            "The adapter and the model name their layers in different layouts, and diffusers has the map between them. "
            "Run `pip install 'regraft[diffusion]'`."
        ) from None
    verbosity = its_logging.get_verbosity()
    its_logging.set_verbosity(logging.CRITICAL)
    try:
        with quietly():
            yield
    finally:
        its_logging.set_verbosity(verbosity)


def _attempt(convert: Callable[[dict[str, Tensor]], Any], probes: dict[str, Tensor]) -> dict[str, Tensor]:
    with _diffusers():
        try:
            return dict(convert(probes))
        except Exception:  # A converter fails in its own way on names or sizes that it was not written for.
            return {}


def _probe(place: int, shape: tuple[int, ...]) -> Tensor:
    rows = torch.arange(shape[0], dtype=torch.float64) + place * _ROWS
    return rows.view(-1, *(1 for _ in shape[1:]))


def _traced(tensor: Any, names: list[str]) -> RowsOf | None:
    """None for a tensor that was transposed, computed, or joined from several."""
    if not (isinstance(tensor, Tensor) and tensor.ndim and 0 < len(tensor) == tensor.numel()):
        return None
    numbers = tensor.flatten().long()
    places = set((numbers // _ROWS).tolist())
    if (
        len(places) != 1
        or not places <= set(range(len(names)))
        or not torch.equal(numbers.double(), tensor.flatten().double())
    ):
        return None
    return RowsOf(names[places.pop()], tuple((numbers % _ROWS).tolist()))


def _unet_config(names: list[str]) -> Json:
    """The two fields that the converter reads. Each level has its blocks and then a step down."""
    numbers = [(int(block[1]), ".op." in name) for name in names if (block := re.match(r"input_blocks\.(\d+)\.", name))]
    first_step = min((number for number, is_step in numbers if is_step), default=max(numbers)[0] + 1)
    has_sizes = "label_emb.0.0.weight" in names
    return {"layers_per_block": first_step - 1, "addition_embed_type": "text_time" if has_sizes else None}
