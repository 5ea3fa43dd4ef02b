"""BatchNorm as a scale and shift for the passes to apply, from moments that they have already taken."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .backends import is_large
from .plain import is_plain
from .reference import wide_dtype

SMALLEST = 1 << 17  # elements; under `torch.compile` on a GPU, fewer do not pay for the launches of folding

FIRST: dict[type, str] = {nn.ReLU: "relu_first", nn.SiLU: "silu_first", nn.Hardswish: "hardswish_first"}
_RANKS: dict[type, int] = {nn.BatchNorm1d: 3, nn.BatchNorm2d: 4, nn.BatchNorm3d: 5}
TIMM_NORM = "timm.layers.norm_act.BatchNormAct2d"


class Activated(NamedTuple):
    """A norm and the activation after it, to be passed where a norm is."""

    norm: nn.Module
    activation: nn.Module

    def __call__(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(x))


def folded_activation(norm: Any, x: Tensor) -> str | None:
    """The passes' flag for the activation that ends a BatchNorm, as one of timm's may; "" if there is none.

    None unless it is a plain BatchNorm that would accept x. Any other is called, and raises its own errors.
    """
    if type(norm) is Activated:
        is_direct = folded_activation(norm.norm, x) == "" and is_plain(norm.activation)
        return FIRST.get(type(norm.activation)) if is_direct else None
    if not is_plain(norm, *_RANKS, TIMM_NORM):
        return None
    first: str | None = ""
    if type(norm) not in _RANKS:
        drop, activation = norm._modules.get("drop"), norm._modules.get("act")
        if not (is_plain(drop, nn.Identity) and is_plain(activation)):
            return None
        first = "" if type(activation) is nn.Identity else FIRST.get(type(activation))
    fits = _RANKS.get(type(norm), 4) == x.ndim and norm.num_features == x.size(1) < x.numel()
    return first if fits and is_large(x, SMALLEST) else None


def uses_batch(norm: Any) -> bool:
    return norm.training or norm.running_mean is None


def centre_of(norm: Any, x: Tensor) -> Tensor:
    """A constant near each channel's mean. Moments about zero lose everything at mean 1000, deviation 1."""
    if uses_batch(norm):
        return x.detach().flatten(2)[:4, :, :16].mean((0, 2), dtype=wide_dtype(x.dtype))
    return norm.running_mean.to(wide_dtype(x.dtype), copy=True)  # training may change it


def fold(norm: Any, x: Tensor, centre: Tensor, moments: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """`scale` and `shift` `[C]` with `norm(x) == scale * (x - centre) + shift`. Updates the running statistics."""
    dtype = centre.dtype
    if uses_batch(norm):
        offset = moments["mean"].mean(0)
        variance = torch.addcmul(moments["square"].mean(0), offset, offset, value=-1)
        if norm.training and norm.track_running_stats and norm.running_mean is not None:
            _track(norm, centre + offset.detach(), variance.detach(), x.numel() // x.size(1))
    else:
        offset, variance = None, norm.running_var.to(dtype)
    scale = (variance + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight.to(dtype)
    shift = torch.zeros_like(centre) if norm.bias is None else norm.bias.to(dtype)
    return scale, shift if offset is None else torch.addcmul(shift, scale, offset, value=-1)


def _track(norm: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    batches = norm.num_batches_tracked
    if batches is not None:
        batches.add_(1)
    rate = norm.momentum if norm.momentum is not None else 0.0 if batches is None else 1 / batches.to(mean.dtype)
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance * (count / (count - 1)))):
        # Through .data, as BatchNorm leaves the version alone: a pending backward may have saved these buffers.
        target = running if torch.compiler.is_compiling() else running.data
        if running.dtype == value.dtype:
            target.lerp_(value, rate)
        else:
            target.copy_(running.to(value.dtype).lerp(value, rate))
