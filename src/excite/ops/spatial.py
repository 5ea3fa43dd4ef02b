"""The convolution of a spatial gate."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .backends import is_gpu, is_ordinary, is_watched, kernels_for, thread, use_kernels
from .layout import dense


class _Stencil(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kernels = kernels
        return kernels.convolve(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        if not torch.is_grad_enabled() and torch._C._has_storage(dy) and is_ordinary(dy) and not is_watched():
            return None, *ctx.kernels.gradients(x, weight, dy)
        ones, padding = [1] * (x.ndim - 2), [extent // 2 for extent in weight.shape[2:]]
        wanted = [True, True, False]
        grads = torch.ops.aten.convolution_backward(dy, x, weight, None, ones, padding, ones, False, [0], 1, wanted)
        return None, *grads[:2]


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
    device = thread.recording_for or pooled.device
    is_fused = thread.recording_for is not None or use_kernels(pooled)
    # Outside a tape, a GPU has PyTorch's convolution in one launch.
    is_own = is_fused and not torch.compiler.is_compiling() and (thread.recording_for or not is_gpu(device))
    if (
        is_own
        and is_ordinary(weight)
        and weight.device == pooled.device
        and bias is None
        and _fits_stencil(conv, pooled, weight)
    ):
        return _Stencil.apply(kernels_for(device), pooled, weight)
    if is_fused:  # PyTorch's convolution of two channels is up to three times as fast with channels last
        pooled = dense(pooled, channels_last=True)
    return conv._conv_forward(pooled, weight, bias)
