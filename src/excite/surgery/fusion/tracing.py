"""Telling what a module computes, by following one call of it on noise.

It is a gate if it only pools the map, computes on what it has pooled, and multiplies the map by the result: by channel,
by pixel, or by one and then the other. One that returns the result of either, for its caller to multiply by, is too.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import ops
from ..._trees import tensors_in
from ...kernels.reference import wide_dtype
from .. import examples
from ..subclass import base_of
from .formulas import Slot, Step, TracedFormula, filled, follow, reshaped
from .purity import NotAGate

_QUESTIONS = {*"size shape dim ndim ndimension numel len dtype device is_floating_point assert".split()}
_RESHAPES = {*"view reshape view_as reshape_as flatten unflatten squeeze unsqueeze contiguous".split()}
_MOVES = {"permute", "transpose", "T", "mT"}
_REDUCTIONS = {"mean", "amax", "max"}
_POOLS = {f"{a}{b}_pool{dims}d" for a in ("", "adaptive_") for b in ("avg", "max") for dims in (1, 2, 3)}
_CASTS = {"to", "type_as", "float", "half", "bfloat16"}
_PRODUCTS = {"mul", "multiply", "__mul__", "__rmul__"}  # none is in place
_SPREADS = {"expand", "expand_as"}
_DROPS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
_ARITHMETIC = {
    *"linear matmul batch_norm layer_norm group_norm cat concat stack getitem clone sum mean softmax".split(),
    *"add radd iadd sub rsub isub mul rmul imul div truediv idiv itruediv neg clamp clip".split(),
    *"relu relu6 leaky_relu prelu elu silu gelu mish hardswish hardtanh sigmoid hardsigmoid tanh".split(),
    *_MOVES,
}
_MAX_PIXELS = 1 << 24  # beyond it, float32 cannot number them to find the first maximum


class Traced(NamedTuple):
    gating: ops.Gating
    is_factor: bool  # whether the module returns the gate, and not the gated map


def trace(module: nn.Module, like: Tensor, shape: tuple[int, ...]) -> Traced:
    """For maps of this shape, with the dtype and device of `like`. Raises `NotAGate`."""
    if not 1 < math.prod(shape[2:]) <= _MAX_PIXELS or shape[1] < 2:
        raise NotAGate("its input has one pixel or one channel")
    ones = [1] * (len(shape) - 2)
    has_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad), ops.reference_here():
        by_pixel = examples.noise(like, 2, *shape[2:])
        x = examples.noise(like, *shape[:2], *ones) * by_pixel[0] + by_pixel[1] + examples.noise(like, shape[1], *ones)
        tracer = _Tracer(module, x)
        try:
            with tracer:
                y = base_of(module).forward(module, x)
        except NotAGate:
            raise
        except Exception as error:
            raise NotAGate(f"it fails on an input of shape {tuple(shape)}") from error
        is_factor = tracer.finish(y)
        with torch.no_grad():
            expected, found = x * y if is_factor else y, ops.attend(x, tracer.gating(_private_copy))
        if not examples.same_outputs(expected, found):
            raise NotAGate("it gives other numbers or another dtype than its steps do")
    return Traced(tracer.gating(lambda tensor: tensor), is_factor)


def _private_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return (function.__self__.__name__ if name == "__get__" else name).strip("_").removesuffix("_with_indices")


class _Stage:
    """From one map to its product with a gate."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.views = {id(x)}  # the map in any shape, or on its way to a statistic
        self.slots: dict[int, Slot] = {}  # small tensors
        self.own: dict[Slot, Tensor] = {}
        self.pooled: dict[str, Slot] = {}  # by statistic; or, over the channels, the one slot of both
        self.statistics: list[Tensor] = []
        self.is_spatial = False
        self.steps: list[Step] = []
        self._numbers = itertools.count()

    def new_slot(self) -> Slot:
        return Slot(next(self._numbers))

    def formula(self, change: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
        traced = TracedFormula([*self.own, *self.pooled.values()], self.steps)
        return partial(follow, traced, *map(change, self.own.values()))


class _Tracer(TorchFunctionMode):
    """The module runs on copies of its tensors, so nothing in it changes."""

    def __init__(self, module: nn.Module, x: Tensor) -> None:
        super().__init__()
        self._own = {id(t): (t, _private_copy(t)) for t in (*module.parameters(), *module.buffers())}
        if any(t.is_floating_point() and t.dtype is not wide_dtype(x.dtype) for t in module.buffers()):
            raise NotAGate("its running statistics have fewer bits than a gate computes in")
        self._stage = _Stage(x)
        self._done: list[_Stage] = []
        self._winners: set[bool] = set()  # for each maximum, whether the first of its ties gets all the gradient
        self._alive: list[Any] = [x]  # so that no id is used twice
        self._has_grad = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs, stage = _name_of(func), kwargs or {}, self._stage
        if name in _QUESTIONS:
            return func(*args, **kwargs)
        if torch.is_grad_enabled() != self._has_grad:
            raise NotAGate("it switches gradients on or off")
        given = tensors_in((args, kwargs))
        if name in _RESHAPES | _SPREADS | _CASTS:  # any other tensor only lends its shape or dtype
            given = given[:1]
        maps = [tensor for tensor in given if id(tensor) in stage.views]
        if not maps:
            y = self._small(name, func, args, kwargs, given)
        elif len(given) == 1:
            y = self._from_map(name, func, args, kwargs)
        elif func.__name__ in _PRODUCTS and len(args) == 2 and len(maps) == 1 and maps[0] is stage.x:
            self._end_stage(args[1] if args[0] is stage.x else args[0])
            self._stage = _Stage(y := func(*args, **kwargs))
        else:
            raise NotAGate(f"it applies {name} to the whole map")
        self._alive.append(y)
        return y

    def _from_map(self, name: str, func: Any, args: tuple, kwargs: dict) -> Any:
        stage, (source,) = self._stage, tensors_in((args, kwargs))[:1]
        is_pooling = name in _REDUCTIONS or (name in _POOLS and _pools_all(name, args, kwargs))
        if not (is_pooling or name in _RESHAPES | _MOVES):
            raise NotAGate(f"it applies {name} to the whole map")
        result = func(*args, **kwargs)
        y = result[0] if isinstance(result, tuple) else result
        if y.dtype is not source.dtype:
            raise NotAGate("it changes the map's dtype")
        if "max" in name:
            self._winners.add(name != "amax")
        if y.numel() == source.numel() or not self._take_statistic(y):
            if name in _POOLS:
                raise NotAGate("it pools parts of the map")
            stage.views.add(id(y))
        return result

    def _take_statistic(self, y: Tensor) -> bool:
        """Each reduction has read all along its axes, so the values tell which those were."""
        stage, x = self._stage, self._stage.x.flatten(2)
        for axis, name in itertools.product((2, 1), ("mean", "max")):
            pool = x.mean if name == "mean" else x.amax
            if y.numel() * x.size(axis) == x.numel() and examples.same_outputs(pool(axis).flatten(), y.flatten()):
                break
        else:
            return False
        if stage.pooled and stage.is_spatial != (axis == 1):
            raise NotAGate("it pools one map over both its pixels and its channels")
        stage.is_spatial = axis == 1
        source = stage.pooled.setdefault("both" if stage.is_spatial else name, stage.new_slot())
        if stage.is_spatial:
            stage.steps.append(Step(torch.select, (source, 1, int(name == "max")), {}, source := stage.new_slot()))
        stage.slots[id(y)] = stage.new_slot()
        stage.steps.append(reshaped(source, y.shape, stage.slots[id(y)]))
        stage.statistics.append(y)
        return True

    def _small(self, name: str, func: Any, args: tuple, kwargs: dict, given: list[Tensor]) -> Tensor:
        stage, is_conv = self._stage, name in ("conv1d", "conv2d", "conv3d")
        is_idle = name in _DROPS and not (kwargs["training"] and kwargs["p"])
        if not (given and (is_conv or is_idle or name in _ARITHMETIC | _RESHAPES | _SPREADS | _CASTS)):
            raise NotAGate(f"it uses {name}, which is no part of SE, CBAM or ECA")
        first, *_ = map(self._slot_of, given)
        own_args, own_kwargs = filled((args, kwargs), lambda t: self._own.get(id(t), (t, t))[1], Tensor)
        y = func(*own_args, **own_kwargs)
        if not isinstance(y, Tensor) or (name in _CASTS and not y.is_floating_point()):
            raise NotAGate(f"it uses {name} in a way that SE, CBAM and ECA do not")
        result = stage.new_slot()
        if is_idle or name in _CASTS or (name in _SPREADS and y.shape == stage.x.shape):
            result = first
        elif name in _SPREADS:
            stage.steps.append(Step(Tensor.expand, (first, tuple(y.shape)), {}, result))
        elif name in _RESHAPES:
            stage.steps.append(reshaped(first, y.shape, result))
        else:
            args, kwargs = filled((args, kwargs), self._slot_of, Tensor)
            stage.steps.append(Step(ops.convolve if is_conv else func, args, kwargs, result))
        stage.slots[id(y)] = result
        return y

    def _slot_of(self, tensor: Tensor) -> Slot:
        stage = self._stage
        if id(tensor) not in stage.slots:
            if id(tensor) not in self._own:
                raise NotAGate("it uses a tensor that is neither its own nor pooled from the map that it scales")
            stage.slots[id(tensor)] = slot = stage.new_slot()
            stage.own[slot] = tensor
        return stage.slots[id(tensor)]

    def _end_stage(self, gate: Any) -> None:
        stage = self._stage
        if not stage.pooled or not isinstance(gate, Tensor) or id(gate) not in stage.slots:
            raise NotAGate("it does not scale the map by something pooled from it")
        if any(statistic._version for statistic in stage.statistics):
            raise NotAGate("it changes a statistic in place")
        samples, channels, *space = stage.x.shape
        wanted = [samples, 1, *space] if stage.is_spatial else [samples, channels, *[1] * len(space)]
        axes = zip(gate.shape, gate.stride(), strict=True)
        if [size if stride else 1 for size, stride in axes] != wanted:  # an expanded axis holds one value
            raise NotAGate("its gate has neither one value for each channel nor one for each pixel")
        shape = tuple(wanted) if stage.is_spatial else (samples, channels)
        stage.steps.append(reshaped(stage.slots[id(gate)], shape, stage.new_slot()))
        self._done.append(stage)

    def finish(self, y: Any) -> bool:
        """Whether the module's output is a gate, and not the gated map."""
        is_factor = y is not self._stage.x
        if is_factor:
            self._end_stage(y)
        kinds = [stage.is_spatial for stage in self._done]
        if kinds not in ([False], [True], *[[False, True]] * (not is_factor)) or (self._stage.steps and not is_factor):
            raise NotAGate("it is not one channel gate, one spatial gate, or one and then the other")
        if len(self._winners) > 1:
            raise NotAGate("its maxima break ties in different ways")
        return is_factor

    def gating(self, change: Callable[[Tensor], Tensor]) -> ops.Gating:
        """With `change` applied to each of the module's tensors."""
        gating = ops.Gating(one_winner=True in self._winners)
        for stage in self._done:
            if stage.is_spatial:
                gating = gating._replace(spatial=stage.formula(change))
            else:
                gating = gating._replace(statistics=tuple(stage.pooled), channel=stage.formula(change))
        return gating


def _pools_all(name: str, args: tuple, kwargs: dict) -> bool:
    """Whether a pool's window, if it has one, is the whole map, with nothing that would weigh or skip pixels."""
    if name.startswith("adaptive"):
        return True
    x, *settings = args
    is_mean, space = "avg" in name, list(x.shape[-int(name[-2]) :])
    own = ("ceil_mode", "count_include_pad", "divisor_override") if is_mean else ("dilation",)
    names = ("kernel_size", "stride", "padding", *own)
    given = dict(zip(names, settings, strict=False)) | kwargs

    def along_axes(name: str, default: int) -> list[int]:
        value = given.get(name, default)
        return [value] * len(space) if isinstance(value, int) else list(value)

    is_even = not any(along_axes("padding", 0)) and set(along_axes("dilation", 1)) == {1}
    return along_axes("kernel_size", 0) == space and is_even and not given.get("divisor_override")
