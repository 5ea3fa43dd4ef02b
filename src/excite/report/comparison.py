"""The report of a comparison."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ..training.classifier import Classifier
from .explanation import gate_values, last_of_each_stage
from .gradcam import grad_cam
from .page import INK, colour, new_plot, plotting, render, shorten, svg
from .pictures import overlay, picture
from .table import caveat, columns

_CONFUSION_CLASSES = 20

Rows = list[dict[str, Any]]


class Looks(NamedTuple):
    """Where one model looks in the report's photos."""

    photos: list[str]
    maps: dict[str, list[str]]
    predictions: list[str]


def looks_of(classifier: Classifier, pixels: Tensor) -> Looks:
    x, photos = classifier.transform.plain(pixels), (classifier.transform.view(pixels) / 255).cpu().numpy()
    cams, logits = grad_cam(classifier.model, x)
    heat = {"Grad-CAM": cams.cpu()}
    spatial = {site: g.spatial for site, g in gate_values(classifier.model, x).items() if g.spatial is not None}
    if spatial:
        heat["last spatial gate"] = list(last_of_each_stage(spatial).values())[-1]
    maps = {name: list(map(overlay, photos, values.numpy())) for name, values in heat.items()}
    return Looks(list(map(picture, photos)), maps, [classifier.classes[i] for i in logits.argmax(1)])


def write_report(
    path: Path,
    results: dict[str, Any],
    labels: np.ndarray,
    predictions: list[list[list[int]]],
    looks: list[Looks | None],
    truth: list[str],
) -> None:
    """`predictions` is by variant, seed and test image; `looks` by variant; `truth` names the classes of its photos."""
    rows, data = results["variants"], results["data"]
    scored = [i for i, row in enumerate(rows) if row["top1"] is not None]
    best = max(scored[1:] if scored[:1] == [0] else scored, key=lambda i: rows[i]["top1"], default=0)
    with plotting():
        plots = {
            "differences": _differences(rows),
            "cost": _cost(rows),
            "accuracy": _curves(rows, "top1", 100, f"top-1 on the {data['curves_on']} set, %"),
            "loss": _curves(rows, "loss", 1, "training loss"),
        }
        shown = [i for i in dict.fromkeys((0, best)) if i in scored]
        classes = _most_confused(labels, np.array(predictions[shown[0]]), len(data["classes"])) if shown else []
        confusions = [
            (rows[i]["name"], _confusion(labels, np.array(predictions[i]), classes, data["classes"])) for i in shown
        ]
    seen = [(row["name"], look) for row, look in zip(rows, looks, strict=True) if look]
    values = {"table": columns(results), "caveat": caveat(results), "plots": plots, "confusions": confusions}
    render(path, "comparison.html", results=results, looks=seen, truth=truth, confused=len(classes), **values)


def _differences(rows: Rows) -> Markup:
    axes = new_plot(max(3.1, 0.8 + 0.35 * len(rows)))
    axes.axvline(0, color=INK, linewidth=1)
    for i, row in enumerate(rows[1:], 1):
        if row["difference"] is not None:
            by_seed = [
                100 * (own["top1"] - base["top1"]) for own, base in zip(row["runs"], rows[0]["runs"], strict=True)
            ]
            axes.plot(by_seed, [i + 0.2] * len(by_seed), "|", color=colour(i), alpha=0.6)
            if row["interval"]:
                axes.plot(100 * np.array(row["interval"]), [i, i], color=colour(i), linewidth=2.5)
            axes.plot(100 * row["difference"], i, "o", color=colour(i), markersize=8)
    axes.set_yticks(range(1, len(rows)), [shorten(row["name"], 26) for row in rows[1:]])
    axes.set(ylim=(len(rows) - 0.4, 0.4), xlabel="difference in top-1 from the baseline, points")
    axes.grid(axis="x")
    return svg(axes)


def _cost(rows: Rows) -> Markup:
    axes = new_plot()
    for i, row in enumerate(rows):
        if row["top1"] is not None:
            seeds = [100 * run["top1"] for run in row["runs"]]
            axes.plot([row["step_ms"]] * len(seeds), seeds, "_", color=colour(i), alpha=0.6)
            axes.plot(row["step_ms"], 100 * row["top1"], "o", color=colour(i), markersize=8, label=shorten(row["name"]))
    axes.set(xlabel="measured time of a training step, ms", ylabel="top-1, %")
    axes.margins(0.12)
    return _with_legend(axes)


def _curves(rows: Rows, key: str, scale: float, label: str) -> Markup:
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
    return _with_legend(axes)


def _with_legend(axes: Any) -> Markup:
    axes.grid()
    if names := axes.get_legend_handles_labels()[1]:
        across = max(1, min(5, 52 // (max(map(len, names)) + 5)))
        axes.figure.legend(loc="outside upper center", ncols=across, handlelength=1.2, columnspacing=1.2)
    return svg(axes)


def _most_confused(labels: np.ndarray, predictions: np.ndarray, count: int) -> list[int]:
    """All classes if they can be read in a plot; otherwise those of the commonest mistakes, pair by pair."""
    if count <= _CONFUSION_CLASSES:
        return list(range(count))
    pairs, counts = np.unique((labels * count + predictions)[predictions != labels], return_counts=True)
    worst = pairs[np.argsort(-counts, kind="stable")[: _CONFUSION_CLASSES**2]]
    return list(dict.fromkeys([*np.stack(divmod(worst, count), 1).flatten().tolist(), *range(_CONFUSION_CLASSES)]))[
        :_CONFUSION_CLASSES
    ]


def _confusion(labels: np.ndarray, predictions: np.ndarray, classes: list[int], names: list[str]) -> Markup:
    shares = np.zeros((len(classes), len(classes)))
    for row, label in enumerate(classes):
        if (given := predictions[:, labels == label].ravel()).size:
            shares[row] = 100 * np.bincount(given, minlength=len(names))[classes] / given.size
    axes = new_plot(4.4)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    is_roomy = len(classes) <= 10
    for (row, column), share in np.ndenumerate(shares):
        if share >= (0.5 if is_roomy else 5):
            ink = "white" if share > 55 else INK
            axes.text(column, row, f"{share:.0f}", ha="center", va="center", color=ink, size=9 if is_roomy else 6.5)
    ticks = [shorten(names[label], 14) for label in classes]
    slant = {"rotation": 55, "ha": "right", "rotation_mode": "anchor"} if max(map(len, ticks)) > 2 else {}
    axes.set_xticks(range(len(ticks)), ticks, **slant)
    axes.set_yticks(range(len(ticks)), ticks)
    axes.tick_params(length=0, labelsize=10 if is_roomy else 8)
    axes.set(xlabel="predicted", ylabel="true")
    return svg(axes)
