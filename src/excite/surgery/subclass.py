"""Changing what a module computes by moving it to a cached subclass of its own class.

Its keys, parameters and attributes stay. Unlike a hook or a patched `forward`, the change survives copying and
pickling, and `torch.compile` tells the module from an unchanged one.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ..ops import original_name
from ..pickles import label_of, restore

Methods = Callable[[type], dict[str, Any]]  # each has a label in `pickles`


def base_of(module: object) -> Any:
    return getattr(type(module), "excite_base", type(module))


def qualified_name(module: object) -> str:
    """Of the module's own class: tables of known blocks match it, and so need not import their libraries."""
    return f"{base_of(module).__module__}.{base_of(module).__qualname__}"


def reads_only(module: object, names: set[str]) -> bool:
    """Whether its class's `forward` uses just these attributes. In another release, or patched, it may do more."""
    return bool(original_name(base_of(module))) and names == set(base_of(module).forward.__code__.co_names)


@functools.cache
def subclass_of(base: type, methods: Methods) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple:
        return restore, (label_of(methods), base), self.__getstate__()

    def refuse_script(self: nn.Module) -> None:
        raise RuntimeError("a model changed by Excite cannot be scripted: use torch.export, compile or jit.trace")

    members = {"excite_base": base, "__reduce_ex__": reduce, "__prepare_scriptable__": refuse_script}
    return type(base.__name__, (base,), {"__module__": __name__, **members, **methods(base)})


def _new(base: type, methods: Methods) -> Any:
    """What earlier pickles call in place of `pickles.restore`."""
    return object.__new__(subclass_of(base, methods))


def convert(module: nn.Module, methods: Methods) -> None:
    module.__class__ = subclass_of(base_of(module), methods)
