"""Every pass over a feature map, forward and backward, written once for all back ends.

A pass is PyTorch code on operands that broadcast to `[N, C, S]`, S being all the pixels. It is pointwise up to its
results: at most one map, named `out`, and any number of reductions over one axis. The reference back end runs it as
it stands; `program.trace` turns it into one loop for the kernels. Keyword-only parameters are flags;
`**first` takes one that names an activation, as `_activated` does.

Passes see the map as `scale * (x - centre) + shift`. That is how a BatchNorm and a channel gate are applied without
being written to memory. `centre` is any constant near the channel's mean, and only serves precision.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import Tensor

Map: TypeAlias = Tensor  # [N, C, *space]
Channel: TypeAlias = Tensor  # [N, C] or [C]
Pixel: TypeAlias = Tensor  # [N, S]
Tensors: TypeAlias = dict[str, Tensor]
Flags: TypeAlias = tuple[str, ...]
Runner: TypeAlias = Callable[[str, Tensors, Flags], Tensors]  # (pass, operands, flags) -> results

CHANNELS, PIXELS = 1, 2


class Pass(NamedTuple):
    formula: Callable[..., Tensors]
    kinds: dict[str, str]  # operand -> "Map", "Channel" or "Pixel"


PASSES: dict[str, Pass] = {}


def _register(formula: Callable[..., Tensors]) -> Callable[..., Tensors]:
    kinds = {name: hint.removesuffix(" | None") for name, hint in formula.__annotations__.items()}
    PASSES[formula.__name__] = Pass(formula, kinds)
    return formula


def _affine(x: Tensor, centre: Tensor | None, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    x = _times(x if centre is None else x - centre, scale)
    return x if shift is None else x + shift


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor


def _through_relu(grad: Tensor, value: Tensor) -> Tensor:
    return grad.masked_fill(value <= 0, 0.0)  # not `value > 0`: a NaN lets the gradient pass, as in PyTorch


def _activated(u: Tensor, relu_first: bool = False, silu_first: bool = False, hardswish_first: bool = False) -> Tensor:
    if silu_first:
        return u * u.sigmoid()
    if hardswish_first:
        return u * (u * (1 / 6) + 0.5).masked_fill(u <= -3, 0.0).masked_fill(u >= 3, 1.0)
    return u.relu() if relu_first else u


def _through(
    grad: Tensor, u: Tensor, relu_first: bool = False, silu_first: bool = False, hardswish_first: bool = False
) -> Tensor:
    """The gradient of u from that of `_activated(u)`."""
    if silu_first:
        return grad * (u.sigmoid() * (u * (1 - u.sigmoid()) + 1))
    if hardswish_first:
        return (grad * (u * (1 / 3) + 0.5).masked_fill(u >= 3, 1.0)).masked_fill(u <= -3, 0.0)
    return _through_relu(grad, u) if relu_first else grad


def _peak(x: Tensor, axis: int, count_ties: bool) -> Tensors:
    results = {"max": x.amax(axis)}
    if count_ties:
        results["ties"] = (x == x.amax(axis, keepdim=True)).sum(axis)
    return results


def _pixel_pool_grad(u: Tensor, x: Tensor, d_mean: Tensor, d_max: Tensor, peak: Tensor) -> Tensor:
    return d_mean * (1 / x.size(CHANNELS)) + d_max * (u == peak)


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
) -> Tensors:
    """Per channel: the sum, the means of x, x² and |x|, and the maximum of `direction * x` with its ties."""
    x = _affine(x, centre)
    results = _peak(_times(x, direction), PIXELS, ties) if max else {}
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
) -> Tensors:
    """Per pixel: the mean and the maximum over the channels."""
    u = _affine(x, centre, scale, shift)
    return {"mean": u.mean(CHANNELS), **_peak(u, CHANNELS, ties)}


@_register
def active_pool(
    x: Map,
    centre: Channel | None = None,
    scale: Channel | None = None,
    shift: Channel | None = None,
    *,
    square: bool = False,
) -> Tensors:
    """Per channel: the means of x and x² where a ReLU would be active, and how often it is.

    The mean after the ReLU is `scale * mean + shift * active`, which autograd differentiates with no further pass.
    """
    u = _affine(x, centre, scale, shift)
    x = _through_relu(_affine(x, centre), u)
    results = {"mean": x.mean(PIXELS), "active": (u > 0).to(u.dtype).mean(PIXELS)}
    return results | {"square": (x * x).mean(PIXELS)} if square else results


@_register
def activated_pool(x: Map, centre: Channel, scale: Channel, shift: Channel, **first: bool) -> Tensors:
    """Per channel: the mean after an activation. Unlike a ReLU's, its gradients need a pass."""
    return {"mean": _activated(_affine(x, centre, scale, shift), **first).mean(PIXELS)}


@_register
def activated_pool_grad(
    x: Map, d_activated: Channel, centre: Channel, scale: Channel, shift: Channel, **first: bool
) -> Tensors:
    """The gradients of `activated_pool` for scale and shift."""
    du = _through(d_activated * (1 / x.size(PIXELS)), _affine(x, centre, scale, shift), **first)
    return _affine_grads(du, _affine(x, centre), scale, shift)


@_register
def write(
    x: Map,
    centre: Channel | None = None,
    scale: Channel | None = None,
    shift: Channel | None = None,
    gate: Channel | None = None,
    spatial: Pixel | None = None,
    residual: Map | None = None,
    *,
    relu_last: bool = False,
    **first: bool,
) -> Tensors:
    """`relu_last(first(scale * x + shift) * gate * spatial + residual)`. A gate is in scale and shift if it can be."""
    y = _times(_times(_activated(_affine(x, centre, scale, shift), **first), gate), spatial)
    y = y if residual is None else y + residual
    return {"out": y.relu() if relu_last else y}


@_register
def write_grad(
    x: Map,
    dy: Map,
    y: Map | None = None,
    centre: Channel | None = None,
    scale: Channel | None = None,
    shift: Channel | None = None,
    gate: Channel | None = None,
    spatial: Pixel | None = None,
    **first: bool,
) -> Tensors:
    """The gradients of `write` for all but x. Given y, `out` is dy taken back through the last ReLU."""
    results = {}
    if y is not None:
        dy = results["out"] = _through_relu(dy, y)
    u = _affine(x, centre, scale, shift)
    if spatial is not None:
        results["spatial"] = (_times(dy, gate) * _activated(u, **first)).sum(CHANNELS)
    if gate is not None:
        results["gate"] = (_times(dy, spatial) * _activated(u, **first)).sum(PIXELS)
    du = _through(_times(_times(dy, gate), spatial), u, **first)
    return results | _affine_grads(du, _affine(x, centre), scale, shift)


@_register
def pixel_pool_grad(
    x: Map,
    d_pixel_mean: Pixel,
    d_pixel_max: Pixel,
    pixel_max: Pixel,
    centre: Channel | None = None,
    scale: Channel | None = None,
    shift: Channel | None = None,
) -> Tensors:
    """The gradients of `pixel_pool` for scale and shift."""
    du = _pixel_pool_grad(_affine(x, centre, scale, shift), x, d_pixel_mean, d_pixel_max, pixel_max)
    return _affine_grads(du, _affine(x, centre), scale, shift)


def _affine_grads(du: Tensor, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensors:
    results = {}
    if scale is not None:
        results["scale"] = (du * x).sum(PIXELS)
    if shift is not None:
        results["shift"] = du.sum(PIXELS)
    return results


@_register
def input_grad(
    x: Map,
    dy: Map,
    centre: Channel | None = None,
    # from write
    scale: Channel | None = None,
    shift: Channel | None = None,
    gate: Channel | None = None,
    spatial: Pixel | None = None,
    # from activated_pool, under write's scale and shift
    d_activated: Channel | None = None,
    # from pixel_pool or active_pool, which saw the map under their own scale and shift
    pool_scale: Channel | None = None,
    pool_shift: Channel | None = None,
    d_pixel_mean: Pixel | None = None,
    d_pixel_max: Pixel | None = None,
    pixel_max: Pixel | None = None,
    d_active_mean: Channel | None = None,
    d_active_square: Channel | None = None,
    # from channel_pool
    direction: Channel | None = None,
    d_mean: Channel | None = None,
    d_square: Channel | None = None,
    d_magnitude: Channel | None = None,
    d_max: Channel | None = None,
    max: Channel | None = None,
    **first: bool,
) -> Tensors:
    """The gradient of x from every pass that read it. Gradients of maxima come divided by their number of ties."""
    du, share = _times(_times(dy, gate), spatial), 1 / x.size(PIXELS)
    if d_activated is not None:
        du = du + d_activated * share
    dx = _times(_through(du, _affine(x, centre, scale, shift), **first) if first else du, scale)
    if d_pixel_mean is not None and d_pixel_max is not None and pixel_max is not None:
        pooled = _affine(x, centre, pool_scale, pool_shift)
        dx = dx + _times(_pixel_pool_grad(pooled, x, d_pixel_mean, d_pixel_max, pixel_max), pool_scale)
    if d_active_mean is not None:
        active = d_active_mean * share
        if d_active_square is not None:
            active = active + d_active_square * (2 * share) * _affine(x, centre)
        dx = dx + _through_relu(active, _affine(x, centre, pool_scale, pool_shift))
    x = _affine(x, centre)
    if d_mean is not None:
        dx = dx + d_mean * share
    if d_square is not None:
        dx = dx + d_square * (2 * share) * x
    if d_magnitude is not None:
        dx = dx + d_magnitude * share * x.sign()
    if d_max is not None:
        dx = dx + _times(d_max, direction) * (_times(x, direction) == max)
    return {"out": dx}
