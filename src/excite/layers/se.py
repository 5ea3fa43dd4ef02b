"""Squeeze-and-Excitation (Hu, Shen and Sun, "Squeeze-and-Excitation Networks").

y = x · σ(W2 relu(W1 mean_space(x) + b1) + b2)
"""

from collections.abc import Callable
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


def excitation(
    statistics: tuple[Tensor, ...], fc1: Any, activation: Callable[[Tensor], Tensor], fc2: Any, may_stack: bool = True
) -> Tensor:
    """One two-layer network on each statistic `[N, C]`, summed: the gate before its sigmoid.

    The statistics go through it together only if no part would notice, which `may_stack` says of the activation.
    """
    if len(statistics) > 1 and may_stack and is_linear(fc1, statistics[0]) and is_linear(fc2, statistics[0]):
        return project(fc2, activation(project(fc1, torch.stack(statistics)))).sum(0)
    first, *others = [project(fc2, activation(project(fc1, statistic))) for statistic in statistics]
    return sum(others, first)


def _gate(fc1: nn.Linear, activation: str, fc2: nn.Linear, squash: str, gain: Tensor, *statistics: Tensor) -> Tensor:
    return _SQUASHES[squash](excitation(statistics, fc1, _ACTIVATIONS[activation], fc2)) * gain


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

    def channel_gate(self) -> ops.ChannelGate:
        parts: Any = self._modules | self._buffers  # as attributes, they would take a tenth of a small call
        formula = partial(_gate, parts["fc1"], self.activation, parts["fc2"], self.gate, parts["gain"])
        return ops.ChannelGate(self.statistics, self.noted("channel", formula))

    def attend(self, x: Tensor, **tail: Any) -> Tensor:
        return ops.attend(x, self.channel_gate(), **tail)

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
