"""`merger.Averages` for a caller that has a runner and no workspace."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from regraft.checkpoint.checkpoint import Source
from regraft.engine.runner import Runner
from regraft.formats.receipt import Input
from regraft.merging import merger
from regraft.merging.parents import Parents
from regraft.options import PathLike
from regraft.provenance import describe_inputs
from regraft.workspace import Workspace


@dataclass(frozen=True)
class _Described(Parents):
    @property
    def sources(self) -> list[Source]:
        return [source for model in self.models.values() for source in model.sources]

    def describe(self, runner: Runner) -> Iterator[Input]:
        for name, model in self.models.items():
            role = "model" if name in self.merged else "files"
            yield from describe_inputs(runner, role, replace(model.base, sources=model.sources))


class Averages(merger.Averages):
    def __init__(
        self,
        runner: Runner,
        models: Sequence[PathLike],
        *,
        files_from: PathLike | None = None,
        dtype: str | None = None,
        **options: object,
    ) -> None:
        work = Workspace("soup", options)
        work.runner = runner
        super().__init__(work, models, files_from=files_from, dtype=dtype)
        self.inputs, self.aligned = _Described(**vars(self.merger.parents)), self.merger.aligned
        equal = self.merger.merge().checkpoint
        self.notes = list(dict.fromkeys([*work.notes, *equal.notes]))
        self.warnings = list(dict.fromkeys([*work.warnings, *equal.warnings]))
