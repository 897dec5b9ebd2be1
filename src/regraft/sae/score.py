"""`sae score`: how strongly texts activate a bank's held-out features, beside two controls."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint, Source
from regraft.engine import progress
from regraft.engine.job import Job, seed_for
from regraft.engine.runner import Runner
from regraft.errors import RegraftError, refuse_if
from regraft.formats.banks import BankFiles, Origin
from regraft.inputs import Model
from regraft.models.identity import identify
from regraft.sae.activations import HookedModel, HookedModelLoader, counted_by, pass_bytes
from regraft.sae.arguments import SaeFiles
from regraft.sae.autoencoder import Directions, load_rows
from regraft.sae.layout import SaeLayout
from regraft.sae.maxacts import MaxActs, require_same_sae
from regraft.sae.results import FeatureScore, Metrics, ScoreResult
from regraft.sae.top_windows import Array
from regraft.sae.windows import slices
from regraft.tensors.reader import Reader
from regraft.workspace import Workspace

_FIRED, _FAINT = 1.0, 0.1
_ROUNDING = 1e-4  # By this much the corpus's own best window can seem to beat itself.
_SAMPLED_TEXTS = 64
_SAME_DIRECTION = 0.99


@dataclass(frozen=True)
class Baseline:
    """What texts are held against."""

    label: str
    bank: BankFiles
    peaks: dict[int, float]
    """Each held-out feature's peak in the corpus."""
    origins: dict[str, Origin]
    """Where the peaks were read, by the label of the file that says so. The first that knows counts."""

    @classmethod
    def of(
        cls, runner: Runner, label: str, bank: BankFiles, held_out: list[int], source: Source | None, sae: SaeFiles
    ) -> "Baseline":
        peaks = bank.info.corpus_peaks if bank.info else {}
        origins: dict[str, Origin] = {label: bank.info} if bank.info else {}
        if source:
            max_acts = MaxActs.checked(source, sae)
            peaks = dict(enumerate(max_acts.peaks(runner).max(1).tolist()))
            origins = {max_acts.label: max_acts.origin} | origins
        if silent := [str(feature) for feature in held_out if not peaks.get(feature, 0) > 0]:
            raise RegraftError(
                f"{source.location.label if source else label} has no peak above 0 for {len(silent):,} of the "
                f"{len(held_out):,} held-out features ({wording.listing(silent)}). Give the bank's own --max-acts."
            )
        return cls(label, bank, {feature: peaks[feature] for feature in held_out}, origins)

    @property
    def origin(self) -> Origin:
        return next((origin for origin in self.origins.values() if origin.module), Origin())


class _Measures(NamedTuple):
    """For each text, against one feature."""

    activation: Array
    rank: Array
    cosine: Array


@dataclass(frozen=True, eq=False)
class _Setup:
    loader: HookedModelLoader
    directions: Directions
    median_norm: float
    seed: int


def score_texts(
    work: Workspace, model: Model, sae: SaeFiles, baseline: Baseline, rows: list[tuple[int, str]], batch_size: int
) -> ScoreResult:
    """Each row is a held-out feature and a text for it."""
    checkpoint, features, texts = work.load(model), np.array([row[0] for row in rows]), [row[1] for row in rows]
    loader, directions = _load(work, checkpoint, sae, baseline, texts, batch_size)
    hooked, peaks = loader.on(work.runner.device), baseline.peaks
    whole = [ids for part in slices(len(texts), 1024) for ids in hooked.codec.encode(texts[part])]
    windows = [tuple(ids[: hooked.longest]) for ids in whole]
    if cut := sum(len(ids) > hooked.longest for ids in whole):
        work.notes.append(f"Cut {wording.count(cut, 'text')} to {hooked.longest:,} tokens.")
    if empty := windows.count(()):
        work.warnings.append(f"An empty text scores 0, and there {'is 1' if empty == 1 else f'are {empty:,}'}.")
    mismatches = list(_mismatches(work, checkpoint, hooked, baseline, directions))
    if not work.any_base:
        refuse_if(mismatches, f"The scores would not be comparable with {baseline.label} (--any-base overrides this)")
    work.warnings += mismatches

    others = _other_features(list(peaks), features, work.seed)
    setup = _Setup(loader, directions, _median_norm(hooked, baseline.origin, windows, batch_size), work.seed)
    columns = _measure_all(work.runner, setup, windows, features, others, batch_size)
    measures, control, (random_cosines, outliers) = _Measures(*columns[:3]), _Measures(*columns[3:6]), columns[6:]
    best = _best(features, measures)
    result = ScoreResult(
        **dict(_metrics(peaks, features, measures, best)),
        model=checkpoint.label,
        sae=sae.label,
        bank=baseline.label,
        module=hooked.tap.place.name,
        texts=len(rows),
        held_out=len(peaks),
        outliers=int(outliers.sum()),
        random_cosine=float(random_cosines[best].mean()),
        control=_metrics(peaks, others, control, _best(features, control)) if len(peaks) > 1 else None,
        features=[
            FeatureScore(
                feature=features[index],
                text=texts[index],
                activation=measures.activation[index],
                corpus_peak=peaks[features[index]],
                rank=int(measures.rank[index]),
                cosine=measures.cosine[index],
            )
            for index in best
        ],
    )
    return work.finish(result)


def _load(
    work: Workspace, model: Checkpoint, sae: SaeFiles, baseline: Baseline, texts: list[str], batch_size: int
) -> tuple[HookedModelLoader, Directions]:
    loader, layout, info = HookedModelLoader.of(work, model, sae), sae.layout, baseline.bank.info
    by_decoder = info is not None and info.direction == "decoder"
    kept = 4 * layout.features * layout.width if by_decoder else 0
    most_tokens = max(len(text.encode()) + 1 for text in texts)
    most_tokens = min(most_tokens, model.config.get("max_position_embeddings") or most_tokens)
    loader = loader.built_here(
        work, job_bytes=_batch_bytes(layout, min(batch_size, len(texts)), most_tokens), kept=kept
    )
    hooked = loader.on(work.runner.device)
    for label, origin in baseline.origins.items():
        require_same_sae(origin, label, hooked.sae_fingerprint, sae.label)
    matrix = load_rows(work.runner, layout.decoder) if by_decoder else hooked.sae.encoder
    return loader, Directions(matrix, layout.ignores_mean)


def _batch_bytes(layout: SaeLayout, texts: int, tokens: int) -> int:
    return pass_bytes(texts * tokens, layout.width) + 4 * texts * 2 * layout.features


def _median_norm(hooked: HookedModel, origin: Origin, windows: list[tuple[int, ...]], batch_size: int) -> float:
    if origin.median_norm and origin.module == hooked.tap.place.name:
        return origin.median_norm
    return hooked.sample(windows[:: -(-len(windows) // _SAMPLED_TEXTS)], batch_size)[1]


def _other_features(held_out: list[int], features: Array, seed: int) -> Array:
    """In place of each feature, another held-out one."""
    random.Random(seed).shuffle(held_out)
    following = dict(zip(held_out, held_out[1:] + held_out[:1], strict=True))
    return np.array([following[feature] for feature in features.tolist()])


def _measure_all(
    runner: Runner, setup: _Setup, windows: list[tuple[int, ...]], features: Array, others: Array, batch_size: int
) -> Array:
    """The columns of `_measure` for all the texts, which run longest first."""
    order, jobs = sorted(range(len(windows)), key=lambda index: -len(windows[index])), []
    for part in slices(len(order), batch_size):
        batch = tuple((windows[index], int(features[index]), int(others[index])) for index in order[part])
        jobs.append(Job(_measure, (setup, batch), 1, _batch_bytes(setup.loader.layout, len(batch), len(batch[0][0]))))
    with progress.steps("Scoring", len(jobs)) as step, counted_by(step, len(jobs)):
        return np.concatenate(runner.run("Scoring", jobs))[np.argsort(order)].T


def _metrics(peaks: dict[int, float], features: Array, measures: _Measures, best: Array) -> Metrics:
    activation, rank, cosine = (column[best] for column in measures)
    share = activation / np.array([peaks[feature] for feature in features[best].tolist()])
    return Metrics(
        norm_act=share.mean(),
        fired=(activation > _FIRED).mean(),
        beat_corpus=(share > 1 + _ROUNDING).mean(),
        unverbalized_frac=(activation <= _FIRED).mean(),
        unverbalized_p10=(share < _FAINT).mean(),
        rank1_frac=(rank == 1).mean(),
        mean_rank=rank.mean(),
        mrr=(1 / rank).mean(),
        cosine=cosine.mean(),
    )


def _mismatches(
    work: Workspace, model: Checkpoint, hooked: HookedModel, baseline: Baseline, directions: Directions
) -> Iterator[str]:
    """Signs that the bank was made with another model, place or SAE."""
    origin, place, bank = baseline.origin, hooked.tap.place.name, baseline.bank
    if origin.model_fingerprint and identify(work.runner, work.classes, model) not in (None, origin.model_fingerprint):
        yield f"The corpus's peaks are from {origin.model}, whose weights are not those of {model.label}."
    if origin.module not in (None, place):
        yield f"The corpus's peaks are from {origin.module}, and the texts were read at {place}."
    record, width = bank.records[0], directions.width
    if bank.info is None and 0 <= (feature := record.get("feature", -1)) < hooked.sae.layout.features:
        row = bank.vectors.read(Reader(), range(record["vec_idx"] * width, (record["vec_idx"] + 1) * width))
        cosine = float(functional.cosine_similarity(row.float(), directions.of(np.array([feature])).cpu()))
        if cosine < _SAME_DIRECTION:
            yield (
                f"{baseline.label} may be for another SAE: its row for feature {feature} has a cosine of "
                f"{cosine:.2f} with the encoder of {hooked.sae_label}."
            )


def _best(features: Array, measures: _Measures) -> Array:
    """For each feature in ascending order, the index of its best text."""
    order = np.lexsort((measures.rank, -measures.activation, features))
    return order[np.unique(features[order], return_index=True)[1]]


def _measure(reader: Reader, setup: _Setup, texts: tuple[tuple[tuple[int, ...], int, int], ...]) -> Array:
    """A row for each text: its measures for its feature and for the other, the random cosine, and its outliers."""
    hooked = setup.loader.on(reader.device)
    windows, features, others = zip(*texts, strict=True)
    (batch,) = hooked.read(windows, len(windows))
    counted = batch.counted(setup.median_norm)
    hidden = batch.hidden.where(counted[..., None], 0)
    unit = functional.normalize(hooked.sae.seen(hidden), dim=2)

    def best_cosine(directions: Tensor) -> Tensor:
        cosines = torch.einsum("tpw,tw->tp", unit, directions.to(unit.device)).where(counted, -1)
        return cosines.amax(1) * counted.any(1)

    columns = []
    for chosen in map(np.array, (features, others)):
        columns += [*_peak_and_rank(hooked, hidden, counted, chosen), best_cosine(setup.directions.of(chosen))]
    generators = (torch.Generator().manual_seed(seed_for(setup.seed, str(feature))) for feature in features)
    noise = torch.stack([torch.randn(unit.shape[2], generator=rng, dtype=torch.float32) for rng in generators])
    columns += [best_cosine(functional.normalize(noise, dim=1)), (batch.is_ordinary & ~counted).sum(1)]
    return torch.stack([column.cpu().double() for column in columns], dim=1).numpy()


def _peak_and_rank(hooked: HookedModel, hidden: Tensor, counted: Tensor, features: Array) -> tuple[Tensor, Tensor]:
    """The rank goes by pre-activations, so that a feature which stays at 0 does not tie for a good place."""
    sae, texts = hooked.sae, torch.arange(len(hidden), device=hidden.device)
    chosen = torch.from_numpy(features).to(hidden.device)
    pre = sae.pre_activations(hidden, chosen)[texts, :, texts].where(counted, -torch.inf)
    peak, position = pre.max(1)
    everyone = sae.pre_activations(hidden[texts, position])
    rank = 1 + (everyone > everyone[texts, chosen, None]).sum(1)
    return peak.relu(), rank.where(counted.any(1), sae.layout.features)
