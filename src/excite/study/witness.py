"""Whether a user's code has used the gates that it was given. If not, it has scored the plain network twice."""

import functools
from typing import Any

import torch
from torch import nn


class Witness:
    """A hook on one gate, until its first call. Copies of the model carry it along, so their calls count too."""

    def __init__(self, gates: list[nn.Module]) -> None:
        self._parameters = [parameter for gate in gates for parameter in gate.parameters()]
        self._start = [parameter.detach().cpu().clone() for parameter in self._parameters]
        self._hook = gates[0].register_forward_pre_hook(self)
        self._gate, self._has_run, self._is_copied = gates[0], False, False

    def __call__(self, gate: nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_compiling():  # the compiler would keep the change, or stop at it
            self._has_run = True
            gate._forward_pre_hooks.pop(self._hook.id, None)

    def __deepcopy__(self, memo: Any) -> "Witness":
        self._is_copied = True
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, ({}.get,)  # `{}.get(gate, inputs)` returns the inputs, and a pickle needs no Excite

    @property
    def is_trained(self) -> bool:
        pairs = zip(self._parameters, self._start, strict=True)
        return any(not torch.equal(now.detach().cpu(), start.to(now.dtype)) for now, start in pairs)

    @property
    def is_used(self) -> bool:
        return self._has_run or self.is_trained

    @property
    def is_untrained(self) -> bool:
        """A copy may have been trained in the model's place."""
        return not self._is_copied and not self.is_trained
