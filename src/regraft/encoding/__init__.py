"""The types that weights are quantized to: their grids, rounding onto those, and their bytes."""
