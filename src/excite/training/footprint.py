"""How large a model is."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from .._sizes import Shape
from ..surgery.examples import undisturbed


class Footprint(NamedTuple):
    parameters: int
    flops: int  # of convolutions and linear layers on one image, a multiply-add counting as two


def footprint(model: nn.Module, shape: Shape) -> Footprint:
    with undisturbed(model), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, *shape))
    return Footprint(sum(p.numel() for p in model.parameters()), counter.get_total_flops())


def output_sizes(model: nn.Module, shape: Shape) -> list[int]:
    """The elements that each call of a layer returns for one image. Training keeps about that many."""
    sizes = []

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        sizes.append(output.numel() if isinstance(output, torch.Tensor) else 0)

    layers = [module for module in model.modules() if not module._modules and type(module) is not nn.Identity]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    try:
        with undisturbed(model):
            model(torch.zeros(1, 3, *shape))
    finally:
        for hook in hooks:
            hook.remove()
    return sizes
