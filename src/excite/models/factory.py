"""`create_model`: a timm backbone plus `attach`."""

from typing import Any

import torch
from torch import nn

from ..layers.base import Start, check_positive
from ..surgery import attach
from ..surgery.finding.planning import AllGated
from ..surgery.fusion.containers import join
from .backbones import SMALL_IMAGE, Architecture, build


def create_model(
    name: str,
    attention: str | None = None,
    num_classes: int = 1000,
    pretrained: bool = False,
    image_size: int = 224,
    *,
    in_channels: int = 3,
    start: Start | None = None,
    **options: Any,
) -> nn.Module:
    """Build a classifier with attention.

    Args:
        name: Any convolutional timm model, or a CIFAR ResNet: `resnet8`, `resnet20`, `resnet56`, `resnet110`.
        attention: `"se"`, `"cbam"`, `"sk"`, `"gct"`, `"eca"`, or None or `"none"`.
        pretrained: Load timm's weights.
        image_size: Up to 64, a model without pretrained weights gets a stem that keeps the image's size.
        start: `"paper"` gives the published network. By default the gates start as the identity, which learns sooner;
            only SK from scratch is the paper's.
        options: For `attach`, such as `placement="post"` or `reduction=8`.

    Under one seed, the backbone starts with the same weights whatever the attention.
    """
    check_positive(image_size=image_size, in_channels=in_channels)
    if attention in (None, "none") and options:
        raise ValueError(f"{next(iter(options))!r} is an option for the gates, but there is no attention")
    model = build(
        Architecture(name, num_classes, in_channels, image_size, image_size <= SMALL_IMAGE and not pretrained),
        pretrained,
    )
    if attention is not None and attention != "none":
        options["start"] = start or ("paper" if attention == "sk" and not pretrained else "identity")
        side = max(image_size, 32)  # stages are told apart by the size of their maps
        example = torch.zeros(1, in_channels, side, side).add_(torch.linspace(-1, 1, side))
        try:
            attach(model, attention, example, **options)
        except AllGated:  # such as EfficientNet: the name asks for attention on top of its own
            attach(model, attention, example, **options, sites="*")
    join(model)
    return model
