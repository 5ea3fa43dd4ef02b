"""Pool, gate, scale: the two shapes of computation that every mechanism has, around formulas that it supplies."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..kernels.choice import use_kernels
from ..tapes import replay
from . import exported
from .activation import RELU, Activation
from .exported import Formula
from .norm import Norm, ending_of, is_fusable, norm_of
from .scaled import Scaled


class Gating(NamedTuple):
    """What a gate computes. Its formulas work in float32 or wider.

    `channel` takes one `[N, C]` tensor for each of `statistics`, and returns the gate `[N, C]`. Statistics are taken
    over space: `mean`, `max`, `square` (the mean of x²) and `magnitude` (the mean of |x|).

    `spatial` maps the mean and the maximum over the channels, `[N, 2, *space]`, to a gate `[N, 1, *space]`. It sees the
    map after the channel gate, or with `parallel` before it.

    A tied maximum shares its gradient evenly, as in `amax`; with `one_winner` the first gets it all, as in `max`.

    A formula gets a tape if it is a `functools.partial` of a module-level function that reads nothing but its
    arguments: tensors, numbers, strings and PyTorch's plain layers.
    """

    statistics: tuple[str, ...] = ()
    channel: Formula | None = None
    spatial: Formula | None = None
    parallel: bool = False
    one_winner: bool = False

    @property
    def can_follow_activation(self) -> bool:
        """Whether one pass can take its statistic of an activation's output without writing that."""
        return self.spatial is None and len(self.statistics) == 1 and self.statistics != ("max",)


NO_GATE = Gating()


class Chain(NamedTuple):
    """`last(gating(first(norm(x))) + residual)`. The residual has the form of x."""

    x: Tensor
    norm: Norm | None = None
    first: Activation | None = None
    gating: Gating = NO_GATE
    last: Activation | None = None
    residual: Tensor | None = None


def _evaluate(formula: Formula, *statistics: Tensor) -> Tensor:
    """A gate's formula in the precision of its statistics, whatever autocast says."""
    if isinstance(statistics[0], Tensor) and _compat.is_any_autocast_enabled() and not statistics[0].is_meta:
        with torch.autocast(statistics[0].device.type, enabled=False):
            return formula(*statistics)
    return formula(*statistics)


def attend(x: Tensor, gating: Gating) -> Tensor:
    """x times its gates."""
    fused = use_kernels(x)
    if fused or not exported.is_traced(x):
        return replay.run(compute, Chain(x, gating=gating), fused)
    y = x if gating.channel is None else exported.by_channel(x, gating.statistics, partial(_evaluate, gating.channel))
    return y if gating.spatial is None else attend_pixels_of(x if gating.parallel else y, y, gating.spatial)


def attend_pixels_of(seen: Tensor, x: Tensor, spatial: Formula) -> Tensor:
    """x times the spatial gate of another map, in plain PyTorch."""
    return exported.by_pixel(x, seen, partial(_evaluate, spatial))


def compute(chain: Chain, fused: bool) -> Tensor:
    """In as few passes as can be."""
    x, norm, first, (statistics, channel, spatial, parallel, one_winner), last, residual = chain
    # Such statistics do not follow from those of x, and such a gate cannot join the norm's scale and shift.
    if channel is not None and (first is not None or (norm is not None and "magnitude" in statistics)):
        scaled = Scaled(x, norm, first, fused)
        scaled.operands["gate"] = _evaluate(channel, scaled.pool_activated(*statistics))
        return scaled.write(residual, last)

    if first is None and residual is None and spatial is None:  # so that its backward pass need not read the output
        first, last = last, None
    scaled = Scaled(x, norm, first, fused, one_winner)
    gates, pools_gated = ("scale",) * (channel is not None), channel is not None and not parallel
    if spatial is None:
        pooled = scaled.pool(statistics, gates)
    else:
        pooled = scaled.pool(statistics, (*gates, "spatial"), scaled.for_pixels(pools_gated))
    if channel is not None and not parallel:
        scaled.multiply(_evaluate(channel, *pooled))
    if spatial is not None:
        scaled.operands["spatial"] = _evaluate(spatial, scaled.pool_pixels(pools_gated)).flatten(1)
    if channel is not None and parallel:
        scaled.multiply(_evaluate(channel, *pooled))
    return scaled.write(residual, last)


class _Selection(NamedTuple):
    branches: tuple[tuple[Tensor, Norm | None], ...]
    weigh: Formula
    first: Activation | None
    last: Activation | None

    @property
    def x(self) -> Tensor:
        return self.branches[0][0]


def select(branches: Sequence[tuple[Tensor, Any]], weigh: Formula, *, rectify: bool, relu: bool = False) -> Tensor:
    """`Σ a_m * U_m`, with `U_m = norm_m(x_m)` for branches `(x_m, norm_m)`. A norm is a module or None.

    `weigh` maps the sum of the branches' means, `[N, C]`, to the weights `[N, M, C]`. With `rectify` a ReLU ends each
    branch, and with `relu` one ends the sum.
    """
    fused, first, last = use_kernels(branches[0][0]), RELU if rectify else None, RELU if relu else None
    folded: list[tuple[Tensor, Norm | None]] = []
    rest: list[tuple[Tensor, Any]] = []  # with the modules of the folded norms; any other is called here, once
    for x, module in branches:
        if (norm := _folded(module, x, first) if fused else None) is None and module is not None:
            x, module = module(x), None
        folded.append((x, norm))
        rest.append((x, module))
    if not fused and exported.is_traced(rest[0][0]):
        mixed = exported.mixed([x.relu() if rectify else x for x, _ in rest], partial(_evaluate, weigh))
        return mixed.relu() if relu else mixed

    def unfolded() -> Tensor:
        return select([(x if norm is None else norm(x), None) for x, norm in rest], weigh, rectify=rectify, relu=relu)

    otherwise = None if all(norm is None for _, norm in folded) else unfolded
    return replay.run(_select, _Selection(tuple(folded), weigh, first, last), fused, otherwise=otherwise)


def _folded(module: Any, x: Tensor, first: Activation | None) -> Norm | None:
    """One of timm's norms may end in the branch's own ReLU."""
    fits = module is not None and is_fusable(module) and ending_of(module) in (None, first)
    return norm_of(module, x) if fits else None


def _select(selection: _Selection, fused: bool) -> Tensor:
    branches, weigh, first, last = selection
    maps = [Scaled(x, norm, first, fused) for x, norm in branches]
    pooled = [
        each.pool_activated("mean") if first is not None else each.pool(("mean",), ("scale",))[0] for each in maps
    ]
    weights, total = _evaluate(weigh, sum(pooled[1:], pooled[0])), None
    for m, each in enumerate(maps):
        if first is not None:
            each.operands["gate"] = weights[:, m]
        else:
            each.multiply(weights[:, m])
        total = each.write(total, last if m == len(maps) - 1 else None)
    assert total is not None
    return total
