"""Writing a Triton kernel. Sizes, strides and constants are its arguments, so one kernel serves many shapes."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from .terms import Buffer, Term, walk

# An argument's first letter gives its type.
ARGUMENT_TYPES = {"s": "i64", "l": "i64", "n": "i32", "f": "fp32", "d": "fp64"}
_LETTERS = {torch.int64: "l", torch.float32: "f", torch.float64: "d"}

# No operation may skip a NaN, on which loss scaling depends.
OPS = {
    "copy": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "erf": "tl.erf({0})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "addcmul": "{0} + {1} * {2}",
    "where": "tl.where({0}, {1}, {2})",
}
START = {"sum": "0.0", "ties": "0.0", "winner": "0.0", "max": 'float("-inf")', "amax": 'float("-inf")'}


def type_of(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "tl.")


def total(of: str, axis: int) -> str:
    return f"tl.sum({of}, {axis}, keep_dims=True)"


def peak(of: str, axis: int) -> str:
    """`tl.max` skips NaNs, so add them back."""
    return f"tl.max({of}, {axis}, keep_dims=True) + " + total(f"tl.where({of} != {of}, {of}, 0.0)", axis)


class Axis(NamedTuple):
    """An index in the kernel, and the mask that says where it is in range."""

    name: str
    mask: str = ""


class Text:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.slots: dict[int, str] = {}  # those that the kernel takes, in order
        self.numbers: dict[str, float] = {}  # its other arguments
        self._names: dict[Hashable, str] = {}
        self._depth, self._values = 1, itertools.count()

    def add(self, *lines: str) -> None:
        self.lines += ["    " * self._depth + line for line in lines]

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(head)
        self._depth += 1
        yield
        self._depth -= 1

    def number(self, value: float, key: Hashable = None, letter: str = "n") -> str:
        """An argument. Numbers share one only by their key: were it by value, chance would make more kernels."""
        if key is not None and key in self._names:
            return self._names[key]
        if letter == "n" and not abs(value) < 2**31:
            raise NotImplementedError("too large for 32 bits")
        name = self._names[key] = f"{letter}{len(self.numbers)}"
        self.numbers[name] = value
        return name

    def pointer(self, buffer: Buffer | None) -> str:
        assert buffer is not None
        assert buffer.place is not None
        slot, offset = buffer.place
        address = self.slots.setdefault(slot, f"s{len(self.slots)}") + ".to(tl.int64)"
        if offset:
            address = f"({address} + {self.number(offset, buffer, 'l')})"
        return f"{address}.to(tl.pointer_type({type_of(buffer.dtype)}))"

    def address(self, term: Term, axes: Sequence[Axis]) -> str:
        parts = [self.number(term.offset, (term.buffer, "offset", term.offset))] if term.offset else []
        for axis, stride in zip(axes, term.strides, strict=True):
            if stride:
                parts.append(axis.name + (f" * {self.number(stride, (term.buffer, stride))}" if stride != 1 else ""))
        return self.pointer(term.buffer) + (f" + ({' + '.join(parts)})" if parts else "")

    def compute(self, terms: Sequence[Term], axes: Sequence[Axis]) -> list[str]:
        """Add the lines that compute these terms, and return their names."""
        names: dict[Term, str] = {}
        for term in walk(terms):
            names[term] = f"t{next(self._values)}"
            self.add(f"{names[term]} = {self._formula(term, [names[part] for part in term.inputs], axes)}")
        return [names[term] for term in terms]

    def _formula(self, term: Term, inputs: list[str], axes: Sequence[Axis]) -> str:
        if term.buffer is None:
            if term.op == "where":  # a mask is 0 or 1 in the type of the other operands
                inputs[0] += " != 0"
            if term.op == "copy" and 2 in (term.dtype.itemsize, term.inputs[0].dtype.itemsize):
                inputs[0] += ".to(tl.float32)"  # the way that PyTorch goes
            formula = OPS[term.op].format(*inputs)
            return f"({formula}).to({type_of(term.dtype)})" if term.op in ("copy", "lt", "le", "eq") else formula
        if term.buffer.value is not None:
            letter = _LETTERS.get(term.dtype, "f")
            return f"tl.full((), {self.number(term.buffer.value, term.buffer, letter)}, {type_of(term.dtype)})"
        masks = dict.fromkeys(
            axis.mask for axis, stride in zip(axes, term.strides, strict=True) if stride and axis.mask
        )
        return f"tl.load({self.address(term, axes)}{', ' + ' & '.join(masks) if masks else ''})"

    def function(self, name: str) -> str:
        return "\n".join([f"def {name}({', '.join([*self.slots.values(), *self.numbers])}):", *self.lines, ""])
