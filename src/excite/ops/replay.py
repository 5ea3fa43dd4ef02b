"""A whole gate as one native call and one autograd node.

Between its passes a gate runs dozens of operations on small tensors, and their calls cost more than their arithmetic.
So the first call with a signature records every launch, forward and backward, and all calls replay that tape. What
cannot be recorded, such as a hooked module or an operation with no kernel, runs step by step instead.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends import NotNow, is_gpu, is_ordinary, is_watched, kernels_for, reference_here, report_fault, thread
from .signature import OpaqueError, describe, substitute
from .tapes.player import Tapes
from .tapes.recorder import record

MAX_RECORDINGS = 4096  # beyond this, shapes keep changing, and recording each would cost more than it saves

Function = Callable[..., Tensor]  # (*arguments, residual, relu, fused)


class Recording(NamedTuple):
    tapes: Tapes
    function: Function
    arguments: tuple[Any, ...]  # as they were, with empty tensors
    has_residual: bool  # it is the last tensor, and is not kept
    relu: bool
    is_saved: list[bool]  # of the workspace, the output and each tensor but the residual
    is_held: list[bool]  # of those tensors: the ones that are not saved


_recordings: dict[tuple[Any, ...], Recording | Exception | None] = {}  # None if something has no lowering


def run(
    function: Function,
    x: Tensor,
    arguments: tuple[Any, ...],
    residual: Tensor | None,
    relu: bool,
    fused: bool,
    unfolded: Callable[[], Tensor] | None = None,
) -> Tensor:
    """`function(*arguments, residual, relu, fused)`, which adds the residual and applies the ReLU last.

    x is the first tensor in the arguments, and the result has its form. If the function folds a norm, `unfolded` gives
    the same result by calling the norm. Without a tape, that takes a GPU far fewer launches.
    """
    if not fused or torch.compiler.is_compiling():
        return function(*arguments, residual, relu, fused)
    signature: list[Any] = [function, relu, torch.is_grad_enabled()]
    tensors: list[Tensor] = []
    found: Recording | Exception | None
    try:
        describe((*arguments, residual), signature, tensors)
        is_new = (key := tuple(signature)) not in _recordings
        found = None if is_new else _recordings[key]
    except (OpaqueError, TypeError):  # the second: a module's setting cannot be hashed
        is_new, found = False, None
    if is_new and len(_recordings) < MAX_RECORDINGS:
        try:
            found = _recordings[key] = _record(function, arguments, residual, relu, tensors)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            found = error
    if isinstance(found, Recording):
        y = play(found, tensors)
        if thread.replays is not None:
            thread.replays.append((found, arguments, tensors, y))
        return y
    if found is None:
        return unfolded() if unfolded and is_gpu(x.device) else function(*arguments, residual, relu, True)
    with reference_here():  # if the fault is the caller's, this raises it
        y = unfolded() if unfolded else function(*arguments, residual, relu, False)
    if is_new and not isinstance(found, NotNow):
        report_fault(x.device, found)
        _recordings[key] = Exception(str(found))  # the error itself would keep the call's tensors
    return y


def play(recording: Recording, tensors: list[Tensor]) -> Tensor:
    tapes = recording.tapes
    if tapes.has_backward:
        return _Replay.apply(recording, tensors, *itertools.compress(tensors, tapes.is_wanted))
    return tapes.forward(tensors)[0]


def _record(
    function: Function, arguments: tuple[Any, ...], residual: Tensor | None, relu: bool, tensors: list[Tensor]
) -> Recording | None:
    def call(given: list[Tensor], fused: bool) -> Tensor:
        return function(*substitute((*arguments, residual), iter(given)), relu, fused)

    device = tensors[0].device
    if any(tensor.device != device for tensor in tensors) or not (tapes := record(call, tensors, device)):
        return None
    kernels_for(device).check_tapes(tapes, call, tensors)
    emptied = substitute(arguments, itertools.repeat(torch.empty(0, device="cpu")))
    wants = [False, False, *tapes.is_wanted[: len(tensors) - (residual is not None)]]
    is_saved = [is_read or is_wanted for is_read, is_wanted in zip(tapes.is_read, wants, strict=False)]
    is_held = [not saved for saved in is_saved[2:]]
    return Recording(tapes, function, emptied, residual is not None, relu, is_saved, is_held)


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
        if torch.is_grad_enabled() or not (is_ordinary(dy) and torch._C._has_storage(dy)) or is_watched():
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
    inputs = [next(others) if tensor is None else tensor for tensor in inputs]
    relu, create_graph = recording.relu, torch.is_grad_enabled()
    if recording.has_residual and relu:
        dy, relu = dy.masked_fill(y <= 0, 0.0), False
    with torch.enable_grad():
        # Views, as one input may be computed from another; copies, so that running statistics are updated only once.
        inputs = [t.view_as(t) if need else t.detach().clone() for t, need in zip(inputs, needed, strict=False)]
        again = recording.function(*substitute(recording.arguments, iter(inputs)), None, relu, False)
    wanted = list(itertools.compress(inputs, needed))
    found = torch.autograd.grad(again, wanted, dy, create_graph=create_graph, allow_unused=True) if wanted else ()
    return [*found, *[dy] * (recording.has_residual and needed[-1])]
