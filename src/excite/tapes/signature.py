"""All that a call's result depends on, apart from the values in its tensors."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._plain import is_plain

form_of = operator.attrgetter("shape", "dtype", "requires_grad", "device")
_ATOMS = {type(None), bool, int, float, str}
# Modules that compute from nothing but their tensors, their children, `training` and `__constants__`.
_PURE_FILES = {f"torch.nn.modules.{file}" for file in ("activation", "conv", "linear")} | {"timm.layers.activations"}
_PURE_CLASSES = {f"torch.nn.modules.batchnorm.BatchNorm{dims}d" for dims in (1, 2, 3)}


class Constant:
    """A base for hashable values that hold no tensor and never change."""


class OpaqueError(Exception):
    """Something in the call may have effects, or read state that a signature does not hold."""


@functools.cache
def _constants_of(kind: type) -> Callable[[Any], Any] | None:
    if kind.__module__ not in _PURE_FILES and f"{kind.__module__}.{kind.__qualname__}" not in _PURE_CLASSES:
        return None
    return operator.attrgetter("training", *getattr(kind, "__constants__", ()))


def describe(values: Iterable[Any], signature: list[Any], tensors: list[Tensor]) -> None:
    """Extend both lists. A `partial` of a module-level function is taken to depend on its arguments alone."""
    for value in values:
        kind: Any = type(value)
        if kind is nn.Parameter or kind is Tensor:
            tensors.append(value)
            signature += form_of(value), value.stride()
        elif kind in _ATOMS or isinstance(value, Constant):
            signature.append(value)
        elif kind is partial:
            if value.keywords or getattr(value.func, "__closure__", True):
                raise OpaqueError
            signature += value.func, len(value.args)
            describe(value.args, signature, tensors)
        elif isinstance(value, tuple):
            signature += kind, len(value)
            describe(value, signature, tensors)
        elif (constants := _constants_of(kind)) and is_plain(value):
            # With their names, since a tape knows a tensor only by its position, and pruning reorders them.
            parts = {**value._parameters, **value._buffers, **value._modules}
            signature += kind, constants(value), tuple(parts)
            if parts:
                describe(parts.values(), signature, tensors)
        else:
            raise OpaqueError


def substitute(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy of what `describe` accepted, with these tensors in place of those that it listed."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, partial):
        return partial(value.func, *substitute(value.args, tensors))
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [substitute(item, tensors) for item in value])
    if not isinstance(value, nn.Module):
        return value
    module = object.__new__(type(value))
    nn.Module.__init__(module)
    settings = {name: item for name, item in value.__dict__.items() if not name.startswith("_excite")}  # no memo
    module.__dict__.update(settings | module.__dict__, training=value.training)  # and no hooks are shared
    for group in ("_parameters", "_buffers", "_modules"):
        module.__dict__[group] = {name: substitute(part, tensors) for name, part in value.__dict__[group].items()}
    return module
