"""Pool, gate, scale: the two shapes of computation that every mechanism has, around a formula that it supplies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from . import exported, replay
from . import norm as batch_norm
from .backends import use_kernels
from .passes import Tensors
from .source import Source


class ChannelGate(NamedTuple):
    """`formula` takes one `[N, C]` tensor for each of `statistics` and returns the gate, `[N, C]`.

    Statistics are taken over space, in float32 or wider: `mean`, `max`, `square` (the mean of x²) and `magnitude`
    (the mean of |x|).

    Any formula, here or for `attend` and `select`, is fastest as a `functools.partial` of a module-level function
    that reads nothing but its arguments: tensors, numbers, strings and PyTorch's plain layers. See `replay`.
    """

    statistics: tuple[str, ...]
    formula: Callable[..., Tensor]


def _evaluate(formula: Callable[..., Tensor], *statistics: Tensor) -> Tensor:
    """A gate's formula in the precision of its statistics, whatever autocast says."""
    if isinstance(statistics[0], Tensor) and torch._C._is_any_autocast_enabled() and not statistics[0].is_meta:
        with torch.autocast(statistics[0].device.type, enabled=False):
            return formula(*statistics)
    return formula(*statistics)


def attend(
    x: Tensor,
    channel: ChannelGate | None = None,
    spatial: Callable[[Tensor], Tensor] | None = None,
    *,
    parallel: bool = False,
    norm: Any = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`relu(norm(x) * channel gate * spatial gate + residual)`, any part optional, in as few passes as can be.

    `spatial` maps the mean and maximum over the channels, `[N, 2, *space]`, to a gate `[N, 1, *space]`. It sees the
    map after the channel gate, or with `parallel` before it. A tied maximum shares its gradient evenly.
    """
    fused, unfolded = use_kernels(x), None
    if norm is not None:
        unfolded = partial(_after, norm, x, channel, spatial, parallel=parallel, residual=residual, relu=relu)
        first = batch_norm.folded_activation(norm, x) if fused else None
        statistics = () if channel is None else channel.statistics
        if first and spatial is None and residual is None and not relu and statistics in ((), ("mean",)):
            norm = norm.norm if isinstance(norm, batch_norm.Activated) else norm
            return replay.run(_activate, x, (x, norm, first, channel), None, False, fused, unfolded)
        if first != "" or "magnitude" in statistics:  # the mean of |x| does not follow from that before the norm
            x, norm, unfolded = norm(x), None, None
    if channel is None and spatial is None and norm is None:
        return _ended(x, residual, relu)
    if not fused and exported.is_traced(x):
        y = x if channel is None else exported.by_channel(x, channel.statistics, partial(_evaluate, channel.formula))
        y = y if spatial is None else attend_pixels_of(x if parallel else y, y, spatial)
        return _ended(y, residual, relu)
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual should be of shape {tuple(x.shape)}, but is {tuple(residual.shape)}")
    return replay.run(_attend, x, (x, channel, spatial, parallel, norm), residual, relu, fused, unfolded)


def _after(norm: Callable[[Tensor], Tensor], x: Tensor, *gates: Any, **tail: Any) -> Tensor:
    return attend(norm(x), *gates, **tail)


def attend_pixels_of(seen: Tensor, x: Tensor, spatial: Callable[[Tensor], Tensor]) -> Tensor:
    """x times the spatial gate of another map, in plain PyTorch."""
    return exported.by_pixel(x, seen, partial(_evaluate, spatial))


def _ended(x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    y = x if residual is None else x + residual
    return y.relu() if relu else y


def _attend(
    x: Tensor,
    channel: ChannelGate | None,
    spatial: Callable[[Tensor], Tensor] | None,
    parallel: bool,
    norm: nn.Module | None,
    residual: Tensor | None,
    relu: bool,
    fused: bool,
) -> Tensor:
    source = Source(x, norm, channel.statistics if channel is not None else (), fused)
    # With nothing after the shift, the ReLU's mask follows from x, and the output need not be read again.
    relu_first = relu and residual is None and spatial is None
    for_write = source.affine_carriers("to_", channel is not None)
    for_pool = []
    if spatial is not None:
        for_write.append("to_spatial")
        for_pool = source.affine_carriers("to_pool_", channel is not None and not parallel)
        for_pool += ["to_d_pixel_mean", "to_d_pixel_max", "to_pixel_max"]
    statistics = source.pool(for_write + for_pool, ("relu_first",) * relu_first)

    extra = {} if residual is None else {"residual": residual}
    if channel is not None and not parallel:
        source.multiply(_evaluate(channel.formula, *statistics))
    if spatial is not None:
        pooled = torch.stack(source.call("PixelPool", for_pool, {}), 1).unflatten(2, x.shape[2:])
        extra["spatial"] = _evaluate(spatial, pooled).flatten(1)
    if channel is not None and parallel:
        source.multiply(_evaluate(channel.formula, *statistics))
    flags = ("relu_first",) if relu_first else ("relu_last",) if relu else ()
    return source.call("Write", ["to_dy", *for_write], extra, flags)[0]


def _activate(
    x: Tensor, norm: nn.Module, first: str, channel: ChannelGate | None, residual: None, relu: bool, fused: bool
) -> Tensor:
    """`attend` for a norm that ends in an activation, through which a gate cannot join its scale and shift."""
    source, for_write, extra = Source(x, norm, (), fused), ["to_scale", "to_shift"], {}
    if channel is None:
        source.pool(for_write, (first,))
    else:
        for_write.append("to_gate")
        source.pool([*for_write, "to_d_activated"], (first,))
        extra["gate"] = _evaluate(channel.formula, *source.call("ActivatedPool", ["to_d_activated"], {}, (first,)))
    return source.call("Write", ["to_dy", *for_write], extra, (first,))[0]


def select(
    branches: Sequence[tuple[Tensor, nn.Module | None]],
    weigh: Callable[[Tensor], Tensor],
    *,
    relu_first: bool = False,
    relu_last: bool = False,
    statistic: Literal["mean", "square"] = "mean",
) -> Tensor:
    """`relu_last(Σ a_m * U_m)` with `U_m = relu_first(norm_m(x_m))`, for branches `(x_m, norm_m)`.

    `weigh` maps the sum of the branches' `statistic`, `[N, C]`, to the weights: `[N, M, C]`, or `[N, C]` for a single
    branch. They must not be negative.
    """
    fused = use_kernels(branches[0][0])
    foldable = ("", "relu_first") if relu_first else ("",)
    prepared = tuple([
        (x, norm) if norm is None or (fused and batch_norm.folded_activation(norm, x) in foldable) else (norm(x), None)
        for x, norm in branches
    ])  # fmt: skip
    if not fused and exported.is_traced(prepared[0][0]):
        maps = [x.relu() if relu_first else x for x, _ in prepared]
        return _ended(exported.mixed(maps, statistic, partial(_evaluate, weigh)), None, relu_last)

    def unfolded() -> Tensor:
        normalised = [(x if norm is None else norm(x), None) for x, norm in prepared]
        return select(normalised, weigh, relu_first=relu_first, relu_last=relu_last, statistic=statistic)

    arguments, has_norm = (prepared, weigh, relu_first, statistic), any(norm is not None for _, norm in prepared)
    return replay.run(_select, prepared[0][0], arguments, None, relu_last, fused, unfolded if has_norm else None)


def _select(
    branches: Sequence[tuple[Tensor, nn.Module | None]],
    weigh: Callable[[Tensor], Tensor],
    relu_first: bool,
    statistic: str,
    residual: None,
    relu_last: bool,
    fused: bool,
) -> Tensor:
    sources = [Source(x, norm, () if relu_first else (statistic,), fused) for x, norm in branches]
    pooled = [
        source.pool_rectified(statistic) if relu_first else source.pool(source.affine_carriers("to_", True))[0]
        for source in sources
    ]
    weights = _evaluate(weigh, sum(pooled[1:], pooled[0]))
    total: Tensors = {}
    for m, source in enumerate(sources):
        source.multiply(weights[:, m] if len(sources) > 1 else weights.flatten(1))
        flags = ("relu_first",) * relu_first + ("relu_last",) * (relu_last and m == len(sources) - 1)
        total = {"residual": source.call("Write", ["to_dy", *source.affine_carriers("to_", True)], total, flags)[0]}
    return total["residual"]
