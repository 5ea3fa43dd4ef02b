"""The passes over a feature map, the back ends that run them, and the autograd that joins them."""

from .backends import backend, is_large, reference_here, use_kernels
from .dilated import call_dilated
from .gating import ChannelGate, attend, attend_pixels_of, select
from .memo import attend_in, forget
from .norm import Activated
from .plain import call_privately, is_hooked, is_plain, original_name
from .recompute import convolve_gated
from .spatial import convolve
from .stem import gated_stem, is_stem

__all__ = [
    "Activated",
    "ChannelGate",
    "attend",
    "attend_in",
    "attend_pixels_of",
    "backend",
    "call_dilated",
    "call_privately",
    "convolve",
    "convolve_gated",
    "forget",
    "gated_stem",
    "is_hooked",
    "is_large",
    "is_plain",
    "is_stem",
    "original_name",
    "reference_here",
    "select",
    "use_kernels",
]
