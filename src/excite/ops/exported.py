"""Pool, gate, scale for tracers: `torch.export`, `torch.fx` and TorchScript's, and through them ONNX and quantisation.

The passes flatten a map's pixels, and with a free image size ONNX's tools cannot follow its shape through that and
back. Here maps keep their shape. Each wrapped function is one node for `torch.fx`, which quantisation leaves in float.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Formula = Callable[..., Tensor]


def is_traced(x: Tensor) -> bool:
    return isinstance(x, torch.fx.Proxy) or torch.compiler.is_exporting() or torch.jit.is_tracing()


def by_channel(x: Tensor, statistics: tuple[str, ...], formula: Formula) -> Tensor:
    return _scaled(x, formula(*[_pooled(x, statistic) for statistic in statistics]))


def by_pixel(x: Tensor, seen: Tensor, formula: Formula) -> Tensor:
    """x times the spatial gate of `seen`."""
    return _scaled(x, formula(_pixel_pooled(seen)))


def mixed(maps: list[Tensor], weigh: Formula) -> Tensor:
    first, *others = [_pooled(x, "mean") for x in maps]
    weights = weigh(sum(others, first))
    first, *others = [_scaled(x, weights[:, m]) for m, x in enumerate(maps)]
    return sum(others, first)


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 or x.dtype == torch.float32 else x.float()


def _peak(x: Tensor, axes: list[int]) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript skips a branch only on this test alone
        if not torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
            for axis in axes:  # from opset 18, onnxruntime's quantiser cannot infer the shape of a ReduceMax
                x = x.gather(axis, x.argmax(axis, keepdim=True))
            return x
    return x.amax(axes, keepdim=True)


@torch.fx.wrap
def _pooled(x: Tensor, statistic: str) -> Tensor:
    x, space = _widened(x), list(range(2, x.dim()))
    if statistic == "max":
        x = _peak(x, space)  # the mean then only drops its axes, for which a reshape would need the batch's size
    return (x * x if statistic == "square" else x.abs() if statistic == "magnitude" else x).mean(space)


@torch.fx.wrap
def _pixel_pooled(x: Tensor) -> Tensor:
    x = _widened(x)
    return torch.cat([x.mean(1, keepdim=True), _peak(x, [1])], 1)


@torch.fx.wrap
def _scaled(x: Tensor, gate: Tensor) -> Tensor:
    """For a gate `[N, C]` or `[N, 1, *space]`."""
    for axis in range(gate.dim(), x.dim()):
        gate = gate.unsqueeze(axis)
    y = x * gate
    return y if y.dtype == x.dtype else y.to(x.dtype)
