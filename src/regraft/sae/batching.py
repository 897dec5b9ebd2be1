"""Cutting work into batches and jobs, and counting them off."""

from collections.abc import Iterator
from contextlib import contextmanager

from regraft.engine import progress


def slices(total: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, total, size))


def pass_bytes(tokens: int, width: int) -> int:
    """An estimate of what the model's blocks hold while they run a batch of this many tokens."""
    return 4 * 32 * tokens * width


@contextmanager
def counted_by(step: progress.Advance, jobs: int) -> Iterator[None]:
    """Have a round advance a bar that is there already, by one for each job."""

    class Shared(progress.Display):
        @contextmanager
        def track(self, title: str, total: int, *, in_bytes: bool) -> Iterator[progress.Advance]:
            step(jobs - total)  # Those that an interrupted run had finished.
            yield step

    shown = progress.display.set(Shared())
    try:
        yield
    finally:
        progress.display.reset(shown)
