"""How to train, as typed values."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

MAX_EPOCHS = 100_000


@dataclass(frozen=True)
class Recipe:
    name: str
    epochs: int
    batch_size: int  # over all processes
    learning_rate: float
    weight_decay: float
    optimiser: Literal["sgd", "nesterov", "adamw"]
    schedule: Literal["steps", "linear"]
    label_smoothing: float = 0.0
    head_rate: float = 1.0  # how much faster the classifier learns: in fine-tuning it alone starts from nothing
    decay_all: bool = False  # biases and norms too
    flip: bool = True
    gates_only: bool = False  # train nothing but the gates and the head

    def __post_init__(self) -> None:
        if not 1 <= self.epochs <= MAX_EPOCHS:
            raise ValueError(f"--epochs must be from 1 to {MAX_EPOCHS:,}, not {self.epochs}")
        if self.batch_size < 2:
            raise ValueError(f"--batch-size must be at least 2, for BatchNorm, not {self.batch_size}")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"--learning-rate must be above 0, not {self.learning_rate}")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"--weight-decay must be 0 or more, not {self.weight_decay}")

    def rate(self, step: int, steps_per_epoch: int) -> float:
        """The learning rate at a step, counted from 0."""
        total = self.epochs * steps_per_epoch
        if self.schedule == "steps":  # epochs 60, 120 and 160 of 200, after one of warm-up
            warmup = max(1, min(steps_per_epoch, total // 10))
            factor = 0.2 ** sum(10 * step >= tenths * total for tenths in (3, 6, 8))
        else:
            warmup = max(1, total // 5)
            factor = min(1.0, (total - step) / max(1, total - warmup))
        return self.learning_rate * factor * min(1.0, (step + 1) / warmup)


CLASSIC = Recipe("classic", 200, 128, 0.1, 5e-4, "sgd", "steps", decay_all=True)
SHORT = Recipe("short", 10, 128, 0.4, 5e-4, "nesterov", "linear", label_smoothing=0.1)
FINETUNE = Recipe("finetune", 5, 32, 1e-3, 0.05, "adamw", "linear", label_smoothing=0.1, head_rate=10)
RECIPES = {recipe.name: recipe for recipe in (CLASSIC, SHORT, FINETUNE)}


def fitted(recipe: Recipe, images: int, **overrides: object) -> Recipe:
    """A recipe for this many training images, with the overrides that are not None."""
    if recipe is SHORT and images < 5000:  # or there would be too few steps
        batch = 64 if images >= 1000 else 32
        recipe = dataclasses.replace(recipe, batch_size=batch, learning_rate=recipe.learning_rate * batch / 128)
    return dataclasses.replace(recipe, **{key: value for key, value in overrides.items() if value is not None})  # type: ignore[arg-type]
