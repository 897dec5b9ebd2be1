"""A step that solves one layer after another, in a single pass through the blocks.

A layer is solved when all the text has reached it, and runs with its new weight as that will be saved. So each layer
can correct the errors of those before it, and only one block of each model is in memory.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.fit import Step, Student
from regraft.fitting.forms import Form
from regraft.fitting.layers import CHUNK_ROWS, Layer
from regraft.fitting.side_by_side import RESIDENT_BYTES, SideBySide
from regraft.fitting.teachers import Teacher
from regraft.models.running.memory import Footprint
from regraft.models.running.model import RunningModel
from regraft.models.running.parking import can_park
from regraft.tensors.names import owner_of
from regraft.tensors.value import Value

# Measured peaks are so much above the tensors that are counted here, for temporaries and the gaps that they leave.
_UNCOUNTED, _MOST_UNCOUNTED = 0.55, 1_200_000_000


class LayerByLayer(Step):
    """A step that takes its text through the blocks once, and stops at the layers."""

    runs_teachers = True
    """Whether the solver needs what reaches each layer in the teachers."""

    @abstractmethod
    def modules(self, form: Form, model: RunningModel, teachers: Sequence[Teacher]) -> list[str]:
        """The linear layers, routers and stacks of experts to stop at."""

    @abstractmethod
    def cost_of_layer(self, forecast: Forecast, width: int, outputs: int, tokens: int) -> Cost: ...

    def streams(self, forecast: Forecast) -> int:
        """How many models each token goes through."""
        return 1 + self.runs_teachers

    def cost(self, forecast: Forecast) -> Cost:
        model, tokens, sides = forecast.model, forecast.fitting_tokens, self.streams(forecast)
        footprint, seconds, memory, scratch = Footprint(model), 0.0, 0, 0
        modules = self.modules(forecast.starts[0], model, forecast.teachers)
        for (_, width, experts), outputs in _inputs(model, modules).items():
            routed = min((model.text_field("num_experts_per_tok") or 2) / experts, 1)
            one = self.cost_of_layer(forecast, width, outputs, int(routed * tokens))
            seconds, scratch = seconds + experts * one.seconds, scratch + experts * one.scratch
            memory = max(memory, one.memory + 4 * CHUNK_ROWS * (4 * width + outputs))
        states = sides * footprint.states(tokens, inside_blocks=True)
        resident = min(states, RESIDENT_BYTES) if can_park(model.device) else states
        blocks = max(sides - 1, 1) * model.weights.block_bytes
        blocks += sum(one.weights.block_bytes for one in forecast.models if sides > 1)
        counted = resident + max(blocks + max(memory, footprint.activations()), footprint.one_pass)
        return Cost(
            seconds + sides * forecast.passes(tokens, fast=True),
            counted + min(int(_UNCOUNTED * counted), _MOST_UNCOUNTED),
            scratch + states - resident,
        )


class Sequential(LayerByLayer):
    """Each layer runs with its new weight as soon as it is solved."""

    @abstractmethod
    def solve(self, student: Student, layers: Sequence[Layer]) -> Mapping[str, Value]:
        """New parts for the form. The layers are one, or the same matrix of each expert of a stack."""

    def is_fast(self, student: Student) -> bool:
        """Whether bf16 is accurate enough."""
        return True

    def run(self, student: Student) -> Form:
        return student.form.with_parts(student.remembered("parts", partial(self._solve_all, student)))

    def _solve_all(self, student: Student) -> dict[str, Value]:
        model, teachers, parts = student.model, student.fitted_to, dict[str, Value]()
        models = list(dict.fromkeys(teacher.model for teacher in teachers))
        if not (modules := self.modules(student.form, model, teachers)):
            return parts
        with ExitStack() as undo:
            for one in (model, *models):
                undo.enter_context(one.fast(self.is_fast(student)))
            walk = SideBySide(model, teachers, modules, student.work.scratch, runs_teachers=self.runs_teachers)
            for layers in walk:
                solved = student.remembered(layers[0].names[0], partial(self.solve, student, layers))
                model.replace(student.form.weights_of(solved))
                parts |= solved
                del layers
            if student.needs_targets:
                walk.give_targets()
        return parts


def _inputs(model: RunningModel, modules: Sequence[str]) -> Counter[tuple[str, int, int]]:
    """The outputs that each input feeds, by its module, width and number of experts. Shapes alone give a fair guess."""
    outputs: Counter[tuple[str, int, int]] = Counter()
    for module in modules:
        for name in stack.matrices if (stack := model.weights.stacks.get(module)) else [f"{module}.weight"]:
            *experts, rows, columns = model.architecture.shapes[name]
            width, height = (rows, columns) if model.architecture.is_transposed(name) else (columns, rows)
            outputs[name if experts else owner_of(module), width, experts[0] if experts else 1] += height
    return outputs
