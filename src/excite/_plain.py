"""The one rule for when Excite may compute what a module computes, without calling it.

Any module that `is_plain` refuses is called, with the shapes that plain PyTorch would give it.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from ._compat import GLOBAL_HOOKS, HOOKS, is_called_as_usual

_FORWARD, _PRE_FORWARD, _BACKWARD, _PRE_BACKWARD = GLOBAL_HOOKS

_LIBRARIES = ("torch.nn.modules.", "timm.", "torchvision.", "excite.")
_PACKAGE = str(Path(__file__).parent) + os.sep
_vetted: dict[type, tuple[Callable[..., Any], str]] = {}  # a class's forward when it passed, and its qualified name


def is_plain(module: Any, *kinds: type | str) -> str:
    """The qualified name of a module that is exactly a known class, unhooked and unchanged; for any other, "".

    `kinds` are the classes to accept, or their qualified names. Without any, the caller must find out what the module
    computes, and any class of PyTorch, timm, torchvision or Excite will do.
    """
    # Written out flat, as a block asks this several times in every call.
    kind = type(module)
    vetted = None if is_dynamo_compiling() else _vetted.get(kind)  # it would compile again as the table grows
    name = vetted[1] if vetted is not None and vetted[0] is kind.forward else original_name(kind)
    if not name or (kinds and kind not in kinds and name not in kinds):
        return ""
    own = module.__dict__
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return ""
    if _FORWARD or _PRE_FORWARD or _BACKWARD or _PRE_BACKWARD:
        return ""
    # Set on an instance, each of these names hides a method of its class, or a tensor that it has registered.
    if "forward" in own or "_call_impl" in own or "_compiled_call_impl" in own or "gating" in own:
        return ""
    if "weight" in own or "bias" in own or "running_mean" in own or "running_var" in own or "_conv_forward" in own:
        return ""
    for parameter in own["_parameters"].values():  # a subclass, such as a quantised weight, has its own arithmetic
        if type(parameter) is not Parameter and parameter is not None and type(parameter) is not Tensor:
            return ""
    return name


def why_not_as_usual(module: Any) -> str:
    """What makes a call of this module, of any class, more or other than its class's `forward`; "" if nothing does."""
    own = module.__dict__
    if any(own[name] for name in HOOKS):
        return "it has a hook"
    if any(GLOBAL_HOOKS):
        return "there is a global module hook"
    if any(name in own for name in ("forward", "_call_impl", "_compiled_call_impl", "_conv_forward")):
        return "it is patched or compiled"
    return "" if is_called_as_usual(type(module)) else "its class has a __call__ of its own"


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
