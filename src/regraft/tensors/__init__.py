"""Tensors that are read piece by piece: their specs, their values, and the reader that hashes them."""
