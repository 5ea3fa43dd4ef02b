"""Chooses between the fused kernels and the reference back end."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_NAMES = ("fused", "reference")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _checked(name: str, source: str) -> str:
    if name not in _NAMES:
        raise ValueError(f"{source} must be 'fused' or 'reference', not {name!r}")
    return name


# The choice of each open `backend` context, the latest last. Threads may close theirs in any order.
_choices = {object(): _checked(os.environ.get("EXCITE_BACKEND") or "fused", "EXCITE_BACKEND")}
_choosing = threading.Lock()
(_current,) = _choices.values()


class _Thread(threading.local):
    launches: list[Any] | None = None  # while this thread records a tape
    replays: list[Any] | None = None  # while `memo` wants to know which tapes it plays
    is_on_reference = False  # inside `reference_here`


thread = _Thread()
is_forked = False  # noted here, as a kernel back end may first be imported after the fork


def _note_fork() -> None:
    global is_forked
    is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run the enclosed code on `"reference"` (plain PyTorch) or `"fused"` (the default).

    The choice holds for the whole process, since autograd has threads of its own. With activation checkpointing,
    enclose the backward pass too.
    """
    global _current
    with _choosing:
        _current = _choices[key := object()] = _checked(name, "the back end")
    try:
        yield
    finally:
        with _choosing:
            del _choices[key]
            _current = next(reversed(_choices.values()))


@contextlib.contextmanager
def reference_here() -> Iterator[None]:
    """The reference back end for this thread alone. Backward passes that it starts stay on the thread."""
    before, thread.is_on_reference = thread.is_on_reference, True
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        thread.is_on_reference = before


def kernels_for(device: torch.device) -> ModuleType:
    """The back end of a device, imported on first use: Numba and Triton are slow to load."""
    return importlib.import_module(f"{__package__}.{device.type}")


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) is Tensor or type(tensor) is torch.nn.Parameter


def is_watched() -> bool:
    """Whether a tracer or dispatch mode expects to see each operation, which a direct launch would hide."""
    return torch._C._len_torch_dispatch_stack() > 0 and thread.launches is None


def use_kernels(x: Tensor) -> bool:
    """Whether x goes to the fused kernels. Export, tracing, `torch.func` and forward-mode AD take the reference."""
    if _current != "fused" or thread.is_on_reference or not is_ordinary(x) or torch.jit.is_tracing():
        return False
    if torch.compiler._is_exporting_flag:  # in torch 2.11, is_exporting() is true under torch.compile as well
        return False
    if not (x.is_cpu or x.is_cuda) or x.dtype not in _DTYPES or x.numel() == 0:
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return torch.compiler.is_compiling() or (not is_watched() and (x.is_cpu or has_triton(x.device)))


def is_large(x: Tensor, on_a_gpu: int) -> bool:
    """Whether x has enough elements to pay for launching kernels one by one. On a CPU, one tape plays them all."""
    return x.is_cpu or x.numel() >= on_a_gpu


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Whether a kernel runs on this GPU. Triton may be missing, as on Windows, or lack a C compiler."""
    from .launch import run

    try:
        run("channel_pool", {"x": torch.zeros(1, 1, 1, dtype=torch.float32, device=device)}, ("mean",))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(f"Excite runs in plain PyTorch on {device}, as Triton does not work: {error}", stacklevel=2)
        return False
    return True
