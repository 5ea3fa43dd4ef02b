"""The CPU kernel of the passes, specialised for each program."""

import functools
from typing import Any

from ..program import Program
from . import steps
from .cache import compile_kernel, key_of
from .steps import begin_row, begin_tile, end_row, end_tile, finish, lanes_of, masked_step, open_tile, step


@functools.cache
def compile_sweep(program: Program) -> Any:
    """A C function `(first tile, last tile, arguments)`. `cpu.prepare` packs the arguments."""
    key = key_of(program)
    steps.PROGRAMS[key] = program
    lanes = lanes_of(program)
    # A pass that writes follows one that read the same maps, whose last tiles are still in the cache.
    backwards = program.results[-1].role == "map"

    def sweep(first: int, last: int, arguments: Any) -> None:
        rows, columns, tile_rows, tile_columns = arguments[0], arguments[1], arguments[2], arguments[3]
        row_tiles, column_tiles = arguments[4], arguments[5]
        for i in range(first, last):
            index = first + last - 1 - i if backwards else i
            sample, within = divmod(index, row_tiles * column_tiles)
            row_tile, column_tile = divmod(within, column_tiles)
            top, left = row_tile * tile_rows, column_tile * tile_columns
            width = min(tile_columns, columns - left)
            whole = width - width % lanes

            tile = open_tile(key, arguments, sample, row_tile, column_tile, left)
            for column in range(0, width, lanes):
                begin_tile(key, tile, column)
            for row in range(top, min(top + tile_rows, rows)):
                state = begin_row(key, tile, row)
                for column in range(0, whole, lanes):
                    state = step(key, tile, state, row, column)
                if whole < width:
                    state = masked_step(key, tile, state, row, whole, width - whole)
                end_row(key, tile, state, row)
            for column in range(0, width, lanes):
                end_tile(key, tile, column, width - column)
        finish(key)

    return compile_kernel(sweep, key)
