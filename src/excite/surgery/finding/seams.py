"""Where in a block a gate goes, and which module holds it."""

from typing import Any, NamedTuple

from torch import nn

from ..hosting.installing import is_chain
from ..hosting.views import SHORTCUT
from ..plans import Position, is_within
from ..subclass import base_of
from .blocks import Block
from .graph import Call, Graph, Node

PLACEMENTS = ("standard", "pre", "post", "shortcut", "3x3")
_SHORTCUT_NAMES = ("shortcut", "skip", "residual", "downsample", "identity", "proj")


class NoSeam(Exception):
    """Carries the reason for a skip."""


class Seam(NamedTuple):
    call: Call
    position: Position
    node: Node  # the map that the gate gets
    conv: Call | None = None  # SK's first branch


def place(graph: Graph, block: Block, placement: str, squeezes_mean: bool) -> Seam:
    if not graph.runs_once(block.call if block.is_whole or block.add else block.nodes[0].call):
        raise NoSeam("it is called more than once")
    if placement == "3x3":
        seam = around(graph, spatial_conv(block))._replace(conv=None)
    elif placement == "pre":
        seam = _branch_input(graph, block)
    elif placement == "shortcut":
        seam = _shortcut(graph, block)
    elif placement == "post" or block.add is None:
        seam = _output(graph, block)
    else:
        seam = _last_module(graph, block.end, block.nodes)
    if squeezes_mean and _has_constant_means(seam.node):
        return _after_activation(graph, block, seam.node)
    return seam


def _last_module(graph: Graph, end: Node, nodes: list[Node]) -> Seam:
    """After the outermost module that ends these nodes, looking back through dropout, scaling and permutes."""
    own, idle = set(nodes), None
    node = end
    while node in own:
        calls = [call for call in graph.ending_at(node) if own.issuperset(graph.inside(call))] if node.is_map else []
        working = [c for c in calls if any(n.kind not in ("same", "permute") for n in graph.inside(c))]
        if working:
            return Seam(working[-1], "after", node)
        if calls and not idle:
            idle = Seam(calls[0], "after", node)
        if node.kind not in ("same", "permute", "activation") and node.op != "getitem":  # DPN adds a slice
            break
        node = node.inputs[0]
    if seam := idle or _beside(graph, end):
        return seam
    raise NoSeam("no module of its own ends it with a [N, C, *space] map")


def _beside(graph: Graph, node: Node) -> Seam | None:
    """After a module that returns this map, or before the one that reads it, where no reader would miss the gate."""
    for call in graph.ending_at(node) if node.is_map else ():
        if not any(map(call.holds, node.users)):
            return Seam(call, "after", node)
    for call in graph.starting_at(node) if node.is_map else ():
        if node.users and all(map(call.holds, node.users)):
            return Seam(call, "before", node)
    return None


def _output(graph: Graph, block: Block) -> Seam:
    output = block.call.output
    if block.is_whole and output and output.is_map:
        return Seam(block.call, "after", output)
    if block.add is None:
        return _last_module(graph, block.end, block.nodes)
    raise NoSeam("the block is not a module of its own that returns a feature map")


def _branch_input(graph: Graph, block: Block) -> Seam:
    start = block.fork or block.nodes[0].inputs[0]
    own = set(block.nodes)
    for call in graph.starting_at(start):
        if call.start < call.stop and own.issuperset(graph.inside(call)) and len(start.shape) == len(block.end.shape):
            return Seam(call, "before", start)
    raise NoSeam("no module of its own starts the branch")


def _shortcut(graph: Graph, block: Block) -> Seam:
    if block.add is None or block.fork is None:
        raise NoSeam("it has no shortcut")
    module = block.call.module
    if block.is_whole and hasattr(module, SHORTCUT) and SHORTCUT in base_of(module).forward.__code__.co_names:
        return Seam(block.call, "shortcut", block.add)
    if block.shortcut:
        return _last_module(graph, block.shortcut[-1], block.shortcut)
    for call in graph.ending_at(block.fork):
        if call.parent is block.call and any(word in call.name.rpartition(".")[2] for word in _SHORTCUT_NAMES):
            return Seam(call, "after", block.add)
    raise NoSeam("its shortcut passes through no module")


def _has_constant_means(node: Node) -> bool:
    while node.kind == "same":
        node = node.inputs[0]
    per_channel = node.op == "group_norm" and getattr(node.call.module, "num_groups", 0) == node.shape[1]
    return per_channel or node.op == "instance_norm"


def _after_activation(graph: Graph, block: Block, node: Node) -> Seam:
    """Or else after the add, where the shortcut brings means that vary."""
    while len(node.users) == 1 and node.kind != "activation" and node.users[0].kind in ("same", "add", "activation"):
        if node is block.add and node.users[0].kind == "add":
            break
        node = node.users[0]
    if node.kind in ("activation", "add") and (seam := _beside(graph, node)):
        return seam
    raise NoSeam("it ends in InstanceNorm, after which every channel's mean is constant")


def spatial_conv(block: Block) -> Node:
    """A block's first 3×3 convolution, or failing that its first odd one, or its first even one."""
    sizes = {n: n.call.module.kernel_size for n in block.convs if isinstance(n.call.module, nn.modules.conv._ConvNd)}
    if not (fitting := [node for node, size in sizes.items() if max(size) > 1]):
        is_transposed = any(node.kind == "upsample" and node.is_convolution for node in block.nodes)
        raise NoSeam("its convolution is transposed" if is_transposed else "it has no convolution wider than 1×1")
    return min(fitting, key=lambda node: (set(sizes[node]) != {3}, not all(extent % 2 for extent in sizes[node])))


def norm_after(graph: Graph, conv: Node) -> Call | None:
    """The norm that takes a convolution's output. Folding would silently skip anything put between the two."""
    for call in graph.starting_at(conv)[::-1]:
        starts_with_norm = call.start < call.stop and graph.nodes[call.start].kind == "norm"
        is_norm = starts_with_norm or "Norm" in type(call.module).__name__
        if is_norm and call.output and call.output.shape == conv.shape and not isinstance(call.module, nn.Sequential):
            return call
    if any(user.op == "batch_norm" for user in conv.users):
        raise NoSeam("its BatchNorm is shared, or not a module")
    return None


def around(graph: Graph, conv: Node) -> Seam:
    """After a convolution's norm, with the convolution's input at hand."""
    if not graph.runs_once(conv.call):
        raise NoSeam("its convolution is called more than once")
    return Seam(norm_after(graph, conv) or conv.call, "after", conv, conv.call)


def is_off_centre(conv: Call) -> bool:
    """Whether a convolution pads by other than half its extent. One that pads in its `forward` is taken to."""
    assert conv.input
    assert conv.output
    module: Any = conv.module
    if module.padding == "same":
        return False
    padding = (0,) * len(module.stride) if module.padding == "valid" else module.padding
    spare = [2 * p - d * (k - 1) for p, d, k in zip(padding, module.dilation, module.kernel_size, strict=True)]
    sizes = zip(conv.input.shape[2:], spare, module.stride, strict=True)
    return any(spare) and conv.output.shape[2:] == tuple((size + more - 1) // step + 1 for size, more, step in sizes)


def host_of(seam: Seam) -> str:
    """The name of the module that holds the gate. It is always one that is called, so that the gate is too."""
    call = seam.call
    if seam.position == "shortcut":
        return call.name
    names = [call.name, (seam.conv or call).name]
    owners = (c for c in call.lineage()[1:] if all(is_within(name, c.name) and name != c.name for name in names))
    if (parent := next(owners, None)) is None:
        raise NoSeam("no module that calls it holds it")
    in_block = parent.parent is not None and not is_chain(parent.module)
    is_norm = any("Norm" in kind.__name__ and "Conv" not in kind.__name__ for kind in type(call.module).__mro__)
    # Leaves and norms get replaced: by folding, freezing and SyncBatchNorm's conversion.
    can_hold = bool(call.module._modules) and not is_norm and not isinstance(call.module, nn.modules.conv._ConvNd)
    return call.name if seam.position == "after" and not seam.conv and can_hold and not in_block else parent.name
