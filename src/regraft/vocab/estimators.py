"""Making up a new token's row in the donor from the rows of shared tokens, so that the base's can be combined alike.

All rows here are less their model's mean row. GPT-2's share a large common part, which would swamp everything else.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, normalize

_MAP_PENALTY = 1e-3
_LOCAL_PENALTY = 0.1
_SHORTLIST = 96
_DAMPING = 0.1
_DEPENDENT = 1e-3
_ZERO_RESIDUAL = 1e-4
_CACHED_ELEMENTS = 1 << 20


class Anchors(NamedTuple):
    """The shared tokens' rows in the donor."""

    directions: Tensor
    lengths: Tensor


class Combination(NamedTuple):
    """For each target, some anchors, the weights of their rows, and what that sum leaves of the target."""

    chosen: Tensor
    weights: Tensor
    residuals: Tensor


def ridge_map(gram: Tensor, cross: Tensor) -> Tensor:
    """The map W with the least ‖XW − Y‖² plus a small penalty, given XᵀX and XᵀY."""
    penalty = (_MAP_PENALTY * gram.diagonal().mean()).clamp(min=1e-30)
    mapping: Tensor = torch.linalg.solve(gram + penalty * torch.eye(len(gram), dtype=gram.dtype), cross)
    return mapping


def ridge(anchors: Anchors, targets: Tensor, k: int) -> Combination:
    """A ridge regression of each target's direction on its neighbours'.

    The new row is the map's image, corrected by what the map gets wrong on them: zW + cᵀ(Y − XW). That is
    cᵀY + (z − cᵀX)W, so the map need only carry the residual across.
    """
    cosines, chosen = (normalize(targets, dim=1) @ anchors.directions.T).topk(k)
    gram, _ = _products(anchors.directions, chosen, targets)
    gram.diagonal(dim1=1, dim2=2).add_(_LOCAL_PENALTY)
    weights = torch.cholesky_solve(cosines[..., None], torch.linalg.cholesky(gram))[..., 0]
    return _combination(anchors, targets, chosen, weights)


def nearest(anchors: Anchors, targets: Tensor, k: int) -> Combination:
    """The neighbours, weighted by their cosines."""
    cosines, chosen = (normalize(targets, dim=1) @ anchors.directions.T).topk(k)
    weights = cosines.clamp(min=1e-6)
    return _combination(anchors, targets, chosen, weights / weights.sum(1, keepdim=True))


def omp(anchors: Anchors, targets: Tensor, k: int) -> Combination:
    """The k anchors that between them best make up each target (arXiv 2506.06607)."""
    chosen, weights, residuals = pursue(anchors.directions, targets, k)
    return Combination(chosen, weights / anchors.lengths[chosen], residuals)


BY_NAME = {"ridge": ridge, "nearest": nearest, "omp": omp}


def scratch_per_target(method: str, anchors: int, width: int, k: int) -> int:
    """Bytes: its score for every anchor, and its candidates' Gram matrix with its factors."""
    candidates = min(min(k, width) + _SHORTLIST if method == "omp" else k, anchors)
    return 4 * (anchors + 3 * candidates**2)


def _products(atoms: Tensor, listed: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The inner products of each target's listed atoms, with each other and with it."""
    grams, overlaps = [], []
    few = max(_CACHED_ELEMENTS // (listed.shape[1] * atoms.shape[1]), 1)  # Their rows then stay in the CPU's cache.
    for ids, part in zip(listed.split(few), targets.split(few), strict=True):
        rows = embedding(ids, atoms)
        grams.append(rows @ rows.mT)
        overlaps.append((part[:, None] @ rows.mT)[:, 0])
    return torch.cat(grams), torch.cat(overlaps)


def _combination(anchors: Anchors, targets: Tensor, chosen: Tensor, weights: Tensor) -> Combination:
    made = embedding_bag(chosen, anchors.directions, per_sample_weights=weights * anchors.lengths[chosen], mode="sum")
    return Combination(chosen, weights, targets - made)


def pursue(atoms: Tensor, targets: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Orthogonal matching pursuit over unit atoms: the chosen atoms, their weights and the residuals.

    Scoring every atom is what costs, so that is done only a few times, each for a shortlist to take several from.
    Once a residual is zero, further atoms get no weight.
    """
    k = min(k, *atoms.shape)
    chosen = torch.zeros(len(targets), 0, dtype=torch.int64, device=targets.device)
    weights, residuals = targets[:, :0], targets
    while (done := chosen.shape[1]) < k:
        wanted = min(max(3 * done, min(k // 4, 8), 1), done + 14, k)
        shortlist = (residuals @ atoms.T).abs_().scatter_(1, chosen, -1.0).topk(min(_SHORTLIST, len(atoms) - done))
        listed = torch.cat([chosen, shortlist.indices], dim=1)
        places, weights = _select(*_products(atoms, listed, targets), targets, done, wanted)
        chosen = listed.gather(1, places)
        residuals = targets - embedding_bag(chosen, atoms, per_sample_weights=weights, mode="sum")
    return chosen, weights, residuals


def _select(gram: Tensor, overlaps: Tensor, targets: Tensor, kept: int, wanted: int) -> tuple[Tensor, Tensor]:
    """The first `kept` candidates and the best of the rest, with their least-squares weights.

    This is a Cholesky factorisation of the candidates' Gram matrix, whose pivot is the one that explains most.
    """
    each = torch.arange(len(targets), device=targets.device)
    free = gram.diagonal(dim1=1, dim2=2).clone()  # What is left of each candidate outside the span so far, squared.
    least = _ZERO_RESIDUAL * targets.norm(dim=1)
    factor = gram.new_zeros(len(targets), wanted, gram.shape[1])
    places = each.new_zeros(len(targets), wanted)
    along, pivots = gram.new_zeros(len(targets), wanted), gram.new_ones(len(targets), wanted)
    for step in range(wanted):
        # The damping keeps out an atom that is nearly in the span, which would need a huge weight.
        gains = torch.where(free > _DEPENDENT, overlaps.square() / (free + _DAMPING), -1.0)
        place = places[:, step] = torch.full_like(each, step) if step < kept else gains.argmax(1)
        overlap, rest = overlaps[each, place], free[each, place]
        useful = (rest > _DEPENDENT) & ((overlap.abs() > least) | (step < kept))
        pivot = pivots[:, step] = torch.where(useful, rest, 1.0).sqrt()
        column = gram[each, place] - (factor[each, :step, place][:, None] @ factor[:, :step])[:, 0]
        column = factor[:, step] = column * (useful / pivot)[:, None]
        along[:, step] = overlap * useful / pivot
        overlaps = overlaps - along[:, step, None] * column
        free = free - column.square()
    upper = factor.gather(2, places[:, None].expand(-1, wanted, -1))
    upper.diagonal(dim1=1, dim2=2).copy_(pivots)
    return places, torch.linalg.solve_triangular(upper, along[..., None], upper=True)[..., 0]
