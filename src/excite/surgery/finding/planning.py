"""`plan`: from a model and the user's choices to a list of sites."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn

from ...layers import kinds
from ...layers.base import Start, check_choice
from .. import examples
from ..hosting import installing
from ..plans import Plan, Site, Skip, summarise
from . import seams
from .blocks import HEAD
from .candidates import OWN_GATE, Candidate, Candidates
from .graph import Graph

type Pattern = str | type[nn.Module]
type Sites = Pattern | Iterable[Pattern] | Callable[[str, nn.Module], bool] | None
type Stages = int | Iterable[int] | Literal["shallow", "deep"] | None


class AllGated(ValueError):
    """Nothing matched, since the blocks have gates of their own."""


def plan(
    model: nn.Module,
    kind: kinds.Kind,
    example: Any = None,
    *,
    sites: Sites = None,
    after: Sites = None,
    stages: Stages = None,
    placement: str | None = None,
    start: Start = "identity",
    **options: Any,
) -> Plan:
    """Where `attach` would put gates. It takes the same arguments, and changes nothing.

    Example:
        >>> model = excite.create_model("resnet20")
        >>> plan = excite.plan(model, "se", stages="deep")
        >>> del plan.sites[0]
        >>> plan = excite.attach(model, plan)
    """
    kind, options = kinds.name_of(kind), {"start": start, **options}
    installing.check_changeable(model)
    if placement is not None and (kind == "sk" or after is not None):
        raise ValueError("sk and after= take no placement: it goes on a block's 3×3 convolution, or after the modules")
    check_choice("placement", placement, (None, *seams.PLACEMENTS))
    kinds.check_options(kind, options)
    if sites is None and after is None and stages is None and (present := installing.attached(model)):
        raise ValueError(
            f"the model already has {len(present)} attached gates, the first being {next(iter(present))}: "
            "attach to a fresh copy, or choose other places with sites= or stages="
        )
    graph, example = examples.on_some_example(model, example, Graph)
    finder = Candidates(graph, kind, placement, options)
    candidates = _chosen(finder, sites) if sites is not None else finder.by_rule() if after is None else []
    for names in _matches(model, after, "after") if after is not None else ():
        candidates += _after(finder, [n for n in names if not any(n.startswith(f"{other}.") for other in names)])
    candidates = _in_stages(candidates, stages, len(finder.sizes))

    result = _buildable(model, candidates, Plan([], finder.blocks.skipped + finder.unseen(), example))
    if not result.sites:
        why = summarise(result.skipped) or "it has no residual block, concatenation or convolution with an activation"
        error = AllGated if any(c.site and c.reason == OWN_GATE for c in candidates) else ValueError
        raise error(f"found no place for {kind} in {type(model).__name__}: {why}. Name modules with sites= or after=")
    return result


def every_site(model: nn.Module, kind: str, example: Any, placement: str | None, options: dict[str, Any]) -> list[Site]:
    """Those that the rules skip too, and those straight after InstanceNorm."""
    graph, _ = examples.on_some_example(model, example, Graph)
    finder = Candidates(graph, kind, placement, options)
    usual = finder.by_rule()
    finder.sees_only_means = False
    return [each.site for each in usual + finder.by_rule() if each.site]


def _buildable(model: nn.Module, candidates: list[Candidate], result: Plan) -> Plan:
    """A site where the gate cannot be built is skipped. If it can be built nowhere, its options are at fault."""
    taken = {(gate.site.name, gate.site.position) for gate in installing.attached(model).values()}
    errors = []
    for site, name, _, reason, _ in candidates:
        if site is None or reason:
            result.skipped.append(Skip(name, reason))
        elif (site.name, site.position) in taken:
            result.skipped.append(Skip(name, "a gate is already there"))
        else:
            try:
                site.parameters = sum(p.numel() for p in installing.build(model, site, "meta").parameters())
            except Exception as error:  # a user's gate may raise anything
                errors.append(error)
                result.skipped.append(Skip(name, f"the gate cannot be built for it: {error}"))
                continue
            taken.add((site.name, site.position))
            result.sites.append(site)
    if errors and not result.sites:
        raise errors[0]
    result.skipped = list(dict.fromkeys(result.skipped))
    return result


def _matches(model: nn.Module, choice: Any, argument: str) -> Iterator[list[str]]:
    """The names of the modules that each pattern matches."""
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    for pattern in [choice] if isinstance(choice, str) or callable(choice) else choice:
        if isinstance(pattern, str):
            names, label = [name for name in modules if fnmatchcase(name, pattern)], repr(pattern)
        elif isinstance(pattern, type):
            names, label = [name for name, module in modules.items() if isinstance(module, pattern)], pattern.__name__
        elif callable(pattern):
            names, label = [name for name, module in modules.items() if pattern(name, module)], "the predicate"
        else:
            raise ValueError(f"{argument} takes names, globs, classes or a predicate, not {pattern!r}")
        if not names:
            near = difflib.get_close_matches(label.strip("'"), modules, 1)
            raise ValueError(
                f"{argument}: {label} matches no module" + (f"; did you mean {near[0]!r}?" if near else "")
            )
        yield names


def _after(finder: Candidates, names: list[str]) -> list[Candidate]:
    calls = (finder.graph.calls.get(module) for module in dict.fromkeys(map(finder.graph.model.get_submodule, names)))
    return [finder.for_module(own[0]) for own in calls if own]


def _chosen(finder: Candidates, sites: Sites) -> list[Candidate]:
    """Naming a module overrules a block's own gate and, if the module holds nothing else, that it is a head."""
    found, named = finder.by_rule(), []
    picked: dict[int, Candidate] = {}
    for names in _matches(finder.graph.model, sites, "sites"):
        matched = set(names)
        hits = {i: each for i, each in enumerate(found) if _lies_in(each, matched)}
        reasons = {each.reason for each in hits.values() if each.site}
        overruled = {"", OWN_GATE} if reasons & {"", OWN_GATE} else reasons & {HEAD}
        if overruled or any(each.site is None and each.is_block for each in hits.values()):
            for i, each in hits.items():
                picked.setdefault(i, each._replace(reason="") if each.site and each.reason in overruled else each)
        else:
            named += _after(finder, names)
    return [picked[i] for i in sorted(picked)] + named


def _lies_in(candidate: Candidate, modules: set[str]) -> bool:
    parts = (candidate.site.name if candidate.site else candidate.name).split(".")
    return any(".".join(parts[: i + 1]) in modules for i in range(len(parts)))


def _in_stages(candidates: list[Candidate], stages: Stages, count: int) -> list[Candidate]:
    if stages is None:
        return candidates
    halves = {"shallow": range(count // 2 + 1), "deep": range(count // 2 + 1, count + 1)}
    if isinstance(stages, str):
        wanted = list(halves.get(stages, ()))
    else:
        wanted = [stages] if isinstance(stages, int) else list(stages)
    if not wanted or not set(wanted) <= set(range(count + 1)):
        raise ValueError(f"stages must be 'shallow', 'deep' or numbers from 1 to {count}, not {stages!r}")
    return [candidate for candidate in candidates if candidate.stage in wanted]
