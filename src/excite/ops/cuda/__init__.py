"""The CUDA back end: Triton kernels."""

import functools
import hashlib
import linecache
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Job, Kernel
from ..program import Program
from .source import SIZES, kernel_source

_BLOCK = 2048  # elements at a time: sixteen for each thread of four warps
_TILES_WANTED = 1024  # several for each multiprocessor; fixed, so that results do not depend on the GPU
_MAX_TILE_BLOCKS = 256  # bounds the rounding error of a running sum

# A backward pass finds the maxima by recomputing the forward's bits, which a fused multiply-add in one would change.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


@functools.cache
def jit(program: Program, shared: tuple[bool, ...]) -> Any:
    source = kernel_source(program, shared)
    file = f"<excite kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # Triton reads it back
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope["sweep"], do_not_specialize=SIZES)


def block_shape(columns: int) -> dict[str, int]:
    width = min(max(16, triton.next_power_of_2(columns)), _BLOCK)
    return {"ROWS": _BLOCK // width, "COLUMNS": width, "ALIGN": math.gcd(columns, 8)}


def prepare(job: Job) -> Kernel:
    block = block_shape(job.columns)
    column_tiles, blocks = triton.cdiv(job.columns, block["COLUMNS"]), triton.cdiv(job.rows, block["ROWS"])
    # Each tile writes its column reductions, so it should cover enough rows to make that cheap.
    fewest = triton.cdiv(64, block["ROWS"]) if any(result.role == "column" for result in job.program.results) else 1
    wanted = triton.cdiv(blocks, triton.cdiv(_TILES_WANTED, job.samples * column_tiles))
    tile_rows = block["ROWS"] * min(max(wanted, fewest), _MAX_TILE_BLOCKS)
    row_tiles = triton.cdiv(job.rows, tile_rows)

    kernel = jit(job.program, tuple(stride == 0 for stride in job.sample_strides))
    on_grid = kernel[(job.samples * row_tiles * column_tiles,)]
    sizes = (job.rows, job.columns // block["ALIGN"], tile_rows, row_tiles, column_tiles)

    def launch(tensors: list[Tensor]) -> None:
        with torch.cuda.device_of(tensors[0]):  # Triton launches on the current device
            on_grid(*tensors, *sizes, **block, **OPTIONS)

    return Kernel(launch, row_tiles, column_tiles)
