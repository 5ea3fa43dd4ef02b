"""The launches of whole networks on a GPU, and the time that the host takes to issue them. It needs no GPU."""

import contextlib
import copy
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import timm
import torch
from torch import Tensor, nn

from .._timing import Call
from .._trees import tensors_in
from ..kernels import choice
from ..models import create_model
from ..surgery import attach, fuse
from . import peers
from .families import yolo
from .hosts import Host, channels_last
from .networks import autocast
from .timing import Conditions, Contest

_SIDE = 224
_TIMED_SIDE = 64  # on a GPU: images so small that it never holds the host up
_CASES = ((True, 32), (True, 128), (False, 1))  # whether in training, and the batch

Rivals = tuple[nn.Module, nn.Module]  # the eager peer, and Excite's


def _resnet(kind: str) -> Rivals:
    name = "resnext50_32x4d" if kind == "sk" else "resnet50"
    return peers.network(name, kind), create_model(name, kind)


def _efficientnet() -> Rivals:
    peer = timm.create_model("efficientnet_b0")
    fuse(own := copy.deepcopy(peer))
    return peer, own


def _yolo() -> Rivals:
    peer = yolo()
    for site in attach(own := copy.deepcopy(peer), "se", torch.zeros(1, 3, 64, 64)):
        gated = nn.Sequential(part := peer.get_submodule(site.name), peers.layer("se", site.channels))
        vars(gated).update({name: vars(part).get(name) for name in ("f", "i")})  # a layer's source and number
        peer.set_submodule(site.name, gated)
    return peer, own


def _networks() -> Iterator[tuple[str, Rivals]]:
    for kind in ("none", "se", "cbam", "gct", "sk", "eca"):
        yield f"resnet50 {kind}", _resnet(kind)
    yield "efficientnet_b0 fused", _efficientnet()
    if importlib.util.find_spec("ultralytics"):
        yield "yolo11n se", _yolo()


def _step(model: nn.Module, x: Tensor, precision: Callable[[], contextlib.AbstractContextManager]) -> Call:
    parameters = list(model.parameters())

    def step() -> None:
        with torch.set_grad_enabled(model.training), precision():
            outputs = [y for y in tensors_in(model(x)) if y.requires_grad]
        if outputs:
            torch.autograd.backward([y.mean() for y in outputs])
            for parameter in parameters:
                parameter.grad = None

    return step


def _steps(pair: Rivals, training: bool, shape: tuple[int, ...], conditions: Conditions) -> dict[str, Call]:
    device = conditions.device
    x = channels_last(torch.randn(shape, device=device))
    precision: Any = contextlib.nullcontext if device.type == "meta" else lambda: autocast(conditions)
    models = (copy.deepcopy(model).to(device, memory_format=torch.channels_last) for model in pair)  # type: ignore[call-overload]
    return {who: _step(m.train(training), x, precision) for who, m in zip(("eager", "excite"), models, strict=True)}


def launches(conditions: Conditions) -> Iterator[Contest]:
    host = Host()
    with choice.as_gpu("meta"):
        for name, pair in _networks():
            for training, batch in _CASES:
                steps = _steps(
                    pair, training, (batch, 3, _SIDE, _SIDE), Conditions(torch.device("meta"), torch.float32)
                )
                counts = {who: host.count(step) for who, step in steps.items()}
                if conditions.device.type == "cuda":
                    steps = _steps(pair, training, (batch, 3, _TIMED_SIDE, _TIMED_SIDE), conditions)
                timed = host.on_gpu if conditions.device.type == "cuda" else host.without_gpu
                case = f"{'training' if training else 'inference'}, batch {batch}"
                calls = {who: timed(step) for who, step in steps.items()}
                yield Contest(name, case, calls, launches=counts, clock=host.clock)
