"""Telling that a checkpoint is quantized, and opening it as the ordinary model that its codes stand for."""

from collections.abc import Container
from dataclasses import replace

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_section
from regraft.checkpoint.diffusion import is_diffusion
from regraft.checkpoint.folders import GGUF_SUFFIX
from regraft.errors import RegraftError, refuse_if
from regraft.formats.comfy_fp8 import without_marks
from regraft.formats.jsonfiles import Json
from regraft.formats.quantized_layouts import METHODS, CodedTensors, decode_weights, scheme_shown_by, unknown_format
from regraft.tensors.arrays import transposed
from regraft.tensors.names import owner_of
from regraft.tensors.spec import main_dtype

CONFIG_KEYS = ("quantization_config", "quantization", "compression_config")
_GPTQ_CONFIG = "quantize_config.json"
_STALE_FILES = ("hf_quant_config.json", "quantization_config.json", "quant_config.json", _GPTQ_CONFIG)


def settings_of(config: Json) -> Json | None:
    stated = (section.get(key) for section in (config, text_section(config)) for key in CONFIG_KEYS)
    return next((settings for settings in stated if settings and isinstance(settings, dict)), None)


def is_gguf(checkpoint: Checkpoint) -> bool:
    """Whether it was read from a GGUF file."""
    return any(name.endswith(GGUF_SUFFIX) for source in checkpoint.sources[:1] for name in source.weights)


def quantization_of(checkpoint: Checkpoint) -> str | None:
    """The name of the scheme, if the tensors are codes."""
    if is_gguf(checkpoint):
        from regraft.checkpoint.gguf import GgufModel

        return GgufModel.of(checkpoint).scheme
    shown = scheme_shown_by(checkpoint.tensors)
    if settings := _settings(checkpoint):
        return str(settings.get("quant_method") or shown or "an unnamed scheme")
    coded = (name for name, value in checkpoint.tensors.items() if name.endswith(".weight") and not value.spec.is_float)
    return shown or next((f"{name} holds integers" for name in coded), None)


def dequantized(checkpoint: Checkpoint, conv1d: Container[str], *, in_fp32: bool) -> Checkpoint:
    """Weights decode to the model's own dtype, as they do when it runs, unless they are wanted `in_fp32`.

    Quantizers store the `conv1d` modules as they do any linear layer, so those are turned back.
    """
    if is_gguf(checkpoint):
        from regraft.checkpoint.gguf import as_model

        return as_model(checkpoint)
    if (scheme := quantization_of(checkpoint)) is None:
        return checkpoint
    label, settings = checkpoint.label, _settings(checkpoint)
    if stored_as := unknown_format(settings):
        raise _refusal(label, f"{scheme}, {stored_as}")
    if scheme.lower() not in METHODS or settings.get("transform_config"):
        raise _refusal(label, scheme)
    dtype, stored = "float32" if in_fp32 else _own_dtype(checkpoint), checkpoint.tensors
    is_comfy = not settings and is_diffusion(checkpoint)
    coded = CodedTensors(without_marks(stored, dtype, label) if is_comfy else stored, settings, dtype, label)
    weights, problems = decode_weights(coded)
    refuse_if(problems, f"{label} is quantized ({scheme}), and cannot be decoded")
    weights |= {name: transposed(value) for name, value in weights.items() if owner_of(name) in conv1d}

    tensors = {name: value for name, value in coded.tensors.items() if name not in coded.used} | weights
    (source,) = checkpoint.sources
    used = {value for name, value in stored.items() if tensors.get(name) is not value}
    count = sum(stored.get(name) is not value for name, value in tensors.items())
    plain = replace(
        checkpoint,
        tensors=wording.in_natural_order(tensors),
        files={name: content for name, content in checkpoint.files.items() if name not in _STALE_FILES},
        sources=(replace(source, decoded=frozenset(name for name, value in source.named if value in used)),),
        notes=(*checkpoint.notes, f"Dequantized {wording.count(count, 'tensor')} of {label} ({scheme})."),
    ).with_config(_without_settings(checkpoint.config))
    if remaining := quantization_of(plain):
        raise _refusal(label, f"{scheme}, {remaining}" if remaining.lower() != scheme.lower() else scheme)
    return plain


def _refusal(label: str, scheme: str) -> RegraftError:
    return RegraftError(
        f"{label} is quantized ({scheme}) in a form that regraft does not decode. It reads FP8, MXFP4, GPTQ, AWQ, "
        "integer compressed-tensors, and bitsandbytes' 4 and 8 bits. Use the model's unquantized release."
    )


def _settings(checkpoint: Checkpoint) -> Json:
    if settings := settings_of(checkpoint.config):
        return settings
    is_early_gptq = _GPTQ_CONFIG in checkpoint.files and any(name.endswith(".qweight") for name in checkpoint.tensors)
    return {"quant_method": "gptq"} | checkpoint.json(_GPTQ_CONFIG) if is_early_gptq else {}


def _own_dtype(checkpoint: Checkpoint) -> str:
    weights = (value.spec for name, value in checkpoint.root_tensors.items() if name.endswith(".weight"))
    floats = [spec for spec in weights if spec.is_float]
    return main_dtype(floats) if floats else "bfloat16"


def _without_settings(config: Json) -> Json:
    return {
        key: _without_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (*CONFIG_KEYS, "_pre_quantization_dtype")
    }
