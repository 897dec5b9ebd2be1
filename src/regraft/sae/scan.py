"""The planner behind `sae scan`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor
from torch.nn import functional

from regraft import wording
from regraft.checkpoint.staging import Stage, Target
from regraft.data.corpus import Shard
from regraft.data.text import Passage
from regraft.engine import progress
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan, write
from regraft.errors import RegraftError
from regraft.formats import datafiles
from regraft.formats.banks import Origin
from regraft.formats.receipt import Entry
from regraft.inputs import Model
from regraft.models.classes import Classes
from regraft.models.identity import identify
from regraft.provenance import describe_files, describe_inputs
from regraft.sae import maemm_export, maxacts
from regraft.sae.activations import Batch, HookedModel, HookedModelLoader, counted_by, pass_bytes, trained_on
from regraft.sae.arguments import MAX_ACTS_FILE, SaeFiles, TokenizerFiles, describe
from regraft.sae.autoencoder import read_whole
from regraft.sae.maxacts import MaxActs
from regraft.sae.results import Reconstruction, ScanResult
from regraft.sae.top_windows import Array, Entries, Repeats, TopWindows
from regraft.sae.windows import WindowCodec, slices
from regraft.tensors.derived import spill
from regraft.tensors.reader import Reader
from regraft.tensors.value import Ref

_SURVEYED_TOKENS = 2048
_DOCUMENTS_AT_ONCE = 64
_TINY = 1e-30


@dataclass(frozen=True)
class Windowing:
    length: int
    top: int
    batch_size: int


class CorpusSample(NamedTuple):
    origin: Origin
    reconstruction: Reconstruction


class ShardCounts(NamedTuple):
    """What one shard adds to a scan."""

    entries: tuple[Ref, ...]
    fire_counts: Ref
    keys: Ref
    repeats: Ref
    """How often the window of each key occurs."""
    tokens: tuple[int, ...]
    """All of them, the ordinary ones, and those that counted."""


class _Window(NamedTuple):
    ids: tuple[int, ...]
    line: int
    offset: int

    @property
    def key(self) -> int:
        return int.from_bytes(blake3(np.array(self.ids, "<i4").tobytes()).digest(8), "little", signed=True)


def survey(reader: Reader, loader: HookedModelLoader, shards: tuple[Shard, ...], windowing: Windowing) -> CorpusSample:
    """Run a sample from across the corpus. Taking the median norm from it keeps the filter the same in every batch."""
    hooked, length = loader.on(reader.device), windowing.length
    if length > hooked.longest:
        raise RegraftError(f"--window is {length:,}, but {loader.label} takes at most {hooked.longest:,} tokens.")
    share = -(-_SURVEYED_TOKENS // (length * len(shards)))
    windows = []
    for shard in shards:
        documents = shard.documents()
        spread = documents[:: -(-len(documents) // share)]
        cut = [list(islice(_windows(hooked, [document], length), share)) for document in spread]
        windows += [window.ids for own in cut for window in own[: -(-share // len(cut))]]
    hidden, median = hooked.sample(windows, windowing.batch_size)
    sae, place, decoder = hooked.sae, hooked.tap.place, read_whole(reader, loader.layout.decoder)
    rebuilt = torch.cat([sae.reconstruct(part, decoder) for part in hidden.split(windowing.batch_size * length)])
    seen = sae.seen(hidden)
    unexplained = (rebuilt - seen).square().sum() / (seen - seen.mean(0)).square().sum().clamp(min=_TINY)
    origin = Origin(
        sae_fingerprint=hooked.sae_fingerprint,
        model=loader.label,
        vocabulary=hooked.vocabulary.digest,
        module=place.name,
        layer=place.layer,
        center=loader.layout.center,
        input_scale=loader.layout.input_scale,
        median_norm=median,
    )
    cosine = float(functional.cosine_similarity(rebuilt, seen).mean())
    return CorpusSample(
        origin, Reconstruction(tokens=len(hidden), explained_variance=1 - float(unexplained), cosine=cosine)
    )


def scan_shard(
    reader: Reader,
    loader: HookedModelLoader,
    shard: Shard,
    windowing: Windowing,
    median_norm: float,
    floor: bytes,
    folder: Path,
) -> ShardCounts:
    """`floor` has, for each feature, a peak below which earlier shards have left no room."""
    hooked, features = loader.on(reader.device), loader.layout.features
    windows, repeats = _distinct(_windows(hooked, shard.documents(), windowing.length))
    keys = np.array([window.key for window in windows], np.int64)
    places = np.array([(own.line, own.offset, len(own.ids)) for own in windows], np.int64)
    top = TopWindows(features, windowing.top, windowing.length)
    earlier = np.frombuffer(floor, np.float32).clip(min=_TINY)
    fire_counts, tokens = torch.zeros(features, dtype=torch.int64), torch.zeros(3, dtype=torch.int64)
    for part in slices(len(windows), windowing.batch_size):
        reader.stop_if_cancelled()
        batch = hooked.read([window.ids for window in windows[part]])
        counted = batch.counted(median_norm)
        acts = hooked.sae.encode(batch.hidden.flatten(0, 1)).unflatten(0, counted.shape)
        acts[torch.nonzero(~counted, as_tuple=True)] = 0
        least = torch.from_numpy(np.maximum(earlier, top.floor)).to(acts.device)
        top.offer(_entries(hooked, batch, acts, least, keys[part], places[part], windowing.length))
        weights = torch.from_numpy(repeats[part])
        fire_counts += _fired(acts, weights)
        tokens += (torch.stack([batch.is_real, batch.is_ordinary, counted]).sum(2).cpu() * weights).sum(1)
    arrays = (*top.entries(), keys, repeats)
    *entries, spilled_keys, spilled_repeats = (spill(folder, torch.from_numpy(array)) for array in arrays)
    return ShardCounts(
        tuple(entries), spill(folder, fire_counts), spilled_keys, spilled_repeats, tuple(tokens.tolist())
    )


def _windows(hooked: HookedModel, documents: list[tuple[int, Passage]], length: int) -> Iterator[_Window]:
    for part in slices(len(documents), _DOCUMENTS_AT_ONCE):
        encoded = hooked.vocabulary.encode([hooked.live.rendered(passage) for _, passage in documents[part]])
        for (line, _), ids in zip(documents[part], encoded, strict=True):
            yield from (_Window(tuple(ids[own]), line, own.start) for own in slices(len(ids), length))


def _distinct(windows: Iterator[_Window]) -> tuple[list[_Window], Array]:
    """The first of each, and how often it occurs. They are sorted by length, so that a batch has little padding."""
    firsts: dict[tuple[int, ...], _Window] = {}
    counts: Counter[tuple[int, ...]] = Counter()
    for window in windows:
        firsts.setdefault(window.ids, window)
        counts[window.ids] += 1
    ordered = sorted(firsts.values(), key=lambda window: -len(window.ids))
    return ordered, np.array([counts[window.ids] for window in ordered], np.int64)


def _entries(
    hooked: HookedModel, batch: Batch, acts: Tensor, least: Tensor, keys: Array, places: Array, length: int
) -> Entries:
    """The windows that may enter a feature's top. Only they leave the device."""
    windows, features = torch.nonzero(acts.amax(1) >= least, as_tuple=True)
    padding = (0, length - acts.shape[1])
    chosen = functional.pad(acts[windows, :, features], padding).cpu().numpy()
    tokens = functional.pad(batch.ids.int(), padding, value=hooked.vocabulary.pad).cpu().numpy()
    rows = windows.cpu().numpy()
    return Entries(features.cpu().numpy(), keys[rows], chosen, tokens[rows], places[rows])


def _fired(acts: Tensor, weights: Tensor) -> Tensor:
    """On how many tokens each feature is active. It overwrites the activations."""
    in_window = acts.ne_(0).sum(1)
    return (in_window.long() * weights.to(acts.device)[:, None]).sum(0).cpu()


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

    def add(self, tally: ShardCounts) -> None:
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
            maemm_export.require_exportable(sae.layout, sae.label)
        self.runner, self.classes, self.sae, self.windowing, self.maemm = runner, classes, sae, windowing, maemm
        self.shards, self.documents = list(documents), sum(documents.values())
        self.model, self.any_base = model.checkpoint(runner, classes), model.any_base
        self.loader = HookedModelLoader.of(self.model, classes, sae.label, sae.layout)

        features, matrix = sae.layout.features, 4 * sae.layout.features * sae.layout.width
        self.table_bytes = TopWindows.nbytes(features, windowing.top, windowing.length)
        tokens = windowing.batch_size * windowing.length
        batch = pass_bytes(tokens, sae.layout.width) + 4 * tokens * 3 * features
        self.scan_holds = batch + 2 * self.table_bytes
        self.export_holds = 5 * matrix + self.table_bytes if maemm else 0
        survey_holds = batch + 2 * matrix
        most = max(self.scan_holds, self.export_holds, survey_holds)
        # On Ray each job needs the model for itself. Threads share it, so it is taken off the budget once.
        self.own_model = self.loader.nbytes * on_ray
        shared = 0 if on_ray else self.loader.nbytes + self.table_bytes
        runner.require_room("Scanning", shared + self._job_need(most))
        if not on_ray:
            self.loader = self.loader.built_here(runner, classes)
        runner.budget.keep(shared)

        sample = tuple(self.shards[:: -(-len(self.shards) // _SURVEYED_SHARDS)])
        job = Job(survey, (self.loader, sample, windowing), 1, self.own_model + survey_holds)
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
            files=[MAX_ACTS_FILE, *[maemm_export.MAX_ACTS_FILE, maemm_export.SAE_FILE] * self.maemm],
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
                jobs = [Job(scan_shard, (self.loader, shard, *common), 1, holds) for shard in wave]
                with counted_by(step, len(jobs)):
                    for tally in self.runner.run("Scanning", jobs):
                        totals.add(tally)
                done += len(wave)
        return totals

    def _export(self, stage: Stage, tables: dict[str, Ref]) -> tuple[dict[str, Path], list[str]]:
        if not self.maemm:
            return {}, []
        arguments = (self.loader, tuple(tables.items()), self.origin, stage.scratch)
        job = Job(maemm_export.export, arguments, self.table_bytes, self.own_model + self.export_holds)
        ((sae, max_acts, rescaled),) = self.runner.run("Exporting", [job])
        note = (
            f"{maemm_export.SAE_FILE} needs a unit decoder, so {wording.count(rescaled, 'feature')} had to be "
            f"rescaled. Use it with {maemm_export.MAX_ACTS_FILE}, whose activations are rescaled to match."
        )
        return {file.label: file.path for file in (max_acts, sae)}, [note] * bool(rescaled)

    def _job_need(self, holds: int) -> int:
        return Job(survey, (self.loader,), 0, self.own_model + holds).need

    def _vocabulary(self) -> WindowCodec:
        if self.loader.built:
            return self.loader.built.vocabulary
        return WindowCodec.load(TokenizerFiles(self.model.label, (), self.model.files), self.classes.trust_remote_code)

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


def _tables(totals: _Totals, vocabulary: WindowCodec) -> dict[str, Array]:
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
