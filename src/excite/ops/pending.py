"""A map, with the norm, activations, gate and residual that are still to be applied to it."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..kernels.choice import may_join, note_slower, thread, use_kernels
from ..kernels.layout import dense, is_channels_last
from ..tapes import replay
from ..tapes.signature import form_of
from .activation import RELU, Activation
from .chains import NO_GATE, Chain, Gating, compute
from .memo import Memo, memo_of
from .norm import norm_of

Step = tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Any]]  # a function, and its arguments after the map


class Pending:
    """It grows in the order of its fields, starting with a norm or a gate. Each `take_*` says whether it could.

    Whoever makes one must `write` it before anything can change its tensors or modules. `steps` are the calls that it
    stands for. If nobody else has seen x, it `is_private`, and without gradients the result may take its place.
    """

    norm: Any = None
    first: Activation | None = None
    gate: Any = None
    gating = NO_GATE
    beside: Tensor | None = None  # the second input of SK's gate, which has no `gating`
    residual: Tensor | None = None
    last: Activation | None = None

    memo: Memo | None = None  # of the module that it starts with
    reader: Any = None  # what it could not take, for `excite.routes`
    result: Tensor | None = None

    def __init__(self, x: Tensor, is_private: bool = False) -> None:
        self.x, self.is_private = x, is_private
        self.steps: list[Step] = []

    def take_norm(self, norm: Any, memo: Memo) -> None:
        self.norm, self.first, self.memo = norm, memo.ending, memo

    def take_gate(self, gate: Any, memo: Memo, gating: Gating) -> bool:
        is_open = self.gate is None and self.residual is None
        if not is_open or (self.first is not None and not gating.can_follow_activation):
            return False
        self.gate, self.gating, self.memo = gate, gating, self.memo or memo
        return True

    def take_branches(self, gate: Any, beside: Tensor) -> bool:
        if self.gate is not None or self.residual is not None or self.first is not None:
            return False
        self.gate, self.beside = gate, beside
        return True

    def take_residual(self, residual: Any) -> bool:
        """Only one of the same form, with which an add keeps the dtype and the layout."""
        x = self.x
        is_open = self.memo is not None and self.residual is None and self.last is None and self.beside is None
        if not is_open or type(residual) is not Tensor or residual.shape != x.shape or residual.dtype is not x.dtype:
            return False
        skipped = len(x) == 1  # the stride from one sample to the next
        if residual.stride()[skipped:] != x.stride()[skipped:] or residual.device != x.device:
            return False
        self.residual = residual
        return True

    def take_activation(self, activation: Activation) -> bool:
        if self.memo is None or self.last is not None or (self.beside is not None and activation is not RELU):
            return False
        if self.gate is not None or self.residual is not None:
            self.last = activation
        elif self.first is None:
            self.first = activation
        else:
            return False
        return True

    def write(self) -> Tensor:
        if self.memo is None:
            result = self.x
        else:
            result = self.on_kernels() if thread.observer is None else thread.observer(self)
        self.x = self.result = result
        self.memo = self.gate = self.residual = self.beside = None  # it takes no more, and keeps no other map
        self.steps.clear()
        return result

    def in_turn(self) -> Tensor:
        """As the model itself would have computed it."""
        y = self.x
        for function, args, kwargs in self.steps:
            y = function(y, *args, **kwargs)
        return y

    def on_kernels(self) -> Tensor:
        x, residual, memo = self.x, self.residual, self.memo
        assert memo is not None
        if self.beside is not None:
            return self.gate.mix(x, self.beside, self.norm, relu=self.last is not None)
        form = (
            *(id(self.gating), _form_of(self.first), _form_of(self.last), form_of(x), x.stride()),
            *(
                residual is None or (residual.requires_grad,),
                torch.is_grad_enabled(),
                _compat.is_any_autocast_enabled(),
            ),
        )
        if (found := memo.tapes.get(form)) is None:
            return self._find_tape(memo, form)
        recording, own, _ = found
        tensors = [x, *own] if residual is None else [x, *own, residual]
        if self.is_private and not recording.tapes.has_backward:
            return recording.tapes.overwrite(tensors)
        return replay.play(recording, tensors)

    def _find_tape(self, memo: Memo, form: Hashable) -> Tensor:
        x, has_residual = self.x, self.residual is not None
        if not has_residual and (whole := dense(x, is_channels_last(x))) is not x:  # a slice, which a tape cannot read
            self.x, self.is_private = whole, True
            return self.on_kernels()
        fused, is_admitted = use_kernels(x), memo.tapes.admits(form)
        norm = None if self.norm is None or not fused else norm_of(self.norm, x)
        if self.norm is not None or len(self.steps) > 1:
            fits = (norm or self.norm is None) and all(each.fits(x) for each in (self.first, self.last) if each)
            if not (fused and is_admitted and fits):
                note_slower("PyTorch", _UNFIT if is_admitted else replay.SIZES_CHANGE)
                return self.in_turn()

        def keep(recording: replay.Recording, tensors: list[Tensor]) -> None:
            memo.tapes[form] = recording, tensors[1 : len(tensors) - has_residual], self.gating  # whose id must last

        chain = Chain(x, norm, self.first, self.gating, self.last, self.residual)
        otherwise = None if norm is None else self.in_turn
        return replay.run(compute, chain, fused, has_residual, otherwise, is_admitted, keep)


_UNFIT = "there is no kernel for these layers on an input of this device, dtype and shape"


def _form_of(activation: Activation | None) -> Hashable:
    if activation is None or activation.name != "prelu":
        return activation
    slope: Any = activation.slope
    return id(slope), form_of(slope), slope.stride()


def apply_gate(gate: Any, x: Tensor) -> Tensor | None:
    """x times its gates, by the gate's memo. None if that has no answer, and `gate.gating(x)` must be asked."""
    if type(x) is not Tensor or not may_join():
        return None
    memo = memo_of(gate)
    if (gating := memo.gating(gate, x)) is None:
        return None
    pending = Pending(x)
    pending.take_gate(gate, memo, gating)
    pending.steps.append((type(gate).forward.__get__(gate), (), {}))
    return pending.write()
