"""The forward and backward tapes of one recording, and the memory that they share."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..kernels.choice import kernels_for
from .slots import INPUTS, OUTPUT, WORKSPACE, Places, Recorded, room_for, used_by

Form = tuple[torch.Size, tuple[int, ...], torch.dtype]


class Trace(NamedTuple):
    """What the recorder saw, on stand-ins."""

    forward: list[Recorded]
    backward: list[Recorded]
    inputs: list[Tensor]
    y: Tensor
    dy: Tensor
    grads: list[Tensor | None]
    allocated: set[UntypedStorage]


def _form(tensor: Tensor) -> Form:
    return tensor.shape, tensor.stride(), tensor.dtype


class Tapes:
    """It keeps none of the stand-ins."""

    def __init__(self, trace: Trace, device: torch.device) -> None:
        forward, backward, inputs, y, dy, grads, allocated = trace
        early, late = used_by(forward), used_by(backward)
        made = [grad for grad in grads if grad is not None and grad is not dy]
        slots = enumerate((y, *inputs, dy, *made), OUTPUT)
        places: Places = {tensor.untyped_storage(): (slot, 0) for slot, tensor in slots}
        unplaced = [storage for storage in early | late if storage not in places and not hasattr(storage, "constant")]
        if not allocated.issuperset([*unplaced, y.untyped_storage()]) or _form(y) != _form(dy):
            raise NotImplementedError("it reads a tensor that is no argument, or its result is no map like x")
        kept = [storage for storage in unplaced if storage in early and storage in late]
        *offsets, self._workspace = itertools.accumulate((room_for(early[storage]) for storage in kept), initial=0)
        places |= {storage: (WORKSPACE, offset) for storage, offset in zip(kept, offsets, strict=True)}

        kernels, count = kernels_for(device), INPUTS + len(inputs)
        self._device, self._empty_like = device, kernels.empty_like
        self._forward = kernels.Tape(forward, places, count, device)
        self._backward = kernels.Tape(backward, places, count + 1 + len(made), device) if y.requires_grad else None
        self.has_backward, needs_output = y.requires_grad, y.untyped_storage() in late
        self.is_wanted = [t.requires_grad for t in inputs]
        # What the backward pass reads, by its position among the workspace, the output and the inputs.
        workspace = torch.empty(self._workspace, dtype=torch.uint8, device="meta")
        self.is_read = [bool(kept), needs_output, *(t.untyped_storage() in late for t in inputs)]
        self._read = [(i, _form(t)) for i, t in enumerate((workspace, y, *inputs)) if self.is_read[i]]
        self._map = _form(dy)
        self._made = [None if _form(grad) == self._map else _form(grad) for grad in made]  # None for a map
        # For each input that wants a gradient, its position among None, dy and those that the backward pass makes.
        sources = [id(source) for source in (None, dy, *made)]
        self._grads = [sources.index(id(grad)) for grad in itertools.compress(grads, self.is_wanted)]
        # The last launch writes the output. Can it run again from what the backward pass has?
        read_last = [s for s in used_by(forward[-1:]) if s is not y.untyped_storage()]
        can_repeat = not needs_output and all(storage in late for storage in read_last)
        can_repeat = can_repeat and y.untyped_storage() not in used_by(forward[:-1])
        self._last = kernels.Tape(forward[-1:], places, count, device) if can_repeat else None
        self.parts = [tape for tape in (self._forward, self._backward, self._last) if tape is not None]

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        x = inputs[0]
        y = self._empty_like(x)
        workspace = x.new_empty(self._workspace, dtype=torch.uint8) if self._workspace else None
        self._forward.play(x, (workspace, y, *inputs))
        return y, workspace

    def overwrite(self, inputs: Sequence[Tensor]) -> Tensor:
        """`forward` with no backward pass, into x. Only the last launch writes the output, and it is pointwise."""
        x = inputs[0]
        self._forward.play(x, (None, x, *inputs))
        return x

    def _as_recorded(self, tensor: Tensor, form: Form) -> Tensor:
        """Kernels take raw addresses, while a gradient or a hook on saved tensors may bring any layout."""
        shape, strides, dtype = form
        if tensor.shape == shape and tensor.dtype is dtype and tensor.device == self._device:
            own = tensor.stride()
            if own == strides or all(size == 1 or a == b for size, a, b in zip(shape, own, strides, strict=True)):
                return tensor
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device).copy_(tensor)

    def _slots(self, kept: Sequence[Tensor]) -> list[Tensor | None]:
        slots: list[Tensor | None] = [None] * len(self.is_read)
        for i, form in self._read:
            slots[i] = self._as_recorded(kept[i], form)
        return slots

    def backward(self, kept: Sequence[Tensor], dy: Tensor) -> list[Tensor | None]:
        """The gradients that are wanted. `kept` has the workspace, the output and the inputs, where they are read."""
        assert self._backward is not None
        dy = self._as_recorded(dy, self._map)
        made = [dy.new_empty_strided(f[0], f[1], dtype=f[2]) if f else self._empty_like(dy) for f in self._made]
        self._backward.play(dy, [*self._slots(kept), dy, *made])
        sources = None, dy, *made
        return [sources[i] for i in self._grads]

    @property
    def can_write_again(self) -> bool:
        return self._last is not None

    def write_again(self, kept: Sequence[Tensor]) -> Tensor:
        assert self._last is not None
        slots = self._slots(kept)
        y = slots[1] = self._empty_like(slots[INPUTS - WORKSPACE])
        self._last.play(y, slots)
        return y
