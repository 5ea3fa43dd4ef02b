"""The pieces of work in a kernel. Each is shared out among some of its blocks."""

from dataclasses import dataclass
from typing import NamedTuple

from ...kernels.launch import Job
from .terms import Buffer, Shape, Term


class Tile(NamedTuple):
    """What a block of a `Loop` takes at a time."""

    results: int
    reduced: int
    is_along: bool  # whether neighbouring threads take neighbouring reduced elements, not neighbouring results


@dataclass(eq=False)
class Loop:
    """Store each of `values` at its target: as it is, or its `sum` or `amax` over the `reduced` axes.

    Values are over the axes of `shape` and then `reduced`, and targets are loads over the same. With a `chunk`, each
    stretch of that many reduced elements has its own result, and the targets hold these one after the other.
    """

    how: str
    shape: Shape
    reduced: Shape
    targets: list[Term]
    values: list[Term]
    tile: Tile
    chunk: int = 0
    overwrites: bool = False  # part of what an earlier task has stored

    @property
    def writes(self) -> list[Buffer]:
        return [target.buffer for target in self.targets if target.buffer]


@dataclass(eq=False)
class Product:
    """The matrix product of two `values`, over the axes rows, columns and inner. `chunk` is as in a `Loop`."""

    shape: Shape
    values: list[Term]
    writes: list[Buffer]
    chunk: int = 0


class Tiling(NamedTuple):
    """A block takes `columns` of one sample, and walks down `tile_rows` of it, `rows` at a time."""

    rows: int
    columns: int
    tile_rows: int
    row_tiles: int
    column_tiles: int
    least_parts: int  # of a reduction. At 2, a lone tile writes a neutral second one


@dataclass(eq=False)
class Sweep:
    """A pass. A map is a load over no axes; any other operand is a term over the sample and its row or column."""

    job: Job
    tiling: Tiling
    values: list[Term]
    writes: list[Buffer]


Task = Loop | Product | Sweep
