"""What all the runs of a command share: the data, its preprocessing and the recipe."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from .._sizes import Size, written
from ..data.dataset import Dataset, Splitting, check_trainable, load_dataset
from ..data.depth import white_for
from ..data.sources import Source
from ..data.transforms import Preprocessing
from ..models.backbones import check_name, cifar_depth
from ..surgery.examples import run
from .recipes import Recipe
from .sizing import sizing
from .variants import Variant
from .weights import Weights


class Task(Protocol):
    """A progress bar."""

    def __call__(self, steps: int = 1, status: str | None = None) -> None: ...


class Progress(Protocol):
    def __call__(self, label: str, total: int) -> Task: ...


def no_progress(label: str, total: int) -> Task:
    return lambda steps=1, status=None: None


@dataclass(frozen=True)
class Origin:
    """Where a model's weights come from: timm, a user's file, or chance."""

    pretrained: bool = False
    weights: Weights | None = None

    @property
    def is_trained(self) -> bool:
        return self.pretrained or self.weights is not None

    def build(self, variant: Variant, recipe: Recipe, classes: list[str], preprocessing: Preprocessing) -> nn.Module:
        styled = variant.styled(recipe.gates, self.is_trained)
        if self.weights:
            return self.weights.build(styled, classes, preprocessing.shape)
        return styled.build(len(classes), self.pretrained, preprocessing.size)

    def normalisation(self, model: str) -> Any:
        """What has the `mean` and `std` that trained weights expect, if they are known."""
        import timm

        if self.weights and self.weights.preprocessing:
            return self.weights.preprocessing
        return timm.get_pretrained_cfg(model) if self.is_trained and not cifar_depth(model) else None


@dataclass
class Setup:
    data: Dataset
    preprocessing: Preprocessing
    recipe: Recipe
    origin: Origin
    is_small: bool  # whether the images are, so that they are shifted and not cropped
    keeps_head: bool  # whether the classifier is trained already

    def for_model(self, model: str) -> Preprocessing:
        if (known := self.origin.normalisation(model)) is None:
            return self.preprocessing
        return dataclasses.replace(self.preprocessing, mean=tuple(known.mean), std=tuple(known.std))

    def for_seed(self, seed: int) -> "Setup":
        """With the fold that this seed holds out."""
        return self if self.data.folds is None else self.with_data(self.data.for_seed(seed))

    def with_data(self, data: Dataset) -> "Setup":
        mean, std = data.colour_statistics()
        preprocessing = dataclasses.replace(self.preprocessing, mean=mean, std=std, white=data.frame.white)
        return dataclasses.replace(self, data=data, preprocessing=preprocessing)

    def build(self, variant: Variant) -> nn.Module:
        return self.origin.build(variant, self.recipe, self.data.classes, self.preprocessing)

    def settings(self) -> dict[str, Any]:
        """Everything here that a result depends on."""
        weights = self.origin.weights
        own = {"data": self.data.fingerprint, "image_size": self.preprocessing.size}
        own |= {"pretrained": self.origin.pretrained, **({"weights": weights.digest} if weights else {})}
        return own | self.recipe.settings()


def _check_variant(variant: Variant, origin: Origin, recipe: Recipe, preprocessing: Preprocessing) -> None:
    """Raise now what would otherwise stop a study hours in."""
    doing = "cannot be built"
    try:
        model = origin.build(variant, recipe, ["one", "other"], preprocessing)
        doing = f"fails at --image-size {written(preprocessing.size)}"
        run(model, torch.zeros(1, 3, *preprocessing.shape))
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{variant.model} with {variant.attention} {doing}: {cause}") from error


def prepare(
    source: Source,
    variants: list[Variant],
    recipe: Recipe,
    origin: Origin = Origin(),
    image_size: Size | None = None,
    splitting: Splitting = Splitting(),  # noqa: B008
    scratch: Path | None = None,
    progress: Progress = no_progress,
) -> Setup:
    """Decode the data, after every check that could refuse the job."""
    models, weights, is_whole = [variant.model for variant in variants], origin.weights, recipe.reading > 1
    for variant in variants:
        check_name(variant.model, origin.pretrained)
        if weights:
            weights.check(variant)
    source = source if is_whole else source.as_first_read()
    check_trainable(source)
    if weights and weights.preprocessing and image_size is None:
        image_size = weights.preprocessing.size
    if weights and weights.known is not None:
        splitting = splitting._replace(known=weights.known)
    glances = source.glances()
    sized = sizing([glance.shape for glance in glances], models, origin.is_trained, image_size, is_whole)
    for variant in dict.fromkeys(variants):
        _check_variant(variant, origin, recipe, sized.preprocessing)

    frame = sized.preprocessing.frame
    if is_whole:
        frame = frame._replace(white=white_for(max(glance.peak for glance in glances)))
    data = load_dataset(source, frame, splitting, scratch, progress("decoding", len(source.labels)))
    data.notes.insert(0, sized.note)
    keeps_head = weights is not None and weights.keeps_head(models[0], data.classes)
    return Setup(data, sized.preprocessing, recipe, origin, sized.is_small, keeps_head).with_data(data)
