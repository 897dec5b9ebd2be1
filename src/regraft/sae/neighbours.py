"""Finding, among unit vectors, the held-out ones that nearly equal a training one."""

from dataclasses import dataclass

import numpy as np
import torch

from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.sae.autoencoder import Directions
from regraft.sae.results import NearDuplicate
from regraft.sae.top_windows import Array
from regraft.tensors.reader import Reader

NEAR = 0.9
"""The least cosine of near-duplicates."""
_MOST_PRODUCTS = 1e11  # About a second of a few cores.
_ROWS_PER_JOB, _ROWS_AT_ONCE = 4096, 64
_BITS = 1024
# Of 128 bits, about 18 ± 4 differ at a cosine of 0.9, and 64 ± 6 between unrelated vectors.
_MOST_DIFFERING = 34


@dataclass(frozen=True, eq=False)
class _SplitDirections:
    directions: Directions
    held_out: Array
    train: Array


def can_compare_all(held_out: int, train: int, width: int) -> bool:
    return held_out * train * width <= _MOST_PRODUCTS


def near_duplicates(runner: Runner, directions: Directions, held_out: Array, train: Array) -> list[NearDuplicate]:
    if not len(held_out):
        return []
    sides = _SplitDirections(directions, held_out, train)
    search = _by_products if can_compare_all(len(held_out), len(train), directions.width) else _by_hashes
    nearest = search(runner, sides)
    near = []
    for part in np.array_split(np.flatnonzero(nearest >= 0), len(held_out) // _ROWS_AT_ONCE + 1):
        first, second = held_out[part], train[nearest[part]]
        cosines = (directions.of(first) * directions.of(second)).sum(1).tolist()
        pairs = zip(first.tolist(), second.tolist(), cosines, strict=True)
        near += [
            NearDuplicate(held_out=a, train=b, cosine=round(cosine, 4)) for a, b, cosine in pairs if cosine >= NEAR
        ]
    return sorted(near, key=lambda pair: -pair.cosine)


def _by_products(runner: Runner, sides: _SplitDirections) -> Array:
    """For each held-out vector, the index of the nearest training one."""
    holds = 4 * _ROWS_PER_JOB * (_ROWS_PER_JOB // 4 + 4 * sides.directions.width)
    parts = _parts(len(sides.held_out), _ROWS_PER_JOB // 4)
    jobs = [Job(_nearest, (sides, part), len(part), holds) for part in parts]
    return np.concatenate(runner.run("Comparing", jobs, here=True))


def _by_hashes(runner: Runner, sides: _SplitDirections) -> Array:
    """The same, or -1 where none is near, in time that grows with the number of vectors and not with its square.

    Each vector becomes the signs of random projections (Charikar, 2002). Sorted by some of those bits, near vectors
    are often neighbours; over many choices of bits they nearly always are once.
    """
    features, count = np.concatenate([sides.held_out, sides.train]), len(sides.held_out)
    jobs = [Job(_signs, (sides, features[part].tobytes()), len(part)) for part in _parts(len(features), _ROWS_PER_JOB)]
    signs = np.concatenate(runner.run("Comparing", jobs, here=True))
    words, bands = signs.view(np.uint64), signs.view(np.uint16).T.copy()
    columns, indexes = words.T.copy(), np.arange(len(signs), dtype=np.uint64)
    nearest, least = np.full(count, -1), np.full(count, _BITS)
    for band in range(len(bands)):
        keys = bands[band].astype(np.uint64) << 48 | bands[band - 1].astype(np.uint64) << 32 | indexes
        order = np.sort(keys).astype(np.uint32).astype(np.int64)
        is_train = order >= count
        ours, theirs = order[~is_train], order[is_train]
        after = np.flatnonzero(~is_train) - np.arange(count)
        first, second = columns[band // 4 - 2], columns[band // 4 - 3]
        our_first, our_second = first[ours], second[ours]
        for other in (theirs.take(after - 1, mode="clip"), theirs.take(after, mode="clip")):
            differing = np.bitwise_count(our_first ^ first[other]) + np.bitwise_count(our_second ^ second[other])
            a, b = ours[differing <= _MOST_DIFFERING], other[differing <= _MOST_DIFFERING]
            distances = np.bitwise_count(words[a] ^ words[b]).sum(1)
            is_nearer = distances < least[a]
            nearest[a[is_nearer]], least[a[is_nearer]] = b[is_nearer] - count, distances[is_nearer]
    return nearest


def _parts(total: int, size: int) -> list[range]:
    return [range(first, min(first + size, total)) for first in range(0, total, size)]


def _nearest(reader: Reader, sides: _SplitDirections, part: range) -> Array:
    ours = sides.directions.of(sides.held_out[part]).to(reader.device)
    parts = _parts(len(sides.train), _ROWS_PER_JOB)
    bests = [(ours @ sides.directions.of(sides.train[others]).to(reader.device).T).max(1) for others in parts]
    indexes = torch.stack([best.indices + others.start for best, others in zip(bests, parts, strict=True)])
    return indexes.gather(0, torch.stack([best.values for best in bests]).argmax(0, keepdim=True))[0].cpu().numpy()


def _signs(_: Reader, sides: _SplitDirections, packed: bytes) -> Array:
    """Changing signs at random, folding, and a Fourier transform serve as projections at a small part of their cost."""
    features, width = np.frombuffer(packed, np.int64), sides.directions.width
    flips = torch.from_numpy(np.random.default_rng(0).choice([-1, 1], (-(-_BITS // width), width))).float()
    signs = []
    for part in _parts(len(features), _ROWS_AT_ONCE):
        flipped = (sides.directions.unscaled(features[part])[:, None] * flips).flatten(1)
        folded, *others = flipped.split(_BITS, dim=1)
        for other in others:
            folded[:, : other.shape[1]] += other
        projections = torch.view_as_real(torch.fft.rfft(folded)[:, 1:]).flatten(1)
        signs.append(np.packbits(projections.numpy() > 0, axis=1))
    return np.concatenate(signs)
