"""Llama 4's experts, which its class holds as stacks of [in, out], and which its quantized files hold apart."""

from dataclasses import replace

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_section
from regraft.errors import RegraftError
from regraft.models import roles
from regraft.tensors.arrays import Spliced, transposed

_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def is_llama4(checkpoint: Checkpoint) -> bool:
    return text_section(checkpoint.config).get("model_type") == "llama4_text"


def separate_names(stack: str, count: int) -> list[str]:
    """The linear layers' weights that make up a stack of this many experts, in the order of their outputs."""
    experts, _, kind = stack.rpartition(".")
    return [f"{experts}.{number}.{projection}.weight" for number in range(count) for projection in _PROJECTIONS[kind]]


def with_fused_experts(checkpoint: Checkpoint) -> Checkpoint:
    """transformers takes them apart only from a quantized file, so a dequantized model needs its stacks again."""
    if not is_llama4(checkpoint):
        return checkpoint
    tensors, counts = dict(checkpoint.tensors), dict[str, int]()
    for expert in filter(None, map(roles.expert_of, tensors)):
        counts[expert.experts] = max(counts.get(expert.experts, 0), expert.number + 1)
    for experts, count in counts.items():
        for kind, projections in _PROJECTIONS.items():
            names = separate_names(f"{experts}.{kind}", min(count, len(checkpoint.tensors)))
            parts = [tensors.pop(name) for name in names if name in tensors]
            if len(parts) < len(names) or any(
                part.spec != parts[0].spec or len(part.spec.shape) != 2 for part in parts
            ):
                raise RegraftError(f"Some of {experts} in {checkpoint.label} are missing or misshapen.")
            rows, columns = parts[0].spec.shape
            spec = parts[0].spec.as_shape(count, len(projections) * rows, columns)
            runs = tuple((part, range(part.spec.numel)) for part in parts)
            tensors[f"{experts}.{kind}"] = transposed(Spliced(spec, runs))
    return replace(checkpoint, tensors=wording.in_natural_order(tensors)) if counts else checkpoint
