"""The exact k largest scores of a tensor that is seen piece by piece, from histograms of their bits."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regraft.jit import kernel

Scores = NDArray[np.float32]
_Histogram = tuple[NDArray[np.int32], NDArray[np.int32]]
"""The bins that are in use, and their counts."""

u32 = np.uint32
_SIGN = u32(1 << 31)
BINS = 1 << 17
COARSE = -1


class Threshold(NamedTuple):
    """It selects every score above its own, and those equal to it that come before a position.

    The changes of a bf16 model have few distinct sizes, so without the position the count would be off by percents.
    """

    score: float
    position: int


NOTHING, EVERYTHING = Threshold(math.inf, 0), Threshold(-math.inf, 0)


def find_thresholds(
    scores_of: Callable[[range], Sequence[Scores]],
    pieces: list[range],
    counts: Sequence[Sequence[int]],
    coarse_counts_of: Callable[[range], NDArray[np.int32]] | None = None,
) -> tuple[tuple[Threshold, ...], ...]:
    """For each series of scores and each of its counts, find the threshold that selects exactly that many.

    `coarse_counts_of` gives a row of `COARSE` counts for each series, where that is quicker than storing scores.
    """
    wanted = {(series, count) for series, asked in enumerate(counts) for count in asked if count > 0}

    def scan(views: set[tuple[int, int]]) -> dict[tuple[int, int], list[_Histogram]]:
        histograms_of: dict[tuple[int, int], list[_Histogram]] = {view: [] for view in views}
        for piece in pieces if views else ():
            scores = scores_of(piece)
            for (series, upper), histograms in histograms_of.items():
                histograms.append(_histogram(scores[series], upper))
        return histograms_of

    if coarse_counts_of:
        by_piece = [list(map(_in_use, coarse_counts_of(piece))) for piece in pieces]
        coarse = {(series, COARSE): [row[series] for row in by_piece] for series, _ in wanted}
    else:
        coarse = scan({(series, COARSE) for series, _ in wanted})
    located = {(series, count): _locate(coarse[series, COARSE], count) for series, count in wanted}
    fine = scan({(series, place // 2) for (series, _), (place, _, _) in located.items() if place % 2})
    thresholds = {}
    for (series, count), (place, piece, ties) in located.items():
        upper, lower = place // 2, 0
        if place % 2:
            lower, piece, ties = _locate(fine[series, upper], count - _above(coarse[series, COARSE], place))
        key = u32(upper << 16 | lower)
        score = u32(key ^ _SIGN if key & _SIGN else ~key).view(np.float32)
        last = np.flatnonzero(scores_of(pieces[piece])[series] == score)[ties - 1]
        thresholds[series, count] = Threshold(float(score), pieces[piece].start + int(last) + 1)
    return tuple(
        tuple(thresholds.get((series, count), NOTHING) for count in asked) for series, asked in enumerate(counts)
    )


def _locate(histograms: list[_Histogram], count: int) -> tuple[int, int, int]:
    """Find the bin of the count-th largest score, its piece, and its place from 1 up among that piece's in the bin."""
    totals = np.zeros(BINS, np.int64)
    for bins, counts in histograms:
        totals[bins] += counts
    used = np.flatnonzero(totals != 0)[::-1]
    place = int(used[np.searchsorted(totals[used].cumsum(), count)])
    left = count - _above(histograms, place)
    for piece, (bins, counts) in enumerate(histograms):
        if left <= (here := int(counts[bins == place].sum())):
            return place, piece, left
        left -= here
    raise AssertionError("The pieces' counts add up to the total")


def _above(histograms: list[_Histogram], place: int) -> int:
    return sum(int(counts[bins > place].sum()) for bins, counts in histograms)


def _histogram(scores: Scores, upper: int) -> _Histogram:
    counts = np.zeros(BINS, np.int32)
    count_scores(scores, upper, counts)
    return _in_use(counts)


def _in_use(counts: NDArray[np.int32]) -> _Histogram:
    bins = np.flatnonzero(counts != 0).astype(np.int32)
    return bins, counts[bins]


@kernel("void(f4[::1], i8, i4[::1])", reorder_sums=False)
def count_scores(scores: Scores, upper: int, counts: NDArray[np.int32]) -> None:
    """Count by the upper 16 bits; or, among the scores with the given upper bits, by the lower.

    Scores whose lower bits are all zero get bins of their own. Most changes of a 16-bit model are such, and a threshold
    in one of those bins needs no second pass.
    """
    keys = np.empty(1024, np.uint32)
    for start in range(0, len(scores), len(keys)):
        chunk = scores[start : start + len(keys)]
        for i in range(len(chunk)):
            bits = np.float32(chunk[i] + np.float32(0)).view(np.uint32)  # Adding zero turns −0 into 0.
            keys[i] = u32(~bits) if bits & _SIGN else u32(bits | _SIGN)  # As integers, these sort as the scores do.
        if upper == COARSE:
            for i in range(len(chunk)):
                keys[i] = u32((keys[i] >> u32(16)) << u32(1)) | u32((keys[i] & u32(0xFFFF)) != 0)
            for i in range(len(chunk)):
                counts[keys[i]] += 1
        else:
            for i in range(len(chunk)):
                if keys[i] >> u32(16) == upper:
                    counts[keys[i] & u32(0xFFFF)] += 1
