"""The passes over a feature map, the back ends that run them, and the autograd that joins them."""

from .backends import backend
from .gating import ChannelGate, attend, select

__all__ = ["ChannelGate", "attend", "backend", "select"]
