"""Every pass over a feature map, forward and backward, written once for all back ends.

A pass is PyTorch code on operands that broadcast to `[N, C, S]`, S being all the pixels. It is pointwise up to its
results: at most one map, named `out`, and any number of reductions over one axis. The reference back end runs it as
it stands; `program.trace` turns it into one loop for the kernels. Keyword-only parameters are set by flags, such as
`mean` or `first=silu`. `first` is the activation before the gates, and `last` the one after the add.

Passes see the map as `scale * (x - centre) + shift`. That is how a norm and a channel gate are applied without
being written to memory. `centre` is any constant near the channel's mean, and only serves precision.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .activations import ACTIVATIONS, slope_gradient

type Map = Tensor  # [N, C, *space]
type Channel = Tensor  # [N, C] or [C]
type Pixel = Tensor  # [N, S]
type Tensors = dict[str, Tensor]
type Flags = tuple[str, ...]
type Runner = Callable[[str, Tensors, Flags], Tensors]  # (pass, operands, flags) -> results

CHANNELS, PIXELS = 1, 2


class Pass(NamedTuple):
    formula: Callable[..., Tensors]
    kinds: dict[str, str]  # operand -> "Map", "Channel" or "Pixel"


PASSES: dict[str, Pass] = {}


def keywords(flags: Flags) -> dict[str, Any]:
    return {name: value or True for name, _, value in (flag.partition("=") for flag in flags)}


def _register(formula: Callable[..., Tensors]) -> Callable[..., Tensors]:
    kinds = {name: hint.removesuffix(" | None") for name, hint in formula.__annotations__.items()}
    PASSES[formula.__name__] = Pass(formula, kinds)
    return formula


def _affine(x: Tensor, centre: Tensor | None, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    x = _times(x if centre is None else x - centre, scale)
    return x if shift is None else x + shift


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor


def _rank(x: Any, axis: int) -> Tensor:
    """The positions along an axis, counted down to 1. So the first of any of them has the largest."""
    if not isinstance(x, Tensor):
        return x.rank(axis)
    ranks = torch.arange(x.size(axis), 0, -1, dtype=x.dtype, device=x.device)
    return ranks[:, None] if axis == CHANNELS else ranks


def _peak(x: Tensor, axis: int, ties: bool, winner: bool) -> Tensors:
    """The maximum, and either the number of its `ties`, which share its gradient, or the rank of the first of them."""
    if winner:
        first = ((x == x.amax(axis, keepdim=True)) * _rank(x, axis)).amax(axis)
        return {"max": x.max(axis)[0], "winner": first}
    return {"max": x.amax(axis)} | ({"ties": (x == x.amax(axis, keepdim=True)).sum(axis)} if ties else {})


def _at_peak(grad: Tensor, x: Tensor, axis: int, peak: Any, winner: Tensor | None) -> Tensor:
    return grad * (x == peak if winner is None else _rank(x, axis) == winner)


def _statistic_grad(grad: Tensor, x: Tensor, statistic: str) -> Tensor:
    """The gradient of x from that of its `mean`, `square` or `magnitude`."""
    grad = grad * ((2 if statistic == "square" else 1) / x.size(PIXELS))
    return grad if statistic == "mean" else grad * (x if statistic == "square" else x.sign())


def _pixel_pool_grad(u: Tensor, d_mean: Tensor, d_max: Any, peak: Any, winner: Tensor | None) -> Tensor:
    return d_mean * (1 / u.size(CHANNELS)) + _at_peak(d_max, u, CHANNELS, peak, winner)


def _affine_grads(du: Tensor, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensors:
    results = {}
    if scale is not None:
        results["scale"] = (du * x).sum(PIXELS)
    if shift is not None:
        results["shift"] = du.sum(PIXELS)
    return results


def _activated_grads(
    grad: Tensor, x: Tensor, scale: Tensor | None, shift: Tensor | None, slope: Tensor | None, first: str
) -> Tensors:
    """The gradients of scale, shift and slope, from that of `first(scale * x + shift)`."""
    u = _affine(x, None, scale, shift)
    results = _affine_grads(ACTIVATIONS[first].gradient(grad, u, slope), x, scale, shift)
    return results | {"slope": slope_gradient(grad, u).sum(PIXELS)} if first == "prelu" else results


@_register
def channel_pool(
    x: Map,
    centre: Channel | None = None,
    direction: Channel | None = None,
    *,
    total: bool = False,
    mean: bool = False,
    square: bool = False,
    magnitude: bool = False,
    max: bool = False,
    ties: bool = False,
    winner: bool = False,
) -> Tensors:
    """Per channel: the sum, the means of x, x² and |x|, and the maximum of `direction * x`."""
    x = _affine(x, centre)
    results = _peak(_times(x, direction), PIXELS, ties, winner) if max else {}
    if total:
        results["total"] = x.sum(PIXELS)
    if mean:
        results["mean"] = x.mean(PIXELS)
    if square:
        results["square"] = (x * x).mean(PIXELS)
    if magnitude:
        results["magnitude"] = x.abs().mean(PIXELS)
    return results


@_register
def dot(x: Map, vector: Pixel) -> Tensors:
    """A matrix times a vector, which is what a gate's linear layer is at batch 1."""
    return {"total": (x * vector).sum(PIXELS)}


@_register
def pixel_pool(
    x: Map,
    centre: Channel | None = None,
    scale: Channel | None = None,
    shift: Channel | None = None,
    *,
    ties: bool = False,
    winner: bool = False,
) -> Tensors:
    """Per pixel: the mean and the maximum over the channels."""
    u = _affine(x, centre, scale, shift)
    return {"mean": u.mean(CHANNELS), **_peak(u, CHANNELS, ties, winner)}


@_register
def activated_pool(
    x: Map,
    centre: Channel | None = None,
    scale: Channel | None = None,
    shift: Channel | None = None,
    slope: Channel | None = None,
    *,
    first: str = "",
    statistic: str,
    derivatives: bool = False,
) -> Tensors:
    """Per channel: a statistic after an activation. With its derivatives, the backward pass need not read x for it."""
    activated = ACTIVATIONS[first].value(_affine(x, centre, scale, shift), slope)
    results = {"value": channel_pool(activated, **keywords((statistic,)))[statistic]}
    if not derivatives:
        return results
    grad = _statistic_grad(x.new_ones(()), activated, statistic)
    return results | _activated_grads(grad, _affine(x, centre), scale, shift, slope, first)


def _summed(activated: Tensor, gate: Tensor | None, spatial: Tensor | None, residual: Tensor | None) -> Tensor:
    y = _times(_times(activated, gate), spatial)
    return y if residual is None else y + residual


@_register
def write(
    x: Map,
    centre: Channel | None = None,
    scale: Channel | None = None,
    shift: Channel | None = None,
    slope: Channel | None = None,
    gate: Channel | None = None,
    spatial: Pixel | None = None,
    residual: Map | None = None,
    last_slope: Channel | None = None,
    *,
    first: str = "",
    last: str = "",
) -> Tensors:
    """`last(first(scale * x + shift) * gate * spatial + residual)`. Without `first`, a gate is in scale and shift."""
    activated = ACTIVATIONS[first].value(_affine(x, centre, scale, shift), slope)
    return {"out": ACTIVATIONS[last].value(_summed(activated, gate, spatial, residual), last_slope)}


@_register
def write_grad(
    x: Map,
    dy: Map,
    y: Map | None = None,
    centre: Channel | None = None,
    scale: Channel | None = None,
    shift: Channel | None = None,
    slope: Channel | None = None,
    gate: Channel | None = None,
    spatial: Pixel | None = None,
    residual: Map | None = None,
    last_slope: Channel | None = None,
    *,
    first: str = "",
    last: str = "",
) -> Tensors:
    """The gradients of `write` for all but x. `out` is dy taken back through `last`.

    The output y shows where a ReLU was active. Any other activation needs its input again, and so the residual.
    """
    activated, results = ACTIVATIONS[first].value(_affine(x, centre, scale, shift), slope), {}
    if last:
        summed = _summed(activated, gate, spatial, residual) if y is None else y
        if last == "prelu":
            results["last_slope"] = slope_gradient(dy, summed).sum(PIXELS)
        dy = results["out"] = ACTIVATIONS[last].gradient(dy, summed, last_slope)
    if spatial is not None:
        results["spatial"] = (_times(dy, gate) * activated).sum(CHANNELS)
    if gate is not None:
        results["gate"] = (_times(dy, spatial) * activated).sum(PIXELS)
    return results | _activated_grads(_times(_times(dy, gate), spatial), _affine(x, centre), scale, shift, slope, first)


@_register
def pixel_pool_grad(
    x: Map,
    d_pixel_mean: Pixel,
    d_pixel_max: Pixel,
    pixel_max: Pixel | None = None,
    pixel_winner: Pixel | None = None,
    centre: Channel | None = None,
    scale: Channel | None = None,
    shift: Channel | None = None,
) -> Tensors:
    """The gradients of `pixel_pool` for scale and shift."""
    du = _pixel_pool_grad(_affine(x, centre, scale, shift), d_pixel_mean, d_pixel_max, pixel_max, pixel_winner)
    return _affine_grads(du, _affine(x, centre), scale, shift)


@_register
def input_grad(
    x: Map,
    dy: Map,
    centre: Channel | None = None,
    # from write
    scale: Channel | None = None,
    shift: Channel | None = None,
    slope: Channel | None = None,
    gate: Channel | None = None,
    spatial: Pixel | None = None,
    # from activated_pool, under write's scale and shift
    d_activated: Channel | None = None,
    # from pixel_pool, which saw the map under its own scale and shift
    pool_scale: Channel | None = None,
    pool_shift: Channel | None = None,
    d_pixel_mean: Pixel | None = None,
    d_pixel_max: Pixel | None = None,
    pixel_max: Pixel | None = None,
    pixel_winner: Pixel | None = None,
    # from channel_pool
    direction: Channel | None = None,
    d_mean: Channel | None = None,
    d_square: Channel | None = None,
    d_magnitude: Channel | None = None,
    d_max: Channel | None = None,
    max: Channel | None = None,
    winner: Channel | None = None,
    *,
    first: str = "",
    statistic: str = "",
) -> Tensors:
    """The gradient of x from every pass that read it. Gradients of maxima come divided by their number of ties."""
    u, du = _affine(x, centre, scale, shift), _times(_times(dy, gate), spatial)
    if d_activated is not None:
        du = du + _statistic_grad(d_activated, ACTIVATIONS[first].value(u, slope), statistic)
    dx = _times(ACTIVATIONS[first].gradient(du, u, slope), scale)
    if d_pixel_mean is not None:
        pooled = _affine(x, centre, pool_scale, pool_shift)
        dx = dx + _times(_pixel_pool_grad(pooled, d_pixel_mean, d_pixel_max, pixel_max, pixel_winner), pool_scale)
    x = _affine(x, centre)
    for name, grad in (("mean", d_mean), ("square", d_square), ("magnitude", d_magnitude)):
        if grad is not None:
            dx = dx + _statistic_grad(grad, x, name)
    if d_max is not None:
        dx = dx + _at_peak(_times(d_max, direction), _times(x, direction), PIXELS, max, winner)
    return {"out": dx}
