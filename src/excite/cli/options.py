"""What several commands share."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import Positional, arg

if TYPE_CHECKING:
    from ..training.setup import Progress, Setup
    from ..training.variants import Variant


Data = Annotated[Positional[str], arg(metavar="DATA")]
File = Annotated[Positional[Path], arg(metavar="FILE")]
Images = Annotated[Positional[tuple[Path, ...]], arg(metavar="IMAGE...")]
RunFolder = Annotated[Positional[Path], arg(metavar="RUN", help="The folder of a run, or its model.safetensors.")]


@dataclass(frozen=True, kw_only=True)
class OnDevice:
    device: str | None = None
    """Such as cpu or cuda:1. By default a GPU if there is one."""


@dataclass(frozen=True, kw_only=True)
class Training(OnDevice):
    out: Path | None = None
    """The folder to write to. By default one under runs/, named after the data and the settings."""
    pretrained: bool = False
    """Fine-tune timm's weights, with gates that start as the identity."""
    gates_only: bool = False
    """With --pretrained: train only the gates and the head."""
    recipe: Literal["short", "classic", "finetune"] | None = None
    """By default short, or finetune with --pretrained."""
    epochs: int | None = None
    """By default the recipe's: 10, 200 or 5. The schedule scales with it."""
    image_size: int | None = None
    """In pixels. By default the images' own, up to what is usual for the model."""
    batch_size: int | None = None
    """Over all processes. By default the recipe's."""
    learning_rate: float | None = None
    """At its peak. By default the recipe's."""
    weight_decay: float | None = None
    """By default the recipe's."""
    no_flip: bool = False
    """Never mirror images, as for text or road signs."""

    @property
    def default_model(self) -> str:
        return "resnet18" if self.pretrained else "resnet20"

    def setup(self, data: str, variants: "list[Variant]", progress: "Progress") -> "Setup":
        from .._machine import keep_freed_pages
        from ..data.sources import open_source
        from ..training.recipes import RECIPES, fitted
        from ..training.setup import prepare

        if self.gates_only and not self.pretrained:
            raise ValueError("--gates-only would leave a random backbone untrained: add --pretrained")
        source = open_source(data)
        names = ("epochs", "batch_size", "learning_rate", "weight_decay", "gates_only")
        overrides = {name: getattr(self, name) for name in names} | {"flip": source.may_flip and not self.no_flip}
        recipe = RECIPES[self.recipe or ("finetune" if self.pretrained else "short")]
        recipe = fitted(recipe, len(source.splits.get("train", source.labels)), **overrides)
        # The temporary folder is often kept in memory, so a large data set is decoded beside the output.
        scratch = next(folder for folder in (self.out or Path("runs")).absolute().parents if folder.is_dir())
        setup = prepare(source, variants, recipe, self.pretrained, self.image_size, scratch, progress)
        keep_freed_pages()  # each step needs the same large tensors again
        return setup

    def folder(self, setup: "Setup", settings: dict[str, Any]) -> Path:
        key = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:6]
        return self.out or Path("runs", f"{setup.data.name}-{settings['command']}-{key}")


def find_images(paths: tuple[Path, ...]) -> list[str]:
    """The files named, and the images at any depth in the folders named."""
    from ..data.folders import check_exists, images_in

    found = []
    for path in paths:
        check_exists(path)
        found += images_in(path) if path.is_dir() else [str(path)]
    if not found:
        raise ValueError(f"found no images in {paths[0]}" if paths else "give one or more images, or folders of them")
    return found
