"""The numeric checks of `attach` and `fuse`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .. import ops
from ..layers import Attention
from . import examples

_SAMPLES = 2  # of a unit's input that are kept for checking it


@contextlib.contextmanager
def awake(model: nn.Module) -> Iterator[None]:
    """With the zeros that norms, convolutions and gates start from moved off zero, where they would hide a fault."""
    in_gates = {part for gate in model.modules() if isinstance(gate, Attention) for part in gate.modules()}
    zeros = [
        (module, name, parameter)
        for module in model.modules()
        if module in in_gates or _is_norm_or_convolution(module)
        for name, parameter in module._parameters.items()
        if type(parameter) is nn.Parameter and parameter.numel() and not parameter.is_meta and not parameter.any()
    ]
    try:
        for module, name, parameter in zeros:
            values = examples.noise(parameter, *parameter.shape) * 0.25 * parameter[:1].numel() ** -0.5
            module._parameters[name] = nn.Parameter(values, parameter.requires_grad)
        yield
    finally:
        for module, name, parameter in zeros:
            module._parameters[name] = parameter


def _is_norm_or_convolution(module: Any) -> bool:
    """Not just any module: an attention layer of timm's caches what it computes from its zeros."""
    is_norm = any("Norm" in kind.__name__ for kind in type(module).__mro__)
    return (is_norm or isinstance(module, nn.modules.conv._ConvNd)) and all(p.ndim for p in module.parameters(False))


@contextlib.contextmanager
def inputs_of(units: dict[str, nn.Module]) -> Iterator[dict[str, tuple[Tensor, ...]]]:
    """Collects the maps that each module is first called with."""
    inputs: dict[str, tuple[Tensor, ...]] = {}

    def keep(name: str, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs.setdefault(name, tuple(x[:_SAMPLES].detach().clone() for x in (*args, *kwargs.values())))

    with contextlib.ExitStack() as hooks:
        for name, unit in units.items():
            hooks.enter_context(unit.register_forward_pre_hook(functools.partial(keep, name), with_kwargs=True))
        yield inputs


def really_gives(expected: Any, unit: nn.Module, example: Any) -> bool:
    """Whether the route that the unit takes for a user gives `expected`. Twice, as a second call takes a short cut."""
    try:
        return all(examples.same_outputs(expected, examples.run(unit, example, on_kernels=True)) for _ in range(2))
    finally:
        ops.forget(unit)
