"""`sae bank`: the features' directions paired with their best texts, in the files that maemm's trainers read."""

import json
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from torch import Tensor

from regraft import wording
from regraft.checkpoint.checkpoint import Source
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.formats import banks, datafiles
from regraft.formats.banks import Origin
from regraft.formats.jsonfiles import dump_json
from regraft.formats.receipt import Input
from regraft.models.vocabulary import Vocabulary
from regraft.sae import neighbours
from regraft.sae.arguments import SaeFiles, account_of, describe
from regraft.sae.autoencoder import LEAST_NORM, CopiedMatrix, Directions, MappedMatrix, fingerprint_of
from regraft.sae.layout import FeatureMatrix
from regraft.sae.maxacts import MaxActs, require_same_sae
from regraft.sae.recipe import SHORTEST_TEXT, BankRecipe
from regraft.sae.results import BankResult
from regraft.sae.top_windows import Array
from regraft.sae.windows import ABSENT, WindowCodec, slices
from regraft.tensors.reader import Reader
from regraft.tensors.spec import BLOCK_ELEMENTS, Spec
from regraft.tensors.value import Tiled
from regraft.workspace import Workspace

_WINDOWS_AT_ONCE = 8192
_WRITING_BYTES = 16 * BLOCK_ELEMENTS
_BYTES_PER_TOKEN = 40  # A token of a chosen window is in its ids, its text and its record.


@dataclass(frozen=True)
class BankVectors(Tiled):
    """The unit direction of each row's feature. It is flat, because `vecs.f32` records no shape."""

    directions: Directions
    features: bytes
    """One int64 for each row. Unlike an array, bytes can be hashed."""

    @classmethod
    def of(cls, directions: Directions, features: Array) -> "BankVectors":
        return cls(Spec("float32", (len(features) * directions.width,)), directions, features.tobytes())

    @property
    def tile(self) -> int:
        return self.directions.width

    @property
    def working_bytes(self) -> int:
        return _WRITING_BYTES

    def compute(self, reader: Reader, span: range) -> Tensor:
        reader.stop_if_cancelled()
        features = np.frombuffer(self.features, np.int64)[span.start // self.tile : span.stop // self.tile]
        distinct, places = np.unique(features, return_inverse=True)
        return self.directions.of(distinct).index_select(0, torch.from_numpy(places))


@dataclass(frozen=True, eq=False)
class Selection:
    """The features and texts that the recipe chose."""

    peaks: Array
    """Each window's peak, as [features, windows]."""
    alive: int
    train: Array
    held_out: Array
    directionless: Array
    """The training features whose direction is zero. A bias can keep one alive."""
    slots: Array
    """Each row's window, as an index into the flattened peaks."""
    texts: list[str]
    skipped_short: int

    @property
    def features(self) -> Array:
        """Each row's feature."""
        return self.slots // len(self.peaks[0])


def build_bank(
    work: Workspace, sae: SaeFiles, source: Source, vocabulary: Vocabulary, recipe: BankRecipe
) -> BankResult:
    """`source` is the max-acts file."""
    runner, layout, codec = work.runner, sae.layout, WindowCodec(vocabulary)
    max_acts = MaxActs.checked(source, sae)
    matrix = layout.encoder if recipe.direction == "encoder" else layout.decoder
    directions, fingerprint = _load_directions(work, sae, matrix, max_acts, recipe)
    chosen = select(runner, max_acts, directions, codec, recipe)
    if not chosen.texts:
        raise RegraftError(f"The bank would be empty: {_why_empty(chosen, max_acts.label, recipe)}")

    origin = max_acts.origin.model_copy(
        update={"sae_fingerprint": fingerprint, "model": max_acts.origin.model or vocabulary.model.label}
    )
    vectors = BankVectors.of(directions, chosen.features)
    plan = Plan({banks.VECTORS: {banks.TENSOR: vectors}}, _side_files(chosen, recipe, origin, directions.width))
    output = plan if work.dry_run else work.write(plan)

    # The disk catches up while the rest is worked out.
    trained, run_lengths = np.unique(chosen.features, return_counts=True)
    result = BankResult(
        sae=sae.label,
        max_acts=max_acts.label,
        output=work.target.label,
        dry_run=work.dry_run,
        direction=recipe.direction,
        width=directions.width,
        rows=len(chosen.texts),
        size=plan.nbytes,
        features=layout.features,
        alive=chosen.alive,
        train_features=len(chosen.train),
        eval_features=len(chosen.held_out),
        skipped_short=chosen.skipped_short,
        repeated_targets=len(chosen.texts) - len(set(zip(chosen.features.tolist(), chosen.texts, strict=True))),
        distinct_texts=len(set(chosen.texts)),
        near_duplicates=neighbours.near_duplicates(runner, directions, chosen.held_out, trained),
        all_pairs_compared=neighbours.can_compare_all(len(chosen.held_out), len(trained), directions.width),
        samples=max_acts.samples(trained, codec),
        warnings=banks.too_small(run_lengths.tolist()),
    )
    if directions.centred:
        work.notes.append("The SAE takes off each token's mean, so each direction has had its own mean taken off.")
    if len(chosen.directionless):
        listed = wording.listing(map(str, chosen.directionless))
        work.warnings.append(
            f"These training features have no rows, because their {recipe.direction} row is zero: {listed}."
        )

    def inputs() -> list[Input]:
        return [
            describe(runner, datafiles.SAE, sae.source, read, fingerprint),
            describe(runner, datafiles.MAX_ACTS, source, max_acts.read),
            *(describe(runner, datafiles.TOKENIZER, tokenizer, ()) for tokenizer in vocabulary.model.sources),
        ]

    read = (layout.encoder.stored, layout.bias, matrix.stored)
    work.add_sources((), inputs)
    account = [
        entry.model_copy(update={"action": "normalised"}) if entry.tensor == matrix.stored.name else entry
        for entry in account_of(sae.source, ())
    ]
    return work.publish(output, account + account_of(source, max_acts.read), result, asdict(recipe))


def select(
    runner: Runner, max_acts: MaxActs, directions: Directions, codec: WindowCodec, recipe: BankRecipe
) -> Selection:
    peaks = max_acts.peaks(runner)
    alive = np.flatnonzero(peaks.max(1).astype(np.float64) > recipe.min_act).tolist()
    train, held_out = (np.array(features, np.int64) for features in recipe.split(alive))
    directionless = _directionless(directions, train)
    slots = recipe.slots(peaks, np.setdiff1d(train, directionless))
    texts = _texts(runner, max_acts, codec, peaks, slots)
    is_long = np.array([len(text) >= SHORTEST_TEXT for text in texts], bool)
    kept = [text for text in texts if len(text) >= SHORTEST_TEXT]
    return Selection(peaks, len(alive), train, held_out, directionless, slots[is_long], kept, len(texts) - len(kept))


def _load_directions(
    work: Workspace, sae: SaeFiles, matrix: FeatureMatrix, max_acts: MaxActs, recipe: BankRecipe
) -> tuple[Directions, str]:
    """The directions in `matrix`, and the SAE's fingerprint."""
    runner, layout, (features, top, length) = work.runner, sae.layout, max_acts.shape
    kept = matrix.stored.spec.nbytes + features * min(recipe.targets, top) * length * _BYTES_PER_TOKEN
    loading = MappedMatrix(matrix) if MappedMatrix.can_map(matrix) else CopiedMatrix(matrix)
    work.require_memory("The bank", max(_WRITING_BYTES, *(job.need for job in loading.jobs)), kept=kept)
    # An encoder that is not needed afterwards has left memory before the decoder comes in.
    fingerprint = None if matrix is layout.encoder else fingerprint_of(runner, layout)
    rows = loading.finish(runner)
    fingerprint = fingerprint or fingerprint_of(runner, layout, rows)
    require_same_sae(max_acts.origin, max_acts.label, fingerprint, sae.label)
    center = layout.center if max_acts.origin.center is None else max_acts.origin.center
    return Directions(rows, replace(layout, center=center).ignores_mean), fingerprint


def _directionless(directions: Directions, features: Array) -> Array:
    # Nearly every row shows in its first few elements that it is not constant.
    starts = directions.rows[:, :8].float().numpy()[features]
    doubtful = features[np.ptp(starts, axis=1) <= LEAST_NORM]
    return np.array([feature for feature in doubtful if not directions.of(feature[None]).any()], np.int64)


def _texts(runner: Runner, max_acts: MaxActs, codec: WindowCodec, peaks: Array, slots: Array) -> list[str]:
    fired = peaks > 0
    fired.flat[slots] = True
    tokens, is_real = max_acts.tokens(runner, slots, fired, codec), max_acts.is_real(slots)
    texts = []
    for part in slices(len(tokens), _WINDOWS_AT_ONCE):
        texts += codec.texts(np.where(is_real[part], tokens[part].astype(np.int64), ABSENT))
    return texts


def _side_files(chosen: Selection, recipe: BankRecipe, origin: Origin, width: int) -> dict[str, bytes]:
    quote, held_out = json.JSONEncoder().encode, chosen.held_out.tolist()
    rows = zip(chosen.texts, chosen.features.tolist(), chosen.peaks.take(chosen.slots).tolist(), strict=True)
    records = (
        f'{{"vec_idx": {row}, "target_text": {quote(text)}, "feature": {feature}, "act": {round(peak, 3)}}}\n'
        for row, (text, feature, peak) in enumerate(rows)
    )
    split = {"seed": recipe.seed, "eval_frac": recipe.eval_frac, "min_act": recipe.min_act}
    split |= {"train": chosen.train.tolist(), "eval": held_out}
    stats = {
        "n_examples": len(chosen.texts),
        "n_train_features": len(chosen.train),
        "n_eval_features": len(held_out),
        "targets_per_feature": recipe.targets,
        "skipped_short": chosen.skipped_short,
        "seed": recipe.seed,
    }
    info = banks.BankInfo(
        **dict(origin),
        width=width,
        rows=len(chosen.texts),
        direction=recipe.direction,
        corpus_peaks=dict(zip(held_out, chosen.peaks[chosen.held_out].max(1).tolist(), strict=True)),
    )
    return {
        banks.RECORDS: "".join(records).encode(),
        banks.SPLIT: (json.dumps(split) + "\n").encode(),
        banks.STATS: dump_json(stats),
        banks.INFO: (info.model_dump_json(indent=2, exclude_none=True) + "\n").encode(),
    }


def _why_empty(chosen: Selection, max_acts: str, recipe: BankRecipe) -> str:
    if not chosen.alive:
        return (
            f"none of the {len(chosen.peaks):,} features in {max_acts} peaks above --min-act "
            f"{recipe.min_act:g}. The highest peak is {max(chosen.peaks.max(), 0):.4g}."
        )
    if not len(chosen.train):
        return f"--eval-frac {recipe.eval_frac:g} holds out all {len(chosen.held_out):,} features."
    return (
        f"of {wording.count(len(chosen.train), 'training feature')}, {len(chosen.directionless):,} have no direction, "
        f"and all {chosen.skipped_short:,} texts of the others have fewer than {SHORTEST_TEXT} characters."
    )
