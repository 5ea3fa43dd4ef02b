"""Whether a module's code reads only what Excite can watch for changes, and keeps nothing.

Only then does one traced call stand for all later calls on such an input.
"""

import builtins
import dis
import operator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from ..._plain import is_plain, why_not_as_usual
from ...kernels.choice import is_ordinary
from ...ops.memo import BOOKKEEPING
from ..subclass import base_of

_ATOMS = (type(None), bool, int, float, str, torch.dtype)
_BUILTINS = {
    *"len range zip enumerate reversed min max sum abs int float bool list tuple".split(),
    *"isinstance super getattr hasattr".split(),
}
_LIBRARIES = ("torch", "math")
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME"}
_MISSING = object()


class NotAGate(Exception):
    """Says why a module is not taken for SE, CBAM or ECA."""


def _is_librarys(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    return name.partition(".")[0] in _LIBRARIES


class Reads:
    """All that a module's code reads beside the attributes that a memo sees. Calling it says if that is unchanged."""

    def __init__(self, root: nn.Module) -> None:
        self._owners: list[Any] = []  # globals, and the attributes of classes
        self._names: list[str] = []
        self._values: list[Any] = []
        self._lists: list[list[Any]] = []
        self._cells: list[tuple[Any, Any]] = []
        self._seen: set[Any] = set()
        for module in root.modules():
            self._module(module, module is root)
        self._seen.clear()  # or it would keep the module alive
        self._copies = [list(items) for items in self._lists]

    def __call__(self) -> bool:
        found = [owner.get(name, _MISSING) for owner, name in zip(self._owners, self._names, strict=True)]
        is_same = all(map(operator.is_, found, self._values)) and self._lists == self._copies
        return is_same and all(cell.cell_contents is value for cell, value in self._cells)

    def _module(self, module: Any, is_root: bool) -> None:
        kind = base_of(module)
        if not is_root and (why := why_not_as_usual(module)):  # a hook on the root sees it whole
            raise NotAGate(f"of its layer {kind.__name__}, {why}")
        if not all(t is None or is_ordinary(t) for t in (*module._parameters.values(), *module._buffers.values())):
            raise NotAGate("it has weights of a class of their own")
        if _is_librarys(kind) and is_plain(module):
            return
        if kind.__getattr__ is not nn.Module.__getattr__ or kind.__getattribute__ is not object.__getattribute__:
            raise NotAGate(f"{kind.__name__} looks up its attributes in a way of its own")
        self._attribute(module, "forward")

    def _attribute(self, module: Any, name: str) -> None:
        """Whatever `self.name` or `super().name` may be."""
        if (module, name) in self._seen or name in BOOKKEEPING or name == "recorder":
            return
        self._seen.add((module, name))
        if name in module.__dict__:
            self._value(module.__dict__[name], name, module)
        for kind in base_of(module).__mro__:
            if kind in (nn.Module, object):
                continue
            if (value := self._watch(vars(kind), name)) is not _MISSING:
                self._value(value.__func__ if isinstance(value, staticmethod) else value, name, module)

    def _watch(self, owner: Any, name: str) -> Any:
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(owner.get(name, _MISSING))
        return self._values[-1]

    def _value(self, value: Any, name: str, module: nn.Module) -> None:
        if type(value) in (list, tuple) and all(type(item) in _ATOMS for item in value):
            self._lists += [value] * (type(value) is list)
        elif isinstance(value, FunctionType) and not (
            _is_librarys(value) and value.__globals__["__name__"] == value.__module__
        ):
            self._function(value, module)
        elif isinstance(value, type) and issubclass(base_of(module), value):  # as in `super(Gate, self)`
            return
        elif type(value) not in _ATOMS:
            is_code = isinstance(value, FunctionType | BuiltinFunctionType | ModuleType | type)
            if not (is_code and _is_librarys(value)):
                raise NotAGate(f"it reads {name}, in which Excite could not see a change")

    def _function(self, function: FunctionType, module: nn.Module) -> None:
        if (function, module) in self._seen:
            return
        self._seen.add((function, module))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._cells.append((cell, cell.cell_contents))
            self._value(cell.cell_contents, name, module)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._value(default, "a default argument", module)
        self._code(function.__code__, function.__globals__, module)

    def _code(self, code: CodeType, scope: dict[str, Any], module: nn.Module) -> None:
        names: set[str] = set()
        for step in dis.get_instructions(code):
            name = step.argval
            if step.opname in _STORES or (step.opname == "STORE_DEREF" and name in code.co_freevars):
                raise NotAGate(f"it keeps something in {name}")
            if step.opname == "LOAD_GLOBAL":
                value = self._watch(scope, name)
                if value is not _MISSING or not (name in _BUILTINS or name.endswith("Error")):
                    self._value(getattr(builtins, name, value) if value is _MISSING else value, name, module)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                names.add(name)
        if "getattr" in code.co_names or "hasattr" in code.co_names:
            names.update(vars(module), (constant for constant in code.co_consts if isinstance(constant, str)))
        for part in module.modules():  # a name may be any layer's
            if part is module or not (_is_librarys(type(part)) and is_plain(part)):
                for name in names:
                    self._attribute(part, name)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._code(constant, scope, module)
