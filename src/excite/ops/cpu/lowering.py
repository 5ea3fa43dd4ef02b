"""PyTorch's operations on small tensors as launches of CPU kernels, for a tape. Others decompose into these.

Nothing runs while they are recorded, so a mask can be a `bool` tensor to PyTorch and hold floats in the tape.
`NotImplementedError` means that there will be no tape.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import launch
from ..reference import wide_dtype
from . import pointwise, routines

Operand = Tensor | float


def held_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.bool else dtype


def _constant(value: float, dtype: torch.dtype) -> Tensor:
    with torch._C._DisableTorchDispatch():
        constant = torch.tensor(float(value), dtype=dtype)
    constant.untyped_storage().is_constant = True  # type: ignore[attr-defined]
    return constant


def _copy(out: Tensor, value: Operand, non_blocking: bool = False) -> Tensor:
    value = value if isinstance(value, Tensor) else _constant(value, wide_dtype(out.dtype))
    if out.dtype == torch.bool != value.dtype:
        raise NotImplementedError
    pointwise.launch("copy", out, [value.expand(out.shape)], held_as(value.dtype), held_as(out.dtype))
    return out


def _clone(x: Tensor, **options: Any) -> Tensor:
    options.pop("non_blocking", None)
    return _copy(torch.empty_like(x, **options), x)


def _apply(op: str, *operands: Operand, is_mask: bool = False) -> Tensor:
    tensors = [t for t in operands if isinstance(t, Tensor)]
    floats = [t for t in tensors if t.is_floating_point()]
    dtypes = [t.dtype for t in floats if t.ndim] or [t.dtype for t in floats] or [torch.float32]
    dtype = functools.reduce(torch.promote_types, dtypes)
    wide = wide_dtype(dtype)
    inputs = torch.broadcast_tensors(*[
        _constant(t, wide) if not isinstance(t, Tensor) else t if held_as(t.dtype) == wide else _clone(t, dtype=wide)
        for t in operands
    ])  # fmt: skip
    shape = inputs[0].shape
    # Along an axis where every operand repeats, as the gradient of a mean does, compute once.
    sizes = [size if any(t.stride(axis) for t in inputs) else min(size, 1) for axis, size in enumerate(shape)]
    inputs = [t.as_strided(sizes, t.stride()) for t in inputs]
    dtype = torch.bool if is_mask else dtype
    like = max(inputs, key=lambda t: sum(map(bool, t.stride())))
    out = torch.empty_like(like, dtype=dtype if held_as(dtype) == wide else wide)
    pointwise.launch(op, out, inputs, wide, wide)
    if out.dtype != dtype:
        out, result = torch.empty_like(out, dtype=dtype), out
        pointwise.launch("copy", out, [result], wide, held_as(dtype))
    return out if out.shape == shape else out.expand(shape)


def _add(a: Tensor, b: Operand, alpha: float = 1) -> Tensor:
    return _apply("add", a, b) if alpha == 1 else _apply("addcmul", a, b, alpha)


def _add_to(a: Tensor, b: Operand, alpha: float = 1) -> Tensor:
    if a.dtype != torch.int64 or a.numel() != 1 or not isinstance(b, int) or alpha != 1:
        return _copy(a, _add(a, b, alpha))
    routines.count(a, b)
    return a


def _addcmul(a: Tensor, b: Tensor, c: Tensor, value: float = 1) -> Tensor:
    small, large = sorted((b, c), key=Tensor.numel)
    return _apply("addcmul", a, large, small if value == 1 else small * value)


def _power(x: Tensor, exponent: float) -> Tensor:
    if not isinstance(exponent, int | float) or exponent not in (1, 2, 3):
        raise NotImplementedError
    return functools.reduce(torch.mul, [x] * int(exponent)) if exponent > 1 else x.clone()


def _clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else _apply("max", x, min)
    return x if max is None else _apply("min", x, max)


def _reduce(how: str, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """Each run of reduced axes that lie side by side in memory is the pixels of one `channel_pool`."""
    if not x.is_floating_point() or not x.numel():
        raise NotImplementedError
    axes = {axis % x.ndim for axis in dim or range(x.ndim)}
    order = sorted((axis for axis in range(x.ndim) if x.size(axis) > 1), key=x.stride, reverse=True)
    runs = [(is_reduced, list(run)) for is_reduced, run in itertools.groupby(order, axes.__contains__)]
    sizes = [math.prod(x.size(axis) for axis in run) for _, run in runs]
    y = x.permute([*order, *(axis for axis in range(x.ndim) if axis not in order)]).contiguous()
    for i in reversed([i for i, (is_reduced, _) in enumerate(runs) if is_reduced]):
        maps = y.view(math.prod(sizes[:i]), sizes[i], -1)
        maps = maps.transpose(1, 2) if maps.size(2) > 1 else maps.view(1, -1, sizes[i])
        y = launch.run("channel_pool", {"x": maps}, (how,))[how]
    if not axes.intersection(order):
        y = y.clone()
    kept = [axis for axis in order if axis not in axes]
    strides = {axis: math.prod(x.size(later) for later in kept[i + 1 :]) for i, axis in enumerate(kept)}
    shown = [axis for axis in range(x.ndim) if keepdim or axis not in axes]
    y = y.as_strided([x.size(axis) if axis in kept else 1 for axis in shown], [strides.get(axis, 1) for axis in shown])
    return y.to(dtype or x.dtype)


def _mean(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    total = _reduce("total", x, *args, **kwargs)
    return total / (x.numel() // total.numel())


def _var_mean(x: Tensor, dim: list[int], correction: float, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, keepdim=True)
    centred = x - mean
    variance = (centred * centred).sum(dim, keepdim) / (x.numel() // mean.numel() - correction)
    return variance, mean.reshape(variance.shape)


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.size(0) == 1 and a.dtype == b.dtype == wide_dtype(a.dtype) and b.numel():  # BLAS is slow with one row
        return launch.run("dot", {"x": b.mT.unsqueeze(0), "vector": a}, ())["total"]
    return routines.multiply(a, b, _constant(1, wide_dtype(a.dtype)), _constant(0, wide_dtype(a.dtype)))


def _join(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    shape, sizes = list(parts[0].shape), [part.size(dim) for part in parts]
    shape[dim] = sum(sizes)
    out = parts[0].new_empty(shape, dtype=functools.reduce(torch.promote_types, [part.dtype for part in parts]))
    for target, part in zip(out.split(sizes, dim), parts, strict=True):
        _copy(target, part)
    return out


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = _join(x.split(1, dim)[::-1], dim)
    return x


def _scatter(take: Callable[..., Tensor], grad: Tensor, shape: Sequence[int], *where: int) -> Tensor:
    out = grad.new_zeros(shape)
    _copy(take(out, *where), grad)
    return out


def _filled(make: Callable[..., Tensor], value: float) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: _copy(make(*args, **kwargs), value)


def _compare(op: str, a: Operand, b: Operand) -> Tensor:
    return _apply(op, a, b, is_mask=True)


LOWERINGS: dict[str, Callable[..., Any]] = {
    **{op: functools.partial(_apply, op) for op in "abs div exp mul sigmoid sigmoid_backward sqrt where".split()},
    **{op: functools.partial(_compare, op) for op in ("lt", "le", "eq")},
    "gt": lambda a, b: _compare("lt", b, a),
    "ge": lambda a, b: _compare("le", b, a),
    "logical_and": lambda a, b: _apply("mul", a, b, is_mask=True),
    "bitwise_and": lambda a, b: _apply("mul", a, b, is_mask=True),
    "bitwise_or": lambda a, b: _apply("max", a, b, is_mask=True),
    "logical_not": lambda a: _compare("eq", a, 0),
    "add": _add,
    "add_": _add_to,
    "sub": lambda a, b, alpha=1: _apply("sub", a, b) if alpha == 1 else _add(a, b, -alpha),
    "rsub": lambda a, b: _apply("sub", b, a),
    "addcmul": _addcmul,
    "lerp": lambda a, b, weight: _apply("addcmul", a, b - a, weight),
    "neg": lambda a: a * -1,
    "reciprocal": lambda a: _apply("div", 1, a),
    "rsqrt": lambda a: _apply("div", 1, a.sqrt()),
    "pow": _power,
    "sign": lambda a: torch.where(a < 0, -1.0, (a > 0).to(a.dtype)),
    "sgn": torch.sign,
    "relu": lambda a: _clamp(a, 0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "masked_fill": lambda a, mask, value: _apply("where", mask, value, a),
    "sum": functools.partial(_reduce, "total"),
    "amax": functools.partial(_reduce, "max"),
    "mean": _mean,
    "var_mean": _var_mean,
    "mm": _product,
    "addmm": lambda bias, a, b: _product(a, b) + bias,
    "copy_": _copy,
    "fill_": _copy,
    "clone": _clone,
    "_to_copy": _clone,
    "cat": _join,
    "stack": lambda parts, dim=0: _join([part.unsqueeze(dim) for part in parts], dim),
    "flip": _flip,
    "select_backward": functools.partial(_scatter, torch.select),
    "slice_backward": functools.partial(_scatter, torch.ops.aten.slice.Tensor),
    "zeros": _filled(torch.empty, 0),
    "zeros_like": _filled(torch.empty_like, 0),
    "new_zeros": _filled(Tensor.new_empty, 0),
    "scalar_tensor": lambda value, dtype=torch.float32, **_: _constant(value, dtype),
}
