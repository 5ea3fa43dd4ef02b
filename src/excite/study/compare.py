"""Running a comparison: every variant under every seed, then the results and the report."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._machine import describe_machine
from ..report.comparison import Looks, looks_of, write_report
from ..training.classifier import Classifier
from ..training.folder import claim, read_json, write_json
from ..training.run import train
from ..training.setup import Progress, Setup, no_progress
from ..training.team import Team
from ..training.variants import Variant
from .statistics import accuracy_sampling_error
from .summary import headline, summarise

MAX_SEEDS = 1000
_PHOTOS = 6


def list_variants(models: Sequence[str], attentions: Sequence[str]) -> list[Variant]:
    """Every attention on every model. The first is the baseline: the first model without attention, if listed."""
    variants = [Variant.parse(model, attention) for model in models for attention in attentions]
    if not variants:
        raise ValueError("there is nothing to compare: give --model and --attention at least one value each")
    if len(variants) == 1:
        variants.insert(0, Variant(models[0], "none"))
    variants.insert(0, variants.pop(next((i for i, v in enumerate(variants) if v.kind == "none"), 0)))
    return variants


def study_settings(setup: Setup) -> dict[str, Any]:
    return {"command": "compare", **setup.settings()}


def compare(
    setup: Setup,
    variants: list[Variant],
    seeds: int,
    out: Path,
    team: Team,
    command: str,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Train what `out` does not hold yet, and write `results.json` and `report.html`. The team shares the runs."""
    data = setup.data
    with contextlib.ExitStack() as stack:
        team.from_leader(lambda: stack.enter_context(claim(out, study_settings(setup))))
        # Seed by seed, so that an interruption or a change in the machine's load falls on all variants alike.
        jobs = [(variant, seed) for seed in range(seeds) for variant in dict.fromkeys(variants)][team.rank :: team.size]
        photos = _photos(setup)
        done, looks = {}, {}
        advance = progress("runs", len(jobs))
        for variant, seed in jobs:
            folder = out / "runs" / variant.folder / f"seed{seed}"
            done[variant, seed] = train(setup, variant, seed, folder, team.alone(), progress)
            if seed == 0 and done[variant, seed]["status"] == "finished":
                (pixels,) = data.store.batches([photos], team.device)
                looks[variant] = looks_of(Classifier(folder, team.device), pixels)
            advance()
        for other_runs, other_looks in team.gather((done, looks)):
            done |= other_runs
            looks |= other_looks

        runs = {variant: [done[variant, seed] for seed in range(seeds)] for variant in variants}
        truth = [data.classes[label] for label in data.labels[photos]]
        return team.from_leader(lambda: _conclude(setup, variants, runs, looks, truth, out, team, command))


def _photos(setup: Setup) -> torch.Tensor:
    """Test images of different classes, chosen without a look at any result."""
    data = setup.data
    order = data.test.numpy()[np.argsort(data.digests[data.test.numpy()], kind="stable")]
    firsts = np.sort(np.unique(data.labels.numpy()[order], return_index=True)[1])
    return torch.from_numpy(order[list(dict.fromkeys([*firsts[:_PHOTOS], *range(min(_PHOTOS, len(order)))]))[:_PHOTOS]])


def _conclude(
    setup: Setup,
    variants: list[Variant],
    runs: dict[Variant, list[dict[str, Any]]],
    looks: dict[Variant, Looks],
    truth: list[str],
    out: Path,
    team: Team,
    command: str,
) -> dict[str, Any]:
    data, seeds = setup.data, len(runs[variants[0]])
    labels = data.labels[data.test].numpy()
    rows = summarise(variants, runs, labels)
    path = out / "results.json"
    earlier = read_json(path)["looks"] if path.exists() else []
    current = {"seeds": seeds, "variants": [variant.folder for variant in variants]}
    history: list[Any] = earlier if current in earlier[-1:] else [*earlier, current]
    notes = list(data.notes)
    if len(history) > 1:
        steps = ", then ".join(f"{len(look['variants'])} variants with {look['seeds']} seeds" for look in history)
        notes.append(
            f"This study was extended or changed after results had been seen: {steps}. Adding seeds or variants until "
            "something wins makes a false verdict likelier than the stated 5%."
        )
    results = {
        "headline": headline(rows),
        "seeds": seeds,
        "variants": rows,
        "data": {
            "name": data.name,
            "classes": data.classes,
            "train": len(data.train),
            "test": len(data.test),
            "curves_on": "test" if torch.equal(data.watched, data.test) else "validation",
            "balanced": data.is_balanced,
            "sampling_error": accuracy_sampling_error(0.5 if rows[0]["top1"] is None else rows[0]["top1"], len(labels)),
        },
        "notes": notes,
        "looks": history,
        "settings": setup.settings(),
        "command": command,
        "machine": describe_machine(team.device),
    }
    write_json(path, results)
    predictions = [[run["predictions"] for run in runs[v] if run["status"] == "finished"] for v in variants]
    write_report(out / "report.html", results, labels, predictions, [looks.get(v) for v in variants], truth)
    return results
