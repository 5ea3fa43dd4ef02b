"""The kinds of gate by name: Excite's, timm's, and those that users register."""

import contextlib
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._hints import suggest
from .._text import digest
from .base import Attention
from .cbam import CBAM
from .custom import wrapped
from .eca import ECA
from .gct import GCT
from .se import SE
from .sk import SKBranches

type Factory = Callable[..., nn.Module]
type Kind = str | Factory

# Any but SK is built as `layer(channels, **options)`.
KINDS: dict[str, type[Attention]] = {"se": SE, "cbam": CBAM, "sk": SKBranches, "gct": GCT, "eca": ECA}
FILES: list[Path] = []  # that have registered gates, for other processes to run too

_TIMM = "timm."
_NOT_OPTIONS = {"channels", "dims", "first", "trim", "device", "dtype"}
_registered: dict[str, Factory] = {}


def register(name: str, gate: Factory) -> None:
    """Give a gate of your own a name, for `attach`, `create_model`, variants and model files.

    Args:
        name: Letters, digits, `_` and `-`, in any case. Register it again in each process that loads such a file.
        gate: Takes a number of channels, and any options, and returns a module that keeps its input's shape.

    Example:
        >>> excite.register("scale", lambda channels: torch.nn.Conv2d(channels, channels, 1, groups=channels))
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name) or name.lower() in ("none", *KINDS):
        raise ValueError(f"a gate's name is a word other than none, {', '.join(KINDS)}; not {name!r}")
    _check_factory(gate)
    _registered[name.lower()] = gate


def register_from(path: Path) -> None:
    """Run a user's Python file, which calls `register`."""
    spec = importlib.util.spec_from_file_location(name := f"excite_gates_{len(FILES)}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise ValueError(f"{path} is no Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    FILES.append(path.absolute())


def _check_factory(gate: object) -> None:
    if isinstance(gate, nn.Module) or not callable(gate):
        raise TypeError(f"each site needs its own gate: pass a class or function that takes the channels, not {gate!r}")


def name_of(kind: Kind) -> str:
    """A factory without a name is registered under one that it has in any process."""
    if isinstance(kind, str):
        factory_of(name := kind.lower())
        return name
    _check_factory(kind)
    if known := [name for name, factory in (KINDS | _registered).items() if factory is kind]:
        return known[0]
    name = _own_name(kind)
    _registered[name] = kind
    return name


def _own_name(factory: Any) -> str:
    inner = getattr(factory, "func", factory)
    word = re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__)).lower()
    other = _registered.get(word, factory)
    is_free = word not in ("none", *KINDS) and getattr(other, "__module__", None) == factory.__module__
    return word if isinstance(factory, type) and is_free and isinstance(other, type) else f"{word}-{_digest(factory)}"


def _digest(factory: Any) -> str:
    """Of what it builds, as far as its code and the values that it holds tell."""
    parts: list[Any] = [factory.args, factory.keywords] if isinstance(factory, functools.partial) else []
    inner = getattr(factory, "func", factory)
    if code := getattr(inner, "__code__", None):
        parts += [code.co_code, code.co_consts, code.co_names, inner.__defaults__]
        parts += [cell.cell_contents for cell in inner.__closure__ or ()]
    else:
        parts.append(inner if isinstance(inner, type) else (type(inner), getattr(inner, "__dict__", None)))
        with contextlib.suppress(OSError, TypeError):
            parts.append(inspect.getsource(inner))
    return digest(parts, 6)


def version_of(name: str) -> str:
    """Changes with the code of a user's gate. Empty for any other."""
    return _digest(_registered[name]) if name in _registered else ""


def factory_of(name: str) -> Factory:
    if name in KINDS or name in _registered:
        return (KINDS | _registered)[name]
    if name.startswith(_TIMM):
        from timm.layers import get_attn

        with contextlib.suppress(AssertionError):
            if found := get_attn(name.removeprefix(_TIMM)):
                return found
        raise ValueError(f"unknown attention {name!r}: timm has such as timm.coord, timm.gc, timm.ge and timm.ese")
    for factory in _registered.values():
        if _own_name(factory) == name:
            return factory
    hint = suggest(name, ["none", *KINDS, *_registered, "timm.coord"])
    raise ValueError(f"unknown attention {name!r}: {hint} (a gate of your own needs excite.register, or --gates)")


def _parameters(name: str) -> list[inspect.Parameter]:
    """Those after the channels."""
    with contextlib.suppress(ValueError):
        return list(inspect.signature(factory_of(name)).parameters.values())[1:]
    factory_of(name)
    return []


def options_of(name: str | None) -> set[str]:
    """The options of `attach` for this kind of gate."""
    if name is None:
        return set()
    own = {each.name for each in _parameters(name) if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    return (own - _NOT_OPTIONS) | {"start", "sites", "after", "stages", "placement"}


def check_options(name: str | None, options: Iterable[str], addition: str = "") -> None:
    takes_any = name is not None and any(each.kind is each.VAR_KEYWORD for each in _parameters(name))
    if not takes_any and (unknown := sorted(set(options) - (known := options_of(name)))):
        if name is None:
            raise ValueError(f"there is no attention that could have the option {unknown[0]!r}{addition}")
        raise ValueError(f"{name} has no option {unknown[0]!r}{addition}: it takes {', '.join(sorted(known))}")


def build(name: str, channels: int, dims: int, options: dict[str, Any], device: str) -> Attention:
    """Any kind but SK. `device` is `"cpu"`, or `"meta"` where only the shapes are wanted."""
    factory: Any = factory_of(name)
    given: dict[str, Any] = options | ({"dims": dims} if any(each.name == "dims" for each in _parameters(name)) else {})
    if name in KINDS:
        return factory(channels, **given, device=device)
    start = given.pop("start", "identity")
    # A user's code may look at its values, and must not use up random numbers where nothing is built for good.
    with torch.device(device if name.startswith(_TIMM) else "cpu"), torch.random.fork_rng([], device == "meta"):
        if not isinstance(inner := factory(channels, **given), nn.Module):
            raise TypeError(f"{name} must return a torch.nn.Module, not {type(inner).__name__}")
        return wrapped(inner, channels, dims, start)
