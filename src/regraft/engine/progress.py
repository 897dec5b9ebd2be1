"""Where the runner reports progress. A library call is silent; the command line installs a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int], AbstractContextManager[Advance]]
"""Shows one round, given its title and its total bytes."""


@contextmanager
def _silent(title: str, total: int) -> Iterator[Advance]:
    yield lambda nbytes: None


display: ContextVar[Display] = ContextVar("display", default=_silent)
