"""From a checkpoint as it is stored to the model that it stands for."""

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.dequantize import dequantized
from regraft.models.llama4 import with_fused_experts
from regraft.models.zeros import checked_for_zeros


def model_in(stored: Checkpoint, *, in_fp32: bool = False) -> Checkpoint:
    """Quantized weights decode to the model's own dtype unless they are wanted `in_fp32`. A hole is refused."""
    return checked_for_zeros(with_fused_experts(dequantized(stored, in_fp32=in_fp32)))
