"""Changing a model: finding sites, hosting gates, fusing layers."""

from ..pickles import keep_old_names
from .attaching import attach
from .finding.planning import plan
from .fusing import fuse
from .plans import Plan, Site, Skip
from .recording import Gates, record
from .routing import routes
from .verifying import verify
from .weights import load_backbone, param_groups

keep_old_names()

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
    "routes",
    "verify",
]
