"""The CPU back end: Numba kernels on PyTorch's own threads."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.launch import Job, Kernel
from ...kernels.program import Program
from . import spares
from .kernel import compile_sweep
from .lowering import LOWERINGS
from .pages import on_huge_pages
from .pointwise import launch_pointwise
from .routines import count
from .spares import empty_like
from .stencil import convolve, gradients
from .steps import MAX_TILE_COLUMNS
from .tape import Tape
from .threads import THREAD_WORK, Launch

__all__ = ["LOWERINGS", "Tape", "convolve", "count", "empty_like", "gradients", "launch_pointwise"]

STAND_INS = "cpu"
_MAX_TILE_ROWS = 1024  # bounds the rounding error of a running sum
_STREAMED_BYTES = 20 << 20  # with the map that it is computed from, more than a last-level cache holds
_TILES_WANTED = 16  # fixed, so that results do not depend on the number of threads


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _streamed(job: Job) -> Program:
    """The job's program, writing its map past the cache if that is too large to stay there and its rows are aligned."""
    program, dtype = job.program, job.program.operands[0].dtype
    if dtype != "float32" or job.columns % 16 or 4 * job.samples * job.rows * job.columns < _STREAMED_BYTES:
        return program
    return program._replace(results=tuple(r._replace(how="stream") if r.role == "map" else r for r in program.results))


def _packing(job: Job) -> int:
    """How many rows to take as one. Those of an image's three channels would leave most of a vector empty."""
    roles = [item[0] for item in (*job.program.operands, *job.program.results)]
    has_indices = any(step.op in ("row", "column") for step in job.program.steps)
    is_many = job.rows >= 256 and job.samples * job.rows > 2048
    if job.columns >= 64 or job.columns % 16 == 0 or not is_many or "row" in roles or has_indices:
        return 1
    counts = (16, *range(4, min(256, MAX_TILE_COLUMNS // job.columns)), 3, 2)
    return next((each for each in counts if job.rows % each == 0), 1)


def prepare(job: Job) -> Kernel:
    pack, true_rows = _packing(job), job.rows
    repeated = [i for i, operand in enumerate(job.program.operands) if pack > 1 and operand.role == "column"]
    strides = tuple(stride * pack if i in repeated else stride for i, stride in enumerate(job.sample_strides))
    job = job._replace(rows=job.rows // pack, columns=job.columns * pack, sample_strides=strides)

    column_tiles = _ceil(job.columns, MAX_TILE_COLUMNS)
    tile_columns = min(job.columns, _ceil(job.columns, column_tiles * 16) * 16)
    column_tiles = _ceil(job.columns, tile_columns)
    for_threads = min(_ceil(_TILES_WANTED, job.samples * column_tiles), job.rows * tile_columns // THREAD_WORK)
    tile_rows = _ceil(job.rows, max(_ceil(job.rows, _MAX_TILE_ROWS), for_threads))
    row_tiles = _ceil(job.rows, tile_rows)

    tiles, grain = job.samples * row_tiles * column_tiles, _ceil(THREAD_WORK, tile_rows * tile_columns)
    sizes = (job.rows, job.columns, tile_rows, tile_columns, row_tiles, column_tiles, true_rows, *job.sample_strides)
    address = compile_sweep(_streamed(job)).address

    def launch(tensors: list[Tensor]) -> None:
        for i in repeated:
            tensors[i] = tensors[i].unsqueeze(-2).expand(*tensors[i].shape[:-1], pack, -1).contiguous()
        for result in tensors[len(job.program.operands) :]:
            on_huge_pages(result)
        Launch(address, tiles, grain, sizes, tensors).run()

    return Kernel(launch, row_tiles * pack, column_tiles)  # packed rows leave partial reductions side by side


def probe(device: torch.device) -> None:
    """This module has been imported, so Numba is there."""


def check_tapes(*recorded: object) -> None:
    """The tests run these very kernels, which is not so for a GPU's."""


def lend(tensor: Tensor) -> Callable[[Tensor], None]:
    """Let later results take the memory of this map, and of those given to the function, for as long as that lives."""
    return spares.offer(tensor).offer
