"""Scores from ranked predictions."""

from typing import Any

import torch
from torch import Tensor, nn

from .._sizes import Shape
from ..data.store import Store
from ..data.transforms import Transform
from .team import Team


def inference_batch(shape: Shape) -> int:
    return max(1, min(256, (1 << 20) // (shape[0] * shape[1])))


def ranked(logits: Tensor) -> Tensor:
    """The five likeliest classes of each image; -1 where the logits are not finite."""
    top = logits.topk(min(5, logits.size(1))).indices
    return top.masked_fill(~logits.isfinite().all(1, keepdim=True), -1)


@torch.no_grad()
def rank_images(model: nn.Module, store: Store, indices: Tensor, transform: Transform, team: Team) -> Tensor:
    """`ranked` for stored images. The team shares them out, each exactly once."""
    model.eval()
    own = indices.tensor_split(team.size)[team.rank]
    batches = own.split(inference_batch(transform.preprocessing.shape)) if len(own) else ()
    parts = [ranked(model(transform.plain(images)).float()) for images in store.batches(batches, team.device)]
    return torch.cat([part for shard in team.gather([part.cpu() for part in parts]) for part in shard])


def score(top: Tensor, labels: Tensor, classes: list[str]) -> dict[str, Any]:
    """Accuracies as fractions. `top5` is None with five classes or fewer, where it would always be 1."""
    hits = top == labels[:, None]
    counts = labels.bincount(minlength=len(classes)).tolist()
    right = labels[hits[:, 0]].bincount(minlength=len(classes)).tolist()
    per_class = {name: r / n for name, r, n in zip(classes, right, counts, strict=True) if n}
    return {
        "top1": sum(right) / len(labels),
        "top5": int(hits.sum()) / len(labels) if len(classes) > 5 else None,
        "balanced_accuracy": sum(per_class.values()) / len(per_class),
        "images": len(labels),
        "per_class": per_class,
    }


def by_class(predicted: Tensor, labels: Tensor, classes: list[str]) -> dict[str, dict[str, Any]]:
    """For each class that occurs or is predicted. A share of nothing is None."""
    counts = (
        part.bincount(minlength=len(classes)).tolist() for part in (labels, predicted, labels[predicted == labels])
    )
    return {
        name: {
            "precision": right / given if given else None,
            "recall": right / true if true else None,
            "f1": 2 * right / (true + given),
            "images": true,
            "predicted": given,
        }
        for name, true, given, right in zip(classes, *counts, strict=True)
        if true + given
    }
