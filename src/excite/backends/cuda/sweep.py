"""The Triton code of a pass.

A block takes some columns of one sample and walks down a tile of rows. It writes its own partial reductions, so the
order in which blocks run changes no bit. Offsets to a sample and a row are 64-bit.
"""

import math

from triton import cdiv, next_power_of_2

from ...kernels.launch import Job
from ...kernels.program import Program
from .tasks import Sweep, Tiling
from .text import OPS, START, Axis, Text, peak, total

_STEP_BYTES = 4096  # of a map at a time: two wide loads for each thread of four warps
_MAX_COLUMNS = 256
_RESIDENT = 4  # blocks that a multiprocessor runs at once
_MAX_BLOCKS = 16  # for each multiprocessor: a few rounds, so that the last is not much of the time
_WORTH_A_BLOCK = 8  # steps
_MIN_REDUCED_ROWS = 32  # each tile writes its column reductions, so it should cover enough rows to make that cheap
_MAX_TILE_STEPS = 256  # bounds the rounding error of a running sum


def tile(job: Job, multiprocessors: int, least_parts: int) -> Tiling:
    """Enough blocks to fill the device, and more only while each has work to make up for its start."""
    columns = min(max(16, next_power_of_2(job.columns)), _MAX_COLUMNS)
    # Fewer where loads cannot be wide, as each element then takes registers for its address.
    elements = min(_STEP_BYTES // job.operands["x"].itemsize, 256 * max(2, math.gcd(job.columns, 8)))
    rows, column_tiles = max(1, elements // columns), cdiv(job.columns, columns)
    each = job.samples * column_tiles * cdiv(job.rows, rows) / multiprocessors  # steps for each multiprocessor
    steps = math.ceil(max(2, each / _MAX_BLOCKS, min(each / _RESIDENT, _WORTH_A_BLOCK)))
    if any(result.role == "column" for result in job.program.results):
        steps = max(steps, cdiv(_MIN_REDUCED_ROWS, rows))
    row_tiles = max(round(job.rows / (rows * steps)), cdiv(job.rows, rows * _MAX_TILE_STEPS))
    tile_rows = rows * cdiv(job.rows, rows * row_tiles)
    return Tiling(rows, columns, tile_rows, cdiv(job.rows, tile_rows), column_tiles, least_parts)


def blocks_of(task: Sweep) -> int:
    return task.job.samples * task.tiling.row_tiles * task.tiling.column_tiles


def write_sweep(text: Text, task: Sweep) -> None:
    tiling, program = task.tiling, task.job.program
    wide = "tl.float64" if program.operands[0].dtype == "float64" else "tl.float32"
    _find_tile(text, task.job, tiling)
    loads = _loads(text, task)
    for i, buffer in enumerate(task.writes):
        text.add(f"out{i} = tl.multiple_of({text.pointer(buffer)}, 16)")
    text.add(
        f"down = tl.arange(0, {tiling.rows})[:, None]",
        "within = down * columns + column",
        "top = 0",
    )
    body = [
        "row = first_row + top + down",
        "in_rows = down < height - top",
        "inside = in_rows & in_columns",
        "at = (sample * rows + first_row + top) * columns + within",
    ]
    maps = [i for i, operand in enumerate(program.operands) if operand.role == "map"]
    for i in maps if len(maps) == 1 else ():
        # One map's loads are too few to keep the memory busy, so they run a step ahead.
        text.add(
            f"next{i} = tl.load(in{i} + (sample * rows + first_row) * columns + within, (down < height) & in_columns)"
        )
        later = f"tl.load(in{i} + at + {tiling.rows} * columns, (down < height - top - {tiling.rows}) & in_columns)"
        body += [f"this{i} = next{i}", f"next{i} = {later}"]
        loads[i] = f"this{i}"
    body += _steps(text, program, loads, wide)
    after = []
    for i, (role, how, step) in enumerate(program.results):
        if role == "map":
            body.append(f"tl.store(out{i} + at, v{step}, inside)")
        elif role == "row":
            new = f"inside.to({wide})" if how == "ties" else f"tl.where(in_columns, v{step}, {START[how]})"
            body += [f"part{i} = {new}", f"total{i} = {_reduce(how, i, 1)}"]
            body += _store_part(i, how, "row", "column", tiling.least_parts)
        else:
            text.add(f"part{i} = tl.full(({tiling.rows}, {tiling.columns}), {START[how]}, {wide})")
            body += _merge(how, i, f"v{step}")
            after += [f"total{i} = {_reduce(how, i, 0)}", *_store_part(i, how, "column", "row", tiling.least_parts)]
    with text.block("while top < height:"):
        text.add(*body, f"top += {tiling.rows}")
    text.add(*after)


def _find_tile(text: Text, job: Job, tiling: Tiling) -> None:
    factor = math.gcd(job.columns, 8)  # the compiler uses wide loads if it knows this
    text.add(
        f"rows = {text.number(job.rows, letter='l')}.to(tl.int64)",
        f"columns = {text.number(job.columns // factor, letter='l')}.to(tl.int64) * {factor}",
        f"row_tiles = {text.number(tiling.row_tiles)}",
        f"column_tiles = {text.number(tiling.column_tiles)}",
        f"tile_rows = {text.number(tiling.tile_rows)}",
        "column_tile = block % column_tiles",
        "row_tile = block // column_tiles % row_tiles",
        "sample = (block // column_tiles // row_tiles).to(tl.int64)",
        f"column = column_tile.to(tl.int64) * {tiling.columns} + tl.arange(0, {tiling.columns})[None, :]",
        "in_columns = column < columns",
        "first_row = row_tile.to(tl.int64) * tile_rows",
        "height = tl.minimum(rows - first_row, tile_rows).to(tl.int32)",
    )


def _loads(text: Text, task: Sweep) -> dict[int, str]:
    """Each operand as an expression. Those of the columns are computed here, before the loop."""
    roles = [operand.role for operand in task.job.program.operands]
    by_column = {i: value for i, value in enumerate(task.values) if roles[i] == "column"}
    names = text.compute(list(by_column.values()), [Axis("sample"), Axis("column", "in_columns")])
    loads = dict(zip(by_column, names, strict=True))
    for i, value in enumerate(task.values):
        if roles[i] == "map":
            text.add(f"in{i} = tl.multiple_of({text.pointer(value.buffer)}, 16)")
            loads[i] = f"tl.load(in{i} + at, inside)"
        elif roles[i] == "row":  # `row * 0` gives the address its shape, where there is just one row
            loads[i] = f"tl.load({text.address(value, [Axis('sample'), Axis('row')])} + row * 0, in_rows)"
    return loads


def _steps(text: Text, program: Program, loads: dict[int, str], wide: str) -> list[str]:
    """Add the steps that are the same for all rows, and return the others, for the loop."""
    varying: dict[int, str] = {}
    for i, (op, inputs, value) in enumerate(program.steps):
        if op == "load":
            formula = f"{loads[int(value)]}.to({wide})"
        elif op == "constant":
            formula = f"tl.full((), {value}, {wide})"
        elif op in ("rows", "columns", "row", "column"):
            formula = f"{op}.to({wide})"
        else:
            formula = OPS[op].format(*(f"v{j}" for j in inputs))
        if varying.keys() & inputs or op == "row" or (op == "load" and program.operands[int(value)].role != "column"):
            varying[i] = f"v{i} = {formula}"
        else:
            text.add(f"v{i} = {formula}")
    return list(varying.values())


def _store_part(i: int, how: str, role: str, across: str, least: int) -> list[str]:
    place = f"out{i} + (sample * tl.maximum({across}_tiles, {least}) + {across}_tile) * {role}s + {role}"
    is_alone = f"{role} * 0 + {across}_tiles == 1"  # with the mask's shape, which Triton's interpreter needs
    neutral = f"tl.store({place} + {role}s, {START[how]}, in_{role}s & ({is_alone}))"
    return [f"tl.store({place}, total{i}, in_{role}s)", *[neutral] * (least - 1)]


def _merge(how: str, i: int, new: str) -> list[str]:
    """Take a step's rows into a column reduction. Columns that are out of range may hold anything."""
    if how in ("ties", "winner"):  # of the maximum before it, which start again when that rises
        joined = f"part{i} + 1" if how == "ties" else f"tl.maximum(part{i}, {new})"
        return [
            f"part{i} = tl.where(in_rows & (new{i - 1} > old{i - 1}), 0.0, part{i})",
            f"part{i} = tl.where(in_rows & (new{i - 1} >= old{i - 1}), {joined}, part{i})",
        ]
    merged = OPS["max" if how == "max" else "add"].format(f"old{i}", new)
    return [f"old{i}, new{i} = part{i}, {new}", f"part{i} = tl.where(in_rows, {merged}, old{i})"]


def _reduce(how: str, i: int, axis: int) -> str:
    if how == "max":
        return peak(f"part{i}", axis)
    part = f"part{i}" if how == "sum" else f"tl.where(part{i - 1} == total{i - 1}, part{i}, 0.0)"
    return peak(part, axis) if how == "winner" else total(part, axis)
