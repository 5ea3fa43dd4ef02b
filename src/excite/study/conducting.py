"""Running a study, for the command line and for `excite.compare`: every variant under every seed, then the verdict."""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from .._machine import describe_machine
from ..training.folder import claim, read_json, write_json
from ..training.setup import Progress
from ..training.team import Team
from .advice import advise
from .results import REPORT, RESULTS, Study
from .summary import Design, Entry, Outcome, summarise

MAX_SEEDS = 1000
COSTS = ("step_ms", "inference_ms")


class Contender(NamedTuple):
    """A variant, by its names."""

    name: str
    folder: str
    model: str = ""


class Run(NamedTuple):
    contender: Contender
    seed: int

    def folder(self, out: Path) -> Path:
        return out / "runs" / self.contender.folder / f"seed{self.seed}"


class Experiment(Protocol):
    """What a study trains and scores."""

    contenders: list[Contender]  # the first of each model is its baseline
    settings: dict[str, Any]  # a folder with others holds another study
    design: Design

    def kept(self, run: Run, out: Path) -> Outcome | None:
        """If the run has finished before."""

    def carry_out(self, runs: list[Run], total: int, out: Path) -> Generator[tuple[Run, Outcome], None, None]:
        """Train and keep these, of `total` in the study, in any order."""

    def costs(self, seeds: int) -> list[dict[str, float]]:
        """Some of `COSTS`, for each contender."""

    def facts(self, contender: Contender, outcomes: list[Outcome]) -> dict[str, Any]:
        """More for its row."""

    def conclude(self, results: dict[str, Any], outcomes: dict[Run, Outcome]) -> dict[str, Any]:
        """More for the results, with any `notes`."""

    def report(self, path: Path, results: dict[str, Any], outcomes: dict[Run, Outcome]) -> None: ...


def conduct(experiment: Experiment, seeds: int, out: Path, team: Team, progress: Progress) -> Study:
    """Train what `out` does not hold yet, and write the results and the report. A team shares the runs."""
    with contextlib.ExitStack() as stack:
        team.from_leader(lambda: stack.enter_context(claim(out, experiment.settings)))
        earlier = team.from_leader(lambda: _earlier(out / RESULTS))
        # Seed by seed, so that an interruption falls on all variants alike.
        wanted = [Run(each, seed) for seed in range(seeds) for each in dict.fromkeys(experiment.contenders)]
        own = wanted[team.rank :: team.size]
        done = {run: outcome for run in own if (outcome := experiment.kept(run, out))}
        if waiting := [run for run in own if run not in done]:
            advance = progress("runs", len(waiting))
            finished = stack.enter_context(contextlib.closing(experiment.carry_out(waiting, len(wanted), out)))
            for run, outcome in finished:
                done[run] = outcome
                advance(1, f"{len(done)}/{len(own)}  {run.contender.name}, seed {run.seed} {outcome.record['status']}")
        for others in team.gather(done):
            done |= others
        return Study(team.from_leader(lambda: _conclude(experiment, seeds, done, earlier, out, team)))


def _earlier(path: Path) -> dict[str, Any]:
    def is_whole(results: dict[str, Any]) -> bool:
        times = [row.get(cost, 1) for row in results["variants"] for cost in COSTS]
        return all(look["seeds"] and len(look["variants"]) for look in results["looks"]) and min(times) > 0

    return read_json(path, is_whole) if path.exists() else {"looks": [], "variants": []}


def _conclude(
    experiment: Experiment, seeds: int, done: dict[Run, Outcome], earlier: dict[str, Any], out: Path, team: Team
) -> dict[str, Any]:
    contenders, metric = experiment.contenders, experiment.design.metric.name
    # Each time that a user could see results is a look. Excite 0.1 knew only top-1.
    looks = [{"metric": "top-1"} | look for look in earlier["looks"]]
    look = {"metric": metric, "seeds": seeds, "variants": [each.folder for each in contenders]}
    is_same = [look] == looks[-1:]
    looks += [] if is_same else [look]
    costs = [{cost: row[cost] for cost in COSTS if cost in row} for row in earlier["variants"]]
    if not (is_same and len(costs) == len(contenders) and "inference_ms" in costs[0]):
        costs = experiment.costs(seeds)

    entries = []
    for each, cost in zip(contenders, costs, strict=True):
        outcomes = [done[Run(each, seed)] for seed in range(seeds)]
        facts = {"folder": f"runs/{each.folder}", **experiment.facts(each, outcomes), **cost}
        entries.append(Entry(each.name, outcomes, each.model, facts))
    results = summarise(entries, experiment.design)
    results |= advise(results) | {"looks": looks, "settings": experiment.settings}
    results |= {"machine": describe_machine(team.device), **experiment.conclude(results, done)}
    if len(looks) > 1:
        steps = (f"{len(each['variants'])} variants with {each['seeds']} seeds by {each['metric']}" for each in looks)
        results["notes"].append(
            f"This study was extended or changed after results had been seen: {', then '.join(steps)}. Going on until "
            "something wins makes a false verdict likelier than the stated 5%."
        )
    write_json(out / RESULTS, results)
    experiment.report(out / REPORT, results, done)
    return results
