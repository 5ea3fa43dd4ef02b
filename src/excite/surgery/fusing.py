"""`fuse`: moving a model's norms, activations, adds and own attention to the fast kernels."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import ops
from ..layers import Attention
from . import checks, examples
from .fusion import containers, gates, selective
from .fusion.purity import NotAGate
from .hosting import installing
from .plans import Plan, Site, Skip, is_within
from .subclass import base_of, convert, qualified_name

_LOOKS_LIKE_ATTENTION = re.compile(
    r"Excit|(^|[a-z_])(SE|SK)([A-Z_][a-z]|$)|CBAM|Cbam|Selective|(Channel|Spatial)(Att|Gate)|Eca|ECA"
)
_MAX_LAYERS = 32  # in a gate
_SPACES = ((6, 5), (9,), (4, 3, 5))  # to try a module on that no example has reached

Shape = tuple[int, ...]


def fuse(model: nn.Module, example: Any = None) -> Plan:
    """Run a model's norms, with the activations, gates and adds that follow them, on Excite's kernels. In place.

    Outputs, gradients, the state dict and the `Parameter` objects stay the same, whatever the model does later. Its
    own SE, CBAM and ECA are recognised by what they compute. `excite.routes` tells how each part then runs.

    Args:
        model: Any network, with or without attention.
        example: An input, on which the result is checked. By default an image that fits, if there is one.

    Returns:
        The model's own gates that were fused, and those that were left, with the reason.

    Example:
        >>> plan = excite.fuse(timm.create_model("test_efficientnet"))
    """
    installing.check_changeable(model)
    inputs: dict[nn.Module, Shape] = {}
    with contextlib.suppress(ValueError) if example is None else contextlib.nullcontext():
        inputs, example = examples.on_some_example(model, example, _input_shapes)
    with installing.all_or_nothing(model):
        plan = fuse_gates(model, inputs)
        containers.join(model)
        if example is not None:
            checks.check_routes(model, example)
    plan.norms = sum(map(containers.is_norm, model.modules()))
    return plan


def _input_shapes(model: nn.Module, example: Any) -> dict[nn.Module, Shape]:
    shapes: dict[nn.Module, Shape] = {}

    def note(module: nn.Module, args: tuple) -> None:
        shapes.setdefault(module, tuple(getattr(args[0], "shape", ())) if len(args) == 1 else ())

    with contextlib.ExitStack() as hooks:
        for module in filter(_may_be_gate, model.modules()):
            hooks.enter_context(module.register_forward_pre_hook(note))
        examples.run(model, example)
    return shapes


def _may_be_gate(module: nn.Module) -> bool:
    if base_of(module).__module__.startswith("torch.") or isinstance(module, Attention):
        return False
    return len(list(module.modules())) <= _MAX_LAYERS and any(parameter.ndim > 1 for parameter in module.parameters())


def fuse_gates(model: nn.Module, inputs: dict[nn.Module, Shape]) -> Plan:
    """The outermost modules that are gates. `inputs` has the shapes that some of them are known to take."""
    plan, done = Plan([]), None
    for name, module in model.named_modules():
        if done is not None and is_within(name, done):
            continue
        try:
            kind, channels, dims = _fuse_gate(module, inputs.get(module))
            plan.sites.append(Site(name, "in place", kind, channels, dims, host=name))
        except NotAGate as why:
            if _LOOKS_LIKE_ATTENTION.search(type(module).__name__) and not isinstance(module, Attention):
                plan.skipped.append(Skip(name, str(why)))
            if not isinstance(module, Attention):
                continue
        done = name
    # A block such as SEResNetBlock is named for the gate in it.
    plan.skipped = [skip for skip in plan.skipped if not any(is_within(site.name, skip.name) for site in plan)]
    return plan


def _fuse_gate(module: Any, shape: Shape | None) -> tuple[str, int, int]:
    """Its kind, channels and spatial axes. Raises `NotAGate`."""
    if not _may_be_gate(module) or "forward" in module.__dict__ or installing.attached(module):
        raise NotAGate("it is patched, holds an attached gate, or is more than a gate")
    like = next(module.parameters())
    if qualified_name(module) == selective.NAME:
        _fuse_selective(module, examples.noise(like, 2, module.in_channels, 8, 8))
        return "sk", module.in_channels, 2
    reasons = []
    with examples.undisturbed(module):
        for guess in _shapes_for(module, shape):
            try:
                gating, is_factor = gates.recognise(module, like, guess)
            except NotAGate as why:
                reasons.append(str(why))
                continue
            convert(module, gates.factor_methods if is_factor else gates.methods)
            is_eca = all(parameter.shape[:2] in ((1, 1), (1,)) for parameter in module.parameters())
            kind = "cbam" if gating.spatial or "max" in gating.statistics else "eca" if is_eca else "se"
            return kind, guess[1], len(guess) - 2
    raise NotAGate(reasons[0])


def _shapes_for(module: nn.Module, known: Shape | None) -> Iterator[Shape]:
    """A gate's first weight tells its channels, unless it takes any number."""
    if known and len(known) > 2:
        yield 2, *known[1:]
    width = next(parameter.size(1) for parameter in module.parameters() if parameter.ndim > 1)
    yield from ((2, width if width > 2 else 16, *space) for space in _SPACES)


def _fuse_selective(unit: nn.Module, x: Any) -> None:
    if not selective.is_intact(unit):
        raise NotAGate("its selector is hooked, patched or replaced")
    with checks.awake(unit):
        expected = examples.run(unit, x)
        convert(unit, gates.methods)
        is_same = examples.same_outputs(expected, examples.run(unit, x, on_kernels=True))
    ops.forget(unit)
    if not is_same:
        unit.__class__ = base_of(unit)
        raise NotAGate("it computes something other than its class's formula")
