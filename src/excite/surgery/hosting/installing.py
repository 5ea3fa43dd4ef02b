"""Building the gates of a plan and putting them into a model, all or none."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...layers import KINDS, Attention
from ..plans import Site, is_within, joined, relative
from ..subclass import base_of, convert
from . import order, views

EXPECTED = "excite_gates"  # on a model: the names of the gates attached to it, so that `verify` misses none


def attached(model: nn.Module) -> dict[str, Attention]:
    return {name: m for name, m in model.named_modules() if isinstance(m, Attention) and m.site is not None}


def is_chain(module: nn.Module) -> bool:
    """Whether a module just calls its children in turn, so that a gate among them runs like any other."""
    return isinstance(module, nn.Sequential) and base_of(module).forward is nn.Sequential.forward


def check_changeable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    for name, module in model.named_modules():
        wraps = type(module).__name__ in ("OptimizedModule", "DistributedDataParallel", "FullyShardedDataParallel")
        if wraps or module._compiled_call_impl is not None or (not name and isinstance(module, torch.jit.ScriptModule)):
            raise ValueError(
                f"{name or 'the model'} is already compiled, scripted or distributed: change it before that"
            )


def build(model: nn.Module, site: Site, device: str) -> Attention:
    layer: Any = KINDS[site.kind]
    if site.kind == "sk":
        return layer(model.get_submodule(site.conv), **site.options, device=device)
    dims = {"dims": site.dims} if "dims" in inspect.signature(layer).parameters else {}
    return layer(site.channels, **dims, **site.options, device=device)


@contextlib.contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """Undo every change of class or children if the enclosed code fails."""
    before = [(module, type(module), dict(module._modules), _notes(module)) for module in model.modules()]
    try:
        yield
    except BaseException:
        for module, kind, children, notes in before:
            if type(module) is not kind or len(module._modules) != len(children):
                module.__class__ = kind
                _set_children(module, children)
            for name in _notes(module):
                del module.__dict__[name]
            module.__dict__.update(notes)
        raise


def _notes(module: nn.Module) -> dict[str, Any]:
    """What `install` keeps on a module."""
    return {name: module.__dict__[name] for name in (EXPECTED, views.PLACES, order.LATE) if name in vars(module)}


def _set_children(module: nn.Module, children: dict[str, Any]) -> None:
    module._modules.clear()
    module._modules.update(children)


def check_sites(model: nn.Module, sites: list[Site]) -> None:
    modules = dict(model.named_modules())
    for site in sites:
        if missing := [name for name in (site.name, site.host, site.conv) if name not in modules]:
            raise ValueError(f"the gates are for another architecture: this model has no module {missing[0]!r}")
        if site.kind not in KINDS or not is_within(site.name, site.host):
            raise ValueError(f"cannot attach {site}")


def install(model: nn.Module, sites: list[Site]) -> dict[str, Attention]:
    """Add the gates, and return them by name. They draw from a generator of their own, seeded by the global one."""
    check_sites(model, sites)
    modules, gates = dict(model.named_modules()), {}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")))
        for site in sites:
            like = next(p for m in (modules[site.conv], model) for p in m.parameters() if p.is_floating_point())
            gate = build(model, site, "cpu").to(like.device, like.dtype).train(modules[site.host].training)
            gate.site = copy.deepcopy(site)
            gates[joined(site.host, _insert(modules[site.host], gate))] = gate
    for name in {site.host for site in sites}:
        _make_host(modules[name], name)
    _keep_stem_first(model, gates)
    setattr(model, EXPECTED, (*getattr(model, EXPECTED, ()), *gates))
    return gates


def _keep_stem_first(model: nn.Module, gates: dict[str, Attention]) -> None:
    owners = {parameter: name for name, gate in gates.items() for parameter in gate.parameters()}
    for _ in gates:
        if (name := owners.get(next(model.parameters()))) is None:
            return
        path, _, child = name.rpartition(".")
        host = model.get_submodule(path)
        host.__dict__[order.LATE] = (*host.__dict__.get(order.LATE, ()), child)
        _make_host(host, path)


def _insert(host: nn.Module, gate: Attention) -> str:
    """Put a gate among the host's children where it runs, for code that walks through them in order."""
    site: Site = gate.site
    target = relative(site.name, site.host)
    label = target.replace(".", "_") or {"after": "output"}.get(site.position, site.position)
    name = f"{site.kind}_{label}" if site.position == "before" else f"{label}_{site.kind}"
    if hasattr(host, name) or views.key_of(target, site.position) in views.gates_of(host):
        raise ValueError(f"there is already a gate {site.position} {site.name}")
    children = list(host._modules.items())
    keys = [key for key, _ in children]
    index = keys.index(target.partition(".")[0]) + (site.position == "after") if target else len(keys)
    _set_children(host, dict([*children[:index], (name, gate), *children[index:]]))
    if views.PLACES in host.__dict__:
        host.__dict__[views.PLACES] = views.places_of(host)
    return name


def _make_host(host: nn.Module, name: str) -> None:
    gates = views.gates_of(host)
    nested = [target for target, _ in gates if "." in target]
    is_simple = not nested and order.LATE not in host.__dict__ and all(position != "input" for _, position in gates)
    if is_chain(host) and is_simple:
        return
    if "forward" in host.__dict__:
        raise ValueError(f"{name or 'the model'} has a forward set on the instance, which would bypass its gates")
    for target in nested:  # made now, as the compiler cannot create classes
        for end in (i for i, letter in enumerate(target) if letter == "."):
            views.view_class_of(type(host.get_submodule(target[:end])))
    host.__dict__[views.PLACES] = views.places_of(host)
    convert(host, views.methods)
