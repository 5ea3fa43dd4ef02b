"""Running a host's own code with its gates in place.

The host's methods run on a shallow view of it in which a child such as `bn2` means "that child, then its gate". The
real children are untouched, so they can still be frozen, folded or replaced.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...layers import Attention, SKBranches
from ..fusion import containers
from ..plans import relative
from . import order

# By the path of a module, and "before" or "after". Under "input" is the path at which an SK gate needs
# that module's input.
GatesByPlace = dict[tuple[str, str], Any]

# Where a gate runs: the path of a module, the position, and for SK the path of the convolution whose input it needs.
Place = tuple[str, str, str]
PLACES = "excite_places"  # on a host, by the child's name. So whatever wraps or replaces a gate runs in its place.
KEPT = "_excite_view"
SHORTCUT = "downsample"  # what a block calls on its shortcut unless it is None, as timm's and torchvision's do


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


def key_of(target: str, position: str) -> tuple[str, str]:
    return (SHORTCUT, "after") if position == "shortcut" else (target, position)


def gates_of(host: nn.Module) -> GatesByPlace:
    gates: GatesByPlace = {}
    children = host._modules
    for name, (target, position, source) in places_of(host).items():
        if (gate := children[name]) is None:
            continue
        if source and is_selective(gate):
            target = target if _find(host, target) is not None else source  # the norm has been folded away
            gates[source, "input"] = target
        gates[key_of(target, position)] = gate
    return gates


def is_selective(gate: nn.Module) -> bool:
    """Whether it is SK's gate or wraps one, and so takes a second input."""
    return type(gate) is SKBranches or any(isinstance(part, SKBranches) for part in gate.modules())


def _find(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = None if module is None else module._modules.get(name)
    return module


class _AtOnce:
    """A flow that leaves nothing pending."""

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def value(self, x: Any) -> Any:
        return x


_AT_ONCE = _AtOnce()


class Gated:
    """Stands in for a child. Not a module: tracers would expect to find it in the model."""

    def __init__(self, child: Any, name: str, gates: GatesByPlace, inputs: dict[str, Tensor]) -> None:
        self._child, self._name, self._gates, self._inputs = child, name, gates, inputs

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return Gated.excite_rule(_AT_ONCE, self, x, args, kwargs)

    @staticmethod
    def excite_rule(flow: Any, self: "Gated", x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, gates = self._name, self._gates
        if (name, "before") in gates:
            x = flow.call(gates[name, "before"], x)
        if (name, "input") in gates:
            x = self._inputs[gates[name, "input"]] = flow.value(x)
        y = x if self._child is None else flow.call(self._child, x, *args, **kwargs)
        if (name, "after") not in gates:
            return y
        return flow.call(gates[name, "after"], y, *[self._inputs.pop(name)] if name in self._inputs else ())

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


def _view(module: Any, view_class: type, prefix: str, gates: GatesByPlace, inputs: dict[str, Tensor]) -> Any:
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
    if not prefix and (SHORTCUT, "after") in gates and children.get(SHORTCUT) is None:
        children[SHORTCUT] = Gated(module.__dict__.get(SHORTCUT), SHORTCUT, gates, inputs)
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
            is_own = not hasattr(nn.Module, name) and not name.startswith("__")
            if is_own and not hasattr(inspect.getattr_static(base, name), "__get__"):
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


def methods(base: Any) -> dict[str, Any]:
    """Every way in must pass the gates, such as timm's `forward_features` or Ultralytics' `forward_fuse`."""
    view_class = view_class_of(base)

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        if PLACES not in self.__dict__:  # earlier pickles have only the gates' sites
            self.__dict__[PLACES] = places_of(self)

    def refuse_script(self: nn.Module) -> None:
        raise RuntimeError("a model with Excite's gates cannot be scripted: use torch.export or torch.compile")

    def rule(flow: Any, self: nn.Module, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (forward := containers.entry_of(self, base)) is None:
            return NotImplemented
        view, last = _kept_view(self, view_class)
        y = forward(view, flow, x, *args, **kwargs)
        return y if last is None else flow.call(last, y)

    found = {"__setstate__": set_state, "__prepare_scriptable__": refuse_script, "excite_rule": staticmethod(rule)}
    for name in dir(base):
        is_own = containers.is_method(base, name) and not name.startswith("__") and not hasattr(nn.Module, name)
        if name == "forward" or (is_own and not (issubclass(base, nn.Sequential) and hasattr(nn.Sequential, name))):
            found[name] = _on_view(base, name)
    return found | order.methods(base)


def _host_view(host: nn.Module, view_class: type) -> tuple[Any, Any]:
    """The host with its gates in place, and the gate on its output, if it has one."""
    gates = gates_of(host)
    for path, _ in gates:
        if path and _find(host, path) is None and not (path == SHORTCUT and hasattr(host, path)):
            raise RuntimeError(f"the gate at {type(host).__name__}.{path} cannot run: that module is gone")
    return _view(host, view_class, "", gates, {}), gates.get(("", "after"))


class _Kept(NamedTuple):
    """A view's children, which last as long as the host's own children and places do."""

    basis: list[Any]
    children: dict[str, Any]
    last: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the host has other children


def _kept_view(host: nn.Module, view_class: type) -> tuple[Any, Any]:
    """`_host_view`, which takes as long as a small layer. Only a view with nothing nested and no state is kept."""
    own = host.__dict__
    basis = [own.get(PLACES), own.get(SHORTCUT), *host._modules, *host._modules.values()]
    if (kept := own.get(KEPT)) is not None and kept.basis == basis:
        return with_children(host, view_class, kept.children), kept.last
    view, last = _host_view(host, view_class)
    if not any("." in target or source for target, _, source in places_of(host).values()):
        own[KEPT] = _Kept(basis, view._modules, last)
    return view, last


def _on_view(base: type, name: str) -> Callable[..., Any]:
    """The method of this name, with the host's gates in place."""
    view_class, is_forward = view_class_of(base), name.startswith("forward")

    @functools.wraps(getattr(base, name))
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        method = getattr(base, name)  # now, as the class may have been patched
        if not is_forward and not any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            return method(self, *args, **kwargs)  # it computes nothing, and may change the module
        view, last = _host_view(self, view_class)
        if not is_forward:
            return method(view, *args, **kwargs)
        y = containers.run(method, view, args, kwargs)
        return y if last is None else last(y)

    return run
