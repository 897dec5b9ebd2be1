"""The planner behind `sae scan`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from regraft import wording
from regraft.checkpoint.staging import Stage, Target
from regraft.data.corpus import Shard
from regraft.engine import progress
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan, write
from regraft.formats import datafiles
from regraft.formats.receipt import Entry
from regraft.inputs import Model
from regraft.models.classes import Classes
from regraft.models.identity import identify
from regraft.provenance import describe_files, describe_inputs
from regraft.sae import export, maxacts
from regraft.sae.batching import counted_by, pass_bytes
from regraft.sae.instrument import Rig, trained_on
from regraft.sae.maxacts import MaxActs
from regraft.sae.opening import MAX_ACTS_FILE, SaeFiles, TokenizerFiles, describe
from regraft.sae.passes import Tally, Windowing, scan_shard, survey
from regraft.sae.results import ScanResult
from regraft.sae.top import Array, Entries, Repeats, TopWindows
from regraft.sae.vocabulary import Vocabulary
from regraft.tensors.derived import spill
from regraft.tensors.value import Ref

_SURVEYED_SHARDS = 8
_FIRST_WAVE, _LARGEST_WAVE = 8, 256
_POOR_RECONSTRUCTION = 0.5


@dataclass
class _Totals:
    top: TopWindows
    fire_counts: Array
    repeats: Repeats = field(default_factory=Repeats)
    tokens: Array = field(default_factory=lambda: np.zeros(3, np.int64))
    windows: int = 0

    def add(self, tally: Tally) -> None:
        self.top.offer(Entries(*map(_array, tally.entries)))
        self.fire_counts += _array(tally.fire_counts)
        self.repeats.add(_array(tally.keys), repeats := _array(tally.repeats))
        self.tokens += tally.tokens
        self.windows += int(repeats.sum())


class Scanning:
    def __init__(
        self,
        runner: Runner,
        classes: Classes,
        model: Model,
        sae: SaeFiles,
        documents: dict[Shard, int],
        windowing: Windowing,
        *,
        maemm: bool,
        on_ray: bool,
    ) -> None:
        if maemm:
            export.require_exportable(sae.layout, sae.label)
        self.runner, self.classes, self.sae, self.windowing, self.maemm = runner, classes, sae, windowing, maemm
        self.shards, self.documents = list(documents), sum(documents.values())
        self.model, self.any_base = model.checkpoint(runner, classes), model.any_base
        self.rig = Rig.of(self.model, classes, sae.label, sae.layout)

        features, matrix = sae.layout.features, 4 * sae.layout.features * sae.layout.width
        self.table_bytes = TopWindows.nbytes(features, windowing.top, windowing.length)
        tokens = windowing.batch_size * windowing.length
        batch = pass_bytes(tokens, sae.layout.width) + 4 * tokens * 3 * features
        self.scan_holds = batch + 2 * self.table_bytes
        self.export_holds = 5 * matrix + self.table_bytes if maemm else 0
        survey_holds = batch + 2 * matrix
        most = max(self.scan_holds, self.export_holds, survey_holds)
        # On Ray each job needs the model for itself. Threads share it, so it is taken off the budget once.
        self.own_model = self.rig.nbytes * on_ray
        shared = 0 if on_ray else self.rig.nbytes + self.table_bytes
        runner.require_room("Scanning", shared + self._job_need(most))
        if not on_ray:
            self.rig = self.rig.built_here(runner, classes)
        runner.budget.keep(shared)

        sample = tuple(self.shards[:: -(-len(self.shards) // _SURVEYED_SHARDS)])
        job = Job(survey, (self.rig, sample, windowing), 1, self.own_model + survey_holds)
        ((self.origin, self.reconstruction),) = runner.run("Sampling", [job])
        self.warnings = [*self.model.warnings, *self._warnings()]
        for warning in self.warnings:
            progress.display.get().warn(warning)

    def preview(self, target: Target) -> ScanResult:
        layout = self.sae.layout
        return ScanResult(
            model=self.model.label,
            sae=self.sae.label,
            text=self.shards[0].file.label,
            output=target.label,
            dry_run=True,
            architecture=layout.architecture,
            features=layout.features,
            width=layout.width,
            module=str(self.origin.module),
            layer=self.origin.layer,
            documents=self.documents,
            size=layout.features * (self.windowing.top * (8 * self.windowing.length + 20) + 8),
            median_norm=self.origin.median_norm or 0,
            reconstruction=self.reconstruction,
            files=[MAX_ACTS_FILE, *[export.MAX_ACTS_FILE, export.SAE_FILE] * self.maemm],
            notes=list(self.model.notes),
            warnings=self.warnings,
        )

    def run(self, stage: Stage) -> ScanResult:
        preview = self.preview(stage.target)
        stage.require_space(preview.size)
        identity = identify(self.runner, self.classes, self.model)
        inputs = describe_inputs(self.runner, "model", self.model, identity)
        self.origin = self.origin.model_copy(update={"model_fingerprint": identity})
        vocabulary = self._vocabulary()

        totals = self._scan(stage)
        tables = {
            name: spill(stage.scratch, torch.from_numpy(own)) for name, own in _tables(totals, vocabulary).items()
        }
        exported, notes = self._export(stage, tables)
        tables[maxacts.ORIGIN] = spill(stage.scratch, maxacts.packed_origin(self.origin))
        written = write(self.runner, stage, Plan({MAX_ACTS_FILE: tables}, exported))

        seen, ordinary, counted = totals.tokens.tolist()
        if seen < totals.windows * self.windowing.length / 2:
            notes.append(f"Windows average {seen / totals.windows:.0f} tokens, because each line is a document.")
        by_rate = np.argsort(-totals.fire_counts, kind="stable")[: np.count_nonzero(totals.fire_counts)]
        found = {
            "dry_run": False,
            "windows": totals.windows,
            "tokens": counted,
            "special_tokens": seen - ordinary,
            "outliers": ordinary - counted,
            "duplicates": round(totals.repeats.share * totals.windows),
            "active_per_token": float(totals.fire_counts.sum() / counted),
            "dead": np.flatnonzero(totals.fire_counts == 0).tolist(),
            "firing_rates": _histogram(totals.fire_counts / counted),
            "samples": MaxActs(MAX_ACTS_FILE, written.tensors).samples(by_rate, vocabulary),
            "notes": [*preview.notes, *notes],
        }
        result = preview.model_copy(update=found)
        read = self.sae.layout.stored
        inputs += [describe(self.runner, datafiles.SAE, self.sae.source, read, self.origin.sae_fingerprint)]
        account = [Entry(tensor=name, action="computed") for name in tables]
        written.publish(
            "sae scan", self._options(), inputs + describe_files("text", self.shards[0].file), account, result
        )
        return result

    def _scan(self, stage: Stage) -> _Totals:
        """Shards run in waves. Each wave knows the peaks that it must reach, so it hands back less and less."""
        features, windowing, done = self.sae.layout.features, self.windowing, 0
        totals = _Totals(TopWindows(features, windowing.top, windowing.length), np.zeros(features, np.int64))
        with progress.steps("Scanning", len(self.shards)) as step:
            while wave := self.shards[done : done + min(max(done, _FIRST_WAVE), _LARGEST_WAVE)]:
                common = (windowing, self.origin.median_norm, totals.top.floor.tobytes(), stage.scratch)
                holds = self.own_model + self.scan_holds
                jobs = [Job(scan_shard, (self.rig, shard, *common), 1, holds) for shard in wave]
                with counted_by(step, len(jobs)):
                    for tally in self.runner.run("Scanning", jobs):
                        totals.add(tally)
                done += len(wave)
        return totals

    def _export(self, stage: Stage, tables: dict[str, Ref]) -> tuple[dict[str, Path], list[str]]:
        if not self.maemm:
            return {}, []
        arguments = (self.rig, tuple(tables.items()), self.origin, stage.scratch)
        job = Job(export.export, arguments, self.table_bytes, self.own_model + self.export_holds)
        ((sae, max_acts, rescaled),) = self.runner.run("Exporting", [job])
        note = (
            f"{export.SAE_FILE} needs a unit decoder, so {wording.count(rescaled, 'feature')} had to be rescaled. "
            f"Use it with {export.MAX_ACTS_FILE}, whose activations are rescaled to match."
        )
        return {file.label: file.path for file in (max_acts, sae)}, [note] * bool(rescaled)

    def _job_need(self, holds: int) -> int:
        return Job(survey, (self.rig,), 0, self.own_model + holds).need

    def _vocabulary(self) -> Vocabulary:
        if self.rig.built:
            return self.rig.built.vocabulary
        return Vocabulary.load(TokenizerFiles(self.model.label, (), self.model.files), self.classes.trust_remote_code)

    def _warnings(self) -> Iterator[str]:
        layout, explained = self.sae.layout, self.reconstruction.explained_variance
        if layout.doubt:
            yield layout.doubt
        if not explained >= _POOR_RECONSTRUCTION:
            share = f"only {wording.percent(explained)}" if explained > 0 else "none"
            yield (
                f"{self.sae.label} explains {share} of the variance at {self.origin.module} in {self.model.label}. "
                f"That usually means a wrong layer or model, or a missing --center or --input-scale."
                f"{trained_on(layout)}"
            )
        if self.maemm and self.origin.layer is None:
            yield f"The maemm trainers read the output of a block, which {self.origin.module} is not."

    def _options(self) -> dict[str, object]:
        return {
            **self.origin.model_dump(include={"module", "center", "input_scale"}),
            "window": self.windowing.length,
            "top": self.windowing.top,
            "batch_size": self.windowing.batch_size,
            "maemm": self.maemm,
            "any_base": self.any_base,
        }


def _array(value: Ref) -> Array:
    return value.read_bytes(range(value.spec.numel)).view(value.spec.dtype).reshape(value.spec.shape)


def _tables(totals: _Totals, vocabulary: Vocabulary) -> dict[str, Array]:
    top = totals.top
    top.sort()
    top.tokens[top.ranks == 0] = vocabulary.pad
    return {
        maxacts.TOKENS: top.tokens,
        maxacts.ACTS: top.acts,
        maxacts.LENGTHS: top.places[..., 2].astype(np.int32),
        maxacts.SOURCES: top.places[..., :2],
        maxacts.FIRE_COUNTS: totals.fire_counts,
        maxacts.COUNTED: np.array(totals.tokens[2]),
    }


def _histogram(rates: Array) -> dict[str, int]:
    counts = Counter((np.floor(2 * np.log10(rates[rates > 0])) / 2).tolist())
    return {f"{lower:g}": count for lower, count in sorted(counts.items())}
