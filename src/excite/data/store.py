"""Decoded images: in memory, on the device, while they are few, and otherwise streamed from a scratch file."""

import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

IN_MEMORY_BYTES = 256 << 20  # all of CIFAR fits


class Store:
    """`count` images of `[size, size, 3]` bytes, filled in order by `append`."""

    def __init__(self, count: int, size: int, scratch: Path | None = None) -> None:
        self.size, self._bytes, self._filled = size, size * size * 3, 0
        self._pixels: Tensor | None = None
        if count * self._bytes <= IN_MEMORY_BYTES:
            self._pixels = torch.empty(count, size, size, 3, dtype=torch.uint8)
        else:  # it has no name, so not even a killed process leaves it behind
            self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
            self._lock = threading.Lock()

    def append(self, pixels: np.ndarray) -> None:
        if self._pixels is None:
            self._file.write(np.ascontiguousarray(pixels).data)
        else:
            self._pixels.numpy()[self._filled : self._filled + len(pixels)] = pixels
        self._filled += len(pixels)

    def batches(self, indices: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
        """The images at each tensor of indices, on `device`. Reading from disk keeps one batch ahead."""
        if self._pixels is not None:
            self._pixels = self._pixels.to(device)
            for batch in indices.to(device) if isinstance(indices, Tensor) else indices:  # an epoch in one copy
                yield self._pixels.index_select(0, batch.to(device))
            return
        with ThreadPoolExecutor(1) as reader:
            ahead = None
            for batch in indices:
                current, ahead = ahead, reader.submit(self._read, batch.tolist(), device.type == "cuda")
                if current:
                    yield current.result().to(device, non_blocking=True)
            if ahead:
                yield ahead.result().to(device, non_blocking=True)

    def _read(self, indices: list[int], pinned: bool) -> Tensor:
        batch = torch.empty(len(indices), self.size, self.size, 3, dtype=torch.uint8, pin_memory=pinned)
        with self._lock:
            for image, index in zip(batch.numpy(), indices, strict=True):
                self._file.seek(index * self._bytes)
                self._file.readinto(image.data)
        return batch
