"""The CUDA back end: generated Triton kernels."""

from collections.abc import Callable

import torch

from .checks import check_tapes
from .lowering import LOWERINGS, count, launch_pointwise
from .passes import prepare, probe
from .stencil import convolve, gradients
from .tape import Tape

STAND_INS = "meta"  # so that recording takes no memory, and never waits for the device


def empty_like(x: torch.Tensor) -> torch.Tensor:
    """For a dense tensor. On the meta device, where host time is measured, `torch.empty_like` is slow Python."""
    return x.new_empty_strided(x.shape, x.stride())


def lend(tensor: torch.Tensor) -> Callable[[torch.Tensor], None]:
    """PyTorch's allocator already gives a dropped map's memory to the next."""
    return lambda other: None


__all__ = [
    "LOWERINGS",
    "STAND_INS",
    "Tape",
    "check_tapes",
    "convolve",
    "count",
    "empty_like",
    "gradients",
    "launch_pointwise",
    "lend",
    "prepare",
    "probe",
]
