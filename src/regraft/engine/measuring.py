"""The measuring round, which gives each `Measured` value its statistics before its blocks are read."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from regraft.engine.job import Job, compared_fields
from regraft.engine.runner import Runner
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Measured, Stored, Value

_Key = TypeVar("_Key")


def measured(runner: Runner, tensors: Mapping[_Key, Value]) -> dict[_Key, Value]:
    """The same tensors, ready to be read by many jobs. A value that reads another is measured in a round after it."""
    values, statistics = dict(tensors), dict[Measured, Hashable]()
    while True:
        filler = _Filler(statistics)
        values = {key: filler.fill(value)[0] for key, value in values.items()}
        if not filler.ready:
            return values
        # The largest first, so that no worker is left alone with an embedding at the end.
        ready = sorted(filler.ready, key=lambda value: -value.spec.nbytes)
        statistics = runner.run_keyed("Measuring", {one: Job(_measure, (one,), one.spec.nbytes) for one in ready})


class _Filler:
    """Puts statistics into values however deep, and collects those that can be measured next."""

    def __init__(self, statistics: Mapping[Measured, Hashable]) -> None:
        self.statistics = statistics
        self.ready: dict[Measured, None] = {}
        self._seen: dict[int, tuple[Any, bool]] = {}

    def fill(self, item: Any) -> tuple[Any, bool]:
        """The item with the statistics that are known, and whether it still lacks some."""
        if isinstance(item, Stored | Spec) or not (isinstance(item, tuple) or compared_fields(type(item))):
            return item, False
        if id(item) not in self._seen:
            self._seen[id(item)] = self._fill_parts(item)
        return self._seen[id(item)]

    def _fill_parts(self, item: Any) -> tuple[Any, bool]:
        is_unmeasured = isinstance(item, Measured) and item.is_unmeasured
        if is_unmeasured and item in self.statistics:
            return replace(item, statistics=self.statistics[item]), False
        names = compared_fields(type(item))
        parts = item if names is None else [getattr(item, name) for name in names]
        filled = [self.fill(part) for part in parts]
        if any(new is not old for old, (new, _) in zip(parts, filled, strict=True)):
            new_parts = [new for new, _ in filled]
            if names is None:
                item = getattr(type(item), "_make", tuple)(new_parts)
            else:
                item = replace(item, **dict(zip(names, new_parts, strict=True)))
        waits = any(lacks for _, lacks in filled)
        if is_unmeasured and not waits:
            self.ready[item] = None
        return item, waits or is_unmeasured


def _measure(reader: Reader, value: Measured) -> Hashable:
    return value.measure(reader)
