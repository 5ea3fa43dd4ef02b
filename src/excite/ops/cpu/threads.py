"""Runs a compiled kernel on PyTorch's thread pool, through `torch_parallel_for` of its stable C interface.

Numba's own pool is never started. It would overwrite `torch.set_num_threads`, spin against PyTorch's threads for the
same cores, need a system OpenMP, and abort after a fork or when called from two Python threads.
"""

import ctypes
import sys
from pathlib import Path

import torch

from .. import backends

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")

_parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _LIBRARY)).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p]
_parallel_for.restype = ctypes.c_int32


def parallel_for(count: int, grain: int, kernel: int, arguments: bytes) -> None:
    """Call `kernel(first, last, arguments)` on ranges that cover `count`, at least `grain` long, without the GIL."""
    if backends.is_forked:  # OpenMP's threads do not survive a fork
        grain = count
    if _parallel_for(0, count, grain, kernel, arguments):
        raise RuntimeError("PyTorch's thread pool could not run a kernel")
