"""Convolutions: a gate's own small ones, and a network's where Excite may skip the module."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _compat
from ..kernels.choice import is_gpu, is_ordinary, is_watched, kernels_for, thread, use_kernels
from ..kernels.layout import dense

FUNCTIONS: dict[int, Any] = {3: torch.conv1d, 4: torch.conv2d, 5: torch.conv3d}  # by the axes of the input

Sizes = int | Sequence[int]


def call_plain(conv: Any, x: Tensor) -> Tensor:
    """`conv(x)` for a plain convolution. Going through the module would take as long as asking whether it is plain."""
    parameters = conv._parameters
    if type(conv) is not nn.Conv2d or len(parameters) != 2 or conv._buffers:
        return conv(x)
    return conv._conv_forward(x, parameters["weight"], parameters["bias"])


class _Stencil(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kernels = kernels
        return kernels.convolve(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        if not torch.is_grad_enabled() and _compat.has_storage(dy) and is_ordinary(dy) and not is_watched():
            return None, *ctx.kernels.gradients(x, weight, dy)
        ones, padding = [1] * (x.ndim - 2), [extent // 2 for extent in weight.shape[2:]]
        wanted = [True, True, False]
        grads = torch.ops.aten.convolution_backward(dy, x, weight, None, ones, padding, ones, False, [0], 1, wanted)
        return None, *grads[:2]


def _each(sizes: Sizes | str, count: int) -> list[Any]:
    listed = [sizes] if isinstance(sizes, int | str) else list(sizes)
    return listed * count if len(listed) == 1 else listed


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `F.conv2d` and its like, on a gate's statistics, in operations that a tape can hold where there are such."""
    x, taps = input, weight.shape[2:]
    device = thread.recording_for or x.device
    is_fused = thread.recording_for is not None or use_kernels(x)
    keeps_size = all(
        extent % 2 and pad in (extent // 2, "same") for extent, pad in zip(taps, _each(padding, len(taps)), strict=True)
    )
    is_simple = keeps_size and x.ndim == weight.ndim and groups == 1 and {*_each(stride, 1), *_each(dilation, 1)} == {1}
    if is_fused and is_simple and not torch.compiler.is_compiling() and is_ordinary(weight):
        if {*taps, *x.shape[2:]} == {1}:
            return F.linear(x.flatten(1), weight.flatten(1), bias)[:, :, *[None] * len(taps)]
        # Outside a tape, a GPU has PyTorch's convolution in one launch.
        is_stencil = weight.shape[:2] == (1, x.size(1)) and weight.device == x.device
        if is_stencil and (thread.recording_for or not is_gpu(device)):
            y = _Stencil.apply(kernels_for(device), x, weight)
            return y if bias is None else y + bias
    if is_fused:  # PyTorch's convolution of two channels is up to three times as fast with channels last
        x = dense(x, channels_last=True)
    return FUNCTIONS[weight.ndim](x, weight, bias, stride, padding, dilation, groups)
