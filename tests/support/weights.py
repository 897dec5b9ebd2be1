"""Weights that are like those of real models."""

import numpy as np

WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}


def heavy_tailed(rows=24, width=512):
    return (0.02 * np.random.default_rng(0).standard_t(5, (rows, width))).astype(np.float32)
