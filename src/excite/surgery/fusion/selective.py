"""timm's selective-kernel unit on Excite's kernels. It has convolutions of its own, so no trace takes it for a gate."""

import functools
from typing import Any

from torch import Tensor, nn

from ... import ops
from ..._plain import is_plain, original_name
from ...layers.base import Attention, Projection, normalise
from ...layers.sk import selection
from ...ops.activation import RELU, activation_of
from ..subclass import base_of

NAME = "timm.layers.selective_kernel.SelectiveKernel"


def _is_projection(conv: Any) -> bool:
    """Whether a convolution is a linear layer on a map of one pixel."""
    return bool(is_plain(conv, nn.Conv2d)) and (conv.kernel_size, conv.padding, conv.groups) == ((1, 1), (0, 0), 1)


def is_intact(unit: Any) -> bool:
    """Whether it still computes its formula: nothing in its selector is hooked, patched, wrapped or resized."""
    selector = unit._modules.get("attn")
    if not (original_name(base_of(unit)) and is_plain(selector, f"{NAME}Attn")):
        return False
    parts = selector._modules
    is_pointwise = activation_of(parts.get("act")) is not None and not parts["act"]._parameters
    is_linear = _is_projection(parts.get("fc_reduce")) and _is_projection(parts.get("fc_select"))
    return is_pointwise and is_linear and bool(is_plain(parts.get("bn"), nn.BatchNorm2d))


def _on_pixel(norm: nn.Module, x: Tensor) -> Tensor:
    return normalise(norm, x[:, :, None, None]).flatten(1)


def _weights(reduce: Projection, norm: nn.Module, activation: nn.Module, select: Projection, mean: Tensor) -> Tensor:
    return selection(mean, reduce, functools.partial(_on_pixel, norm), activation, select)


def _ends_in_relu(path: Any) -> bool:
    """Whether it is timm's convolution, norm and ReLU, and no more."""
    if not is_plain(path, "timm.layers.conv_bn_act.ConvNormAct") or getattr(path, "aa", None) is not None:
        return False
    norm = path._modules.get("bn")
    is_known = "conv" in path._modules and is_plain(norm, "timm.layers.norm_act.BatchNormAct2d")
    return bool(is_known) and activation_of(norm._modules.get("act")) is RELU


def _mix(unit: Any, x: Tensor) -> Tensor:
    selector, paths = unit.attn, list(unit.paths)
    width = unit.in_channels // len(paths)
    inputs = [x.narrow(1, m * width, width) if unit.split_input else x for m in range(len(paths))]
    reduce, select = (Projection(conv.weight, conv.bias) for conv in (selector.fc_reduce, selector.fc_select))
    weigh = Attention.noted(unit, "branch", functools.partial(_weights, reduce, selector.bn, selector.act, select))
    if all(map(_ends_in_relu, paths)):
        branches = [(ops.call_dilated(path.conv, part), path.bn) for path, part in zip(paths, inputs, strict=True)]
        return ops.select(branches, weigh, rectify=True)
    return ops.select([(path(part), None) for path, part in zip(paths, inputs, strict=True)], weigh, rectify=False)


def methods(base: Any) -> dict[str, Any]:
    @functools.wraps(base.forward)
    def forward(self: Any, x: Tensor) -> Tensor:
        is_wanted = ops.use_kernels(x) or (self.recorder is not None and type(x) is Tensor)
        return _mix(self, x) if is_wanted and x.ndim == 4 and is_intact(self) else base.forward(self, x)

    return {"forward": forward, "excite_is_factor": False, "recorder": None}
