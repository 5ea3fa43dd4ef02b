"""The one CPU kernel, specialised for each program and cached on disk."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numba
from numba import types

from ..program import Program
from . import steps
from .steps import MAX_TILE_COLUMNS, begin_row, begin_tile, end_row, end_tile, lanes_of, masked_step, open_tile, step

__all__ = ["MAX_TILE_COLUMNS", "compile_sweep"]

_SIGNATURE = types.void(types.int64, types.int64, types.CPointer(types.int64))
# Numba only notices changes to the file that a kernel is in.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


@functools.cache
def compile_sweep(program: Program) -> Any:
    """A C function `(first tile, last tile, arguments)`. `cpu.prepare` packs the arguments."""
    key = hashlib.sha256(repr(program).encode() + _SOURCES).hexdigest()[:24]
    steps.PROGRAMS[key] = program
    lanes = lanes_of(program)
    # A pass that writes follows one that read the same maps, whose last tiles are still in the cache.
    backwards = program.results[-1].how == "store"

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

    # Numba names cache files after the function. Under one name, processes that compile different programs at the
    # same time could write to the same entry.
    sweep.__name__ = sweep.__qualname__ = f"sweep_{key}"
    compile_with = functools.partial(numba.cfunc, _SIGNATURE, error_model="numpy")
    try:
        return compile_with(cache=True)(sweep)
    except (RuntimeError, OSError):  # no writable cache folder, or a full one
        return compile_with()(sweep)
