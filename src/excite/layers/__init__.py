"""The mechanisms: their parameters and gate formulas."""

from .base import Attention, Gate
from .cbam import CBAM, ChannelAttention, SpatialAttention
from .eca import ECA
from .gct import GCT
from .se import SE
from .sk import SKBranches, SKConv

__all__ = [
    "CBAM",
    "ECA",
    "GCT",
    "SE",
    "Attention",
    "ChannelAttention",
    "Gate",
    "SKBranches",
    "SKConv",
    "SpatialAttention",
]

# What `attach`, `create_model` and the command line call them. Any but SK is built as `layer(channels, **options)`.
KINDS: dict[str, type[Attention]] = {"se": SE, "cbam": CBAM, "sk": SKBranches, "gct": GCT, "eca": ECA}
