"""Squeeze-and-Excitation (Hu, Shen and Sun, "Squeeze-and-Excitation Networks").

https://arxiv.org/abs/1709.01507

y = x · σ(W2 relu(W1 mean_space(x) + b1) + b2)
"""

from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from .base import Device, Gate, Start, check_choice, check_positive, is_linear, project

Activation = Literal["relu", "silu", "gelu", "hardswish"]
Squash = Literal["sigmoid", "hardsigmoid"]

_ACTIVATIONS: dict[str, Any] = {"relu": torch.relu, "silu": F.silu, "gelu": F.gelu, "hardswish": F.hardswish}
_SQUASHES: dict[str, Any] = {"sigmoid": torch.sigmoid, "hardsigmoid": F.hardsigmoid}


def _gate(fc1: nn.Linear, activation: str, fc2: nn.Linear, squash: str, gain: Tensor, *statistics: Tensor) -> Tensor:
    """One two-layer network on each statistic, summed. They go through it together only if no layer would notice."""

    def excite(pooled: Tensor) -> Tensor:
        return project(fc2, _ACTIVATIONS[activation](project(fc1, pooled)))

    if len(statistics) > 1 and is_linear(fc1, statistics[0]) and is_linear(fc2, statistics[0]):
        logits = excite(torch.stack(statistics)).sum(0)
    else:
        first, *others = [excite(statistic) for statistic in statistics]
        logits = sum(others, first)
    return _SQUASHES[squash](logits) * gain


class Excitation(Gate):
    """The channel gate of SE and of CBAM, which differ in the statistics that they pool."""

    def __init__(
        self,
        channels: int,
        reduction: int,
        statistics: tuple[str, ...],
        hidden: int | None,
        min_hidden: int,
        bias: bool,
        activation: Activation,
        gate: Squash,
        start: Start,
        **factory: Any,
    ) -> None:
        super().__init__()
        check_positive(channels=channels, hidden=hidden, min_hidden=min_hidden)
        if not isinstance(reduction, int | float) or not reduction >= 1:
            raise ValueError(f"reduction must be at least 1, not {reduction!r} (for {channels} channels)")
        check_choice("activation", activation, _ACTIVATIONS)
        check_choice("gate", gate, _SQUASHES)
        self.channels, self.statistics, self.activation, self.gate = channels, statistics, activation, gate
        self.start = start
        hidden = hidden or max(min_hidden, int(channels // reduction))
        self.fc1 = nn.Linear(channels, hidden, bias=bias, **factory)
        self.fc2 = nn.Linear(hidden, channels, bias=bias, **factory)
        self.add_gain(start, **factory)
        if start == "identity":
            self._start_as_identity()

    @torch.no_grad()
    def _start_as_identity(self) -> None:
        for parameter in self.fc2.parameters():
            parameter.zero_()
        if self.fc1.bias is not None:
            # A trained network's channel means hardly change from image to image, so a hidden unit that starts below
            # zero would never get a gradient. Start them all above it.
            self.fc1.weight.mul_(0.1)
            self.fc1.bias.fill_(0.5)

    def describe(self, x: Tensor) -> ops.Gating:
        formula = partial(_gate, self.fc1, self.activation, self.fc2, self.gate, self.gain)
        return ops.Gating(self.statistics, self.noted("channel", formula))

    def extra_repr(self) -> str:
        return f"pool={'+'.join(self.statistics)}, activation={self.activation}, gate={self.gate}"


class SE(Excitation):
    """Squeeze-and-Excitation on `[N, C, *space]` with one to three spatial axes.

    Args:
        channels: C.
        reduction, min_hidden: The hidden width is `max(min_hidden, C // reduction)`, unless `hidden` gives it.
        squeeze: Pool each channel by its mean or its maximum.
        bias: Whether the two linear layers have biases.
        activation: Between the two layers.
        gate: After them.
        start: `"identity"` doubles the gate and zeroes the last layer, so that the output starts equal to the input.

    Example:
        >>> y = excite.SE(64, reduction=8)(torch.randn(2, 64, 8, 8))
    """

    def __init__(
        self,
        channels: int,
        reduction: int = 16,
        *,
        hidden: int | None = None,
        min_hidden: int = 1,
        squeeze: Literal["mean", "max"] = "mean",
        bias: bool = True,
        activation: Activation = "relu",
        gate: Squash = "sigmoid",
        start: Start = "paper",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("squeeze", squeeze, ("mean", "max"))
        factory = {"device": device, "dtype": dtype}
        super().__init__(channels, reduction, (squeeze,), hidden, min_hidden, bias, activation, gate, start, **factory)
