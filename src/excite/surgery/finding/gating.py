"""Finding a model's own gates in its graph, however they are written."""

import math

from .graph import Graph, Node

_SQUASHES = ("sigmoid", "hardsigmoid", "softmax", "tanh", "relu6", "hardtanh", "clamp", "clip")
_PRODUCTS = ("mul", "imul", "rmul", "multiply", "einsum")
_LEARNED = ("conv", "linear", "matmul")
_AFTER_SQUASH = 8  # operations that may lie between it and the product, such as views and scaling


def mark_own_gates(graph: Graph) -> None:
    """A gate multiplies a map by a squashed factor that is smaller than the map, or comes from something pooled.

    Adding what has been learnt from the pooled map, as GCNet does, counts too. This sets `gated` on each such product,
    and `in_own_gate` on all that serves only to compute the factor.
    """
    factors: dict[Node, set[Node]] = {}  # the products that each is a factor of
    for node in graph.nodes:
        if len(node.inputs) == 2 and len(node.shape) > 2 and not node.in_excite:
            for factor, other in (node.inputs, node.inputs[::-1]):
                if math.prod(other.shape) == math.prod(node.shape) and _is_gate(node, factor, other):
                    node.gated, node.kind = other, "mul"
                    node.axis, node.space, node.pooled = other.axis, other.space, False
                    factors.setdefault(factor, set()).add(node)
    for node in reversed(graph.nodes):
        own = factors.get(node, ())
        node.in_own_gate = bool(node.users) and all(user.in_own_gate or user in own for user in node.users)


def _squash_before(node: Node) -> Node | None:
    """Looking back through views, scaling and sums. A ReLU6 that follows a norm is just an activation."""
    for _ in range(_AFTER_SQUASH):
        if node.op in _SQUASHES:
            return None if node.kind != "squash" and node.inputs[0].kind in ("norm", "conv") else node
        if not node.inputs or node.gated or node.kind in (*_LEARNED, "norm", "activation"):
            break
        node = node.inputs[0]
    return None


def _is_gate(node: Node, factor: Node, gated: Node) -> bool:
    if node.kind == "add" and _axes(factor) == 1 < _axes(gated):
        sources = _made_of(factor, gated)
        return any(each.kind in _LEARNED for each in sources) and any(gated in each.inputs for each in sources)
    if node.op not in _PRODUCTS or _squash_before(gated) or not (squash := _squash_before(factor)):
        return False
    return any(
        each.pooled or (_axes(each) < _axes(gated) and math.prod(each.shape) < math.prod(gated.shape))
        for each in _made_of(squash, gated)
    )


def _made_of(node: Node, since: Node) -> set[Node]:
    """The node, and all that has gone into it after another."""
    found, waiting = {node}, [node]
    while waiting:
        new = {source for source in waiting.pop().inputs if source.index > since.index} - found
        found |= new
        waiting += new
    return found


def _axes(node: Node) -> int:
    return sum(size > 1 for size in node.shape[1:])
