"""`create_model`: a timm backbone plus `attach`."""

from typing import Any

import torch
from torch import nn

from .._sizes import Size, briefly, is_small, shape_of
from ..layers.base import Start, check_positive
from ..layers.kinds import Kind, check_options, name_of, options_of
from ..surgery import attach
from ..surgery.finding.planning import AllGated
from ..surgery.fusion.containers import join
from .backbones import LOADING, Architecture, build


def create_model(
    name: str,
    attention: Kind | None = None,
    num_classes: int = 1000,
    pretrained: bool = False,
    image_size: Size = 224,
    *,
    in_channels: int = 3,
    start: Start | None = None,
    **options: Any,
) -> nn.Module:
    """Build a classifier with attention. Under one seed, its backbone has the same weights whatever the attention.

    Args:
        name: Any convolutional timm model, or a CIFAR ResNet: `resnet8`, `resnet20`, `resnet56`, `resnet110`.
        attention: A kind, as for `attach`; or None or `"none"`.
        num_classes: The number of logits.
        pretrained: Load timm's weights.
        image_size: A side, or a height and a width. Up to 64×64 pixels, a model without pretrained weights gets a stem
            that keeps the image's size.
        in_channels: Of the image.
        start: `"paper"` gives the published network. By default the gates start as the identity, which learns sooner;
            only SK from scratch is the paper's.
        options: For `attach` and the gate, such as `placement="post"` or `reduction=8`. Any other goes to timm, such
            as `drop_path_rate=0.1`.

    Example:
        >>> model = excite.create_model("resnet20", "se", num_classes=100, image_size=32, reduction=4)
    """
    in_channels = options.pop("in_chans", in_channels)
    attention = None if attention is None or attention == "none" else name_of(attention)
    check_positive(in_channels=in_channels)
    for_gates = {key: options.pop(key) for key in options_of(attention) & options.keys()}
    loading = {key: options.pop(key) for key in LOADING & options.keys()}
    small_stem = is_small(image_size) and not pretrained
    architecture = Architecture(name, num_classes, in_channels, briefly(image_size), small_stem, options or None)
    try:
        model = build(architecture, pretrained, **loading)
    except TypeError as error:
        if "unexpected keyword" in str(error):
            check_options(attention, [key for key in options if repr(key) in str(error)], f", nor has {name}")
        raise
    start = start or ("paper" if attention == "sk" and not pretrained else "identity")
    return complete(model, attention, start=start, **for_gates)


def complete(backbone: Any, attention: str | None, **options: Any) -> nn.Module:
    """Give a model from `build` its gates, and fuse it."""
    if attention is not None:
        architecture = backbone.excite_architecture
        height, width = (max(side, 32) for side in shape_of(architecture.image_size))  # stages differ in their size
        example = torch.zeros(1, architecture.in_channels, height, width).add_(torch.linspace(-1, 1, width))
        try:
            attach(backbone, attention, example, **options)
        except AllGated:  # such as EfficientNet: the name asks for attention on top of its own
            attach(backbone, attention, example, **options, sites="*")
    join(backbone)
    return backbone
