"""Modules whose `forward` runs in a flow, which joins the norms, activations, gates and adds that it calls."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from ... import _compat
from ..._plain import is_plain
from ...kernels.choice import may_join
from ...ops import norm
from ..subclass import base_of, convert, qualified_name
from .flow import SEQUENCE, Flow, in_turn
from .gates import is_gate
from .rewriting import rewritten


def in_flow(method: Any) -> Callable[..., Any] | None:
    """The method as it takes `(self, flow, x, ...)`, if it can."""
    return _in_turn if method is SEQUENCE else rewritten(method)


def _in_turn(chain: Any, flow: Flow, x: Any) -> Any:
    return in_turn(flow, chain, x)


def run(method: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`method(module, *args, **kwargs)`, in a flow of its own where it can have one."""
    if not (args and may_join() and _compat.is_called_as_usual(nn.Module)) or (joining := in_flow(method)) is None:
        return method(module, *args, **kwargs)
    flow = Flow()
    return flow.value(flow.settled(joining(module, flow, *args, **kwargs)))


def entry_of(module: nn.Module, base: Any) -> Callable[..., Any] | None:
    """The `forward` of a module's original class, as a part of the caller's flow. None if it has to be called."""
    return in_flow(base.forward) if is_plain(module) and _compat.is_called_as_usual(base) else None


def methods(base: Any) -> dict[str, Any]:
    def joining(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(base, name))
        def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return run(getattr(base, name), self, args, kwargs)  # looked up now, as the class may have been patched

        return method

    def rule(flow: Flow, self: nn.Module, x: Any, args: tuple, kwargs: dict) -> Any:
        forward = entry_of(self, base)
        return NotImplemented if forward is None else forward(self, flow, x, *args, **kwargs)

    return {name: joining(name) for name in ways_in(base)} | {"excite_rule": staticmethod(rule)}


def ways_in(base: type) -> list[str]:
    """`forward`, and such as timm's `forward_features` and Ultralytics' `forward_fuse`."""
    return [name for name in dir(base) if name.startswith("forward") and is_method(base, name)]


def is_method(base: type, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(base, name))


def is_norm(module: nn.Module) -> bool:
    return qualified_name(module) in norm.KINDS


def join(module: nn.Module) -> bool:
    """Give a flow to each module that holds a norm or a gate, however deep. Returns whether this is or holds one."""
    if is_norm(module) or is_gate(module):
        return True
    holds = True in [join(child) for child in module.children()]
    if holds and _can_join(module):
        convert(module, methods)
    return holds


def _can_join(module: nn.Module) -> bool:
    """PyTorch's own classes but `Sequential` stay, as its tools look them up."""
    kind = type(module)
    is_new = base_of(module) is kind and kind.forward is not nn.Module.forward and is_method(kind, "forward")
    return is_new and (kind is nn.Sequential or not kind.__module__.startswith("torch."))
