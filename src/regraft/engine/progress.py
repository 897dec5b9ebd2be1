"""Where work reports its progress. A library call is silent; the command line installs a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]


class Display:
    """Shows nothing."""

    @contextmanager
    def track(self, title: str, total: int, *, in_bytes: bool) -> Iterator[Advance]:
        yield lambda amount: None

    def warn(self, message: str) -> None:
        """A warning that should not wait for the result."""


display: ContextVar[Display] = ContextVar("display", default=Display())  # noqa: B039 - it has no state.


@contextmanager
def hidden() -> Iterator[None]:
    """Show nothing of the work inside, because it is one step of something that is shown."""
    token = display.set(Display())
    try:
        yield
    finally:
        display.reset(token)


def steps(title: str | None, total: int, *, in_bytes: bool = False) -> AbstractContextManager[Advance]:
    """Track work that is counted in steps, such as forward passes. Work without a title is not shown."""
    return (display.get() if title else Display()).track(title or "", total, in_bytes=in_bytes)
