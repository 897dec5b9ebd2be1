"""The memory that running a model takes."""

import psutil
import torch

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.tensors.spec import Spec, main_dtype

LONGEST_WINDOW = 512
# Up to this many parameters a model runs in fp32, which is exact and on most CPUs faster. Above, memory matters more.
_FP32_UP_TO = 2_000_000_000
_HEADROOM = 1.2
_LOGIT_COPIES = 3
_MODELLING_CODE = 100_000_000  # What transformers imports to run a model, and its tokenizer.


def running_dtype(specs: list[Spec]) -> str:
    return "float32" if sum(spec.numel for spec in specs) <= _FP32_UP_TO else main_dtype(specs)


def room_for(*checkpoints: Checkpoint, with_gradients: bool = False) -> int:
    """An estimate for these models together, and for a pass of the first."""
    needed = _MODELLING_CODE
    for checkpoint in checkpoints:
        specs = [value.spec for value in checkpoint.tensors.values()]
        dtype = running_dtype(specs)
        needed += int(_HEADROOM * sum(spec.as_dtype(dtype).nbytes for spec in specs))
    # The head's outputs are the logits. A backward pass keeps every matrix's inputs and outputs too.
    shapes = [own.spec.shape for own in checkpoints[0].tensors.values() if len(own.spec.shape) == 2]
    widths = _LOGIT_COPIES * max(map(max, shapes), default=0) + with_gradients * sum(map(sum, shapes))
    return needed + 4 * LONGEST_WINDOW * widths


def require_room(runner: Runner, *checkpoints: Checkpoint) -> None:
    """Refuse to run models together that `--memory`, or the memory which is free now, would not hold."""
    label, needed = " and ".join(own.label for own in checkpoints), room_for(*checkpoints)
    runner.budget.require(needed, f"Running {label}")
    require_free(runner, label, needed)


def require_free(runner: Runner, label: str, needed: int) -> None:
    problem = f"{label} would not fit: that needs {wording.size(needed)} of memory"
    if needed > (free := psutil.virtual_memory().available):
        raise RegraftError(f"{problem}, and {wording.size(free)} is free.")
    if runner.device == "cuda":
        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if needed > (free := torch.cuda.mem_get_info()[0] + unused):
            raise RegraftError(f"{problem}, and {wording.size(free)} of the GPU's is free. Use --device cpu.")
