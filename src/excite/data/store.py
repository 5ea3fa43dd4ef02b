"""Decoded images in a scratch file: held on the device while they are few, and otherwise streamed."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

IN_MEMORY_BYTES = 256 << 20  # all of CIFAR fits


class Store:
    """`count` images of `[size, size, 3]` bytes, filled in order by `append`.

    A pickle holds just the number of the file, for a process that has inherited it. So all read one copy.
    """

    def __init__(self, count: int, size: int, scratch: Path | None = None) -> None:
        # The file has no name, so not even a killed process leaves it behind.
        self._open(count, size, tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115

    def _open(self, count: int, size: int, file: IO[bytes]) -> None:
        self.count, self.size, self._file = count, size, file
        self._held: Tensor | None = None
        weakref.finalize(self, file.close)

    def fileno(self) -> int:
        return self._file.fileno()

    def __getstate__(self) -> tuple[int, int, int]:
        return self.count, self.size, self.fileno()

    def __setstate__(self, state: tuple[int, int, int]) -> None:
        count, size, inherited = state
        self._open(count, size, os.fdopen(os.dup(inherited), "rb"))

    def append(self, pixels: np.ndarray) -> None:
        self._file.write(np.ascontiguousarray(pixels).data)
        self._file.flush()

    def batches(self, indices: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
        """The images at each tensor of indices, on `device`. Streaming keeps one batch ahead."""
        if self.count * self.size**2 * 3 <= IN_MEMORY_BYTES:
            held = self._held = (torch.from_numpy(self._mapped("c")) if self._held is None else self._held).to(device)
            for batch in indices.to(device) if isinstance(indices, Tensor) else indices:  # an epoch in one copy
                yield held.index_select(0, batch.to(device))
            return
        with ThreadPoolExecutor(1) as reader:
            ahead = None
            for batch in indices:
                current, ahead = ahead, reader.submit(self._read, batch.numpy(), device.type == "cuda")
                if current:
                    yield current.result().to(device, non_blocking=True)
            if ahead:
                yield ahead.result().to(device, non_blocking=True)

    def _mapped(self, mode: Any) -> np.ndarray:
        return np.memmap(self._file, np.uint8, mode, shape=(self.count, self.size, self.size, 3))

    def _read(self, indices: np.ndarray, pinned: bool) -> Tensor:
        """The file is mapped anew each time, or every page that was ever read would count as this process's memory."""
        batch = torch.empty(len(indices), self.size, self.size, 3, dtype=torch.uint8, pin_memory=pinned)
        np.take(self._mapped("r"), indices, axis=0, out=batch.numpy())
        return batch
