"""Running a model on shards of a text, as jobs on a cluster. Each job opens the model for itself."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.models.classes import Classes
from regraft.models.running.memory import MODELLING_CODE, Footprint
from regraft.models.running.model import RunningModel
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value

_Shard = TypeVar("_Shard")
_T = TypeVar("_T")


@dataclass(frozen=True)
class _Description:
    label: str
    tensors: tuple[tuple[str, Value], ...]
    files: tuple[tuple[tuple[str, Any], ...], ...]
    context: int
    trust_remote_code: bool

    @classmethod
    def of(cls, model: RunningModel) -> "_Description":
        files = tuple(
            tuple((name, file.absolute() if isinstance(file, Path) else file) for name, file in side.items())
            for side in model.files
        )
        tensors = tuple(model.view.checkpoint.tensors.items())
        return cls(model.label, tensors, files, model.context, model.classes.trust_remote_code)

    def opened(self, runner: Runner) -> RunningModel:
        own, *lent = map(dict, self.files)
        checkpoint = Checkpoint(self.label, dict(self.tensors), own, ())
        return RunningModel(runner, Classes(self.trust_remote_code), checkpoint, lent, context=self.context).start()


def in_shards(
    model: RunningModel,
    function: Callable[[RunningModel, _Shard, Path], _T],
    shards: Sequence[_Shard],
    scratch: Path,
    *,
    need: int,
) -> list[_T]:
    """`function(model, shard, scratch)` for each shard. It takes `need` bytes, if the model streams."""
    description, holds = _Description.of(model), MODELLING_CODE + model.weights.resident_bytes + need
    arguments = ((description, function, pickle.dumps(shard), scratch) for shard in shards)
    return model.runner.run(None, [Job(_run, one, 0, holds, Footprint(model).further_weights) for one in arguments])


def _run(reader: Reader, description: _Description, function: Callable[..., _T], shard: bytes, scratch: Path) -> _T:
    with Runner(workers=1) as runner:
        runner.use_torch(reader.device)
        with description.opened(runner) as model:
            return function(model, pickle.loads(shard), scratch)
