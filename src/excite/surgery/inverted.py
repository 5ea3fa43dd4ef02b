"""One `forward` for the blocks of timm's EfficientNets and MobileNets, whose norms fuse with their SE and their add."""

import functools
from typing import Any

from torch import Tensor, nn

from .. import ops
from .foreign import is_fused
from .residual import SMALLEST, is_idle
from .subclass import qualified_name, reads_only

# Each convolution with its norm. `aa` and `se` come before the last.
_UNITS = {
    "timm.models._efficientnet_blocks.DepthwiseSeparableConv": (("conv_dw", "bn1"), ("conv_pw", "bn2")),
    "timm.models._efficientnet_blocks.InvertedResidual": (("conv_pw", "bn1"), ("conv_dw", "bn2"), ("conv_pwl", "bn3")),
}
_OTHERS = ("conv_s2d", "bn_s2d", "aa", "se", "has_skip", "drop_path")


def is_known(block: nn.Module) -> bool:
    units = _UNITS.get(qualified_name(block))
    return units is not None and reads_only(block, {*_OTHERS, *(name for unit in units for name in unit)})


def _unit(block: Any, conv: str, norm: str, gate: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    children = block._modules
    is_unseen = ops.hides_output(children[conv])
    y = children[conv](x)
    if residual is not None and (residual.shape != y.shape or residual.dtype is not y.dtype):
        return children[norm](y) + residual
    if gate is None and not ops.is_large(y, SMALLEST):
        return ops.attend(children[norm](y), residual=residual)
    return ops.attend_in(block, norm, gate, y, residual, False, is_unseen)


def methods(base: Any) -> dict[str, Any]:
    *alone, gated, last = _UNITS[f"{base.__module__}.{base.__qualname__}"]

    @functools.wraps(base.forward)
    def forward(self: Any, x: Tensor) -> Tensor:
        children, y = self._modules, x
        gate = children["se"] if is_fused(children["se"]) else None
        is_direct = ops.is_plain(children["se"], nn.Identity) if gate is None else ops.is_bypassable(gate)
        is_direct = is_direct and ops.is_plain(children["aa"], nn.Identity)
        if not (is_direct and ops.use_kernels(x)) or self.conv_s2d is not None:
            return base.forward(self, x)
        for unit in alone:
            y = _unit(self, *unit, None, y)
        y = _unit(self, *gated, gate, y)
        if self.has_skip and not is_idle(children["drop_path"]):
            return children["drop_path"](_unit(self, *last, None, y)) + x
        return _unit(self, *last, None, y, x if self.has_skip else None)

    return {"forward": forward}
