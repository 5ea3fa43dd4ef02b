"""Whole networks: a training step with each mechanism, and what `fuse` wins back."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._timing import Call
from .._trees import tensors_in
from ..models import create_model
from ..surgery import examples, fuse
from . import peers
from .layers import MAPS_MOVED
from .timing import Conditions, Contest, compiled

_BACKBONES = {"se": "resnet50", "cbam": "resnet50", "gct": "resnet50", "sk": "resnext50_32x4d"}
STEP_MOVES = 5  # a kept map is written, read in each direction, and has a gradient that is written and read


def autocast(conditions: Conditions) -> torch.autocast:
    return torch.autocast(conditions.device.type, torch.bfloat16, enabled=conditions.dtype == torch.bfloat16)


def _images(batch: int, conditions: Conditions) -> Tensor:
    return torch.randn(batch, 3, 224, 224, device=conditions.device).contiguous(memory_format=torch.channels_last)


def placed(model: Any, conditions: Conditions, layout: torch.memory_format = torch.channels_last) -> Any:
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):  # timm starts a branch at zero, which a trained one is not
            nn.init.ones_(module.weight)
    return model.to(conditions.device, memory_format=layout)


def training_step(model: nn.Module, x: Tensor, conditions: Conditions, loss_of: Callable[[Any], Tensor]) -> Call:
    optimiser = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9, fused=True)

    def step() -> None:
        with autocast(conditions):
            loss = loss_of(model(x))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def _step(model: nn.Module, x: Tensor, conditions: Conditions) -> Call:
    labels = torch.arange(len(x), device=x.device)
    return training_step(model, x, conditions, lambda logits: F.cross_entropy(logits, labels))


def _bytes_of(output: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(output))


def activation_bytes(model: nn.Module, x: Tensor, conditions: Conditions) -> int:
    """What a forward pass leaves allocated for the backward pass."""
    if x.is_cuda:
        before = torch.cuda.memory_allocated(x.device)
        with autocast(conditions):
            output = model(x)
        return torch.cuda.memory_allocated(x.device) - before - _bytes_of(output)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile,
        autocast(conditions),
    ):
        output = model(x)
    return sum(event.self_cpu_memory_usage for event in profile.events()) - _bytes_of(output)


def networks(conditions: Conditions, kinds: Sequence[str] = tuple(_BACKBONES)) -> Iterator[Contest]:
    x = _images(conditions.batch or 16, conditions)
    for kind in kinds:
        name = _BACKBONES[kind]
        models = {"plain": peers.network(name, "none"), "excite plain": create_model(name)}
        models |= {"eager": peers.network(name, kind), "excite": create_model(name, kind)}
        calls = {key: _step(placed(model, conditions), x, conditions) for key, model in models.items()}
        memory = {key: activation_bytes(model, x, conditions) for key, model in models.items()}
        if conditions.compile:
            torch.compiler.reset()
            calls["compiled"] = _step(compiled(copy.deepcopy(models["eager"])), x, conditions)
        yield Contest(kind, f"{name}, {len(x)}×3×224×224", calls, STEP_MOVES * memory["excite"], memory, rounds=7)


def fused(conditions: Conditions) -> Iterator[Contest]:
    for name in ("efficientnet_b0", "mobilenetv3_large_100"):
        own = placed(timm.create_model(name), conditions)
        models = {"plain": copy.deepcopy(own), "eager": own, "excite": copy.deepcopy(own)}
        for site in (plan := fuse(models["excite"])):
            models["plain"].set_submodule(site.name, nn.Identity())
        x = _images(conditions.batch or 16, conditions)
        maps, weights = _gated_bytes(own, [site.name for site in plan], x[:1])
        steps = {key: _step(model, x, conditions) for key, model in models.items()}
        yield Contest(name, f"training, batch {len(x)}", steps, MAPS_MOVED["se"][1] * maps * len(x), rounds=15)
        calls = {key: inference(model.eval(), x[:1], conditions) for key, model in models.items()}
        yield Contest(name, "inference, batch 1", calls, MAPS_MOVED["se"][0] * maps + weights, rounds=101)


def _gated_bytes(model: nn.Module, names: list[str], x: Tensor) -> tuple[int, int]:
    """The size of the maps that these blocks scale, and of their parameters."""
    blocks, sizes = [model.get_submodule(name) for name in names], []
    hooks = [block.register_forward_hook(lambda block, inputs, y: sizes.append(y.nbytes)) for block in blocks]
    examples.run(model, x)
    for hook in hooks:
        hook.remove()
    return sum(sizes), sum(parameter.nbytes for block in blocks for parameter in block.parameters())


def inference(model: nn.Module, x: Tensor, conditions: Conditions) -> Call:
    return torch.inference_mode()(autocast(conditions)(lambda: model(x)))
