"""What all the runs of a command share: the data, its preprocessing and the recipe."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from ..data.dataset import Dataset, check_trainable, load_dataset
from ..data.sources import Source
from ..data.transforms import Preprocessing
from ..models.backbones import SMALL_IMAGE, check_name, cifar_depth
from .recipes import Recipe
from .variants import Variant

MAX_IMAGE_SIZE = 4096


class Task(Protocol):
    """A progress bar."""

    def __call__(self, steps: int = 1, status: str | None = None) -> None: ...


class Progress(Protocol):
    def __call__(self, label: str, total: int) -> Task: ...


def no_progress(label: str, total: int) -> Task:
    return lambda steps=1, status=None: None


@dataclass
class Setup:
    data: Dataset
    preprocessing: Preprocessing
    recipe: Recipe
    pretrained: bool

    def for_model(self, model: str) -> Preprocessing:
        """Pretrained weights bring their own normalisation."""
        if not self.pretrained:
            return self.preprocessing
        config = _config(model)
        return dataclasses.replace(self.preprocessing, mean=tuple(config.mean), std=tuple(config.std))

    def build(self, variant: Variant) -> nn.Module:
        styled = variant.styled(self.recipe.gates, self.pretrained)
        return styled.build(len(self.data.classes), self.pretrained, self.preprocessing.size)

    def settings(self) -> dict[str, Any]:
        """Everything here that a result depends on."""
        own = {"data": self.data.fingerprint, "image_size": self.preprocessing.size, "pretrained": self.pretrained}
        return own | self.recipe.settings()


def _config(model: str) -> Any:
    import timm

    return timm.get_pretrained_cfg(model)


def _sizes(source: Source, models: list[str], pretrained: bool, size: int | None) -> tuple[Preprocessing, str]:
    side = source.typical_side()
    if size is None:
        usual = SMALL_IMAGE if any(map(cifar_depth, models)) else _config(models[0]).input_size[-1]
        size = usual if pretrained else min(side, usual)
    elif not 4 <= size <= MAX_IMAGE_SIZE:
        raise ValueError(f"--image-size must be from 4 to {MAX_IMAGE_SIZE}, not {size}")
    note = f"Images of {side} pixels" if side == size else f"Images of about {side} pixels are resized to {size}"
    if pretrained:
        note += ", for the pretrained stem"
    elif size <= SMALL_IMAGE and not all(map(cifar_depth, models)):
        note += "; the network gets a small stem, with stride 1"
    if side <= SMALL_IMAGE:  # stored as they are, and enlarged on the device
        return Preprocessing(min(side, size), min(side, size), size), note + "."
    return Preprocessing(size + 2 * max(1, round(size / 14)), size, size), note + "."


def prepare(
    source: Source,
    variants: list[Variant],
    recipe: Recipe,
    pretrained: bool = False,
    image_size: int | None = None,
    scratch: Path | None = None,
    progress: Progress = no_progress,
) -> Setup:
    """Decode the data, after every check that could refuse the job."""
    models = [variant.model for variant in variants]
    for model in models:
        check_name(model, pretrained)
    check_trainable(source)
    preprocessing, note = _sizes(source, models, pretrained, image_size)
    for variant in dict.fromkeys(variants):
        variant.check(pretrained, preprocessing.size)
    data = load_dataset(source, preprocessing.resize, scratch, progress("decoding", len(source.labels)))
    data.notes.insert(0, note)
    mean, std = data.colour_statistics()
    return Setup(data, dataclasses.replace(preprocessing, mean=mean, std=std), recipe, pretrained)
