"""The planner behind `sae score`."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regraft import wording
from regraft.checkpoint.checkpoint import Source
from regraft.engine import progress
from regraft.engine.job import Job, seed_for
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.formats.banks import BankFiles, Origin
from regraft.inputs import Model
from regraft.models.classes import Classes
from regraft.models.identity import identify
from regraft.sae.activations import HookedModel, HookedModelLoader, counted_by, pass_bytes
from regraft.sae.arguments import SaeFiles
from regraft.sae.autoencoder import Directions, load_rows
from regraft.sae.maxacts import MaxActs, require_same_sae
from regraft.sae.results import FeatureScore, Metrics, ScoreResult
from regraft.sae.top_windows import Array
from regraft.sae.windows import slices
from regraft.tensors.reader import Reader

_FIRED, _FAINT = 1.0, 0.1
_ROUNDING = 1e-4  # By this much the corpus's own best window can seem to beat itself.
_SURVEYED_TEXTS = 64
_SAME_DIRECTION = 0.99


@dataclass(frozen=True)
class Baseline:
    """What texts are held against."""

    label: str
    bank: BankFiles
    peaks: dict[int, float]
    """Each held-out feature's, in the corpus."""
    origins: dict[str, Origin]
    """By the label of what recorded each."""

    @classmethod
    def of(
        cls, runner: Runner, label: str, bank: BankFiles, held_out: list[int], source: Source | None, sae: SaeFiles
    ) -> "Baseline":
        peaks = bank.info.corpus_peaks if bank.info else {}
        origins: dict[str, Origin] = {label: bank.info} if bank.info else {}
        if source:
            max_acts = MaxActs.checked(source, sae)
            peaks = dict(enumerate(max_acts.peaks(runner).max(1).tolist()))
            origins[max_acts.label] = max_acts.origin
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


class Scoring:
    def __init__(
        self,
        runner: Runner,
        classes: Classes,
        model: Model,
        sae: SaeFiles,
        baseline: Baseline,
        rows: list[tuple[int, str]],
        batch_size: int,
    ) -> None:
        self.runner, self.sae, self.baseline, layout = runner, sae, baseline, sae.layout
        self.rows, self.batch_size = rows, batch_size
        self.model = model.checkpoint(runner, classes)
        loader, info = HookedModelLoader.of(self.model, classes, sae.label, layout), baseline.bank.info
        by_decoder = info is not None and info.direction == "decoder"
        kept = loader.nbytes + 4 * layout.features * layout.width * by_decoder
        most_tokens = max(len(text.encode(errors="replace")) + 1 for _, text in rows)
        runner.require_room("Scoring", kept, kept + self._batch_bytes(min(batch_size, len(rows)), most_tokens))
        self.loader = loader.built_here(runner, classes)
        runner.budget.keep(kept)
        self.hooked = self.loader.on(runner.device)
        for label, origin in baseline.origins.items():
            require_same_sae(origin, label, self.hooked.sae_fingerprint, sae.label)
        matrix = load_rows(runner, layout.decoder) if by_decoder else self.hooked.sae.encoder
        self.directions = Directions(matrix, layout.ignores_mean)
        self.identity = identify(runner, classes, self.model) if baseline.origin.model_fingerprint else None

    def run(self, seed: int) -> ScoreResult:
        rows, batch_size = self.rows, self.batch_size
        features, texts = np.array([feature for feature, _ in rows]), [text for _, text in rows]
        longest, vocabulary = self.hooked.longest, self.hooked.vocabulary
        whole = [ids for part in slices(len(texts), 1024) for ids in vocabulary.encode(texts[part])]
        windows = [tuple(ids[:longest]) for ids in whole]
        others = self._others(features, seed)
        setup = _Setup(self.loader, self.directions, self._median_norm(windows, batch_size), seed)
        order = sorted(range(len(rows)), key=lambda index: -len(windows[index]))
        jobs = []
        for part in slices(len(order), batch_size):
            batch = tuple((windows[index], int(features[index]), int(others[index])) for index in order[part])
            jobs.append(Job(_measure, (setup, batch), 1, self._batch_bytes(len(batch), len(batch[0][0]))))
        with progress.steps("Scoring", len(jobs)) as step, counted_by(step, len(jobs)):
            columns = np.concatenate(self.runner.run("Scoring", jobs))[np.argsort(order)].T
        own, control, (random_cosines, outliers) = _Measures(*columns[:3]), _Measures(*columns[3:6]), columns[6:]

        best, peaks = _best(features, own), self.baseline.peaks
        cut = sum(len(ids) > longest for ids in whole)
        return ScoreResult(
            **dict(self._metrics(features, own, best)),
            model=self.model.label,
            sae=self.sae.label,
            bank=self.baseline.label,
            module=self.hooked.tap.place.name,
            texts=len(rows),
            held_out=len(peaks),
            outliers=int(outliers.sum()),
            random_cosine=float(random_cosines[best].mean()),
            control=self._metrics(others, control, _best(features, control)) if len(peaks) > 1 else None,
            features=[
                FeatureScore(
                    feature=features[index],
                    text=texts[index].encode(errors="replace").decode(),
                    activation=own.activation[index],
                    corpus_peak=peaks[features[index]],
                    rank=int(own.rank[index]),
                    cosine=own.cosine[index],
                )
                for index in best
            ],
            notes=[*self.model.notes, *[f"Cut {wording.count(cut, 'text')} to {longest:,} tokens."] * bool(cut)],
            warnings=[*self.model.warnings, *self._warnings(windows.count(()))],
        )

    def _batch_bytes(self, texts: int, tokens: int) -> int:
        return pass_bytes(texts * tokens, self.sae.layout.width) + 4 * texts * 2 * self.sae.layout.features

    def _median_norm(self, windows: list[tuple[int, ...]], batch_size: int) -> float:
        origin = self.baseline.origin
        if origin.median_norm and origin.module == self.hooked.tap.place.name:
            return origin.median_norm
        sample = windows[:: -(-len(windows) // _SURVEYED_TEXTS)]
        return self.hooked.sample(sample, batch_size)[1]

    def _others(self, features: Array, seed: int) -> Array:
        """In place of each feature, another held-out one."""
        circle = list(self.baseline.peaks)
        random.Random(seed).shuffle(circle)
        following = dict(zip(circle, circle[1:] + circle[:1], strict=True))
        return np.array([following[feature] for feature in features.tolist()])

    def _metrics(self, features: Array, measures: _Measures, best: Array) -> Metrics:
        activation, rank, cosine = (column[best] for column in measures)
        share = activation / np.array([self.baseline.peaks[feature] for feature in features[best].tolist()])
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

    def _warnings(self, empty: int) -> Iterator[str]:
        if empty:
            yield f"An empty text scores 0, and there {'is 1' if empty == 1 else f'are {empty:,}'}."
        origin, place, bank = self.baseline.origin, self.hooked.tap.place.name, self.baseline.bank
        if self.identity not in (None, origin.model_fingerprint):
            yield f"The corpus's peaks are from {origin.model}, whose weights are not those of {self.model.label}."
        if origin.module not in (None, place):
            yield f"The corpus's peaks are from {origin.module}, and the texts were read at {place}."
        record, width = bank.records[0], self.directions.width
        if bank.info is None and 0 <= (feature := record.get("feature", -1)) < self.sae.layout.features:
            row = bank.vectors.read(Reader(), range(record["vec_idx"] * width, (record["vec_idx"] + 1) * width))
            cosine = float(functional.cosine_similarity(row.float(), self.directions.of(np.array([feature])).cpu()))
            if cosine < _SAME_DIRECTION:
                yield (
                    f"{self.baseline.label} may be for another SAE: its row for feature {feature} has a cosine of "
                    f"{cosine:.2f} with the encoder of {self.sae.label}."
                )


def _best(features: Array, measures: _Measures) -> Array:
    """For each feature in ascending order, the index of its best text."""
    order = np.lexsort((measures.rank, -measures.activation, features))
    return order[np.unique(features[order], return_index=True)[1]]


def _measure(reader: Reader, setup: _Setup, texts: tuple[tuple[tuple[int, ...], int, int], ...]) -> Array:
    """A row for each text: its measures for its feature and for the other, the random cosine, and its outliers."""
    hooked = setup.loader.on(reader.device)
    windows, features, others = zip(*texts, strict=True)
    batch = hooked.read(windows)
    counted = batch.counted(setup.median_norm)
    hidden = batch.hidden.where(counted[..., None], 0)
    unit = functional.normalize(hooked.sae.seen(hidden), dim=2)

    def best_cosine(directions: Tensor) -> Tensor:
        cosines = torch.einsum("tpw,tw->tp", unit, directions.to(unit.device)).where(counted, -1)
        return cosines.amax(1) * counted.any(1)

    columns = []
    for own in map(np.array, (features, others)):
        columns += [*_peak_and_rank(hooked, hidden, counted, own), best_cosine(setup.directions.of(own))]
    generators = (torch.Generator().manual_seed(seed_for(setup.seed, str(feature))) for feature in features)
    noise = torch.stack([torch.randn(unit.shape[2], generator=own, dtype=torch.float32) for own in generators])
    columns += [best_cosine(functional.normalize(noise, dim=1)), (batch.is_ordinary & ~counted).sum(1)]
    return torch.stack([column.cpu().double() for column in columns], dim=1).numpy()


def _peak_and_rank(hooked: HookedModel, hidden: Tensor, counted: Tensor, features: Array) -> tuple[Tensor, Tensor]:
    """The rank goes by pre-activations, so that a feature which stays at 0 does not tie for a good place."""
    sae, texts = hooked.sae, torch.arange(len(hidden), device=hidden.device)
    own = torch.from_numpy(features).to(hidden.device)
    pre = sae.pre_activations(hidden, own)[texts, :, texts].where(counted, -torch.inf)
    peak, position = pre.max(1)
    everyone = sae.pre_activations(hidden[texts, position])
    rank = 1 + (everyone > everyone[texts, own, None]).sum(1)
    return peak.relu(), rank.where(counted.any(1), sae.layout.features)
