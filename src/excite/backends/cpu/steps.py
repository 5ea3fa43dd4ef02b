"""What the CPU kernel does at each level of its loops, expanded from the program when Numba compiles it.

Two tuples pass between these steps. `tile` holds integers: the numbers of rows and columns, the address of each
operand and result within the tile, its first column, and the addresses of the scratch areas for row and column
reductions. `state` holds vectors: the running row reductions, then the operands that are constant along the row.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...kernels.program import Program, Result
from .simd import BYTES, I64, STORED, VECTOR_BYTES, Value, Vectors, VectorType

MAX_TILE_COLUMNS = 4096  # column reductions stay in the first two levels of the cache
PROGRAMS: dict[str, Program] = {}  # a kernel names its program by a string, which Numba can treat as a constant

_START = {"sum": 0.0, "max": -math.inf, "ties": 0.0, "winner": 0.0}
_AHEAD = 4096  # bytes; the processor's own prefetching stops at the end of each page
_SIZES = 7  # arguments before the operands' strides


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

    def _scratch(self, role: str, tile: list[Value], slot: Value) -> list[tuple[Value, Value, str]]:
        """Where the vectors of the unfinished reductions are, side by side. Slots are multiples of the lanes."""
        b, v, count = self.builder, self.vectors, len(self.results(role))
        area = tile[-2 if role == "row" else -1]
        return [(area, b.add(b.mul(slot, I64(count)), I64(i * v.lanes)), v.dtype) for i in range(count)]

    def get(self, role: str, tile: list[Value], slot: Value) -> list[Value]:
        return [self.vectors.load(*place) for place in self._scratch(role, tile, slot)]

    def put(self, role: str, tile: list[Value], slot: Value, totals: list[Value]) -> None:
        for total, place in zip(totals, self._scratch(role, tile, slot), strict=True):
            self.vectors.store(total, *place)

    def starts(self, role: str) -> list[Value]:
        return [self.vectors.constant(_START[result.how]) for result in self.results(role).values()]

    def emit(self, role: str, tile: list[Value], index: Value, count: Value, totals: list[Value]) -> None:
        for i, total in zip(self.results(role), totals, strict=True):
            self.vectors.store(total, tile[i], index, self.vectors.dtype, self.vectors.first_lanes(count))

    def prefetch(self, tile: list[Value], index: Value) -> None:
        operands = self.program.operands
        maps = {i: dtype for i, (role, dtype) in enumerate(operands, 2) if role == "map"}
        maps |= {i: operands[0].dtype for i, result in self.results("map").items() if result.how == "store"}
        for i, dtype in maps.items():
            self.vectors.prefetch(self.builder.add(tile[i], I64(_AHEAD)), index, dtype)

    def evaluate(
        self, tile: list[Value], by_row: list[Value], index: Value, at: list[Value], mask: Value
    ) -> list[Value]:
        v, along_row, (row, column, _) = self.vectors, iter(by_row), at
        values: list[Value] = []
        for op, inputs, value in self.program.steps:
            if op == "load":
                role, dtype = self.program.operands[int(value)]
                where = index if role == "map" else column
                values.append(next(along_row) if role == "row" else v.load(tile[2 + int(value)], where, dtype, mask))
            elif op == "constant":
                values.append(v.constant(value))
            elif op in ("rows", "columns"):
                values.append(v.counting(tile[op == "columns"], 0))
            elif op in ("row", "column"):
                values.append(v.counting(row, 0) if op == "row" else v.counting(self.builder.add(tile[-3], column), 1))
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
            if result.how in ("ties", "winner"):  # only those of the side with the larger maximum count
                a = v.apply("where", v.apply("le", right[i - 1], left[i - 1]), a, v.constant(0.0))
                b = v.apply("where", v.apply("le", left[i - 1], right[i - 1]), b, v.constant(0.0))
            merged.append(v.apply("max" if result.how in ("max", "winner") else "add", a, b))
        return merged


def _tile_type(program: Program) -> Any:
    return types.UniTuple(types.int64, 5 + len(program.operands) + len(program.results))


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
    rows, columns, _, _, row_tiles, column_tiles, true_rows = given[:_SIZES]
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
    addresses.append(left)
    for role, slots in (("row", e.vectors.lanes**2), ("column", MAX_TILE_COLUMNS)):
        scratch = cgutils.alloca_once(b, STORED[e.vectors.dtype], size=slots * len(e.results(role)) + 1)
        scratch.align = VECTOR_BYTES
        addresses.append(b.ptrtoint(scratch, I64))
    return [true_rows, columns, *addresses]


@_expands()
def begin_tile(e: _Emitter, tile: list[Value], slot: Value) -> None:
    e.put("column", tile, slot, e.starts("column"))


@_expands(_state_type)
def begin_row(e: _Emitter, tile: list[Value], row: Value) -> list[Value]:
    operands = enumerate(e.program.operands, 2)
    return e.starts("row") + [e.vectors.load_one(tile[i], row, dtype) for i, (role, dtype) in operands if role == "row"]


def _step(e: _Emitter, tile: list[Value], state: list[Value], at: list[Value], mask: Value) -> list[Value]:
    (row, column, slot), v, kept = at, e.vectors, len(e.results("row"))
    index = e.builder.add(e.builder.mul(row, tile[1]), column)
    e.prefetch(tile, index)
    values = e.evaluate(tile, state[kept:], index, at, mask)
    for i, result in e.results("map").items():
        if result.how == "stream" and mask is None:
            v.stream(values[result.step], tile[i], index)
        else:
            v.store(values[result.step], tile[i], index, e.program.operands[0].dtype, mask)
    e.put("column", tile, slot, e.accumulate("column", e.get("column", tile, slot), values, None))
    return e.accumulate("row", state[:kept], values, mask) + state[kept:]


@_expands(_state_type)
def step(e: _Emitter, tile: list[Value], state: list[Value], at: list[Value]) -> list[Value]:
    """`at` is the row, the column, and the slot of its reductions."""
    return _step(e, tile, state, at, None)


@_expands(_state_type)
def masked_step(e: _Emitter, tile: list[Value], state: list[Value], at: list[Value], count: Value) -> list[Value]:
    return _step(e, tile, state, at, e.vectors.first_lanes(count))


@_expands()
def end_row(e: _Emitter, tile: list[Value], state: list[Value], slot: Value) -> None:
    e.put("row", tile, slot, state[: len(e.results("row"))])


@_expands()
def end_rows(e: _Emitter, tile: list[Value], first: Value, count: Value) -> None:
    """Reduce up to a vector's worth of rows across their lanes, all at once: lane i ends with the total of row i."""
    v = e.vectors
    rows = [e.get("row", tile, I64(i * v.lanes)) for i in range(v.lanes)]
    while len(rows) > 1:
        rows = [
            e.merge("row", *[[v.alternate(*pair, odd) for pair in zip(a, b, strict=True)] for odd in (0, 1)])
            for a, b in zip(rows[::2], rows[1::2], strict=True)
        ]
    e.emit("row", tile, first, count, rows[0])


@_expands()
def join_slots(e: _Emitter, tile: list[Value], into: Value, slot: Value) -> None:
    e.put("column", tile, into, e.merge("column", e.get("column", tile, into), e.get("column", tile, slot)))


@_expands()
def end_tile(e: _Emitter, tile: list[Value], column: Value, count: Value) -> None:
    e.emit("column", tile, column, count, e.get("column", tile, column))


@_expands()
def finish(e: _Emitter) -> None:
    if any(result.how == "stream" for result in e.program.results):
        e.builder.fence("seq_cst")  # streamed stores are not ordered with the others
