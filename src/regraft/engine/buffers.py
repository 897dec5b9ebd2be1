"""Memory that a thread reuses from job to job. Fresh pages for every weight would cost more than the arithmetic."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_HELD: dict[int, dict[tuple[str, str], Tensor]] = {}


def buffer(name: str, size: int, device: str) -> Tensor:
    """Flat fp32, valid until this thread asks for the same name again."""
    import torch

    held = _HELD.setdefault(threading.get_ident(), {})
    if (name, device) not in held or len(held[name, device]) < size:
        held.pop((name, device), None)
        held[name, device] = torch.empty(size, dtype=torch.float32, device=device)
    return held[name, device][:size]


def release_buffers(thread: int | None = None) -> None:
    """Those of one thread, or of all. A job that is still using one keeps it until it ends."""
    for holder in list(_HELD) if thread is None else [thread]:
        _HELD.pop(holder, None)
