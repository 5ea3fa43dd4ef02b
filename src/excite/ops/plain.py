"""The one rule for when Excite may compute what a module computes, without calling it.

Any module that `is_plain` refuses is called, with the shapes that plain PyTorch would give it.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.nn.modules import module as registry
from torch.nn.modules.conv import _ConvNd

GLOBAL_HOOKS: tuple[dict[int, Callable[..., Any]], ...] = (
    registry._global_forward_hooks,
    registry._global_forward_pre_hooks,
    registry._global_backward_hooks,
    registry._global_backward_pre_hooks,
)
_FORWARD, _PRE_FORWARD, _BACKWARD, _PRE_BACKWARD = GLOBAL_HOOKS

_LIBRARIES = ("torch.nn.modules.", "timm.", "torchvision.", "excite.")
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_vetted: dict[type, tuple[Callable[..., Any], str]] = {}  # a class's forward when it passed, and its qualified name


def is_plain(module: Any, *kinds: type | str) -> bool:
    """Whether `module` is exactly a known class, with no hook and nothing changed that its `forward` relies on.

    `kinds` are the classes to accept, or their qualified names. Without any, the caller must find out what the module
    computes, and any class of PyTorch, timm, torchvision or Excite will do.
    """
    # Written out flat, as a block asks this several times in every call.
    kind = type(module)
    vetted = None if is_dynamo_compiling() else _vetted.get(kind)  # it would compile again as the table grows
    name = vetted[1] if vetted is not None and vetted[0] is kind.forward else original_name(kind)
    if not name or (kinds and kind not in kinds and name not in kinds):
        return False
    own = module.__dict__
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return False
    if _FORWARD or _PRE_FORWARD or _BACKWARD or _PRE_BACKWARD:
        return False
    # Set on an instance, each of these names hides a method of its class, or a tensor that it has registered.
    if "forward" in own or "_call_impl" in own or "_compiled_call_impl" in own or "attend" in own:
        return False
    if "weight" in own or "bias" in own or "running_mean" in own or "running_var" in own or "_conv_forward" in own:
        return False
    for parameter in own["_parameters"].values():  # a subclass, such as a quantised weight, has its own arithmetic
        if type(parameter) is not Parameter and parameter is not None and type(parameter) is not Tensor:
            return False
    return True


def is_hooked(module: nn.Module) -> bool:
    """By a hook of its own. For a module that is called in any case, but whose hook would notice the route."""
    own = module.__dict__
    return bool(
        own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    )


def original_name(kind: Any) -> str:
    """The qualified name of a library's module class whose `forward` nobody has patched, and otherwise ""."""
    vetted = None if is_dynamo_compiling() else _vetted.get(kind)
    if vetted is not None and vetted[0] is kind.forward:
        return vetted[1]
    if not (issubclass(kind, nn.Module) and kind.__module__.startswith(_LIBRARIES) and _has_own_forward(kind)):
        return ""
    name = f"{kind.__module__}.{kind.__qualname__}"
    if not is_dynamo_compiling():
        _vetted[kind] = kind.forward, name
    return name


def _has_own_forward(kind: Any) -> bool:
    """By the name and file in its code, which `functools.wraps` does not copy."""
    code = getattr(kind.forward, "__code__", None)
    if code is None or kind.forward is nn.Module.forward:  # a list of modules has no forward
        return code is not None
    if hasattr(kind, "excite_base") and code.co_filename.startswith(_PACKAGE):
        return True  # Excite's `forward` for another class asks about that class in every call
    owners = [f"{owner.__qualname__}.forward" for owner in kind.__mro__ if owner.__module__ == kind.forward.__module__]
    return code.co_qualname in owners


def call_privately(conv: Any, x: Tensor) -> tuple[Tensor, bool]:
    """`conv(x)`, and whether it was a convolution whose input and output only the caller has seen."""
    is_direct = type(x) is Tensor and not (torch.compiler.is_compiling() or torch._C._is_torch_function_mode_enabled())
    if not (is_direct and isinstance(conv, _ConvNd) and is_plain(conv)):  # asked first: a hook may remove itself
        return conv(x), False
    parameters: Any = conv._parameters
    if type(conv) is not nn.Conv2d or len(parameters) != 2 or conv._buffers or torch._C._get_tracing_state():
        return conv(x), True
    # Going through the module would take as long as asking whether it is plain.
    return conv._conv_forward(x, parameters["weight"], parameters["bias"]), True
