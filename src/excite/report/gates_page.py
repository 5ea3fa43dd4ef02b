"""The page of an `Explanation`."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from .explanation import ZOOMS, Explanation
from .page import INK, colour, filled, new_plot, plotting, render, shorten, svg
from .pictures import is_flat, overlay, picture

_PHOTOS, _CLASSES = 24, 12


def write_page(folder: Path, explanation: Explanation) -> Path:
    render(folder / "explain.html", "gates.html", **_values(explanation))
    return folder / "explain.html"


def page_of(explanation: Explanation) -> str:
    return filled("gates.html", **_values(explanation))


def _range(gate: Tensor) -> str:
    return f"flat, at {gate.mean():.2f}" if is_flat(gate.numpy()) else f"{gate.min():.2f} to {gate.max():.2f}"


def _values(e: Explanation) -> dict[str, Any]:
    heat = ({} if e.grad_cam is None else {"Grad-CAM": e.grad_cam}) | e.spatial
    shown = np.unique(np.linspace(0, len(e.photos) - 1, min(_PHOTOS, len(e.photos))).round().astype(int))
    photos = [
        {
            "name": e.names[i],
            "prediction": e.predictions[i] if e.predictions else "",
            "photo": picture(e.photos[i].numpy()),
            "maps": [(name, overlay(e.photos[i].numpy(), m[i].numpy()), _range(m[i])) for name, m in heat.items()],
        }
        for i in shown
    ]
    with plotting():
        plots = {
            "channel": [_channel_gates(site, gates, e.groups) for site, gates in e.channel.items()],
            "kernels": _kernels(e.wide_share) if e.wide_share else [],
            "gamma": [_gamma(e.gamma)] if e.gamma else [],
        }
    return {"photos": photos, "count": len(e.photos), "spatial": bool(e.spatial), "plots": plots}


def _channel_gates(site: str, gates: Tensor, groups: list[str]) -> Markup:
    if is_flat(gates.numpy()):
        return Markup("<p>{}: the gates are {} for every channel and input.</p>").format(site, _range(gates))
    values, names = gates.numpy(), sorted(name for name, _ in Counter(groups).most_common(_CLASSES))
    means = np.stack([values[np.array(groups) == name].mean(0) for name in names])
    axes = new_plot(1.3 + 0.24 * max(len(names), 3))
    image = axes.imshow(means[:, np.argsort(values.mean(0))], aspect="auto", cmap="viridis", interpolation="none")
    axes.set_yticks(range(len(names)), [shorten(name, 14) for name in names])
    axes.set(title=shorten(site, 40), xlabel="channels, sorted by their mean gate", xticks=[])
    axes.figure.colorbar(image, label="gate")
    return svg(axes)


def _kernels(shares: dict[str, Tensor]) -> list[Markup]:
    values = 100 * np.stack([share.numpy() for share in shares.values()])
    depth = np.arange(1, len(values) + 1)
    level, change = new_plot(), new_plot()
    level.plot(depth, values[:, 0], "o-", color=colour(1))
    level.set(ylabel="weight on the widest kernel, %")
    for i, zoom in enumerate(ZOOMS[1:], 1):
        change.plot(depth, values[:, i] - values[:, 0], "o-", color=colour(i + 1), label=f"enlarged {zoom:g}×")
    change.axhline(0, color=INK, linewidth=1)
    change.set(ylabel="change in that weight, points")
    change.legend()
    for axes in (level, change):
        axes.set(xlabel="SK unit, from shallow to deep")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid()
    return [svg(level), svg(change)]


def _gamma(gamma: dict[str, Tensor]) -> Markup:
    low, middle, high = np.array([np.percentile(values.numpy(), (25, 50, 75)) for values in gamma.values()]).T
    depth = np.arange(1, len(gamma) + 1)
    axes = new_plot()
    axes.axhline(0, color=INK, linewidth=1)
    axes.fill_between(depth, low, high, color=colour(1), alpha=0.18, linewidth=0)
    axes.plot(depth, middle, ".-", color=colour(1))
    axes.set(xlabel="GCT layer, from shallow to deep", ylabel="← cooperation    γ    competition →")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid()
    return svg(axes)
