"""Running a host's own code with its gates in place.

The host's methods run on a shallow view of it in which a child such as `bn2` means "that child, then its gate". The
real children are untouched, so they can still be frozen, folded or replaced.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .. import ops
from ..layers import GCT, Attention, SKBranches
from . import order
from .plans import relative

# By the path of a module, and "before", "after" or "shortcut". Under "input" is the path at which an SK gate needs
# that module's input.
Gates = dict[tuple[str, str], Any]

# Where a gate runs: the path of a module, the position, and for SK the path of the convolution whose input it needs.
Place = tuple[str, str, str]
PLACES = "excite_places"  # on a host, by the child's name. So whatever wraps or replaces a gate runs in its place.


def places_of(host: nn.Module) -> dict[str, Place]:
    """Those that the host has noted, and those that its other children's sites give."""
    noted, places = host.__dict__.get(PLACES, {}), {}
    for name, child in host._modules.items():
        if name in noted:
            places[name] = noted[name]
        elif isinstance(child, Attention) and (site := child.site) is not None:
            source = relative(site.conv, site.host) if site.kind == "sk" else ""
            places[name] = relative(site.name, site.host), site.position, source
    return places


def gates_of(host: nn.Module) -> Gates:
    gates: Gates = {}
    children = host._modules
    for name, (target, position, source) in places_of(host).items():
        if (gate := children[name]) is None:
            continue
        if source and is_selective(gate):
            target = target if _find(host, target) is not None else source  # the norm has been folded away
            gates[source, "input"] = target
        gates[target, position] = gate
    return gates


def is_selective(gate: nn.Module) -> bool:
    """Whether it is SK's gate or wraps one, and so takes a second input."""
    return type(gate) is SKBranches or any(isinstance(part, SKBranches) for part in gate.modules())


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
        is_private = before is not None and (name, "input") not in gates and not (args or kwargs)
        if not (is_private and isinstance(before, Attention) and ops.is_plain(before)):
            x = x if before is None else before(x)
            if (name, "input") in gates:
                self._inputs[gates[name, "input"]] = x
            y = self._child(x, *args, **kwargs)
        elif type(before) is GCT and ops.is_stem(self._child, x):
            y = ops.gated_stem(self._child, x, before.channel_gate(x))
        else:
            y = ops.convolve_gated(self._child, before(x))
        gate = gates.get((name, "after"))
        if gate is None:
            return y
        return gate(y, self._inputs.pop(name)) if name in self._inputs else gate(y)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """With those of its gates, for a host that checkpoints this child by itself."""
        yield from self._child.parameters(recurse)
        for position in ("before", "after"):
            if recurse and (self._name, position) in self._gates:
                yield from self._gates[self._name, position].parameters()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)

    def __getitem__(self, index: Any) -> Any:
        return self._child[index]


def _view(module: Any, view_class: type, prefix: str, gates: Gates, inputs: dict[str, Tensor]) -> Any:
    children, hidden = {}, () if prefix else places_of(module)
    for key, child in module._modules.items():
        name = prefix + key
        if key in hidden:
            continue
        if child is not None and any(target.startswith(name + ".") for target, _ in gates):
            child = _view(
                child, _VIEW_CLASSES.get(type(child)) or view_class_of(type(child)), name + ".", gates, inputs
            )
        if child is not None and any((name, where) in gates for where in ("before", "after", "input")):
            child = Gated(child, name, gates, inputs)
        children[key] = child
    view = with_children(module, view_class, children)
    if prefix:
        inside = [gate for (path, where), gate in gates.items() if where != "input" and path.startswith(prefix)]
        object.__setattr__(view, "_gates_inside", inside)
    return view


def with_children(module: nn.Module, view_class: type, children: dict[str, Any]) -> Any:
    view: Any = object.__new__(view_class)
    object.__setattr__(view, "_modules", children)
    object.__setattr__(view, "_viewed", module)
    return view


_VIEW_CLASSES: dict[type, type] = {}
# A view's children are for calling. These methods look through all that a module holds, so they get the real one.
_LOOKING = "named_parameters named_buffers named_modules get_parameter get_buffer state_dict apply _apply train".split()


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

    def parameters(self: Any, recurse: bool = True) -> Iterator[nn.Parameter]:
        yield from self._viewed.parameters(recurse)
        for gate in self._gates_inside if recurse else ():  # they run in this module, but a host further up holds them
            yield from gate.parameters()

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
        # The hooks of a module inside the host are given its view, and may look that up in a table of modules.
        members |= {"__eq__": lambda self, other: other is self or other is self._viewed}
        members |= {"__hash__": lambda self: hash(self._viewed)}
        members |= {name: forwarded(name) for name in _LOOKING} | {"parameters": parameters, "_gates_inside": ()}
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
    methods = holding(base)
    for name in dir(base):
        method = inspect.getattr_static(base, name)
        is_own = inspect.isfunction(method) and not name.startswith("__") and not hasattr(nn.Module, name)
        if name == "forward" or (is_own and not (issubclass(base, nn.Sequential) and hasattr(nn.Sequential, name))):
            methods[name] = on_view(base, name)
    return methods


def holding(base: Any) -> dict[str, Any]:
    """The methods that any host needs, however it runs its gates."""

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        if PLACES not in self.__dict__:  # earlier pickles have only the gates' sites
            self.__dict__[PLACES] = places_of(self)

    return {"__setstate__": set_state, **order.methods(base)}


def on_view(base: type, name: str) -> Callable[..., Any]:
    """The method of this name, with the host's gates in place."""
    view_class, is_forward = view_class_of(base), name.startswith("forward")

    @functools.wraps(getattr(base, name))
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        method = getattr(base, name)  # now, as the class may have been patched
        if not is_forward and not any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            return method(self, *args, **kwargs)  # it computes nothing, and may change the module
        gates = gates_of(self)
        for path, position in gates:
            if position == "shortcut" or (path and _find(self, path) is None):
                why = "that module is gone" if path else "the block has been changed, and its shortcut cannot be found"
                raise RuntimeError(f"the gate at {type(self).__name__}.{path or position} cannot run: {why}")
        y = method(_view(self, view_class, "", gates, {}), *args, **kwargs)
        return gates["", "after"](y) if is_forward and ("", "after") in gates else y

    return run
