"""Small tensors as formulas of their indices, so that a kernel computes them where it needs them."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

Shape = tuple[int, ...]


@dataclass(eq=False)
class Buffer:
    """Memory that a kernel reads or writes; or, with a `value`, a constant."""

    dtype: torch.dtype
    length: int
    place: tuple[int, int] | None = None  # a slot, and an offset in bytes
    value: float | None = None
    is_from_pass: bool = False
    family: object = field(default_factory=object)  # the results of one pass share it, and so do their reductions


@dataclass(eq=False, frozen=True)
class Term:
    """An operation on other terms, or the `load` of `buffer[offset + Σ stride * index]`. Equal terms are one object."""

    op: str
    dtype: torch.dtype
    inputs: tuple[Term, ...] = ()
    buffer: Buffer | None = None
    offset: int = 0
    strides: Shape = ()


_terms: weakref.WeakValueDictionary[tuple, Term] = weakref.WeakValueDictionary()


def _intern(*fields: object) -> Term:
    return _terms.get(fields) or _terms.setdefault(fields, Term(*fields))  # type: ignore[arg-type]


def load(buffer: Buffer, offset: int, strides: Iterable[int]) -> Term:
    return _intern("load", buffer.dtype, (), buffer, offset, tuple(strides))


def apply(op: str, dtype: torch.dtype, *inputs: Term) -> Term:
    return inputs[0] if op == "copy" and inputs[0].dtype == dtype else _intern(op, dtype, inputs)


def walk(terms: Iterable[Term]) -> list[Term]:
    """Every term that these are made of, once, after its inputs."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for part in term.inputs:
                visit(part)
            seen[term] = None

    for term in terms:
        visit(term)
    return list(seen)


def loads_in(terms: Iterable[Term]) -> list[Term]:
    return [term for term in walk(terms) if term.buffer is not None and term.buffer.value is None]


def reindex(term: Term, start: Sequence[int], steps: Sequence[Sequence[int]]) -> Term:
    """The term over new axes. Index 0 is `start` on the old axes, and each new axis moves by its step along them."""

    def distance(move: Sequence[int], strides: Shape) -> int:
        return sum(map(operator.mul, move, strides))

    new: dict[Term, Term] = {}
    for part in walk([term]):
        if part.buffer is None:
            new[part] = apply(part.op, part.dtype, *(new[each] for each in part.inputs))
        else:
            offset = part.offset + distance(start, part.strides)
            new[part] = load(part.buffer, offset, (distance(step, part.strides) for step in steps))
    return new[term]


def unit_steps(axes: Iterable[int], count: int) -> list[list[int]]:
    """For `reindex`: keep these of `count` axes."""
    return [[int(other == axis) for other in range(count)] for axis in axes]


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def simplify(terms: Sequence[Term], shape: Shape, *groups: Sequence[int]) -> tuple[list[Term], list[Shape]]:
    """The terms over the fewest axes, and each group's new shape.

    A group lists axes, the outermost first. Those of size 1 go, and neighbours that every load steps through evenly
    become one.
    """
    loads = loads_in(terms)
    kept: list[int] = []
    shapes = []
    for group in groups:
        sizes: list[int] = []
        for axis in (axis for axis in group if shape[axis] > 1):
            if sizes and all(term.strides[kept[-1]] == term.strides[axis] * shape[axis] for term in loads):
                kept[-1], sizes[-1] = axis, sizes[-1] * shape[axis]
            else:
                kept.append(axis)
                sizes.append(shape[axis])
        shapes.append(tuple(sizes))
    return [reindex(term, (), unit_steps(kept, len(shape))) for term in terms], shapes


class Formula(NamedTuple):
    """The content of a storage that has not been written: a term over `shape`, laid out row by row."""

    term: Term
    shape: Shape

    def viewed(self, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Term | None:
        """The term over the axes of a view. None if one of them runs on from an axis of the formula into the next."""

        def unravel(position: int) -> list[int]:
            index = []
            for unit in row_major(self.shape):
                digit, position = divmod(position, unit)
                index.append(digit)
            return index

        start, steps = unravel(offset), list(map(unravel, strides))
        for axis, limit in enumerate(self.shape):
            if start[axis] + sum(step[axis] * (size - 1) for step, size in zip(steps, shape, strict=True)) >= limit:
                return None
        return reindex(self.term, start, steps)
