"""A max-acts file: for each feature, the windows of a corpus that activate it most."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint, Source
from regraft.engine.job import Job, runs_of
from regraft.engine.runner import Runner
from regraft.errors import RegraftError, refuse_if
from regraft.formats.banks import Origin
from regraft.formats.jsonfiles import dump_json, parse_versioned
from regraft.models.vocabulary import Vocabulary
from regraft.sae.arguments import SaeFiles
from regraft.sae.autoencoder import fingerprint_of
from regraft.sae.results import FeatureWindows, ShowResult
from regraft.sae.top_windows import Array
from regraft.sae.windows import WindowCodec
from regraft.tensors.reader import Reader
from regraft.tensors.value import Stored, Value
from regraft.workspace import Workspace

ACTS, TOKENS, LENGTHS, SOURCES = "max_acts", "max_tokens", "lengths", "max_src"
FIRE_COUNTS, COUNTED, ORIGIN = "fire_counts", "n_tokens", "regraft"
_SAMPLED_FEATURES, _SAMPLED_WINDOWS = 6, 3


@dataclass(frozen=True, eq=False)
class MaxActs:
    """A file in either layout: with each token's activation, or with only the peak, at which the window then ends."""

    label: str
    tensors: dict[str, Stored]

    @classmethod
    def checked(cls, source: Source, sae: SaeFiles) -> "MaxActs":
        label, tensors = source.location.label, {value.name: value for value in source.stored}
        if missing := [name for name in (TOKENS, ACTS) if name not in tensors]:
            has = wording.listing(tensors) or "no tensors"
            raise RegraftError(f"{label} is no max-acts file: it lacks {' and '.join(missing)}, and has {has}.")
        tokens, acts = tensors[TOKENS].spec, tensors[ACTS].spec
        problems = []
        if len(tokens.shape) != 3 or not tokens.numel or acts.shape not in (tokens.shape, tokens.shape[:2]):
            problems.append(f"{TOKENS} has the shape {list(tokens.shape)}, and {ACTS} has {list(acts.shape)}.")
        if LENGTHS in tensors and (shape := tensors[LENGTHS].spec.shape) != tokens.shape[:2]:
            problems.append(f"{TOKENS} has the shape {list(tokens.shape)}, and {LENGTHS} has {list(shape)}.")
        if tokens.is_float or not acts.is_float:
            problems.append(f"{TOKENS} holds {tokens.dtype}, and {ACTS} holds {acts.dtype}.")
        refuse_if(problems, f"{label} needs ids as [features, windows, tokens], and floats for each token or window")
        if tokens.shape[0] != sae.layout.features:
            raise RegraftError(
                f"{label} is for another SAE: it has {wording.count(tokens.shape[0], 'feature')}, "
                f"and {sae.label} has {sae.layout.features:,}."
            )
        return cls(label, tensors)

    @cached_property
    def origin(self) -> Origin:
        """It is empty unless regraft wrote the file."""
        if ORIGIN not in self.tensors:
            return Origin()
        content = Reader().whole(self.tensors[ORIGIN]).numpy().tobytes()
        return parse_versioned(Origin, content, f"`{ORIGIN}` in {self.label}")

    @property
    def read(self) -> list[Stored]:
        """The tensors that a bank depends on."""
        return [self.tensors[name] for name in (TOKENS, ACTS, LENGTHS, ORIGIN) if name in self.tensors]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors[TOKENS].spec.shape

    def require_tokenizer(self, codec: WindowCodec, ids: Array) -> None:
        label = codec.vocabulary.model.label
        if ids.size and not 0 <= (lowest := ids.min()) <= (highest := ids.max()) < codec.vocabulary.size:
            raise RegraftError(
                f"{self.label} has token ids from {lowest:,} to {highest:,}, but the tokenizer of {label} "
                f"has {codec.vocabulary.size:,} tokens. Give the model that was scanned as --tokenizer."
            )
        if self.origin.vocabulary not in (None, codec.digest):
            raise RegraftError(
                f"The ids in {self.label} are those of {self.origin.model}, and mean other tokens to "
                f"{label}. Give the model that was scanned as --tokenizer."
            )

    def peaks(self, runner: Runner) -> Array:
        """Each window's peak, as [features, windows]."""
        acts, (features, top, _) = self.tensors[ACTS], self.shape
        per_window = acts.spec.numel // (features * top)
        jobs = [Job(_peaks, (acts, run, per_window), _nbytes(acts, run)) for run in runs_of(acts.spec.blocks())]
        return np.concatenate(runner.run("Reading the peaks", jobs)).reshape(features, top)

    def tokens(self, runner: Runner, slots: Array, fired: Array, codec: WindowCodec) -> Array:
        """The ids in these windows, which are numbered across all features.

        The ids of every window that `fired` are checked, so that a refusal does not depend on the seed.
        """
        tokens, length, jobs = self.tensors[TOKENS], self.shape[2], []
        ascending, places = np.unique(slots, return_inverse=True)
        counts = fired.reshape(-1) * (self._lengths if LENGTHS in self.tensors else length)
        for run in runs_of(tokens.spec.blocks()):
            windows = slice(run[0].start // length, run[-1].stop // length)
            first, stop = np.searchsorted(ascending, [windows.start, windows.stop])
            arguments = (tokens, run, ascending[first:stop].tobytes(), counts[windows].tobytes(), self._has_each_token)
            jobs.append(Job(_windows, arguments, _nbytes(tokens, run)))
        chosen, extremes = zip(*runner.run("Reading the windows", jobs), strict=True)
        self.require_tokenizer(codec, np.concatenate(extremes))
        ordered: Array = np.concatenate(chosen)[places]
        return ordered

    def is_real(self, slots: Array) -> Array:
        """Which of these windows' tokens are no padding."""
        length = self.shape[2]
        if LENGTHS not in self.tensors:
            return np.ones((len(slots), length), bool)
        return _is_real(self._lengths[slots], length, self._has_each_token)

    def windows_of(self, feature: int, most: int, codec: WindowCodec) -> FeatureWindows:
        _, top, length = self.shape
        tokens, acts = (_row(self.tensors[name], feature).view(top, -1) for name in (TOKENS, ACTS))
        peaks = acts.float().amax(1).numpy()
        is_real = self.is_real(feature * top + np.arange(top))
        windows = []
        for slot in [slot for slot in np.argsort(-peaks, kind="stable")[:most] if peaks[slot] > 0]:
            ids, kept = tokens[slot].numpy()[is_real[slot]], acts[slot].tolist()
            self.require_tokenizer(codec, ids)
            per_token = np.array([None] * (length - len(kept)) + kept)[is_real[slot]]
            windows += [codec.window(ids.tolist(), per_token.tolist())] if len(ids) else []
        peak = max(float(peaks.max()), 0.0)
        return FeatureWindows(feature=feature, peak=peak, firing_rate=self._firing_rate(feature), windows=windows)

    def samples(self, features: Array, codec: WindowCodec) -> list[FeatureWindows]:
        """A few windows of a few of these features, evenly spaced."""
        spaced = np.linspace(0, len(features) - 1, min(len(features), _SAMPLED_FEATURES)).astype(int)
        return [self.windows_of(feature, _SAMPLED_WINDOWS, codec) for feature in features[spaced].tolist()]

    @property
    def _has_each_token(self) -> bool:
        return len(self.tensors[ACTS].spec.shape) == 3

    @cached_property
    def _lengths(self) -> Array:
        return Reader().whole(self.tensors[LENGTHS]).long().numpy().reshape(-1)

    def _firing_rate(self, feature: int) -> float | None:
        if not {FIRE_COUNTS, COUNTED, ORIGIN} <= self.tensors.keys():
            return None
        return float(_row(self.tensors[FIRE_COUNTS], feature)) / max(float(Reader().whole(self.tensors[COUNTED])), 1)


def show_features(
    work: Workspace, sae: SaeFiles, source: Source, tokenizer: Checkpoint, features: list[int], top: int
) -> ShowResult:
    """The planner behind `sae show`."""
    max_acts, codec = MaxActs.checked(source, sae), WindowCodec(Vocabulary(tokenizer, work.classes.tokenizer))
    if max_acts.origin.sae_fingerprint:
        require_same_sae(max_acts.origin, max_acts.label, fingerprint_of(work.runner, sae.layout), sae.label)
    windows = [max_acts.windows_of(feature, top, codec) for feature in features]
    return work.finish(ShowResult(sae=sae.label, max_acts=max_acts.label, features=windows))


def require_same_sae(origin: Origin, label: str, fingerprint: str, sae_label: str) -> None:
    if origin.sae_fingerprint not in (None, fingerprint):
        raise RegraftError(
            f"{label} is for another SAE: it records the fingerprint {origin.sae_fingerprint!s:.14}, "
            f"and {sae_label} has {fingerprint:.14}."
        )


def packed_origin(origin: Origin) -> Tensor:
    """The origin is kept inside the file, so that the file can travel alone."""
    return torch.frombuffer(bytearray(dump_json(origin.model_dump(exclude_none=True))), dtype=torch.uint8)


def _nbytes(value: Value, run: tuple[range, ...]) -> int:
    return sum(map(len, run)) * value.spec.itemsize


def _row(value: Value, index: int) -> Tensor:
    size = value.spec.numel // value.spec.shape[0]
    return value.read(Reader(), range(index * size, (index + 1) * size))


def _peaks(reader: Reader, acts: Value, blocks: tuple[range, ...], per_window: int) -> Array:
    return torch.cat([acts.read(reader, block).view(-1, per_window).amax(1) for block in blocks]).float().numpy()


def _is_real(counts: Array, length: int, pads_right: bool) -> Array:
    is_real: Array = np.arange(length) < counts[:, None]
    return is_real if pads_right else is_real[:, ::-1]


def _windows(
    reader: Reader, tokens: Value, blocks: tuple[range, ...], chosen: bytes, checked: bytes, pads_right: bool
) -> tuple[Array, Array]:
    """The chosen windows, and the extreme ids among the number of tokens that `checked` has for each window."""
    slots, counts, length = np.frombuffer(chosen, np.int64), np.frombuffer(checked, np.int64), tokens.spec.shape[2]
    windows, extremes = [], []
    for block in blocks:
        rows = tokens.read(reader, block).view(-1, length).numpy()
        inside = slots - block.start // length
        windows.append(rows[inside[(inside >= 0) & (inside < len(rows))]])
        lengths = counts[(block.start - blocks[0].start) // length :][: len(rows)]
        ids = rows if lengths.min() >= length else rows[_is_real(lengths, length, pads_right)]
        extremes += [ids.min(), ids.max()] if ids.size else []
    return np.concatenate(windows), np.array(extremes, np.int64)
