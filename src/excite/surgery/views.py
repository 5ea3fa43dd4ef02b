"""Running a host's own code with its gates in place.

The host's methods run on a shallow view of it in which a child such as `bn2` means "that child, then its gate". The
real children are untouched, so they can still be frozen, folded or replaced.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import ops
from ..layers import GCT, Attention
from .plans import relative

Gates = dict[tuple[str, str], Any]  # by the name of a child, and "before", "after", "shortcut" or, for SK, "input"


def gates_of(host: nn.Module) -> Gates:
    gates = {}
    for child in host._modules.values():
        if isinstance(child, Attention) and (site := child.site) is not None:
            target = relative(site.name, site.host)
            if site.kind == "sk":
                source = relative(site.conv, site.host)
                gates[source, "input"] = child
                target = target if _find(host, target) is not None else source  # the norm has been folded away
            gates[target, site.position] = child
    return gates


def _find(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = None if module is None else module._modules.get(name)
    return module


class Gated:
    """Stands in for a child. Not a module: tracers would expect to find it in the model."""

    def __init__(self, child: Any, name: str, gates: Gates, inputs: dict[str, Tensor]) -> None:
        self._child, self._name, self._gates, self._inputs = child, name, gates, inputs

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        name, gates = self._name, self._gates
        before: Any = gates.get((name, "before"))
        if ops.is_plain(before, GCT) and (name, "input") not in gates and ops.is_stem(self._child, x):
            y = ops.gated_stem(self._child, x, before.channel_gate(x))
        else:
            x = x if before is None else before(x)
            if (name, "input") in gates:
                self._inputs[gates[name, "input"].site.conv] = x
            y = self._child(x, *args, **kwargs)
            if before is not None:
                ops.drop_saved_input(y, x)
        gate = gates.get((name, "after"))
        if gate is None:
            return y
        return gate(y, self._inputs.pop(gate.site.conv)) if gate.site.kind == "sk" else gate(y)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)

    def __getitem__(self, index: Any) -> Any:
        return self._child[index]


def _view(module: Any, view_class: type, prefix: str, gates: Gates, inputs: dict[str, Tensor]) -> Any:
    children = {}
    for key, child in module._modules.items():
        name = prefix + key
        if not prefix and isinstance(child, Attention) and child.site is not None:
            continue
        if child is not None and any(target.startswith(name + ".") for target, _ in gates):
            child = _view(
                child, _VIEW_CLASSES.get(type(child)) or view_class_of(type(child)), name + ".", gates, inputs
            )
        if child is not None and any((name, where) in gates for where in ("before", "after", "input")):
            child = Gated(child, name, gates, inputs)
        children[key] = child
    return with_children(module, view_class, children)


def with_children(module: nn.Module, view_class: type, children: dict[str, Any]) -> Any:
    view: Any = object.__new__(view_class)
    object.__setattr__(view, "_modules", children)
    object.__setattr__(view, "_viewed", module)
    return view


_VIEW_CLASSES: dict[type, type] = {}


def view_class_of(base: Any) -> type:
    """A subclass whose instances have children of their own, and read and write all else on the module they view."""

    def read(self: Any, name: str) -> Any:
        if name in ("_modules", "_viewed"):  # the compiler looks at a new view before it has these
            raise AttributeError(name)
        return self._modules[name] if name in self._modules else getattr(self._viewed, name)

    def write(self: Any, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)
        if name in self._viewed._modules:
            self._modules[name] = value

    def forwarded(name: str) -> property:
        return property(lambda self: getattr(self._viewed, name))

    def get_item(self: Any, index: Any) -> Any:
        if isinstance(index, slice):  # Sequential would build a new one, which takes modules only
            return functools.partial(_run_in_turn, list(self._modules.values())[index])
        return base.__getitem__(self, index)

    if base not in _VIEW_CLASSES:
        members: dict[str, Any] = {"__getattr__": read, "__setattr__": write, "__module__": __name__}
        for name in dir(base):  # a class's default would hide the module's own value
            if (
                not hasattr(nn.Module, name)
                and name[:2] != "__"
                and not hasattr(inspect.getattr_static(base, name), "__get__")
            ):
                members[name] = forwarded(name)
        if issubclass(base, nn.Sequential):
            members["__getitem__"] = get_item
        _VIEW_CLASSES[base] = type(base.__name__, (base,), members)
    return _VIEW_CLASSES[base]


def _run_in_turn(layers: list[Any], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def host_methods(base: type) -> dict[str, Any]:
    """Every way in must pass the gates, such as timm's `forward_features` or Ultralytics' `forward_fuse`."""
    methods = {}
    for name in dir(base):
        method = inspect.getattr_static(base, name)
        is_own = inspect.isfunction(method) and not name.startswith("__") and not hasattr(nn.Module, name)
        if name == "forward" or (is_own and not (issubclass(base, nn.Sequential) and hasattr(nn.Sequential, name))):
            methods[name] = _on_view(method, view_class_of(base), name.startswith("forward"))
    return methods


def _on_view(method: Callable[..., Any], view_class: type, is_forward: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_forward and not any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            return method(self, *args, **kwargs)  # it computes nothing, and may change the module
        gates = gates_of(self)
        for name, _ in gates:
            if name and _find(self, name) is None:
                raise RuntimeError(f"the gate at {type(self).__name__}.{name} cannot run: that module is gone")
        y = method(_view(self, view_class, "", gates, {}), *args, **kwargs)
        return gates["", "after"](y) if is_forward and ("", "after") in gates else y

    return run
