"""Pool, gate, scale for `torch.export`, `torch.jit.trace` and ONNX, on maps that keep their shape.

The passes flatten a map's pixels. With a free image size, ONNX's tools cannot follow its shape through that and back.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .reference import wide_dtype

if TYPE_CHECKING:
    from .gating import ChannelGate

Formula = Callable[[Tensor], Tensor]


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def attend(x: Tensor, channel: "ChannelGate | None", spatial: Formula | None, parallel: bool) -> Tensor:
    """The gated map, in float32 or wider."""
    x = y = x.to(wide_dtype(x.dtype))
    if channel is not None:
        y = _scaled(x, channel.formula(*[_pooled(x, statistic) for statistic in channel.statistics]))
    if spatial is not None:
        seen = x if parallel else y
        y = y * spatial(torch.cat([seen.mean(1, keepdim=True), _peak(seen, (1,))], 1))
    return y


def select(maps: list[Tensor], weigh: Formula, statistic: str) -> Tensor:
    """The weighted sum of the maps, in float32 or wider."""
    maps = [x.to(wide_dtype(x.dtype)) for x in maps]
    first, *others = [_pooled(x, statistic) for x in maps]
    weights = weigh(sum(others, first))
    first, *others = [_scaled(x, weights[:, m] if len(maps) > 1 else weights.flatten(1)) for m, x in enumerate(maps)]
    return sum(others, first)


def _pooled(x: Tensor, statistic: str) -> Tensor:
    space = tuple(range(2, x.ndim))
    if statistic == "max":
        return _peak(x, space).mean(space)  # of one value: a reshape would have to know the batch's size
    return (x * x if statistic == "square" else x.abs() if statistic == "magnitude" else x).mean(space)


def _peak(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if torch.jit.is_tracing() or not torch.onnx.is_in_onnx_export():
        return x.amax(axes, keepdim=True)
    for axis in axes:  # from opset 18, onnxruntime's quantiser cannot infer the shape of a ReduceMax
        x = x.gather(axis, x.argmax(axis, keepdim=True))
    return x


def _scaled(x: Tensor, gate: Tensor) -> Tensor:
    for axis in range(2, x.ndim):
        gate = gate.unsqueeze(axis)
    return x * gate
