"""`--budget`: giving each tensor the type in which its bytes lower the KL most."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from regraft import wording
from regraft.encoding.encoders import ENCODERS
from regraft.errors import RegraftError
from regraft.exporting.export import Export, Types
from regraft.exporting.gguf import mixes
from regraft.exporting.gguf.export import GgufExport
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.fisher import cost_of_sweep
from regraft.fitting.fit import Step, Student
from regraft.fitting.forms import Form
from regraft.formats.gguf.file import TensorType
from regraft.models.view import ModelView
from regraft.quantizing.form import Quantized
from regraft.quantizing.rungs import Rung
from regraft.quantizing.sensitivity import SWEPT_TOKENS, Costs, costs_of

_MOST_PADDING = 31
_PLAIN_MIXES = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "IQ4_XS", "Q3_K_M", "IQ3_M", "IQ3_S", "IQ3_XS"),
    *("IQ3_XXS", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
)
"""The closest first."""


@dataclass(frozen=True)
class Allocation(Step):
    export: GgufExport
    view: ModelView
    """That of the form which it is for."""
    choices: Mapping[str, Sequence[str]]
    """The types that each tensor may have, the narrowest first."""
    spare: int
    """What the budget leaves when every tensor has its narrowest."""
    known: Costs
    """Budgets with the same choices share this, and the first fills it."""

    name, title = "types", "choosing the types"

    @classmethod
    def of(cls, rung: Rung, view: ModelView, known: Costs) -> "Allocation":
        """A mix that is named beside the budget sets the fewest bits that a tensor may have."""
        export, types, budget = rung.export, rung.types, rung.budget
        assert isinstance(export, GgufExport) and budget
        least = math.floor(mixes.bits_of(mixes.MAIN_TYPES[rung.to])) if rung.to else 0
        choices = {
            name: [kind for kind in _types_for(route.width) if mixes.bits_of(kind) >= least]
            for name, route in export.routes.items()
            if types[name] in ENCODERS and name not in rung.surviving
        }
        narrowest = {**types, **{name: kinds[0] for name, kinds in choices.items()}}
        size = _size_of(export, narrowest) + _MOST_PADDING * len(choices)
        if size > budget:
            enough = wording.size_as_typed(size * 1.005)
            raise RegraftError(
                f"--budget is {wording.size(budget)}, and this model needs --budget {enough} at the least."
            )
        return cls(export, view, choices, budget - size, known)

    @property
    def plain_mix(self) -> Types:
        """What it has to beat: the closest of llama.cpp's own mixes that the budget holds."""
        shapes = {name: route.shape for name, route in self.export.routes.items()}
        for mix in _PLAIN_MIXES:
            named = mixes.types_in_mix(mix, shapes, self.export.fields, has_text=True)
            types = {name: max(named[name], kinds[0], key=mixes.bits_of) for name, kinds in self.choices.items()}
            if sum(map(self._extra_bytes, types, types.values())) <= self.spare:
                return types
        return {name: kinds[0] for name, kinds in self.choices.items()}

    def applies_to(self, form: Form) -> bool:
        return form.view is self.view

    def cost(self, forecast: Forecast) -> Cost:
        return cost_of_sweep(forecast, min(forecast.fitting_tokens, SWEPT_TOKENS))

    def run(self, student: Student) -> Form:
        form = student.form
        assert isinstance(form, Quantized)
        measure = partial(costs_of, student.work, form, student.fitted_to, self.choices)
        self.known.update(student.remembered("costs", self.known.copy if self.known else measure))
        # Nothing is known of a tensor that the text does not reach, such as a draft head, so it keeps its type.
        kept = sum(self._extra_bytes(name, form.types[name]) for name in self.choices if name not in self.known)
        options = {
            name: [(self._extra_bytes(name, kind), costs[kind]) for kind in self.choices[name]]
            for name, costs in self.known.items()
        }
        chosen = {name: self.choices[name][index] for name, index in allocate(options, self.spare - kept).items()}
        return form.with_types({**form.types, **chosen})

    def _extra_bytes(self, name: str, kind: str) -> int:
        shape = self.export.routes[name].shape
        return TensorType(kind, shape).spec.nbytes - TensorType(self.choices[name][0], shape).spec.nbytes


def allocate(options: Mapping[str, Sequence[tuple[int, float]]], spare: int) -> dict[str, int]:
    """Which of its (bytes, cost) each tensor gets. The step that saves most for each byte is taken until none fits."""
    chosen, steps = dict.fromkeys(options, 0), list[tuple[float, str, int, int]]()

    def offer(name: str) -> None:
        size, cost = options[name][chosen[name]]
        possible = [
            ((lower - cost) / (larger - size), name, index, larger - size)
            for index, (larger, lower) in enumerate(options[name])
            if 0 < larger - size <= spare and lower < cost
        ]
        if possible:
            heapq.heappush(steps, min(possible))

    for name in options:
        offer(name)
    while steps:
        _, name, index, extra = heapq.heappop(steps)
        if extra <= spare:
            chosen[name], spare = index, spare - extra
        offer(name)
    return chosen


def _types_for(width: int) -> list[str]:
    """Beside the types with blocks of 256, only the widest of those with blocks of 32 is worth its bytes."""
    fitting = [kind for kind in ENCODERS if mixes.fitting(kind, width) == kind]
    in_large_blocks = [kind for kind in fitting if mixes.fitting(kind, 32) != kind]
    return sorted(
        [*in_large_blocks, "Q8_0"] if in_large_blocks else fitting, key=lambda kind: (mixes.bits_of(kind), kind)
    )


def _size_of(export: Export, types: Types) -> int:
    return export.plan(types, {name: export.encode(name, kind) for name, kind in types.items()}).nbytes
