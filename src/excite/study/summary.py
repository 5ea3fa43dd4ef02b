"""From the runs of a comparison to its rows and their verdicts."""

import dataclasses
import statistics
from typing import Any

import numpy as np

from ..training.variants import Variant
from .statistics import MIN_SEEDS, Contrast, contrasts, difference_sampling_error

Run = dict[str, Any]

_IN_RUN_ONLY = ("predictions", "per_class", "parameters", "flops")


def summarise(variants: list[Variant], runs: dict[Variant, list[Run]], labels: np.ndarray) -> list[dict[str, Any]]:
    """One row for each variant, the baseline first. A variant with a diverged run gets no mean and no verdict."""
    baseline = variants[0]
    # A variant that is listed twice enters once, or its copy would shrink the pooled variance.
    whole = [v for v in dict.fromkeys(variants) if all(run["status"] == "finished" for run in runs[v])]
    found: dict[Variant, Contrast] = {}
    if baseline in whole:
        table = np.array([[run["top1"] for run in runs[v]] for v in whole]).T
        found = {baseline: Contrast(0.0), **dict(zip(whole[1:], contrasts(table, 1 / len(labels)), strict=True))}

    def hits(variant: Variant) -> np.ndarray:
        return np.array([run["predictions"] for run in runs[variant]]) == labels

    several = len({variant.model for variant in variants}) > 1
    rows = []
    for i, variant in enumerate(variants):
        own, contrast = runs[variant], found.get(variant)
        row = {"name": f"{variant.model} {variant.attention}" if several else variant.attention}
        row |= {"model": variant.model, "attention": variant.attention, "folder": f"runs/{variant.folder}"}
        row |= {key: own[0][key] for key in ("parameters", "flops")}
        means = {key: _mean(own, key) if variant in whole else None for key in ("top1", "top5", "balanced_accuracy")}
        nothing = dict.fromkeys(field.name for field in dataclasses.fields(Contrast))
        sampling = (
            difference_sampling_error(hits(variant), hits(baseline)) if contrast and variant != baseline else None
        )
        rows.append({
            **row,
            **means,
            **(dataclasses.asdict(contrast) if contrast else nothing),
            "sampling_error": sampling,
            "explanation": "baseline" if i == 0 and contrast else _explain(own, contrast, variant == baseline),
            "runs": [{key: value for key, value in run.items() if key not in _IN_RUN_ONLY} for run in own],
        })  # fmt: skip
    return rows


def _mean(runs: list[Run], key: str) -> float | None:
    return None if runs[0][key] is None else statistics.fmean(run[key] for run in runs)


def _explain(runs: list[Run], contrast: Contrast | None, is_baseline: bool) -> str:
    if diverged := sum(run["status"] == "diverged" for run in runs):
        return f"no verdict: diverged in {diverged} of {len(runs)} runs"
    if contrast is None:
        return "no verdict: the baseline diverged"
    if is_baseline:
        return "no verdict: this is the baseline again"
    if len(runs) < MIN_SEEDS:
        return f"no verdict: it takes {MIN_SEEDS} seeds"
    return contrast.verdict or "no verdict: the differences do not vary from seed to seed"


def headline(rows: list[dict[str, Any]]) -> str:
    """The outcome in a sentence or two."""
    baseline, others = rows[0], rows[1:]
    against = "the plain network" if baseline["name"] == "none" else baseline["name"]
    sentences = []
    for verdict in ("better", "worse"):
        if found := [
            f"{row['name']} ({100 * row['difference']:+.2f} points)" for row in others if row["verdict"] == verdict
        ]:
            sentences.append(f"{verdict.capitalize()} than {against}: {', '.join(found)}.")
    if level := [row for row in others if row["verdict"] == "no detectable difference"]:
        sentences.append(
            f"No detectable difference from {against}: {', '.join(row['name'] for row in level)}. These seeds would "
            f"detect a gain of {100 * level[0]['detectable']:.2f} points four times in five."
        )
    for reason in dict.fromkeys(row["explanation"] for row in rows if row["explanation"].startswith("no verdict")):
        names = ", ".join(row["name"] for row in rows if row["explanation"] == reason)
        sentences.append(f"No verdict for {names}: {reason.removeprefix('no verdict: ')}.")
    return " ".join(sentences)
