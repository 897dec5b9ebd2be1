"""A scan as the two pickles that the maemm trainers load.

They compute relu((x − b_dec)·W + b) with a unit decoder and know no other setting, so the rest is folded in.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.errors import RegraftError
from regraft.formats.banks import Origin
from regraft.sae.activations import HookedModelLoader
from regraft.sae.autoencoder import Sae, fingerprint, read_whole
from regraft.sae.layout import SaeLayout
from regraft.sae.maxacts import ACTS, ORIGIN, packed_origin
from regraft.tensors.derived import Resident
from regraft.tensors.reader import Reader
from regraft.tensors.value import File, Ref

SAE_FILE, MAX_ACTS_FILE = "sae.pt", "max_acts.pt"
_NEARLY_UNIT = 0.005  # The trainers allow twice this.


class Exported(NamedTuple):
    sae: File
    max_acts: File
    rescaled: int
    """Features whose decoder direction was no unit vector."""


def require_exportable(layout: SaeLayout, label: str) -> None:
    if layout.normalisation != "none":
        cause = f"normalises each token ({layout.normalisation})"
    elif layout.head is not None:
        cause = "reads a single attention head"
    else:
        return
    raise RegraftError(f"{label} {cause}, which the maemm trainers cannot do. Scan without --maemm.")


def export(
    reader: Reader, loader: HookedModelLoader, tables: tuple[tuple[str, Ref], ...], origin: Origin, folder: Path
) -> Exported:
    weights, scales = _folded(loader.on(reader.device).sae, read_whole(reader, loader.layout.decoder))
    identity = fingerprint(reader, Resident.of(weights["encoder.weight"]), Resident.of(weights["encoder.bias"]))
    max_acts = {name: Reader().whole(value) for name, value in tables}
    max_acts[ACTS] *= scales[:, None, None]
    changes = {"sae_fingerprint": identity, "center": False, "input_scale": 1.0}
    max_acts[ORIGIN] = packed_origin(origin.model_copy(update=changes))
    files = []
    for name, content in {SAE_FILE: weights, MAX_ACTS_FILE: max_acts}.items():
        with (folder / name).open("wb") as file:
            torch.save(content, file)
        files.append(File.at(folder / name, name))
    return Exported(files[0], files[1], int((scales != 1).sum()))


def _folded(sae: Sae, decoder: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The state dict, and the factor by which each feature's activations grow in it."""
    layout, scale = sae.layout, sae.layout.input_scale or 1.0
    encoder = sae.encoder if sae.gain is None else sae.encoder * sae.gain[:, None]
    bias, decoder_bias = sae.bias, sae.decoder_bias / scale
    if layout.center or not layout.subtracts_bias:
        if layout.subtracts_bias:
            bias = bias - encoder @ sae.decoder_bias
        encoder = sae.seen(encoder)
        bias = bias + encoder @ sae.decoder_bias

    norms = decoder.norm(dim=1)
    scales = (norms if sae.decoder_norms is None else norms.sign()) / scale
    is_unit = (norms - 1).abs() < _NEARLY_UNIT
    scales = scales.where((scales - 1).abs() >= _NEARLY_UNIT, 1)
    unit = decoder / norms.where(~is_unit, 1)[:, None]
    unit[norms == 0] = layout.width**-0.5  # Its scale is 0, so any unit vector will do.
    weights = {
        "encoder.weight": encoder * (scale * scales[:, None]),
        "encoder.bias": bias * scales,
        "decoder.weight": unit.T,
        "b_dec": decoder_bias,
    }
    if sae.threshold is not None:
        weights["threshold"] = sae.threshold * scales
    elif layout.architecture == "topk" and len(scales.unique()) == 1:
        weights["k"] = torch.tensor(layout.k)
    return {name: tensor.cpu().contiguous() for name, tensor in weights.items()}, scales.cpu()
