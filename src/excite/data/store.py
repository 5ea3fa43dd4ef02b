"""Decoded images in a scratch file: held on the device while they are few, and otherwise streamed."""

import math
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

from .._sizes import Shape

IN_MEMORY_BYTES = 256 << 20  # all of CIFAR fits


class Store:
    """`count` images of `[*shape, 3]` bytes, filled in order by `append`.

    A pickle holds just the number of the file, for a process that has inherited it. So all read one copy.
    """

    def __init__(self, count: int, shape: Shape, scratch: Path | None = None) -> None:
        # The file has no name, so not even a killed process leaves it behind.
        self._open(count, shape, tempfile.TemporaryFile(dir=scratch, buffering=0))  # noqa: SIM115
        self._folder = scratch or tempfile.gettempdir()

    def _open(self, count: int, shape: Shape, file: IO[bytes]) -> None:
        self.count, self.shape, self._file = count, shape, file
        self._held: Tensor | None = None
        weakref.finalize(self, file.close)

    def fileno(self) -> int:
        return self._file.fileno()

    def __getstate__(self) -> tuple[int, Shape, int]:
        return self.count, self.shape, self.fileno()

    def __setstate__(self, state: tuple[int, Shape, int]) -> None:
        count, shape, inherited = state
        self._open(count, shape, os.fdopen(os.dup(inherited), "rb"))

    def append(self, pixels: np.ndarray) -> None:
        try:
            rest = np.ascontiguousarray(pixels).reshape(-1).data
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            need = f"the decoded images take {self.count * math.prod(self.shape) * 3 / 1e6:,.0f} MB there"
            raise OSError(error.errno, f"{error.strerror}: {need}", str(self._folder)) from None

    def batches(self, indices: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
        """The images at each tensor of indices, on `device`. Streaming keeps one batch ahead."""
        if self.count * math.prod(self.shape) * 3 <= IN_MEMORY_BYTES:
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
        return np.memmap(self._file, np.uint8, mode, shape=(self.count, *self.shape, 3))

    def _read(self, indices: np.ndarray, pinned: bool) -> Tensor:
        """The file is mapped anew each time, or every page that was ever read would count as this process's memory."""
        batch = torch.empty(len(indices), *self.shape, 3, dtype=torch.uint8, pin_memory=pinned)
        np.take(self._mapped("r"), indices, axis=0, out=batch.numpy())
        return batch
