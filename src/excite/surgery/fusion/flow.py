"""One pass through a model's rewritten methods: the rules by which a call joins a pending map, or is just made."""

import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ... import _compat
from ..._plain import is_plain, why_not_as_usual
from ...kernels.choice import thread
from ...layers import GCT, SKBranches
from ...ops import activation, norm
from ...ops.convolutions import call_plain
from ...ops.memo import memo_of
from ...ops.pending import Pending
from ...ops.recompute import write_again_for
from ...ops.stem import gated_stem, is_stem
from .rewriting import rewritten

SEQUENCE = nn.Sequential.forward
_READERS = (getattr, hasattr, isinstance, len)  # which change nothing


class Flow:
    """A rewritten method calls these in place of its own calls and adds. A map is a tensor or a `Pending`."""

    def __init__(self) -> None:
        self._open: list[Pending] = []  # in the order in which they began
        self.is_unwatched = not _compat.has_function_mode()  # a mode may keep any result that it sees

    def value(self, x: Any) -> Any:
        if type(x) is not Pending:
            return x
        if x.result is not None:
            return x.result
        return x.write() if x.memo is None else self.close(x).write()

    def close(self, pending: Pending) -> Pending:
        """Leave it to the caller to write."""
        self._open.remove(pending)
        return pending

    def settle(self) -> None:
        while self._open:
            self.value(self._open[0])

    def settled(self, anything: Any) -> Any:
        self.settle()
        return anything

    def call(self, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        rule = _RULES.get(type(function)) or _rule_of(type(function))
        if (y := rule(self, function, x, args, kwargs)) is not NotImplemented:
            return y
        if type(x) is Pending:
            x.reader = function
        self.settle()
        return function(self.value(x), *args, **kwargs)

    def call_method(self, x: Any, name: str) -> Any:
        """`x.relu()`."""
        return self.call(getattr(Tensor, name), x) if _is_open(x) else self.settled(getattr(self.value(x), name))()

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        add = operator.iadd if in_place else operator.add
        pending, other = (left, right) if in_place or _is_open(left) else (right, left)
        if _is_open(pending):
            residual = self.value(other)
            if pending.result is None and pending.take_residual(residual):
                pending.steps.append((add, (residual,), {}))
                return pending
            pending.reader = add
        if in_place:
            self.settle()
        return add(self.value(left), self.value(right))

    def scale(self, gate: Any, x: Any, gate_first: bool) -> Any:
        """`gate(x) * x` or `x * gate(x)`, as blocks write it whose attention returns only its factors."""

        def step(x: Any) -> Any:
            return gate(x) * x if gate_first else x * gate(x)

        if _is_factor(gate) and (y := _gated(self, gate, x, step)) is not NotImplemented:
            return y
        self.settle()
        return step(self.value(x))

    def begin(self, module: nn.Module, x: Any) -> Pending | None:
        """A pending map for a norm or a gate to start with. None if x is no plain feature map."""
        if type(x) is not Pending or x.result is not None or x.memo is not None:
            x = Pending(self.value(x))
        if type(x.x) is not Tensor or x.x.ndim < 3:
            return None
        self.keep_order(module)
        self._open.append(x)
        return x

    def keep_order(self, module: nn.Module) -> None:
        """One module used twice must update its running statistics in turn."""
        for pending in self._open:
            if pending.norm is module or pending.gate is module:
                return self.settle()


def _is_open(x: Any) -> bool:
    return type(x) is Pending and x.memo is not None


# Each rule takes (flow, what is called, x, further arguments, keywords), and returns the call's result, or
# NotImplemented to have the call made.
Rule = Callable[[Flow, Any, Any, tuple[Any, ...], dict[str, Any]], Any]


def _just_call(flow: Flow, function: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    return NotImplemented


def _drop(flow: Flow, module: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    return x if activation.is_idle(module) and not (args or kwargs) else NotImplemented


def _pool(flow: Flow, module: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    """It changes nothing, so other maps stay pending while a shortcut runs."""
    return module(flow.value(x), *args, **kwargs) if is_plain(module) else NotImplemented


def _convolution(flow: Flow, conv: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    if args or kwargs or not is_plain(conv):
        return NotImplemented
    is_gated = type(x) is Pending and x.gate is not None and flow.is_unwatched and torch.is_grad_enabled()
    if is_gated and type(x.gate) is GCT and len(x.steps) == 1 and thread.observer is None and is_stem(conv, x.x):
        return gated_stem(conv, x.x, flow.close(x).gating)
    is_gated = is_gated and (x.norm is None or type(x.gate) is GCT)  # where a network would keep a map more for it
    x = flow.value(x)
    y = call_plain(conv, x)
    if type(x) is not Tensor or type(y) is not Tensor or not flow.is_unwatched:
        return y
    if is_gated:
        write_again_for(y, x)
    return Pending(y, True)


def _norm(flow: Flow, module: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    if args or kwargs or not (memo := memo_of(module)).is_norm or (pending := flow.begin(module, x)) is None:
        return NotImplemented
    pending.take_norm(module, memo)
    pending.steps.append((module, args, kwargs))
    return pending


def _activated(found: activation.Activation | None, function: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    if found is None or not x.take_activation(found):
        return NotImplemented
    x.steps.append((function, args, kwargs))
    return x


def _activation(flow: Flow, module: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    if args or kwargs or not _is_open(x):
        return NotImplemented
    return _activated(activation.activation_of(module), module, x, args, kwargs)


def _function(flow: Flow, function: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    if function in _READERS:
        return function(flow.value(x), *args, **kwargs)
    if function is torch.add and len(args) == 1 and not kwargs and _is_open(x):
        return flow.add(x, *args)
    if not _is_open(x) or (read := activation.FUNCTIONS.get(function)) is None:
        return NotImplemented
    try:
        return _activated(read(*args, **kwargs), function, x, args, kwargs)
    except TypeError:  # arguments that it does not take, of which PyTorch will tell
        return NotImplemented


def _gate(flow: Flow, gate: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    return NotImplemented if args or kwargs or _is_factor(gate) else _gated(flow, gate, x, gate)


def _is_factor(gate: Any) -> bool:
    """Whether it returns its gate, for the caller to multiply by."""
    return getattr(type(gate), "excite_is_factor", False)


def _gated(flow: Flow, gate: Any, x: Any, step: Callable[[Tensor], Tensor]) -> Any:
    """x times the gate's gates, which `step(x)` computes as the model would."""
    flow.keep_order(gate)
    if not (memo := memo_of(gate)).is_plain:
        return NotImplemented
    # A pending map has the shape of its x, and its dtype wherever the kernels take it.
    like = x.x if type(x) is Pending and x.result is None else flow.value(x)
    if type(like) is not Tensor or like.ndim < 3 or (gating := memo.gating(gate, like)) is None:
        return NotImplemented
    if not (_is_open(x) and x.take_gate(gate, memo, gating)):
        if _is_open(x) and flow.value(x).dtype is not like.dtype:
            return NotImplemented
        x = flow.begin(gate, x)
        x.take_gate(gate, memo, gating)
    x.steps.append((step, (), {}))
    return x


def _branches(flow: Flow, gate: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    flow.keep_order(gate)
    if len(args) != 1 or kwargs or not (_is_open(x) and is_plain(gate) and memo_of(gate).is_trusted):
        return NotImplemented
    if not x.take_branches(gate, *args):
        return NotImplemented
    x.steps.append((gate, args, kwargs))
    return x


def in_turn(flow: Flow, chain: Any, x: Any) -> Any:
    """`Sequential.forward`."""
    for module in chain:
        x = flow.call(module, x)
    return x


def _sequence(flow: Flow, chain: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    """Also for a subclass that only builds its layers."""
    is_usual = type(chain).forward is SEQUENCE and not (args or kwargs or why_not_as_usual(chain))
    return in_turn(flow, chain, x) if is_usual else NotImplemented


def _method(flow: Flow, method: Any, x: Any, args: tuple, kwargs: dict) -> Any:
    """Such as the `_forward_impl` that a `forward` hands its work to."""
    name = getattr(method, "__name__", "")
    is_own = isinstance(method.__self__, nn.Module) and (name == "forward" or not hasattr(nn.Module, name))
    copy = rewritten(method.__func__) if is_own else None
    return NotImplemented if copy is None else copy(method.__self__, flow, x, *args, **kwargs)


_RULES: dict[type, Rule] = {
    **dict.fromkeys((FunctionType, BuiltinFunctionType, type(Tensor.relu)), _function),
    MethodType: _method,
    SKBranches: _branches,
}
_BY_NAME: dict[str, Rule] = {
    **dict.fromkeys(norm.KINDS, _norm),
    **dict.fromkeys(activation.MODULES, _activation),
    **dict.fromkeys((activation.IDENTITY, *activation.DROPS), _drop),
}


def _rule_of(kind: type) -> Rule:
    """A class of Excite's may bring its own. A rule is kept for next time, but not the lack of one: PyTorch makes
    a class for each parametrised module."""
    rule = _BY_NAME.get(f"{kind.__module__}.{kind.__qualname__}")
    if "excite_rule" in vars(kind):
        rule = kind.excite_rule  # type: ignore[attr-defined]
    elif hasattr(kind, "gating") and kind.__module__.startswith("excite."):
        rule = _gate
    elif issubclass(kind, nn.modules.conv._ConvNd) and kind.__module__.startswith(("torch.nn.modules.", "timm.")):
        rule = _convolution
    elif kind.__module__ == "torch.nn.modules.pooling":
        rule = _pool
    elif issubclass(kind, nn.Sequential) and not kind.__module__.startswith(("excite.", "torch.nn.utils.")):
        rule = _sequence
    if rule is None:
        return _just_call
    _RULES[kind] = rule
    return rule
