"""Working on a change through its factors alone. The product is never formed."""

import torch
from torch import Tensor


def with_doubles(tensor: Tensor) -> Tensor:
    """On a device that has fp64, which Apple's GPUs lack."""
    return tensor.cpu() if tensor.is_mps else tensor


def decompose(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The SVD of `left @ right`, in fp64 on the CPU."""
    (q_left, r_left), (q_right, r_right) = (torch.linalg.qr(factor.cpu().double()) for factor in (left, right.T))
    u, values, vh = torch.linalg.svd(r_left @ r_right.T, full_matrices=False)
    return q_left @ u, values, vh @ q_right.T


def balanced(left: Tensor, right: Tensor, rank: int | None = None) -> tuple[Tensor, Tensor]:
    """The best factors of this rank for the same product: orthogonal, in order, and of equal size on both sides."""
    u, values, vh = decompose(left, right)
    root = values[:rank].sqrt()
    return (u[:, :rank] * root).to(left), (root.unsqueeze(1) * vh[:rank]).to(right)


def squared_distance(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> float:
    left = torch.cat([first[0].cpu().double(), -second[0].cpu().double()], dim=1)
    right = torch.cat([first[1].cpu().double(), second[1].cpu().double()])
    return float(decompose(left, right)[1].square().sum())
