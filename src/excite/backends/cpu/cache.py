"""Compiling a kernel to a C function `(first, last, arguments)`, cached on disk."""

import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import types
from numba.core.caching import IndexDataCacheFile
from numba.core.ccallback import CFunc

_SIGNATURE = types.void(types.int64, types.int64, types.CPointer(types.int64))
# Numba only notices changes to the file that a kernel is in.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


class _CheckedFiles(IndexDataCacheFile):
    """A kernel's cache files, each ending in a digest: Numba would run damaged machine code as it finds it."""

    has_warned = False

    def _dump(self, content: object) -> bytes:
        data = super()._dump(content)
        return data + hashlib.sha256(data).digest()  # pickle stops before it

    def _load_data(self, name: str) -> Any:
        data = Path(self._data_path(name)).read_bytes()
        if hashlib.sha256(data[:-32]).digest() != data[-32:]:
            raise ValueError("the digest differs")
        return super()._load_data(name)

    def load(self, key: object) -> Any:
        try:
            return super().load(key)
        except Exception:  # unpickling a damaged index can raise anything
            if not _CheckedFiles.has_warned:
                _CheckedFiles.has_warned = True
                warnings.warn(f"Excite's kernel cache in {self._cache_path} is damaged: compiling again", stacklevel=2)
            self.flush()
            return None


def key_of(variant: object) -> str:
    return hashlib.sha256(repr(variant).encode() + _SOURCES).hexdigest()[:24]


def compile_kernel(kernel: Callable[[int, int, Any], None], key: str, **options: Any) -> Any:
    # Numba names cache files after the function. Under one name, processes that compile different variants at the
    # same time could write to the same entry.
    kernel.__name__ = kernel.__qualname__ = f"{kernel.__name__}_{key}"
    try:
        function = _uncompiled(kernel, options)
        function.enable_caching()
        function._cache._cache_file.__class__ = _CheckedFiles
        function.compile()
    except (RuntimeError, OSError):  # no writable cache folder, or a full one
        function = _uncompiled(kernel, options)
        function.compile()
    return function


def _uncompiled(kernel: Callable[[int, int, Any], None], options: dict[str, Any]) -> Any:
    return CFunc(kernel, (_SIGNATURE.args, _SIGNATURE.return_type), {}, {"error_model": "numpy", **options})
