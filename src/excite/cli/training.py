"""What `train` and `compare` share: their options, and the job and folder that follow from them."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .options import OnDevice

if TYPE_CHECKING:
    from ..data.dataset import Splitting
    from ..data.sources import Source
    from ..training.recipes import Recipe
    from ..training.setup import Progress, Setup
    from ..training.team import Team
    from ..training.variants import Variant
    from ..training.weights import Weights

_LATEST = 2
_PRETRAINED_MODELS = {1: "resnet18", 2: "convnext_atto.d2_in1k"}  # by edition of the defaults
_RUNS = Path("runs")


@dataclass(frozen=True)
class Job:
    setup: "Setup"
    variants: "list[Variant]"
    out: Path


@dataclass(frozen=True, kw_only=True)
class Training(OnDevice):
    out: Path | None = None
    """The folder to write to. By default one under runs/, named after the data and the settings."""
    pretrained: bool = False
    """Fine-tune timm's weights, with gates that start as the identity."""
    weights: Path | None = None
    """Fine-tune your own: a run, a model file, or a plain checkpoint of --model. It gets a new head if need be."""
    gates_only: bool = False
    """With --pretrained or --weights: train only the gates and the head."""
    recipe: Literal["short", "classic", "finetune"] | None = None
    """By default short, or finetune with --pretrained or --weights."""
    epochs: int | None = None
    """By default the recipe's: 5 (10 below 5,000 images), 200 or 5. The schedule scales with it."""
    image_size: str | None = None
    """Such as 224, or 32x128 for a height and a width. By default the images' own, up to the model's usual size."""
    batch_size: int | None = None
    """Over all processes. By default the recipe's."""
    learning_rate: float | None = None
    """At its peak. By default the recipe's."""
    weight_decay: float | None = None
    """By default the recipe's."""
    no_flip: bool = False
    """Never mirror images, as for text or road signs."""

    precision: Literal["float32", "bfloat16", "float16"] | None = None
    """Of the arithmetic in training. By default the fastest for this device and model."""
    defaults: Literal[1, 2] | None = None
    """The edition of the defaults: 1 is that of Excite 0.1. By default the one that the job began with, or else 2."""

    def variants(self, default_model: str, weights: "Weights | None") -> "list[Variant]":
        raise NotImplementedError

    def splitting(self) -> "Splitting":
        raise NotImplementedError

    def job(
        self, data: str, settings_of: "Callable[[Setup, list[Variant]], dict[str, Any]]", team: "Team", bars: "Progress"
    ) -> Job:
        """Decode the data. A job that has run before goes on with its own defaults and precision."""
        from .._machine import keep_freed_pages
        from ..data.sources import open_source
        from ..training.folder import stored_settings
        from ..training.precision import check_precision, fastest_precision
        from ..training.setup import Origin, prepare
        from ..training.variants import Variant
        from ..training.weights import Weights

        if self.pretrained and self.weights:
            raise ValueError("choose one of --pretrained and --weights")
        origin, size = Origin(self.pretrained, Weights(self.weights) if self.weights else None), self._size()
        if self.gates_only and not origin.is_trained:
            raise ValueError("--gates-only would leave a random backbone untrained: add --pretrained or --weights")
        self._variants(_LATEST, origin.weights)  # a mistake in them is told before a large folder is listed
        source = open_source(data)
        # The temporary folder is often kept in memory, so a large data set is decoded beside the output.
        scratch = next(folder for folder in (self.out or _RUNS).absolute().parents if folder.is_dir())

        def prepared(edition: int, stored: dict[str, Any] | None = None) -> Job:
            variants, recipe = self._variants(edition, origin.weights), self._recipe(source, edition, stored)
            check_precision(recipe.precision, team.device)
            setup = prepare(source, variants, recipe, origin, size, self.splitting(), scratch, bars)
            if edition > 1 and recipe.precision is None:
                plain = (setup.build(Variant(name, "none")) for name in {variant.model for variant in variants})
                setup.recipe = replace(
                    recipe, precision=team.from_leader(lambda: fastest_precision(team.device, plain))
                )
            keep_freed_pages()  # each step needs the same large tensors again
            settings = settings_of(setup, variants)
            key = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:6]
            return Job(setup, variants, self.out or _RUNS / f"{source.name}-{settings['command']}-{key}")

        if stored := team.from_leader(lambda: self.out and stored_settings(self.out)):
            return prepared(self.defaults or stored.get("defaults", 1), stored)
        if not (self.out or self.defaults) and team.from_leader(lambda: self._may_be_older(source)):
            older = prepared(1)
            if team.from_leader(older.out.exists):
                older.setup.data.notes.append(f"This job began with --defaults 1. --defaults {_LATEST} starts anew.")
                return older
        return prepared(self.defaults or _LATEST)

    def _size(self) -> tuple[int, int] | None:
        if self.image_size is None:
            return None
        if not (match := re.fullmatch(r"([1-9]\d{0,9})(?:[x×X]([1-9]\d{0,9}))?", self.image_size)):
            raise ValueError(f"--image-size takes 4 to 4096 pixels, as in 224 or 32x128, not {self.image_size!r}")
        return int(match[1]), int(match[2] or match[1])

    def _variants(self, edition: int, weights: "Weights | None") -> "list[Variant]":
        if edition not in _PRETRAINED_MODELS:
            raise ValueError(f"{self.out} holds a job with --defaults {edition}: upgrade Excite")
        if weights and not weights.model and not getattr(self, "model", None):
            raise ValueError(f"{self.weights} does not say which model it is for: add --model")
        default = _PRETRAINED_MODELS[edition] if self.pretrained else "resnet20"
        return self.variants((weights and weights.model) or default, weights)

    def _recipe(self, source: "Source", edition: int, stored: dict[str, Any] | None) -> "Recipe":
        from ..training.recipes import RECIPES, fitted

        names = ("epochs", "batch_size", "learning_rate", "weight_decay", "gates_only")
        overrides = {name: getattr(self, name) for name in names}
        overrides |= {"flip": source.may_flip and not self.no_flip, "precision": self.precision}
        if stored:
            overrides["precision"] = self.precision or stored.get("precision")
            overrides |= {name: stored.get(name, 1) for name in ("reading", "unnormalised_rate")}
        recipe = RECIPES[edition][self.recipe or ("finetune" if self.pretrained or self.weights else "short")]
        return fitted(recipe, len(source.splits.get("train", source.labels)), **overrides)

    def _may_be_older(self, source: "Source") -> bool:
        """Whether `runs` holds a job of the first edition with this recipe. Only decoding tells if it is this job."""
        from ..training.folder import stored_settings

        wanted, start = self._recipe(source, 1, None).settings(), f"{source.name}-{type(self).__name__.lower()}-"
        found = [stored_settings(folder) or {} for folder in _RUNS.glob("*") if folder.name.startswith(start)]
        return any("defaults" not in stored and wanted.items() <= stored.items() for stored in found)
