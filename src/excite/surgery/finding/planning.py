"""`plan`: from a model and the user's choices to a list of sites."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from ...layers import KINDS, Attention
from ...layers.base import Start, check_choice
from .. import examples
from ..hosting import installing
from ..plans import Plan, Site, Skip, is_within, summarise
from . import seams
from .blocks import Block, Blocks, has_own_gate, in_gate
from .graph import Call, Graph, Node
from .seams import NoSeam, Seam

Sites = str | Iterable[str] | Callable[[str, nn.Module], bool] | None
Stages = int | Iterable[int] | Literal["shallow", "deep"] | None


class AllGated(ValueError):
    """Nothing matched, since the blocks have gates of their own."""


class _Candidate(NamedTuple):
    site: Site | None
    name: str
    block: str
    stage: int
    reason: str = ""  # why it is skipped. With a site as well, `sites=` overrules it.


def plan(
    model: nn.Module,
    kind: str,
    example: Any = None,
    *,
    sites: Sites = None,
    stages: Stages = None,
    placement: str | None = None,
    start: Start = "identity",
    **options: Any,
) -> Plan:
    """Where `attach` would put gates. Changes nothing.

    Args:
        model: Any convolutional network.
        kind: `"se"`, `"cbam"`, `"sk"`, `"gct"` or `"eca"`.
        example: An input: a tensor, or a tuple or dict of the model's arguments. By default an image that fits.
        sites: Module names, globs, or a predicate `(name, module)`. They choose among the sites that the rules find
            in or below those modules, even in blocks that have a gate of their own. A module that holds no such site
            gets a gate after its output.
        stages: Stage numbers, from 1 for the largest maps, or the `"shallow"` or `"deep"` half of them.
        placement: `"standard"`, `"pre"`, `"post"`, `"shortcut"` or `"3x3"`. Without one, GCT goes before every
            convolution. SK takes none.
        start: `"identity"` keeps the model's outputs; `"paper"` is the ordinary initialisation.
        options: For the layer, such as `reduction=8`.
    """
    options = {"start": start, **options}
    installing.check_changeable(model)
    _check_request(kind, placement, options)
    if sites is None and stages is None and (present := installing.attached(model)):
        raise ValueError(
            f"the model already has {len(present)} attached gates, the first being {next(iter(present))}: "
            "attach to a fresh copy, or choose other places with sites= or stages="
        )
    graph, example = examples.on_some_example(model, example, Graph)
    planner = _Planner(graph, kind, placement, options)
    candidates = _in_stages(planner.chosen(sites), stages, len(planner.sizes))

    result = Plan([], planner.blocks.skipped + _never_run(graph), example)
    taken = {(gate.site.name, gate.site.position) for gate in installing.attached(model).values()}
    for site, name, _, _, reason in candidates:
        if site is None or (reason and sites is None):
            result.skipped.append(Skip(name, reason))
        elif (site.name, site.position) in taken:
            result.skipped.append(Skip(name, "a gate is already there"))
        else:
            taken.add((site.name, site.position))
            site.parameters = sum(p.numel() for p in installing.build(model, site, "meta").parameters())
            result.sites.append(site)
    result.skipped = list(dict.fromkeys(result.skipped))
    if not result.sites:
        why = summarise(result.skipped) or "it has no residual block, concatenation or convolution with an activation"
        error = AllGated if any(c.site and c.reason for c in candidates) and sites is None else ValueError
        raise error(f"found no place for {kind} in {type(model).__name__}: {why}. Name modules with sites=")
    return result


def _check_request(kind: str, placement: str | None, options: dict) -> None:
    check_choice("the kind of attention", kind, KINDS)
    if placement is not None and kind == "sk":
        raise ValueError("sk takes no placement: it goes on one 3×3 convolution in each block")
    check_choice("placement", placement, (None, *seams.PLACEMENTS))
    check_options(kind, options)


def options_of(kind: str | None) -> set[str]:
    """The options of `attach` for this kind of gate."""
    if kind is None:
        return set()
    check_choice("the kind of attention", kind, KINDS)
    own = set(inspect.signature(KINDS[kind]).parameters) - {"channels", "dims", "first", "trim", "device", "dtype"}
    return own | {"sites", "stages", "placement"}


def check_options(kind: str | None, names: Iterable[str], addition: str = "") -> None:
    if unknown := sorted(set(names) - (known := options_of(kind))):
        if kind is None:
            raise ValueError(f"there is no attention that could have the option {unknown[0]!r}{addition}")
        raise ValueError(f"{kind} has no option {unknown[0]!r}{addition}: it takes {', '.join(sorted(known))}")


class _Planner:
    def __init__(self, graph: Graph, kind: str, placement: str | None, options: dict) -> None:
        self.graph, self.kind, self.placement, self.options = graph, kind, placement, options
        self.blocks = Blocks(graph)
        self.sizes = sorted({block.end.space for block in self.blocks.found}, reverse=True)
        self.on_convs = kind == "gct" and placement is None

    def stage(self, node: Node) -> int:
        return sum(size >= node.space for size in self.sizes)

    def candidate(self, name: str, block: str, stage: int, find: Callable[[], Seam], reason: str = "") -> _Candidate:
        try:
            seam = find()
        except NoSeam as why:
            return _Candidate(None, name, block, stage, str(why))
        options = dict(self.options)
        if seam.conv and seams.loses_border(seam.conv):
            options["trim"] = True
        shape, conv = seam.node.shape, seam.conv or self._nearest_conv(seam)
        site = Site(seam.call.name, seam.position, self.kind, shape[1], len(shape) - 2, options)
        site.host, site.conv, site.block, site.stage = seams.host_of(seam), conv.name, block, stage
        return _Candidate(site, name, block, stage, reason)

    def _nearest_conv(self, seam: Seam) -> Call:
        nodes = self.graph.nodes
        before, after = nodes[seam.node.index :: -1], nodes[seam.call.start :]
        ordered = after + before if seam.position == "before" else before + after
        return next((node.call for node in ordered if node.kind == "conv" and not in_gate(node)), seam.call)

    def for_block(self, block: Block) -> _Candidate:
        def find() -> Seam:
            if any(in_gate(node) for node in block.nodes):
                raise NoSeam("it already has one of Excite's gates")
            if block.add is None and block.convs and self.blocks.is_head(block.convs[-1]):
                raise NoSeam("it is a logit head")
            if self.kind == "sk":
                return seams.around(self.graph, seams.spatial_conv(block))
            squeezes_mean = self.kind == "se" and self.options.get("squeeze", "mean") == "mean"
            return seams.place(self.graph, block, self.placement or "standard", squeezes_mean)

        reason = "it already has a gate" if has_own_gate(block) else ""
        return self.candidate(block.name, block.name, self.stage(block.end), find, reason)

    def for_conv(self, conv: Node, block: Block | None) -> _Candidate:
        def find() -> Seam:
            if self.blocks.is_head(conv):
                raise NoSeam("it is a logit head")
            if conv.pooled:
                raise NoSeam("its input is pooled, not a feature map")
            if not conv.call.input or len(conv.call.input.shape) != len(conv.call.module.kernel_size) + 2:  # type: ignore[arg-type]
                raise NoSeam("its input is not a batch of feature maps")
            return Seam(conv.call, "before", conv.call.input)

        is_stem = bool(self.blocks.found) and conv.index < self.blocks.found[0].nodes[0].index
        stage = self.stage(block.end) if block else 0 if is_stem else self.stage(conv)
        return self.candidate(conv.call.name, block.name if block else "", stage, find)

    def for_module(self, call: Call) -> _Candidate:
        def find() -> Seam:
            output = call.output
            if not output or not output.is_map:
                raise NoSeam("it does not return a [N, C, *space] feature map")
            if self.kind == "sk":
                return seams.around(self.graph, seams.spatial_conv(Block(call, self.graph.inside(call), output)))
            if len({c.output and c.output.shape[1] for c in self.graph.calls[call.name]}) > 1:
                raise NoSeam("it is called with different numbers of channels")
            norm = seams.norm_after(self.graph, output) if output.kind == "conv" else None
            return Seam(norm or call, "after", output)

        return self.candidate(call.name, "", self.stage(call.output) if call.output else 0, find)

    def by_rule(self) -> list[_Candidate]:
        if not self.on_convs:
            return [self.for_block(block) for block in self.blocks.found]
        blocks = {node: block for block in self.blocks.found for node in block.nodes + block.shortcut}
        convs: dict[str, Node] = {}
        for node in self.graph.nodes:
            is_conv = node.kind == "conv" and isinstance(node.call.module, nn.modules.conv._ConvNd)
            if is_conv and node.call.parent and not in_gate(node) and not self.blocks.in_transformer(node):
                convs.setdefault(node.call.name, node)
        return [self.for_conv(conv, blocks.get(conv)) for conv in convs.values()]

    def chosen(self, sites: Sites) -> list[_Candidate]:
        found = self.by_rule()
        if sites is None:
            return found
        modules = {name: module for name, module in self.graph.model.named_modules() if name}
        if callable(sites):
            choices = {"the predicate": [name for name, module in modules.items() if sites(name, module)]}
        else:
            patterns = [sites] if isinstance(sites, str) else sites
            choices = {repr(p): [name for name in modules if fnmatchcase(name, p)] for p in patterns}

        picked: set[int] = set()
        named = []
        for label, names in choices.items():
            if not names:
                near = difflib.get_close_matches(label.strip("'"), modules, 1)
                raise ValueError(f"sites: {label} matches no module" + (f"; did you mean {near[0]!r}?" if near else ""))
            matched = set(names)
            hits = {
                i for i, c in enumerate(found) if not matched.isdisjoint(_ancestors(c.site.name if c.site else c.name))
            }
            picked |= hits
            if not hits:
                named += [self.for_module(self.graph.calls[name][0]) for name in names if self.graph.calls.get(name)]
        return [found[i] for i in sorted(picked)] + named


def _ancestors(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: i + 1]) for i in range(len(parts))]


def _in_stages(candidates: list[_Candidate], stages: Stages, count: int) -> list[_Candidate]:
    if stages is None:
        return candidates
    halves = {"shallow": range(count // 2 + 1), "deep": range(count // 2 + 1, count + 1)}
    wanted = list(
        halves.get(stages, [-1]) if isinstance(stages, str) else [stages] if isinstance(stages, int) else stages
    )
    if not wanted or not set(wanted) <= set(range(count + 1)):
        raise ValueError(f"stages must be 'shallow', 'deep' or numbers from 1 to {count}, not {stages!r}")
    return [candidate for candidate in candidates if candidate.stage in wanted]


def _never_run(graph: Graph) -> list[Skip]:
    """The outermost modules that hold a convolution and of which no part ran."""
    ran = {ancestor for name, calls in graph.calls.items() if calls for ancestor in _ancestors(name)}
    skips: list[Skip] = []
    for name, module in graph.model.named_modules():
        if (
            name in ran
            or (skips and is_within(name, skips[-1].name))
            or isinstance(module, Attention | torch.jit.ScriptModule)
        ):
            continue
        if any(isinstance(m, nn.modules.conv._ConvNd) for m in module.modules()):
            skips.append(Skip(name, "it never runs in eval mode"))
    return skips
