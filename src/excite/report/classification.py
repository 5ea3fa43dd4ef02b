"""What the report of a study has for classifiers: curves, confusions, and where the models look."""

from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ..training.classifier import Classifier
from .confusion import confusion, most_confused
from .explanation import gate_values, last_of_each_stage
from .gradcam import grad_cam
from .page import colour, new_plot, plotting, shorten, with_legend
from .pictures import is_flat, overlay, picture
from .table import Row


class Guesses(NamedTuple):
    """Of one variant, on the test images of all its runs."""

    labels: np.ndarray
    predictions: np.ndarray


class Heatmaps(NamedTuple):
    """Where one model looks in the report's photos."""

    photos: list[str]
    maps: dict[str, list[str]]
    predictions: list[str]


def heatmaps_of(classifier: Classifier, pixels: Tensor) -> Heatmaps:
    x, photos = classifier.transform.plain(pixels), (classifier.transform.view(pixels) / 255).cpu().numpy()
    cams, logits = grad_cam(classifier.model, x)
    heat = {"Grad-CAM": cams.cpu()}
    spatial = {site: g.spatial for site, g in gate_values(classifier.model, x).items() if g.spatial is not None}
    if spatial:
        last = list(last_of_each_stage(spatial).values())[-1]
        heat["last spatial gate" + ", which is flat" * all(map(is_flat, last.numpy()))] = last
    maps = {name: list(map(overlay, photos, values.numpy())) for name, values in heat.items()}
    return Heatmaps(list(map(picture, photos)), maps, [classifier.classes[i] for i in logits.argmax(1)])


def sections(results: dict[str, Any], guesses: dict[str, Guesses], heatmaps: dict[str, Heatmaps]) -> dict[str, Any]:
    """For the template. The dictionaries go by the names of the variants that have finished."""
    rows, names = results["variants"], results["data"]["classes"]
    best = max((row for row in rows[1:] if row["name"] in guesses), key=lambda row: row["score"], default=rows[0])
    shown = {row["name"]: guesses[row["name"]] for row in (rows[0], best) if row["name"] in guesses}
    classes = most_confused(*next(iter(shown.values())), len(names)) if shown else []
    with plotting():
        return {
            "accuracy": _curves(rows, "top1", 100, f"top-1 on the {results['data']['curves_on']} set, %"),
            "loss": _curves(rows, "loss", 1, "training loss"),
            "confusions": [(name, confusion(*own, classes, names)) for name, own in shown.items()],
            "confused": len(classes),
            "heatmaps": list(heatmaps.items()),
        }


def _curves(rows: list[Row], key: str, scale: float, label: str) -> Markup:
    axes = new_plot()
    for i, row in enumerate(rows):
        if row["top1"] is not None:
            values = scale * np.array([[epoch[key] for epoch in run["history"]] for run in row["runs"]])
            epochs = np.arange(1, values.shape[1] + 1)
            axes.fill_between(epochs, values.min(0), values.max(0), color=colour(i), alpha=0.13, linewidth=0)
            axes.plot(
                epochs, values.mean(0), color=colour(i), marker="." * (len(epochs) < 15), label=shorten(row["name"])
            )
    axes.set(xlabel="epoch", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return with_legend(axes)
