"""Single layers: on the usual shapes, on fresh ones, and in the corners."""

import dataclasses
import functools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._timing import Call
from ..kernels import launch
from ..kernels.layout import dense
from ..layers import KINDS, SKConv
from ..layers.base import NORMS
from ..surgery.fusion.containers import join
from . import peers
from .timing import Conditions, Contest, compiled

Shape = tuple[int, ...]

SHAPES = ((32, 256, 56, 56), (32, 1024, 14, 14), (128, 64, 32, 32), (128, 512, 4, 4))
LAYERS = ("se", "gct", "cbam", "sk", "se tail")
# Maps read or written: in inference, and in training forward and backward.
MAPS_MOVED = {"se": (3, 8), "gct": (3, 8), "cbam": (4, 10), "sk": (5, 16), "se tail": (4, 11)}
_CORNERS = {
    "batch 1": (1, 96, 28, 28),
    "tiny": (1, 64, 7, 7),
    "7×7": (32, 960, 7, 7),
    "odd channels": (16, 37, 29, 31),
    "3 channels": (16, 3, 224, 224),
    "1-D": (32, 128, 1000),
    "3-D": (2, 32, 16, 56, 56),
    "huge image": (1, 16, 1024, 1024),
}


def fresh_shapes(seed: int, count: int = 4) -> list[Shape]:
    """Shapes of 1 to 25 million elements that nothing was tuned to."""
    draw = random.Random(seed)
    shapes: list[Shape] = []
    while len(shapes) < count:
        shape = (
            draw.choice((8, 16, 24, 48, 64, 96)),
            8 * draw.randint(3, 100),
            draw.randint(5, 80),
            draw.randint(5, 80),
        )
        if 1e6 <= math.prod(shape) <= 25e6:
            shapes.append(shape)
    return shapes


def _contestants(name: str, channels: int, dims: int) -> tuple[Any, nn.Module, Any, nn.Module]:
    """The peer's function of the maps and the module with its parameters; then the same for Excite."""
    theirs = peers.layer(name.removesuffix(" tail"), channels)
    if name == "sk":
        unit = SKConv(channels, channels, dims=dims)

        def mix(a: Tensor, b: Tensor) -> Tensor:
            return ops.select([(a, unit.bn), (b, unit.branches.norms[0])], unit.branches.selector(), rectify=True)

        return lambda a, b: theirs((a, b)), theirs, mix, unit
    ours: Any = KINDS["cbam"](channels, dims=dims) if name == "cbam" else KINDS[name.removesuffix(" tail")](channels)  # type: ignore[call-arg]
    if name != "se tail":
        return theirs, theirs, ours, ours
    tails = peers.Tail(nn.BatchNorm2d(channels), theirs), peers.Tail(NORMS[dims](channels), ours)
    join(tails[1])
    return tails[0], tails[0], tails[1], tails[1]


def _call(function: Any, module: nn.Module, maps: list[Tensor], dy: Tensor | None) -> Call:
    if dy is None:
        return torch.inference_mode()(lambda: function(*maps))
    maps = [x.detach().requires_grad_() for x in maps]
    wanted = [*maps, *module.parameters()]
    return lambda: torch.autograd.grad(function(*maps), wanted, dy, allow_unused=True)


def contest(
    name: str, shape: Shape, last: bool, conditions: Conditions, training: bool = True, label: str = ""
) -> Contest:
    theirs, their_module, ours, our_module = _contestants(name, shape[1], len(shape) - 2)
    for module in (their_module, our_module):
        module.to(conditions.device, conditions.dtype).train(training)
    count = 2 if name in ("sk", "se tail") else 1
    *maps, dy = (
        dense(torch.randn(shape, device=conditions.device, dtype=conditions.dtype), last) for _ in range(count + 1)
    )
    flat = [peers.as_2d(x) for x in maps], peers.as_2d(dy) if training else None
    calls = {"eager": _call(theirs, their_module, *flat)}
    if conditions.compile:
        torch.compiler.reset()
        calls["compiled"] = _call(compiled(theirs), their_module, *flat)
    calls["excite"] = _call(ours, our_module, maps, dy if training else None)
    case = ", ".join(filter(None, [label, "×".join(map(str, shape)), "channels-last" if last else "contiguous"]))
    return Contest(name, case, calls, MAPS_MOVED[name][training] * dy.nbytes)


def layers(
    conditions: Conditions,
    shapes: Sequence[Shape] = SHAPES,
    layouts: Sequence[bool] = (True, False),
    names: Sequence[str] = LAYERS,
) -> Iterator[Contest]:
    for name in names:
        for shape in shapes:
            for last in layouts:
                yield contest(name, (conditions.batch or shape[0], *shape[1:]), last, conditions)


def passes(conditions: Conditions) -> Iterator[Contest]:
    """The passes of SE's and CBAM's tails, one by one, on a map far larger than any cache."""
    shape = (conditions.batch or SHAPES[0][0], *SHAPES[0][1:])
    x, other = (dense(torch.randn(shape, device=conditions.device, dtype=conditions.dtype), True) for _ in range(2))
    channel, pixel = (torch.rand(len(x), size, device=x.device) for size in (x.size(1), x[0, 0].numel()))
    source = {"x": x, "centre": channel[0], "scale": channel, "shift": channel}
    pooled = {"d_pixel_mean": pixel, "d_pixel_max": pixel, "pixel_max": pixel}
    jobs = {
        "channel_pool": ({"x": x, "centre": channel[0]}, ("mean", "square", "max", "ties")),
        "pixel_pool": (source, ("ties",)),
        "write": (source | {"spatial": pixel, "residual": other}, ("relu_last",)),
        "write_grad": (source | {"spatial": pixel, "dy": other, "y": other.relu()}, ()),
        "pixel_pool_grad": (source | pooled, ()),
        "input_grad": (source | pooled | {"dy": other, "d_mean": channel, "d_square": channel}, ()),
    }
    for name, (operands, flags) in jobs.items():
        call = functools.partial(launch.run, name, operands, flags)
        traffic = sum(t.nbytes for t in (*operands.values(), *call().values()))
        yield Contest(name, "×".join(map(str, shape)) + ", channels-last", {"excite": call}, traffic)


def corners(conditions: Conditions) -> Iterator[Contest]:
    """Against eager only. For 1-D and 3-D, the peer gets the same elements as a 2-D map."""
    conditions = dataclasses.replace(conditions, compile=False)
    half = dataclasses.replace(conditions, dtype=torch.bfloat16)
    for name in LAYERS:
        for last in (True, False):
            for label, shape in _CORNERS.items():
                if not (name == "sk" and shape[0] == 1):  # timm's cannot train on a batch of one
                    yield contest(name, shape, last, conditions, label=label)
            yield contest(name, (32, 128, 28, 28), last, half, label="bfloat16")
            for shape in ((32, 128, 28, 28), _CORNERS["batch 1"], _CORNERS["tiny"]):
                yield contest(name, shape, last, conditions, training=False, label="inference")
