"""How to train, as typed values."""

import dataclasses
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

MAX_EPOCHS = 100_000

Precision = Literal["float32", "bfloat16", "float16"]
GateStyle = Literal["paper", "tuned"]  # as published, or wider and from the identity


@dataclass(frozen=True)
class Recipe:
    name: str
    epochs: int
    batch_size: int  # over all processes
    learning_rate: float
    weight_decay: float
    optimiser: Literal["sgd", "nesterov", "adamw", "muon"]
    schedule: Literal["steps", "linear"]
    label_smoothing: float = 0.0
    head_rate: float = 1.0  # how much faster the classifier learns: in fine-tuning it alone starts from nothing
    decay_all: bool = False  # biases and norms too
    flip: bool = True
    gates_only: bool = False  # train nothing but the gates and the head

    # A job's settings hold these only where they differ from the values here, which are those of the first edition.
    defaults: int = 1  # the edition
    muon_rate: float = 0.0  # Muon's rate, over the learning rate
    norm_rate: float = 1.0  # how much faster the scales and biases of BatchNorms learn
    gate_rate: float = 1.0  # and the gates
    shift: float = 1 / 8  # how far small images are moved, as a fraction of their side
    opens_branches: bool = False  # start the residual branches above the zero that timm gives them
    zero_head: bool = False  # so that a random head's errors do not wear pretrained features down
    relative_rates: bool = False  # a layer's rate follows the size of its weights, which differs tenfold among models
    unnormalised_rate: float = 1.0  # how fast a network without BatchNorm learns
    gates: GateStyle = "paper"
    refresh: bool = False  # take BatchNorm's statistics anew from the finished weights
    reading: int = 1  # 1 takes central squares and splits by identical files; 2 takes whole pictures, groups and folds
    precision: Precision | None = None  # None is bfloat16 on a GPU that has it, and otherwise float32

    def __post_init__(self) -> None:
        if not 1 <= self.epochs <= MAX_EPOCHS:
            raise ValueError(f"--epochs must be from 1 to {MAX_EPOCHS:,}, not {self.epochs}")
        if self.batch_size < 2:
            raise ValueError(f"--batch-size must be at least 2, for BatchNorm, not {self.batch_size}")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"--learning-rate must be above 0, not {self.learning_rate}")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"--weight-decay must be 0 or more, not {self.weight_decay}")

    def settings(self) -> dict[str, Any]:
        fields = {field.name: field for field in dataclasses.fields(self)}
        optional = list(fields)[list(fields).index("defaults") :]
        return {
            "recipe" if key == "name" else key: value
            for key, value in dataclasses.asdict(self).items()
            if key not in optional or value != fields[key].default
        }

    def rate(self, step: int, steps_per_epoch: int, warms_up: bool = True) -> float:
        """The learning rate at a step, counted from 0."""
        total = self.epochs * steps_per_epoch
        if not warms_up:
            return self.learning_rate * (total - step) / total
        if self.schedule == "steps":  # epochs 60, 120 and 160 of 200, after one of warm-up
            warmup = max(1, min(steps_per_epoch, total // 10))
            factor = 0.2 ** sum(10 * step >= tenths * total for tenths in (3, 6, 8))
        else:
            warmup = max(1, total // 5)
            factor = min(1.0, (total - step) / max(1, total - warmup))
        return self.learning_rate * factor * min(1.0, (step + 1) / warmup)


_FIRST = (
    Recipe("classic", 200, 128, 0.1, 5e-4, "sgd", "steps", decay_all=True),
    Recipe("short", 10, 128, 0.4, 5e-4, "nesterov", "linear", label_smoothing=0.1),
    Recipe("finetune", 5, 32, 1e-3, 0.05, "adamw", "linear", label_smoothing=0.1, head_rate=10),
)
CLASSIC, _SHORT, _FINETUNE = (replace(recipe, defaults=2, refresh=True, reading=2) for recipe in _FIRST)
SHORT = replace(_SHORT, epochs=5, optimiser="muon", muon_rate=0.15, norm_rate=4, opens_branches=True, gates="tuned")
FINETUNE = replace(_FINETUNE, zero_head=True, relative_rates=True, unnormalised_rate=0.25, gates="tuned")

# By edition. A job goes on with the one that it began with, so an edition never changes once it is released.
RECIPES = {
    edition: {recipe.name: recipe for recipe in recipes}
    for edition, recipes in ((1, _FIRST), (2, (CLASSIC, SHORT, FINETUNE)))
}


def fitted(recipe: Recipe, images: int, **overrides: Any) -> Recipe:
    """A recipe for this many training images, with the overrides that are not None."""
    if recipe.name == "short" and images < 5000:  # or there would be too few steps
        batch = 64 if images >= 1000 else 32
        # Muon's steps do not grow with the gradient's noise, so its rate stays.
        rates = {"learning_rate": recipe.learning_rate * batch / 128, "muon_rate": recipe.muon_rate * 128 / batch}
        recipe = replace(recipe, epochs=10, batch_size=batch, **rates)  # type: ignore[arg-type]
    recipe = replace(recipe, **{key: value for key, value in overrides.items() if value is not None})
    if recipe.optimiser == "muon":  # a short run has no time to learn the images by heart, and shifts only slow it
        recipe = replace(recipe, shift=min(1 / 8, recipe.epochs / 160))
    return recipe
