"""A norm as a scale and shift for the passes to apply, from moments that they have already taken."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plain import is_plain, original_name
from ..kernels.reference import wide_dtype
from .activation import Activation, activation_of, is_idle

_NN, _TIMM = "torch.nn.modules", "timm.layers"
# How each class normalises, and the axes that it takes; 0 for any number. Those named `Act` end in an activation.
KINDS: dict[str, tuple[str, int]] = {
    **{f"{_NN}.batchnorm.BatchNorm{dims}d": ("batch", dims + 2) for dims in (1, 2, 3)},
    **{f"{_NN}.instancenorm.InstanceNorm{dims}d": ("instance", dims + 2) for dims in (1, 2, 3)},
    f"{_NN}.normalization.GroupNorm": ("group", 0),
    f"{_TIMM}.norm.GroupNorm": ("group", 0),
    f"{_TIMM}.norm.GroupNorm1": ("group", 0),
    f"{_TIMM}.norm_act.BatchNormAct2d": ("batch", 4),
    f"{_TIMM}.norm_act.FrozenBatchNormAct2d": ("frozen", 4),
    f"{_TIMM}.norm_act.GroupNormAct": ("group", 0),
    f"{_TIMM}.norm_act.GroupNorm1Act": ("group", 0),
    "torchvision.ops.misc.FrozenBatchNorm2d": ("frozen", 4),
}
_SAMPLED = 16  # pixels that a centre is taken from


class Running(NamedTuple):
    mean: Tensor
    variance: Tensor
    batches: Tensor | None = None
    momentum: float | None = None


class Norm(NamedTuple):
    """One that `measures` x also updates its `running` statistics. Any other reads them."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    measures: bool
    running: Running | None = None
    groups: int = 0  # of channels, each measured in each sample; 0 measures each channel over the batch


def is_fusable(module: Any) -> bool:
    """Whether it is a plain norm, and any layers that it ends in, as timm's do, are idle or a known activation."""
    name, ends = is_plain(module), module._modules
    if name not in KINDS or "Act" not in name:
        return name in KINDS
    return is_idle(ends.get("drop")) and (is_idle(ends.get("act")) or ending_of(module) is not None)


def ending_of(module: Any) -> Activation | None:
    return activation_of(module._modules.get("act"))


def norm_of(module: Any, x: Tensor) -> Norm | None:
    """What a plain module does to x before any activation. None if it would raise, or give another dtype."""
    how, axes = KINDS.get(original_name(type(module)), ("", -1))
    if x.ndim < 3 or axes not in (0, x.ndim):
        return None
    norm = (_group_norm if how == "group" else _frozen_norm if how == "frozen" else _tracking_norm)(module, x, how)
    if norm is None:
        return None
    vectors = [norm.weight, norm.bias, *(() if norm.running is None else norm.running[:2])]
    fits = all(vector is None or vector.shape == x.shape[1:2] for vector in vectors)
    measured = x.numel() // (x.size(0) * norm.groups or x.size(1))
    return norm if fits and (measured > 1 or not norm.measures) else None


def _group_norm(module: Any, x: Tensor, how: str) -> Norm | None:
    widens = x.is_cuda and x.itemsize == 2 and torch.is_autocast_enabled("cuda")
    if widens or getattr(module, "_fast_norm", False) or x.size(1) % module.num_groups:
        return None
    return Norm(module.weight, module.bias, module.eps, True, groups=module.num_groups)


def _frozen_norm(module: Any, x: Tensor, how: str) -> Norm | None:
    running = Running(module.running_mean, module.running_var)
    return Norm(module.weight, module.bias, module.eps, False, running) if x.dtype is module.weight.dtype else None


def _tracking_norm(module: Any, x: Tensor, how: str) -> Norm | None:
    affine, mean, variance = (module.weight, module.bias, module.eps), module.running_mean, module.running_var
    if module.num_features != x.size(1):
        return None
    if how == "instance" and mean is None:
        return None if module.track_running_stats else Norm(*affine, True, groups=x.size(1))
    if how == "instance" and (module.training or not module.track_running_stats):
        return None  # it updates running statistics in a way of its own
    if mean is not None and not module.training:
        return Norm(*affine, False, Running(mean, variance))
    tracks = module.training and module.track_running_stats and mean is not None
    return Norm(*affine, True, Running(mean, variance, module.num_batches_tracked, module.momentum) if tracks else None)


def _averaged(norm: Norm, values: Tensor) -> Tensor:
    """`[N, C]` over all that is measured together."""
    if not norm.groups:
        return values.mean(0)
    if norm.groups == values.size(1):
        return values
    grouped = values.unflatten(1, (norm.groups, -1))
    return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)


def centre_of(norm: Norm, x: Tensor) -> Tensor:
    """A constant near each mean. Moments about zero lose everything at mean 1000, deviation 1."""
    pixels, dtype = x.detach().flatten(2), wide_dtype(x.dtype)
    if not norm.measures:
        assert norm.running is not None
        return norm.running.mean.to(dtype, copy=True)  # training may change it
    if not norm.groups:
        return pixels[:4, :, :_SAMPLED].mean((0, 2), dtype=dtype)
    step = pixels.size(2) // (_SAMPLED + 1) + 1  # all over the map, as one image's corner may be far from the rest
    return _averaged(norm, pixels[:, :, ::step].mean(2, dtype=dtype))


def fold(norm: Norm, x: Tensor, centre: Tensor, moments: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """`scale` and `shift` with `norm(x) == scale * (x - centre) + shift`. Updates the running statistics."""
    dtype = centre.dtype
    if norm.measures:
        offset = _averaged(norm, moments["mean"])
        variance = torch.addcmul(_averaged(norm, moments["square"]), offset, offset, value=-1)
        if norm.running is not None:
            _track(norm.running, centre + offset.detach(), variance.detach(), x.numel() // x.size(1))
    else:
        assert norm.running is not None
        offset, variance = None, norm.running.variance.to(dtype)
    scale = (variance + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight.to(dtype)
    shift = torch.zeros_like(centre) if norm.bias is None else norm.bias.to(dtype)
    return scale, shift if offset is None else torch.addcmul(shift, scale, offset, value=-1)


def _track(running: Running, mean: Tensor, variance: Tensor, count: int) -> None:
    batches = running.batches
    if batches is not None:
        batches.add_(1)
    rate: Any = running.momentum
    if rate is None:
        rate = 0.0 if batches is None else 1 / batches.to(mean.dtype)
    for old, value in ((running.mean, mean), (running.variance, variance * (count / (count - 1)))):
        # Through .data, as BatchNorm leaves the version alone: a pending backward may have saved these buffers.
        target = old if torch.compiler.is_compiling() else old.data
        if old.dtype == value.dtype:
            target.lerp_(value, rate)
        else:
            target.copy_(old.to(value.dtype).lerp(value, rate))
