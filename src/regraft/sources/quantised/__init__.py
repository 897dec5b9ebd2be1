"""Quantised checkpoints, whose weights are decoded as they are read."""
