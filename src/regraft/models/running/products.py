"""Multiplying by a matrix that stays in its stored type, in the type that the work can afford."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK_ELEMENTS = 1 << 22
_ROW_STEP = 8
_SMALL_PRODUCT = 1 << 22  # Below this, choosing a kernel takes longer than the kernel saves.


def multiplies_bf16(device: str) -> bool:
    """Whether the device has instructions for it. Without them, bf16 is slower than fp32."""
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities() if device == "cpu" else {}
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def linear(inputs: Tensor, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """inputs·weightᵀ in fp32, from factors that are rounded to `dtype`. A gradient reaches only the inputs."""
    if inputs.requires_grad and torch.is_grad_enabled():
        product: Tensor = _Linear.apply(inputs, weight, dtype)  # type: ignore[no-untyped-call]
        return product
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    # A weight of another type is cast a part at a time, so that no second copy of it exists.
    step = len(weight) if weight.dtype == dtype else max(_CHUNK_ELEMENTS // max(weight.shape[1], 1), 256)
    if step >= len(weight):
        output = _product(rows, weight.to(dtype)).float()
    else:
        output = rows.new_empty(len(rows), len(weight), dtype=torch.float32)
        for first in range(0, len(weight), step):
            output[:, first : first + step] = _product(rows, weight[first : first + step].to(dtype))
    return output.view(*inputs.shape[:-1], len(weight))


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    count = len(rows)
    if not (rows.is_cpu and count * weight.numel() >= _SMALL_PRODUCT and torch.backends.mkldnn.is_available()):
        return functional.linear(rows, weight)
    # oneDNN compiles a kernel for each shape, which takes longer than most products do.
    if spare := -count % (_ROW_STEP if count < 16 * _ROW_STEP else 2 * _ROW_STEP):
        rows = functional.pad(rows, (0, 0, 0, spare))
    if rows.dtype != torch.float32:
        return functional.linear(rows, weight)[:count]
    # It also uses every vector unit, whereas MKL leaves AVX-512 idle on AMD's processors, at half the speed.
    # For a slice of a wider matrix it has only a kernel that is a hundred times slower.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return product[:count]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        context.save_for_backward(weight)
        context.dtype = dtype
        return linear(inputs, weight, dtype).detach()  # Autograd would not let a view be changed in place.

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradients[0], context.saved_tensors[0].T, context.dtype), None, None
