"""The experiment of the command line: classifying images with Excite's own trainer."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..report.classification import Guesses, heatmaps_of, sections
from ..report.comparison import write_report
from ..training.classifier import Classifier
from ..training.folder import read_json, write_json
from ..training.run import is_over, train
from ..training.setup import Progress, Setup, no_progress
from ..training.team import Team
from ..training.variants import Variant, baseline_first
from .conducting import Contender, Run
from .costs import measure_costs
from .spreading import can_spread, demand_of, on_cores, on_gpus
from .summary import Design, Metric, Outcome, TestSet
from .workers import Seat, share_out

_PHOTOS = 6
_THREADS = "threads.json"  # how many each run has, so that a study that is taken up again gives the same bits
_IN_RUN_ONLY = ("predictions", "per_class", "parameters", "flops")


def list_variants(models: Sequence[str], attentions: Sequence[str]) -> list[Variant]:
    """Every attention on every model. Each model's first is its baseline."""
    if not attentions or not models:
        raise ValueError("there is nothing to compare: give --model and --attention at least one value each")
    variants = []
    for model in dict.fromkeys(models):
        variants += baseline_first([Variant.parse(model, attention) for attention in attentions], len(set(models)) == 1)
    return variants


def study_settings(setup: Setup) -> dict[str, Any]:
    folds = setup.data.fold_count
    return {"command": "compare", **setup.settings(), **({"folds": folds} if folds > 1 else {})}


def _train(
    setup: Setup, out: Path, job: tuple[Run, Variant], device: torch.device, progress: Progress
) -> dict[str, Any]:
    run, variant = job
    return train(setup.for_seed(run.seed), variant, run.seed, run.folder(out), Team(device), progress)


class ImageExperiment:
    """Without a team, `jobs` processes share the runs; by default as many as are quickest.

    `commands` gives the study's own `command`, and the `commands` of the next step, for its results.
    """

    def __init__(
        self,
        setup: Setup,
        variants: list[Variant],
        is_balanced_metric: bool,
        team: Team,
        jobs: int | None,
        commands: Callable[[dict[str, Any]], dict[str, Any]],
        progress: Progress,
    ) -> None:
        self.setup, self.team, self.jobs, self.commands, self.progress = setup, team, jobs, commands, progress
        several = len({variant.model for variant in variants}) > 1
        self.contenders = [Contender(f"{v.model} " * several + v.attention, v.folder, v.model) for v in variants]
        self.variants = dict(zip(self.contenders, variants, strict=True))
        self.settings = study_settings(setup)
        self.tests = [setup.data.for_seed(fold).test for fold in range(setup.data.fold_count)]
        metric = Metric("balanced accuracy" if is_balanced_metric else "top-1", is_share=True)
        self.design = Design(metric, [self._test_set(test, is_balanced_metric) for test in self.tests])

    def _test_set(self, indices: torch.Tensor, is_balanced_metric: bool) -> TestSet:
        labels = self.setup.data.labels[indices].numpy()
        weights = 1 / np.bincount(labels)[labels] / len(np.unique(labels))
        return TestSet(weights if is_balanced_metric else None, self.setup.data.units[indices.numpy()])

    def _labels(self, seed: int) -> np.ndarray:
        return self.setup.data.labels[self.tests[seed % len(self.tests)]].numpy()

    def _outcome(self, run: Run, result: dict[str, Any]) -> Outcome:
        record = {key: value for key, value in result.items() if key not in _IN_RUN_ONLY}
        if result["status"] != "finished":
            return Outcome(record, failure=result["status"], detail=result)
        return Outcome(record, np.array(result["predictions"]) == self._labels(run.seed), detail=result)

    def kept(self, run: Run, out: Path) -> Outcome | None:
        job = run, self.variants[run.contender]
        is_kept = is_over(run.folder(out))
        return self._outcome(run, _train(self.setup, out, job, self.team.device, no_progress)) if is_kept else None

    def carry_out(self, runs: list[Run], total: int, out: Path) -> Generator[tuple[Run, Outcome], None, None]:
        jobs, files = [(run, self.variants[run.contender]) for run in runs], [self.setup.data.store.fileno()]
        finished = share_out(
            functools.partial(_train, self.setup, out), jobs, self._seats(total, out), files, self.progress
        )
        with contextlib.closing(finished):
            for (run, _), result in finished:
                yield run, self._outcome(run, result)

    def _seats(self, runs: int, out: Path) -> list[Seat]:
        device, note = self.team.device, out / "runs" / _THREADS
        is_first_edition = self.setup.recipe.defaults == 1  # whose runs had all the threads
        if self.team.size > 1 or not can_spread(device) or (self.jobs or is_first_edition) == 1:
            return [Seat(device, torch.get_num_threads())]
        demand = demand_of(self.setup, list(self.variants.values()), device)
        if device.type == "cuda":
            return on_gpus(demand, runs, self.jobs, device)
        threads = read_json(note, lambda found: len(range(found["threads"])))["threads"] if note.exists() else None
        seats = on_cores(demand, runs, self.jobs, threads)
        note.parent.mkdir(exist_ok=True)
        write_json(note, {"threads": seats[0].threads})
        return seats

    def costs(self, seeds: int) -> list[dict[str, float]]:
        variants = list(self.variants.values())
        advance = self.progress("timing", max(1, len(variants) - 1))
        found = measure_costs(self.setup, variants, seeds, self.team.alone(), advance)
        return [found[self.variants[each]] for each in self.contenders]

    def facts(self, contender: Contender, outcomes: list[Outcome]) -> dict[str, Any]:
        facts = {key: outcomes[0].detail[key] for key in ("parameters", "flops")}
        for key in ("top1", "top5", "balanced_accuracy"):
            values: list[Any] = [outcome.record.get(key) for outcome in outcomes]
            facts[key] = None if None in values else statistics.fmean(values)
        return {"attention": self.variants[contender].attention, **facts}

    def conclude(self, results: dict[str, Any], outcomes: dict[Run, Outcome]) -> dict[str, Any]:
        data = self.setup.data
        described = {
            "name": data.name,
            "classes": data.classes,
            "train": len(data.train),
            "test": sum(map(len, self.tests[: results["seeds"]])),
            "curves_on": "test" if torch.equal(data.watched, data.test) else "validation",
            "balanced": data.is_balanced,
        }
        has_groups = len(np.unique(data.units)) < 0.95 * len(data.units)  # and not just a few copies
        covers = "groups" if has_groups else "samples"
        return {"covers": covers, "data": described, "notes": list(data.notes), **self.commands(results)}

    def report(self, path: Path, results: dict[str, Any], outcomes: dict[Run, Outcome]) -> None:
        data, device, photos = self.setup.data, self.team.device, self._photos()
        (pixels,) = data.store.batches([photos], device)
        guesses, heatmaps = {}, {}
        for each in self.variants:
            own = [(run, o) for run, o in outcomes.items() if run.contender == each and o.scores is not None]
            if len(own) == results["seeds"]:
                parts = (
                    [self._labels(run.seed) for run, _ in own],
                    [outcome.detail["predictions"] for _, outcome in own],
                )
                guesses[each.name] = Guesses(*map(np.concatenate, parts))
            if outcomes[first := Run(each, 0)].scores is not None:
                heatmaps[each.name] = heatmaps_of(Classifier.of_run(first.folder(path.parent), device), pixels)
        truth = [data.classes[label] for label in data.labels[photos]]
        write_report(path, results, "classification.html", **sections(results, guesses, heatmaps), truth=truth)

    def _photos(self) -> torch.Tensor:
        """The first seed's test images, of different classes and chosen without a look at any result."""
        data = self.setup.data
        order = data.test.numpy()[np.argsort(data.digests[data.test.numpy()], kind="stable")]
        firsts = np.sort(np.unique(data.labels.numpy()[order], return_index=True)[1])
        chosen = dict.fromkeys([*firsts[:_PHOTOS], *range(min(_PHOTOS, len(order)))])
        return torch.from_numpy(order[list(chosen)[:_PHOTOS]])
