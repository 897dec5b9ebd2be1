"""`--budget`: giving each tensor the type in which its bytes lower the KL most.

A tensor's effect is measured by rounding it and running the model, which needs no gradients and so works at any size.
Tensors are tried in groups, and the groups that cost most are halved again and again.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from regraft import wording
from regraft.encoding.encoders import ENCODERS, Encoder, sample_rows
from regraft.engine import progress
from regraft.engine.job import Job
from regraft.errors import RegraftError
from regraft.exporting.export import Export, Types
from regraft.exporting.gguf import mixes
from regraft.formats.gguf.file import TensorType
from regraft.quantizing.text import Unquantized
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value

_PROBE_TOKENS = 400
_HALVINGS = 16
_MOST_PADDING = 31


def choices_for(export: Export, types: Types, mix: str) -> dict[str, list[str]]:
    """Each rounded tensor's possible types, from the mix's main type up."""
    least = math.floor(mixes.bits_of(mix[:4]))
    choices = {}
    for name, route in export.routes.items():
        fitting: list[str] = [
            kind for kind in ("Q4_K", "Q5_K", "Q6_K", "Q8_0") if mixes.fitting(kind, route.width) == kind
        ]
        if fitting and types[name] in ENCODERS:
            fitting = fitting if len(fitting) > 1 else ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
            choices[name] = [kind for kind in fitting if mixes.bits_of(kind) >= least]
    return choices


def spare_bytes(export: Export, types: Types, choices: Mapping[str, Sequence[str]], budget: int) -> int:
    """What the budget leaves when every tensor has its narrowest type."""
    narrowest = {**types, **{name: kinds[0] for name, kinds in choices.items()}}
    size = export.plan(narrowest, {name: export.encode(name, kind) for name, kind in narrowest.items()}).nbytes
    size += _MOST_PADDING * len(choices)
    if size > budget:
        enough = wording.size_as_typed(size * 1.005)
        raise RegraftError(f"--budget is {wording.size(budget)}, and this model needs --budget {enough} at the least.")
    return budget - size


def types_by_effect(unquantized: Unquantized, choices: Mapping[str, Sequence[str]], spare: int) -> dict[str, str]:
    export, narrowest = unquantized.export, {name: kinds[0] for name, kinds in choices.items()}
    sums = accumulate((batch.tokens for batch in unquantized.fitted), initial=0)
    reference = unquantized.predictions(
        [batch for batch, before in zip(unquantized.fitted, sums, strict=False) if before < _PROBE_TOKENS]
    )

    def divergence(names: Sequence[str]) -> float:
        return unquantized.divergence(
            reference, narrowest, {name: export.encode(name, narrowest[name]) for name in names}, None
        )

    effects = effects_of(list(choices), divergence)
    jobs = {
        name: Job(_relative_errors, (export.weights[name], tuple(ENCODERS[kind] for kind in kinds)), 1)
        for name, kinds in choices.items()
    }
    errors = unquantized.work.runner.run_keyed("Trying the types", jobs)
    options = {
        name: [
            (TensorType(kind, export.routes[name].shape).spec.nbytes, effects[name] * error)
            for kind, error in zip(kinds, errors[name], strict=True)
        ]
        for name, kinds in choices.items()
    }
    return {name: choices[name][index] for name, index in allocate(options, spare).items()}


def effects_of(names: Sequence[str], divergence: Callable[[Sequence[str]], float]) -> dict[str, float]:
    """Each tensor's share of the divergence of the smallest group in which it was tried."""
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(wording.without_indexes(name), []).append(name)
    with progress.steps("Measuring each tensor's effect", len(kinds) + 2 * _HALVINGS) as advance:

        def tried(group: Sequence[str]) -> float:
            advance(1)
            return divergence(group)

        groups = {tuple(group): tried(group) for group in kinds.values()}
        for _ in range(_HALVINGS):
            if group := max((group for group in groups if len(group) > 1), key=groups.__getitem__, default=None):
                del groups[group]
                groups |= {half: tried(half) for half in (group[: len(group) // 2], group[len(group) // 2 :])}
    return {name: total / len(group) for group, total in groups.items() for name in group}


def allocate(options: Mapping[str, Sequence[tuple[int, float]]], spare: int) -> dict[str, int]:
    """Which of its (bytes, cost) each tensor gets. The step that saves most for each byte is taken until none fits."""
    chosen = dict.fromkeys(options, 0)
    while True:
        steps = [
            ((listed[chosen[name]][1] - cost) / extra, name, index, extra)
            for name, listed in options.items()
            for index, (size, cost) in enumerate(listed)
            if 0 < (extra := size - listed[chosen[name]][0]) <= spare
        ]
        if not steps or max(steps)[0] <= 0:
            return chosen
        _, name, chosen[name], extra = max(steps)
        spare -= extra


def _relative_errors(reader: Reader, weights: Value, encoders: tuple[Encoder, ...]) -> list[float]:
    """Each encoder's squared error on some rows, over that of the first."""
    rows = sample_rows(reader, weights)
    errors = [float(np.square(encoder.rounded(rows) - rows).sum()) for encoder in encoders]
    return [error / (errors[0] or 1) for error in errors]
