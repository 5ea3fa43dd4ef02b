"""The CUDA back end: generated Triton kernels."""

from collections.abc import Callable

import torch

from .checks import check_tapes
from .lowering import LOWERINGS, count, launch_pointwise
from .passes import prepare, probe
from .stencil import convolve, gradients
from .tape import Tape

STAND_INS = "meta"  # so that recording takes no memory, and never waits for the device
empty_like = torch.empty_like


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
