"""A round's progress on stderr: a bar in a terminal, and plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars

from regraft import wording
from regraft.engine.progress import Advance
from regraft.views.text import console, text

_SECONDS_BETWEEN_LINES = 5
_SMALLEST_SHOWN = 1_000_000


@contextmanager
def show_progress(title: str, total: int) -> Iterator[Advance]:
    stderr = console(stderr=True)
    if total < _SMALLEST_SHOWN:
        yield lambda nbytes: None
    elif stderr.is_terminal:
        columns = (bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn())
        with bars.Progress(title, *columns, console=stderr, transient=True) as bar:
            task = bar.add_task(title, total=total)
            yield lambda nbytes: bar.advance(task, nbytes)
    else:
        started = last = time.monotonic()
        done = 0

        def advance(nbytes: int) -> None:
            nonlocal done, last
            done += nbytes
            if done and (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES:
                last, rate = now, done / (now - started)
                left = timedelta(seconds=round((total - done) / rate))
                sizes = f"{wording.size(done)} of {wording.size(total)}"
                stderr.print(text(f"{title}: {sizes}, {wording.size(rate)}/s, {left} left"))

        stderr.print(text(f"{title}: {wording.size(total)}"))
        yield advance
