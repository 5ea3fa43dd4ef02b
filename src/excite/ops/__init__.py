"""The passes over a feature map, the back ends that run them, and the autograd that joins them."""

from .backends import backend, is_large, reference_here, use_kernels
from .dilated import call_dilated
from .gating import ChannelGate, attend, select
from .memo import attend_in, hides_output
from .norm import is_bypassable, is_plain
from .recompute import drop_saved_input
from .spatial import convolve
from .stem import gated_stem, is_stem

__all__ = [
    "ChannelGate",
    "attend",
    "attend_in",
    "backend",
    "call_dilated",
    "convolve",
    "drop_saved_input",
    "gated_stem",
    "hides_output",
    "is_bypassable",
    "is_large",
    "is_plain",
    "is_stem",
    "reference_here",
    "select",
    "use_kernels",
]
