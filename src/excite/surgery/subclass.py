"""Changing what a module computes by moving it to a cached subclass of its own class.

Its keys, parameters and attributes stay. Unlike a hook or a patched `forward`, the change survives copying and
pickling, and `torch.compile` tells the module from an unchanged one.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ..pickles import label_of, restore

Methods = Callable[[type], dict[str, Any]]  # each has a label in `pickles`


def base_of(module: object) -> Any:
    return getattr(type(module), "excite_base", type(module))


def qualified_name(module: object) -> str:
    """Of the module's own class, so that matching it needs no import of its library."""
    return f"{base_of(module).__module__}.{base_of(module).__qualname__}"


@functools.cache
def subclass_of(base: type, methods: Methods) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple:
        return restore, (label_of(methods), base), self.__getstate__()

    def for_script(self: nn.Module) -> nn.Module:
        """A module of the original class, with the same parameters and layers."""
        original: Any = object.__new__(base)
        original.__dict__.update(self.__dict__, _modules=dict(self._modules))
        return original

    members = {"excite_base": base, "__reduce_ex__": reduce, "__prepare_scriptable__": for_script}
    return type(base.__name__, (base,), {"__module__": __name__, **members, **methods(base)})


def _new(base: type, methods: Methods) -> Any:
    """What earlier pickles call in place of `pickles.restore`."""
    return object.__new__(subclass_of(base, methods))


def convert(module: nn.Module, methods: Methods) -> None:
    module.__class__ = subclass_of(base_of(module), methods)
