"""The activations that have a kernel, as modules and as functions, and the layers that do nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._plain import is_plain
from ..kernels.reference import autocast_dtype, wide_dtype


class Activation(NamedTuple):
    name: str  # in `kernels.activations`
    slope: float | Tensor | None = None

    def fits(self, x: Tensor) -> bool:
        """Whether PyTorch would accept x, and keep its dtype."""
        if not isinstance(self.slope, Tensor):
            return True
        dtype = autocast_dtype(x) or self.slope.dtype
        return x.dtype is dtype and self.slope.shape in ((1,), x.shape[1:2])

    def slopes(self, x: Tensor) -> Tensor | None:
        """One for each channel."""
        if isinstance(self.slope, Tensor):
            return self.slope.to(wide_dtype(x.dtype)).expand(x.size(1))
        return None if self.slope is None else x.new_zeros(x.size(1), dtype=wide_dtype(x.dtype)) + self.slope


RELU, _RELU6, _SILU, _HARDSWISH = map(Activation, ("relu", "relu6", "silu", "hardswish"))
_GELUS = {"none": Activation("gelu"), "tanh": Activation("tanh_gelu")}


def _leaky(negative_slope: Any = 0.01, inplace: bool = False) -> Activation | None:
    return Activation("leaky_relu", float(negative_slope)) if isinstance(negative_slope, int | float) else None


def _prelu(weight: Any) -> Activation | None:
    return Activation("prelu", weight) if type(weight) is nn.Parameter else None


# Each takes the arguments that follow the input.
FUNCTIONS: dict[Any, Callable[..., Activation | None]] = {
    **dict.fromkeys((torch.relu, torch.relu_, Tensor.relu, Tensor.relu_), lambda: RELU),
    F.relu: lambda inplace=False: RELU,
    F.relu6: lambda inplace=False: _RELU6,
    F.silu: lambda inplace=False: _SILU,
    F.hardswish: lambda inplace=False: _HARDSWISH,
    F.gelu: lambda *, approximate="none": _GELUS.get(approximate),
    F.leaky_relu: _leaky,
    F.leaky_relu_: _leaky,
    F.prelu: lambda weight: _prelu(weight),
}

_NN, _TIMM = "torch.nn.modules.activation", "timm.layers.activations"
MODULES: dict[str, Callable[[Any], Activation | None]] = {
    f"{_NN}.ReLU": lambda module: RELU,
    f"{_NN}.ReLU6": lambda module: _RELU6 if (module.min_val, module.max_val) == (0, 6) else None,
    f"{_NN}.SiLU": lambda module: _SILU,
    f"{_NN}.Hardswish": lambda module: _HARDSWISH,
    f"{_NN}.GELU": lambda module: _GELUS.get(module.approximate),
    f"{_NN}.LeakyReLU": lambda module: _leaky(module.negative_slope),
    f"{_NN}.PReLU": lambda module: _prelu(module.weight),
    f"{_TIMM}.PReLU": lambda module: _prelu(module.weight),
    f"{_TIMM}.GELU": lambda module: _GELUS["none"],
    f"{_TIMM}.GELUTanh": lambda module: _GELUS["tanh"],
}


def activation_of(module: Any) -> Activation | None:
    """None unless it is plain, and has a kernel."""
    read = MODULES.get(is_plain(module))
    return read(module) if read else None


# Layers that pass their input on in eval mode, with the attribute that makes them do so in training when it is 0.
DROPS = {
    **{f"torch.nn.modules.dropout.Dropout{dims}": "p" for dims in ("", "1d", "2d", "3d")},
    "timm.layers.drop.DropPath": "drop_prob",
    "timm.layers.drop.DropBlock2d": "drop_prob",
    "torchvision.ops.stochastic_depth.StochasticDepth": "p",
}
IDENTITY = "torch.nn.modules.linear.Identity"


def is_idle(module: Any) -> bool:
    """Whether it just passes its input on."""
    name = is_plain(module)
    return name == IDENTITY or (name in DROPS and not (module.training and getattr(module, DROPS[name])))
