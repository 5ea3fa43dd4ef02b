"""Keeping the stem's weight as a model's first parameter, which is where tools look for the input's channels.

A gate on the input must come first among its host's children, for code that runs them in turn. So the host lists it
later in `modules()`, `parameters()` and `state_dict()`: after the next child that has parameters.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..plans import joined

LATE = "excite_listed_late"  # on a host: the names of such gates


def _listed(host: nn.Module) -> list[str]:
    """The names of its children, in the order in which it lists them."""
    children = {name: child for name, child in host._modules.items() if child is not None}
    late = [name for name in children if name in host.__dict__[LATE]]
    others = [name for name in children if name not in late]
    end = next((i + 1 for i, name in enumerate(others) for _ in children[name].parameters()), 0)
    return [*others[:end], *late, *others[end:]]


def methods(base: Any) -> dict[str, Any]:
    def named_modules(
        self: Any, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        if LATE not in self.__dict__:
            yield from base.named_modules(self, memo, prefix, remove_duplicate)
        elif self not in (memo := set() if memo is None else memo):
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            for name in _listed(self):
                yield from self._modules[name].named_modules(memo, joined(prefix, name), remove_duplicate)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = base.state_dict(self, *args, **kwargs)
        if LATE in self.__dict__:
            prefix = kwargs.get("prefix", "")
            ranks = {name: rank for rank, name in enumerate(_listed(self))}
            own = [key for key in state if key.startswith(prefix)]
            for key in sorted(own, key=lambda key: ranks.get(key.removeprefix(prefix).partition(".")[0], -1)):
                state[key] = state.pop(key)
        return state

    return {"named_modules": named_modules, "state_dict": state_dict}


def as_run(module: nn.Module) -> Iterator[nn.Module]:
    """The module and all in it, in the order of the children themselves."""
    yield module
    for child in module.children():
        yield from as_run(child)
