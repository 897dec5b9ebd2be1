"""From a checkpoint as it is stored to the model that it stands for."""

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.dequantize import dequantized
from regraft.models import roles
from regraft.models.llama4 import with_fused_experts
from regraft.models.zeros import checked_for_zeros


def model_in(stored: Checkpoint, *, in_fp32: bool = False) -> Checkpoint:
    """Decode it, to the model's own dtype unless it is wanted `in_fp32`, and refuse it if its download left a hole."""
    decoded = dequantized(stored, roles.conv1d_modules(stored), in_fp32=in_fp32)
    return checked_for_zeros(with_fused_experts(decoded))
