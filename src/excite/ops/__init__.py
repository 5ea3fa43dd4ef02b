"""The passes over a feature map, the back ends that run them, and the autograd that joins them."""

from .backends import backend, use_kernels
from .dilated import call_dilated
from .gating import ChannelGate, attend, select
from .norm import is_bypassable, is_plain
from .recompute import drop_saved_input
from .spatial import convolve

__all__ = [
    "ChannelGate",
    "attend",
    "backend",
    "call_dilated",
    "convolve",
    "drop_saved_input",
    "is_bypassable",
    "is_plain",
    "select",
    "use_kernels",
]
