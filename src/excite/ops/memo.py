"""Going straight to the tape that a gate and its norm came down to last time.

Inside a network the caches are cold after every convolution. Deciding what folds, binding the formula and listing its
signature then take longer than a small map's passes, and seeing that nothing has changed takes a third as long.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import replay
from .backends import thread
from .gating import attend
from .norm import Activated
from .plain import GLOBAL_HOOKS, is_plain
from .signature import form_of

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TABLES = ("_parameters", "_buffers", "_modules", *_HOOKS)
_IGNORED = vars(nn.Module()).keys() - {"training", *_TABLES}  # the rest of a module's bookkeeping
_forward_of = operator.attrgetter("forward")


class _Played(NamedTuple):
    recording: replay.Recording
    own: list[Tensor]  # those between x and the residual
    aliases: list[Tensor]  # of these, to see that they keep their memory, shape and strides
    forms: list[Any]


class _Memo:
    """Every attribute, parameter, child and hook of some modules, as they were."""

    def __init__(self, roots: tuple[nn.Module | None, ...]) -> None:
        self.roots = roots
        self.modules = [module for root in roots if root is not None for module in root.modules()]
        self.kinds = list(map(type, self.modules))
        self.classes = list({*self.kinds, *(getattr(kind, "excite_base", kind) for kind in self.kinds)})
        self.forwards = list(map(_forward_of, self.classes))
        self.is_trusted = all(map(is_plain, self.modules))  # any other may read more than its own attributes
        self.tables: list[dict] = list(GLOBAL_HOOKS)
        for module in self.modules:
            self.tables += vars(module), *(vars(module)[name] for name in _TABLES)
        self.sizes = list(map(len, self.tables))
        entries = [(table, *item) for table in self.tables for item in table.items() if item[0] not in _IGNORED]
        self.owners, self.keys, self.values = zip(*entries, strict=True)
        self.played: _Played | None = None

    def holds(self, roots: tuple[nn.Module | None, ...]) -> bool:
        return (
            roots == self.roots
            and list(map(len, self.tables)) == self.sizes
            and all(map(operator.is_, map(dict.get, self.owners, self.keys), self.values))
            and list(map(type, self.modules)) == self.kinds
            and list(map(_forward_of, self.classes)) == self.forwards
        )


class _Memos(dict):
    """Kept on the block, where the garbage collector finds it. A lone gate is its own block, which makes a cycle."""

    def __reduce__(self) -> tuple:
        return type(None), ()  # a copy of the block has other modules


def _forms(x: Tensor, own: list[Tensor], residual: Tensor | None, relu: bool) -> list[Any]:
    needs_grad = torch.is_grad_enabled() and [tensor.requires_grad for tensor in own]
    last = residual is not None and (type(residual), form_of(residual), residual.stride())
    return [form_of(x), x.stride(), needs_grad, last, relu]


def _attend(x: Tensor, roots: tuple[Any, ...], residual: Tensor | None, relu: bool) -> Tensor:
    norm, activation, gate = roots
    norm = norm if activation is None else Activated(norm, activation)
    return (attend if gate is None else gate.attend)(x, norm=norm, residual=residual, relu=relu)


def _holds(arguments: tuple[Any, ...], norm: nn.Module) -> bool:
    return any(part is norm or (type(part) is tuple and _holds(part, norm)) for part in arguments)


def forget(model: nn.Module) -> None:
    """Drop the memos of all its blocks."""
    for module in model.modules():
        module.__dict__.pop("_memos", None)


def attend_in(
    block: nn.Module,
    name: str | None,
    gate: Any,
    x: Tensor,
    residual: Tensor | None = None,
    relu: bool = False,
    is_unseen: bool = False,
    activation: nn.Module | None = None,
) -> Tensor:
    """`relu(gate(activation(norm(x))) + residual)` for the block's norm of this name; any part may be None.

    `use_kernels` must have accepted the block's input. If x `is_unseen` by anyone else, and no gradient is needed, the
    result may take its place.
    """
    norm = None if name is None else block._modules[name]
    roots = norm, activation, gate
    if torch.compiler.is_compiling() or type(x) is not Tensor or (norm is None and gate is None):
        return _attend(x, roots, residual, relu)
    if (memos := block.__dict__.get("_memos")) is None:
        memos = block.__dict__["_memos"] = _Memos()
    if (memo := memos.get(name)) is None or not memo.holds(roots):
        memo = memos[name] = _Memo(roots)
        if any(isinstance(value, Tensor) and not value.is_leaf for value in memo.values):
            memos.pop(name, None)  # weights lent by `functional_call` would keep their graph alive
    last = () if residual is None else (residual,)
    if memo.played:
        recording, own, aliases, forms = memo.played
        if _forms(x, own, residual, relu) == forms and all(map(Tensor.is_set_to, own, aliases)):
            if is_unseen and not recording.tapes.has_backward:
                return recording.tapes.overwrite([x, *own, *last])
            return replay.play(recording, [x, *own, *last])

    replays: list[Any] = []
    outer, thread.replays = thread.replays, replays
    try:
        y = _attend(x, roots, residual, relu)
    finally:
        thread.replays = outer
    if memo.is_trusted and len(replays) == 1:
        recording, arguments, tensors, result = replays[0]
        own, known = tensors[1 : len(tensors) - len(last)], set(map(id, memo.values))
        is_whole = tensors[0] is x and result is y and (norm is None or _holds(arguments, norm))
        if is_whole and known.issuperset(map(id, own)):
            memo.played = _Played(recording, own, [t.detach() for t in own], _forms(x, own, residual, relu))
    return y
