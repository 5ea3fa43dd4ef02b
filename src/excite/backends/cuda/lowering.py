"""What the recorder notes for a GPU. `fusion.py` turns the notes into the tasks of one kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _compat
from ...kernels.choice import FLOATS, thread
from ...kernels.launch import Job
from ...kernels.reference import wide_dtype
from ...tapes.lowering import joined_like
from .tasks import Tiling


class Operation(NamedTuple):
    """`out = op(*inputs)` on small tensors. `axes` are those to reduce or flip.

    The inputs of a `join` are each place in `out`, and then the part that goes there.
    """

    op: str
    out: Tensor
    inputs: Sequence[Tensor]
    axes: Sequence[int] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [self.out, *self.inputs]


class PassCall(NamedTuple):
    job: Job
    tiling: Tiling
    tensors: Sequence[Tensor]  # the operands, then the results


def note(item: Operation | PassCall) -> None:
    assert thread.launches is not None
    thread.launches.append(item)


def _note(op: str, out: Tensor, inputs: Sequence[Tensor], axes: Sequence[int] = ()) -> Tensor:
    if not all(tensor.dtype in FLOATS and tensor.numel() for tensor in (out, *inputs)):
        raise NotImplementedError
    note(Operation(op, out, inputs, axes))
    return out


def launch_pointwise(op: str, out: Tensor, inputs: Sequence[Tensor], source: torch.dtype, target: torch.dtype) -> None:
    note(Operation(op, out, inputs))


def count(counter: Tensor, step: int) -> None:
    with _compat.no_dispatch_modes():
        amount = torch.empty_like(counter)
    amount.untyped_storage().constant = step  # type: ignore[attr-defined]
    note(Operation("add", counter, [counter, amount]))


def _reduce(
    how: str, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    axes = sorted({axis % x.ndim for axis in dim or range(x.ndim)})
    out = x.new_empty([1 if axis in axes else size for axis, size in enumerate(x.shape)], dtype=wide_dtype(x.dtype))
    _note(how, out, [x], axes)
    return (out if keepdim else out.squeeze(axes)).to(dtype or x.dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    if not a.dtype == b.dtype == wide_dtype(a.dtype) or a.size(1) != b.size(0):
        raise NotImplementedError
    return _note("product", a.new_empty(a.size(0), b.size(1)), [a, b])


def _join(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    out, places = joined_like(parts, dim)
    pairs = [(place, part.expand(place.shape)) for place, part in zip(places, parts, strict=True) if part.numel()]
    return _note("join", out, [tensor for pair in pairs for tensor in pair])


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return _note("flip", x.new_empty(x.shape), [x], [dim % x.ndim for dim in dims])


LOWERINGS: dict[str, Callable[..., Tensor]] = {
    "sum": functools.partial(_reduce, "sum"),
    "amax": functools.partial(_reduce, "amax"),
    "mm": _product,
    "cat": _join,
    "flip": _flip,
}
