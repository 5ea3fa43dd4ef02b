"""Changing a model: finding sites, hosting gates, fusing layers."""

from ..layers import Attention
from ..pickles import keep_old_names
from .attaching import attach
from .detaching import detach
from .finding.planning import plan
from .fusing import fuse
from .hosting.installing import keep_gates_in_training
from .plans import Plan, Site, Skip
from .recording import Gates, record
from .routing import routes
from .verifying import verify
from .weights import load_backbone, param_groups

keep_old_names()
Attention.on_unpickling = keep_gates_in_training

__all__ = [
    "Gates",
    "Plan",
    "Site",
    "Skip",
    "attach",
    "detach",
    "fuse",
    "load_backbone",
    "param_groups",
    "plan",
    "record",
    "routes",
    "verify",
]
