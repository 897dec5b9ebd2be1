"""Where work reports its progress. A library call is silent; the command line installs a display."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import accumulate

Advance = Callable[[int], None]


class Display:
    """Shows nothing."""

    @contextmanager
    def track(self, title: str, total: int, *, in_bytes: bool) -> Iterator[Advance]:
        yield lambda amount: None

    def warn(self, message: str) -> None:
        """A warning that should not wait for the result."""

    def announce(self, message: str) -> None:
        """What is about to be done."""

    @contextmanager
    def track_time(self, seconds: float) -> Iterator[Callable[[str, float], None]]:
        """One bar for work that should take so long. It is told what is being done, and how much of that time is."""
        yield lambda title, done: None


display: ContextVar[Display] = ContextVar("display", default=Display())  # noqa: B039 - it has no state.
_share = ContextVar("share", default=0.85)
"""Of what is left of a stage, for each run of steps. The first is nearly always the one that takes the time."""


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


@contextmanager
def in_stages(stages: Sequence[tuple[str, float]]) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """One bar over stages, each with its title and expected seconds. Enter what this gives for one after another.

    The outermost `steps` inside a stage move the bar through that stage's share.
    """
    outer, starts = display.get(), list(accumulate((seconds for _, seconds in stages), initial=0.0))
    waiting = zip(stages, starts, strict=False)
    with outer.track_time(starts[-1]) as show:

        @contextmanager
        def next_stage() -> Iterator[None]:
            (title, seconds), start = next(waiting)
            show(title, start)
            token = display.set(_InStage(outer, lambda share: show(title, start + share * seconds)))
            try:
                yield
            finally:
                display.reset(token)

        yield next_stage


@contextmanager
def prelude(share: float) -> Iterator[None]:
    """The steps inside come before a stage's main work, and take about this share of its time."""
    token = _share.set(share)
    try:
        yield
    finally:
        _share.reset(token)


class _InStage(Display):
    def __init__(self, outer: Display, show: Callable[[float], None]) -> None:
        self._outer, self._show, self._done, self._is_busy = outer, show, 0.0, False

    def warn(self, message: str) -> None:
        self._outer.warn(message)

    @contextmanager
    def track(self, title: str, total: int, *, in_bytes: bool) -> Iterator[Advance]:
        if self._is_busy or in_bytes or not total:
            yield lambda amount: None
            return
        self._is_busy, per_step = True, _share.get() * (1 - self._done) / total

        def advance(amount: int) -> None:
            self._done = min(self._done + amount * per_step, 1)
            self._show(self._done)

        try:
            yield advance
        finally:
            self._is_busy = False
