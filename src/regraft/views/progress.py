"""Progress on stderr: a bar in a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars

from regraft import wording
from regraft.engine.progress import Advance, Display
from regraft.views.text import console, labelled, printable, text

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_ESTIMATES = 5, 30
_FEWEST_BYTES_SHOWN = 1_000_000


class TerminalDisplay(Display):
    def __init__(self) -> None:
        self.stderr = console(stderr=True)
        self._warned: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.stderr.print(labelled("warning", message, "bold yellow"))

    @contextmanager
    def track(self, title: str, total: int, *, in_bytes: bool) -> Iterator[Advance]:
        if in_bytes and total < _FEWEST_BYTES_SHOWN:
            yield lambda amount: None
        elif self.stderr.is_terminal:
            amounts: tuple[bars.ProgressColumn, ...] = (
                (bars.DownloadColumn(), bars.TransferSpeedColumn()) if in_bytes else (bars.MofNCompleteColumn(),)
            )
            columns = (bars.BarColumn(), *amounts, bars.TimeRemainingColumn())
            with bars.Progress(title, *columns, console=self.stderr, transient=True) as bar:
                task = bar.add_task(title, total=total)
                yield lambda amount: bar.advance(task, amount)
        else:
            yield self._lines(title, total, in_bytes)

    def announce(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.stderr.print(text(message))

    @contextmanager
    def track_time(self, seconds: float) -> Iterator[Callable[[str, float], None]]:
        started, printed, latest = time.monotonic(), 0.0, ""
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TextColumn("{task.fields[left]}"),
        )
        with bars.Progress(*columns, console=self.stderr, transient=True, disable=not self.stderr.is_terminal) as bar:
            task = bar.add_task("", total=seconds, left="")

            def show(title: str, done: float) -> None:
                nonlocal printed, latest
                # The estimate counts as a tenth of the work done, so that a slow first moment does not decide the pace.
                elapsed, prior = time.monotonic() - started, seconds / 10 + 1e-9
                left = f"about {wording.duration((seconds - done) * (elapsed + prior) / (done + prior))} left"
                if self.stderr.is_terminal:
                    bar.update(task, description=printable(title), completed=done, left=left)
                elif title != latest or elapsed - printed >= _SECONDS_BETWEEN_ESTIMATES:
                    printed, latest = elapsed, title
                    self.stderr.print(text(f"{title}: {left}"))

            yield show

    def _lines(self, title: str, total: int, in_bytes: bool) -> Advance:
        started = last = time.monotonic()
        done = 0

        def advance(amount: int) -> None:
            nonlocal done, last
            done += amount
            if 0 < done < total and (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES:
                last, rate = now, done / (now - started)
                sizes = f"{wording.size(done)} of {wording.size(total)}, {wording.size(rate)}/s"
                left = timedelta(seconds=round((total - done) / rate))
                self.stderr.print(text(f"{title}: {sizes if in_bytes else f'{done} of {total}'}, {left} left"))

        self.stderr.print(text(f"{title}: {wording.size(total)} of tensors" if in_bytes else title))
        return advance
