"""Timing whole processes, and measuring their peak memory."""

import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

REGRAFT = Path(sys.executable).with_name("regraft")
Command = Sequence[str | Path]


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    peak_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def run_once(command: Command) -> tuple[float, int]:
    # A child's peak starts at its parent's, so the command is launched from a small process rather than from this one.
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); "
        "code = subprocess.call(sys.argv[1:], stdout=sys.stderr); "
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(code)"
    )
    with tempfile.TemporaryFile() as log:
        done = subprocess.run([sys.executable, "-c", launcher, *command], stdout=subprocess.PIPE, stderr=log)
        if done.returncode:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read().decode()[-3000:]}")
    seconds, peak = done.stdout.split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)


def race(
    commands: Mapping[str, Command], outputs: Path, repeats: int, before: Callable[[], None] = lambda: None
) -> dict[str, Timing]:
    """Run the commands in turn, several times over. Each writes under `outputs`, which is emptied every round."""
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    for _ in range(repeats):
        shutil.rmtree(outputs, ignore_errors=True)
        outputs.mkdir(parents=True)
        for name, command in commands.items():
            os.sync()
            before()
            runs[name].append(run_once(command))
    return {
        name: Timing([run[0] for run in measured], max(run[1] for run in measured)) for name, measured in runs.items()
    }


def print_table(timings: Mapping[str, Timing], reference: str) -> None:
    print(f"\n| | Median | Range | Peak memory | Time against {reference} |\n|---|---|---|---|---|")
    for name, timing in timings.items():
        spread = f"{min(timing.seconds):.1f} to {max(timing.seconds):.1f} s" if len(timing.seconds) > 1 else "one run"
        ratio = timing.median / timings[reference].median
        print(f"| {name} | {timing.median:.1f} s | {spread} | {timing.peak_bytes / 1e6:,.0f} MB | {ratio:.2f}× |")


def print_heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def warm(*folders: Path) -> None:
    """Put the inputs in the page cache, so that every contender finds them there."""
    for path in (path for folder in folders for path in folder.glob("*.safetensors")):
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass


def evict(*folders: Path) -> None:
    """Take the inputs out of the page cache."""
    os.sync()
    for path in (path for folder in folders for path in folder.glob("*.safetensors")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def print_machine() -> None:
    print(f"{time.strftime('%Y-%m-%d')}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    if (listing := Path("/proc/cpuinfo")).exists():
        flags = set(listing.read_text().split())
        print("CPU features:", *(flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in flags))
