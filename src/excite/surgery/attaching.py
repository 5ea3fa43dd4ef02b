"""`attach`."""

from typing import Any

from torch import nn

from ..layers.base import Start
from . import checks, examples
from .finding import planning
from .finding.planning import Sites, Stages
from .hosting import installing
from .plans import Plan, Site, Skip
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
        installing.check_changeable(model)
        _, example = examples.on_some_example(model, kind.example if example is None else example, examples.run)
        plan = Plan(list(kind.sites), list(kind.skipped), example)
        _carry_out(model, plan)
        return plan

    plan = planning.plan(
        model, kind, example, sites=sites, stages=stages, placement=placement, start=start or "identity", **options
    )
    try:
        _carry_out(model, plan)
    except _IdleGates as idle:
        if len(idle.sites) == len(plan):
            raise
        plan.sites = [site for site in plan.sites if site not in idle.sites]
        plan.skipped += [Skip(site.name, _UNREACHED) for site in idle.sites]
        _carry_out(model, plan)
    return plan


def _carry_out(model: nn.Module, plan: Plan) -> None:
    is_identity = all(site.options.get("start") == "identity" for site in plan.sites)
    with installing.all_or_nothing(model), checks.awake(model):
        expected = examples.run(model, plan.example) if is_identity else None
        gates = installing.install(model, plan.sites)
        with record_by_module(model) as ran:
            try:
                output = examples.run(model, plan.example)
            except Exception as error:
                raise ValueError(
                    f"the model fails with the gates in it ({error}): choose others with sites="
                ) from error
        if idle := [gate.site for name, gate in gates.items() if name not in ran]:
            raise _IdleGates(idle)
        if is_identity and not examples.same_outputs(expected, output):
            raise ValueError(
                "the gates would change the model's output, although they start as the identity: its forward may "
                "pick children by position or by type. Choose other places with sites="
            )
        checks.check_routes(model, plan.example)
        for site, gate in zip(plan.sites, gates.values(), strict=True):
            site.parameters = gate.site.parameters = sum(p.numel() for p in gate.parameters())
