"""The rules that find a network's blocks in its graph: residual, then concatenating, then plain units."""

import heapq
from dataclasses import dataclass, field

from torch import nn

from ..plans import Skip
from ..subclass import base_of
from . import units
from .gating import mark_own_gates
from .graph import Call, Graph, Node
from .heads import LEARNED, Heads

HEAD = "it is part of a prediction head"


@dataclass(eq=False)
class Block:
    call: Call  # the module that is the block, or for a loose one the module that it is written in
    nodes: list[Node]  # a residual block's branch; all of any other
    end: Node
    add: Node | None = None  # the rest are for residual blocks
    fork: Node | None = None
    shortcut: list[Node] = field(default_factory=list)
    is_whole: bool = True  # whether `call` is this block and nothing else
    aside: str = ""  # why a unit beside blocks gets no gate

    @property
    def convs(self) -> list[Node]:
        return [node for node in self.nodes if node.kind == "conv" and not node.pooled and not node.in_gate]

    @property
    def name(self) -> str:
        if self.is_whole:
            return self.call.name
        return next((node for node in self.nodes if node.kind in LEARNED), self.end).call.name


class Blocks:
    """`found` in the order in which they run, and `skipped`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.skipped: list[Skip] = []
        self.transformers: set[Call] = set()
        self.heads = Heads(graph)
        mark_own_gates(graph)

        self.found = self._residual()
        self.found += self._twins()
        self.found += self._concatenating()
        self._head_calls = self.heads.find({node for block in self.found for node in block.nodes})
        self.found += self._units()
        self.found.sort(key=lambda block: block.end.index)

    def in_transformer(self, node: Node) -> bool:
        return not self.transformers.isdisjoint(node.call.lineage())

    def in_head(self, node: Node) -> bool:
        return not self._head_calls.isdisjoint(node.call.lineage())

    def _residual(self) -> list[Block]:
        blocks: dict[Node, Block] = {}
        for add in self.graph.nodes:
            if add.kind != "add" or len(add.inputs) != 2 or add.inputs[0].shape != add.inputs[1].shape:
                continue
            if len(add.shape) < 3 or add.in_gate or not (found := _arms(*add.inputs)):
                continue
            fork, arms = found
            (shallow, shortcut, _), (deep, branch, end) = sorted(
                ((_depth(arm), arm, end) for arm, end in zip(arms, add.inputs, strict=True)), key=lambda arm: arm[0]
            )
            kinds = {node.kind for node in branch + shortcut if not node.in_gate and not node.pooled}
            inner = [blocks[node] for node in branch if node in blocks]
            if deep == shallow or shallow > 1 or "upsample" in kinds or any(b.call is not add.call for b in inner):
                continue
            if "matmul" in kinds:
                owner = add.call if add.call.parent else next(n for n in branch + shortcut if n.kind == "matmul").call
                if owner.parent and owner not in self.transformers:
                    self.transformers.add(owner)
                    self.skipped.append(Skip(owner.name, "it is a transformer block"))
            elif "conv" in kinds and (deep > 1 or "activation" in kinds):  # RepVGG's branches are one linear layer
                for block in inner:  # Res2Net adds within its branch
                    del blocks[block.add]  # type: ignore[arg-type]
                blocks[add] = Block(add.call, branch, end, add, fork, shortcut)
        kept = [block for block in blocks.values() if not self.in_transformer(block.add)]  # type: ignore[arg-type]
        for block in kept:
            own = {*block.nodes, *block.shortcut}
            others = (n for n in self.graph.inside(block.call) if n.kind == "conv" and n not in own)
            block.is_whole = block.call.parent is not None and next(others, None) is None
        return kept

    def _free_calls(self) -> list[Call]:
        """Modules that return a map and neither hold a block nor lie in one; outer ones first."""
        taken = {node for block in self.found for node in block.nodes}
        calls = sorted((c[0] for c in self.graph.calls.values() if c), key=lambda c: (c.start, -c.stop))
        return [
            call
            for call in calls
            if call.parent and call.output and call.output.is_map and not self.in_transformer(call.output)
            if taken.isdisjoint(self.graph.inside(call))
        ]

    def _whole(self, calls: list[Call]) -> list[Block]:
        blocks: list[Block] = []
        for call in calls:
            block = Block(call, self.graph.inside(call), call.output)  # type: ignore[arg-type]
            if block.convs and not (blocks and blocks[-1].call.holds(block.convs[0])):
                blocks.append(block)
        return blocks

    def _twins(self) -> list[Block]:
        """Modules of a residual block's class that have no add, such as MobileNet's strided ones."""
        classes = {base_of(block.call.module) for block in self.found if block.is_whole} - {nn.Sequential}
        return self._whole([call for call in self._free_calls() if base_of(call.module) in classes])

    def _concatenating(self) -> list[Block]:
        def joins(call: Call) -> bool:
            nodes = [node for node in self.graph.inside(call) if not node.in_gate]
            sizes = {node.space for node in nodes if node.kind == "conv" and not node.pooled}
            cats = [node for node in nodes if node.kind == "cat" and node.call is call and node.is_map]
            return (
                any(cat.shape[1] > cat.inputs[0].shape[1] for cat in cats)
                and len(sizes) <= 2
                and sum(node.kind == "conv" for node in nodes) > 1
                and all(node.kind not in ("upsample", "matmul") for node in nodes)  # a U-Net's skips are no blocks
            )

        return self._whole([call for call in self._free_calls() if joins(call)])

    def _units(self) -> list[Block]:
        """Convolution-activation units in the parts of the network that have no blocks."""
        taken = {n for b in self.found for n in (self.graph.inside(b.call) if b.is_whole else b.nodes + b.shortcut)}
        found = [self._unit(nodes) for nodes in units.units_in(self.graph, taken) if not self.in_transformer(nodes[-1])]
        body = [unit for unit in found if not self.in_head(unit.end)]
        reasons = units.roles([unit.nodes for unit in body], [(b.add or b.end).index for b in self.found])
        for unit, reason in zip(body, reasons, strict=True):
            unit.aside = reason
        return found

    def _unit(self, nodes: list[Node]) -> Block:
        end = nodes[-1]
        wrappers = [call for call in self.graph.ending_at(end) if call.holds(nodes[0])]
        is_whole = bool(wrappers) and all(n in nodes for n in self.graph.inside(wrappers[0]) if n.kind == "conv")
        return Block(wrappers[0] if is_whole else end.call, nodes, end, is_whole=is_whole)

    def has_own_gate(self, block: Block) -> bool:
        """Anywhere in it, or straight after it."""
        nodes = self.graph.inside(block.call) if block.is_whole else block.nodes
        node = (block.call.output if block.is_whole else None) or block.add or block.end
        while len(users := [user for user in node.users if not user.in_own_gate]) == 1:
            if users[0].kind not in ("same", "activation"):
                break
            node = users[0]
        return any(each.gated for each in nodes) or (bool(users) and all(user.gated is node for user in users))


def _arms(left: Node, right: Node) -> tuple[Node, tuple[list[Node], list[Node]]] | None:
    """The latest common ancestor of two nodes, and the nodes between it and each."""
    sides, heap = {left: 1}, [(-left.index, left)]
    if right is left:
        return None
    sides[right] = 2
    heapq.heappush(heap, (-right.index, right))
    arms: tuple[list[Node], list[Node]] = ([], [])
    while heap:
        node = heapq.heappop(heap)[1]
        if sides[node] == 3:
            return node, (arms[0][::-1], arms[1][::-1])
        arms[sides[node] - 1].append(node)
        for source in node.inputs:
            if source not in sides:
                heapq.heappush(heap, (-source.index, source))
            sides[source] = sides.get(source, 0) | sides[node]
    return None


def _depth(arm: list[Node]) -> int:
    """The most convolutions and linear layers on one path through an arm, gates aside."""
    depths: dict[Node, int] = {}
    for node in arm:
        counts = node.kind in ("conv", "linear") and not node.pooled and not node.in_gate
        depths[node] = counts + max((depths.get(source, 0) for source in node.inputs), default=0)
    return max(depths.values(), default=0)
