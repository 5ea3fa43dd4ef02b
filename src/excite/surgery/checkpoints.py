"""Loading a state dict from any framework, and putting its gates back first."""

import collections
import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..layers import KINDS, Attention
from ..layers.base import RECORD
from ..layers.foreign import translated
from .finding import planning, seams
from .hosting import installing
from .plans import Site, is_within, joined, relative
from .weights import load_checked

type State = dict[str, Any]

_NESTS = ("state_dict", "model_state_dict", "model", "net")  # where training scripts put the weights


def unwrapped(checkpoint: Any, model: nn.Module) -> State:
    """The model's part of a checkpoint, under its own keys: Lightning and DataParallel put a prefix before them."""
    if isinstance(checkpoint, Mapping):
        checkpoint = next((checkpoint[k] for k in _NESTS if isinstance(checkpoint.get(k), Mapping)), checkpoint)
    if not isinstance(checkpoint, Mapping) or not any(isinstance(value, Tensor) for value in checkpoint.values()):
        raise ValueError("the checkpoint holds no state dict")
    state, own = {str(k).replace("_orig_mod.", ""): value for k, value in checkpoint.items()}, set(model.state_dict())
    starts = ((key, end) for key in state for end in (0, *(i + 1 for i, letter in enumerate(key) if letter == ".")))
    counts = collections.Counter(key[:end] for key, end in starts if key[end:] in own)
    best = sorted(prefix for prefix, count in counts.items() if count == max(counts.values()) >= len(own) / 2)
    if len(best) > 1 and best[0]:
        raise ValueError(f"the checkpoint holds this model twice, under {best[0]} and {best[1]}: pass just one part")
    return (
        {key.removeprefix(best[0]): value for key, value in state.items() if key.startswith(best[0])} if best else state
    )


def sites_in(state: State) -> list[Site]:
    """From the record that each attached gate puts in a state dict."""
    records = {key: value for key, value in state.items() if key.endswith(f".{RECORD}") and isinstance(value, Tensor)}
    found = (Site.from_record(value, key.rpartition(".")[0].rpartition(".")[0]) for key, value in records.items())
    return list(filter(None, found))


def restore_gates(model: nn.Module, sites: list[Site]) -> None:
    """Attach them, unless the model has them already."""
    installing.check_sites(model, sites)
    # A module with two names is in a state dict twice.
    distinct = {(model.get_submodule(s.host), relative(s.name, s.host), s.position): s for s in reversed(sites)}
    sites = [site for site in sites if site in distinct.values()]
    if present := installing.sites_of(model):
        if _outline(present) != _outline(sites):
            raise ValueError("the model has other gates than the checkpoint: pass a fresh one")
    elif sites:
        if any(site.options is None for site in sites):
            raise ValueError("the checkpoint's gates have options that are no JSON: attach them as before, then load")
        installing.install(model, sites)


def _outline(sites: list[Site]) -> list[str]:
    """Without the start of Excite's own gates, which their weights bring with them."""
    options = (site.options and site.options | ({"start": None} if site.kind in KINDS else {}) for site in sites)
    outlines = ((site.name, site.position, site.kind, own) for site, own in zip(sites, options, strict=True))
    return sorted(json.dumps(outline, sort_keys=True) for outline in outlines)


def load_state(model: nn.Module, checkpoint: Any, example: Any = None) -> None:
    """The model stays untouched if the weights do not fit."""
    is_layer = isinstance(model, Attention)
    state = translated(checkpoint, model.state_dict()) if is_layer else unwrapped(checkpoint, model)
    with installing.all_or_nothing(model):
        if sites := sites_in(state):
            restore_gates(model, sites)
        elif named := _named_gates(state, model):
            _move_gates(model, named, example)
        else:
            state = _with_foreign_gates(state, model)
        tied = collections.defaultdict(list)  # of which safetensors keeps one
        for name, parameter in model.named_parameters(remove_duplicate=False):
            tied[parameter].append(name)
        load_checked(model, state, [name for names in tied.values() if state.keys() & names for name in names])


def _named_gates(state: State, model: nn.Module) -> set[str]:
    """The gates in a state dict without records, by their names, unless the model has just those."""
    names = {key.partition(".channel.")[0].partition(".spatial.")[0].removesuffix(".gain") for key in state}
    names |= {key.removesuffix(".alpha") for key in state}
    parts = {name: name.rpartition(".")[2].split("_") for name in names - state.keys()}
    found = {name for name, words in parts.items() if len(words) > 1 and KINDS.keys() & {words[0], words[-1]}}
    own = {name for name, module in model.named_modules(remove_duplicate=False) if getattr(module, "site", None)}
    return set() if found == own else found


def _move_gates(model: nn.Module, names: set[str], example: Any) -> None:
    """For a state dict of Excite 0.1, whose rules chose other sites. Only the model's gates can tell the options."""
    if not (present := installing.sites_of(model)):
        raise ValueError(f"the checkpoint does not say what {min(names)} is: attach the gates as before, then load")
    first = present[0]
    options = {key: value for key, value in first.options.items() if key != "trim"}
    installing.remove_gates(model)
    for placement in (None, *(seams.PLACEMENTS if first.kind != "sk" else ())):
        every = planning.every_site(model, first.kind, example, placement, options)
        sites = {name: site for site in every if (name := joined(site.host, installing.gate_name(site))) in names}
        if sites.keys() == names:
            installing.install(model, list(sites.values()))
            return
    raise ValueError("the checkpoint has gates at other sites than the model: attach them with the same sites=")


def _with_foreign_gates(state: State, model: nn.Module) -> State:
    """With the weights of another library's gates under the keys of Excite's gates in the same blocks."""
    own, state = model.state_dict(), dict(state)
    for site, (name, gate) in zip(installing.sites_of(model), installing.attached(model).items(), strict=True):
        keys = {key: joined(name, key) for key in gate.state_dict() if key != RECORD}
        spare = [relative(key, site.host) for key in state if key not in own and is_within(key, site.host)]
        for module in dict.fromkeys(joined(site.host, key.partition(".")[0]) for key in spare):
            theirs = {relative(key, module): value for key, value in state.items() if is_within(key, module)}
            found = translated(theirs, {key: own[path] for key, path in keys.items()})
            if found.keys() == keys.keys() and state.keys().isdisjoint(keys.values()):
                state = {key: value for key, value in state.items() if not is_within(key, module)}
                state |= {keys[key]: value for key, value in found.items()}
                break
    return state
