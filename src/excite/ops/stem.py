"""A channel gate on the image itself, before a network's first convolution.

The gate makes autograd ask for the gradient of the convolution's input, which with so few channels takes a CPU three
times as long as that of its weights. But the gate only scales the weights, sample by sample, so each sample's weight
gradient gives the gate's as well.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from .._plain import is_plain
from ..kernels.choice import use_kernels
from .autograd import call
from .chains import Gating
from .scaled import Scaled

_MAX_CHANNELS = 4
_MIN_PIXELS = 96 * 96  # in one image; on fewer, a call for each sample costs more than it saves


def is_stem(conv: Any, x: Tensor) -> bool:
    """Whether `gated_stem` applies, and pays."""
    if not (torch.is_grad_enabled() and is_plain(conv, nn.Conv2d) and use_kernels(x)):
        return False
    is_image = x.is_cpu and x.ndim == 4 and not x.requires_grad and x.size(1) == conv.in_channels <= _MAX_CHANNELS
    is_simple = conv.groups == 1 and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    is_wide = x.dtype.itemsize >= 4 and not torch.is_autocast_enabled("cpu")
    return is_image and is_simple and is_wide and x.size(2) * x.size(3) >= _MIN_PIXELS


def gated_stem(conv: Any, x: Tensor, gating: Gating) -> Tensor:
    """`conv(attend(x, gating))`."""
    assert gating.channel is not None
    gate = gating.channel(*Scaled(x, None, None, True).pool(gating.statistics))
    return _GatedStem.apply(x, gate, conv.weight, conv.bias, (conv.stride, conv.padding, conv.dilation))


class _GatedStem(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.geometry = geometry
        return torch.conv2d(call("Write", {"x": x, "scale": gate}, (), True)[0], weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        pairs = zip(x.split(1), dy.split(1), strict=True)
        parts = torch.stack([conv2d_weight(image, weight.shape, grad, *ctx.geometry) for image, grad in pairs])
        d_gate, d_weight = (parts * weight).sum((1, 3, 4)), (parts * gate[:, None, :, None, None]).sum(0)
        return None, d_gate, d_weight, dy.sum((0, 2, 3)) if ctx.needs_input_grad[3] else None, None
