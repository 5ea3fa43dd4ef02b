"""What a recipe changes in a model's initial weights."""

from torch import nn

from ..layers.base import parts_of_gates
from .optimisers import head_of, norms_of


def open_branches(model: nn.Module) -> None:
    """A branch whose last norm starts at zero learns late. These scales give all branches together a variance of 1."""
    in_gates = parts_of_gates(model)
    closed = [norm for norm in norms_of(model) if norm not in in_gates and norm.affine and not norm.weight.any()]
    for norm in closed:
        nn.init.constant_(norm.weight, len(closed) ** -0.5)


def zero_head(model: nn.Module) -> None:
    for head in head_of(model):
        layers = [layer for layer in head.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        for parameter in layers[-1].parameters():
            nn.init.zeros_(parameter)
