"""Fusing all the BatchNorm and ReLU pairs of a ResNet, the stem's too, whether or not it has gates."""

import functools
from typing import Any

from torch import Tensor, nn

from .. import ops
from . import residual
from .subclass import base_of, convert, qualified_name
from .views import view_class_of, with_children


def speed_up(model: nn.Module) -> None:
    for module in model.modules():
        if base_of(module) is type(module):
            if residual.layout_of(module):
                convert(module, residual.methods)
            elif qualified_name(module) == "timm.models.resnet.ResNet":
                convert(module, methods)


def _done(x: Tensor) -> Tensor:
    return x


def methods(base: Any) -> dict[str, Any]:
    view_class, original = view_class_of(base), base.forward_features

    @functools.wraps(base.forward_features)
    def forward_features(self: nn.Module, x: Tensor) -> Tensor:
        children = self._modules
        is_direct = base.forward_features is original and ops.is_plain(children.get("act1"), nn.ReLU)
        is_direct = is_direct and (norm := children.get("bn1")) is not None and not ops.is_hooked(norm)
        if not (is_direct and ops.use_kernels(x) and ops.is_large(x, residual.SMALLEST)):
            return base.forward_features(self, x)
        stem = {"bn1": functools.partial(ops.attend_in, self, "bn1", None, relu=True), "act1": _done}
        return base.forward_features(with_children(self, view_class, children | stem), x)

    return {"forward_features": forward_features}
