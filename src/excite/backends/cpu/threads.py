"""Runs a compiled kernel on PyTorch's thread pool, through `torch_parallel_for` of its stable C interface.

Numba's own pool is never started. It would overwrite `torch.set_num_threads`, spin against PyTorch's threads for the
same cores, need a system OpenMP, and abort after a fork or when called from two Python threads.
"""

import ctypes
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels import choice

THREAD_WORK = 32768  # elements that are worth waking a thread for
POOL_FAILED = "PyTorch's thread pool could not run a kernel"

_FILE = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
_LIBRARY = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _FILE))

_parallel_for = _LIBRARY.torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p]
_parallel_for.restype = ctypes.c_int32


def address_of(function: str) -> int | None:
    """Of a C function in PyTorch's library, or in one that it links."""
    return ctypes.cast(_LIBRARY[function], ctypes.c_void_p).value if hasattr(_LIBRARY, function) else None


class Launch(NamedTuple):
    """`kernel(first, last, arguments)` on ranges that cover `items`. The arguments are the sizes, then addresses."""

    kernel: int
    items: int
    grain: int  # the shortest range
    sizes: Sequence[int]
    tensors: Sequence[Tensor]

    def run(self) -> None:
        """Without the GIL; or, while a tape is being recorded, not yet."""
        if choice.thread.launches is not None:
            choice.thread.launches.append(self)
            return
        values = (*self.sizes, *[tensor.data_ptr() for tensor in self.tensors])
        grain = self.items if choice.is_forked else self.grain  # OpenMP's threads do not survive a fork
        if _parallel_for(0, self.items, grain, self.kernel, struct.pack(f"{len(values)}q", *values)):
            raise RuntimeError(POOL_FAILED)
