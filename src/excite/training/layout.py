"""The memory layout that a model trains in."""

import torch
from torch import nn


def training_layout(model: nn.Module, device: torch.device) -> torch.memory_format:
    return torch.channels_last
