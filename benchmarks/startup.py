"""`regraft --help` beside `mergekit-yaml --help`."""

import argparse
import statistics
from pathlib import Path

from harness import REGRAFT, print_machine, run_once

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mergekit", type=Path, required=True, help="a virtual environment that has mergekit")
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    print_machine()
    programs = (REGRAFT, given.mergekit / "bin" / "mergekit-yaml")
    runs = [[run_once([program, "--help"])[0] for program in programs] for _ in range(given.repeats + 1)][1:]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    print(f"regraft {ours:.2f} s, mergekit {theirs:.2f} s: {theirs / ours:.0f}× as fast")
