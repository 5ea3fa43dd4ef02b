"""The convolution of a spatial gate."""

import functools
from typing import Any

import torch
from torch import Tensor

from .backends import is_ordinary, is_watched, use_kernels
from .layout import dense


@functools.cache
def _kernels() -> Any:
    from .cpu import stencil

    return stencil


class _Stencil(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _kernels().convolve(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        if not torch.is_grad_enabled() and torch._C._has_storage(dy) and is_ordinary(dy) and not is_watched():
            return _kernels().gradients(x, weight, dy)
        ones, padding = [1] * (x.ndim - 2), [extent // 2 for extent in weight.shape[2:]]
        wanted = [True, True, False]
        return torch.ops.aten.convolution_backward(dy, x, weight, None, ones, padding, ones, False, [0], 1, wanted)[:2]


def _fits_stencil(conv: Any, pooled: Tensor, weight: Tensor) -> bool:
    taps = weight.shape[2:]
    return (
        weight.shape[:2] == (1, pooled.size(1))
        and weight.ndim == pooled.ndim
        and conv.padding_mode == "zeros"
        and conv.padding == tuple([(extent - 1) / 2 for extent in taps])
        and {*conv.stride, *conv.dilation} == {1}
    )


def convolve(conv: Any, pooled: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The module `conv` with this weight and bias, on a kernel of Excite's where that applies."""
    is_fused = use_kernels(pooled)
    is_eager = is_fused and not torch.compiler.is_compiling() and is_ordinary(weight)
    if is_eager and pooled.is_cpu and weight.is_cpu and bias is None and _fits_stencil(conv, pooled, weight):
        return _Stencil.apply(pooled, weight) if torch.is_grad_enabled() else _kernels().convolve(pooled, weight)
    if is_fused:  # PyTorch's convolution of two channels is up to three times as fast with channels last
        pooled = dense(pooled, channels_last=True)
    return conv._conv_forward(pooled, weight, bias)
