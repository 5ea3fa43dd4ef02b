"""A convolution with one output channel, such as CBAM's, which PyTorch runs at a small part of the CPU's speed.

Once the maps are padded and laid end to end, it is a 1-D correlation with a few rows of taps at fixed offsets:
`out[i] = Σ weight[r, j] * signal[i + offset[r] + j]`. That vectorises whatever the size and the number of axes.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .cache import compile_kernel, key_of
from .native import pointer
from .threads import Launch

_TILE = 2048  # outputs that stay in the first level of the cache
_MATH = {"reassoc", "contract"}  # NaN and inf still spread


@functools.cache
def _kernel(dtype: torch.dtype, width: int, for_weights: bool) -> Any:
    """Its arguments: the length, the rows of taps and their offsets; then the signal, the weights or their partial
    gradients, and the output or its gradient."""
    zero = np.float64(0) if dtype == torch.float64 else np.float32(0)
    size = dtype.itemsize

    def correlate(first: int, last: int, arguments: Any) -> None:
        for tile in range(first, last):
            start, rows = tile * _TILE, arguments[1]
            out, count = pointer(arguments[4 + rows] + start * size, zero), min(_TILE, arguments[0] - start)
            for r in range(rows):
                signal = pointer(arguments[2 + rows] + (start + arguments[2 + r]) * size, zero)
                weights = pointer(arguments[3 + rows] + r * width * size, zero)
                for i in range(count):
                    total = out[i] if r else zero
                    for j in range(width):
                        total += weights[j] * signal[i + j]
                    out[i] = total

    def weight_grads(first: int, last: int, arguments: Any) -> None:
        for tile in range(first, last):
            start, rows = tile * _TILE, arguments[1]
            grad, count = pointer(arguments[4 + rows] + start * size, zero), min(_TILE, arguments[0] - start)
            parts = pointer(arguments[3 + rows] + tile * rows * width * size, zero)
            for r in range(rows):
                for j in range(width):
                    signal, total = pointer(arguments[2 + rows] + (start + arguments[2 + r] + j) * size, zero), zero
                    for i in range(count):
                        total += grad[i] * signal[i]
                    parts[r * width + j] = total

    return compile_kernel(weight_grads if for_weights else correlate, key_of((dtype, width)), fastmath=_MATH)


class _Geometry(NamedTuple):
    strides: tuple[int, ...]  # of a padded `[N, C, *space]`, whose channels are the outermost in memory
    centre: int  # the offset of the first real element
    length: int  # outputs, the gaps between rows included
    offsets: tuple[int, ...]  # of one channel's rows of taps


@functools.lru_cache(maxsize=1024)
def _geometry(samples: int, space: tuple[int, ...], taps: tuple[int, ...]) -> _Geometry:
    padded = [size + extent - 1 for size, extent in zip(space, taps, strict=True)]
    sample, *steps = (math.prod(padded[axis:]) for axis in range(len(padded) + 1))
    centre = sum(step * (extent // 2) for step, extent in zip(steps, taps, strict=True))
    rows = itertools.product(*map(range, taps[:-1]))
    offsets = tuple(sum(i * step for i, step in zip(row, steps, strict=False)) for row in rows)
    return _Geometry((sample, samples * sample, *steps), centre, samples * sample - 2 * centre, offsets)


def _padded(x: Tensor, geometry: _Geometry) -> Tensor:
    signal = x.new_zeros(x.size(1) * geometry.strides[1])
    signal.as_strided(x.shape, geometry.strides, geometry.centre).copy_(x)
    return signal


def _launch(geometry: _Geometry, signal: Tensor, weights: Tensor, out: Tensor, for_weights: bool = False) -> None:
    offsets = [start + offset for start in range(0, signal.numel(), geometry.strides[1]) for offset in geometry.offsets]
    address, tiles = _kernel(signal.dtype, weights.size(-1), for_weights).address, -(-geometry.length // _TILE)
    Launch(address, tiles, 2, (geometry.length, len(offsets), *offsets), (signal, weights, out)).run()


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """`[N, C, *space]` with `[1, C, *taps]` of odd extents, padded with zeros to keep the size."""
    geometry = _geometry(x.size(0), x.shape[2:], weight.shape[2:])
    out = x.new_empty(geometry.length)
    _launch(geometry, _padded(x, geometry), weight.contiguous(), out)
    return out.as_strided((x.size(0), 1, *x.shape[2:]), geometry.strides).clone(memory_format=torch.contiguous_format)


def gradients(x: Tensor, weight: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    geometry = _geometry(x.size(0), x.shape[2:], weight.shape[2:])
    grad, dx = _padded(dy, geometry), x.new_empty(x.size(1), geometry.strides[1])
    for taps, out in zip(weight[0].flip(tuple(range(1, x.ndim - 1))).contiguous(), dx, strict=True):
        _launch(geometry, grad, taps, out)
    parts = x.new_empty(-(-geometry.length // _TILE), *weight.shape)
    _launch(geometry, _padded(x, geometry), parts, grad[geometry.centre :], for_weights=True)
    return dx.as_strided(x.shape, geometry.strides), parts.sum(0)
