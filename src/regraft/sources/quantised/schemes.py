"""Telling that a checkpoint is quantised, and by which scheme."""

import re

from regraft.store.checkpoint import Checkpoint
from regraft.store.jsonfiles import Json

CONFIG_KEYS = ("quantization_config", "quantization", "compression_config")
_NAMES = {
    "GPTQ or AWQ": re.compile(r"\.(qweight|qzeros)$"),
    "bitsandbytes": re.compile(r"\.(absmax|quant_state\.\w+|SCB)$"),
    "compressed-tensors": re.compile(r"\.weight_(packed|compressed|zero_point|g_idx)$"),
    "MXFP4": re.compile(r"(_proj_|weight\.)blocks$"),
    "modelopt": re.compile(r"\.(pre_quant_scale|weight_scale_2)$"),
}


def settings_of(config: Json) -> Json | None:
    sections = (section for section in (config, config.get("text_config")) if isinstance(section, dict))
    return next(
        (own[key] for own in sections for key in CONFIG_KEYS if own.get(key) and isinstance(own[key], dict)), None
    )


def quantisation_of(checkpoint: Checkpoint) -> str | None:
    """The name of the scheme, if the tensors are codes."""
    found = next((scheme for scheme, pattern in _NAMES.items() if any(map(pattern.search, checkpoint.tensors))), None)
    if any(value.spec.dtype.startswith("float8") for value in checkpoint.tensors.values()):
        found = found or "FP8"
    if settings := settings_of(checkpoint.config):
        return str(settings.get("quant_method") or found or "an unnamed scheme")
    coded = (name for name, value in checkpoint.tensors.items() if name.endswith(".weight") and not value.spec.is_float)
    return found or next((f"{name} holds integers" for name in coded), None)
