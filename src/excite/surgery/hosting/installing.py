"""Building the gates of a plan and putting them into a model, all or none."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ...layers import Attention, SKBranches, kinds
from ..plans import Site, is_within, joined, relative
from ..subclass import base_of, convert
from . import order, views, yolo

EXPECTED = "excite_gates"  # on a model: the names of the gates attached to it, so that `verify` misses none


def attached(model: nn.Module) -> dict[str, Attention]:
    return {name: m for name, m in model.named_modules() if isinstance(m, Attention) and m.site is not None}


def sites_of(model: nn.Module) -> list[Site]:
    """With names from `model`, which need not be the module that they were attached to."""
    return [gate.site.within(path.rpartition(".")[0]) for path, gate in attached(model).items()]


def is_chain(module: nn.Module) -> bool:
    """Whether a module just calls its children in turn, so that a gate among them runs like any other."""
    return isinstance(module, nn.Sequential) and base_of(module).forward is nn.Sequential.forward


def check_changeable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if yolo.is_wrapper(model):
        raise ValueError(f"{type(model).__name__} only wraps its network: pass its .model")
    for name, module in model.named_modules():
        wraps = type(module).__name__ in ("OptimizedModule", "DistributedDataParallel", "FullyShardedDataParallel")
        if wraps or module._compiled_call_impl is not None or (not name and isinstance(module, torch.jit.ScriptModule)):
            raise ValueError(
                f"{name or 'the model'} is already compiled, scripted or distributed: change it before that"
            )


def build(model: nn.Module, site: Site, device: str) -> Attention:
    if site.kind == "sk":
        return SKBranches(model.get_submodule(site.conv), **site.options, device=device)
    return kinds.build(site.kind, site.channels, site.dims, site.options, device)


@contextlib.contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """Undo every change of class or children if the enclosed code fails."""
    before = [(module, type(module), dict(module._modules), _notes(module)) for module in model.modules()]
    try:
        yield
    except BaseException:
        for module, kind, children, notes in before:
            if type(module) is not kind or list(module._modules.items()) != list(children.items()):
                module.__class__ = kind
                _set_children(module, children)
            for name in _notes(module):
                del module.__dict__[name]
            module.__dict__.update(notes)
        raise


def _notes(module: nn.Module) -> dict[str, Any]:
    """What `install` keeps on a module."""
    return {
        name: module.__dict__[name] for name in (EXPECTED, views.PLACES, views.KEPT, order.LATE) if name in vars(module)
    }


def _set_children(module: nn.Module, children: dict[str, Any]) -> None:
    module._modules.clear()
    module._modules.update(children)


def check_sites(model: nn.Module, sites: list[Site]) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for site in sites:
        if missing := [name for name in (site.name, site.host, site.conv) if name not in modules]:
            raise ValueError(f"the gates are for another architecture: this model has no module {missing[0]!r}")
        kinds.factory_of(site.kind)
        if not is_within(site.name, site.host):
            raise ValueError(f"cannot attach {site}")


def install(model: nn.Module, sites: list[Site], ready: Sequence[Attention] = ()) -> dict[str, Attention]:
    """Add the gates, and return them by name.

    Unless they are `ready`, they draw from a generator of their own, which the global one seeds.
    """
    check_sites(model, sites)
    modules, gates = dict(model.named_modules(remove_duplicate=False)), {}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")))
        for i, site in enumerate(sites):
            like = next(p for m in (modules[site.conv], model) for p in m.parameters() if p.is_floating_point())
            gate = (ready[i] if ready else build(model, site, "cpu")).to(like.device, like.dtype)
            gate.train(modules[site.host].training)
            gate.site = copy.deepcopy(site)
            gates[joined(site.host, _insert(modules[site.host], gate))] = gate
    for name in {site.host for site in sites}:
        _make_host(modules[name], name)
    _keep_stem_first(model, gates)
    setattr(model, EXPECTED, (*getattr(model, EXPECTED, ()), *gates))
    keep_gates_in_training()
    return gates


def remove_gates(model: nn.Module) -> None:
    """And whatever has wrapped or replaced one."""
    places = [joined(path, name) for path, module in model.named_modules() for name in vars(module).get(EXPECTED, ())]
    for path, module in list(model.named_modules()):
        for name in {*views.places_of(module), *(relative(p, path) for p in places if p.rpartition(".")[0] == path)}:
            module._modules.pop(name, None)
        for name in _notes(module):
            del module.__dict__[name]


def _copy_gates(source: nn.Module, target: nn.Module, with_weights: bool) -> None:
    install(target, sites_of(source), copy.deepcopy(list(attached(source).values())) if with_weights else ())


def keep_gates_in_training() -> None:
    yolo.keep_gates_in_training(attached, _copy_gates)


def _keep_stem_first(model: nn.Module, gates: dict[str, Attention]) -> None:
    owners = {parameter: name for name, gate in gates.items() for parameter in gate.parameters()}
    for _ in gates:
        if (name := owners.get(next(model.parameters()))) is None:
            return
        path, _, child = name.rpartition(".")
        host = model.get_submodule(path)
        host.__dict__[order.LATE] = (*host.__dict__.get(order.LATE, ()), child)
        _make_host(host, path)


def gate_name(site: Site) -> str:
    """Among its host's children."""
    label = relative(site.name, site.host).replace(".", "_") or {"after": "output"}.get(site.position, site.position)
    kind = site.kind.partition("-")[0].replace(".", "_")
    return f"{kind}_{label}" if site.position == "before" else f"{label}_{kind}"


def _insert(host: nn.Module, gate: Attention) -> str:
    """Put a gate among the host's children where it runs, for code that walks through them in order."""
    site: Site = gate.site
    target, name = relative(site.name, site.host), gate_name(site)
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
