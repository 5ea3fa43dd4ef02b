"""Runs a function and its backward pass on stand-ins for its tensors, noting each launch and running none."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..kernels import choice
from ..kernels.layout import dense, is_channels_last
from .lowering import LOWERINGS
from .player import Tapes, Trace
from .slots import Recorded

Call = Callable[[list[Tensor], bool], Tensor]  # (tensors, fused)

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class _Recorder(_compat.ThreadMode):
    def __init__(self) -> None:
        super().__init__()
        self.lowerings = LOWERINGS | choice.recording_kernels().LOWERINGS
        self.allocated: set[torch.UntypedStorage] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _compat.name_of(op), kwargs or {}
        if name in _ALLOCATIONS:
            tensor = op(*args, **kwargs)
            self.allocated.add(tensor.untyped_storage())
            return tensor
        with self.active():
            if name in self.lowerings:
                return _lower(self.lowerings[name], args, kwargs)
            if composite := _compat.composite_of(op):
                return composite(*args, **kwargs)
            if name.endswith("_") and torch.Tag.inplace_view not in op.tags and hasattr(torch.ops.aten, name[:-1]):
                return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **kwargs))
            is_view = op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags
            if not is_view and name and op in _compat.decompositions:
                return _compat.decompositions[op](*args, **kwargs)
        if not is_view:
            raise NotImplementedError(op)
        return op(*args, **kwargs)


def _lower(lowering: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return lowering(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(lowering).bind(*args, **kwargs)
        except TypeError:  # an overload that it does not know, such as a division that rounds
            raise NotImplementedError from None
        raise


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Hidden from the caller's checkpointing, autocast and function modes. Stand-ins hold anything, NaN too."""
    has_grad = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(has_grad),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.autograd.set_detect_anomaly(False) if torch.is_anomaly_enabled() else contextlib.nullcontext(),
        _compat.no_autocast(),
        _compat.no_function_modes(),
    ):
        yield


def record(call: Call, tensors: Sequence[Tensor], device: torch.device) -> Tapes | None:
    """None if something in it has no lowering. The first tensor is a map, whose form the result must have."""
    with hidden():
        x, where = tensors[0], choice.kernels_for(device).STAND_INS
        maps = [t for t in tensors if t.shape == x.shape]  # copying these is for PyTorch's kernels
        if any(dense(t, is_channels_last(x)) is not t for t in maps):
            return None
        inputs = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=where, requires_grad=t.requires_grad)
            for t in tensors
        ]
        try:
            choice.thread.recording_for = device
            return Tapes(_trace(call, inputs), device)
        except NotImplementedError:
            return None
        finally:
            choice.thread.launches = choice.thread.recording_for = None


def _trace(call: Call, inputs: list[Tensor]) -> Trace:
    recorder, dy = _Recorder(), torch.empty_like(inputs[0])
    forward: list[Recorded] = []
    backward: list[Recorded] = []
    grads: list[Tensor | None] = [None] * len(inputs)
    with recorder.active():
        choice.thread.launches = forward
        y = call(inputs, True)
        if y.requires_grad:
            choice.thread.launches = backward
            wanted = [i for i, t in enumerate(inputs) if t.requires_grad]
            found = _compat.gradients(y, tuple(inputs[i] for i in wanted), dy)
            taken = {t.untyped_storage() for t in (*inputs, dy, *(t for launch in forward for t in launch.tensors))}
            for i, grad in zip(wanted, found, strict=True):
                if grad is not None and grad is not dy:
                    if grad.untyped_storage() in taken or not _is_whole(grad):
                        grad = grad.clone()
                    taken.add(grad.untyped_storage())
                grads[i] = grad
    return Trace(forward, backward, inputs, y, dy, grads, recorder.allocated)


def _is_whole(tensor: Tensor) -> bool:
    is_dense = torch.empty_like(tensor).stride() == tensor.stride()
    return is_dense and tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.ndim > 0
