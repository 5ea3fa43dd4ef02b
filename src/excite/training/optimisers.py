"""Which optimiser moves each parameter, and how fast."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import Attention
from ..layers.base import parts_of_gates
from ..surgery import param_groups
from ..surgery.finding.graph import Graph
from .muon import Muon
from .recipes import Recipe

_USUAL_WEIGHT = 0.1  # the root mean square of weights that get the recipe's rate as it stands


def head_of(model: Any) -> list[nn.Module]:
    head = model.get_classifier()
    return list(head) if isinstance(head, tuple) else [head]


def gates_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, Attention)]


def norms_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def make_optimisers(model: nn.Module, recipe: Recipe, example: Tensor) -> list[torch.optim.Optimizer]:
    """Each group has a `pace`: its learning rate over the recipe's."""
    filters = _normalised_filters(model, example) if recipe.optimiser == "muon" else {}
    in_gates = (p for gate in gates_of(model) for p in gate.parameters() if p.ndim == 2 and p.requires_grad)
    matrices = dict.fromkeys(in_gates if recipe.optimiser == "muon" else ())
    paces: dict[Tensor, float] = {
        p: _relative_pace(p) for p in model.parameters() if recipe.relative_rates and p.ndim > 1
    }
    for modules, pace in (
        (norms_of(model), recipe.norm_rate),
        (gates_of(model), recipe.gate_rate),
        (head_of(model), recipe.head_rate),
    ):
        paces |= {parameter: pace for module in modules for parameter in module.parameters()}
    overall = 1.0 if set(norms_of(model)) - parts_of_gates(model) else recipe.unnormalised_rate
    members = defaultdict(list)
    for group in param_groups(model, recipe.weight_decay, decay_all=recipe.decay_all):
        for parameter in group["params"]:
            if parameter not in filters and parameter not in matrices:
                members[group["weight_decay"], overall * paces.get(parameter, 1.0)].append(parameter)
    groups = [{"params": params, "weight_decay": decay, "pace": pace} for (decay, pace), params in members.items()]

    if recipe.optimiser == "adamw":
        return [torch.optim.AdamW(groups, recipe.learning_rate, fused=True)]
    sgd = torch.optim.SGD(groups, recipe.learning_rate, 0.9, nesterov=recipe.optimiser != "sgd", fused=True)
    if recipe.optimiser != "muon":
        return [sgd]
    groups = [
        {"params": list(filters), "pace": recipe.muon_rate, "momentum": 0.7, "decay": None},
        {"params": list(matrices), "pace": recipe.muon_rate / 6, "momentum": 0.9, "decay": 0.05},
    ]
    dtype = torch.bfloat16 if recipe.precision == "bfloat16" else torch.float32
    return [sgd, Muon([group | {"warms_up": False} for group in groups], recipe.learning_rate, dtype)]


def _relative_pace(weight: Tensor) -> float:
    """Adam's steps have one size, however large the weights. This is rounded, so that an optimiser has few groups."""
    size = min(max(float(weight.detach().square().mean().sqrt()) / _USUAL_WEIGHT, 1 / 16), 4)
    return 2 ** (round(2 * math.log2(size)) / 2)


def _normalised_filters(model: nn.Module, example: Tensor) -> dict[Tensor, None]:
    """The weights of the convolutions that only a BatchNorm reads, so that their scale does not matter."""
    convs = [node for node in Graph(model, example).nodes if isinstance(node.call.module, nn.Conv2d)]
    found = (
        node.call.module.weight
        for node in convs
        if node.kind == "conv" and {user.op for user in node.users} == {"batch_norm"}
    )
    return {weight: None for weight in found if isinstance(weight, nn.Parameter) and weight.requires_grad}
