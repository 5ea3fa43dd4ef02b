"""A convolution with one output channel, such as CBAM's, as sums over windows, for a tape.

A tape never writes the products out, so these cost what a kernel of their own would.
"""

from collections.abc import Sequence

from torch import Tensor


def _windows(x: Tensor, taps: Sequence[int]) -> Tensor:
    """`[N, C, *space]` as `[N, C, *space, *taps]`, padded with zeros."""
    space = x.shape[2:]
    padded = x.new_zeros(*x.shape[:2], *(size + extent - 1 for size, extent in zip(space, taps, strict=True)))
    steps = padded.stride()[2:]
    inside = sum(step * (extent // 2) for step, extent in zip(steps, taps, strict=True))
    padded.as_strided(x.shape, padded.stride(), inside).copy_(x)
    return padded.as_strided((*x.shape, *taps), (*padded.stride(), *steps))


def _for_windows(weight: Tensor) -> Tensor:
    return weight[:, :, *[None] * (weight.ndim - 2)]


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """`[N, C, *space]` with `[1, C, *taps]` of odd extents, padded with zeros to keep the size."""
    taps = range(2 - weight.ndim, 0)
    return (_windows(x, weight.shape[2:]) * _for_windows(weight)).sum([1, *taps]).unsqueeze(1)


def gradients(x: Tensor, weight: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    taps, around = list(range(2 - weight.ndim, 0)), _windows(dy, weight.shape[2:])
    dx = (around * _for_windows(weight.flip(taps))).sum(taps)
    centres = around
    for axis in taps:
        centres = centres.narrow(axis, weight.size(axis) // 2, 1)
    return dx, (_windows(x, weight.shape[2:]) * centres).sum([0, *range(2, x.ndim)]).unsqueeze(0)
