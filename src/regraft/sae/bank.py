"""The planner behind `sae bank`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from regraft import wording
from regraft.checkpoint.checkpoint import Source
from regraft.checkpoint.staging import Stage, Target
from regraft.engine.digests import digest_files
from regraft.engine.job import Job, runs_of
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan, Written
from regraft.errors import RegraftError
from regraft.formats import banks, datafiles
from regraft.formats.container import Slot
from regraft.formats.jsonfiles import dump_json
from regraft.formats.receipt import Entry, Input
from regraft.sae import neighbours
from regraft.sae.arguments import SaeFiles, TokenizerFiles, describe
from regraft.sae.autoencoder import LEAST_NORM, CopiedMatrix, Directions, MappedMatrix, fingerprint_of
from regraft.sae.maxacts import MaxActs, require_same_sae
from regraft.sae.recipe import SHORTEST_TEXT, BankRecipe
from regraft.sae.results import BankResult
from regraft.sae.top_windows import Array
from regraft.sae.windows import ABSENT, WindowCodec, slices
from regraft.tensors.hashing import BlockHash, hash_block
from regraft.tensors.reader import Reader
from regraft.tensors.spec import BLOCK_ELEMENTS, Spec
from regraft.tensors.value import File, as_bytes

_WINDOWS_AT_ONCE = 8192
_WRITING_BYTES = 16 * BLOCK_ELEMENTS
_BYTES_PER_TOKEN = 40  # Of a chosen window: its ids, its text and its record.


class Banking:
    def __init__(
        self,
        runner: Runner,
        sae: SaeFiles,
        source: Source,
        tokenizer: TokenizerFiles,
        vocabulary: WindowCodec,
        recipe: BankRecipe,
    ) -> None:
        self.runner, self.sae, self.source, self.tokenizer, self.recipe = runner, sae, source, tokenizer, recipe
        self.vocabulary, self.max_acts, layout = vocabulary, MaxActs.checked(source, sae), sae.layout
        self.matrix = layout.encoder if recipe.direction == "encoder" else layout.decoder
        features, top, length = self.max_acts.shape
        kept = self.matrix.stored.spec.nbytes + features * min(recipe.targets, top) * length * _BYTES_PER_TOKEN
        loading = MappedMatrix(self.matrix) if MappedMatrix.can_map(self.matrix) else CopiedMatrix(self.matrix)
        runner.require_room("The bank", kept + max(_WRITING_BYTES, *(job.need for job in loading.jobs)))
        runner.budget.keep(kept)

        self.peaks = self.max_acts.peaks(runner)
        # An encoder that is not needed afterwards has left memory before the decoder comes in.
        self.fingerprint = None if self.matrix is layout.encoder else fingerprint_of(runner, layout)
        rows = loading.finish(runner)
        self.fingerprint = self.fingerprint or fingerprint_of(runner, layout, rows)
        require_same_sae(self.max_acts.origin, self.max_acts.label, self.fingerprint, sae.label)
        center = layout.center if self.max_acts.origin.center is None else self.max_acts.origin.center
        self.directions = Directions(rows, replace(layout, center=center).ignores_mean)

        self.alive = np.flatnonzero(self.peaks.max(1).astype(np.float64) > recipe.min_act).tolist()
        self.train, self.held_out = (np.array(own, np.int64) for own in recipe.split(self.alive))
        self.directionless = self._directionless()
        slots = recipe.slots(self.peaks, np.setdiff1d(self.train, self.directionless))
        texts = self._texts(slots)
        self.skipped_short = sum(len(text) < SHORTEST_TEXT for text in texts)
        self.slots = slots[np.array([len(text) >= SHORTEST_TEXT for text in texts], bool)]
        self.texts = [text for text in texts if len(text) >= SHORTEST_TEXT]
        self.features = self.slots // top
        if not self.texts:
            raise RegraftError(f"The bank would be empty: {self._why_empty()}")

    def preview(self, target: Target) -> BankResult:
        trained, run_lengths = np.unique(self.features, return_counts=True)
        near = neighbours.near_duplicates(self.runner, self.directions, self.held_out, trained)
        note = "The SAE takes off each token's mean, so each direction has had its own mean taken off."
        return BankResult(
            sae=self.sae.label,
            max_acts=self.max_acts.label,
            output=target.label,
            dry_run=True,
            direction=self.recipe.direction,
            width=self.directions.width,
            rows=len(self.texts),
            size=self._spec.nbytes,
            features=self.sae.layout.features,
            alive=len(self.alive),
            train_features=len(self.train),
            eval_features=len(self.held_out),
            skipped_short=self.skipped_short,
            repeated_targets=len(self.texts) - len(set(zip(self.features.tolist(), self.texts, strict=True))),
            distinct_texts=len(set(self.texts)),
            near_duplicates=near,
            all_pairs_compared=neighbours.can_compare_all(len(self.held_out), len(trained), self.directions.width),
            samples=self.max_acts.samples(trained, self.vocabulary),
            notes=[note] * self.directions.centred,
            warnings=[*self._warnings(), *banks.too_small(run_lengths.tolist())],
        )

    def run(self, stage: Stage) -> BankResult:
        stage.require_space(self._spec.nbytes)
        jobs = self._vector_jobs(stage.output / banks.VECTORS)
        with self.runner.ahead(jobs):  # Writing waits for the disk, so the rest is worked out meanwhile.
            result = self.preview(stage.target).model_copy(update={"dry_run": False})
            files = {name: stage.output / name for name in (banks.RECORDS, banks.SPLIT, banks.STATS, banks.INFO)}
            for name, content in self._side_files().items():
                files[name].write_bytes(content)
        hashes = [found for own in self.runner.run("Writing", jobs) for found in own]
        weights = {banks.VECTORS: banks.Vectors().read(File.at(stage.output / banks.VECTORS, banks.VECTORS))}
        (vectors,) = weights[banks.VECTORS].tensors.values()
        for block, found in zip(self._spec.blocks(), hashes, strict=True):
            self.runner.ledger[vectors, block.start] = found
        written = Written(self.runner, stage, Plan({}, {}), weights, digest_files(self.runner, weights, files), {})
        account = [
            Entry(tensor=value.name, action="normalised" if value == self.matrix.stored else "unused")
            for value in self.sae.source.stored
        ]
        written.publish("sae bank", asdict(self.recipe), self._inputs(), account, result)
        return result

    @property
    def _spec(self) -> Spec:
        return Spec("float32", (len(self.texts) * self.directions.width,))

    def _directionless(self) -> Array:
        """Training features whose row is zero. A bias can keep one alive."""
        # Nearly every row shows in its first few elements that it is not constant.
        starts = self.directions.rows[:, :8].float().numpy()[self.train]
        doubtful = self.train[np.ptp(starts, axis=1) <= LEAST_NORM]
        return np.array([own for own in doubtful if not self.directions.of(own[None]).any()], np.int64)

    def _texts(self, slots: Array) -> list[str]:
        fired = self.peaks > 0
        fired.flat[slots] = True
        tokens = self.max_acts.tokens(self.runner, slots, fired, self.vocabulary)
        is_real, texts = self.max_acts.is_real(slots), []
        for part in slices(len(tokens), _WINDOWS_AT_ONCE):
            texts += self.vocabulary.texts(np.where(is_real[part], tokens[part].astype(np.int64), ABSENT))
        return texts

    def _vector_jobs(self, path: Path) -> list[Job[list[BlockHash]]]:
        with path.open("wb") as file:
            file.truncate(self._spec.nbytes)
        width, jobs = self.directions.width, []
        for run in runs_of(self._spec.blocks()):
            features = self.features[run[0].start // width : -(-run[-1].stop // width)].tobytes()
            jobs.append(
                Job(
                    _write_blocks,
                    (self.directions, features, run, Slot(path, 0)),
                    4 * sum(map(len, run)),
                    _WRITING_BYTES,
                )
            )
        return jobs

    def _side_files(self) -> dict[str, bytes]:
        recipe, quote = self.recipe, json.JSONEncoder().encode
        rows = zip(self.texts, self.features.tolist(), self.peaks.take(self.slots).tolist(), strict=True)
        records = (
            f'{{"vec_idx": {row}, "target_text": {quote(text)}, "feature": {feature}, "act": {round(peak, 3)}}}\n'
            for row, (text, feature, peak) in enumerate(rows)
        )
        split = {"seed": recipe.seed, "eval_frac": recipe.eval_frac, "min_act": recipe.min_act}
        split |= {"train": self.train.tolist(), "eval": self.held_out.tolist()}
        stats = {
            "n_examples": len(self.texts),
            "n_train_features": len(self.train),
            "n_eval_features": len(self.held_out),
            "targets_per_feature": recipe.targets,
            "skipped_short": self.skipped_short,
            "seed": recipe.seed,
        }
        origin = dict(self.max_acts.origin)
        origin.update(sae_fingerprint=self.fingerprint, model=origin["model"] or self.tokenizer.label)
        info = banks.BankInfo(
            **origin,
            width=self.directions.width,
            rows=len(self.texts),
            direction=recipe.direction,
            corpus_peaks=dict(zip(self.held_out.tolist(), self.peaks[self.held_out].max(1).tolist(), strict=True)),
        )
        return {
            banks.RECORDS: "".join(records).encode(),
            banks.SPLIT: (json.dumps(split) + "\n").encode(),
            banks.STATS: dump_json(stats),
            banks.INFO: (info.model_dump_json(indent=2, exclude_none=True) + "\n").encode(),
        }

    def _inputs(self) -> list[Input]:
        read = (self.sae.layout.encoder.stored, self.sae.layout.bias, self.matrix.stored)
        return [
            describe(self.runner, datafiles.SAE, self.sae.source, read, self.fingerprint),
            describe(self.runner, datafiles.MAX_ACTS, self.source, self.max_acts.read),
            *(describe(self.runner, datafiles.TOKENIZER, source, ()) for source in self.tokenizer.sources),
        ]

    def _warnings(self) -> Iterator[str]:
        if len(self.directionless):
            listed = wording.listing(map(str, self.directionless))
            yield f"These training features have no rows, because their {self.recipe.direction} row is zero: {listed}."

    def _why_empty(self) -> str:
        if not self.alive:
            return (
                f"none of the {len(self.peaks):,} features in {self.max_acts.label} peaks above --min-act "
                f"{self.recipe.min_act:g}. The highest peak is {max(self.peaks.max(), 0):.4g}."
            )
        if not len(self.train):
            return f"--eval-frac {self.recipe.eval_frac:g} holds out all {len(self.held_out):,} features."
        return (
            f"of {wording.count(len(self.train), 'training feature')}, {len(self.directionless):,} have no direction, "
            f"and all {self.skipped_short:,} texts of the others have fewer than {SHORTEST_TEXT} characters."
        )


def _write_blocks(
    reader: Reader, directions: Directions, packed: bytes, blocks: tuple[range, ...], slot: Slot
) -> list[BlockHash]:
    """`packed` has the feature of each row that the blocks touch. Blocks need not end where rows do."""
    features, width, hashes = np.frombuffer(packed, np.int64), directions.width, []
    first_row = blocks[0].start // width
    for block in blocks:
        reader.stop_if_cancelled()
        rows = slice(block.start // width - first_row, -(-block.stop // width) - first_row)
        distinct, places = np.unique(features[rows], return_inverse=True)
        vectors = directions.of(distinct).index_select(0, torch.from_numpy(places))
        data = as_bytes(vectors.view(-1)[block.start % width :][: len(block)])
        slot.write(4 * block.start, data)
        hashes.append(hash_block(data, "float32"))
    return hashes
