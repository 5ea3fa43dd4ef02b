"""The mechanisms: their parameters and gate formulas."""

from .base import Attention, Gate
from .cbam import CBAM, ChannelAttention, SpatialAttention
from .custom import ChannelGate
from .eca import ECA
from .gct import GCT
from .kinds import KINDS, register
from .se import SE
from .sk import SKBranches, SKConv

__all__ = [
    "CBAM",
    "ECA",
    "GCT",
    "KINDS",
    "SE",
    "Attention",
    "ChannelAttention",
    "ChannelGate",
    "Gate",
    "SKBranches",
    "SKConv",
    "SpatialAttention",
    "register",
]
