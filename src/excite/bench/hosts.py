"""A step on meta tensors as a GPU's host would see it: how much it launches, and how long that takes to issue."""

import functools
import time
import warnings
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._timing import Call
from .._trees import with_tensors
from ..backends.cuda import empty_like
from ..kernels import choice

# Meta tensors lack this, with which YOLO reads its strides.
_ANSWERS = {"_local_scalar_dense": lambda tensor: 1}
LAUNCH_SECONDS = 5e-6  # without a GPU, what any launch is taken to cost: allocating, setting up and the driver's call
_KEY = "BackendSelect"  # in PyTorch's dispatcher: after autograd, and just before the device


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _form(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_form, value)) if isinstance(value, list | tuple) else value


class Host(_compat.DispatchMode):
    """It counts launches, and has a clock that stands still while the device would be working.

    Each of PyTorch's operations that is no view or allocation counts as one launch, though many have several kernels.
    """

    def __init__(self) -> None:
        super().__init__()
        self._launches, self._paused = 0, 0.0
        self._operations: set[Any] = set()
        self._results: dict[Hashable, Any] = {}

    def clock(self) -> float:
        return time.perf_counter() - self._paused

    def count(self, step: Call) -> int:
        choice.thread.own_modes += 1
        try:
            with self:
                for _ in range(2):  # the first records the tapes
                    self._launches = 0
                    step()
        finally:
            choice.thread.own_modes -= 1
        return self._launches

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _compat.name_of(op), kwargs or {}
        if name in _ANSWERS:
            return _ANSWERS[name](*args)  # type: ignore[operator]
        if op.is_view or "empty" in name or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        self._launches += 1
        self._operations.add(op)
        return self._launch(op, *args, **kwargs)

    def _launch(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Tensors like those that the operation gave before: finding their shapes takes PyTorch far longer."""
        started = time.perf_counter()
        if _compat.name_of(op).endswith("_"):
            result = args[0]
        else:
            if (key := (op, *map(_form, (*args, *kwargs.values())))) not in self._results:
                self._results[key] = op(*args, **kwargs)
                if _compat.name_of(op).startswith("convolution"):  # whose results keep the layout, with cuDNN
                    self._results[key] = with_tensors(self._results[key], channels_last)
            result = self._results[key]
            if isinstance(result, Tensor):
                result = empty_like(result)
            else:
                result = type(result)([part if part is None else empty_like(part) for part in result])
        self._paused += time.perf_counter() - started - LAUNCH_SECONDS
        return result

    def without_gpu(self, step: Call) -> Call:
        """A step that has been counted, with `LAUNCH_SECONDS` on the clock for each launch."""

        def issued() -> None:
            started = time.perf_counter()
            with warnings.catch_warnings(action="ignore"), _compat.overriding_aten() as library:
                for op in self._operations:
                    library.impl(op, functools.partial(self._launch, op), _KEY, allow_override=True)
                for name, answer in _ANSWERS.items():
                    library.impl(name, answer, _KEY, allow_override=True)
                self._paused += time.perf_counter() - started
                step()
                started = time.perf_counter()
            self._paused += time.perf_counter() - started

        return issued

    def on_gpu(self, step: Call) -> Call:
        def issued() -> None:
            step()
            started = time.perf_counter()
            torch.cuda.synchronize()
            self._paused += time.perf_counter() - started

        return issued
