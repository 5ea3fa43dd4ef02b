"""Model files: safetensors, with versioned JSON in the metadata. Loading one unpickles and imports nothing."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from .._atomic import write_atomically
from ..surgery import Site
from ..surgery.fusing import fuse_gates
from ..surgery.fusion.containers import join
from ..surgery.fusion.gates import is_fused
from ..surgery.hosting import installing
from ..surgery.plans import is_within, joined, relative
from ..surgery.weights import load_checked
from .backbones import Architecture, build

FORMAT = 1

PathLike = str | os.PathLike[str]


def write_tensors(path: PathLike, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    copies = {key: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for key, t in tensors.items()}
    metadata = {"excite": json.dumps({"format": FORMAT, **header})}
    write_atomically(Path(path), safetensors.torch.save(copies, metadata))


def read_tensors(path: PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["excite"])
            check_format(header, path)
            return {key: file.get_tensor(key).clone() for key in file.keys()}, header  # noqa: SIM118
    except KeyError:
        raise ValueError(f"{path} was not saved by Excite: load plain weights with load_backbone") from None
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or not a safetensors file: {error}") from None


def check_format(header: Any, path: PathLike) -> None:
    found = header.get("format") if isinstance(header, dict) else None
    if found != FORMAT:
        raise ValueError(f"{path} has format {found!r}, and this Excite reads format {FORMAT}: upgrade Excite")


def _sites(model: nn.Module) -> list[Site]:
    """With names from `model`, which need not be the module that they were attached to."""
    sites = []
    for path, gate in installing.attached(model).items():
        site, host = gate.site, path.rpartition(".")[0]
        name = joined(host, relative(site.name, site.host))
        conv = joined(host, relative(site.conv, site.host)) if is_within(site.conv, site.host) else host
        sites.append(dataclasses.replace(site, name=name, host=host, conv=conv))
    return sites


def save(model: nn.Module, path: PathLike, *, extra: dict[str, Any] | None = None) -> None:
    """Write the weights, the gates' places and options and, for a model from `create_model`, its architecture.

    `extra` is any JSON to keep with them; `load` puts it in `model.excite_extra`. The file is replaced atomically.
    """
    while type(model).__name__ in ("OptimizedModule", "DistributedDataParallel", "DataParallel"):
        model = next(model.children())
    architecture = getattr(model, "excite_architecture", None)
    header = {
        # timm's reset_classifier may have changed the head.
        "architecture": architecture and dataclasses.asdict(architecture) | {"num_classes": model.num_classes},
        "sites": [dataclasses.asdict(site) for site in _sites(model)],
        "fused": any(map(is_fused, model.modules())),
        "extra": getattr(model, "excite_extra", {}) if extra is None else extra,
    }
    write_tensors(path, model.state_dict(), header)


def load(path: PathLike, model: nn.Module | None = None) -> nn.Module:
    """Read a file that `save` wrote.

    Without `model`, the network is built again, on the CPU and in eval mode. For an architecture of your own pass a
    fresh instance: it gets the saved gates and weights, or stays untouched if they do not fit.
    """
    state, header = read_tensors(path)
    try:
        sites = [Site(**site) for site in header["sites"]]
        architecture = header["architecture"] and Architecture(**header["architecture"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a model file, or its description is damaged: {error}") from None
    is_new = model is None
    if model is None:
        if not architecture:
            raise ValueError(f"{path} holds an architecture of your own: pass an instance, as load(path, model)")
        with torch.random.fork_rng([]):
            model = build(architecture).eval()

    with installing.all_or_nothing(model):
        if present := _sites(model):
            if _outline(present) != _outline(sites):
                raise ValueError(f"the model has other gates than {path}: pass a fresh one")
        elif sites:
            installing.install(model, sites)
        load_checked(model, state, assign=is_new)
    if is_new:
        if header.get("fused"):
            fuse_gates(model, {})
        join(model)
    model.excite_extra = header.get("extra", {})
    return model


def _outline(sites: list[Site]) -> str:
    """Without the start, which the weights bring with them."""
    outlines = [(site.name, site.position, site.kind, site.options | {"start": None}) for site in sites]
    return json.dumps(outlines, sort_keys=True)
