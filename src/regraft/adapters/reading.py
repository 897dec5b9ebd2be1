"""Reading an adapter, in whichever format it is."""

from regraft.adapters.adapter import Adapter
from regraft.adapters.diffusion import is_for_diffusion, read_diffusion
from regraft.adapters.peft import read_peft
from regraft.checkpoint.checkpoint import Checkpoint


def read_adapter(checkpoint: Checkpoint) -> Adapter:
    """Sort the tensors by role, from headers alone. Whether they fit a base is a question for `placement`."""
    return read_diffusion(checkpoint) if is_for_diffusion(checkpoint) else read_peft(checkpoint)
