"""The fit on a million rows, beside a search of the grid 0.50, 0.55 ... 5.00."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from harness import REGRAFT, print_machine, print_table, race

GRID = """
import sys, numpy as np
arrays = np.load(sys.argv[1])
logits, labels = arrays["logits"], arrays["label"]
logits = np.ascontiguousarray((logits - logits.max(1, keepdims=True)).T)
answers = logits[labels, np.arange(len(labels))].mean(dtype=float)
loss = lambda t: np.log(np.exp(logits / t).sum(0)).mean(dtype=float) - answers / t
open(sys.argv[2], "w").write(str(min((step / 20 for step in range(10, 101)), key=loss)))
"""


def main(folder: Path, rows: int, options: int, repeats: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((rows, options))
    labels = (logits / 1.73 + random.gumbel(size=logits.shape)).argmax(1)
    arrays, lines, out = folder / "logits.npz", folder / "logits.jsonl", folder / "outputs"
    np.savez(arrays, logits=logits, label=labels)
    with lines.open("w") as file:
        for row, label in zip(logits.round(4), labels.tolist(), strict=True):
            print(json.dumps({"logits": row.tolist(), "label": label}), file=file)
    commands = {
        "grid, one fit": [sys.executable, "-c", GRID, arrays, out / "grid"],
        "regraft, .npz": [REGRAFT, "calibrate", "--logits", arrays, "-o", out / "arrays"],
        "regraft, JSON Lines": [REGRAFT, "calibrate", "--logits", lines, "-o", out / "lines"],
    }
    print_table(race(commands, out, repeats), reference="grid, one fit")
    exact = json.loads((out / "arrays" / "calibration.json").read_text())["temperature"]
    for name, temperature in (("grid", float((out / "grid").read_text())), ("regraft", exact)):
        losses = np.logaddexp.reduce(logits / temperature, 1) - logits[np.arange(rows), labels] / temperature
        print(f"{name}: T = {temperature:.5f}, log loss {losses.mean():.7f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the generated rows are kept")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--options", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    main(arguments.folder.resolve(), arguments.rows, arguments.options, arguments.repeats)
