"""Making the exact patch: for each parameter, the corrections from what `apply` will predict to the fine-tune."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from regraft.adapters.adapted import Form
from regraft.adapters.adapter import Factors
from regraft.adapters.patch import Predicted, encode
from regraft.delta.pairing import Pairing
from regraft.engine.digests import block_hashes
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan
from regraft.formats.sidecar import PATCH, PatchedTensor
from regraft.lora.lowrank import LowRank
from regraft.lora.results import PatchSummary
from regraft.tensors.derived import Joined, spill
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Ref, Value


@dataclass(frozen=True)
class Corrections:
    entries: list[PatchedTensor]
    tensors: dict[str, Value]
    elements: int
    corrected: int

    def summary(self) -> PatchSummary:
        size = Plan({PATCH: self.tensors}, {}).nbytes
        return PatchSummary(size=size, elements=self.elements, corrected=self.corrected)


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
    predictions, jobs = {}, {}
    # An unchanged tensor is listed too, for its dtype: the base that `apply` gets may have been upcast.
    for name in (name for name in names if tuned[name].spec.is_float):
        spec, change = tuned[name].spec, factors.get(name)
        precisions = {block.precision for block in hashes[tuned[name]]}
        rounded = spec.as_dtype(precisions.pop()) if len(precisions) == 1 else spec
        packed, form = (Factors(*change.packed()), change.form) if change else (None, Form.PLAIN)
        predictions[name] = Predicted(rounded, base[name], packed, form, rounds_twice)
        if [block.value for block in hashes[base[name]]] != [block.value for block in hashes[tuned[name]]]:
            jobs[name] = Job(_correct, (predictions[name], tuned[name], scratch), 2 * spec.nbytes)

    found = runner.run_keyed("Patching", jobs)
    entries: list[PatchedTensor] = []
    tensors: dict[str, Value] = {}
    for name, predicted in predictions.items():
        codes = [code for code, _ in found[name]] if name in found else [None] * len(predicted.spec.blocks())
        lengths = [code.spec.numel if code else 0 for code in codes]
        tensors[name] = Joined(Spec("uint8", (sum(lengths),)), tuple(filter(None, codes)))
        fields = {"names": pairing.names_of(name), "dtype": tuned[name].spec.dtype, "precision": predicted.spec.dtype}
        entries.append(PatchedTensor.model_validate(fields | {"rounds_twice": rounds_twice, "lengths": lengths}))
    corrected = sum(count for blocks in found.values() for _, count in blocks)
    return Corrections(entries, tensors, sum(tuned[name].spec.numel for name in found), corrected)


def _correct(reader: Reader, predicted: Predicted, tuned: Value, scratch: Path) -> list[tuple[Ref | None, int]]:
    blocks: list[tuple[Ref | None, int]] = []
    for block in tuned.spec.blocks():
        code, count = encode(tuned.read(reader, block).to(predicted.spec.torch_dtype), predicted.read(reader, block))
        blocks.append((spill(scratch, torch.frombuffer(bytearray(code), dtype=torch.uint8)) if code else None, count))
    return blocks
