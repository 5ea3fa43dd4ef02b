"""Users' own gates, and the wrappers that give them an identity start."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._plain import why_not_as_usual
from .base import Attention, Gate, Start, cast, check_start, dtype_of

_STATISTICS = ("mean", "max", "square")


class ChannelGate(Gate):
    """A base for gates that pool, apply a formula and scale the channels. They run on Excite's kernels.

    A subclass names its `statistics`, of `"mean"`, `"max"` and `"square"` (the mean of x²), and defines `formula`.

    Example:
        >>> class Contrast(excite.ChannelGate):
        ...     statistics = ("mean", "max")
        ...     def formula(self, mean, peak):
        ...         return (peak - mean).sigmoid()
    """

    statistics: tuple[str, ...] = ("mean",)

    def formula(self, *statistics: Tensor) -> Tensor:
        """From one `[N, C]` tensor for each statistic to the factors, `[N, C]`."""
        raise NotImplementedError(f"{type(self).__name__} must define formula")

    def describe(self, x: Tensor) -> ops.Gating:
        names = tuple(self.statistics)
        if not names or len(set(names) & set(_STATISTICS)) < len(names):
            raise ValueError(f"statistics is a tuple of some of {', '.join(_STATISTICS)}, not {self.statistics!r}")
        return ops.Gating(names, self.noted("channel", self._factors))

    def _factors(self, *statistics: Tensor) -> Tensor:
        like = statistics[0]
        dtype = dtype_of(self) or like.dtype
        factors = self.formula(*[statistic.to(dtype) for statistic in statistics])
        if isinstance(like, Tensor) and factors.shape != like.shape:
            raise ValueError(f"formula must return [N, C], here {list(like.shape)}, and not {list(factors.shape)}")
        return factors.to(like.dtype)


def _mix(channels: int, start: Start) -> nn.Parameter | None:
    """How much of the gate's effect each channel gets. At zero it has a gradient, and after that so has the gate."""
    return nn.Parameter(torch.zeros(channels)) if check_start(start) else None


def _mixed(x: Tensor, gated: Tensor, mix: Tensor | None, dims: int) -> Tensor:
    return gated if mix is None else torch.addcmul(x, gated - x, mix.to(x.dtype).view(-1, *[1] * dims))


class Custom(Attention):
    """Any module that keeps its input's shape, as `x + mix · (inner(x) − x)`; under the paper's start, as it is."""

    def __init__(self, inner: nn.Module, channels: int, dims: int, start: Start) -> None:
        super().__init__()
        self.inner, self.dims = inner, dims
        self.register_parameter("mix", _mix(channels, start))

    def forward(self, x: Tensor) -> Tensor:
        y = self.inner(x.clone())  # it may write to its input
        if isinstance(x, Tensor) and not torch.jit.is_tracing() and getattr(y, "shape", None) != x.shape:
            found = list(y.shape) if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise ValueError(
                f"{type(self.inner).__name__} must keep its input's shape, {list(x.shape)}, but gave {found}"
            )
        y = _mixed(x, y.to(x.dtype), self._parameters["mix"], self.dims)
        if self.recorder is not None:
            self._record(x.detach().float().abs(), y.detach().float().abs(), self.recorder)
        return y

    @staticmethod
    def _record(before: Tensor, after: Tensor, recorder: Callable[[str, Tensor], None]) -> None:
        """Its gates are unknown, so these are the factors by which it has changed the channels and the pixels."""
        recorder("channel", (after.flatten(2).sum(2) / before.flatten(2).sum(2)).nan_to_num(1, 1))
        recorder("spatial", (after.sum(1, keepdim=True) / before.sum(1, keepdim=True)).nan_to_num(1, 1))


class CustomChannels(Gate):
    """A `ChannelGate`, with the identity start inside its formula, where that costs no pass over the map."""

    def __init__(self, inner: ChannelGate, channels: int, start: Start) -> None:
        super().__init__()
        self.inner, self.channels = inner, channels
        self.register_parameter("mix", _mix(channels, start))

    def excite_watch(self) -> Callable[[], bool] | None:
        """For the memo. The formula is no `partial`, so it runs anew in each call, whatever it reads."""
        return (lambda: True) if self._is_usual() else None

    def _is_usual(self) -> bool:
        return type(self.inner).forward is Gate.forward and not why_not_as_usual(self.inner)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or self._is_usual():
            return super().forward(x)
        return _mixed(x, self.inner(x), self._parameters["mix"], x.dim() - 2)

    def describe(self, x: Tensor) -> ops.Gating:
        statistics, formula, *_ = self.inner.describe(x)
        mix: Any = self._parameters["mix"]

        def mixed(*pooled: Tensor) -> Tensor:
            factors = formula(*pooled)  # type: ignore[misc]
            return factors if mix is None else 1 + cast(mix, factors) * (factors - 1)

        return ops.Gating(statistics, self.noted("channel", mixed))


def wrapped(inner: nn.Module, channels: int, dims: int, start: Start) -> Attention:
    if isinstance(inner, ChannelGate) and type(inner).forward is Gate.forward:
        return CustomChannels(inner, channels, start)
    return Custom(inner, channels, dims, start)
