"""A quantized model as a form for the fitting engine. Its parts are the output's tensors, as they are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from regraft.exporting.export import Export, Types
from regraft.fitting.fit import Student
from regraft.fitting.forms import Form
from regraft.models.conversions import Group
from regraft.models.running.model import RunningModel
from regraft.models.view import own_view
from regraft.tensors.derived import cast
from regraft.tensors.value import Value
from regraft.workspace import Workspace


@dataclass(frozen=True, eq=False)
class Quantized(Form):
    export: Export
    types: Types
    copied: Mapping[str, Value]
    """These tensors are in their type already, so that rounding them again would move them."""

    @classmethod
    def of(cls, work: Workspace, export: Export, types: Types, copied: Mapping[str, Value]) -> "Quantized":
        # A stored copy of a tied embedding is not in the output, so the model must use the rounded one for both.
        tensors = {name: value for name, value in export.checkpoint.tensors.items() if name not in export.tied_copies}
        return cls(
            own_view(work.runner, work.classes, replace(export.checkpoint, tensors=tensors)), export, types, copied
        )

    def with_types(self, types: Types) -> "Quantized":
        copied = {name: value for name, value in self.copied.items() if types[name] == self.types[name]}
        return replace(self, types=types, copied=copied, parts={})

    @cached_property
    def stored(self) -> dict[str, Value]:
        """Every tensor of the output. One that no step has made has each weight at its nearest code."""
        nearest = {name: self.export.encode(name, self.types[name]) for name in self.export.routes}
        return {**nearest, **self.copied, **self.parts}

    @property
    def weights(self) -> dict[str, Value]:
        return {**self.view.tensors, **self.weights_of(self.stored)}

    def weights_of(self, parts: Mapping[str, Value]) -> Mapping[str, Value]:
        restored, view = self.export.restored(self.types, parts), self.view
        groups = dict.fromkeys(self._group_by_key[key] for key in restored if key in self._group_by_key)
        loaded = {
            name: value for one in groups for name, value in one.load({**view.checkpoint.tensors, **restored}).items()
        }
        return {tied: value for name, value in loaded.items() for tied in view.tied_to(name)}

    def outputs_of(self, name: str) -> list[str]:
        """The output's tensors that hold a parameter."""
        groups = (self.view.group_of[tied] for tied in self.view.tied_to(name) if tied in self.view.group_of)
        return list(
            dict.fromkeys(
                output for one in groups for key in one.stored for output in self._outputs_by_key.get(key, ())
            )
        )

    def is_rounded(self, output: str) -> bool:
        return output not in self.copied and self.export.encoder_of(self.types[output]) is not None

    @cached_property
    def group_size(self) -> int:
        """The most weights that share a step in any tensor."""
        encoders = ((self.export.encoder_of(self.types[name]), route) for name, route in self.export.routes.items())
        return max((encoder.group_size(route.width) for encoder, route in encoders if encoder), default=1)

    @cached_property
    def _group_by_key(self) -> dict[str, Group]:
        return {key: group for group in self.view.groups for key in group.stored}

    @cached_property
    def _outputs_by_key(self) -> dict[str, list[str]]:
        outputs: dict[str, list[str]] = {}
        for name, route in self.export.routes.items():
            for key in route.sources:
                outputs.setdefault(key, []).append(name)
        return outputs


def form_of(student: Student) -> Quantized:
    assert isinstance(student.form, Quantized)
    return student.form


def for_running(model: RunningModel, weights: Mapping[str, Value]) -> dict[str, Value]:
    """Rounded once to the type of the products, and not again for every batch."""
    dtype = str(model.fast_dtype).removeprefix("torch.")
    return {name: cast(value, dtype, name) for name, value in weights.items()}
