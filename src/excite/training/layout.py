"""The memory layout that a model trains in: channels last, which is faster, unless PyTorch gets it wrong."""

import torch
from torch import nn

from ..layers.base import parts_of_gates
from ..ops.dilated import breaks_in_16_bits
from .recipes import Precision

_VECTOR = 16  # channels that oneDNN takes at a time


def training_layout(model: nn.Module, device: torch.device, precision: Precision = "float32") -> torch.memory_format:
    if device.type == "mps" and torch.__version__ < "2.14":  # BatchNorm's gradient crashes or is wrong
        return torch.contiguous_format
    if device.type == "cpu" and any(map(_is_narrow_and_strided, model.modules())):
        return torch.contiguous_format
    backbone = set(model.modules()) - parts_of_gates(model)  # SK's own branches go around this fault themselves
    if device.type == "cpu" and precision != "float32" and any(map(breaks_in_16_bits, backbone)):
        return torch.contiguous_format
    return torch.channels_last


def _is_narrow_and_strided(module: nn.Module) -> bool:
    """With channels last, the backward pass of such a 1×1 convolution writes outside its memory. RepVGG has one."""
    if not isinstance(module, nn.Conv2d):
        return False
    return max(module.kernel_size) == 1 < max(module.stride) and module.in_channels // module.groups < _VECTOR
