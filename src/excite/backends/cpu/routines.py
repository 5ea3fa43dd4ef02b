"""For a tape: matrix products by the BLAS that PyTorch ships, and counting a BatchNorm's batches."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .cache import compile_kernel, key_of
from .native import address, call, pointer, stack
from .threads import THREAD_WORK, Launch, address_of

_MANY_SAMPLES = 64
_SET_THREADS = address_of("MKL_Set_Num_Threads_Local") or 0  # MKL's own threads would hang after a fork
_GEMM = {torch.float32: address_of("sgemm_"), torch.float64: address_of("dgemm_")}


@functools.cache
def _counter() -> Any:
    def add(first: int, last: int, arguments: Any) -> None:
        pointer(arguments[1], 0)[0] += arguments[0]

    return compile_kernel(add, key_of(None))


def count(counter: Tensor, step: int) -> None:
    Launch(_counter().address, 1, 1, (step,), [counter]).run()


@functools.cache
def _gemm() -> Any:
    """Computes some of the rows, or some of the columns. Fortran takes even letters and sizes by address."""

    def gemm(first: int, last: int, arguments: Any) -> None:
        at, own = address(arguments), stack()
        pointer(own, 0)[0] = last - first
        m, n = (at + 24, own) if arguments[9] else (own, at + 32)
        a, b = arguments[15] + first * arguments[11], arguments[16] + first * arguments[12]
        one, zero, out = arguments[14], arguments[17], arguments[18] + first * arguments[13]
        set_threads = arguments[10]
        threads = call(set_threads, (1,)) if set_threads else 0
        call(arguments[0], (at + 8, at + 16, m, n, at + 40, one, a, at + 48, b, at + 56, zero, out, at + 64))
        if set_threads:
            call(set_threads, (threads,))

    return compile_kernel(gemm, key_of(None))


def _for_blas(matrix: Tensor) -> tuple[Tensor, int, int]:
    """The matrix, the letter that makes BLAS read its transpose, and its leading dimension."""
    if not matrix.is_contiguous() and matrix.mT.is_contiguous():
        return matrix, ord("T"), matrix.size(0)
    return matrix.contiguous(), ord("N"), matrix.size(1)


def multiply(a: Tensor, b: Tensor, one: Tensor, zero: Tensor) -> Tensor:
    """`a @ b`. BLAS goes by columns, so it computes `b.T @ a.T`."""
    gemm = _GEMM.get(a.dtype)
    if not gemm or a.dtype != b.dtype or a.size(1) != b.size(0) or not (a.numel() and b.numel()):
        raise NotImplementedError
    (a, a_letter, a_step), (b, b_letter, b_step) = _for_blas(a), _for_blas(b)
    out = a.new_empty(a.size(0), b.size(1))
    (rows, inner), columns = a.shape, b.size(1)
    # Threads keep the samples that they had in the passes, or else share the weights.
    by_rows = rows >= columns or (a_letter == ord("N") and rows >= _MANY_SAMPLES)
    steps = (0, a.stride(0), columns) if by_rows else (b.stride(1), 0, 1)
    sizes = (gemm, b_letter, a_letter, columns, rows, inner, b_step, a_step, columns, by_rows, _SET_THREADS)
    items, others = (rows, columns) if by_rows else (columns, rows)
    grain = math.ceil(THREAD_WORK / (inner * max(others / 16, 2)))
    Launch(
        _gemm().address, items, grain, (*sizes, *[a.itemsize * step for step in steps]), [one, b, a, zero, out]
    ).run()
    return out
