"""A merge by sd-mecha. Run it with the Python of that package's environment."""

import sys
from pathlib import Path

import sd_mecha
import torch
from sd_mecha.extensions.builtin.merge_methods import linear

method, output, *files = sys.argv[1:]
first, *rest = (sd_mecha.model(Path(file)) for file in files)
if method == "linear":
    recipe = sd_mecha.weighted_sum(first, *rest, alpha=0.5)
else:
    recipe = linear.add_difference(first, sd_mecha.ties_sum(*(linear.subtract(model, first) for model in rest), k=0.5))
sd_mecha.merge(recipe, output=Path(f"{output}.safetensors"), merge_dtype=torch.float32, output_dtype=torch.bfloat16)
