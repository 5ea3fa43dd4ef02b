"""SK's dilated convolutions, around three faults of PyTorch's backward pass on a CPU.

A convolution dilated by d is an ordinary one on each of the d × d grids that take every d-th pixel. That mends two:
the whole pass is five times too slow where the stride is d, and the weights' gradient is 2 to 17 times too slow in
groups with channels last. The third is `breaks_in_16_bits`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._plain import is_plain
from ..kernels.choice import is_ordinary, use_kernels
from ..kernels.layout import is_channels_last
from ..kernels.reference import autocast_dtype
from .convolutions import FUNCTIONS

_MODULES = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}  # by the axes of the input


def breaks_in_16_bits(conv: Any) -> bool:
    """Whether, on a CPU with channels last, PyTorch gets its weights' gradient wrong or crashes."""
    return isinstance(conv, nn.modules.conv._ConvNd) and conv.groups > 1 and max(conv.dilation) > 1


def call_dilated(conv: Any, x: Tensor) -> Tensor:
    """`conv(x)`, for any module."""
    stride = conv.__dict__.get("stride")  # asked first, as it rules out most
    if type(stride) is tuple and max(stride) > 1 and stride == conv.__dict__.get("dilation") and _has_grids(conv, x):
        return _on_first_grid(conv, x)
    if not (type(x) is Tensor and x.is_cpu and torch.is_grad_enabled() and is_plain(conv) and breaks_in_16_bits(conv)):
        return conv(x)
    geometry = conv.padding, conv.dilation, conv.groups
    takes_grids = _has_slow_weight_gradient(conv, x)
    if (dtype := autocast_dtype(x) or x.dtype).itemsize > 2:
        return _WeightsFromGrids.apply(x, conv.weight, *geometry) if takes_grids else conv(x)
    with torch.autocast("cpu", enabled=False):
        x, weight, bias = x.float(), conv.weight.float(), None if conv.bias is None else conv.bias.float()
        y = _WeightsFromGrids.apply(x, weight, *geometry) if takes_grids else conv._conv_forward(x, weight, bias)
        return y.to(dtype)


def _has_grids(conv: Any, x: Tensor) -> bool:
    """Whether the module may be skipped, and its padding adds whole rows of zeros to each grid."""
    if not (use_kernels(x) and x.is_cpu and x.ndim in _MODULES and is_plain(conv, _MODULES[x.ndim])):
        return False
    is_padded_with_zeros = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return is_padded_with_zeros and not any(pad % step for pad, step in zip(conv.padding, conv.dilation, strict=True))


def _grid_padding(padding: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [pad // step for pad, step in zip(padding, dilation, strict=True)]


def _on_first_grid(conv: Any, x: Tensor) -> Tensor:
    taken = [slice(None, None, step) for step in conv.dilation]
    # The gradient of a slice is contiguous, so slice the axes in the order that they have in memory.
    x = x.movedim(1, -1)[:, *taken].movedim(-1, 1) if is_channels_last(x) else x[:, :, *taken]
    return FUNCTIONS[x.ndim](x, conv.weight, conv.bias, 1, _grid_padding(conv.padding, conv.dilation), 1, conv.groups)


def _has_slow_weight_gradient(conv: Any, x: Tensor) -> bool:
    """Of a dilated convolution in groups, as SK makes them. A compiler or tracer picks its own."""
    is_eager = not torch.compiler.is_compiling() and _has_grids(conv, x) and is_ordinary(conv.weight)
    return is_eager and conv.bias is None and max(conv.stride) == 1 and is_channels_last(x)


class _WeightsFromGrids(torch.autograd.Function):
    """PyTorch's own but for the weights' gradient. So the output has the same bits, and no copy is kept for later."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, padding: Sequence[int], dilation: Sequence[int], groups: int
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = padding, dilation, groups
        return FUNCTIONS[x.ndim](x, weight, None, 1, padding, dilation, groups)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, weight), (padding, dilation, groups) = ctx.saved_tensors, ctx.geometry
        ones, gradients = [1] * len(dilation), torch.ops.aten.convolution_backward
        dx = dweight = None
        if ctx.needs_input_grad[0]:
            dx = gradients(dy, x, weight, None, ones, padding, dilation, False, [0], groups, [True, False, False])[0]
        if ctx.needs_input_grad[1]:
            dy, x, padding = _grids(dy, dilation), _grids(x, dilation), _grid_padding(padding, dilation)
            dweight = gradients(dy, x, weight, None, ones, padding, ones, False, [0], groups, [False, True, False])[1]
        return dx, dweight, None, None, None


def _grids(x: Tensor, steps: Sequence[int]) -> Tensor:
    """Each grid as a sample of its own, with channels last. Zeros make the shorter grids as long as the others."""
    missing = [-size % step for size, step in zip(x.shape[2:], steps, strict=True)]
    if any(missing):
        x = F.pad(x, [side for count in reversed(missing) for side in (0, count)])
    sizes = [size // step for size, step in zip(x.shape[2:], steps, strict=True)]
    pairs = [extent for pair in zip(sizes, steps, strict=True) for extent in pair]
    split = x.movedim(1, -1).reshape(len(x), *pairs, x.size(1))  # [N, H / d, d, W / d, d, C]
    within, between = range(1, len(pairs), 2), range(2, len(pairs) + 1, 2)
    return split.permute(0, *between, *within, -1).reshape(-1, *sizes, x.size(1)).movedim(-1, 1)
