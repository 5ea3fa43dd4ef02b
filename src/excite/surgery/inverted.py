"""The blocks of EfficientNets and MobileNets, with their norms, activations, SE and add fused."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import ops
from .foreign import is_fused
from .residual import SMALLEST, is_as_written, is_idle
from .subclass import qualified_name, reads_only

# Each convolution with its norm, which ends in the activation. `aa` and `se` come before the last.
_TIMM = {
    "timm.models._efficientnet_blocks.DepthwiseSeparableConv": (("conv_dw", "bn1"), ("conv_pw", "bn2")),
    "timm.models._efficientnet_blocks.InvertedResidual": (("conv_pw", "bn1"), ("conv_dw", "bn2"), ("conv_pwl", "bn3")),
}
_TIMM_OTHERS = ("conv_s2d", "bn_s2d", "aa", "se", "has_skip", "drop_path")
_TORCHVISION = {
    "torchvision.models.efficientnet.MBConv": {"block", "use_res_connect", "stochastic_depth"},
    "torchvision.models.mobilenetv3.InvertedResidual": {"block", "use_res_connect"},
}


def is_known(block: nn.Module) -> bool:
    if units := _TIMM.get(qualified_name(block)):
        return reads_only(block, {*_TIMM_OTHERS, *(name for unit in units for name in unit)})
    return qualified_name(block) in _TORCHVISION and reads_only(block, _TORCHVISION[qualified_name(block)])


def methods(base: Any) -> dict[str, Any]:
    units = _TIMM.get(f"{base.__module__}.{base.__qualname__}")
    return {"forward": functools.wraps(base.forward)(_timm(base, units) if units else _torchvision(base))}


def _unit(
    owner: Any,
    conv: str,
    norm: str,
    gate: Any,
    x: Tensor,
    residual: Tensor | None = None,
    activation: Any = None,
    add: Callable[[Tensor, Tensor], Tensor] = operator.add,
) -> Tensor:
    """`add` is the block's own: in place, it keeps the dtype of the branch."""
    children = owner._modules
    y, is_unseen = ops.call_privately(children[conv], x)
    fits = residual is None or (
        residual.shape == y.shape and residual.dtype is y.dtype and not ops.is_hooked(children[norm])
    )
    if fits and (gate is not None or ops.is_large(y, SMALLEST)):
        return ops.attend_in(owner, norm, gate, y, residual, False, is_unseen, activation)
    y = children[norm](y) if activation is None else activation(children[norm](y))
    return y if residual is None else add(y, residual)


def _joins(gate: Any) -> bool:
    return is_fused(gate) and ops.is_plain(gate)


def _timm(base: Any, units: Any) -> Any:
    *alone, gated, last = units
    names = ("conv_s2d", "aa", "se", "drop_path", *(name for unit in units for name in unit))

    def forward(self: Any, x: Tensor) -> Tensor:
        if not (ops.use_kernels(x) and is_as_written(self, base, names)):
            return base.forward(self, x)
        children, y = self._modules, x
        gate = children["se"] if _joins(children["se"]) else None
        is_direct = gate is not None or ops.is_plain(children["se"], nn.Identity)
        if not (is_direct and ops.is_plain(children["aa"], nn.Identity) and self.conv_s2d is None):
            return base.forward(self, x)
        for conv, norm in alone:
            y = _unit(self, conv, norm, None, y)
        y = _unit(self, gated[0], gated[1], gate, y)
        if self.has_skip and not is_idle(children["drop_path"]):
            return children["drop_path"](_unit(self, last[0], last[1], None, y)) + x
        return _unit(self, last[0], last[1], None, y, x if self.has_skip else None)

    return forward


def _torchvision(base: Any) -> Any:
    from torchvision.ops import Conv2dNormActivation

    def is_unit(part: Any) -> bool:
        return ops.is_plain(part, Conv2dNormActivation) and list(part._modules) in (["0", "1"], ["0", "1", "2"])

    def forward(self: Any, input: Tensor) -> Tensor:
        chain, drop = self._modules.get("block"), self._modules.get("stochastic_depth")
        is_direct = ops.use_kernels(input) and ops.is_plain(chain, nn.Sequential)
        if not (is_direct and is_as_written(self, base, ("stochastic_depth",))):
            return base.forward(self, input)
        parts, y, residual = list(chain._modules.values()), input, input if self.use_res_connect else None
        while parts:
            if not is_unit(part := parts.pop(0)):
                y = part(y)
            elif parts or not is_idle(drop):
                gate = parts.pop(0) if parts and _joins(parts[0]) else None
                y = _unit(part, "0", "1", gate, y, None, part._modules.get("2"))
            else:
                y, residual = _unit(part, "0", "1", None, y, residual, part._modules.get("2"), operator.iadd), None
        return y if residual is None else operator.iadd(y if drop is None else drop(y), residual)

    return forward
