"""What an adapter's values show. It needs no torch."""

from collections.abc import Iterator

from regraft import wording
from regraft.adapters.adapter import Adapter
from regraft.engine.digests import block_hashes
from regraft.engine.runner import Runner
from regraft.tensors.value import Stored


def value_faults(runner: Runner, adapter: Adapter) -> Iterator[str]:
    stored = [value for source in adapter.checkpoint.sources for value in source.stored]
    hashes = block_hashes(runner, stored)
    if damaged := [value.name for value in stored if not all(block.finite for block in hashes[value])]:
        yield f"NaN or infinite values in {wording.listing(damaged)}."


def value_warnings(adapter: Adapter) -> Iterator[str]:
    idle = [path for path, factors in adapter.factors.items() if _is_zero(factors.a) or _is_zero(factors.b)]
    if idle and not adapter.config.use_dora:
        which = "every module" if len(idle) == len(adapter.factors) else wording.listing(idle, 2)
        yield f"A factor is zero in {which}, as before training, so the LoRA changes nothing there."


def _is_zero(value: object) -> bool:
    return isinstance(value, Stored) and not any(value.read_bytes(block).any() for block in value.spec.blocks())
