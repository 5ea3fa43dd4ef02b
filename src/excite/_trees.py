"""The tensors inside a model's arguments and outputs."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def with_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy in which each tensor is changed."""
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = with_tensors(item, change)
        return changed
    if isinstance(value, list | tuple) and tensors_in(value):
        items = [with_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return change(value) if isinstance(value, Tensor) else value
