"""The page and the table of `excite eval`."""

from pathlib import Path
from typing import Any

import torch

from ..data.sources import Source
from ..training.classifier import Classifier
from ..training.evaluation import Evaluation
from .confusion import confusion, most_confused
from .page import plotting, render
from .pictures import picture
from .table import Columns

_MISTAKES = 24


def class_table(classes: dict[str, dict[str, Any]]) -> Columns:
    table = {"class": list(classes)}
    for heading, key in (("precision", "precision"), ("recall", "recall"), ("F1", "f1")):
        table[heading] = ["–" if row[key] is None else f"{row[key]:.2%}" for row in classes.values()]
    return table | {key: [f"{row[key]:,}" for row in classes.values()] for key in ("images", "predicted")}


def write_page(path: Path, evaluation: Evaluation, classifier: Classifier, source: Source, summary: str) -> None:
    names, labels, predicted = classifier.classes, evaluation.labels, evaluation.tops[0][:, 0]
    wrong = torch.nonzero(predicted != labels).flatten()
    worst = wrong[evaluation.confidence[wrong].argsort(descending=True, stable=True)[:_MISTAKES]].tolist()
    chunks = source.decoded(evaluation.indices[worst], classifier.preprocessing.frame)
    photos = (photo for chunk in chunks for photo in classifier.transform.view(torch.from_numpy(chunk.pixels)))
    mistakes = [
        {
            "photo": picture(photo.numpy() / 255),
            "name": source.describe(evaluation.indices[i]),
            "label": names[labels[i]],
            "predicted": names[predicted[i]],
            "confidence": float(evaluation.confidence[i]),
        }
        for i, photo in zip(worst, photos, strict=True)
    ]
    shown = most_confused(labels.numpy(), predicted.numpy(), len(names))
    with plotting():
        plot = confusion(labels.numpy(), predicted.numpy(), shown, names)
    values = {"name": source.name, "summary": summary, "notes": evaluation.notes, "is_partial": len(shown) < len(names)}
    table = class_table(evaluation.scores(names)["classes"])
    render(path, "evaluation.html", plot=plot, mistakes=mistakes, table=table, **values)
