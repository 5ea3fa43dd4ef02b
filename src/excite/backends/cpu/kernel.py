"""The CPU kernel of the passes, specialised for each program."""

import functools
from typing import Any

from ...kernels.program import Program
from . import steps
from .cache import compile_kernel, key_of
from .simd import check_convertible

_BANKS = 4  # narrow rows take turns among copies of the column reductions, so that none waits for the row before it


@functools.cache
def compile_sweep(program: Program) -> Any:
    """A C function `(first tile, last tile, arguments)`. `cpu.prepare` packs the arguments."""
    check_convertible(*(operand.dtype for operand in program.operands))
    key = key_of(program)
    steps.PROGRAMS[key] = program
    lanes = steps.lanes_of(program)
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
            pitch = 2 * lanes if width <= 2 * lanes else 0  # between the banks
            bottom = min(top + tile_rows, rows)

            tile = steps.open_tile(key, arguments, sample, row_tile, column_tile, left)
            for slot in range(0, max(width, _BANKS * pitch), lanes):
                steps.begin_tile(key, tile, slot)
            for start in range(top, bottom, lanes):
                count = min(lanes, bottom - start)
                for j in range(count):
                    row, bank = start + j, j % _BANKS * pitch
                    state = steps.begin_row(key, tile, row)
                    for column in range(0, whole, lanes):
                        state = steps.step(key, tile, state, (row, column, bank + column))
                    if whole < width:
                        state = steps.masked_step(key, tile, state, (row, whole, bank + whole), width - whole)
                    steps.end_row(key, tile, state, j * lanes)
                steps.end_rows(key, tile, start, count)
            for slot in range(pitch, _BANKS * pitch, lanes):
                steps.join_slots(key, tile, slot % (2 * lanes), slot)
            for column in range(0, width, lanes):
                steps.end_tile(key, tile, column, width - column)
        steps.finish(key)

    return compile_kernel(sweep, key)
