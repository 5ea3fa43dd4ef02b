"""Running a comparison: every variant under every seed, then the results and the report."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._machine import describe_machine
from ..report.comparison import looks_of, write_report
from ..training.classifier import Classifier
from ..training.folder import claim, read_json, write_json
from ..training.run import is_over, train
from ..training.setup import Progress, Setup, no_progress
from ..training.team import Team
from ..training.variants import Variant
from .costs import COSTS, measure_costs
from .spreading import can_spread, demand_of, on_cores, on_gpus
from .statistics import accuracy_sampling_error
from .summary import headline, summarise
from .workers import Place, share_out

MAX_SEEDS = 1000
_PHOTOS = 6
_THREADS = "threads.json"  # how many each run has, so that a study that is taken up again gives the same bits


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
    jobs: int | None = None,
) -> dict[str, Any]:
    """Train what `out` does not hold yet, and write `results.json` and `report.html`.

    A team shares the runs. Without one, `jobs` processes do; by default as many as are quickest.
    """
    with contextlib.ExitStack() as stack:
        team.from_leader(lambda: stack.enter_context(claim(out, study_settings(setup))))
        # Seed by seed, so that an interruption falls on all variants alike.
        wanted = [(variant, seed) for seed in range(seeds) for variant in dict.fromkeys(variants)]
        own, work = wanted[team.rank :: team.size], functools.partial(_run, setup, out)
        done = {run: work(run, team.device, no_progress) for run in own if is_over(_folder(out, *run))}
        if waiting := [run for run in own if run not in done]:
            places = _places(setup, variants, len(wanted), out, team, jobs)
            advance = progress("runs", len(waiting))
            finished = share_out(work, waiting, places, [setup.data.store.fileno()], progress)
            for run, result in stack.enter_context(contextlib.closing(finished)):
                done[run] = result
                advance()
        for others in team.gather(done):
            done |= others
        runs = {variant: [done[variant, seed] for seed in range(seeds)] for variant in variants}
        return team.from_leader(lambda: _conclude(setup, variants, runs, out, team.alone(), command, progress))


def _folder(out: Path, variant: Variant, seed: int) -> Path:
    return out / "runs" / variant.folder / f"seed{seed}"


def _run(setup: Setup, out: Path, run: tuple[Variant, int], device: torch.device, progress: Progress) -> dict[str, Any]:
    return train(setup, *run, _folder(out, *run), Team(device), progress)


def _places(setup: Setup, variants: list[Variant], runs: int, out: Path, team: Team, jobs: int | None) -> list[Place]:
    device, note = team.device, out / "runs" / _THREADS
    is_first_edition = setup.recipe.defaults == 1  # whose runs had all the threads
    if team.size > 1 or not can_spread(device) or (jobs or is_first_edition) == 1:
        return [Place(device, torch.get_num_threads())]
    demand = demand_of(setup, variants, device)
    if device.type == "cuda":
        return on_gpus(demand, runs, jobs, device)
    places = on_cores(demand, runs, jobs, read_json(note)["threads"] if note.exists() else None)
    note.parent.mkdir(exist_ok=True)
    write_json(note, {"threads": places[0].threads})
    return places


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
    out: Path,
    team: Team,
    command: str,
    progress: Progress,
) -> dict[str, Any]:
    data, seeds = setup.data, len(runs[variants[0]])
    labels = data.labels[data.test].numpy()
    path = out / "results.json"
    earlier: dict[str, Any] = read_json(path) if path.exists() else {"looks": []}
    current = {"seeds": seeds, "variants": [variant.folder for variant in variants]}
    is_same = current in earlier["looks"][-1:]
    history: list[Any] = earlier["looks"] if is_same else [*earlier["looks"], current]
    if is_same and all(cost in earlier["variants"][0] for cost in COSTS):
        costs = {v: {cost: row[cost] for cost in COSTS} for v, row in zip(variants, earlier["variants"], strict=True)}
    else:
        costs = measure_costs(setup, variants, seeds, team, progress("timing", max(1, len(runs) - 1)))
    rows = [row | costs[v] for v, row in zip(variants, summarise(variants, runs, labels), strict=True)]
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
    photos = _photos(setup)
    (pixels,) = data.store.batches([photos], team.device)
    looks = [
        looks_of(Classifier(_folder(out, v, 0), team.device), pixels) if runs[v][0]["status"] == "finished" else None
        for v in variants
    ]
    truth = [data.classes[label] for label in data.labels[photos]]
    write_report(out / "report.html", results, labels, predictions, looks, truth)
    return results
