"""The Triton kernel of a program, as source text.

An instance of the kernel takes `COLUMNS` columns of one sample and walks down a tile of rows, `ROWS` at a time. It
writes its own partial reductions, so there are no atomics. Offsets to a sample and a row are 64-bit.
"""

from ..program import Program

_OPS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "abs": "tl.abs({})",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
    "where": "tl.where({}, {}, {})",
}
_START = {"sum": "0.0", "max": 'float("-inf")', "ties": "0.0"}

SIZES = ("rows", "column_groups", "tile_rows", "row_tiles", "column_tiles")

_KERNEL = """\
def sweep({pointers}, {sizes}, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    columns = column_groups.to(tl.int64) * ALIGN  # a known factor lets the compiler use wide loads
    index = tl.program_id(0)
    column_tile = index % column_tiles
    row_tile = index // column_tiles % row_tiles
    sample = (index // column_tiles // row_tiles).to(tl.int64)
    column = column_tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_columns = column < columns
    top = row_tile.to(tl.int64) * tile_rows
    bottom = tl.minimum(top + tile_rows, rows)
    {before}
    while top < bottom:
        row = top + tl.arange(0, ROWS)[:, None]
        in_rows = row < bottom
        inside = in_rows & in_columns
        at = (sample * rows + row) * columns + column
        {body}
        top += ROWS
    {after}
"""


def pointer_names(program: Program) -> list[str]:
    return [f"in{i}" for i in range(len(program.operands))] + [f"out{i}" for i in range(len(program.results))]


def kernel_source(program: Program, shared: tuple[bool, ...]) -> str:
    """`shared` says of each operand whether it is the same for all samples."""
    wide = "tl.float64" if program.operands[0].dtype == "float64" else "tl.float32"
    before: list[str] = []
    body: list[str] = []
    after: list[str] = []
    varies: set[int] = set()  # steps that depend on the row, and so belong in the loop
    for i, (op, inputs, value) in enumerate(program.steps):
        if op == "load":
            role = program.operands[int(value)].role
            offset = "at" if role == "map" else role if shared[int(value)] else f"sample * {role}s + {role}"
            mask = "inside" if role == "map" else f"in_{role}s"
            text = f"tl.load(in{int(value)} + {offset}, {mask}, 0.0).to({wide})"
        elif op == "constant":
            text = f"tl.full((1, 1), {value}, {wide})"
        elif op in ("rows", "columns"):
            text = f"{op}.to({wide})"
        else:
            text = _OPS[op].format(*(f"v{j}" for j in inputs))
        if varies.intersection(inputs) or (op == "load" and role != "column"):
            varies.add(i)
        (body if i in varies else before).append(f"v{i} = {text}")

    for i, (role, how, step) in enumerate(program.results):
        if role == "map":
            body.append(f"tl.store(out{i} + at, v{step}.to(out{i}.dtype.element_ty), inside)")
            continue
        new = f"inside.to({wide})" if how == "ties" else f"tl.where(inside, v{step}, {_START[how]})"
        if role == "row":
            body += [f"part{i} = {new}", f"total{i} = {_reduce(how, i, 1)}"]
            body.append(f"tl.store(out{i} + (sample * column_tiles + column_tile) * rows + row, total{i}, in_rows)")
        else:
            before.append(f"part{i} = tl.full((ROWS, COLUMNS), {_START[how]}, {wide})")
            body += [f"new{i} = {new}", *_merge(how, i)]
            after.append(f"total{i} = {_reduce(how, i, 0)}")
            after.append(f"tl.store(out{i} + (sample * row_tiles + row_tile) * columns + column, total{i}, in_columns)")
    return _KERNEL.format(
        pointers=", ".join(pointer_names(program)),
        sizes=", ".join(SIZES),
        before="\n    ".join(before),
        body="\n        ".join(body),
        after="\n    ".join(after),
    )


def _merge(how: str, i: int) -> list[str]:
    if how == "max":
        return [f"old{i} = part{i}", f"part{i} = tl.where((old{i} > new{i}) | (old{i} != old{i}), old{i}, new{i})"]
    if how == "ties":  # only the side with the larger maximum keeps its count
        old, new = f"old{i - 1}", f"new{i - 1}"
        return [f"part{i} = tl.where({new} <= {old}, part{i}, 0.0) + tl.where({old} <= {new}, new{i}, 0.0)"]
    return [f"part{i} += new{i}"]


def _reduce(how: str, i: int, axis: int) -> str:
    def total(of: str) -> str:
        return f"tl.sum({of}, {axis}, keep_dims=True)"

    if how == "max":  # tl.max skips NaNs, so add them back
        return f"tl.max(part{i}, {axis}, keep_dims=True) + " + total(f"tl.where(part{i} != part{i}, part{i}, 0.0)")
    return total(f"tl.where(part{i - 1} == total{i - 1}, part{i}, 0.0)" if how == "ties" else f"part{i}")
