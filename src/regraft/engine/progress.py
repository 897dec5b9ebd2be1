"""Where work reports its progress. A library call is silent; the command line installs a display."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

Advance = Callable[[int], None]


class Planned(NamedTuple):
    """A stage of some work."""

    key: object
    title: str
    seconds: float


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


def hidden() -> AbstractContextManager[None]:
    """Show nothing of the work inside, because it is one step of something that is shown."""
    return _shown_on(Display())


def steps(title: str | None, total: int, *, in_bytes: bool = False) -> AbstractContextManager[Advance]:
    """Track work that is counted in steps, such as forward passes. Work without a title is not shown."""
    return (display.get() if title else Display()).track(title or "", total, in_bytes=in_bytes)


@contextmanager
def in_stages(stages: Sequence[Planned]) -> Iterator[None]:
    """One bar over all of these, each of which `stage` enters. Inside such a bar, its own stages go on serving."""
    if isinstance(outer := display.get(), _Timeline):
        yield
        return
    total = sum(planned.seconds for planned in stages)
    with outer.track_time(total) as show, _shown_on(_Timeline(outer, stages, show)):
        yield


def stage(key: object) -> AbstractContextManager[None]:
    """The outermost `steps` inside move the bar through the share of the next stage with this key, if one is left."""
    timeline = display.get()
    assert isinstance(timeline, _Timeline)
    return _shown_on(timeline.enter(key))


@contextmanager
def prelude(share: float) -> Iterator[None]:
    """The steps inside come before a stage's main work, and take about this share of its time."""
    token = _share.set(share)
    try:
        yield
    finally:
        _share.reset(token)


@contextmanager
def _shown_on(shown: Display) -> Iterator[None]:
    token = display.set(shown)
    try:
        yield
    finally:
        display.reset(token)


class _Timeline(Display):
    """Between its stages it shows only warnings."""

    def __init__(self, outer: Display, waiting: Sequence[Planned], show: Callable[[str, float], None]) -> None:
        self._outer, self._waiting, self._show, self._begun = outer, list(waiting), show, 0.0

    def warn(self, message: str) -> None:
        self._outer.warn(message)

    def enter(self, key: object) -> Display:
        if key not in (keys := [planned.key for planned in self._waiting]):
            return self
        (_, title, seconds), start = self._waiting.pop(keys.index(key)), self._begun
        self._begun += seconds
        self._show(title, start)
        return _InStage(self._outer, lambda share: self._show(title, start + share * seconds))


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
