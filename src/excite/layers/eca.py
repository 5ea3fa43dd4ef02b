"""ECA (Wang and others, "ECA-Net: Efficient Channel Attention for Deep Convolutional Neural Networks").

https://arxiv.org/abs/1910.03151

y = x · σ(conv_k(mean_space x)), where the convolution runs along the channels
"""

import math
from functools import partial

import torch
from torch import Tensor, nn

from .. import ops
from .base import Device, Gate, Start, check_odd, check_positive, convolve


def _gate(conv: nn.Conv1d, gain: Tensor, mean: Tensor) -> Tensor:
    return convolve(conv, mean.unsqueeze(1)).squeeze(1).sigmoid() * gain


class ECA(Gate):
    """Efficient channel attention on `[N, C, *space]` with one to three spatial axes.

    Args:
        channels: C.
        kernel_size: Odd. By default `(log2(C) + 1) // 2`, raised to an odd number of at least 3.
        start: `"identity"` doubles the gate and zeroes the kernel, so that the output starts equal to the input.

    Example:
        >>> y = excite.ECA(64)(torch.randn(2, 64, 8, 8))
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int | None = None,
        *,
        start: Start = "paper",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(channels=channels)
        size = max(3, int(math.log2(channels) + 1) // 2 | 1) if kernel_size is None else kernel_size
        check_odd(kernel_size=size)
        self.channels = channels
        self.conv = nn.Conv1d(1, 1, size, padding=size // 2, bias=False, device=device, dtype=dtype)
        self.add_gain(start, device=device, dtype=dtype)
        if start == "identity":
            nn.init.zeros_(self.conv.weight)

    def describe(self, x: Tensor) -> ops.Gating:
        return ops.Gating(("mean",), self.noted("channel", partial(_gate, self.conv, self.gain)))
