"""A base and its fine-tune, matched parameter by parameter."""

from dataclasses import dataclass
from functools import cached_property

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.runner import Runner
from regraft.models.classes import Classes
from regraft.models.view import ModelView, view_of
from regraft.tensors.names import absent_submodel, ancestors


@dataclass(frozen=True, eq=False)
class Pairing:
    """Both are seen through the fine-tune's class, as the user of an adapter between them would load the base."""

    base: ModelView
    tuned: ModelView

    @classmethod
    def of(cls, runner: Runner, classes: Classes, base: Checkpoint, tuned: Checkpoint) -> "Pairing":
        # Weights saved without a config are taken to be of the base's class.
        architecture = classes.own(tuned if tuned.config or classes.own(base).unchecked else base)
        return cls(view_of(runner, base, classes.like(base, architecture)), view_of(runner, tuned, architecture))

    @cached_property
    def shared(self) -> list[str]:
        base = self.base.tensors
        return [
            name for name, new in self.tuned.tensors.items() if name in base and base[name].spec.shape == new.spec.shape
        ]

    @cached_property
    def reshaped(self) -> list[str]:
        shared = set(self.shared)
        return [name for name in self.tuned.tensors if name in self.base.tensors and name not in shared]

    @cached_property
    def added(self) -> list[str]:
        return [name for name in self.tuned.tensors if name not in self.base.tensors]

    @cached_property
    def removed(self) -> list[str]:
        return [name for name in self.base.tensors if name not in self.tuned.tensors]

    @property
    def same_family(self) -> bool:
        """Whether the base loads as the fine-tune's class, with most of the tensors that it needs."""
        classes = {view.architecture.class_name for view in (self.base, self.tuned)}
        return len(classes) == 1 and 4 * len(self.shared + self.reshaped) > len(self.tuned.tensors)

    def names_of(self, name: str) -> list[str]:
        """Every name of a parameter that is tied on both sides, its source first."""
        on_base = self.base.tied_to(name) if name in self.base.tensors else None
        return [other for other in self.tuned.tied_to(name) if on_base is None or other in on_base]

    def first_name(self, name: str) -> str:
        return self.names_of(name)[0]

    def outermost_absent(self, name: str) -> str:
        """The largest part of the model around one of the base's tensors that the fine-tune has nothing of."""
        return next((module for module in ancestors(name) if module not in self._tuned_modules), name)

    def in_dropped_submodel(self, name: str) -> bool:
        """Whether the fine-tune lacks a whole sub-model around this tensor, as opposed to a layer or a piece of one."""
        return absent_submodel(name, self._tuned_modules) is not None

    @cached_property
    def _tuned_modules(self) -> set[str]:
        return {module for name in self.tuned.tensors for module in ancestors(name)}
