"""Turns a pass into the straight-line body of one loop, which the CPU and CUDA kernels run.

Kernels see each sample as a matrix whose rows are contiguous: `[C, S]`, or `[S, C]` when channels are last. A
program speaks of rows and columns, so that one kernel serves both layouts.
"""

from __future__ import annotations

from typing import NamedTuple

from .passes import CHANNELS, PASSES, PIXELS, Flags, keywords


class Operand(NamedTuple):
    role: str  # "map", or one value for each "row" or "column"
    dtype: str


class Step(NamedTuple):
    """`load` (of operand `value`), `constant`, the number of `rows` or `columns`, the index of the `row` or `column`,
    or arithmetic on the earlier steps `inputs`."""

    op: str
    inputs: tuple[int, ...] = ()
    value: float = 0


class Result(NamedTuple):
    role: str
    how: str  # "store" or "stream" for a map; "sum" or "max"; "ties" or "winner" of the "max" just before it
    step: int


class Program(NamedTuple):
    operands: tuple[Operand, ...]
    steps: tuple[Step, ...]
    results: tuple[Result, ...]


class _Value:
    """Stands in for a tensor while a pass is traced, with those methods of `Tensor` that the passes use."""

    dtype = None

    def __init__(self, steps: list[Step], row_axis: int, step: Step) -> None:
        if step not in steps:
            steps.append(step)
        self.steps, self.row_axis, self.step, self.index = steps, row_axis, step, steps.index(step)

    def _new(self, op: str, *inputs: _Value | float, value: float = 0) -> _Value:
        values = [v if isinstance(v, _Value) else self._new("constant", value=float(v)) for v in inputs]
        return _Value(self.steps, self.row_axis, Step(op, tuple(v.index for v in values), value))

    def _reduce(self, how: str, axis: int) -> Result:
        return Result("column" if axis == self.row_axis else "row", how, self.index)

    def __add__(self, other: _Value | float) -> _Value:
        return self._new("add", self, other)

    def __sub__(self, other: _Value) -> _Value:
        return self._new("sub", self, other)

    def __rsub__(self, other: float) -> _Value:
        return self._new("sub", other, self)

    def __mul__(self, other: _Value | float) -> _Value:
        return self._new("mul", self, other.to(None) if isinstance(other, _Value) else other)

    __rmul__ = __mul__

    def __rtruediv__(self, other: float) -> _Value:
        return self._new("div", other, self)

    def __le__(self, other: float) -> _Value:
        return self._new("le", self, other)

    def __ge__(self, other: float) -> _Value:
        return self._new("le", other, self)

    def __gt__(self, other: float) -> _Value:
        return self._new("lt", other, self)

    def __eq__(self, other: _Value | _Peak) -> _Value | _Peak:  # type: ignore[override]
        return other if isinstance(other, _Peak) else self._new("eq", self, other)

    def to(self, dtype: None) -> _Value:
        return self._new("where", self, 1, 0) if self.step.op in ("lt", "le", "eq") else self

    def masked_fill(self, mask: _Value, value: float) -> _Value:
        return self._new("where", mask, value, self)

    def where(self, mask: _Value, other: _Value) -> _Value:
        return self._new("where", mask, self, other)

    def new_ones(self, shape: tuple[()]) -> _Value:
        return self._new("constant", value=1.0)

    def exp(self) -> _Value:
        return self._new("exp", self)

    def erf(self) -> _Value:
        return self._new("erf", self)

    def relu(self) -> _Value:
        return self.masked_fill(self <= 0, 0)

    def abs(self) -> _Value:
        return self._new("abs", self)

    def sigmoid(self) -> _Value:
        return self._new("sigmoid", self)

    def sign(self) -> _Value:
        return (self > 0).to(None).masked_fill(self._new("lt", self, 0), -1)

    def size(self, axis: int) -> _Value:
        return self._new("rows" if axis == self.row_axis else "columns")

    def rank(self, axis: int) -> _Value:
        return self.size(axis) - self._new("row" if axis == self.row_axis else "column")

    def max(self, axis: int) -> tuple[Result]:
        return (self._reduce("max", axis),)

    def sum(self, axis: int) -> Result:
        return self._reduce("sum", axis)

    def mean(self, axis: int) -> Result:
        return (self * (1 / self.size(axis))).sum(axis)

    def amax(self, axis: int, keepdim: bool = False) -> Result | _Peak:
        return _Peak(self) if keepdim else self._reduce("max", axis)


class _Peak(NamedTuple):
    """Stands for `x == x.amax(axis, keepdim=True)`. Kernels follow its sum, or its highest rank, as they find x's."""

    of: _Value

    def sum(self, axis: int) -> Result:
        return self.of._reduce("ties", axis)

    def __mul__(self, rank: _Value) -> _Peak:  # type: ignore[override]
        return _Peak(rank)

    def amax(self, axis: int) -> Result:
        return self.of._reduce("winner", axis)


def trace(name: str, dtypes: dict[str, str], flags: Flags, channels_last: bool) -> tuple[Program, tuple[str, ...]]:
    """The program of pass `name` on the operands in `dtypes`, and the names of its results."""
    formula, kinds = PASSES[name]
    row, column, row_axis = ("Pixel", "Channel", PIXELS) if channels_last else ("Channel", "Pixel", CHANNELS)
    roles = {"Map": "map", row: "row", column: "column"}
    steps: list[Step] = []
    loads = {key: _Value(steps, row_axis, Step("load", value=i)) for i, key in enumerate(dtypes)}
    traced: dict = formula(**loads, **keywords(flags))
    results = tuple(Result("map", "store", v.index) if isinstance(v, _Value) else v for v in traced.values())
    operands = tuple(Operand(roles[kinds[key]], dtype) for key, dtype in dtypes.items())
    return Program(operands, tuple(steps), results), tuple(traced)
