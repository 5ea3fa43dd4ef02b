"""Channel attention (SE, CBAM, SK, GCT, ECA) for any convolutional network, on fused kernels."""

import importlib
from typing import TYPE_CHECKING

from ._version import __version__ as __version__

if TYPE_CHECKING:
    from .layers import CBAM, ECA, GCT, SE, ChannelAttention, ChannelGate, SKConv, SpatialAttention, register
    from .models import create_model, load, save
    from .ops import backend
    from .report import explain, grad_cam
    from .study import Result, Study, compare, judge
    from .surgery import (
        Gates,
        Plan,
        Site,
        attach,
        detach,
        fuse,
        load_backbone,
        param_groups,
        plan,
        record,
        routes,
        verify,
    )
    from .training.classifier import Prediction, predict

__all__ = [
    "CBAM",
    "ECA",
    "GCT",
    "SE",
    "ChannelAttention",
    "ChannelGate",
    "Gates",
    "Plan",
    "Prediction",
    "Result",
    "SKConv",
    "Site",
    "SpatialAttention",
    "Study",
    "attach",
    "backend",
    "compare",
    "create_model",
    "detach",
    "explain",
    "fuse",
    "grad_cam",
    "judge",
    "load",
    "load_backbone",
    "param_groups",
    "plan",
    "predict",
    "record",
    "register",
    "routes",
    "save",
    "verify",
]


def __getattr__(name: str) -> object:
    """Import on first use, so that `excite --help` does not wait for PyTorch."""
    if name in __all__:
        for package in ("ops", "layers", "surgery", "models", "report", "training.classifier", "study"):
            module = importlib.import_module(f"{__name__}.{package}")
            if name in module.__all__:
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
