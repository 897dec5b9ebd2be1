"""The least that a one-off script could do: no checks, hashes, rank search, errors or module names."""

import sys

import torch
from safetensors import safe_open
from safetensors.torch import save_file

base_file, tuned_file, output, device = sys.argv[1:]
factors = {}
with safe_open(base_file, "pt", device=device) as base, safe_open(tuned_file, "pt", device=device) as tuned:
    for name in base.keys():  # noqa: SIM118
        if name.endswith("_proj.weight"):
            change = tuned.get_tensor(name).float() - base.get_tensor(name).float()
            u, s, v = torch.svd_lowrank(change, q=24, niter=2)
            factors[f"{name}.B"] = (u[:, :16] * s[:16]).contiguous()
            factors[f"{name}.A"] = v[:, :16].T.contiguous()
save_file(factors, output)
