"""Scoring a finished run on labelled images."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import is_balanced
from ..data.reading import raise_faults
from ..data.sources import Source
from .classifier import Classifier
from .metrics import by_class, ranked, score
from .setup import Progress, no_progress
from .stored import TRAINED_ON


class Evaluation(NamedTuple):
    """A row for each image that counts."""

    indices: np.ndarray  # in the source
    labels: Tensor
    tops: list[Tensor]  # the likeliest classes, by the model and then by each of its other forms
    confidence: Tensor  # the model's, in its likeliest class
    split: str
    notes: list[str]

    def scores(self, classes: list[str]) -> dict[str, Any]:
        found = score(self.tops[0], self.labels, classes) | {
            "classes": by_class(self.tops[0][:, 0], self.labels, classes)
        }
        return found | {"split": self.split, "balanced": is_balanced(self.labels), "notes": self.notes}


def evaluate(
    classifier: Classifier,
    source: Source,
    trained_on: np.ndarray | None,
    progress: Progress = no_progress,
    forms: Sequence[Callable[[np.ndarray], Tensor]] = (),
) -> Evaluation:
    """On the source's test split or, if it has none, on the images that the model was not trained on.

    `forms` give logits for decoded images in the model's place, as its exports do.
    """
    split = next(name for name in ("test", "val", "all", "train") if name in source.splits)
    indices, label_of = source.splits[split], {name: i for i, name in enumerate(classifier.classes)}
    if unknown := sorted({source.classes[i] for i in source.labels[indices]} - set(label_of)):
        raise ValueError(
            f"the model does not know the class {unknown[0]!r}: it has {', '.join(classifier.classes[:10])}"
        )
    labels = torch.tensor([label_of.get(name, -1) for name in source.classes])[source.labels[indices]]

    advance, parts, digests, faults = progress("evaluating", len(indices)), [], [], {}
    for chunk in source.decoded(indices, classifier.preprocessing.frame):
        faults.update(chunk.faults)
        if not faults:
            logits = [form(chunk.pixels) for form in forms or [classifier.logits]]
            parts.append([logits[0].softmax(1).amax(1), *map(ranked, logits)])
            digests.append(chunk.digests)
        advance(len(chunk.pixels))
    raise_faults(faults)

    is_seen = np.isin(np.concatenate(digests), () if trained_on is None else trained_on)
    counts, notes = np.ones(len(indices), bool), list(source.notes)
    if split in ("all", "train") and is_seen.any() and not is_seen.all():
        counts = ~is_seen
        notes.append(f"Left out the {is_seen.sum():,} images that the model was trained on.")
    elif is_seen.any():
        notes.append(f"The model was trained on {is_seen.sum():,} of these images, which flatters the scores.")
    elif trained_on is None:
        notes.append(f"Without the run's {TRAINED_ON}, images that the model was trained on cannot be left out.")
    confidence, *tops = (torch.cat(column)[counts] for column in zip(*parts, strict=True))
    return Evaluation(indices[counts], labels[counts], tops, confidence, split, notes)
