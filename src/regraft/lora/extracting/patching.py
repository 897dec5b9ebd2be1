"""Making the exact patch: for each parameter, the corrections from what `apply` will predict to the fine-tune."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from regraft.engine.derived import Joined, spill
from regraft.engine.digests import block_hashes
from regraft.engine.reader import Reader
from regraft.engine.runner import Job, Runner
from regraft.lora.lowrank import LowRank
from regraft.sources.adapted import Form
from regraft.sources.adapter import Factors
from regraft.sources.alignment import Pairing
from regraft.sources.patched import Predicted, encode
from regraft.sources.sidecar import PatchedTensor
from regraft.store.spec import Spec
from regraft.store.values import Ref, Value


@dataclass(frozen=True)
class Corrections:
    entries: list[PatchedTensor]
    tensors: dict[str, Value]
    elements: int
    corrected: int


def make_corrections(
    runner: Runner,
    scratch: Path,
    pairing: Pairing,
    factors: Mapping[str, LowRank],
    whole: Collection[str],
    rounds_twice: bool,
) -> Corrections:
    base, tuned = pairing.base.tensors, pairing.tuned.tensors
    names = [name for name in pairing.shared if pairing.first_name(name) == name and name not in whole]
    hashes = block_hashes(runner, [side[name] for name in names for side in (base, tuned)])
    predictions = {}
    for name in names:
        spec = tuned[name].spec
        old, new = ([block.value for block in hashes[side[name]]] for side in (base, tuned))
        if spec.is_float and (old != new or base[name].spec != spec):
            precisions = {block.precision for block in hashes[tuned[name]]}
            rounded = spec.as_dtype(precisions.pop()) if len(precisions) == 1 else spec
            change = factors.get(name)
            packed, form = (Factors(*change.packed()), change.form) if change else (None, Form.PLAIN)
            predictions[name] = Predicted(rounded, base[name], packed, form, rounds_twice)

    jobs = [Job(_correct, (own, tuned[name], scratch), 2 * own.spec.nbytes) for name, own in predictions.items()]
    entries, tensors, corrected = [], {}, 0
    for (name, predicted), blocks in zip(predictions.items(), runner.run("Patching", jobs), strict=True):
        lengths = [code.spec.numel if code else 0 for code, _ in blocks]
        tensors[name] = Joined(Spec("uint8", (sum(lengths),)), tuple(code for code, _ in blocks if code))
        corrected += sum(count for _, count in blocks)
        fields = {"dtype": tuned[name].spec.dtype, "precision": predicted.spec.dtype, "lengths": lengths}
        entries.append(PatchedTensor(names=pairing.names_of(name), rounds_twice=rounds_twice, **fields))  # type: ignore[arg-type]
    return Corrections(entries, dict(tensors), sum(own.spec.numel for own in predictions.values()), corrected)


def _correct(reader: Reader, predicted: Predicted, tuned: Value, scratch: Path) -> list[tuple[Ref | None, int]]:
    blocks: list[tuple[Ref | None, int]] = []
    for block in tuned.spec.blocks():
        code, count = encode(tuned.read(reader, block).to(predicted.spec.torch_dtype), predicted.read(reader, block))
        blocks.append((spill(scratch, torch.frombuffer(bytearray(code), dtype=torch.uint8)) if code else None, count))
    return blocks
