"""The places that could take a gate, each with its site or with the reason why it gets none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ...layers import Attention
from ..plans import Site, Skip, is_within, joined, relative
from . import seams
from .blocks import HEAD, Block, Blocks
from .graph import Call, Graph, Node
from .seams import NoSeam, Seam

OWN_GATE = "it already has a gate"
_CONV = nn.modules.conv._ConvNd


class Candidate(NamedTuple):
    site: Site | None
    name: str
    stage: int
    reason: str = ""  # why it is skipped. With a site as well, `sites=` may overrule it.
    is_block: bool = True  # or else a stem, a link or a loose convolution, which `sites=` takes for any other module


class Candidates:
    def __init__(self, graph: Graph, kind: str, placement: str | None, options: dict[str, Any]) -> None:
        self.graph, self.kind, self.placement, self.options = graph, kind, placement, options
        self.blocks = Blocks(graph)
        self.sees_only_means = kind in ("se", "eca") and options.get("squeeze", "mean") == "mean"
        self.main = [block for block in self.blocks.found if not block.aside]
        self.sizes = sorted({block.end.space for block in self.main}, reverse=True)

    def stage(self, node: Node) -> int:
        return sum(size >= node.space for size in self.sizes)

    def _candidate(self, name: str, block: str, stage: int, find: Callable[[], Seam], reason: str = "") -> Candidate:
        try:
            seam = find()
            host = seams.host_of(seam)
        except NoSeam as why:
            return Candidate(None, name, stage, reason or str(why))
        options = self.options | ({"trim": True} if seam.conv and seams.is_off_centre(seam.conv) else {})
        first_name = self.graph.names[self.graph.model.get_submodule(host)]  # by which the gate will be listed

        def renamed(path: str) -> str:
            return joined(first_name, relative(path, host)) if is_within(path, host) else path

        shape, conv = seam.node.shape, seam.conv or self._nearest_conv(seam)
        site = Site(renamed(seam.call.name), seam.position, self.kind, shape[1], len(shape) - 2, options)
        site.host, site.conv, site.block, site.stage = first_name, renamed(conv.name), block, stage
        return Candidate(site, name, stage, reason)

    def _nearest_conv(self, seam: Seam) -> Call:
        nodes = self.graph.nodes
        before, after = nodes[seam.node.index :: -1], nodes[seam.call.start :]
        ordered = after + before if seam.position == "before" else before + after
        return next((node.call for node in ordered if node.kind == "conv" and not node.in_gate), seam.call)

    def for_block(self, block: Block) -> Candidate:
        def find() -> Seam:
            if any(node.in_excite for node in block.nodes):
                raise NoSeam("it already has one of Excite's gates")
            if block.add is None and block.convs and self.blocks.heads.is_logits(block.convs[-1]):
                raise NoSeam("it is a logit head")
            if self.kind == "sk":
                return seams.around(self.graph, seams.spatial_conv(block))
            return seams.place(self.graph, block, self.placement or "standard", self.sees_only_means)

        reason = block.aside or (HEAD if self.blocks.in_head(block.end) else OWN_GATE * self.blocks.has_own_gate(block))
        found = self._candidate(block.name, block.name, self.stage(block.end), find, reason)
        return found._replace(is_block=not block.aside)

    def for_conv(self, conv: Node, block: Block | None) -> Candidate:
        def find() -> Seam:
            if conv.kind != "conv":
                raise NoSeam("it is a transposed convolution")
            if conv.pooled and not conv.in_own_gate:
                raise NoSeam("its input is pooled, not a feature map")
            if not conv.call.input or len(conv.call.input.shape) != len(conv.call.module.kernel_size) + 2:  # type: ignore[arg-type]
                raise NoSeam("its input is not a batch of feature maps")
            return Seam(conv.call, "before", conv.call.input)

        is_stem = bool(self.main) and conv.index < self.main[0].nodes[0].index
        stage = self.stage(block.end) if block else 0 if is_stem else self.stage(conv)
        reason = HEAD * self.blocks.in_head(conv)
        if conv.in_own_gate:
            reason = "it is part of one of the model's own gates"
        elif self.blocks.heads.is_logits(conv) and not (block and block.add):
            reason = "it is a logit head"
        found = self._candidate(conv.call.name, block.name if block else "", stage, find, reason)
        return found._replace(is_block=conv.kind == "conv")

    def for_module(self, call: Call) -> Candidate:
        def find() -> Seam:
            output = call.output
            if not output or not output.is_map:
                raise NoSeam("it does not return a [N, C, *space] feature map")
            if self.kind == "sk":
                return seams.around(self.graph, seams.spatial_conv(Block(call, self.graph.inside(call), output)))
            if len({c.output and c.output.shape[1] for c in self.graph.calls[call.module]}) > 1:
                raise NoSeam("it is called with different numbers of channels")
            norm = seams.norm_after(self.graph, output) if output.kind == "conv" else None
            return Seam(norm or call, "after", output)

        return self._candidate(call.name, "", self.stage(call.output) if call.output else 0, find)

    def by_rule(self) -> list[Candidate]:
        convs: dict[nn.Module, Node] = {}
        for node in self.graph.nodes:
            is_layer = node.is_convolution and isinstance(node.call.module, _CONV) and node.call.parent
            if is_layer and not node.in_excite and not self.blocks.in_transformer(node):
                convs.setdefault(node.call.module, node)
        if self.kind == "gct" and self.placement is None:
            blocks = {node: block for block in self.main for node in block.nodes + block.shortcut}
            return [self.for_conv(conv, blocks.get(conv)) for conv in convs.values()]
        found = self.blocks.found
        held = {n for block in found for n in (self.graph.inside(block.call) if block.is_whole else block.nodes)}
        held.update(node for block in found for node in block.shortcut)
        loose = [c for c in convs.values() if not (c in held or c.in_gate or self.blocks.heads.is_logits(c))]
        reason = "it is in no block, and no activation on a map follows it"
        return [
            *map(self.for_block, found),
            *(Candidate(None, c.call.name, self.stage(c), reason, False) for c in loose),
        ]

    def unseen(self) -> list[Skip]:
        """The outermost modules that hold a convolution and of which no part was seen to run."""
        skips: list[Skip] = []
        for name, module in self.graph.model.named_modules():
            if isinstance(module, Attention) or (skips and is_within(name, skips[-1].name)):
                continue
            parts = list(module.modules())
            if isinstance(module, torch.jit.ScriptModule):
                if any(parameter.ndim > 2 for parameter in module.parameters()):
                    skips.append(Skip(name, "it is scripted"))
            elif any(isinstance(part, _CONV) for part in parts) and not any(map(self.graph.calls.get, parts)):
                skips.append(Skip(name, "it never runs in eval mode"))
        return skips
