"""What a user could have instead: the whole model, quantized plainly to the output's size."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from regraft.encoding.encoders import ENCODERS, as_ggml_type
from regraft.exporting.gguf.mixes import bits_of, fitting
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.fit import Stage, scores_of
from regraft.fitting.results import TextScore
from regraft.fitting.teachers import Teacher
from regraft.formats.gguf.file import TensorType, decoded
from regraft.models import roles
from regraft.models.view import ModelView
from regraft.pruning.search import Trials
from regraft.tensors.arrays import transposed
from regraft.tensors.value import Value

_TYPES = ("Q8_0", "Q6_K", "Q5_K", "Q4_K")
_PASSES_TO_ROUND = 10
"""Rounding and decoding the weights takes about as long as writing them this many times."""


@dataclass(frozen=True, eq=False)
class Rounding(Stage):
    """It goes by the shapes alone, so it serves a family that has no GGUF too."""

    view: ModelView
    type: str
    title = "comparing with quantization"

    @classmethod
    def within(cls, view: ModelView, size: int) -> "Rounding":
        """The widest type that takes no more bytes, or else the narrowest."""
        choices = [cls(view, name) for name in _TYPES]
        return next((choice for choice in choices if choice.size <= size), choices[-1])

    @property
    def size(self) -> int:
        view = self.view
        saved = (
            value.spec.nbytes - value.spec.numel * bits_of(kind) / 8
            for name, value in view.tensors.items()
            if name not in view.ties and (kind := self._type_of(name))
        )
        return sum(value.spec.nbytes for value in set(view.checkpoint.tensors.values())) - round(sum(saved))

    def cost(self, forecast: Forecast) -> Cost:
        return forecast.judging().after(_PASSES_TO_ROUND * forecast.writing(forecast.model_bytes))

    def scores(self, trials: Trials, teachers: Sequence[Teacher]) -> list[TextScore]:
        sources = {name: self.view.ties.get(name, name) for name in self.view.tensors}
        rounded = {name: self._rounded(one, kind) for name, one in sources.items() if (kind := self._type_of(one))}
        with trials.started(self.view.checkpoint) as model:
            model.replace(rounded)
            model.weights.write_out(trials.work.scratch, only_head=True)  # Each batch reads it.
            return scores_of(model, teachers)

    def _type_of(self, name: str) -> str | None:
        """None for what stays as it is: vectors, routers, and rows that are not whole blocks."""
        spec = self.view.tensors[name].spec
        if len(spec.shape) < 2 or not spec.is_float or name.endswith("bias") or name in self._routers:
            return None
        kind = fitting(self.type, spec.shape[-2 if self.view.architecture.is_transposed(name) else -1])
        return kind if kind in ENCODERS else None

    @cached_property
    def _routers(self) -> set[str]:
        return set(roles.router_tensors(self.view.architecture.shapes))

    def _rounded(self, name: str, kind: str) -> Value:
        is_transposed, value = self.view.architecture.is_transposed(name), self.view.tensors[name]
        rows = transposed(value) if is_transposed else value
        rows = decoded(as_ggml_type(rows, kind, name), TensorType(kind, rows.spec.shape), name)
        return transposed(rows) if is_transposed else rows
