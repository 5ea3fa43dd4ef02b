"""The blocks of timm's EfficientNets and MobileNets, whose BatchNorms and activations fuse with their SE."""

import functools
from typing import Any

from torch import Tensor, nn

from .. import ops
from . import residual
from .foreign import is_fused
from .views import view_class_of, with_children

# The norms that end in an activation. The last is followed by `aa`, then by `se`.
NORMS = {
    "timm.models._efficientnet_blocks.DepthwiseSeparableConv": ("bn1",),
    "timm.models._efficientnet_blocks.InvertedResidual": ("bn1", "bn2"),
}


def _later(x: Tensor) -> Tensor:
    return x


def methods(base: Any) -> dict[str, Any]:
    *alone, gated = NORMS[f"{base.__module__}.{base.__qualname__}"]
    view_class = view_class_of(base)

    @functools.wraps(base.forward)
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        if not ops.use_kernels(x):
            return base.forward(self, x)
        children: dict[str, Any] = dict(self._modules)
        if x.is_cpu or x.numel() >= residual.SMALLEST:
            for name in alone:
                children[name] = functools.partial(ops.attend, norm=children[name])
        gate = children["se"]
        if is_fused(gate) and ops.is_bypassable(gate) and ops.is_plain(children["aa"], nn.Identity):
            children["se"] = functools.partial(gate.attend, norm=children[gated])
            children[gated] = children["aa"] = _later
        return base.forward(with_children(self, view_class, children), x)

    return {"forward": forward}
