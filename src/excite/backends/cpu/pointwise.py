"""One kernel for arithmetic on small tensors of any shape and strides. It takes the operation as an argument."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from .cache import compile_kernel, key_of
from .simd import I64, VECTOR_BYTES, Value, Vectors, check_convertible
from .threads import THREAD_WORK, Launch

_TILE = 4096
_HEAD = 7  # arguments before those of the outer axes


def _compare(op: str) -> Callable[..., Value]:
    return lambda v, a, b, c: v.apply("where", v.apply(op, a, b), v.constant(1.0), v.constant(0.0))


# A mask is 0 or 1 in the type of the other operands.
_OPS: dict[str, Callable[..., Value]] = {
    "copy": lambda v, a, b, c: a,
    **{op: lambda v, a, b, c, op=op: v.apply(op, a, b) for op in ("add", "sub", "mul", "div", "max", "min")},
    **{op: lambda v, a, b, c, op=op: v.apply(op, a) for op in ("abs", "sqrt", "exp", "sigmoid")},
    **{op: _compare(op) for op in ("lt", "le", "eq")},
    "where": lambda v, a, b, c: v.apply("where", v.apply("eq", a, v.constant(0.0)), c, b),
    "addcmul": lambda v, a, b, c: v.apply("fmuladd", b, c, a),
    "sigmoid_backward": lambda v, a, b, c: v.apply("mul", v.apply("mul", a, v.apply("sub", v.constant(1.0), b)), b),
}


def _emit_row(builder: Any, values: Sequence[Value], source: str, target: str) -> None:
    op, out, left, width, *operands = values  # then three addresses, and whether each moves along the row
    v, end = Vectors(builder, "float64" if target == "float64" else "float32"), builder.append_basic_block()
    inputs = []
    for address, moves in zip(operands[:3], operands[3:], strict=True):
        area = cgutils.alloca_once(builder, I64, size=VECTOR_BYTES // 8)  # one that stays put is read from here
        spread = builder.ptrtoint(area, I64)
        if source == target == v.dtype:
            v.store(v.load_one(address, I64(0), source), spread, I64(0), source)
            address = builder.select(builder.icmp_signed("==", moves, I64(0)), spread, address)
        inputs.append((address, moves))

    def step(formula: Callable[..., Value], column: Value, mask: Value) -> None:
        loaded = [v.load(address, builder.mul(column, moves), source, mask) for address, moves in inputs]
        v.store(formula(v, *loaded), out, column, target, mask)

    rest = builder.srem(width, I64(v.lanes))
    whole = builder.add(left, builder.sub(width, rest))
    switch = builder.switch(op, end)
    for code, formula in enumerate(list(_OPS.values())[: None if source == target == v.dtype else 1]):
        switch.add_case(I64(code), block := builder.append_basic_block())
        builder.position_at_end(block)
        with cgutils.for_range_slice(builder, left, whole, I64(v.lanes)) as (column, _):
            step(formula, column, None)
        with builder.if_then(builder.icmp_signed("!=", rest, I64(0))):
            step(formula, whole, v.first_lanes(rest))
        builder.branch(end)
    builder.position_at_end(end)


def _row(typing_context: Any, dtypes: Any, values: Any) -> Any:
    if not isinstance(dtypes, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        _emit_row(builder, cgutils.unpack_tuple(builder, given[1]), *dtypes.literal_value.split())
        return context.get_dummy_value()

    return types.void(dtypes, values), generate


row: Any = intrinsic(prefer_literal=True)(_row)


@functools.cache
def _kernel(source: torch.dtype, target: torch.dtype) -> Any:
    dtypes = f"{source} {target}".replace("torch.", "")
    check_convertible(*dtypes.split())

    def pointwise(first: int, last: int, arguments: Any) -> None:
        op, columns, tiles, end = arguments[0], arguments[1], arguments[2], arguments[3]
        out = a = b = c = tile = run = 0  # `run` rows follow along the first outer axis, and need no division
        for index in range(first, last):
            if run:
                run, out, a = run - 1, out + arguments[_HEAD + 1], a + arguments[_HEAD + 2]
                b, c = b + arguments[_HEAD + 3], c + arguments[_HEAD + 4]
            else:
                rest, tile = divmod(index, tiles) if tiles > 1 else (index, 0)
                out, a, b, c = arguments[end], arguments[end + 1], arguments[end + 2], arguments[end + 3]
                for at in range(_HEAD, end, 5):  # an axis: its size, then each tensor's stride in bytes
                    rest, i = divmod(rest, arguments[at]) if at + 5 < end else (0, rest)
                    out, a = out + i * arguments[at + 1], a + i * arguments[at + 2]
                    b, c = b + i * arguments[at + 3], c + i * arguments[at + 4]
                    if at == _HEAD and tiles == 1:
                        run = arguments[at] - 1 - i
            width = min(_TILE, columns - tile * _TILE)
            row(dtypes, (op, out, tile * _TILE, width, a, b, c, arguments[4], arguments[5], arguments[6]))

    return compile_kernel(pointwise, key_of(dtypes))


def launch_pointwise(op: str, out: Tensor, inputs: Sequence[Tensor], source: torch.dtype, target: torch.dtype) -> None:
    tensors = [out, *inputs, *[inputs[0]] * (3 - len(inputs))]
    axes: list[tuple[int, list[int]]] = []  # innermost first, and joined where they can be
    for axis in sorted((axis for axis in range(out.ndim) if out.size(axis) > 1), key=out.stride):
        strides = [tensor.stride(axis) for tensor in tensors]
        if axes and strides == [stride * axes[-1][0] for stride in axes[-1][1]]:
            axes[-1] = axes[-1][0] * out.size(axis), axes[-1][1]
        else:
            axes.append((out.size(axis), strides))
    along = {0, 1} if source == target and target.itemsize > 2 else {1}
    columns, moves = axes.pop(0) if axes and axes[0][1][0] == 1 and set(axes[0][1]) <= along else (1, [1] * 4)
    itemsizes, tiles = [target.itemsize, *[source.itemsize] * 3], math.ceil(columns / _TILE)
    outer = [value for size, strides in axes for value in (size, *map(int.__mul__, strides, itemsizes))]
    sizes = (list(_OPS).index(op), columns, tiles, _HEAD + len(outer), *moves[1:], *outer)
    items = tiles * math.prod(size for size, _ in axes)
    grain = math.ceil(THREAD_WORK * tiles / max(columns, 64))
    Launch(_kernel(source, target).address, items, grain, sizes, tensors).run()
