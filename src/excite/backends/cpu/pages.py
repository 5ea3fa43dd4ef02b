"""Huge pages for large results, as NumPy asks for them.

glibc gives a large tensor fresh memory, and faulting that in 4 KiB at a time takes several times as long as a pass.
"""

import ctypes
import mmap

from torch import Tensor

_HUGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only

if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def on_huge_pages(fresh: Tensor) -> Tensor:
    """For a dense tensor that is about to be written whole. The system is free to decline."""
    if fresh.nbytes >= 2 * _HUGE and _ADVICE is not None:
        skipped = -fresh.data_ptr() % _HUGE
        _madvise(fresh.data_ptr() + skipped, (fresh.nbytes - skipped) // _HUGE * _HUGE, _ADVICE)
    return fresh
