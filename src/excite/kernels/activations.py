"""Activations and their gradients, in the few operations that a pass may use."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Formulas(NamedTuple):
    """`slope` is that of the negative half, for the activations that have one."""

    value: Callable[[Tensor, Any], Tensor]  # (u, slope)
    gradient: Callable[[Tensor, Tensor, Any], Tensor]  # of u, from (that of the value, u, slope)


def _leaked(value: Tensor, u: Tensor, slope: Tensor) -> Tensor:
    return value.where(u > 0, value * slope)


def _normal_below(u: Tensor) -> Tensor:
    return (u * math.sqrt(0.5)).erf() * 0.5 + 0.5


def _gelu_gradient(grad: Tensor, u: Tensor, _: None) -> Tensor:
    return grad * (_normal_below(u) + u * (u * u * -0.5).exp() * (2 * math.pi) ** -0.5)


_LINEAR = 2 * math.sqrt(2 / math.pi)  # doubled, as (1 + tanh z) / 2 = σ(2z)
_CUBIC = 0.044715 * _LINEAR


def _nearly_normal_below(u: Tensor) -> Tensor:
    return (u * (u * u * _CUBIC + _LINEAR)).sigmoid()


def _tanh_gelu_gradient(grad: Tensor, u: Tensor, _: None) -> Tensor:
    below = _nearly_normal_below(u)
    return grad * (below * (u * (1 - below) * (u * u * (3 * _CUBIC) + _LINEAR) + 1))


_LEAKY = Formulas(lambda u, slope: _leaked(u, u, slope), _leaked)

# Masks say where the gradient stops, not where it passes: a NaN then lets it through, as in PyTorch.
ACTIVATIONS = {
    "": Formulas(lambda u, _: u, lambda grad, u, _: grad),
    "relu": Formulas(lambda u, _: u.relu(), lambda grad, u, _: grad.masked_fill(u <= 0, 0.0)),
    "relu6": Formulas(
        lambda u, _: u.relu().masked_fill(u >= 6, 6.0),
        lambda grad, u, _: grad.masked_fill(u <= 0, 0.0).masked_fill(u >= 6, 0.0),
    ),
    "leaky_relu": _LEAKY,
    "prelu": _LEAKY,  # whose slope learns
    "silu": Formulas(
        lambda u, _: u * u.sigmoid(),
        lambda grad, u, _: grad * (u.sigmoid() * (u * (1 - u.sigmoid()) + 1)),
    ),
    "hardswish": Formulas(
        lambda u, _: u * (u * (1 / 6) + 0.5).masked_fill(u <= -3, 0.0).masked_fill(u >= 3, 1.0),
        lambda grad, u, _: (grad * (u * (1 / 3) + 0.5).masked_fill(u >= 3, 1.0)).masked_fill(u <= -3, 0.0),
    ),
    "gelu": Formulas(lambda u, _: u * _normal_below(u), _gelu_gradient),
    "tanh_gelu": Formulas(lambda u, _: u * _nearly_normal_below(u), _tanh_gelu_gradient),
}


def slope_gradient(grad: Tensor, u: Tensor) -> Tensor:
    """Of PReLU's slope at each element, from that of its value."""
    return (grad * u).masked_fill(u > 0, 0.0)
