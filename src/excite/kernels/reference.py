"""The passes in plain PyTorch: any device, any tracer, any order of derivative."""

import torch
import torch.fx
from torch import Tensor

from .passes import PASSES, Flags, Tensors, keywords


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which a map's statistics and gates are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The type in which autocast runs a convolution or a PReLU of x. None where it leaves x alone."""
    device = x.device.type
    is_cast = not x.is_meta and torch.is_autocast_enabled(device) and x.dtype is not torch.float64
    return torch.get_autocast_dtype(device) if is_cast else None


@torch.fx.wrap
def _widen(operand: Tensor, x: Tensor) -> Tensor:
    return operand.to(wide_dtype(x.dtype))


def run(name: str, operands: Tensors, flags: Flags) -> Tensors:
    formula, kinds = PASSES[name]
    x = operands["x"]
    broadcast = {"x": _widen(x, x).flatten(2)}
    for key, operand in operands.items():
        if kinds[key] != "Map":
            broadcast[key] = operand.unsqueeze(-1 if kinds[key] == "Channel" else 1)
        elif key != "x":  # not flatten, which batched gradients lack
            broadcast[key] = _widen(operand, x).reshape(broadcast["x"].size())
    results = formula(**broadcast, **keywords(flags))
    if "out" in results:
        results["out"] = results["out"].reshape(x.size()).to(x.dtype)
    return results
