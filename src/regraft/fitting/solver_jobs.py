"""Handing layers to a solver: here, or on a cluster as a job for each layer or expert.

A job cannot reach the paused passes that a layer's rows come from, so it is given copies in the scratch folder.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from uuid import uuid4

import torch

from regraft.engine.job import Job
from regraft.fitting.layers import Layer, Tokens
from regraft.tensors.reader import Reader
from regraft.workspace import Workspace

_T = TypeVar("_T")


def solved(work: Workspace, solver: Callable[..., _T], groups: Iterable[Sequence[Layer]]) -> Iterator[_T]:
    """`solver(*layers)` for each group, one result at a time. A cluster needs a solver that can be pickled."""
    if not work.runner.is_distributed:
        yield from (solver(*layers) for layers in groups)
        return
    with TemporaryDirectory(dir=work.scratch) as name:
        folder, jobs = Path(name), []
        for layers in groups:
            copies = [_Copy(layer, folder) for layer in layers]
            jobs.append(Job(_solve, (_saved((solver, copies), folder),), 0, max(copy.need for copy in copies)))
        yield from (_loaded(path, work.runner.device) for path in work.runner.run(None, jobs))


class _Copy:
    """A layer in files, from which it is read a batch at a time."""

    def __init__(self, layer: Layer, folder: Path) -> None:
        self._tokens: dict[bool, list[Path]] = {False: [], True: []}
        teachers, own = set[int](), {name: layer.own(name) for name in layer.names}
        for validation, paths in self._tokens.items():
            for tokens in layer.tokens(validation):
                paths.append(_saved(tokens, folder))
                teachers.add(tokens.teacher)
        taught = {(teacher, name): layer.taught(teacher, name) for teacher in teachers for name in layer.names}
        self._linears = {key: _saved(one.cloned(), folder) for key, one in (*own.items(), *taught.items())}
        self._rest = {name: getattr(layer, name) for name in ("names", "expert", "width", "dtype", "is_bridge")}
        self.need = 4 * layer.width * (3 * layer.width + 4 * sum(len(one.weight) for one in own.values()))

    def layer(self, device: str) -> Layer:
        read = partial(_loaded, device=device)

        def tokens(validation: bool) -> Iterator[Tokens]:
            return map(read, self._tokens[validation])

        return Layer(
            **self._rest,
            device=device,
            tokens=tokens,
            own=lambda name: read(self._linears[name]),
            taught=lambda teacher, name: read(self._linears[teacher, name]),
        )


def _solve(reader: Reader, path: Path) -> Path:
    solver, copies = _loaded(path, "cpu")
    return _saved(solver(*(copy.layer(reader.device) for copy in copies)), path.parent)


def _saved(item: object, folder: Path) -> Path:
    torch.save(item, path := folder / uuid4().hex)
    return path


def _loaded(path: Path, device: str) -> Any:
    """Only what this run has just saved itself."""
    return torch.load(path, map_location=device, weights_only=False, mmap=True)
