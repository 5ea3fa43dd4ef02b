"""Finding a network's prediction heads, which get no gates unless they are asked for."""

from collections.abc import Collection

from .graph import Call, Graph, Node

LEARNED = ("conv", "linear", "upsample", "scripted")
_MAX_TOWER = 5  # convolutions from features to logits, as in RetinaNet and YOLO


class Heads:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._feeds: set[Node] = set()  # nodes with a learned layer somewhere after them
        for node in reversed(graph.nodes):
            # YOLO decodes its boxes by a softmax and a fixed convolution.
            is_decoding = node.op == "softmax" and node.users and all(user.kind == "conv" for user in node.users)
            is_learned = node.is_convolution or node.kind in ("linear", "scripted")
            if (node in self._feeds or is_learned) and node.op != "detach" and not is_decoding:
                self._feeds.update(node.inputs)

    def is_logits(self, conv: Node) -> bool:
        """Whether a convolution yields the model's logits: nothing learned follows, nor a norm or a ReLU on a map."""
        after = {user.kind for user in conv.users}
        is_pointwise = set(getattr(conv.call.module, "kernel_size", (1,))) == {1}
        return conv not in self._feeds and "norm" not in after and (is_pointwise or "activation" not in after)

    def find(self, in_blocks: Collection[Node]) -> set[Call]:
        """A tower is a module of a few convolutions that ends in logits. A head is one, or is mostly made of them.

        `in_blocks` are the nodes of the network's residual and concatenating blocks.
        """
        convs = [node for node in self.graph.nodes if node.kind == "conv" and not node.in_gate]
        towers = {
            call
            for logits in filter(self.is_logits, convs)
            for call in logits.call.lineage()[1:-1]
            if self._is_tower(call, in_blocks) and sum(conv.index < call.start for conv in convs) > 1
        }
        in_towers = {node for tower in towers for node in self.graph.inside(tower)}
        heads = set(towers)
        for call in {outer for tower in towers for outer in tower.lineage()[1:-1]}:
            own = [conv for conv in convs if call.holds(conv)]
            is_late = convs[0].index < call.start and not any(conv in in_blocks for conv in own)
            if is_late and 2 * sum(conv in in_towers for conv in own) > len(own):
                heads.add(call)
        return heads

    def _is_tower(self, call: Call, in_blocks: Collection[Node]) -> bool:
        """The last stage of a decoder is none, as it enlarges its input or joins it with another."""
        nodes = [node for node in self.graph.inside(call) if not node.in_gate]
        convs = [node for node in nodes if node.kind == "conv"]
        is_straight = all(node.kind not in ("upsample", "cat", "add") for node in nodes if node.index < convs[-1].index)
        return len(convs) <= _MAX_TOWER and is_straight and not any(conv in in_blocks for conv in convs)
