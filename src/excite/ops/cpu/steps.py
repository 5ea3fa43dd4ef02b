"""What the CPU kernel does at each level of its loops, expanded from the program when Numba compiles it.

Two tuples pass between these steps. `tile` holds integers: the numbers of rows and columns, the address of each
operand and result within the tile, and that of a scratch area for the column reductions. `state` holds vectors: the
running row reductions, then the operands that are constant along the row.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..program import Program, Result
from .simd import BYTES, I64, STORED, VECTOR_BYTES, Value, Vectors, VectorType

MAX_TILE_COLUMNS = 4096  # column reductions stay in the first two levels of the cache
PROGRAMS: dict[str, Program] = {}  # a kernel names its program by a string, which Numba can treat as a constant

_START = {"sum": 0.0, "max": -math.inf, "ties": 0.0}
_SIZES = 6  # arguments before the operands' strides


def _wide(program: Program) -> str:
    return "float64" if program.operands[0].dtype == "float64" else "float32"


def lanes_of(program: Program) -> int:
    return VECTOR_BYTES // BYTES[_wide(program)]


class _Emitter:
    def __init__(self, builder: Any, program: Program) -> None:
        self.builder, self.program = builder, program
        self.vectors = Vectors(builder, _wide(program))

    def results(self, role: str) -> dict[int, Result]:
        """By their place in `tile`."""
        first = 2 + len(self.program.operands)
        return {first + i: result for i, result in enumerate(self.program.results) if result.role == role}

    def scratch(self, tile: list[Value], column: Value, which: int) -> tuple[Value, Value, str]:
        """Where a column reduction's vector is. Those of one column lie side by side."""
        b = self.builder
        index = b.add(b.mul(column, I64(len(self.results("column")))), I64(which * self.vectors.lanes))
        return tile[-1], index, self.vectors.dtype

    def evaluate(self, tile: list[Value], by_row: list[Value], index: Value, column: Value, mask: Value) -> list[Value]:
        v, along_row = self.vectors, iter(by_row)
        values: list[Value] = []
        for op, inputs, value in self.program.steps:
            if op == "load":
                role, dtype = self.program.operands[int(value)]
                where = index if role == "map" else column
                values.append(next(along_row) if role == "row" else v.load(tile[2 + int(value)], where, dtype, mask))
            elif op == "constant":
                values.append(v.constant(value))
            elif op in ("rows", "columns"):
                values.append(v.splat(self.builder.sitofp(tile[op == "columns"], v.type.element)))
            else:
                values.append(v.apply(op, *[values[i] for i in inputs]))
        return values

    def accumulate(self, role: str, totals: list[Value], values: list[Value], mask: Value) -> list[Value]:
        v, new = self.vectors, []
        for result in self.results(role).values():
            value = v.constant(1.0) if result.how == "ties" else values[result.step]
            new.append(value if mask is None else v.apply("where", mask, value, v.constant(_START[result.how])))
        return self.merge(role, totals, new)

    def merge(self, role: str, left: list[Value], right: list[Value]) -> list[Value]:
        v, merged = self.vectors, []
        for i, result in enumerate(self.results(role).values()):
            a, b = left[i], right[i]
            if result.how == "ties":  # only the side with the larger maximum keeps its count
                a = v.apply("where", v.apply("le", right[i - 1], left[i - 1]), a, v.constant(0.0))
                b = v.apply("where", v.apply("le", left[i - 1], right[i - 1]), b, v.constant(0.0))
            merged.append(v.apply("max" if result.how == "max" else "add", a, b))
        return merged


def _tile_type(program: Program) -> Any:
    return types.UniTuple(types.int64, 3 + len(program.operands) + len(program.results))


def _state_type(program: Program) -> Any:
    count = sum(item[0] == "row" for item in (*program.operands, *program.results))
    return types.UniTuple(VectorType(_wide(program)), count)


def _expands(returns: Callable[[Program], Any] = lambda program: types.void) -> Callable[[Callable], Any]:
    """Makes `emit(emitter, *values)` callable from Numba as `emit(key, *values)`. Tuples arrive as lists."""

    def decorate(emit: Callable[..., Sequence[Value] | None]) -> Any:
        def typer(typing_context: Any, key: Any, *arguments: Any) -> Any:
            if not isinstance(key, types.StringLiteral):
                return None
            program = PROGRAMS[key.literal_value]

            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Value:
                unpacked = [
                    cgutils.unpack_tuple(builder, value) if isinstance(kind, types.BaseTuple) else value
                    for kind, value in zip(arguments, values[1:], strict=True)
                ]
                result = emit(_Emitter(builder, program), *unpacked)
                if result is None:
                    return context.get_dummy_value()
                return context.make_tuple(builder, signature.return_type, result)

            return returns(program)(key, *arguments), generate

        names = ["typing_context", "key", *list(inspect.signature(emit).parameters)[1:]]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        typer.__name__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return decorate


@_expands(_tile_type)
def open_tile(e: _Emitter, arguments: Value, sample: Value, row_tile: Value, column_tile: Value, left: Value) -> Any:
    b, program = e.builder, e.program
    count = len(program.operands)
    given = [b.load(b.gep(arguments, [I64(i)])) for i in range(_SIZES + 2 * count + len(program.results))]
    rows, columns, _, _, row_tiles, column_tiles = given[:_SIZES]
    starts = [(b.mul(sample, given[_SIZES + i]), *operand) for i, operand in enumerate(program.operands)]
    for role, _, _ in program.results:
        if role == "map":
            starts.append((b.mul(sample, b.mul(rows, columns)), role, program.operands[0].dtype))
        else:
            parts, part, length = (column_tiles, column_tile, rows) if role == "row" else (row_tiles, row_tile, columns)
            starts.append((b.mul(b.add(b.mul(sample, parts), part), length), role, e.vectors.dtype))
    addresses = [
        b.add(address, b.mul(start if role == "row" else b.add(start, left), I64(BYTES[dtype])))
        for address, (start, role, dtype) in zip(given[_SIZES + count :], starts, strict=True)
    ]
    scratch = cgutils.alloca_once(b, STORED[e.vectors.dtype], size=MAX_TILE_COLUMNS * len(e.results("column")) + 1)
    scratch.align = VECTOR_BYTES
    return [rows, columns, *addresses, b.ptrtoint(scratch, I64)]


@_expands()
def begin_tile(e: _Emitter, tile: list[Value], column: Value) -> None:
    for i, result in enumerate(e.results("column").values()):
        e.vectors.store(e.vectors.constant(_START[result.how]), *e.scratch(tile, column, i))


@_expands(_state_type)
def begin_row(e: _Emitter, tile: list[Value], row: Value) -> list[Value]:
    totals = [e.vectors.constant(_START[result.how]) for result in e.results("row").values()]
    operands = enumerate(e.program.operands, 2)
    return totals + [e.vectors.load_one(tile[i], row, dtype) for i, (role, dtype) in operands if role == "row"]


def _step(e: _Emitter, tile: list[Value], state: list[Value], row: Value, column: Value, mask: Value) -> list[Value]:
    v, kept = e.vectors, len(e.results("row"))
    index = e.builder.add(e.builder.mul(row, tile[1]), column)
    values = e.evaluate(tile, state[kept:], index, column, mask)
    for i, result in e.results("map").items():
        if result.how == "stream" and mask is None:
            v.stream(values[result.step], tile[i], index)
        else:
            v.store(values[result.step], tile[i], index, e.program.operands[0].dtype, mask)
    places = [e.scratch(tile, column, i) for i in range(len(e.results("column")))]
    totals = e.accumulate("column", [v.load(*place) for place in places], values, None)
    for total, place in zip(totals, places, strict=True):
        v.store(total, *place)
    return e.accumulate("row", state[:kept], values, mask) + state[kept:]


@_expands(_state_type)
def step(e: _Emitter, tile: list[Value], state: list[Value], row: Value, column: Value) -> list[Value]:
    return _step(e, tile, state, row, column, None)


@_expands(_state_type)
def masked_step(e: _Emitter, tile: list[Value], state: list[Value], row: Value, column: Value, count: Value) -> Any:
    return _step(e, tile, state, row, column, e.vectors.first_lanes(count))


@_expands()
def end_row(e: _Emitter, tile: list[Value], state: list[Value], row: Value) -> None:
    totals, shift = state[: len(e.results("row"))], e.vectors.lanes
    while shift := shift // 2:
        totals = e.merge("row", totals, [e.vectors.rotate(total, shift) for total in totals])
    for i, total in zip(e.results("row"), totals, strict=True):
        e.vectors.store_one(total, tile[i], row)


@_expands()
def finish(e: _Emitter) -> None:
    if any(result.how == "stream" for result in e.program.results):
        e.builder.fence("seq_cst")  # streamed stores are not ordered with the others


@_expands()
def end_tile(e: _Emitter, tile: list[Value], column: Value, count: Value) -> None:
    v = e.vectors
    for which, i in enumerate(e.results("column")):
        v.store(v.load(*e.scratch(tile, column, which)), tile[i], column, v.dtype, v.first_lanes(count))
