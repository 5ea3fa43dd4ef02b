"""Excite's trainer beside timm's network in a usual DataLoader loop, on noise of CIFAR-100's shape."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.layers import create_attn
from torchvision import transforms

from .._timing import Call
from ..data.sources import Source
from ..data.transforms import Transform
from ..models.backbones import Architecture, build
from ..training.loop import Trainer
from ..training.precision import autocast, precision_of
from ..training.recipes import CLASSIC
from ..training.setup import no_progress, prepare
from ..training.team import Team
from ..training.variants import Variant
from .networks import STEP_MOVES, activation_bytes
from .timing import Conditions, Contest


class _Images(torch.utils.data.Dataset):
    """As torchvision's CIFAR, with the usual transforms."""

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.images, self.labels = images, labels
        steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        self.transform = transforms.Compose([*steps, transforms.Normalize((0.5,) * 3, (0.25,) * 3)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def _usual_epoch(variant: Variant, data: _Images, device: torch.device) -> Call:
    model: Any = build(Architecture(variant.model, 100, 3, 32, small_stem=True))
    for block in [module for module in model.modules() if hasattr(module, "se")]:
        block.se = create_attn(variant.kind, getattr(block, "bn3", block.bn2).num_features)
    model.to(device)
    is_gpu = device.type == "cuda"
    workers = min(8, os.cpu_count() or 1) if is_gpu else 0  # on a CPU, workers would only take the model's cores
    loader = torch.utils.data.DataLoader(
        data, CLASSIC.batch_size, shuffle=True, num_workers=workers, pin_memory=is_gpu, persistent_workers=is_gpu
    )
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=CLASSIC.weight_decay)

    def epoch() -> None:
        for x, labels in loader:
            with autocast(device, precision_of(CLASSIC, device)):
                loss = F.cross_entropy(model(x.to(device, non_blocking=True)), labels.to(device, non_blocking=True))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

    return epoch


def trainer(conditions: Conditions) -> Iterator[Contest]:
    device = conditions.device
    variant, steps = (Variant("resnet50", "se"), 60) if device.type == "cuda" else (Variant("resnet20", "cbam"), 10)
    count, draw = steps * CLASSIC.batch_size, np.random.default_rng(0)
    images, labels = draw.integers(0, 256, (count + 1, 32, 32, 3), np.uint8), np.arange(count + 1) % 100
    splits = {"train": np.arange(count), "test": np.array([count])}
    setup = prepare(Source("noise", list(map(str, range(100))), labels, splits, images), [variant], CLASSIC)
    ours = Trainer(setup.build(variant), setup, Transform(setup.preprocessing, device), 0, Team(device))
    calls = {
        "eager": _usual_epoch(variant, _Images(images[:count], labels[:count]), device),
        "excite": lambda: ours.epoch(0, no_progress("", 0)),
    }
    batch = torch.randn(CLASSIC.batch_size, 3, 32, 32, device=device).contiguous(memory_format=torch.channels_last)
    traffic = STEP_MOVES * steps * activation_bytes(ours.model, batch, conditions)
    yield Contest(f"{variant.model} {variant.kind}", f"{count:,} images, classic recipe", calls, traffic, rounds=9)
