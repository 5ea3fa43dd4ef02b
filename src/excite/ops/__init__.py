"""Chains of norm, activation, gate and add, from the passes: their arithmetic, autograd and choice of route."""

from ..kernels.choice import backend, may_join, reference_here, use_kernels
from .chains import Gating, attend, attend_pixels_of, select
from .convolutions import convolve
from .dilated import call_dilated
from .exported import Formula
from .memo import forget
from .pending import Pending, apply_gate

__all__ = [
    "Formula",
    "Gating",
    "Pending",
    "apply_gate",
    "attend",
    "attend_pixels_of",
    "backend",
    "call_dilated",
    "convolve",
    "forget",
    "may_join",
    "reference_here",
    "select",
    "use_kernels",
]
