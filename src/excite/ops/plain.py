"""The one rule for when Excite may compute what a module computes, without calling it.

Any module that `is_plain` refuses is called, with the shapes that plain PyTorch would give it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry

GLOBAL_HOOKS: tuple[dict[int, Callable[..., Any]], ...] = (
    registry._global_forward_hooks,
    registry._global_forward_pre_hooks,
    registry._global_backward_hooks,
    registry._global_backward_pre_hooks,
)
_FORWARD, _PRE_FORWARD, _BACKWARD, _PRE_BACKWARD = GLOBAL_HOOKS

_LIBRARIES = ("torch.nn.modules.", "timm.", "torchvision.", "excite.")
# Set on an instance, one of these hides a method of its class, or a tensor that it has registered.
_HIDING = "forward attend _call_impl _compiled_call_impl _conv_forward weight bias running_mean running_var".split()
_vetted: dict[type, tuple[Callable[..., Any], str]] = {}  # a class's forward when it passed, and its qualified name


def is_plain(module: Any, *kinds: type | str) -> bool:
    """Whether `module` is exactly a known class, with no hook and nothing changed that its `forward` relies on.

    `kinds` are the classes to accept, or their qualified names. Without any, the caller must find out what the module
    computes, and any class of PyTorch, timm, torchvision or Excite will do.
    """
    kind = type(module)
    name = original_name(kind)
    if not name or (kinds and kind not in kinds and name not in kinds) or is_hooked(module):
        return False
    attributes = module.__dict__
    for hiding in _HIDING:
        if hiding in attributes:
            return False
    for parameter in module._parameters.values():  # a subclass, such as a quantised weight, has its own arithmetic
        if type(parameter) is not nn.Parameter and parameter is not None and type(parameter) is not Tensor:
            return False
    return True


def is_hooked(module: nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or _FORWARD or _PRE_FORWARD or _BACKWARD or _PRE_BACKWARD)


def original_name(kind: Any) -> str:
    """The qualified name of a library's module class whose `forward` nobody has patched, and otherwise ""."""
    if (vetted := _vetted.get(kind)) is not None and vetted[0] is kind.forward:
        return vetted[1]
    if not (issubclass(kind, nn.Module) and kind.__module__.startswith(_LIBRARIES) and _has_own_forward(kind)):
        return ""
    name = f"{kind.__module__}.{kind.__qualname__}"
    if not torch.compiler.is_compiling():
        _vetted[kind] = kind.forward, name
    return name


def _has_own_forward(kind: Any) -> bool:
    """By the name in its code, which `functools.wraps` does not copy."""
    if hasattr(kind, "excite_base"):  # Excite's `forward` for another class asks about that class on every call
        return True
    code = getattr(kind.forward, "__code__", None)
    if code is None or kind.forward is nn.Module.forward:  # a list of modules has no forward
        return code is not None
    owners = [f"{owner.__qualname__}.forward" for owner in kind.__mro__ if owner.__module__ == kind.forward.__module__]
    return code.co_qualname in owners


def is_unobserved(conv: object) -> bool:
    """Whether only the caller will see a convolution's input and output. Ask first: a hook may remove itself."""
    if torch.compiler.is_compiling() or torch._C._is_torch_function_mode_enabled():
        return False
    return isinstance(conv, nn.modules.conv._ConvNd) and is_plain(conv)
