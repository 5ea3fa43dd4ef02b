"""`attach`."""

import contextlib
from typing import Any

from torch import nn

from ..layers.base import Start
from ..layers.kinds import Kind
from . import checks, examples
from .finding import planning
from .finding.planning import Sites, Stages
from .hosting import installing
from .plans import Plan, Site, Skip
from .recording import record_by_module

_UNREACHED = "the module is called through a plain list or another reference, not as a child of its parent"


class _Unfit(Exception):
    """The model does not work with some of the gates, for this reason."""


class _Undo(Exception):
    pass


def attach(
    model: nn.Module,
    kind: Kind | Plan,
    example: Any = None,
    *,
    sites: Sites = None,
    after: Sites = None,
    stages: Stages = None,
    placement: str | None = None,
    start: Start | None = None,
    **options: Any,
) -> Plan:
    """Add attention to `model` in place, and return the plan that was carried out.

    Old keys and parameters are kept. Create the optimiser afterwards. A site that cannot take a gate is skipped, and
    if anything else fails, the model is left untouched.

    Args:
        model: Any convolutional network.
        kind: `"se"`, `"cbam"`, `"sk"`, `"gct"` or `"eca"`; one of timm's, such as `"timm.coord"`; a class or function
            that takes the channels and returns a module that keeps its input's shape, or its name from `register`; or
            a `Plan`.
        example: An input: a tensor, or a tuple or dict of the model's arguments. By default an image that fits.
        sites: Module names, globs, classes, or a predicate `(name, module)`. They choose among the sites that the rules
            find in or below those modules, even in blocks that have a gate of their own. A module that holds no such
            site gets a gate after its output.
        after: Modules, chosen in the same ways, that each get one gate after their output.
        stages: Stage numbers, from 1 for the largest maps, or the `"shallow"` or `"deep"` half of them.
        placement: `"standard"`, `"pre"`, `"post"`, `"shortcut"` or `"3x3"`. Without one, GCT goes before every
            convolution. SK takes none.
        start: `"identity"`, the default, keeps the model's outputs; `"paper"` is the ordinary initialisation.
        options: For the gate, such as `reduction=8`.

    Example:
        >>> model = excite.create_model("resnet20")
        >>> len(excite.attach(model, "cbam", stages="deep", kernel_size=3))
        6
    """
    if isinstance(kind, Plan):
        if options or any(choice is not None for choice in (sites, after, stages, placement, start)):
            raise ValueError("a plan already holds its sites and options: edit plan.sites instead")
        if not kind.sites:
            raise ValueError("the plan has no sites")
        installing.check_changeable(model)
        _, example = examples.on_some_example(model, kind.example if example is None else example, examples.run)
        plan = Plan(list(kind.sites), list(kind.skipped), example)
    else:
        choices: dict[str, Any] = {"sites": sites, "after": after, "stages": stages, "placement": placement}
        plan = planning.plan(model, kind, example, **choices, start=start or "identity", **options)
    try:
        _carry_out(model, plan)
    except _Unfit as why:
        if isinstance(kind, Plan) or not _skip_unfit(model, plan):
            raise ValueError(f"{why}. Choose other places with sites=") from why.__cause__
        _carry_out(model, plan)
    return plan


def _carry_out(model: nn.Module, plan: Plan) -> None:
    with installing.all_or_nothing(model), checks.awake(model):
        gates = _tried(model, plan.sites, plan.example)
        checks.check_routes(model, plan.example)
        for site, gate in zip(plan.sites, gates, strict=True):
            site.parameters = gate.site.parameters = sum(p.numel() for p in gate.parameters())


def _tried(model: nn.Module, sites: list[Site], example: Any) -> list[Any]:
    """Install the gates, and see that they run and, if they start as the identity, change nothing."""
    is_identity = all(site.options.get("start") == "identity" for site in sites)
    expected = examples.run(model, example) if is_identity else None
    try:
        gates = installing.install(model, sites)
    except ValueError as error:
        raise _Unfit(error) from None
    with record_by_module(model) as ran:
        try:
            output = examples.run(model, example)
        except Exception as error:
            raise _Unfit(f"the model fails with a gate there: {error}") from error
    if not gates.keys() <= ran.keys():
        raise _Unfit(_UNREACHED)
    if is_identity and not examples.same_outputs(expected, output):
        raise _Unfit(
            "a gate there would change the model's output, although it starts as the identity: the forward may pick "
            "children by position or by type"
        )
    return list(gates.values())


def _skip_unfit(model: nn.Module, plan: Plan) -> bool:
    """Find the sites at fault by halving, and move them to the skips. Returns whether any site is left."""
    fit: list[Site] = []
    waiting = [plan.sites]
    while waiting:
        part = waiting.pop()
        try:
            with contextlib.suppress(_Undo), installing.all_or_nothing(model), checks.awake(model):
                _tried(model, fit + part, plan.example)
                raise _Undo
            fit += part
        except _Unfit as why:
            if len(part) == 1:
                plan.skipped.append(Skip(part[0].name, str(why).partition("\n")[0]))
            else:
                waiting += [part[len(part) // 2 :], part[: len(part) // 2]]
    plan.sites = fit
    return bool(fit)
