"""Other people's SE, CBAM and ECA on Excite's kernels, with their own parameters."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ... import ops
from ...layers import Attention
from . import selective
from .purity import NotAGate, Reads
from .tracing import Traced, trace


def is_fused(module: object) -> bool:
    return hasattr(type(module), "excite_is_factor")


def is_gate(module: object) -> bool:
    """One of Excite's, or a model's own that `fuse` has recognised."""
    return isinstance(module, Attention) or is_fused(module)


def recognise(module: nn.Module, like: Tensor, shape: tuple[int, ...]) -> Traced:
    """Raises `NotAGate`."""
    Reads(module)
    return trace(module, like, shape)


def methods(base: Any) -> dict[str, Any]:
    """For a module that returns the gated map."""
    if f"{base.__module__}.{base.__qualname__}" == selective.NAME:
        return selective.methods(base)

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            if (y := ops.apply_gate(self, *args)) is not None:
                return y
            if self.recorder is not None and (gating := _watched_gating(self, *args)):
                return ops.attend(*args, gating)
        return base.forward(self, *args, **kwargs)

    return _shared(False) | {"forward": forward}


def factor_methods(base: Any) -> dict[str, Any]:
    """For a module that returns its gate. A flow finds the product in the code that calls it."""

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        gate = base.forward(self, *args, **kwargs)
        if self.recorder is not None:
            self.recorder(*(("spatial", gate) if gate.size(1) == 1 else ("channel", gate.flatten(2)[..., 0])))
        return gate

    return _shared(True) | {"forward": forward}


def _watched_gating(gate: Any, x: Any) -> ops.Gating | None:
    return gate.gating(x) if type(x) is Tensor and gate.excite_watch() else None


def _shared(is_factor: bool) -> dict[str, Any]:
    def watch(self: nn.Module) -> Callable[[], bool] | None:
        with contextlib.suppress(NotAGate):
            return Reads(self)
        return None

    def gating(self: Any, x: Tensor) -> ops.Gating | None:
        """Traced again for each shape, and after any change to the module."""
        if self.recorder is None and not ops.use_kernels(x):
            return None
        try:
            found, gives_factor = trace(self, x, tuple(x.shape))
        except NotAGate:
            return None
        channel, spatial = (
            formula and Attention.noted(self, name, formula)
            for name, formula in (("channel", found.channel), ("spatial", found.spatial))
        )
        return found._replace(channel=channel, spatial=spatial) if gives_factor == is_factor else None

    return {"excite_is_factor": is_factor, "excite_watch": watch, "gating": gating, "recorder": None}
