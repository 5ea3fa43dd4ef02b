"""Recorded launches as a table, and the native loop that plays it."""

import ctypes
import functools
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels import choice
from ...tapes.lowering import held_as
from ...tapes.slots import SCRATCH, Places, room_for, used_by
from .cache import compile_kernel, key_of
from .native import STACK_BYTES, call, pointer, stack
from .pages import on_huge_pages
from .threads import POOL_FAILED, Launch, address_of

_HEAD = 4  # arguments before the slots


@functools.cache
def _player() -> Any:
    def play(first: int, last: int, arguments: Any) -> None:
        tape, parallel_for, status, is_serial = pointer(arguments[0], 0), arguments[1], arguments[2], arguments[3]
        own, small = stack(), stack()
        filled, at = pointer(own, 0), 0
        scratch = arguments[_HEAD + SCRATCH] or small
        for _ in range(first, last):
            kernel, items, grain, sizes, tensors = tape[at], tape[at + 1], tape[at + 2], tape[at + 3], tape[at + 4]
            at += 5
            for i in range(sizes):
                filled[i] = tape[at + i]
            at += sizes
            for i in range(tensors):
                filled[sizes + i] = (scratch if tape[at] == SCRATCH else arguments[_HEAD + tape[at]]) + tape[at + 1]
                at += 2
            if call(parallel_for, (0, items, items if is_serial else grain, kernel, own)):
                pointer(status, 0)[0] = 1
                return

    kind = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
    compiled = compile_kernel(play, key_of(None))
    return compiled, kind(compiled.address)


class Tape:
    def __init__(self, launches: Sequence[Launch], places: Places, slots: int, device: torch.device) -> None:
        """Whatever has no place goes to scratch memory, and makes room for others after its last launch."""
        self._constants = [storage for storage in used_by(launches) if hasattr(storage, "constant")]
        places = places | {storage: (0, storage.data_ptr()) for storage in self._constants}
        words, self.scratch = [], 0
        last = {tensor.untyped_storage(): i for i, launch in enumerate(launches) for tensor in launch.tensors}
        free: dict[int, list[int]] = defaultdict(list)
        for i, launch in enumerate(launches):
            if 8 * (len(launch.sizes) + len(launch.tensors)) > STACK_BYTES:
                raise NotImplementedError
            words += [launch.kernel, launch.items, launch.grain, len(launch.sizes), len(launch.tensors), *launch.sizes]
            for tensor in launch.tensors:
                storage, room = tensor.untyped_storage(), room_for(tensor)
                if storage not in places:
                    places[storage] = SCRATCH, free[room].pop() if free[room] else self.scratch
                    self.scratch = max(self.scratch, places[storage][1] + room)
                slot, offset = places[storage]
                words += [slot, offset + int(tensor.storage_offset()) * held_as(tensor.dtype).itemsize]
            for storage, tensor in used_by([launch]).items():
                if last[storage] == i and places[storage][0] == SCRATCH:
                    free[room_for(tensor)].append(places[storage][1])
        self.length = len(launches)
        self._words, self._status = np.array(words, np.int64), ctypes.c_int64()
        self._head = self._words.ctypes.data, address_of("torch_parallel_for"), ctypes.addressof(self._status)
        self._pack = struct.Struct(f"{_HEAD + slots}q").pack
        self._play = _player()[1]

    def play(self, x: Tensor, tensors: Sequence[Tensor | None]) -> None:
        """`tensors` fill the slots from the workspace on."""
        scratch = on_huge_pages(x.new_empty(self.scratch, dtype=torch.uint8)) if self.scratch > STACK_BYTES else None
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (scratch, *tensors)]
        self._play(0, self.length, self._pack(*self._head, choice.is_forked, 0, *addresses))
        if self._status:
            raise RuntimeError(POOL_FAILED)
