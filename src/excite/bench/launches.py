"""What a step asks of the host when it runs on a GPU: launches, and the time to issue them. It needs no GPU.

Launches are counted on meta tensors. Each of PyTorch's operations that is no view or allocation counts as one, though
many launch several kernels. Without a GPU, the host's time is that of the same step, less the time inside the
operations: there, each operation and each of Excite's launches costs one trip through the counter.
"""

import contextlib
import copy
import importlib.util
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..models import create_model
from ..ops import backends
from ..surgery import attach, fuse
from . import peers
from .networks import autocast
from .timing import Call, Conditions, Contest

_SIDE = 224
_TIMED_SIDE = 64  # on a GPU: images so small that it never holds the host up
_CASES = ((True, 32), (True, 128), (False, 1))  # whether in training, and the batch

Pair = tuple[nn.Module, nn.Module]  # the eager peer, and Excite's


class _Host(TorchDispatchMode):
    """A counter of launches, and a clock that stands still while a device would be working."""

    def __init__(self) -> None:
        super().__init__()
        self.launches, self._paused, self._trip = 0, 0.0, 0.0
        self._results: dict[tuple, Any] = {}
        direct = self._allocation_seconds()
        with self:  # what coming here adds to an operation, which only a launch is to pay
            self._trip = self._allocation_seconds() - direct

    def clock(self) -> float:
        return time.perf_counter() - self._paused

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.perf_counter()
        name = op._opname
        result: Any
        is_launch = not (op.is_view or "empty" in name or name in ("_unsafe_view", "is_set_to"))
        if name == "is_set_to":  # which meta tensors lack
            result = args[0].untyped_storage() is args[1].untyped_storage()
        elif name == "_local_scalar_dense":  # they have no values either, and YOLO reads its strides
            result = 1
        else:
            result = self._launch(op, args, kwargs or {}) if is_launch else op(*args, **kwargs or {})
        self.launches += is_launch
        self._paused += time.perf_counter() - started + (0 if is_launch else self._trip)
        return result

    def _launch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Tensors like those that the operation gave before: finding their shapes takes PyTorch far longer."""
        if op._opname.endswith("_"):
            return args[0]
        if (key := (op, *map(_form, (*args, *kwargs.values())))) not in self._results:
            result = tree_map_only(Tensor, torch.empty_like, op(*args, **kwargs))
            is_convolution = op._opname.startswith("convolution")  # whose results keep the layout, with cuDNN
            self._results[key] = tree_map_only(Tensor, _channels_last, result) if is_convolution else result
        result = self._results[key]
        return (
            torch.empty_like(result) if isinstance(result, Tensor) else tree_map_only(Tensor, torch.empty_like, result)
        )

    def _allocation_seconds(self) -> float:
        x, times = torch.empty(1, device="meta"), []
        for _ in range(1000):
            started = self.clock()
            x.new_empty(1)
            times.append(self.clock() - started)
        return statistics.median(times)

    def without_gpu(self, step: Call) -> Call:
        def counted() -> None:
            backends.thread.own_modes += 1
            try:
                with self:
                    step()
            finally:
                backends.thread.own_modes -= 1

        return counted

    def on_gpu(self, step: Call) -> Call:
        def issued() -> None:
            step()
            started = time.perf_counter()
            torch.cuda.synchronize()
            self._paused += time.perf_counter() - started

        return issued

    def count(self, step: Call) -> int:
        for _ in range(2):  # the first records the tapes
            self.launches = 0
            self.without_gpu(step)()
        return self.launches


def _form(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_form, value)) if isinstance(value, list | tuple) else value


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _resnet(kind: str) -> Pair:
    name = "resnext50_32x4d" if kind == "sk" else "resnet50"
    return peers.network(name, kind), create_model(name, kind)


def _efficientnet() -> Pair:
    peer = timm.create_model("efficientnet_b0")
    fuse(own := copy.deepcopy(peer))
    return peer, own


def _yolo() -> Pair:
    from ultralytics.nn.tasks import DetectionModel  # under the AGPL, so no dependency of Excite's

    peer = DetectionModel("yolo11n.yaml", verbose=False)
    for site in attach(own := copy.deepcopy(peer), "se", torch.zeros(1, 3, 64, 64)):
        gated = nn.Sequential(part := peer.get_submodule(site.name), peers.layer("se", site.channels))
        vars(gated).update({name: vars(part).get(name) for name in ("f", "i")})  # a layer's source and number
        peer.set_submodule(site.name, gated)
    return peer, own


def _networks() -> Iterator[tuple[str, Pair]]:
    for kind in ("none", "se", "cbam", "gct", "sk", "eca"):
        yield f"resnet50 {kind}", _resnet(kind)
    yield "efficientnet_b0 fused", _efficientnet()
    if importlib.util.find_spec("ultralytics"):
        yield "yolo11n se", _yolo()


def _step(model: nn.Module, x: Tensor, precision: Callable[[], contextlib.AbstractContextManager]) -> Call:
    parameters = list(model.parameters())

    def step() -> None:
        with torch.set_grad_enabled(model.training), precision():
            outputs = [y for y in tree_leaves(model(x)) if isinstance(y, Tensor) and y.requires_grad]
        if outputs:
            torch.autograd.backward([y.mean() for y in outputs])
            for parameter in parameters:
                parameter.grad = None

    return step


def _steps(pair: Pair, training: bool, shape: tuple[int, ...], conditions: Conditions) -> dict[str, Call]:
    device = conditions.device
    x = _channels_last(torch.randn(shape, device=device))
    precision: Any = contextlib.nullcontext if device.type == "meta" else lambda: autocast(conditions)
    models = (copy.deepcopy(model).to(device, memory_format=torch.channels_last) for model in pair)  # type: ignore[call-overload]
    return {who: _step(m.train(training), x, precision) for who, m in zip(("eager", "excite"), models, strict=True)}


def launches(conditions: Conditions) -> Iterator[Contest]:
    host = _Host()
    with backends.as_gpu("meta"):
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
