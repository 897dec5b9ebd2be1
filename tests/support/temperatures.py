"""The log loss at a temperature and its minimum, written plainly."""

import numpy as np
from scipy.optimize import minimize_scalar

GRID = [round(0.5 + 0.05 * step, 2) for step in range(91)]


def target(row):
    return np.array(row["label"]) if isinstance(row["label"], list) else np.eye(len(row["logits"]))[row["label"]]


def loss(rows, temperature):
    scaled = [np.array(row["logits"]) / temperature for row in rows]
    return np.mean([np.logaddexp.reduce(own) - target(row) @ own for row, own in zip(rows, scaled, strict=True)])


def optimum(function):
    return minimize_scalar(function, bounds=(0.05, 20), method="bounded", options={"xatol": 1e-9}).x
