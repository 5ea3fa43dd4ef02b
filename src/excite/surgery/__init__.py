"""Changing a model: finding sites, hosting gates, fusing known blocks."""

from .attaching import attach
from .fusing import fuse
from .planning import plan
from .plans import Plan, Site, Skip
from .recording import Gates, record
from .verifying import verify
from .weights import load_backbone, param_groups

__all__ = [
    "Gates",
    "Plan",
    "Site",
    "Skip",
    "attach",
    "fuse",
    "load_backbone",
    "param_groups",
    "plan",
    "record",
    "verify",
]
