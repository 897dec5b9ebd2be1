"""`regraft merge` beside mergekit-yaml and sd-mecha, and beside reading and copying the same bytes."""

import argparse
import sys
from functools import partial
from pathlib import Path

import yaml
from generated import LAYERS, llama
from harness import REGRAFT, print_machine, print_table, race, warm

METHODS = ("linear", "slerp", "dare_ties", "ties")


def recipe_for(method: str, base: Path, first: Path, second: Path) -> dict:
    settings = {"weight": 0.5} | ({"density": 0.5} if "ties" in method else {})
    models = [{"model": str(model), "parameters": dict(settings)} for model in (first, second)]
    recipe = {"merge_method": method, "models": models, "dtype": "bfloat16"}
    if method == "slerp":
        return recipe | {"models": [{"model": str(second)}], "base_model": str(first), "parameters": {"t": 0.5}}
    return recipe if method == "linear" else recipe | {"base_model": str(base)}


def compare(method: str, folder: Path, arguments: argparse.Namespace) -> None:
    models = [llama(folder, LAYERS, lora) for lora in (None, 1, 2)]
    recipe, out, here = folder / f"{method}.yaml", folder / "outputs", Path(__file__).parent
    recipe.write_text(yaml.safe_dump(recipe_for(method, *models)))
    files = [model / "model.safetensors" for model in models[0 if "ties" in method else 1 :]]
    ours = {
        "regraft": [REGRAFT, "merge", recipe, "-o", out / "regraft", "--device", arguments.device],
        "read and copy": [sys.executable, here / "bare_copy.py", out / "copy", *files],
    }
    peers = {}
    if arguments.mergekit:
        cuda = ["--cuda"] * (arguments.device == "cuda")
        peers["mergekit-yaml"] = [arguments.mergekit / "bin/mergekit-yaml", recipe, out / "mergekit", *cuda]
    if arguments.mecha and method in ("linear", "ties"):
        peers["sd-mecha"] = [arguments.mecha / "bin/python", here / "with_mecha.py", method, out / "mecha", *files]
    prepare = partial(warm, *models)
    print(f"\n{method}")
    timings = race(ours, out, arguments.repeats, prepare) | race(peers, out, arguments.peer_repeats, prepare)
    print_table(timings, reference="regraft")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the generated models are kept (15 GB with the outputs)")
    parser.add_argument("--mergekit", type=Path, help="a virtual environment that has mergekit")
    parser.add_argument("--mecha", type=Path, help="a virtual environment that has sd-mecha")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-repeats", type=int, default=1)
    given = parser.parse_args()
    print_machine()
    for name in given.methods:
        compare(name, given.folder.resolve(), given)
