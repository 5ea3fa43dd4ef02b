"""What a norm or a gate remembers between calls, for as long as nothing in it changes.

Inside a network the caches are cold after every convolution. Describing a chain and looking up its tape then take
longer than a small map's passes, and seeing that nothing has changed takes a third as long.
"""

import operator
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._plain import is_plain, original_name
from ..kernels.choice import is_ordinary
from .chains import Gating
from .norm import ending_of, is_fusable

KEY = "_excite_memo"  # in the module's own attributes, where the garbage collector finds it
_RECENT = 32  # forms of input
_OFTEN = 3  # sightings of one; a single call may ask twice

_TABLES = ("_parameters", "_buffers", "_modules", *_compat.HOOKS)
BOOKKEEPING = vars(nn.Module()).keys() | {KEY}
_END = object()
_forward_of, _requires_grad = operator.attrgetter("forward"), operator.attrgetter("requires_grad")


class Recent(dict[Hashable, Any]):
    """Results for the latest forms of input."""

    def __init__(self) -> None:
        self._sightings: dict[Hashable, int] = {}

    def admits(self, form: Hashable) -> bool:
        """Whether to work out the result for a form that has none. Once forms keep changing, only if it soon recurs.

        Checkpointing needs a call and its repetition to take one route, so there every form is admitted.
        """
        seen = self._sightings
        count = seen[form] = seen.get(form, _OFTEN if len(seen) < _RECENT else 0) + 1
        if len(seen) > _RECENT:
            oldest, *_ = list(seen)
            seen.pop(oldest, None)
            self.pop(oldest, None)
        return count >= _OFTEN or _compat.has_saved_tensor_hooks()


class Memo:
    """Every attribute, parameter, child and hook in a module, as they were. It does not keep the module alive.

    `is_trusted` says that these decide what the module computes. For a class that Excite does not know, that takes
    `excite_watch(module)`: None, or a function that says whether all else that its code reads is still the same.
    """

    def __init__(self, root: Any) -> None:
        self.tapes, self.gatings = Recent(), Recent()
        self.is_plain = bool(is_plain(root))
        self.is_norm = self.is_plain and is_fusable(root)
        self.ending = ending_of(root) if self.is_norm else None
        self._kind, self._inner = type(root), list(root.modules())[1:]
        self._kinds = list(map(type, self._inner))
        kinds = (self._kind, *self._kinds)
        self._classes = list({*kinds, *(getattr(kind, "excite_base", kind) for kind in kinds)})
        self._forwards = list(map(_forward_of, self._classes))

        # Views show the tables as they are now. One that has grown or shrunk moves the marker at the end.
        own = vars(root)
        self._own = [value for key, value in own.items() if key != KEY]
        tables = [*_compat.GLOBAL_HOOKS, *(own[name] for name in _TABLES)]
        for module in self._inner:
            tables += vars(module), *(vars(module)[name] for name in _TABLES)
        self._views = [*(dict.values(table) for table in tables), [_END]]
        self._values = list(chain.from_iterable(self._views))

        self.tensors = [value for value in self._values if is_ordinary(value)]
        self._needs_grad = list(map(_requires_grad, self.tensors))
        # A tensor's `.data` can be replaced, which a second tensor on the old memory shows.
        self._stored = [tensor for tensor in self.tensors if tensor.is_cpu or tensor.is_cuda]
        self._aliases = [tensor.detach() for tensor in self._stored]

        self._is_rest_same: Callable[[], bool] | None = None
        if hasattr(self._kind, "excite_watch"):
            self._is_rest_same = root.excite_watch()
            self.is_trusted = self._is_rest_same is not None
        else:
            self.is_trusted = bool(original_name(self._kind)) and all(map(is_plain, self._inner))

    def holds(self, root: nn.Module) -> bool:
        own = root.__dict__
        return (
            type(root) is self._kind
            and len(own) == len(self._own) + 1  # the memo comes last
            and all(map(operator.is_, own.values(), self._own))
            and all(map(operator.is_, chain.from_iterable(self._views), self._values))
            and (not self._inner or list(map(type, self._inner)) == self._kinds)
            and list(map(_forward_of, self._classes)) == self._forwards
            and (not torch.is_grad_enabled() or list(map(_requires_grad, self.tensors)) == self._needs_grad)
            and all(map(Tensor.is_set_to, self._stored, self._aliases))
            and (self._is_rest_same is None or self._is_rest_same())
        )

    def gating(self, gate: Any, x: Tensor) -> Gating | None:
        """`gate.gating(x)`, as one object for each form of x. None if the gate has to be called."""
        form = x.shape, x.dtype, x.device, torch.is_grad_enabled(), _compat.is_any_autocast_enabled()
        found = self.gatings.get(form)
        is_known = self._is_rest_same is None  # any other gate is traced, which takes as long as several calls
        if found is None and self.is_trusted and (self.gatings.admits(form) or is_known):
            found = self.gatings[form] = gate.gating(x) or False
        return found or None

    def __reduce__(self) -> tuple:
        return type(None), ()  # a copy of the module has other tensors


def memo_of(module: nn.Module) -> Memo:
    memo = module.__dict__.get(KEY)
    if memo is None or not memo.holds(module):
        module.__dict__.pop(KEY, None)
        memo = Memo(module)
        if all(tensor.is_leaf for tensor in memo.tensors):  # or `functional_call` has lent them, with their graph
            module.__dict__[KEY] = memo
    return memo


def forget(model: nn.Module) -> None:
    for module in model.modules():
        module.__dict__.pop(KEY, None)
