"""What users run today: timm's layers and networks, and GCT as its plain formula."""

from typing import Any

import timm
import torch
from timm.layers import SelectiveKernel, SEModule
from timm.layers.cbam import CbamModule
from torch import Tensor, nn

from ..layers import GCT


class PlainGCT(GCT):
    def forward(self, x: Tensor) -> Tensor:
        embedding = (x.square().sum((2, 3), keepdim=True) + self.eps).sqrt() * self.alpha.view(-1, 1, 1)
        factor = self.gamma.view(-1, 1, 1) / (embedding.square().mean(1, keepdim=True) + self.eps).sqrt()
        return x * (1 + torch.tanh(embedding * factor + self.beta.view(-1, 1, 1))).to(x.dtype)


class _Pick(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, maps: tuple[Tensor, ...]) -> Tensor:
        return maps[self.index]


def layer(kind: str, channels: int) -> nn.Module:
    """SK takes the outputs of its two convolutions as a pair."""
    hidden = max(1, channels // 16)
    if kind == "sk":
        unit = SelectiveKernel(channels, rd_channels=max(hidden, 32), split_input=False)
        for index, path in enumerate(unit.paths):
            path.conv = _Pick(index)
        return unit
    if kind == "gct":
        return PlainGCT(channels)
    return (
        SEModule(channels, rd_channels=hidden)
        if kind == "se"
        else CbamModule(channels, rd_channels=hidden, mlp_bias=True)
    )


def network(name: str, kind: str, classes: int = 1000) -> Any:
    if kind == "sk":
        return timm.create_model("sk" + name, num_classes=classes)
    model = timm.create_model(
        name, num_classes=classes, block_args={"attn_layer": kind} if kind in ("se", "cbam", "eca") else {}
    )
    if kind == "gct":
        for parent in list(model.modules()):
            for key, child in parent.named_children():
                if isinstance(child, nn.Conv2d):
                    setattr(parent, key, nn.Sequential(PlainGCT(child.in_channels), child))
    return model


def as_2d(x: Tensor) -> Tensor:
    """timm's layers take two spatial axes."""
    return x.unsqueeze(2) if x.ndim == 3 else x.flatten(2, -2)


class Tail(nn.Module):
    """The end of a residual block."""

    def __init__(self, norm: nn.Module, gate: nn.Module) -> None:
        super().__init__()
        self.norm, self.gate = norm, gate

    def forward(self, x: Tensor, shortcut: Tensor) -> Tensor:
        y = self.gate(self.norm(x))
        y += shortcut
        return torch.relu_(y)
