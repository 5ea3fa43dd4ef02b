"""Convolution-activation units: the parts of a network that has no blocks, and what lies beside blocks."""

import itertools
import math
from collections.abc import Collection, Iterator

from .graph import Graph, Node
from .heads import LEARNED

_MAX_STEM = 5  # units, as in Inception v3

STEM = "it is part of the stem"
LINK = "it only leads from block to block, or to the head"


def units_in(graph: Graph, taken: Collection[Node]) -> Iterator[list[Node]]:
    """Each unit's nodes, from its first convolution to its activation."""
    for node in graph.nodes:
        is_free = node.kind == "activation" and node.is_map and node not in taken and not node.in_gate
        if is_free and (nodes := _unit_before(node, taken)):
            yield nodes


def _unit_before(activation: Node, taken: Collection[Node]) -> list[Node]:
    """The convolutions that feed an activation through norms and sums, and what lies between; or nothing."""
    nodes, pending = {activation}, list(activation.inputs)
    while pending:
        node = pending.pop()
        if node in nodes or node in taken:
            continue
        if node.is_convolution and not node.in_gate:
            nodes.add(node)
        elif node.kind in ("norm", "add", "same", "mul", "squash") or "pool" in node.op or node.in_gate:
            nodes.add(node)
            pending += node.inputs
    ordered = sorted(nodes, key=lambda node: node.index)
    first = next((i for i, node in enumerate(ordered) if node.kind in LEARNED and not node.pooled), None)
    return [] if first is None else ordered[first:]


def roles(units: list[list[Node]], block_ends: list[int]) -> list[str]:
    """Why each unit gets no gate, beside blocks that end at these indices; "" for one that does.

    Units with no block between them are treated alike. They are an encoder, a neck or a decoder if several of them do
    more than to mix channels or to shrink the map.
    """
    if not block_ends:
        return [""] * len(units)
    reasons = []
    for before, group in itertools.groupby(units, lambda unit: sum(end < unit[-1].index for end in block_ends)):
        run = list(group)
        if before:
            reason = "" if sum(map(_is_spatial, run)) > 1 else LINK
        else:
            has_skips = any(user.index > min(block_ends) for unit in run for user in unit[-1].users)
            reason = "" if len(run) > _MAX_STEM or (has_skips and len(run) > 1) else STEM
        reasons += [reason] * len(run)
    return reasons


def _is_spatial(unit: list[Node]) -> bool:
    return any(
        max(getattr(node.call.module, "kernel_size", (3,))) > 1
        and math.prod(node.space) >= math.prod(node.inputs[0].space) / 2
        and (node.kind == "upsample" or max(getattr(node.call.module, "stride", (1,))) == 1)
        for node in unit
        if node.is_convolution and not node.in_gate
    )
