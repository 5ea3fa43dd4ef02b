"""Small changed models, each with a twin of the same names and weights in which nothing of Excite's runs."""

import copy
import functools

import handwritten
import torch
import torchvision
from parity import KINDS, shake
from timm.layers import EffectiveSEModule, SelectiveKernel, SEModule, cbam
from timm.models import _efficientnet_blocks as timm_blocks
from timm.models import resnet as timm_resnet
from torch import nn
from torchvision.models import efficientnet, mobilenetv3

import excite
from excite.layers import Attention, SKBranches


def over_space(gate):
    return gate[:, :, None, None]


class Excitation(nn.Module):
    def forward(self, x):
        pooled = [x.mean((2, 3)) if name == "mean" else x.amax((2, 3)) for name in self.statistics]
        return x * over_space(sum(self.fc2(self.fc1(z).relu()) for z in pooled).sigmoid() * self.gain)


class Spatial(nn.Module):
    def forward(self, x):
        return x * self.bn(self.conv(torch.stack([x.mean(1), x.amax(1)], 1))).sigmoid() * self.gain


class CBAM(nn.Module):
    def forward(self, x):
        return self.spatial(self.channel(x))


class ECA(nn.Module):
    def forward(self, x):
        return x * over_space(self.conv(x.mean((2, 3))[:, None])[:, 0].sigmoid() * self.gain)


class GCT(nn.Module):
    def forward(self, x):
        embedding = (x.square().sum((2, 3)) + self.eps).sqrt() * self.alpha
        norm = self.gamma / (embedding.square().mean(1, keepdim=True) + self.eps).sqrt()
        return x * over_space(1 + (embedding * norm + self.beta).tanh())


class Branches(nn.Module):
    def forward(self, first, x):
        second = self.convs[0](x)
        maps = torch.stack([first, second] if self.identity else [first.relu(), self.norms[0](second).relu()], 1)
        logits = self.select(self.bn(self.reduce(maps.sum(1).mean((2, 3)))).relu())
        return (maps * logits.view(len(x), 2, -1, 1, 1).softmax(1) * self.gain).sum(1)


class SKConv(nn.Module):
    def forward(self, x):
        return self.branches(self.bn(self.conv(x)), x).relu()


PLAIN = {
    excite.SE: Excitation,
    excite.ChannelAttention: Excitation,
    excite.SpatialAttention: Spatial,
    excite.CBAM: CBAM,
    excite.ECA: ECA,
    excite.GCT: GCT,
    excite.SKConv: SKConv,
    SKBranches: Branches,
}


class Hosting(nn.Module):
    """Finds the gates that `attach` has added by their names."""

    def gated(self, name, x, source=None):
        """A child between its gates. `source` is the input of the convolution before it."""
        children = self._modules
        y = children[name](children[f"gct_{name}"](x) if f"gct_{name}" in children else x)
        for kind in KINDS:
            if f"{name}_{kind}" in children:
                y = children[f"{name}_{kind}"](*((y, source) if kind == "sk" else (y,)))
        return y


class Residual(Hosting):
    def forward(self, x):
        first, last = ("relu", "relu") if "relu" in self._modules else ("act1", "act2")
        y = self.gated("bn1", self.gated("conv1", x), x)
        for name in ("drop_block", first, "aa"):
            y = self._modules[name](y) if name in self._modules else y
        y = self.gated("bn2", self.gated("conv2", y))
        shortcut = x if self.downsample is None else self.downsample(x)
        return self._modules[last](y.add_(shortcut) if self.adds_in_place else y + shortcut)


class Own(nn.Module):
    """A block of a user's."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.relu = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
        self.conv2, self.bn2, self.downsample = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), None

    def forward(self, x):
        return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))) + x)


def projection():
    return nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))


HOSTS = {
    "torchvision": lambda: torchvision.models.resnet.BasicBlock(8, 8, downsample=projection()),
    "timm": lambda: timm_resnet.BasicBlock(8, 8),
    "own": Own,
}


class Shaped(nn.Module):
    """Other norms and activations, with the add last and with the activation last, and a flow that can change."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 1) for _ in range(3))
        self.first, self.second = nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)
        self.third, self.act, self.leaky = nn.BatchNorm2d(8), nn.SiLU(), nn.PReLU(8)
        self.channel, self.spatial, self.eca = handwritten.Factors(8), handwritten.PixelFactors(), handwritten.ECA()
        self.is_read_twice = False

    def forward(self, x):
        x = x + self.eca(self.act(self.first(self.convs[0](x))))
        y = self.second(self.convs[1](x))
        if self.is_read_twice:
            x = x * y.sigmoid()
        y = self.third(self.convs[2](nn.functional.gelu(y) if self.training else self.act(y)))
        y = self.channel(y) * y
        y = y * self.spatial(y)
        return self.leaky(y + x)


FUSABLE = {
    "shaped": Shaped,
    "handwritten se": lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), handwritten.SE(8), nn.ReLU()),
    "handwritten cbam": lambda: nn.Sequential(nn.BatchNorm2d(8), nn.Hardswish(), handwritten.CBAM(8)),
    "se": lambda: SEModule(8, add_maxpool=True, norm_layer=nn.BatchNorm2d),
    "effective se": lambda: EffectiveSEModule(8),
    "cbam": lambda: cbam.CbamModule(8, 0.5),
    "sk": lambda: SelectiveKernel(8, rd_channels=4),
    "basic": lambda: timm_resnet.BasicBlock(8, 8, downsample=projection(), attn_layer="se"),
    "bottleneck": lambda: timm_resnet.Bottleneck(8, 2, attn_layer=functools.partial(cbam.CbamModule, rd_ratio=0.5)),
    "separable": lambda: timm_blocks.DepthwiseSeparableConv(8, 8, se_layer=timm_blocks.SqueezeExcite),
    "inverted": lambda: timm_blocks.InvertedResidual(8, 8, act_layer=nn.SiLU, se_layer=timm_blocks.SqueezeExcite),
    "mbconv": lambda: efficientnet.MBConv(efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1), 0.0, nn.BatchNorm2d),
    "mobilenet": lambda: mobilenetv3.InvertedResidual(
        mobilenetv3.InvertedResidualConfig(8, 3, 16, 8, True, "HS", 1, 1, 1.0), nn.BatchNorm2d
    ),
}


def _fused(make):
    model = _prepared(nn.Sequential(make()))
    twin = copy.deepcopy(model)
    assert not excite.fuse(model).skipped
    return model, twin


def _attached(make, kind, start):
    model = nn.Sequential(make())
    excite.attach(model, kind, torch.randn(2, 8, 6, 6), start=start, **OPTIONS.get(kind, {}))
    twin = _in_plain_pytorch(_prepared(model))
    twin[0].__class__, twin[0].adds_in_place = Residual, make is not Own
    return model, twin


def _alone(make):
    return (model := _prepared(nn.Sequential(make()))), _in_plain_pytorch(model)


def _prepared(model):
    for module in model.modules():
        if hasattr(module, "inplace"):  # PyTorch refuses a backward hook on a map that is then changed in place
            module.inplace = False
    return shake(model).double()


def _in_plain_pytorch(model):
    twin = copy.deepcopy(model)
    for module in list(twin.modules()):
        module.__class__ = PLAIN[type(module)] if isinstance(module, Attention) else type(module)
    return twin


OPTIONS = {"se": {"reduction": 2}, "cbam": {"reduction": 2, "kernel_size": 3}, "sk": {"min_hidden": 4}}
MODELS = {
    **{f"fused {name}": functools.partial(_fused, make) for name, make in FUSABLE.items()},
    **{
        f"{kind} in {name}": functools.partial(_attached, make, kind, "identity" if name == "timm" else "paper")
        for name, make in HOSTS.items()
        for kind in KINDS
    },
    "lone sk": functools.partial(_alone, lambda: excite.SKConv(8, 8, 2, min_hidden=4)),
    "lone cbam": functools.partial(_alone, lambda: excite.CBAM(8, 2)),
}


def build(name):
    """The changed model and its twin, in float64, for maps of 8 channels."""
    return MODELS[name]()
