"""A merge by sd-mecha. Run it with the Python of that package's environment."""

import sys
from pathlib import Path

import sd_mecha
import torch

method, output, *files = sys.argv[1:]
models = [sd_mecha.model(Path(file)) for file in files]
recipe = (
    sd_mecha.weighted_sum(*models, alpha=0.5) if method == "linear" else sd_mecha.add_difference_ties(*models, k=0.5)
)
sd_mecha.merge(recipe, output=Path(f"{output}.safetensors"), merge_dtype=torch.float32, output_dtype=torch.bfloat16)
