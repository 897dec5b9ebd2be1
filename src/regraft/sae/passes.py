"""The jobs of a scan that run the model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor
from torch.nn import functional

from regraft.data.corpus import Shard
from regraft.data.text import Passage
from regraft.errors import RegraftError
from regraft.formats.banks import Origin
from regraft.sae.autoencoder import read_whole
from regraft.sae.batching import slices
from regraft.sae.instrument import Batch, Instrument, Rig
from regraft.sae.results import Reconstruction
from regraft.sae.top import Array, Entries, TopWindows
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


class Survey(NamedTuple):
    origin: Origin
    reconstruction: Reconstruction


class Tally(NamedTuple):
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


def survey(reader: Reader, rig: Rig, shards: tuple[Shard, ...], windowing: Windowing) -> Survey:
    """Run a sample from across the corpus. Taking the median norm from it keeps the filter the same in every batch."""
    instrument, length = rig.on(reader.device), windowing.length
    if length > instrument.longest:
        raise RegraftError(f"--window is {length:,}, but {rig.label} takes at most {instrument.longest:,} tokens.")
    share = -(-_SURVEYED_TOKENS // (length * len(shards)))
    windows = []
    for shard in shards:
        documents = shard.documents()
        spread = documents[:: -(-len(documents) // share)]
        cut = [list(islice(_windows(instrument, [document], length), share)) for document in spread]
        windows += [window.ids for own in cut for window in own[: -(-share // len(cut))]]
    hidden, median = instrument.sample(windows, windowing.batch_size)
    sae, place, decoder = instrument.sae, instrument.tap.place, read_whole(reader, rig.layout.decoder)
    rebuilt = torch.cat([sae.reconstruct(part, decoder) for part in hidden.split(windowing.batch_size * length)])
    seen = sae.seen(hidden)
    unexplained = (rebuilt - seen).square().sum() / (seen - seen.mean(0)).square().sum().clamp(min=_TINY)
    origin = Origin(
        sae_fingerprint=instrument.sae_fingerprint,
        model=rig.label,
        vocabulary=instrument.vocabulary.digest,
        module=place.name,
        layer=place.layer,
        center=rig.layout.center,
        input_scale=rig.layout.input_scale,
        median_norm=median,
    )
    cosine = float(functional.cosine_similarity(rebuilt, seen).mean())
    return Survey(origin, Reconstruction(tokens=len(hidden), explained_variance=1 - float(unexplained), cosine=cosine))


def scan_shard(
    reader: Reader, rig: Rig, shard: Shard, windowing: Windowing, median_norm: float, floor: bytes, folder: Path
) -> Tally:
    """`floor` has, for each feature, a peak below which earlier shards have left no room."""
    instrument, features = rig.on(reader.device), rig.layout.features
    windows, repeats = _distinct(_windows(instrument, shard.documents(), windowing.length))
    keys = np.array([window.key for window in windows], np.int64)
    places = np.array([(own.line, own.offset, len(own.ids)) for own in windows], np.int64)
    top = TopWindows(features, windowing.top, windowing.length)
    earlier = np.frombuffer(floor, np.float32).clip(min=_TINY)
    fire_counts, tokens = torch.zeros(features, dtype=torch.int64), torch.zeros(3, dtype=torch.int64)
    for part in slices(len(windows), windowing.batch_size):
        reader.stop_if_cancelled()
        batch = instrument.read([window.ids for window in windows[part]])
        counted = batch.counted(median_norm)
        acts = instrument.sae.encode(batch.hidden.flatten(0, 1)).unflatten(0, counted.shape)
        acts[torch.nonzero(~counted, as_tuple=True)] = 0
        least = torch.from_numpy(np.maximum(earlier, top.floor)).to(acts.device)
        top.offer(_entries(instrument, batch, acts, least, keys[part], places[part], windowing.length))
        weights = torch.from_numpy(repeats[part])
        fire_counts += _fired(acts, weights)
        tokens += (torch.stack([batch.is_real, batch.is_ordinary, counted]).sum(2).cpu() * weights).sum(1)
    arrays = (*top.entries(), keys, repeats)
    *entries, spilled_keys, spilled_repeats = (spill(folder, torch.from_numpy(array)) for array in arrays)
    return Tally(tuple(entries), spill(folder, fire_counts), spilled_keys, spilled_repeats, tuple(tokens.tolist()))


def _windows(instrument: Instrument, documents: list[tuple[int, Passage]], length: int) -> Iterator[_Window]:
    for part in slices(len(documents), _DOCUMENTS_AT_ONCE):
        encoded = instrument.vocabulary.encode([instrument.live.rendered(passage) for _, passage in documents[part]])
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
    instrument: Instrument, batch: Batch, acts: Tensor, least: Tensor, keys: Array, places: Array, length: int
) -> Entries:
    """The windows that may enter a feature's top. Only they leave the device."""
    windows, features = torch.nonzero(acts.amax(1) >= least, as_tuple=True)
    padding = (0, length - acts.shape[1])
    chosen = functional.pad(acts[windows, :, features], padding).cpu().numpy()
    tokens = functional.pad(batch.ids.int(), padding, value=instrument.vocabulary.pad).cpu().numpy()
    rows = windows.cpu().numpy()
    return Entries(features.cpu().numpy(), keys[rows], chosen, tokens[rows], places[rows])


def _fired(acts: Tensor, weights: Tensor) -> Tensor:
    """On how many tokens each feature is active. It overwrites the activations."""
    in_window = acts.ne_(0).sum(1)
    return (in_window.long() * weights.to(acts.device)[:, None]).sum(0).cpu()
