"""From a new token's row in the donor to a row for the base, learnt from the tokens that both have.

All rows here are less their model's mean row. GPT-2's share a large common part, which would swamp everything else.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

_MAP_PENALTY = 1e-3
_LOCAL_PENALTY = 0.1
_SHORTLIST = 96
_DAMPING = 0.1
_DEPENDENT = 1e-3
_ZERO_RESIDUAL = 1e-4


@dataclass(frozen=True, eq=False)
class Anchors:
    """The shared tokens' rows."""

    directions: Tensor
    """The donor's, at unit length."""
    lengths: Tensor
    rows: Tensor
    """The base's."""
    mapping: Tensor | None = None
    """The ridge map from the donor's rows to the base's."""

    def combined(self, chosen: Tensor, weights: Tensor) -> Tensor:
        return embedding_bag(chosen, self.rows, per_sample_weights=weights, mode="sum")


def ridge_map(gram: Tensor, cross: Tensor) -> Tensor:
    """The map W with the least ‖XW − Y‖² plus a small penalty, given XᵀX and XᵀY."""
    penalty = (_MAP_PENALTY * gram.diagonal().mean()).clamp(min=1e-30)
    mapping: Tensor = torch.linalg.solve(gram + penalty * torch.eye(len(gram), dtype=gram.dtype), cross)
    return mapping


def ridge(anchors: Anchors, targets: Tensor, k: int) -> Tensor:
    """The map's image of each target, corrected by what the map gets wrong on the target's neighbours."""
    assert anchors.mapping is not None
    cosines, chosen = (normalize(targets, dim=1) @ anchors.directions.T).topk(k)
    near = anchors.directions[chosen]
    gram = near @ near.mT
    gram.diagonal(dim1=1, dim2=2).add_(_LOCAL_PENALTY)
    weights = torch.cholesky_solve(cosines[..., None], torch.linalg.cholesky(gram))[..., 0]
    # zW + cᵀ(Y − XW), arranged so that the residuals of all anchors need not be kept.
    explained = ((weights * anchors.lengths[chosen])[:, None] @ near)[:, 0]
    return (targets - explained) @ anchors.mapping + anchors.combined(chosen, weights)


def nearest(anchors: Anchors, targets: Tensor, k: int) -> Tensor:
    """The neighbours' rows, weighted by their cosines."""
    cosines, chosen = (normalize(targets, dim=1) @ anchors.directions.T).topk(k)
    weights = cosines.clamp(min=1e-6)
    return anchors.combined(chosen, weights / weights.sum(1, keepdim=True))


def omp(anchors: Anchors, targets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The base's rows, combined as the donor's best make up each target (arXiv 2506.06607), and the residuals' norms."""
    chosen, weights, residuals = pursue(anchors.directions, targets, k)
    return anchors.combined(chosen, weights / anchors.lengths[chosen].clamp(min=1e-30)), residuals.norm(dim=1)


def pursue(atoms: Tensor, targets: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Orthogonal matching pursuit over unit atoms: the chosen atoms, their weights and the residuals.

    Scoring every atom is what costs, so that is done only a few times, each for a shortlist to take several from.
    Once a residual is zero, further atoms get no weight.
    """
    k = min(k, *atoms.shape)
    chosen = torch.zeros(len(targets), 0, dtype=torch.int64, device=targets.device)
    weights, residuals = targets[:, :0], targets
    while (done := chosen.shape[1]) < k:
        wanted = min(max(3 * done, 4), done + 24, k)
        scores = (residuals @ atoms.T).abs_().scatter_(1, chosen, -1.0)
        listed = torch.cat([chosen, scores.topk(min(_SHORTLIST, len(atoms) - done)).indices], dim=1)
        candidates = atoms[listed]
        places, weights = _select(candidates, targets, done, wanted)
        chosen = listed.gather(1, places)
        spread = torch.zeros_like(listed, dtype=targets.dtype).scatter_add_(1, places, weights)
        residuals = targets - (spread[:, None] @ candidates)[:, 0]
    return chosen, weights, residuals


def _select(candidates: Tensor, targets: Tensor, kept: int, wanted: int) -> tuple[Tensor, Tensor]:
    """The first `kept` candidates and the best of the rest, with their least-squares weights.

    This is a Cholesky factorisation of the candidates' Gram matrix, whose pivot is the one that explains most.
    """
    gram, overlaps = candidates @ candidates.mT, (candidates @ targets[..., None])[..., 0]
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
