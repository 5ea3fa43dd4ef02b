"""The report of a study."""

from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from .page import INK, colour, filled, new_plot, plotting, render, shorten, svg, with_legend
from .table import Units, caveat, tables

_COSTS = {"step_ms": "measured time of a training step, ms", "inference_ms": "measured time on the example, ms"}


def write_report(path: Path, results: dict[str, Any], template: str = "comparison.html", **more: Any) -> None:
    """Another template extends this one, and gets `more`."""
    cost = next((key for key in _COSTS if key in results["variants"][0]), None)
    with plotting():
        plots = {"differences": _differences(results), "cost": cost and _cost(results, cost)}
    render(path, template, results=results, tables=tables(results), caveat=caveat(results), plots=plots, **more)


def fragment(results: dict[str, Any]) -> str:
    """For a notebook."""
    return filled("verdict.html", results=results, tables=tables(results), caveat=caveat(results))


def _differences(results: dict[str, Any]) -> Markup:
    units, named = Units.of(results), {row["name"]: row for row in results["variants"]}
    shown = [(i, row) for i, row in enumerate(results["variants"]) if row["name"] != row["baseline"]]
    shown = shown or list(enumerate(results["models"]))[1:]
    axes = new_plot(max(3.1, 1.15 + 0.35 * len(shown)))
    axes.axvline(0, color=INK, linewidth=1)
    for y, (i, row) in enumerate(shown):
        if row["difference"] is not None:
            pairs = zip(row["scores"], named[row["baseline"]]["scores"], strict=True)
            by_seed = [units.scale * (own - base) for own, base in pairs]
            axes.plot(by_seed, [y + 0.2] * len(by_seed), "|", color=colour(i), alpha=0.6)
            if row["interval"]:
                axes.plot(units.scale * np.array(row["interval"]), [y, y], color=colour(i), linewidth=2.5)
            axes.plot(units.scale * row["difference"], y, "o", color=colour(i), markersize=8)
    axes.set_yticks(range(len(shown)), [shorten(row["name"], 26) for _, row in shown])
    label = f"change in {shorten(results['metric']['name'])}" + f",{units.suffix}" * bool(units.suffix)
    axes.set(ylim=(len(shown) - 0.4, -0.6), xlabel=label)
    axes.grid(axis="x")
    return svg(axes)


def _cost(results: dict[str, Any], key: str) -> Markup:
    axes, scale, metric = new_plot(), Units.of(results).scale, results["metric"]
    for i, row in enumerate(results["variants"]):
        if row["score"] is not None:
            seeds = [scale * score for score in row["scores"]]
            axes.plot([row[key]] * len(seeds), seeds, "_", color=colour(i), alpha=0.6)
            axes.plot(row[key], scale * row["score"], "o", color=colour(i), markersize=8, label=shorten(row["name"]))
    axes.set(xlabel=_COSTS[key], ylabel=shorten(metric["name"]) + ", %" * metric["is_share"])
    axes.margins(0.12)
    return with_legend(axes)
