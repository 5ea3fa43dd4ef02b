"""A traced gate's small operations, as a formula that a tape can record."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...tapes.signature import Constant


class Slot(NamedTuple):
    """A tensor: one of the gate's own, a statistic, or the result of a step."""

    number: int


class Step(NamedTuple):
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Slot


class TracedFormula(Constant):
    """Steps from `inputs`, the gate's own tensors and then its statistics, to the result of the last.

    Gates that compute alike have equal formulas, and so share their tapes.
    """

    def __init__(self, inputs: list[Slot], steps: list[Step]) -> None:
        self.inputs, self.steps = inputs, steps
        self._text = repr((inputs, steps))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedFormula) and other._text == self._text

    def __hash__(self) -> int:
        return hash(self._text)


def filled(value: Any, fill: Callable[[Any], Any], kind: type) -> Any:
    """Arguments with each `kind` in them replaced."""
    if isinstance(value, kind):
        return fill(value)
    if isinstance(value, dict):
        return {key: filled(item, fill, kind) for key, item in value.items()}
    return type(value)([filled(item, fill, kind) for item in value]) if type(value) in (list, tuple) else value


def follow(traced: TracedFormula, *tensors: Tensor) -> Tensor:
    """In the precision of the statistics, which come last."""
    wide = tensors[-1].dtype
    values = {
        slot: tensor.to(wide) if tensor.is_floating_point() else tensor
        for slot, tensor in zip(traced.inputs, tensors, strict=True)
    }
    for function, args, kwargs, result in traced.steps:
        args, kwargs = filled((args, kwargs), values.__getitem__, Slot)
        values[result] = function(*args, **kwargs)
    return values[result]


def reshaped(source: Slot, shape: tuple[int, ...], result: Slot) -> Step:
    return Step(torch.reshape, (source, tuple(shape)), {}, result)
