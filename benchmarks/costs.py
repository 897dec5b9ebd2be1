"""What a fit says that it will take, beside what it takes."""

import json
import subprocess
from typing import NamedTuple

from harness import Command, run_once

COLUMNS = ("Time", "Estimate", "Peak memory", "Estimate")


class Costs(NamedTuple):
    seconds: float
    peak_bytes: int
    estimate: dict

    @property
    def cells(self) -> list[str]:
        seconds, memory = self.estimate["seconds"], self.estimate["memory"]
        return [
            f"{self.seconds:.0f} s",
            f"{seconds:.0f} s ({seconds / self.seconds:.2f}×)",
            f"{self.peak_bytes / 1e6:,.0f} MB",
            f"{memory / 1e6:,.0f} MB ({memory / self.peak_bytes:.2f}×)",
        ]


def estimated_and_measured(command: Command) -> Costs:
    planned = subprocess.run([*command, "--dry-run", "--json"], check=True, capture_output=True).stdout
    return Costs(*run_once(command), json.loads(planned)["fit"]["cost"])
