"""PyTorch's operations on small tensors as the pointwise launches of a back end. Others decompose into these, or
into the back end's own `LOWERINGS`: sums, maxima, matrix products, `cat` and `flip`.

Nothing runs while they are recorded, so a mask can be a `bool` tensor to PyTorch and hold floats in the tape.
`NotImplementedError` means that there will be no tape.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..kernels.choice import FLOATS, recording_kernels
from ..kernels.reference import wide_dtype

Operand = Tensor | float


def held_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.bool else dtype


def constant(value: float, dtype: torch.dtype) -> Tensor:
    with _compat.no_dispatch_modes():
        tensor = torch.tensor(float(value), dtype=dtype, device=recording_kernels().STAND_INS)
    tensor.untyped_storage().constant = float(value)  # type: ignore[attr-defined]
    return tensor


def _launch(op: str, out: Tensor, inputs: Sequence[Tensor], source: torch.dtype, target: torch.dtype) -> None:
    """`out = op(*inputs)`, all of one shape. Only a copy may change the type, or take 16-bit floats."""
    overlaps = any(size > 1 and not stride for size, stride in zip(out.shape, out.stride(), strict=True))
    if overlaps or source not in FLOATS or target not in FLOATS:
        raise NotImplementedError
    if out.numel():
        recording_kernels().launch_pointwise(op, out, inputs, source, target)


def _copy(out: Tensor, value: Operand, non_blocking: bool = False) -> Tensor:
    value = value if isinstance(value, Tensor) else constant(value, wide_dtype(out.dtype))
    if out.dtype == torch.bool != value.dtype:
        raise NotImplementedError
    _launch("copy", out, [value.expand(out.shape)], held_as(value.dtype), held_as(out.dtype))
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
        constant(t, wide) if not isinstance(t, Tensor) else t if held_as(t.dtype) == wide else _clone(t, dtype=wide)
        for t in operands
    ])  # fmt: skip
    shape = inputs[0].shape
    # Along an axis where every operand repeats, as the gradient of a mean does, compute once.
    sizes = [size if any(t.stride(axis) for t in inputs) else min(size, 1) for axis, size in enumerate(shape)]
    inputs = [t.as_strided(sizes, t.stride()) for t in inputs]
    dtype = torch.bool if is_mask else dtype
    like = max(inputs, key=lambda t: sum(map(bool, t.stride())))
    out = torch.empty_like(like, dtype=dtype if held_as(dtype) == wide else wide)
    _launch(op, out, inputs, wide, wide)
    if out.dtype != dtype:
        out, result = torch.empty_like(out, dtype=dtype), out
        _launch("copy", out, [result], wide, held_as(dtype))
    return out if out.shape == shape else out.expand(shape)


def _add(a: Tensor, b: Operand, alpha: float = 1) -> Tensor:
    return _apply("add", a, b) if alpha == 1 else _apply("addcmul", a, b, alpha)


def _add_to(a: Tensor, b: Operand, alpha: float = 1) -> Tensor:
    if a.dtype != torch.int64 or a.numel() != 1 or not isinstance(b, int) or alpha != 1:
        return _copy(a, _add(a, b, alpha))
    recording_kernels().count(a, b)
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


def _mean(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    total = x.sum(*args, **kwargs)
    return total / (x.numel() // total.numel())


def _var_mean(x: Tensor, dim: list[int], correction: float, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, keepdim=True)
    centred = x - mean
    variance = (centred * centred).sum(dim, keepdim) / (x.numel() // mean.numel() - correction)
    return variance, mean.reshape(variance.shape)


def joined_like(parts: Sequence[Tensor], dim: int) -> tuple[Tensor, Sequence[Tensor]]:
    """Room for `torch.cat(parts, dim)`, and each part's place in it."""
    shape, sizes = list(parts[0].shape), [part.size(dim) for part in parts]
    shape[dim] = sum(sizes)
    out = parts[0].new_empty(shape, dtype=functools.reduce(torch.promote_types, [part.dtype for part in parts]))
    return out, out.split(sizes, dim)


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
    "mean": _mean,
    "var_mean": _var_mean,
    "addmm": lambda bias, a, b: a.mm(b) + bias,
    "copy_": _copy,
    "fill_": _copy,
    "clone": _clone,
    "_to_copy": _clone,
    "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    "select_backward": functools.partial(_scatter, torch.select),
    "slice_backward": functools.partial(_scatter, torch.ops.aten.slice.Tensor),
    "zeros": _filled(torch.empty, 0),
    "zeros_like": _filled(torch.empty_like, 0),
    "new_zeros": _filled(Tensor.new_empty, 0),
    "scalar_tensor": lambda value, dtype=torch.float32, **_: constant(value, dtype),
}
