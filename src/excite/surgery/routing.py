"""`routes`: how each norm and gate of a model runs, and why."""

import contextlib
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .._plain import is_plain, why_not_as_usual
from ..kernels.choice import noting_slower, observing
from ..layers.custom import Custom
from ..ops import activation
from . import examples
from .fusion import containers, gates
from .fusion.purity import NotAGate
from .plans import is_within, joined
from .subclass import base_of

_FASTEST = "tape"


class Route(NamedTuple):
    name: str  # of the gate, or of the norm where there is none
    parts: str  # what runs as one
    route: str  # "tape", "step by step" or "PyTorch"
    reason: str = ""  # why it is no tape, or why the next layer is not a part


class Routes(list[Route]):
    """In running order. It prints as a table."""

    def __str__(self) -> str:
        rows = [Route._fields, *self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"{sum(row.route == _FASTEST for row in self)} of {len(self)} on a tape"])

    __repr__ = __str__


def routes(model: nn.Module, example: Any = None) -> Routes:
    """How each gate and norm runs on this input, and why if not on the fastest route. The model is left as it was.

    A `tape` is the fastest: one native call for all its parts. `step by step` launches the same kernels from Python.
    The answer holds for the model's present mode, and for the autocast and gradient mode in which this is called.

    Args:
        model: Any network.
        example: An input, as for `attach`.

    Example:
        >>> table = str(excite.routes(excite.create_model("resnet8", "se"), torch.randn(2, 3, 32, 32)))
    """
    has_grad, modes = torch.is_grad_enabled(), {module: module.training for module in model.modules()}
    names = {module: name or "(model)" for name, module in model.named_modules()}
    _, example = examples.on_some_example(model, example, examples.run)
    with examples.undisturbed(model, on_kernels=True), torch.set_grad_enabled(has_grad):
        for module, is_training in modes.items():
            module.training = is_training
        calls, rows = _calls(model, example), _chains(model, example, names)
        for module, inputs in calls.items():
            if module not in rows:
                rows[module] = [_alone(model, module, inputs, names)]
    return Routes(row for module in calls for row in rows[module])


def _calls(model: nn.Module, example: Any) -> dict[nn.Module, tuple[Any, ...]]:
    """The outermost gates and norms that run, each with its first inputs."""
    calls: dict[nn.Module, tuple[Any, ...]] = {}
    outer = None
    with contextlib.ExitStack() as hooks, ops.reference_here(), torch.no_grad():
        for name, module in model.named_modules():
            is_norm = any("Norm" in kind.__name__ for kind in type(module).__mro__) and not _holds_weights(module)
            if (gates.is_gate(module) or is_norm) and (outer is None or not is_within(name, outer)):
                outer = name
                hook = module.register_forward_pre_hook(lambda module, args: calls.setdefault(module, args) and None)
                hooks.enter_context(hook)
        args, kwargs = examples.arguments(example)
        model(*args, **kwargs)
    return calls


def _holds_weights(module: nn.Module) -> bool:
    """As a unit does that is only named for its norm."""
    return any(parameter.ndim > 1 for parameter in module.parameters()) and bool(module._modules)


def _chains(model: nn.Module, example: Any, names: dict[nn.Module, str]) -> dict[nn.Module, list[Route]]:
    """The rows of each module that is part of a chain. A norm before a gate has none of its own."""
    rows: dict[nn.Module, list[Route]] = {}

    def note(pending: ops.Pending) -> Tensor:
        with observing(None), noting_slower() as slower:
            y = pending.on_kernels()
        main = pending.norm if pending.gate is None else pending.gate
        parts = [type(part).__name__ for part in (pending.norm,) if part is not None]
        parts += [pending.first.name] if pending.first else []
        parts += [type(part).__name__ for part in (pending.gate,) if part is not None]
        parts += ["add"] * (pending.residual is not None) + ([pending.last.name] if pending.last else [])
        route, reason = slower[0] if slower else (_FASTEST, _why_it_ends(pending.reader, names))
        row = Route(names.get(main, ""), " + ".join(parts), route, reason)
        rows.setdefault(pending.norm, [])
        if row not in rows.setdefault(main, []):
            rows[main].append(row)
        return y

    args, kwargs = examples.arguments(example)
    with observing(note):
        model(*args, **kwargs)
    return rows


def _why_it_ends(reader: Any, names: dict[nn.Module, str]) -> str:
    """Only for a reader that a chain might have taken."""
    if reader in (operator.add, operator.iadd):
        return "the add is apart: its operands differ in shape, dtype or layout, or the chain is full"
    if not isinstance(reader, nn.Module):
        is_function = getattr(reader, "__name__", "").rstrip("_") in map(str.lower, nn.modules.activation.__all__)
        lacks_kernel = is_function and reader not in activation.FUNCTIONS
        return f"the activation {reader.__name__} has no kernel" if lacks_kernel else ""
    if why := why_not_as_usual(reader):
        return f"{names.get(reader, type(reader).__name__)} is apart: {why}"
    return _without_kernel(reader)


def _without_kernel(module: nn.Module) -> str:
    is_activation = any("activation" in kind.__module__ for kind in type(module).__mro__)
    lacks = is_activation and activation.activation_of(module) is None
    return f"the activation {type(module).__name__} has no kernel" if lacks else ""


def _alone(model: nn.Module, module: Any, inputs: tuple[Any, ...], names: dict[nn.Module, str]) -> Route:
    """A module that no flow has taken."""
    x, reason = inputs[0] if inputs else None, _why_not_taken(model, module, names)
    route = "PyTorch"
    if not (isinstance(x, Tensor) and ops.use_kernels(x)):
        reason = "the kernels are switched off, or do not take this device or dtype"
    elif hasattr(module, "gating") and gates.is_fused(module) and (why := _why_not_a_gate(module, x)):
        reason = why
    elif isinstance(module, Custom):
        reason = "only a gate that is written as a ChannelGate has kernels"
    elif gates.is_gate(module) and not getattr(module, "excite_is_factor", False):
        with noting_slower() as slower:
            type(module).forward(module, *inputs)
        route, reason = (slower[0][0], reason or slower[0][1]) if slower else (_FASTEST, reason)
    else:
        reason = reason or "its input is no feature map, or it is called in a with, a try, a list or a nested function"
    return Route(names[module], type(module).__name__, route, reason)


def _why_not_a_gate(module: nn.Module, x: Tensor) -> str:
    try:
        gates.recognise(module, x, tuple(x.shape))
    except NotAGate as why:
        return str(why)
    return ""


def _why_not_taken(model: nn.Module, module: nn.Module, names: dict[nn.Module, str]) -> str:
    for name, part in module.named_modules():
        if why := why_not_as_usual(part):
            return f"of {joined(names[module], name)}, {why}" if name else why
        if not gates.is_gate(module) and (why := _without_kernel(part)):
            return why
    if gates.is_gate(module):
        return ""
    if not (containers.is_norm(module) and is_plain(module)):
        return f"{type(module).__name__} has no kernel, or its class or weights are changed"
    path = names[module].split(".")
    callers = [model.get_submodule(".".join(path[:end])) for end in range(len(path))]
    caller = next(each for each in reversed(callers) if type(each).forward is not nn.Module.forward)
    if base_of(caller) is type(caller):
        return "the module that calls it is not fused: call excite.fuse"
    if "forward" in caller.__dict__ or containers.in_flow(base_of(caller).forward) is None:
        return f"the forward of {type(caller).__name__} is patched or decorated, or its source cannot be read"
    return ""
