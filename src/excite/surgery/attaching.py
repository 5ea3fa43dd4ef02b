"""`attach` and `verify`."""

from typing import Any

from torch import nn

from ..layers.base import Start
from . import examples, hosting
from .planning import Sites, Stages, plan_with_output
from .plans import Plan, Site, Skip, joined
from .recording import record_by_module


class _IdleGates(ValueError):
    def __init__(self, sites: list[Site]) -> None:
        super().__init__(f"the gate {sites[0].position} {sites[0].name} would never run: {_UNREACHED}")
        self.sites = sites


_UNREACHED = "the module is called through a plain list or another reference, not as a child of its parent"


def attach(
    model: nn.Module,
    kind: str | Plan,
    example: Any = None,
    *,
    sites: Sites = None,
    stages: Stages = None,
    placement: str | None = None,
    start: Start | None = None,
    **options: Any,
) -> Plan:
    """Add attention to `model` in place, and return the plan that was carried out.

    `kind` is `"se"`, `"cbam"`, `"sk"`, `"gct"`, `"eca"` or a `Plan`; `plan` describes the rest. With the default
    identity start the outputs stay as they were. Old keys and parameters are kept. Create the optimiser afterwards.
    If anything fails, the model is left untouched.
    """
    if isinstance(kind, Plan):
        if options or any(choice is not None for choice in (sites, stages, placement, start)):
            raise ValueError("a plan already holds its sites and options: edit plan.sites instead")
        if not kind.sites:
            raise ValueError("the plan has no sites")
        hosting.check_changeable(model)
        output, example = examples.on_some_example(model, kind.example if example is None else example, examples.run)
        plan = Plan(list(kind.sites), list(kind.skipped), example)
        _carry_out(model, plan, output)
        return plan

    options["start"] = start or "identity"
    plan, output = plan_with_output(model, kind, example, sites, stages, placement, options)
    try:
        _carry_out(model, plan, output)
    except _IdleGates as idle:
        if len(idle.sites) == len(plan):
            raise
        plan.sites = [site for site in plan.sites if site not in idle.sites]
        plan.skipped += [Skip(site.name, _UNREACHED) for site in idle.sites]
        _carry_out(model, plan, output)
    return plan


def _carry_out(model: nn.Module, plan: Plan, expected: Any) -> None:
    with hosting.all_or_nothing(model):
        gates = hosting.install(model, plan.sites)
        with record_by_module(model) as ran:
            try:
                output = examples.run(model, plan.example)
            except Exception as error:
                raise ValueError(
                    f"the model fails with the gates in it ({error}): choose others with sites="
                ) from error
        if idle := [gate.site for name, gate in gates.items() if name not in ran]:
            raise _IdleGates(idle)
        is_identity = all(site.options.get("start") == "identity" for site in plan.sites)
        if is_identity and not examples.same_outputs(expected, output):
            raise ValueError(
                "the gates would change the model's output, although they start as the identity: its forward may "
                "pick children by position or by type. Choose other places with sites="
            )
        for site, gate in zip(plan.sites, gates.values(), strict=True):
            site.parameters = gate.site.parameters = sum(p.numel() for p in gate.parameters())


def verify(model: nn.Module, example: Any = None) -> None:
    """Raise `RuntimeError` if an attached gate is gone or no longer runs, say after folding or rebuilding a model."""
    expected = list(hosting.attached(model))
    for prefix, module in model.named_modules():
        expected += [joined(prefix, name) for name in module.__dict__.get(hosting.EXPECTED, ())]
    with record_by_module(model) as ran:
        examples.on_some_example(model, example, examples.run)
    if not expected and not ran:
        raise RuntimeError("no gate of Excite's runs in this model: was it rebuilt after attach?")
    if idle := [name for name in dict.fromkeys(expected) if name not in ran]:
        raise RuntimeError(f"{len(idle)} of {len(set(expected))} gates no longer run: {', '.join(idle[:5])}")
