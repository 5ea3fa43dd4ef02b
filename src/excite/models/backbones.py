"""timm's networks, fitted to small images, and the three-stage CIFAR ResNets."""

import difflib
import itertools
import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from .._sizes import Size
from ..pickles import Restorable

MAX_DEPTH = 1202
MAX_CLASSES = 1_000_000
# timm's arguments that say where weights come from. They are no part of an architecture, so no file can set them.
LOADING = frozenset({"checkpoint_path", "cache_dir", "pretrained_cfg", "pretrained_cfg_overlay", "pretrained_strict"})


@dataclass(frozen=True)
class Architecture(Restorable):
    """All that is needed to build a backbone again."""

    name: str
    num_classes: int
    in_channels: int
    image_size: Size
    small_stem: bool
    options: dict[str, Any] | None = None  # for `timm.create_model`


def check_name(name: str, pretrained: bool) -> None:
    import timm

    # With a prefix, timm would fetch the architecture from wherever the name says.
    if not cifar_depth(name) and (":" in name or not timm.is_model(name)):
        near = difflib.get_close_matches(name, [*timm.list_models(), "resnet8", "resnet20", "resnet56", "resnet110"], 3)
        raise ValueError(f"unknown model {name!r}: " + (f"did you mean {', '.join(near)}?" if near else "try resnet18"))
    if "." in name and name not in timm.list_pretrained():
        tagged = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise ValueError(f"unknown weights {name!r}: there are {', '.join(tagged) or 'none for this model'}")
    if pretrained and "." not in name and not timm.is_model_pretrained(name):
        raise ValueError(f"{name} has no pretrained weights: try resnet18")


def build(architecture: Architecture, pretrained: bool = False, **loading: Any) -> nn.Module:
    import timm

    name, classes = architecture.name, architecture.num_classes
    if not 0 <= classes <= MAX_CLASSES:
        raise ValueError(f"num_classes must be from 0 to {MAX_CLASSES:,}, not {classes}")
    check_name(name, pretrained)
    options = architecture.options or {}
    if not LOADING.isdisjoint(options):
        raise ValueError(f"an architecture cannot set {min(LOADING & options.keys())}")
    if depth := cifar_depth(name):
        model = _cifar_resnet(depth, architecture, options | loading)
    else:
        inputs = architecture.in_channels
        model = timm.create_model(
            name, pretrained=pretrained, num_classes=classes, in_chans=inputs, **options, **loading
        )
        if architecture.small_stem:
            _shrink_stem(model)
    model.excite_architecture = architecture  # type: ignore[assignment]
    return model


def cifar_depth(name: str) -> int | None:
    """The depth of a three-stage CIFAR ResNet, if that is what `name` means."""
    import timm

    match = re.fullmatch(r"resnet(\d{1,4})", name)
    depth = int(match[1]) if match and not timm.is_model(name) else 0
    return depth if depth % 6 == 2 and 8 <= depth <= MAX_DEPTH else None


def _cifar_resnet(depth: int, architecture: Architecture, options: dict[str, Any]) -> nn.Module:
    """Depth 6n + 2, widths 16, 32 and 64, and 1×1 projections where the shape changes."""
    from timm.models.resnet import BasicBlock, ResNet

    if unknown := options.keys() - {"drop_rate", "drop_path_rate", "global_pool"}:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    n = depth // 6
    model: Any = ResNet(BasicBlock, (n, n, n), architecture.num_classes, channels=(16, 32, 64), **options)  # type: ignore[arg-type]
    model.conv1 = nn.Conv2d(architecture.in_channels, 16, 3, padding=1, bias=False)
    model.bn1, model.maxpool = nn.BatchNorm2d(16), nn.Identity()
    model.layer1 = nn.Sequential(*(BasicBlock(16, 16, drop_path=block.drop_path) for block in model.layer1))
    model.layer4 = nn.Sequential()  # timm's forward has four stages
    model.init_weights()
    return model


def _shrink_stem(model: Any) -> None:
    """Stride 1 where the image enters. A ResNet also gets a 3×3 convolution there, and loses its first pooling."""
    from timm.models.resnet import ResNet

    if issubclass(type(model), ResNet):
        model.maxpool = nn.Identity()
        if isinstance(model.conv1, nn.Conv2d):
            model.conv1 = nn.Conv2d(model.conv1.in_channels, model.conv1.out_channels, 3, padding=1, bias=False)
            nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    convs = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    for conv in itertools.takewhile(lambda conv: conv.in_channels == convs[0].in_channels, convs):  # RepVGG has two
        if conv.stride == conv.kernel_size == (4, 4):  # ConvNeXt's patches
            conv.padding = (2, 2)
        if max(conv.stride) <= 4:
            conv.stride = (1, 1)
