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

from .. import _compat

_NAMES = ("fused", "reference")
_KERNELS = {"cpu": "cpu", "cuda": "cuda"}  # the back end of each type of device
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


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
    recording_for: torch.device | None = None  # the device that will play it
    slower: list[tuple[str, str]] | None = None  # inside `noting_slower`
    observer: Any = None  # inside `observing`
    is_on_reference = False  # inside `reference_here`
    own_modes = 0  # dispatch modes that need not see a launch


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

    Args:
        name: `"reference"` or `"fused"`.

    Example:
        >>> with excite.backend("reference"):
        ...     y = excite.SE(64)(torch.randn(2, 64, 8, 8))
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


@contextlib.contextmanager
def as_gpu(device_type: str) -> Iterator[None]:
    """Send tensors down a GPU's route without one: `"cpu"` ones to Triton's interpreter, `"meta"` ones to no launch.

    Tapes outlive it, so the first takes a process of its own.
    """
    before = dict(_KERNELS)
    _KERNELS[device_type] = "cuda"
    _probe.cache_clear()
    try:
        yield
    finally:
        _KERNELS.clear()
        _KERNELS.update(before)
        _probe.cache_clear()


def is_gpu(device: torch.device) -> bool:
    return _KERNELS.get(device.type) == "cuda"


def kernels_for(device: torch.device) -> ModuleType:
    """The back end of a device, imported on first use: Numba and Triton are slow to load."""
    return importlib.import_module(f"..backends.{_KERNELS[device.type]}", __package__)


def recording_kernels() -> ModuleType:
    """The back end that this thread is recording a tape for."""
    assert thread.recording_for is not None
    return kernels_for(thread.recording_for)


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) is Tensor or type(tensor) is torch.nn.Parameter


def is_watched() -> bool:
    """Whether a tracer or dispatch mode expects to see each operation, which a direct launch would hide."""
    return _compat.count_dispatch_modes() > thread.own_modes and thread.launches is None


def _is_fused_here() -> bool:
    """Export, tracing, `torch.func` and forward-mode AD take the reference."""
    if _current != "fused" or thread.is_on_reference or torch.jit.is_tracing() or torch.compiler.is_exporting():
        return False
    if _compat.broken:
        return not torch.compiler.is_compiling() and has_kernels(torch.device("cpu"))  # which says no, and warns
    return not (_compat.is_transformed() or _compat.has_forward_gradients())


def use_kernels(x: Tensor) -> bool:
    """Whether x goes to the fused kernels."""
    if not (is_ordinary(x) and _is_fused_here()) or x.dtype not in FLOATS or x.numel() == 0:
        return False
    if torch.compiler.is_compiling():
        return x.is_cpu or x.is_cuda
    return not is_watched() and has_kernels(x.device)


def may_join() -> bool:
    """Whether layers may be joined into chains. A compiler or tracer should see them one by one."""
    return not _compat.is_under_compiler() and _is_fused_here() and not is_watched()


@contextlib.contextmanager
def observing(observer: Any) -> Iterator[None]:
    """Have a function write each pending map of this thread in its place."""
    before, thread.observer = thread.observer, observer
    try:
        yield
    finally:
        thread.observer = before


@contextlib.contextmanager
def noting_slower() -> Iterator[list[tuple[str, str]]]:
    """Collects the route and the reason for each call of this thread that no tape plays."""
    before, thread.slower = thread.slower, []
    try:
        yield thread.slower
    finally:
        thread.slower = before


def note_slower(route: str, reason: str) -> None:
    if thread.slower is not None:
        thread.slower.append((route, reason))


class NotNow(Exception):
    """A kernel cannot be made ready at this moment, so this one call runs in plain PyTorch."""


_reported: set[torch.device] = set()


def report_fault(device: torch.device, error: Exception) -> None:
    """Warn of the first kernel that fails on a device."""
    if device not in _reported:
        _reported.add(device)
        cause = f"{type(error).__name__}: {str(error).strip()[-500:]}"
        warnings.warn(f"Excite runs in plain PyTorch where its kernels fail on {device} ({cause})", stacklevel=2)


@functools.cache
def _probe(device: torch.device) -> bool:
    """Numba or Triton may be missing, as Triton is on Windows."""
    try:
        if _compat.broken:
            raise RuntimeError(f"torch {torch.__version__} has changed {', '.join(_compat.broken)}")
        if device.type in _KERNELS:
            kernels_for(device).probe(device)
    except (NotNow, torch.OutOfMemoryError):
        raise
    except Exception as error:
        report_fault(device, error)
        return False
    return device.type in _KERNELS


def has_kernels(device: torch.device) -> bool:
    try:
        return _probe(device)
    except NotNow:
        return False
