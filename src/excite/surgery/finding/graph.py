"""The data flow of one example pass: which operations ran on the input, and in which modules."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._trees import tensors_in
from ...layers import Attention
from .. import examples
from ..plans import is_within

_KINDS = {
    "conv": "conv1d conv2d conv3d deform_conv2d",
    "upsample": "interpolate upsample pixel_shuffle conv_transpose1d conv_transpose2d conv_transpose3d max_unpool2d",
    "linear": "linear",
    "matmul": "matmul bmm baddbmm einsum scaled_dot_product_attention multi_head_attention_forward",
    "norm": "batch_norm instance_norm group_norm layer_norm rms_norm",
    "activation": "relu leaky_relu prelu rrelu elu selu celu gelu silu mish hardswish softplus relu6 hardtanh",
    "squash": "sigmoid hardsigmoid tanh softmax log_softmax",
    "permute": "permute transpose movedim moveaxis swapaxes",
    "reshape": "view reshape flatten unflatten view_as reshape_as",
    "same": "dropout dropout1d dropout2d dropout3d contiguous clone to float type_as",
    "add": "add iadd radd",
    "mul": "mul imul rmul div",
    "cat": "cat concat concatenate",
    "scripted": "scripted",
}
_KIND_OF = {op: kind for kind, ops in _KINDS.items() for op in ops.split()}


@dataclass(eq=False)
class Node:
    """The result of one operation that depends on the model's input."""

    index: int
    op: str
    kind: str
    inputs: list[Node]
    shape: tuple[int, ...]
    call: Call  # the innermost module call in which it ran
    axis: int | None = None  # where its channels are, if known
    space: tuple[int, ...] = ()  # the size of the last feature map that it came from
    pooled: bool = False  # whether it comes from a pool over all of space
    users: list[Node] = field(default_factory=list)
    gated: Node | None = None  # the map, if this is its product with a gate of the model's own
    in_own_gate: bool = False  # whether it serves only to compute such a gate

    @property
    def in_excite(self) -> bool:
        """Whether it is part of one of Excite's gates."""
        return any(isinstance(call.module, Attention) for call in self.call.lineage())

    @property
    def in_gate(self) -> bool:
        return self.in_own_gate or self.in_excite

    @property
    def is_convolution(self) -> bool:
        """Transposed or not."""
        return self.kind == "conv" or self.op.startswith("conv_transpose")

    @property
    def is_map(self) -> bool:
        return self.axis == 1 and 3 <= len(self.shape) <= 5 and not self.pooled


@dataclass(eq=False)
class Call:
    """One call of a module, with the nodes `start` to `stop`. A module with several names goes by its caller's."""

    name: str
    module: nn.Module
    parent: Call | None
    start: int
    stop: int = 0
    input: Node | None = None
    output: Node | None = None

    def holds(self, node: Node) -> bool:
        return self.start <= node.index < self.stop

    def lineage(self) -> list[Call]:
        """This call and those around it, innermost first."""
        return [self, *self.parent.lineage()] if self.parent else [self]


class Graph(TorchFunctionMode):
    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.model = model
        self.nodes: list[Node] = []
        self.calls: dict[nn.Module, list[Call]] = defaultdict(list)
        self._ending: dict[Node | None, list[Call]] = defaultdict(list)
        self._starting: dict[Node | None, list[Call]] = defaultdict(list)
        self._of = WeakIdKeyDictionary()
        self._current = Call("", model, None, 0)
        names = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            names[module].append(name)
        self.names = {module: own[0] for module, own in names.items()}

        args, kwargs = examples.arguments(example)
        for tensor in tensors_in((args, kwargs)):
            self._add(tensor, "input", []).axis = 1
        with examples.undisturbed(model), contextlib.ExitStack() as hooks:
            for module, own in names.items():
                if isinstance(module, torch.jit.ScriptModule):  # its own method refuses, but calls from Python obey
                    hooks.enter_context(nn.Module.register_forward_hook(module, self._after_script))
                else:
                    for handle in self._watch(own, module):
                        hooks.enter_context(handle)
            with self:
                self.output = model(*args, **kwargs)

    def inside(self, call: Call) -> list[Node]:
        return self.nodes[call.start : call.stop]

    def runs_once(self, call: Call) -> bool:
        return len(self.calls[call.module]) == 1

    def ending_at(self, node: Node) -> list[Call]:
        """The modules, called once, that return `node`: earliest and innermost first."""
        return [call for call in self._ending[node] if call.parent and self.runs_once(call)]

    def starting_at(self, node: Node) -> list[Call]:
        """The modules, called once, that take `node`: earliest and outermost first."""
        return [call for call in self._starting[node] if call.parent and self.runs_once(call)]

    def node_of(self, value: Any) -> Node | None:
        return self._of.get(value) if isinstance(value, Tensor) else None

    def _watch(self, names: list[str], module: nn.Module) -> list[Any]:
        def enter(module: nn.Module, args: tuple) -> None:
            parent = self._current if self.calls else None
            inside = (name for name in names if parent and is_within(name, parent.name))
            name = min(inside, key=lambda name: name.count("."), default=names[0])
            self._current = call = Call(name, module, parent, len(self.nodes), input=self.node_of(args and args[0]))
            self.calls[module].append(call)
            self._starting[call.input].append(call)

        def leave(module: nn.Module, args: tuple, output: Any) -> None:
            call = self._current
            call.stop, call.output = len(self.nodes), self.node_of(output)
            self._ending[call.output].append(call)
            self._current = call.parent or call

        return [module.register_forward_pre_hook(enter), module.register_forward_hook(leave, always_call=True)]

    def _after_script(self, module: nn.Module, args: tuple, output: Any) -> None:
        """What runs inside is not seen, so it counts as one operation."""
        if inputs := list(filter(None, map(self.node_of, tensors_in(args)))):
            for tensor in tensors_in(output):
                _describe(self._add(tensor, "scripted", inputs), None, (), {})

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        op = getattr(func, "__name__", "").strip("_")
        written = args[:1] if op == "setitem" else result if isinstance(result, tuple | list) else (result,)
        outputs = [t for t in written if isinstance(t, Tensor)]
        if op == "copy":  # into a slice, as detectors batch their images
            outputs += [t._base for t in outputs if t._base is not None and self.node_of(t._base) is None]
        if outputs and not op.startswith("new_") and not op.endswith("_like"):  # those take nothing but a form
            arguments = (*args, *(kwargs or {}).values())
            given = [value for each in arguments for value in (each if type(each) in (list, tuple) else (each,))]
            given = given[:1] if op.endswith("_as") or op == "to" else given
            if inputs := [node for value in given if (node := self.node_of(value))]:
                for output in outputs:
                    node = self._add(output, op, inputs)
                    _describe(node, func, args, kwargs or {})
        return result

    def _add(self, tensor: Tensor, op: str, inputs: list[Node]) -> Node:
        node = Node(len(self.nodes), op, _KIND_OF.get(op, "other"), inputs, tuple(tensor.shape), self._current)
        for source in inputs:
            source.users.append(node)
        self.nodes.append(node)
        self._of[tensor] = node
        return node


def _describe(node: Node, func: Any, args: tuple, kwargs: dict) -> None:
    """Follow the channel axis and the extent of space through one operation."""
    shape = node.shape
    source = max(node.inputs, key=lambda n: (n.shape == shape, n.axis is not None, len(n.shape)))
    if node.kind in ("conv", "upsample"):
        node.axis = 1
    elif node.kind == "permute" and source.axis is not None and args:
        marked = torch.empty([2 if i == source.axis else 1 for i in range(len(shape))], device="meta")
        node.axis = list(func(marked, *args[1:], **kwargs).shape).index(2)
    elif node.kind == "reshape" and shape != source.shape:
        node.axis = 1 if shape[2:] == source.space else None
    elif len(shape) == len(source.shape):
        node.axis = source.axis
    node.space = shape[2:] if node.axis == 1 else source.space

    is_point = all(size == 1 for size in shape[2:])
    pools = node.op.startswith("adaptive_") or node.op in ("mean", "amax", "sum")
    node.pooled = is_point and (pools or all(n.pooled for n in node.inputs))
    if node.kind == "mul" and len(node.inputs) == 1:
        node.kind = "same"  # scaling by a constant or a parameter
    elif node.kind == "mul" and _is_self_gated(node.inputs):
        node.kind = "activation"


def _is_self_gated(factors: list[Node]) -> bool:
    """As in `x * sigmoid(x)`: just one factor is computed straight from another, and by a squash."""
    derived = [factor for factor in factors if factor.inputs and factor.inputs[0] in factors]
    return [factor.kind for factor in derived] == ["squash"]
