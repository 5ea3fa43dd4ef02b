"""A whole chain as one native call and one autograd node.

Between its passes a chain runs dozens of operations on small tensors, and their calls cost more than their arithmetic.
So the first call with a signature records every launch, forward and backward, and all calls replay that tape. What
cannot be recorded, such as a hooked module or an operation with no kernel, runs step by step instead.
"""

import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..kernels.choice import (
    NotNow,
    is_gpu,
    is_ordinary,
    is_watched,
    kernels_for,
    note_slower,
    reference_here,
    report_fault,
)
from .player import Tapes
from .recorder import record
from .signature import OpaqueError, describe, substitute

MAX_RECORDINGS = 4096  # then the oldest makes room
SIZES_CHANGE = "the size of its input keeps changing, and recording a tape for each would take longer than it saves"

Function = Callable[[Any, bool], Tensor]  # (arguments, whether on the kernels)


class Recording(NamedTuple):
    tapes: Tapes
    function: Function
    arguments: tuple[Any, ...]  # as they were, with empty tensors
    is_saved: list[bool]  # of the workspace, the output and each tensor
    is_held: list[bool]  # of the tensors: those that are not saved, but for a residual


class _Untaped(NamedTuple):
    reason: str
    is_fault: bool = False  # of the kernels, and not just something that they lack


_recordings: dict[tuple[Any, ...], Recording | _Untaped] = {}
_storing = threading.Lock()


def run(
    function: Function,
    arguments: Any,
    fused: bool,
    has_residual: bool = False,
    otherwise: Callable[[], Tensor] | None = None,
    may_record: bool = True,
    keep: Callable[[Recording, list[Tensor]], None] | None = None,
) -> Tensor:
    """`function(arguments, fused)`, on the fastest route that it has.

    The arguments are a named tuple, and the result has the form of their first tensor, `x`. With `has_residual`,
    their last is added just before the last activation. If the function folds a norm, `otherwise` gives the same
    result by calling that: without a tape, it takes a GPU far fewer launches. `keep` is told of a tape, and of the
    tensors that it takes.
    """
    if not fused or torch.compiler.is_compiling():
        return function(arguments, fused)
    signature: list[Any] = [function, torch.is_grad_enabled()]
    tensors: list[Tensor] = []
    found: Recording | _Untaped | Exception | None
    try:
        describe(arguments, signature, tensors)
        found = _recordings.get(key := tuple(signature))
    except (OpaqueError, TypeError):  # the second: a module's setting cannot be hashed
        found = _Untaped("its formula calls a layer that is hooked or changed, or its gates are being recorded")
    if found is None:
        try:
            found = _store(key, _record(function, arguments, has_residual, tensors)) if may_record else None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            found = error
    if isinstance(found, Recording):
        if keep:
            keep(found, tensors)
        return play(found, tensors)

    found = found or _Untaped(SIZES_CHANGE)
    if isinstance(found, _Untaped) and not found.is_fault:
        is_plain = otherwise is not None and is_gpu(arguments.x.device)
        note_slower("PyTorch" if is_plain else "step by step", found.reason)
        return otherwise() if otherwise and is_plain else function(arguments, True)
    with reference_here():  # if the fault is the caller's, this raises it
        y = otherwise() if otherwise else function(arguments, False)
    if isinstance(found, Exception) and not isinstance(found, NotNow):
        report_fault(y.device, found)
        _store(key, _Untaped(str(found), is_fault=True))  # the error itself would keep the call's tensors
    note_slower("PyTorch", "its kernel failed, or cannot be made ready now")
    return y


def _store(key: tuple[Any, ...], found: Recording | _Untaped) -> Recording | _Untaped:
    with _storing:
        if len(_recordings) >= MAX_RECORDINGS:
            del _recordings[next(iter(_recordings))]
        _recordings[key] = found
    return found


def play(recording: Recording, tensors: list[Tensor]) -> Tensor:
    tapes = recording.tapes
    if tapes.has_backward:
        return _Replay.apply(recording, tensors, *itertools.compress(tensors, tapes.is_wanted))
    return tapes.forward(tensors)[0]


def _record(
    function: Function, arguments: tuple[Any, ...], has_residual: bool, tensors: list[Tensor]
) -> Recording | _Untaped:
    def call(given: list[Tensor], fused: bool) -> Tensor:
        return function(substitute(arguments, iter(given)), fused)

    device = tensors[0].device
    if any(tensor.device != device for tensor in tensors) or not (tapes := record(call, tensors, device)):
        return _Untaped("its map is a slice of another, or its formula has an operation that a tape lacks")
    kernels_for(device).check_tapes(tapes, call, tensors)
    emptied = substitute(arguments, itertools.repeat(torch.empty(0, device="cpu")))
    # For a second derivative, the forward pass runs again. That needs every tensor but a residual.
    is_needed = [True] * (len(tensors) - has_residual) + [False] * has_residual
    wants = [False, False, *map(operator.and_, tapes.is_wanted, is_needed)]
    is_saved = list(map(operator.or_, tapes.is_read, wants))
    is_held = [needed and not saved for needed, saved in zip(is_needed, is_saved[2:], strict=True)]
    return Recording(tapes, function, emptied, is_saved, is_held)


class _Replay(torch.autograd.Function):
    """Only the tensors that want a gradient are its inputs, as each costs autograd time."""

    @staticmethod
    def forward(ctx: Any, recording: Recording, tensors: list[Tensor], *wanting: Tensor) -> Tensor:
        y, workspace = recording.tapes.forward(tensors)
        pairs = zip(recording.is_saved, (workspace, y, *tensors), strict=False)
        ctx.save_for_backward(*[tensor if is_saved else None for is_saved, tensor in pairs])
        # Running statistics are only held: as for BatchNorm, they may change before the backward pass.
        ctx.recording, ctx.held = recording, list(itertools.compress(tensors, recording.is_held))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not (is_ordinary(dy) and _compat.has_storage(dy)) or is_watched():
            return None, None, *_plain_gradients(ctx.recording, ctx.saved_tensors, ctx.held, dy)
        return None, None, *ctx.recording.tapes.backward(ctx.saved_tensors, dy)


def writer_of(node: Any, gated: Tensor) -> Callable[[None], Tensor] | None:
    """A function that writes the output of a replayed gate again, from what its node has kept."""
    tapes = node.recording.tapes
    if not tapes.can_write_again:
        return None
    offer = kernels_for(gated.device).lend(gated)  # until the convolution's backward pass has run

    def replay_last(_: None) -> Tensor:
        offer(again := tapes.write_again(node.saved_tensors))
        return again

    return replay_last


def _plain_gradients(
    recording: Recording, saved: Sequence[Tensor], held: list[Tensor], dy: Tensor
) -> list[Tensor | None]:
    """For `create_graph`, vmap and tracers: the forward pass again, in plain PyTorch, and autograd through that."""
    (_, y, *inputs), others, needed = saved, iter(held), recording.tapes.is_wanted
    inputs = [next(others) if is_held else tensor for tensor, is_held in zip(inputs, recording.is_held, strict=True)]
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        if inputs[-1] is None:  # a residual, which matters to gradients only by where it opens a ReLU
            inputs[-1] = torch.zeros_like(inputs[0], requires_grad=needed[-1])
            inputs[-1] = inputs[-1] if y is None else inputs[-1] + torch.where(y <= 0, -torch.inf, torch.inf)
        # Views, as one input may be computed from another; copies, so that running statistics are updated only once.
        inputs = [t.view_as(t) if need else t.detach().clone() for t, need in zip(inputs, needed, strict=True)]
        again = recording.function(substitute(recording.arguments, iter(inputs)), False)
    wanted = list(itertools.compress(inputs, needed))
    return list(torch.autograd.grad(again, wanted, dy, create_graph=create_graph, allow_unused=True))
