"""CBAM (Woo, Park, Lee and Kweon, "CBAM: Convolutional Block Attention Module").

https://arxiv.org/abs/1807.06521

x' = x · σ(MLP(mean_space x) + MLP(max_space x))
y = x' · σ(BN(conv([mean_C x', max_C x'])))

The mean is stacked before the maximum, as in the paper and in timm. The authors' code stacks them the other way, so
`foreign.py` flips its spatial weights.
"""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import ops
from .._plain import is_plain
from .base import CONVS, NORMS, Device, Formula, Gate, Start, check_choice, check_odd, convolve, normalise
from .se import Activation, Excitation, Squash

Pool = Literal["both", "mean", "max"]
Order = Literal["channel_first", "spatial_first", "parallel"]

_POOLS = {"both": ("mean", "max"), "mean": ("mean",), "max": ("max",)}


def _gate(conv: nn.Module, norm: nn.Module | None, gain: Tensor, pooled: Tensor) -> Tensor:
    logits = convolve(conv, pooled)
    return (logits if norm is None else normalise(norm, logits)).sigmoid() * gain


class ChannelAttention(Excitation):
    """CBAM's channel half. `pool` chooses the statistics; the other arguments are those of `SE`.

    Example:
        >>> y = excite.ChannelAttention(64, pool="max")(torch.randn(2, 64, 8, 8))
    """

    def __init__(
        self,
        channels: int,
        reduction: int = 16,
        *,
        hidden: int | None = None,
        min_hidden: int = 1,
        pool: Pool = "both",
        bias: bool = True,
        activation: Activation = "relu",
        gate: Squash = "sigmoid",
        start: Start = "paper",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("pool", pool, _POOLS)
        super().__init__(
            channels,
            reduction,
            _POOLS[pool],
            hidden,
            min_hidden,
            bias,
            activation,
            gate,
            start,
            device=device,
            dtype=dtype,
        )


class SpatialAttention(Gate):
    """CBAM's spatial half, for any number of channels. `norm` is the BatchNorm after its convolution.

    The other arguments are those of `CBAM`.

    Example:
        >>> y = excite.SpatialAttention(7)(torch.randn(2, 64, 8, 8))
    """

    def __init__(
        self,
        kernel_size: int = 7,
        dims: int = 2,
        *,
        norm: bool = True,
        start: Start = "paper",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("dims", dims, CONVS)
        check_odd(kernel_size=kernel_size)
        self.dims = dims
        self.conv = CONVS[dims](2, 1, kernel_size, padding=kernel_size // 2, bias=False, device=device, dtype=dtype)
        self.bn = NORMS[dims](1, momentum=0.01, device=device, dtype=dtype) if norm else None
        self.add_gain(start, device=device, dtype=dtype)
        if start == "identity":  # a zero convolution before a BatchNorm would get enormous gradients
            nn.init.zeros_((self.bn or self.conv).weight)

    def spatial_gate(self) -> Formula:
        return self.noted("spatial", partial(_gate, self.conv, self.bn, self.gain))

    def forward(self, x: Tensor, seen: Tensor | None = None) -> Tensor:
        """x times its gate or, as in CBAM's parallel order, times the gate of `seen`."""
        if seen is None:
            return super().forward(x)
        return ops.attend_pixels_of(seen, x, self.spatial_gate())

    def describe(self, x: Tensor) -> ops.Gating:
        return ops.Gating(spatial=self.spatial_gate())


class CBAM(Gate):
    """Channel attention and spatial attention on `[N, C, *space]`. A tied maximum shares its gradient evenly.

    Args:
        channels: C.
        reduction, min_hidden: The hidden width is `max(min_hidden, C // reduction)`, unless `hidden` gives it.
        kernel_size: Of the spatial convolution; odd.
        dims: The number of spatial axes.
        pool: The statistics of the channel half.
        bias: Whether the channel half's linear layers have biases.
        norm: Whether a BatchNorm follows the spatial convolution.
        order: With `"parallel"` both gates are computed from the input, and multiplied.
        only: Keep just the `"channel"` or the `"spatial"` half.
        start: `"identity"` starts with the output equal to the input.

    Example:
        >>> y = excite.CBAM(64, kernel_size=3)(torch.randn(2, 64, 8, 8))
    """

    def __init__(
        self,
        channels: int,
        reduction: int = 16,
        kernel_size: int = 7,
        dims: int = 2,
        *,
        hidden: int | None = None,
        min_hidden: int = 1,
        pool: Pool = "both",
        bias: bool = True,
        activation: Activation = "relu",
        norm: bool = True,
        order: Order = "channel_first",
        only: Literal["channel", "spatial"] | None = None,
        start: Start = "paper",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("order", order, ("channel_first", "spatial_first", "parallel"))
        check_choice("only", only, (None, "channel", "spatial"))
        self.channels, self.dims, self.order = channels, dims, order
        shared: dict[str, Any] = {"start": start, "device": device, "dtype": dtype}
        channel = ChannelAttention(
            channels,
            reduction,
            hidden=hidden,
            min_hidden=min_hidden,
            pool=pool,
            bias=bias,
            activation=activation,
            **shared,
        )
        spatial = SpatialAttention(kernel_size, dims, norm=norm, **shared)
        self.channel = None if only == "spatial" else channel
        self.spatial = None if only == "channel" else spatial

    def forward(self, x: Tensor) -> Tensor:
        if (y := ops.apply_gate(self, x)) is not None:
            return y
        return self._call_halves(x) if (gating := self.gating(x)) is None else ops.attend(x, gating)

    def gating(self, x: Tensor) -> Any:
        """None where the halves have to be called."""
        self.check(x, self.channels, self.dims)
        halves = (self.channel, ChannelAttention), (self.spatial, SpatialAttention)
        is_whole = all(half is None or is_plain(half, kind) for half, kind in halves)
        return self.describe(x) if is_whole and self.order != "spatial_first" else None

    def describe(self, x: Tensor) -> ops.Gating:
        statistics, channel = ((), None) if self.channel is None else self.channel.describe(x)[:2]
        spatial = None if self.spatial is None else self.spatial.spatial_gate()
        return ops.Gating(statistics, channel, spatial, self.order == "parallel")

    def _call_halves(self, x: Tensor) -> Tensor:
        channel, spatial = self.channel, self.spatial
        if self.order == "parallel" and channel is not None and spatial is not None:
            has_gate = any(isinstance(part, SpatialAttention) for part in spatial.modules())  # it may be wrapped
            return spatial(channel(x), x) if has_gate else spatial(channel(x))
        for half in (spatial, channel) if self.order == "spatial_first" else (channel, spatial):
            x = x if half is None else half(x)
        return x

    def extra_repr(self) -> str:
        return f"order={self.order}"
