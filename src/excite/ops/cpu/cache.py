"""Compiling a kernel to a C function `(first, last, arguments)`, cached on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types

_SIGNATURE = types.void(types.int64, types.int64, types.CPointer(types.int64))
# Numba only notices changes to the file that a kernel is in.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def key_of(variant: object) -> str:
    return hashlib.sha256(repr(variant).encode() + _SOURCES).hexdigest()[:24]


def compile_kernel(kernel: Callable[[int, int, Any], None], key: str, **options: Any) -> Any:
    # Numba names cache files after the function. Under one name, processes that compile different variants at the
    # same time could write to the same entry.
    kernel.__name__ = kernel.__qualname__ = f"{kernel.__name__}_{key}"
    compile_with = functools.partial(numba.cfunc, _SIGNATURE, error_model="numpy", **options)
    try:
        return compile_with(cache=True)(kernel)
    except (RuntimeError, OSError):  # no writable cache folder, or a full one
        return compile_with()(kernel)
