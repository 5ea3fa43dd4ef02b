"""Model files: safetensors, with versioned JSON in the metadata. Loading one unpickles and imports nothing."""

import contextlib
import copy
import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from .._atomic import write_atomically
from ..surgery import Site, checkpoints
from ..surgery.fusing import fuse_gates
from ..surgery.fusion.containers import join
from ..surgery.fusion.gates import is_fused
from ..surgery.hosting import installing
from ..surgery.weights import load_checked, without_records
from .backbones import Architecture, build

FORMAT = 1
MODEL = "model.safetensors"  # in the folder of a run

PathLike = str | os.PathLike[str]


def write_tensors(path: PathLike, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    copies = {key: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for key, t in tensors.items()}
    try:
        metadata = {"excite": json.dumps({"format": FORMAT, **header})}
    except TypeError as error:
        raise ValueError(f"the model's options and extra must be JSON, to be saved: {error}") from None
    write_atomically(Path(path), safetensors.torch.save(copies, metadata))


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[tuple[Any, dict[str, Any] | None]]:
    """A safetensors file, and Excite's header if it has one."""
    if os.path.exists(path) and not os.path.isfile(path):  # opening a pipe would wait for ever
        raise ValueError(f"{path} is not a regular file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("excite")
            header = None if text is None else json.loads(text)
            if text is not None:
                check_format(header, path)
            yield file, header
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or not a safetensors file: {error}") from None


def read_header(path: PathLike) -> dict[str, Any] | None:
    """None if Excite did not write the file. Raises if it is cut short."""
    with _opened(path) as (_, header):
        return header


def read_tensors(path: PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with _opened(path) as (file, header):
        if header is None:
            raise ValueError(f"{path} was not saved by Excite: pass the model that it is for, as load(path, model)")
        return {key: file.get_tensor(key).clone() for key in file.keys()}, header  # noqa: SIM118


def model_file(path: PathLike) -> Path:
    """That of a run's folder, or else the path itself."""
    if not (path := Path(path)).is_dir():
        return path
    if not (path / MODEL).exists():
        inner = min(path.glob(f"runs/*/*/{MODEL}"), default=None)
        hint = f"choose one of its runs, such as {inner.parent}" if inner else "finish excite train there first"
        raise ValueError(f"{path} has no {MODEL}: {hint}")
    return path / MODEL


def check_format(header: Any, path: PathLike) -> None:
    found = header.get("format") if isinstance(header, dict) else None
    if found != FORMAT:
        raise ValueError(f"{path} has format {found!r}, and this Excite reads format {FORMAT}: upgrade Excite")


def _described(architecture: Architecture, model: nn.Module) -> dict[str, Any]:
    fields = {key: value for key, value in dataclasses.asdict(architecture).items() if value is not None}
    return fields | {"num_classes": getattr(model, "num_classes", 0)}  # timm's reset_classifier may have changed it


def extra_of(model: nn.Module) -> Any:
    """What `load` found with the model, less the names of the classes if their head has since been replaced."""
    extra, (classes, head) = getattr(model, "excite_extra", {}), getattr(model, "excite_named_head", (None, None))
    if head is None or extra.get("classes") != classes or head in model.modules():
        return extra
    return {key: value for key, value in extra.items() if key != "classes"}


def save(model: nn.Module, path: PathLike, *, extra: dict[str, Any] | None = None) -> None:
    """Write the weights, the gates' places and options and, for a model from `create_model`, its architecture.

    Args:
        model: Any network. It may be compiled or distributed.
        path: Of a safetensors file, which is replaced atomically.
        extra: Any JSON to keep with them. `load` puts it in `model.excite_extra`.

    Example:
        >>> excite.save(excite.create_model("resnet8", "se"), "model.safetensors", extra={"note": "untrained"})
    """
    while type(model).__name__ in ("OptimizedModule", "DistributedDataParallel", "DataParallel"):
        model = next(model.children())
    architecture = getattr(model, "excite_architecture", None)
    header = {
        "architecture": architecture and _described(architecture, model),
        "sites": [dataclasses.asdict(site) for site in installing.sites_of(model)],
        "fused": any(map(is_fused, model.modules())),
        "extra": extra_of(model) if extra is None else extra,
    }
    write_tensors(path, without_records(model, model.state_dict()), header)


def load(path: PathLike | Mapping[str, Any], model: nn.Module | None = None, example: Any = None) -> nn.Module:
    """Read a model with its gates. Nothing is unpickled or imported.

    Args:
        path: A file that `save` wrote, or the folder of a run. With `model`, also any framework's state dict, or a
            safetensors file of one.
        model: A fresh instance of an architecture of your own. It gets the stored gates and weights, or stays untouched
            if they do not fit. Without it, the network is built again, on the CPU and in eval mode.
        example: An input. Only a state dict of Excite 0.1 may need one, to find its sites.

    Example:
        >>> state = excite.create_model("resnet8", "cbam", kernel_size=3).state_dict()
        >>> model = excite.load(state, excite.create_model("resnet8"))
    """
    if isinstance(path, Mapping):
        if model is None:
            raise ValueError("a state dict does not say which network it is for: pass one, as load(state_dict, model)")
        checkpoints.load_state(model, path, example)
        return model
    path = model_file(path)
    if model is not None and read_header(path) is None:
        return load(safetensors.torch.load_file(path), model, example)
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
        _check_size(path, state, lambda: [build(architecture)])
        with torch.random.fork_rng([]):
            model = build(architecture).eval()

    with installing.all_or_nothing(model):
        installing.check_sites(model, sites)
        _check_size(path, state, lambda: [installing.build(model, site, "meta") for site in sites])
        checkpoints.restore_gates(model, sites)
        load_checked(model, state, assign=is_new)
    if is_new:
        if header.get("fused"):
            fuse_gates(model, {})
        join(model)
    model.excite_extra = extra = header.get("extra", {})
    if isinstance(extra, dict) and "classes" in extra and hasattr(model, "get_classifier"):
        head: Any = model.get_classifier()  # type: ignore[operator]
        model.excite_named_head = (copy.copy(extra["classes"]), head[0] if isinstance(head, tuple) else head)  # type: ignore[assignment]
    return model


def _check_size(path: Path, state: dict[str, Tensor], described: Callable[[], list[nn.Module]]) -> None:
    """Build without memory first, as a damaged description may ask for any amount."""
    try:
        with torch.device("meta"):
            wanted = sum(p.numel() for module in described() for p in module.parameters())
    except (TypeError, RuntimeError, AssertionError, ArithmeticError) as error:
        raise ValueError(f"the description in {path} is damaged: {str(error).splitlines()[0]}") from None
    if wanted > (held := sum(tensor.numel() for tensor in state.values())):
        raise ValueError(
            f"the description in {path} is damaged: it asks for {wanted:,} weights, and there are {held:,}"
        )
