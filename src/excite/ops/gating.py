"""Pool, gate, scale: the two shapes of computation that every mechanism has, around a formula that it supplies."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from . import norm as batch_norm
from . import replay
from .autograd import call
from .backends import use_kernels
from .passes import Flags, Tensors


class ChannelGate(NamedTuple):
    """`formula` takes one `[N, C]` tensor for each of `statistics` and returns the gate, `[N, C]`.

    Statistics are taken over space, in float32 or wider: `mean`, `max`, `square` (the mean of x²) and `magnitude`
    (the mean of |x|).

    Any formula, here or for `attend` and `select`, is fastest as a `functools.partial` of a module-level function
    that reads nothing but its arguments: tensors, numbers, strings and PyTorch's plain layers. See `replay`.
    """

    statistics: tuple[str, ...]
    formula: Callable[..., Tensor]


class _Source:
    """A feature map, and the scale and shift that are still to be applied to it."""

    def __init__(self, x: Tensor, norm: nn.Module | None, statistics: Flags, fused: bool) -> None:
        self.x, self.norm, self.statistics, self.fused = x, norm, statistics, fused
        self.operands = {"x": x}
        self.carriers: Tensors = {}

    def pool(self, carriers: list[str], relu_first: bool) -> list[Tensor]:
        """The statistics of the normalised map. `carriers` are what the later passes will send back."""
        x, norm, wanted = self.x, self.norm, self.statistics
        inputs = {"x": x}
        if norm is not None:
            inputs["centre"] = self.operands["centre"] = batch_norm.centre_of(norm, x)
            if "max" in wanted and norm.weight is not None:  # a negative weight makes the minimum the maximum
                inputs["direction"] = norm.weight.detach().sign().to(inputs["centre"].dtype)  # type: ignore[operator]
            needed = ("mean", "square") if batch_norm.uses_batch(norm) else ("mean",) if wanted else ()
            wanted = (*needed, *[name for name in wanted if name not in needed])
        names = flags = wanted
        if self.fused and x.requires_grad and torch.is_grad_enabled():
            names = (*wanted, "to_dy", *carriers)
            flags = (*names, "relu_first") if relu_first else names
        pooled = dict(zip(names, call("ChannelPool", inputs, flags, self.fused), strict=True)) if names else {}
        self.carriers = {name: pooled[name] for name in names[len(wanted) :]}
        if norm is None:
            return [pooled[name] for name in self.statistics]
        scale, shift = batch_norm.fold(norm, x, inputs["centre"], pooled)  # type: ignore[arg-type]
        self.operands.update(scale=scale, shift=shift)
        return [_normalised(name, pooled, scale, shift, inputs.get("direction")) for name in self.statistics]

    def pool_rectified(self, name: str) -> Tensor:
        """The `mean` or the `square` of the normalised map after a ReLU."""
        flags = ("square",) if name == "square" else ()
        carriers = [*self.affine_carriers("to_pool_", False), *[f"to_d_active_{flag}" for flag in ("mean", *flags)]]
        self.pool(self.affine_carriers("to_", True) + carriers, relu_first=True)
        mean, active, *square = self.call("ActivePool", carriers, {}, flags)
        if self.norm is None:
            return square[0] if square else mean
        scale, shift = self.operands["scale"], self.operands["shift"]
        if not square:
            return torch.addcmul(scale * mean, shift, active)
        return (scale * scale * square[0]).addcmul(2 * scale * shift, mean).addcmul(shift * shift, active).clamp_min(0)

    def multiply(self, gate: Tensor) -> None:
        for name in ("scale", "shift"):
            if name in self.operands:
                self.operands[name] = self.operands[name] * gate
        if "scale" not in self.operands:
            self.operands["scale"] = gate

    def call(self, node: str, carriers: list[str], extra: Tensors, flags: Flags = ()) -> list[Tensor]:
        own = {name: self.carriers[name] for name in carriers} if self.carriers else {}
        return call(node, self.operands | extra | own, flags, self.fused)

    def affine_carriers(self, prefix: str, gated: bool) -> list[str]:
        if self.norm is not None:
            return [f"{prefix}scale", f"{prefix}shift"]
        return [f"{prefix}scale"] if gated else []


def _normalised(name: str, pooled: Tensors, scale: Tensor, shift: Tensor, direction: Tensor | None) -> Tensor:
    """A statistic of `scale * x + shift` from those of x."""
    mean = pooled["mean"]
    if name == "square":
        variance = (pooled["square"] - mean.square()).clamp_min(0)
        return scale.square() * variance + torch.addcmul(shift, scale, mean).square()
    if name == "max" and direction is not None:  # a zero weight ties every pixel, and their even shares make the mean
        return torch.addcmul(shift, scale, torch.where(direction == 0, mean, pooled["max"] * direction))
    return torch.addcmul(shift, scale, pooled[name])


def _evaluate(formula: Callable[..., Tensor], *statistics: Tensor) -> Tensor:
    """A gate's formula in the precision of its statistics, whatever autocast says."""
    if isinstance(statistics[0], Tensor) and torch._C._is_any_autocast_enabled() and not statistics[0].is_meta:
        with torch.autocast(statistics[0].device.type, enabled=False):
            return formula(*statistics)
    return formula(*statistics)


def _unless_folded(x: Tensor, norm: nn.Module | None, may_fold: bool, rectified: bool) -> tuple[Tensor, Any]:
    """The map and a norm that the passes will apply; or the normalised map and None."""
    if norm is None or (may_fold and batch_norm.is_foldable(norm, x, rectified)):
        return x, norm
    return norm(x), None


def attend(
    x: Tensor,
    channel: ChannelGate | None = None,
    spatial: Callable[[Tensor], Tensor] | None = None,
    *,
    parallel: bool = False,
    norm: nn.Module | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`relu(norm(x) * channel gate * spatial gate + residual)`, any part optional, in as few passes as can be.

    `spatial` maps the mean and maximum over the channels, `[N, 2, *space]`, to a gate `[N, 1, *space]`. It sees the
    map after the channel gate, or with `parallel` before it. A tied maximum shares its gradient evenly.
    """
    fused = use_kernels(x)
    if norm is not None:
        is_derivable = channel is None or "magnitude" not in channel.statistics
        x, norm = _unless_folded(x, norm, fused and is_derivable, False)
    if channel is None and spatial is None and norm is None:
        y = x if residual is None else x + residual
        return y.relu() if relu else y
    return replay.run(_attend, x, (x, channel, spatial, parallel, norm), residual, relu, fused)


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
    source = _Source(x, norm, channel.statistics if channel is not None else (), fused)
    # With nothing after the shift, the ReLU's mask follows from x, and the output need not be read again.
    relu_first = relu and residual is None and spatial is None
    for_write = source.affine_carriers("to_", channel is not None)
    for_pool = []
    if spatial is not None:
        for_write.append("to_spatial")
        for_pool = source.affine_carriers("to_pool_", channel is not None and not parallel)
        for_pool += ["to_d_pixel_mean", "to_d_pixel_max", "to_pixel_max"]
    statistics = source.pool(for_write + for_pool, relu_first)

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
    prepared = tuple([_unless_folded(x, norm, fused, relu_first) for x, norm in branches])
    return replay.run(_select, prepared[0][0], (prepared, weigh, relu_first, statistic), None, relu_last, fused)


def _select(
    branches: Sequence[tuple[Tensor, nn.Module | None]],
    weigh: Callable[[Tensor], Tensor],
    relu_first: bool,
    statistic: str,
    residual: None,
    relu_last: bool,
    fused: bool,
) -> Tensor:
    sources = [_Source(x, norm, () if relu_first else (statistic,), fused) for x, norm in branches]
    pooled = [
        source.pool_rectified(statistic) if relu_first else source.pool(source.affine_carriers("to_", True), False)[0]
        for source in sources
    ]
    weights = _evaluate(weigh, sum(pooled[1:], pooled[0]))
    total: Tensors = {}
    for m, source in enumerate(sources):
        source.multiply(weights[:, m] if len(sources) > 1 else weights.flatten(1))
        flags = ("relu_first",) * relu_first + ("relu_last",) * (relu_last and m == len(sources) - 1)
        total = {"residual": source.call("Write", ["to_dy", *source.affine_carriers("to_", True)], total, flags)[0]}
    return total["residual"]
