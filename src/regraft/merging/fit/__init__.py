"""Fitting a merge to its parents, each on its own text."""
