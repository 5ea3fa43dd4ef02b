"""Giving the memory of a short-lived map to the next result of its size.

GCT's output is dropped after its convolution, and again in the backward pass. glibc would unmap it if it is large.
Otherwise it leaves a hole, a few bytes too small for the next aligned request of that size, and the heap grows.
"""

import sys
import weakref

import torch
from torch import Tensor, UntypedStorage

from ... import _compat
from .pages import on_huge_pages

_SMALLEST = 1 << 18  # bytes
_SIZES = 3  # as many as a residual block has


def _holders(storage: UntypedStorage) -> tuple[int, int]:
    return _compat.count_owners(storage), sys.getrefcount(storage)


class Spares:
    """The last maps that were offered, by their bytes. They are freed with the last reference to this object."""

    def __init__(self) -> None:
        self._storages: dict[int, UntypedStorage] = {}
        probe = torch.empty(1, device="cpu").untyped_storage()
        self._unused = _holders(probe)

    def offer(self, tensor: Tensor) -> None:
        self._storages[tensor.nbytes] = tensor.untyped_storage()
        for size in list(self._storages)[:-_SIZES]:
            self._storages.pop(size, None)

    def take(self, size: int) -> UntypedStorage | None:
        """Only memory that nobody can still see: a hook may have kept the map."""
        storage = self._storages.pop(size, None)
        is_free = storage is not None and _holders(storage) == self._unused
        return storage if is_free and storage.nbytes() == size and not storage.is_shared() else None  # type: ignore[union-attr]


_current: weakref.WeakValueDictionary[None, Spares] = weakref.WeakValueDictionary()


def offer(tensor: Tensor) -> Spares:
    """The caller keeps the result for as long as reuse is likely."""
    spares = _current.get(None) or _current.setdefault(None, Spares())
    spares.offer(tensor)
    return spares


def empty_like(x: Tensor) -> Tensor:
    """For a dense tensor that is about to be written whole."""
    if x.nbytes < _SMALLEST:
        return torch.empty_like(x)
    if (spares := _current.get(None)) and (storage := spares.take(x.nbytes)) is not None:
        return x.new_empty(0).set_(storage, 0, x.shape, x.stride())
    return on_huge_pages(torch.empty_like(x))
