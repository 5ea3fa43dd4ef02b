"""Recorded launches with their memory laid out, and the native loop that plays them.

A tape gives each address as a *slot* and an offset. The slots are: nothing (for constants), scratch memory, the
workspace that the forward pass leaves for the backward, the output, the inputs, and then dy and the gradients.
"""

import ctypes
import functools
import itertools
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from .. import backends
from . import spares
from .cache import compile_kernel, key_of
from .lowering import held_as
from .native import STACK_BYTES, call, pointer, stack
from .pages import on_huge_pages
from .simd import VECTOR_BYTES
from .threads import POOL_FAILED, Launch, address_of

_SCRATCH, _WORKSPACE, _OUTPUT, _INPUTS = 1, 2, 3, 4
_HEAD = 4  # arguments before the slots

Places = dict[UntypedStorage, tuple[int, int]]
Form = tuple[torch.Size, tuple[int, ...], torch.dtype]


@functools.cache
def _player() -> Any:
    def play(first: int, last: int, arguments: Any) -> None:
        tape, parallel_for, status, is_serial = pointer(arguments[0], 0), arguments[1], arguments[2], arguments[3]
        own, small = stack(), stack()
        filled, at = pointer(own, 0), 0
        scratch = arguments[_HEAD + _SCRATCH] or small
        for _ in range(first, last):
            kernel, items, grain, sizes, tensors = tape[at], tape[at + 1], tape[at + 2], tape[at + 3], tape[at + 4]
            at += 5
            for i in range(sizes):
                filled[i] = tape[at + i]
            at += sizes
            for i in range(tensors):
                filled[sizes + i] = (scratch if tape[at] == _SCRATCH else arguments[_HEAD + tape[at]]) + tape[at + 1]
                at += 2
            if call(parallel_for, (0, items, items if is_serial else grain, kernel, own)):
                pointer(status, 0)[0] = 1
                return

    kind = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
    compiled = compile_kernel(play, key_of(None))
    return compiled, kind(compiled.address)


def _room(tensor: Tensor) -> int:
    size = tensor.untyped_storage().nbytes() // tensor.itemsize * held_as(tensor.dtype).itemsize
    return -(-size // VECTOR_BYTES) * VECTOR_BYTES


def _used(launches: Sequence[Launch]) -> dict[UntypedStorage, Tensor]:
    return {tensor.untyped_storage(): tensor for launch in launches for tensor in launch.tensors}


def _form(tensor: Tensor) -> Form:
    return tensor.shape, tensor.stride(), tensor.dtype


def _as_recorded(tensor: Tensor, form: Form) -> Tensor:
    """Kernels take raw addresses, while a gradient or a hook on saved tensors may bring any layout."""
    shape, strides, dtype = form
    if tensor.shape == shape and tensor.dtype is dtype and tensor.is_cpu:
        own = tensor.stride()
        if own == strides or all(size == 1 or a == b for size, a, b in zip(shape, own, strides, strict=True)):
            return tensor
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu").copy_(tensor)


class Tape:
    def __init__(self, launches: Sequence[Launch], places: Places, slots: int) -> None:
        """Whatever has no place goes to scratch memory, and makes room for others after its last launch."""
        places, words, self.scratch = dict(places), [], 0
        last = {tensor.untyped_storage(): i for i, launch in enumerate(launches) for tensor in launch.tensors}
        free: dict[int, list[int]] = defaultdict(list)
        for i, launch in enumerate(launches):
            if 8 * (len(launch.sizes) + len(launch.tensors)) > STACK_BYTES:
                raise NotImplementedError
            words += [launch.kernel, launch.items, launch.grain, len(launch.sizes), len(launch.tensors), *launch.sizes]
            for tensor in launch.tensors:
                storage, room = tensor.untyped_storage(), _room(tensor)
                if storage not in places:
                    places[storage] = _SCRATCH, free[room].pop() if free[room] else self.scratch
                    self.scratch = max(self.scratch, places[storage][1] + room)
                slot, offset = places[storage]
                words += [slot, offset + int(tensor.storage_offset()) * held_as(tensor.dtype).itemsize]
            for storage, tensor in _used([launch]).items():
                if last[storage] == i and places[storage][0] == _SCRATCH:
                    free[_room(tensor)].append(places[storage][1])
        self.length = len(launches)
        self._words, self._status = np.array(words, np.int64), ctypes.c_int64()
        self._head = self._words.ctypes.data, address_of("torch_parallel_for"), ctypes.addressof(self._status)
        self._pack = struct.Struct(f"{_HEAD + slots}q").pack
        self._play = _player()[1]

    def play(self, x: Tensor, tensors: Sequence[Tensor | None]) -> None:
        """`tensors` fill the slots from the workspace on."""
        scratch = on_huge_pages(x.new_empty(self.scratch, dtype=torch.uint8)) if self.scratch > STACK_BYTES else None
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (scratch, *tensors)]
        self._play(0, self.length, self._pack(*self._head, backends.is_forked, 0, *addresses))
        if self._status:
            raise RuntimeError(POOL_FAILED)


class Tapes:
    """The forward and backward pass of one recording. It keeps none of the stand-ins."""

    def __init__(
        self,
        forward: list[Launch],
        backward: list[Launch],
        inputs: list[Tensor],
        y: Tensor,
        dy: Tensor,
        grads: list[Tensor | None],
        allocated: set[UntypedStorage],
    ) -> None:
        early, late = _used(forward), _used(backward)
        made = [grad for grad in grads if grad is not None and grad is not dy]
        slots = enumerate((y, *inputs, dy, *made), _OUTPUT)
        places: Places = {tensor.untyped_storage(): (slot, 0) for slot, tensor in slots}
        self._constants = [storage for storage in early | late if hasattr(storage, "is_constant")]
        places |= {storage: (0, storage.data_ptr()) for storage in self._constants}
        is_foreign = any(storage not in places and storage not in allocated for storage in early | late)
        if is_foreign or _form(y) != _form(dy) or y.untyped_storage() not in allocated:
            raise NotImplementedError
        kept = [storage for storage in early if storage in late and storage not in places]
        *offsets, self._workspace = itertools.accumulate((_room(early[storage]) for storage in kept), initial=0)
        places |= {storage: (_WORKSPACE, offset) for storage, offset in zip(kept, offsets, strict=True)}

        count = _INPUTS + len(inputs)
        self._forward, self._backward = Tape(forward, places, count), Tape(backward, places, count + 1 + len(made))
        self.has_backward, self.needs_output = y.requires_grad, y.untyped_storage() in late
        self.is_checked = [t.requires_grad or t.untyped_storage() in late for t in inputs]
        self._read = [(i, _form(t)) for i, t in enumerate(inputs) if t.untyped_storage() in late]
        self._map = _form(dy)
        # For each input, the form of its gradient; or None if it has none, and () if it is dy itself.
        self._grads = [None if grad is None else () if grad is dy else _form(grad) for grad in grads]
        # The last launch writes the output. Can it run again from what the backward pass has?
        sources = [s for s in _used(forward[-1:]) if s is not y.untyped_storage()]
        can_repeat = not self.needs_output and all(storage in late for storage in sources)
        self._last = (
            Tape(forward[-1:], places, count) if can_repeat and y.untyped_storage() not in _used(forward[:-1]) else None
        )

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        x = inputs[0]
        y = spares.empty_like(x)
        workspace = x.new_empty(self._workspace, dtype=torch.uint8) if self._workspace else None
        self._forward.play(x, (workspace, y, *inputs))
        return y, workspace

    def overwrite(self, inputs: Sequence[Tensor]) -> Tensor:
        """`forward` with no backward pass, into x. Only the last launch writes the output, and it is pointwise."""
        x = inputs[0]
        self._forward.play(x, (None, x, *inputs))
        return x

    def _slots(self, inputs: list[Tensor], workspace: Tensor | None) -> list[Tensor | None]:
        slots: list[Tensor | None] = [None] * (_INPUTS - _WORKSPACE + len(self._grads))
        if workspace is not None:
            slots[0] = _as_recorded(workspace, (torch.Size([self._workspace]), (1,), torch.uint8))
        for i, form in self._read:
            slots[_INPUTS - _WORKSPACE + i] = _as_recorded(inputs[i], form)
        return slots

    def backward(self, inputs: list[Tensor], workspace: Tensor | None, y: Tensor | None, dy: Tensor) -> list[Any]:
        slots, dy = self._slots(inputs, workspace), _as_recorded(dy, self._map)
        if y is not None:
            slots[1] = _as_recorded(y, self._map)
        grads = [
            spares.empty_like(dy) if form == self._map else form and dy.new_empty_strided(*form[:2], dtype=form[2])
            for form in self._grads
        ]
        self._backward.play(dy, [*slots, dy, *[grad for grad in grads if type(grad) is Tensor]])
        return [dy if type(grad) is tuple else grad for grad in grads]

    @property
    def can_write_again(self) -> bool:
        return self._last is not None

    def write_again(self, inputs: list[Tensor], workspace: Tensor | None) -> Tensor:
        assert self._last is not None
        slots = self._slots(inputs, workspace)
        x: Any = slots[_INPUTS - _WORKSPACE]
        y = slots[1] = spares.empty_like(x)
        self._last.play(y, slots)
        return y
