"""SK's dilated convolution where it has a stride, for which PyTorch's CPU backward pass is five times too slow."""

from typing import Any

import torch
from torch import Tensor, nn

from .backends import use_kernels
from .layout import is_channels_last
from .plain import call_privately, is_plain

_CONVS: dict[int, Any] = {3: (nn.Conv1d, torch.conv1d), 4: (nn.Conv2d, torch.conv2d), 5: (nn.Conv3d, torch.conv3d)}


def _is_strided_as_dilated(conv: Any, x: Tensor) -> bool:
    steps = conv.__dict__.get("stride")  # asked first, as it rules out most
    if type(steps) is not tuple or max(steps) == 1 or steps != conv.__dict__.get("dilation"):
        return False
    if not (use_kernels(x) and x.is_cpu and x.ndim in _CONVS and is_plain(conv, _CONVS[x.ndim][0])):
        return False
    is_padded_with_zeros = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return is_padded_with_zeros and not any(padding % step for padding, step in zip(conv.padding, steps, strict=True))


def call_dilated(conv: Any, x: Tensor) -> Tensor:
    """`conv(x)`. If the stride equals the dilation, that is an ordinary convolution of the pixels that it reads."""
    if not _is_strided_as_dilated(conv, x):
        return call_privately(conv, x)[0]
    steps = conv.stride
    taken = [slice(None, None, step) for step in steps]
    # The gradient of a slice is contiguous, so slice the axes in the order that they have in memory.
    x = x.movedim(1, -1)[:, *taken].movedim(-1, 1) if is_channels_last(x) else x[:, :, *taken]
    padding = [padding // step for padding, step in zip(conv.padding, steps, strict=True)]
    return _CONVS[x.ndim][1](x, conv.weight, conv.bias, 1, padding, 1, conv.groups)
