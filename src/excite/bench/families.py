"""Networks of many kinds after `attach` and `fuse`, beside the untouched network and `torch.compile`."""

import copy
import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import timm
import torch
import torchvision
from torch import Tensor, nn

from .._trees import tensors_in
from ..kernels.layout import dense
from ..surgery import attach, fuse
from ..training.precision import fastest_precision
from .networks import activation_bytes, inference, placed, training_step
from .timing import Conditions, Contest, compiled

_KINDS = ("se", "cbam", "gct")


class Family(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...] = (16, 3, 160, 160)
    library: str = "timm"  # it is left out where that is not installed


def yolo() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel  # under the AGPL, so no dependency of Excite's

    return DetectionModel("yolo11n.yaml", verbose=False)


def _unet() -> nn.Module:
    import segmentation_models_pytorch as smp

    return smp.Unet("resnet18", encoder_weights=None)


def _unet3d() -> nn.Module:
    # MONAI 1.6 marks two other classes with this, which torch 2.16 has removed.
    with mock.patch.object(torch.jit, "interface", lambda kind: kind, create=True):
        from monai.networks.nets import UNet

    return UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)


def _timm(name: str) -> Family:
    if not timm.is_model(name):
        raise ValueError(f"--families takes {', '.join(FAMILIES)} or a name of timm's, not {name!r}")
    return Family(lambda: timm.create_model(name))


FAMILIES = {
    "yolo": Family(yolo, (8, 3, 320, 320), "ultralytics"),
    "unet": Family(_unet, (4, 3, 192, 192), "segmentation_models_pytorch"),
    "unet3d": Family(_unet3d, (2, 1, 64, 64, 64), "monai"),
    "mobilenet": Family(torchvision.models.mobilenet_v2),
    "densenet": Family(torchvision.models.densenet121, (8, 3, 128, 128)),
    "regnet": _timm("regnetx_004"),
    "convnext": _timm("convnext_atto"),
    "resnet": Family(torchvision.models.resnet18),
}


def _versions(family: Family, x: Tensor, conditions: Conditions) -> dict[str, nn.Module]:
    plain = placed(family.make(), conditions, torch.channels_last if x.ndim == 4 else torch.channels_last_3d)
    models = {"plain": plain} | {kind: copy.deepcopy(plain) for kind in ("no gate", *_KINDS)}
    for kind in _KINDS:
        attach(models[kind], kind, x[:1])
    for kind in ("no gate", *_KINDS):
        fuse(models[kind], x[:1])
    return models


def _mean_squares(output: object) -> Tensor:
    """A loss for any network."""
    return torch.stack([y.float().square().mean() for y in tensors_in(output) if y.requires_grad]).sum()


def families(conditions: Conditions, names: Sequence[str] = ()) -> Iterator[Contest]:
    chosen = {name: FAMILIES.get(name) or _timm(name) for name in names or FAMILIES}
    for name, family in chosen.items():
        if not importlib.util.find_spec(family.library):
            continue
        x = dense(torch.randn(family.shape, device=conditions.device), channels_last=True)
        models = _versions(family, x, conditions)
        if conditions.compile:
            torch.compiler.reset()
            models["compiled, no gate"] = compiled(copy.deepcopy(models["plain"]))
        has_bfloat16 = fastest_precision(conditions.device) == "bfloat16"  # emulated, it takes many times as long
        for dtype in (torch.float32, torch.bfloat16)[: 1 + has_bfloat16]:
            each, precision = dataclasses.replace(conditions, dtype=dtype), str(dtype).removeprefix("torch.")
            memory = {who: activation_bytes(models[who].train(), x, each) for who in ("plain", "cbam")}
            steps = {who: training_step(model.train(), x, each, _mean_squares) for who, model in models.items()}
            yield Contest(name, f"training, {precision}", steps, memory=memory, rounds=9)
            calls = {who: inference(model.eval(), x[:1], each) for who, model in models.items()}
            yield Contest(name, f"batch 1, {precision}", calls, rounds=41)
