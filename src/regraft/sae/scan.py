"""`sae scan`: the jobs that run a shard of the corpus, then the planner that gathers their windows."""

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
from regraft.data.conversations import Passage
from regraft.data.corpus import Shard
from regraft.engine import progress
from regraft.engine.job import Job
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.formats import datafiles
from regraft.formats.banks import Origin
from regraft.formats.receipt import Entry
from regraft.inputs import Model
from regraft.models.identity import identify
from regraft.models.vocabulary import Vocabulary
from regraft.sae import maemm_export, maxacts
from regraft.sae.activations import Activations, HookedModel, HookedModelLoader, counted_by, pass_bytes, trained_on
from regraft.sae.arguments import MAX_ACTS_FILE, SaeFiles, account_of, describe
from regraft.sae.autoencoder import read_whole
from regraft.sae.maxacts import MaxActs
from regraft.sae.results import Reconstruction, ScanResult
from regraft.sae.top_windows import Array, Entries, Repeats, TopWindows
from regraft.sae.windows import WindowCodec, slices
from regraft.tensors.derived import spill
from regraft.tensors.reader import Reader
from regraft.tensors.value import Ref
from regraft.workspace import Workspace

_SAMPLED_TOKENS = 2048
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


class _PendingWindow(NamedTuple):
    ids: tuple[int, ...]
    line: int
    offset: int

    @property
    def key(self) -> int:
        return int.from_bytes(blake3(np.array(self.ids, "<i4").tobytes()).digest(8), "little", signed=True)


def sample_corpus(
    reader: Reader, loader: HookedModelLoader, shards: tuple[Shard, ...], windowing: Windowing
) -> CorpusSample:
    """Run a sample from across the corpus. Taking the median norm from it keeps the filter the same in every batch."""
    hooked, length = loader.on(reader.device), windowing.length
    if length > hooked.longest:
        raise RegraftError(f"--window is {length:,}, but {loader.label} takes at most {hooked.longest:,} tokens.")
    share = -(-_SAMPLED_TOKENS // (length * len(shards)))
    windows = []
    for shard in shards:
        documents = shard.documents()
        spread = documents[:: -(-len(documents) // share)]
        cut = [list(islice(_windows(hooked, [document], length), share)) for document in spread]
        windows += [window.ids for of_document in cut for window in of_document[: -(-share // len(cut))]]
    hidden, median = hooked.sample(windows, windowing.batch_size)
    sae, place, decoder = hooked.sae, hooked.tap.place, read_whole(reader, loader.layout.decoder)
    rebuilt = torch.cat([sae.reconstruct(part, decoder) for part in hidden.split(windowing.batch_size * length)])
    seen = sae.seen(hidden)
    unexplained = (rebuilt - seen).square().sum() / (seen - seen.mean(0)).square().sum().clamp(min=_TINY)
    origin = Origin(
        sae_fingerprint=hooked.sae_fingerprint,
        model=loader.label,
        vocabulary=hooked.codec.digest,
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
    """`floor` has, for each feature, a peak below which no window can displace those of earlier shards."""
    hooked, features = loader.on(reader.device), loader.layout.features
    windows, repeats = _distinct(_windows(hooked, shard.documents(), windowing.length))
    keys = np.array([window.key for window in windows], np.int64)
    places = np.array([(window.line, window.offset, len(window.ids)) for window in windows], np.int64)
    top = TopWindows(features, windowing.top, windowing.length)
    earlier = np.frombuffer(floor, np.float32).clip(min=_TINY)
    fire_counts, tokens = torch.zeros(features, dtype=torch.int64), torch.zeros(3, dtype=torch.int64)
    batches = hooked.read([window.ids for window in windows], windowing.batch_size)
    for part, batch in zip(slices(len(windows), windowing.batch_size), batches, strict=True):
        reader.stop_if_cancelled()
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


def _windows(hooked: HookedModel, documents: list[tuple[int, Passage]], length: int) -> Iterator[_PendingWindow]:
    for part in slices(len(documents), _DOCUMENTS_AT_ONCE):
        encoded = hooked.codec.encode([hooked.model.encoder.format.rendered(passage) for _, passage in documents[part]])
        for (line, _), ids in zip(documents[part], encoded, strict=True):
            yield from (_PendingWindow(tuple(ids[span]), line, span.start) for span in slices(len(ids), length))


def _distinct(windows: Iterator[_PendingWindow]) -> tuple[list[_PendingWindow], Array]:
    """The first of each, and how often it occurs. They are sorted by length, so that a batch has little padding."""
    firsts: dict[tuple[int, ...], _PendingWindow] = {}
    counts: Counter[tuple[int, ...]] = Counter()
    for window in windows:
        firsts.setdefault(window.ids, window)
        counts[window.ids] += 1
    ordered = sorted(firsts.values(), key=lambda window: -len(window.ids))
    return ordered, np.array([counts[window.ids] for window in ordered], np.int64)


def _entries(
    hooked: HookedModel, batch: Activations, acts: Tensor, least: Tensor, keys: Array, places: Array, length: int
) -> Entries:
    """The windows that may enter a feature's top. Only they leave the device."""
    windows, features = torch.nonzero(acts.amax(1) >= least, as_tuple=True)
    padding = (0, length - acts.shape[1])
    chosen = functional.pad(acts[windows, :, features], padding).cpu().numpy()
    tokens = functional.pad(batch.ids.int(), padding, value=hooked.codec.pad).cpu().numpy()
    rows = windows.cpu().numpy()
    return Entries(features.cpu().numpy(), keys[rows], chosen, tokens[rows], places[rows])


def _fired(acts: Tensor, weights: Tensor) -> Tensor:
    """On how many tokens each feature is active. It overwrites the activations."""
    in_window = acts.ne_(0).sum(1)
    return (in_window.long() * weights.to(acts.device)[:, None]).sum(0).cpu()


_SAMPLED_SHARDS = 8
_FIRST_WAVE, _LARGEST_WAVE = 8, 256
_POOR_RECONSTRUCTION = 0.5
_CLEARLY_LESS = 0.99


@dataclass
class _Totals:
    top: TopWindows
    fire_counts: Array
    repeats: Repeats = field(default_factory=Repeats)
    tokens: Array = field(default_factory=lambda: np.zeros(3, np.int64))
    windows: int = 0

    def add(self, counts: ShardCounts) -> None:
        self.top.offer(Entries(*map(_array, counts.entries)))
        self.fire_counts += _array(counts.fire_counts)
        self.repeats.add(_array(counts.keys), repeats := _array(counts.repeats))
        self.tokens += counts.tokens
        self.windows += int(repeats.sum())


class _Holds(NamedTuple):
    """The memory that each kind of job holds."""

    sampling: int
    scanning: int
    exporting: int


def scan_corpus(
    work: Workspace,
    model: Model,
    sae: SaeFiles,
    documents: dict[Shard, int],
    windowing: Windowing,
    *,
    maemm: bool,
    on_ray: bool,
) -> ScanResult:
    """`documents` has the number of documents in each shard."""
    if maemm:
        maemm_export.require_exportable(sae.layout, sae.label)
    checkpoint, shards, layout = work.load(model), list(documents), sae.layout
    loader, holds = _load(work, HookedModelLoader.of(work, checkpoint, sae), windowing, maemm=maemm, on_ray=on_ray)
    loader, sample = _sample(work, loader, shards, windowing, holds.sampling)
    if maemm and sample.origin.layer is None:
        raise RegraftError(
            f"The maemm trainers read the output of a block, which {sample.origin.module} is not. Scan without --maemm."
        )
    work.warnings += _warnings(loader, sample)
    for warning in work.warnings:
        progress.display.get().warn(warning)
    result = ScanResult(
        model=checkpoint.label,
        sae=sae.label,
        text=shards[0].file.label,
        output=work.target.label,
        dry_run=work.dry_run,
        architecture=layout.architecture,
        features=layout.features,
        width=layout.width,
        module=str(sample.origin.module),
        layer=sample.origin.layer,
        documents=sum(documents.values()),
        size=layout.features * (windowing.top * (8 * windowing.length + 20) + 8),
        median_norm=sample.origin.median_norm or 0,
        reconstruction=sample.reconstruction,
        files=[MAX_ACTS_FILE, maemm_export.MAX_ACTS_FILE, maemm_export.SAE_FILE] if maemm else [MAX_ACTS_FILE],
    )
    if work.dry_run:
        return work.finish(result)

    work.stage.require_space(result.size)
    origin = sample.origin.model_copy(update={"model_fingerprint": identify(work.runner, work.classes, checkpoint)})
    codec = loader.built.codec if loader.built else WindowCodec(Vocabulary(checkpoint, work.classes.tokenizer))
    totals = _scan_shards(work, loader, shards, windowing, origin, holds.scanning)
    tables = {name: spill(work.scratch, torch.from_numpy(table)) for name, table in _tables(totals, codec).items()}
    exported = _export(work, loader, tables, origin, holds.exporting) if maemm else {}
    tables[maxacts.ORIGIN] = spill(work.scratch, maxacts.packed_origin(origin))
    written = work.write(Plan({MAX_ACTS_FILE: tables}, exported))
    if (average := totals.tokens[0] / totals.windows) < windowing.length / 2:
        work.notes.append(f"Windows average {average:.0f} tokens, because each line is a document.")

    work.add_sources(
        (), lambda: [describe(work.runner, datafiles.SAE, sae.source, layout.stored, origin.sae_fingerprint)]
    )
    account = [Entry(tensor=name, action="computed") for name in tables]
    account += [Entry(tensor=name, action="read") for name in checkpoint.tensors]
    account += account_of(sae.source, layout.stored)
    options = origin.model_dump(include={"module", "center", "input_scale"})
    options |= {"window": windowing.length, "top": windowing.top, "batch_size": windowing.batch_size}
    result = _with_counts(result, totals, MaxActs(MAX_ACTS_FILE, written.tensors), codec)
    return work.publish(written, account, result, options | {"maemm": maemm, "any_base": work.any_base})


def _load(
    work: Workspace, loader: HookedModelLoader, windowing: Windowing, *, maemm: bool, on_ray: bool
) -> tuple[HookedModelLoader, _Holds]:
    features, width, tokens = loader.layout.features, loader.layout.width, windowing.batch_size * windowing.length
    matrix, table = 4 * features * width, TopWindows.nbytes(features, windowing.top, windowing.length)
    batch = pass_bytes(tokens, width) + 4 * tokens * 3 * features
    # On Ray each job needs the model for itself. Threads share it, so it is taken off the budget once.
    model = loader.worker_bytes(work) if on_ray else 0
    holds = _Holds(model + batch + 2 * matrix, model + batch + 2 * table, model + 5 * matrix + table if maemm else 0)
    need = Job(sample_corpus, (loader,), 0, max(holds)).need
    if not on_ray:
        return loader.built_here(work, job_bytes=need, kept=table), holds
    work.require_memory("Scanning", need)
    return loader, holds


def _sample(
    work: Workspace, loader: HookedModelLoader, shards: list[Shard], windowing: Windowing, holds: int
) -> tuple[HookedModelLoader, CorpusSample]:
    """TransformerLens centres activations by default, and many configs are silent on it. The reconstruction tells."""
    spread = tuple(shards[:: -(-len(shards) // _SAMPLED_SHARDS)])
    loaders = [loader, loader.centred()] if loader.layout.may_center else [loader]
    samples = work.runner.run("Sampling", [Job(sample_corpus, (one, spread, windowing), 1, holds) for one in loaders])
    plain, centred = (sample.reconstruction.explained_variance for sample in (samples[0], samples[-1]))
    if not (centred >= _POOR_RECONSTRUCTION and 1 - centred < _CLEARLY_LESS * (1 - plain)):
        return loader, samples[0]
    work.notes.append(
        f"Took off each token's mean, as TransformerLens does: {loader.sae_label} then explains "
        f"{wording.percent(centred)} of the variance, and otherwise {wording.percent(max(plain, 0))}."
    )
    return loaders[-1], samples[-1]


def _scan_shards(
    work: Workspace, loader: HookedModelLoader, shards: list[Shard], windowing: Windowing, origin: Origin, holds: int
) -> _Totals:
    """Shards run in waves. Each wave knows the peaks that it must reach, so it hands back less and less."""
    features, done = loader.layout.features, 0
    totals = _Totals(TopWindows(features, windowing.top, windowing.length), np.zeros(features, np.int64))
    with progress.steps("Scanning", len(shards)) as step:
        while wave := shards[done : done + min(max(done, _FIRST_WAVE), _LARGEST_WAVE)]:
            common = (windowing, origin.median_norm, totals.top.floor.tobytes(), work.scratch)
            jobs = [Job(scan_shard, (loader, shard, *common), 1, holds) for shard in wave]
            with counted_by(step, len(jobs)):
                for counts in work.runner.run("Scanning", jobs):
                    totals.add(counts)
            done += len(wave)
    return totals


def _export(
    work: Workspace, loader: HookedModelLoader, tables: dict[str, Ref], origin: Origin, holds: int
) -> dict[str, Path]:
    arguments = (loader, tuple(tables.items()), origin, work.scratch)
    nbytes = sum(table.spec.nbytes for table in tables.values())
    job = Job(maemm_export.export, arguments, nbytes, holds)
    ((sae, max_acts, rescaled),) = work.runner.run("Exporting", [job])
    if rescaled:
        work.notes.append(
            f"{sae.label} needs a unit decoder, so {wording.count(rescaled, 'feature')} had to be rescaled. "
            f"Use it with {max_acts.label}, whose activations are rescaled to match."
        )
    return {file.label: file.path for file in (max_acts, sae)}


def _with_counts(result: ScanResult, totals: _Totals, written: MaxActs, codec: WindowCodec) -> ScanResult:
    seen, ordinary, counted = totals.tokens.tolist()
    by_rate = np.argsort(-totals.fire_counts, kind="stable")[: np.count_nonzero(totals.fire_counts)]
    counts = {
        "windows": totals.windows,
        "tokens": counted,
        "special_tokens": seen - ordinary,
        "outliers": ordinary - counted,
        "duplicates": round(totals.repeats.share * totals.windows),
        "active_per_token": float(totals.fire_counts.sum() / counted),
        "dead": np.flatnonzero(totals.fire_counts == 0).tolist(),
        "firing_rates": _histogram(totals.fire_counts / counted),
        "samples": written.samples(by_rate, codec),
    }
    return result.model_copy(update=counts)


def _warnings(loader: HookedModelLoader, sample: CorpusSample) -> Iterator[str]:
    layout, origin, explained = loader.layout, sample.origin, sample.reconstruction.explained_variance
    if layout.doubt:
        yield layout.doubt
    if not explained >= _POOR_RECONSTRUCTION:
        share = f"only {wording.percent(explained)}" if explained > 0 else "none"
        yield (
            f"{loader.sae_label} explains {share} of the variance at {origin.module} in {loader.label}. "
            f"That usually means a wrong layer or model, or a missing --center or --input-scale.{trained_on(layout)}"
        )


def _array(value: Ref) -> Array:
    return value.read_bytes(range(value.spec.numel)).view(value.spec.dtype).reshape(value.spec.shape)


def _tables(totals: _Totals, codec: WindowCodec) -> dict[str, Array]:
    top = totals.top
    top.sort()
    top.tokens[top.ranks == 0] = codec.pad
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
