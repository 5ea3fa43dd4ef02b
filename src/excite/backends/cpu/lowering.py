"""The operations of a tape that are not pointwise, as launches of CPU kernels."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...kernels import launch
from ...kernels.reference import wide_dtype
from ...tapes.lowering import constant, joined_like
from . import routines


def _reduce(how: str, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """Each run of reduced axes that lie side by side in memory is the pixels of one `channel_pool`."""
    if not x.is_floating_point() or not x.numel():
        raise NotImplementedError
    axes = {axis % x.ndim for axis in dim or range(x.ndim)}
    order = sorted((axis for axis in range(x.ndim) if x.size(axis) > 1), key=x.stride, reverse=True)
    runs = [(is_reduced, list(run)) for is_reduced, run in itertools.groupby(order, axes.__contains__)]
    sizes = [math.prod(x.size(axis) for axis in run) for _, run in runs]
    y = x.permute([*order, *(axis for axis in range(x.ndim) if axis not in order)]).contiguous()
    for i in reversed([i for i, (is_reduced, _) in enumerate(runs) if is_reduced]):
        maps = y.view(math.prod(sizes[:i]), sizes[i], -1)
        maps = maps.transpose(1, 2) if maps.size(2) > 1 else maps.view(1, -1, sizes[i])
        y = launch.run("channel_pool", {"x": maps}, (how,))[how]
    if not axes.intersection(order):
        y = y.clone()
    kept = [axis for axis in order if axis not in axes]
    strides = {axis: math.prod(x.size(later) for later in kept[i + 1 :]) for i, axis in enumerate(kept)}
    shown = [axis for axis in range(x.ndim) if keepdim or axis not in axes]
    y = y.as_strided([x.size(axis) if axis in kept else 1 for axis in shown], [strides.get(axis, 1) for axis in shown])
    return y.to(dtype or x.dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.size(0) == 1 and a.dtype == b.dtype == wide_dtype(a.dtype) and b.numel():  # BLAS is slow with one row
        return launch.run("dot", {"x": b.mT.unsqueeze(0), "vector": a}, ())["total"]
    return routines.multiply(a, b, constant(1, wide_dtype(a.dtype)), constant(0, wide_dtype(a.dtype)))


def _join(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    out, places = joined_like(parts, dim)
    for place, part in zip(places, parts, strict=True):
        place.copy_(part)
    return out


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = _join(x.split(1, dim)[::-1], dim)
    return x


LOWERINGS: dict[str, Callable[..., Tensor]] = {
    "sum": functools.partial(_reduce, "total"),
    "amax": functools.partial(_reduce, "max"),
    "mm": _product,
    "cat": _join,
    "flip": _flip,
}
