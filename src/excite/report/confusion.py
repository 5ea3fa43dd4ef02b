"""A plot of which classes are taken for which."""

import numpy as np
from markupsafe import Markup

from .page import INK, new_plot, shorten, svg

_CLASSES = 20


def most_confused(labels: np.ndarray, predictions: np.ndarray, count: int) -> list[int]:
    """All classes if they can be read in a plot; otherwise those of the commonest mistakes, pair by pair."""
    if count <= _CLASSES:
        return list(range(count))
    pairs, counts = np.unique((labels * count + predictions)[predictions != labels], return_counts=True)
    worst = pairs[np.argsort(-counts, kind="stable")[: _CLASSES**2]]
    return list(dict.fromkeys([*np.stack(divmod(worst, count), 1).flatten().tolist(), *range(_CLASSES)]))[:_CLASSES]


def confusion(labels: np.ndarray, predictions: np.ndarray, classes: list[int], names: list[str]) -> Markup:
    shares = np.zeros((len(classes), len(classes)))
    for row, label in enumerate(classes):
        if (given := predictions[labels == label]).size:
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
