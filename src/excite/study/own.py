"""`compare`: a study of a user's own model, training and score."""

import functools
import hashlib
import inspect
import json
import os
import random
import tempfile
import traceback
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .._text import digest
from .._timing import Pair, in_pairs, race
from ..layers.kinds import Kind, name_of, version_of
from ..report.comparison import write_report
from ..surgery import attach
from ..surgery.examples import arguments, undisturbed
from ..surgery.hosting.installing import attached
from ..training.folder import claim, read_json, write_json
from ..training.setup import no_progress
from ..training.team import assemble_loosely
from ..training.variants import Variant, baseline_first
from .conducting import MAX_SEEDS, Contender, Run, conduct
from .results import Study
from .scores import check_groups, design_of, outcome_of
from .summary import Design, Outcome
from .witness import Witness

_RESULT = "result.json"
_MOST_NOTES = 10  # on failed runs
_UNUSED = "run never used the gates"


def compare(
    build: Callable[[], nn.Module],
    run: Callable[[Any, int], Any],
    variants: Sequence[Kind] = ("none", "se", "cbam", "sk", "gct"),
    seeds: int = 3,
    example: Any = None,
    *,
    metric: str = "score",
    higher_is_better: bool = True,
    groups: Sequence[Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Study:
    """Tell whether attention helps on any task: train each variant under each seed, and judge the scores.

    Args:
        build: Makes a new plain model. Under one seed, all variants start from the same weights.
        run: `run(model, seed)` trains the model and returns its score: a number, or one for each test sample. With the
            latter, the intervals also cover the sampling of the test set.
        variants: `"none"`, and kinds as for `attach`; a name may have options, as in `"cbam:kernel_size=3"`. The
            baseline is `"none"` or, if that is not listed, the first. A single variant is compared with `"none"`.
        seeds: Runs of each variant. A verdict takes three.
        example: An input, as for `attach`.
        metric: The name of the score.
        higher_is_better: False for a loss or an error.
        groups: Each test sample's group, such as its patient, where samples are not independent.
        out: A folder for `results.json`, `report.html` and each finished run. A second call trains only the rest.
        settings: Any JSON that the results depend on, such as the learning rate. A folder with others is refused.
        options: For `attach`, in every variant, such as `sites="encoder"`.

    Example:
        >>> study = excite.compare(build, run, ["none", "se"], example=x, metric="Dice", out="study")  # doctest: +SKIP
        >>> study["se"].difference, study["se"].interval, study["se"].verdict  # doctest: +SKIP
    """
    if not isinstance(seeds, int) or not 1 <= seeds <= MAX_SEEDS:
        raise ValueError(f"seeds is a count from 1 to {MAX_SEEDS}, not {seeds!r}")
    if isinstance(build, nn.Module):
        raise TypeError("build is a function that makes a new model for each run, not a model")
    design = design_of(metric, higher_is_better, groups)
    with assemble_loosely() as team, tempfile.TemporaryDirectory() as scratch:
        experiment = _OwnExperiment(build, run, _choices(variants, options), example, design, settings or {})
        experiment.writes_report = out is not None
        study = conduct(experiment, seeds, Path(scratch if out is None else out), team, no_progress)
    if experiment.first_error and all(score is None for result in study.values() for score in result.scores):
        raise experiment.first_error
    return study


class _Choice(NamedTuple):
    name: str
    kind: str
    options: dict[str, Any]


def _choices(variants: Sequence[Kind], options: dict[str, Any]) -> list[_Choice]:
    given = [variants] if isinstance(variants, str) else variants
    parsed = [Variant.parse("", each) if isinstance(each, str) else Variant("", name_of(each)) for each in given]
    if not parsed:
        raise ValueError("there is nothing to compare: give at least one variant")
    return [_Choice(each.attention, each.kind, options | dict(each.options)) for each in baseline_first(parsed)]


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _digest(*parts: object) -> str:
    return digest(parts, 16)


def _fingerprint(build: Callable[[], nn.Module]) -> str:
    """Of the model's layers, and of those of its weights that do not depend on the seed, as pretrained ones."""
    models = []
    for seed in range(2):
        _seed(seed)
        models.append(build())
    if not isinstance(models[0], nn.Module):
        raise TypeError(f"build must return a torch.nn.Module, not {type(models[0]).__name__}")
    if not {p for p in models[0].parameters() if p.requires_grad}.isdisjoint(models[1].parameters()):
        raise ValueError("build returns the same weights each time, so each run would go on from the last: copy them")
    first, second = ({k: t for k, t in m.named_parameters() if not nn.parameter.is_lazy(t)} for m in models)
    fixed = hashlib.sha256()
    for key, tensor in first.items():
        if torch.equal(tensor, second[key]):
            fixed.update(tensor.detach().cpu().float().contiguous().numpy().data)
    return _digest(models[0], {key: tuple(tensor.shape) for key, tensor in first.items()}, fixed.hexdigest())


def _version_of(function: Any) -> str:
    try:
        return _digest(inspect.getsource(function))
    except (OSError, TypeError):
        return ""


class _OwnExperiment:
    writes_report = True
    first_error: Exception | None = None

    def __init__(
        self,
        build: Callable[[], nn.Module],
        run: Callable[[Any, int], Any],
        choices: list[_Choice],
        example: Any,
        design: Design,
        settings: Mapping[str, Any],
    ) -> None:
        self.build, self.run, self.example, self.design, self.version = build, run, example, design, _version_of(run)
        self.contenders = [Contender(c.name, _folder_name(c)) for c in choices]
        self.choices = dict(zip(self.contenders, choices, strict=True))
        groups = design.test_sets[0].groups
        self.settings = {f"settings[{key!r}]": value for key, value in json.loads(json.dumps(dict(settings))).items()}
        self.settings |= {"command": "excite.compare", "network": _fingerprint(build), "metric": design.metric.name}
        self.settings["higher_is_better"] = design.metric.higher_is_better
        self.settings |= {} if groups is None else {"groups": _digest(groups.tolist())}
        # Building each now raises what would otherwise stop the study hours in.
        self.parameters = {each: sum(p.numel() for p in self._model(each, 0).parameters()) for each in self.choices}
        self._shape: tuple[int, ...] | None = None  # of the scores so far

    def _model(self, contender: Contender, seed: int) -> nn.Module:
        _seed(seed)
        model, choice = self.build(), self.choices[contender]
        if choice.kind != "none":
            self.example = attach(model, choice.kind, self.example, **choice.options).example
        return model

    def _checked(self, outcome: Outcome) -> Outcome:
        check_groups(outcome, self.design)
        if outcome.scores is not None:
            if self._shape not in (None, outcome.scores.shape):
                raise ValueError(f"it gave {outcome.scores.size:,} scores, and other runs {np.prod(self._shape):,.0f}")
            self._shape = outcome.scores.shape
        return outcome

    def kept(self, run: Run, out: Path) -> Outcome | None:
        if not (path := run.folder(out) / _RESULT).exists():
            return None
        record = read_json(path, lambda found: outcome_of(found["scores"], run.seed).scores is not None)
        return self._checked(outcome_of(record.pop("scores"), run.seed)._replace(record=record))

    def carry_out(self, runs: list[Run], total: int, out: Path) -> Generator[tuple[Run, Outcome], None, None]:
        """A run that fails is not kept, so the next call tries it again."""
        for run in runs:
            try:
                outcome = self._outcome(run)
            except Exception as error:
                self.first_error = self.first_error or error
                record = {
                    "seed": run.seed,
                    "status": "failed",
                    "error": traceback.format_exception_only(error)[0].strip(),
                }
                outcome = Outcome(record, failure=f"raised {type(error).__name__}")
                warnings.warn(f"{run.contender.name}, seed {run.seed}:\n{traceback.format_exc()}", stacklevel=4)
                traceback.clear_frames(error.__traceback__)  # they hold the model, and perhaps a GPU's memory
            if outcome.scores is not None:
                with claim(run.folder(out), {**self.settings, "variant": run.contender.name, "seed": run.seed}):
                    write_json(run.folder(out) / _RESULT, {**outcome.record, "scores": outcome.scores.tolist()}, None)
            yield run, outcome

    def _outcome(self, run: Run) -> Outcome:
        model = self._model(run.contender, run.seed)
        is_gated = self.choices[run.contender].kind != "none"
        witness = Witness(list(attached(model).values())) if is_gated else None
        _seed(run.seed + MAX_SEEDS)  # whatever building has drawn, each variant's training draws the same
        outcome = self._checked(outcome_of(self.run(model, run.seed), run.seed))
        if witness and not witness.is_used:
            error = "Train and score the model that it is given, and not one that it builds or loads itself"
            warnings.warn(f"{run.contender.name}, seed {run.seed}: {_UNUSED}. {error}.", stacklevel=5)
            return Outcome({"seed": run.seed, "status": "failed", "error": error}, failure=_UNUSED)
        outcome.record.update(version=self.version, untrained_gates=bool(witness and witness.is_untrained))
        return outcome

    def costs(self, seeds: int) -> list[dict[str, float]]:
        """The time of a forward pass on the example, in turns with the baseline."""
        if self.example is None:
            return [{} for _ in self.contenders]
        baseline = self._model(self.contenders[0], 0)
        device, (args, kwargs) = next(baseline.parameters()).device, arguments(self.example)

        def timed(contender: Contender) -> dict[str, Pair]:
            other = self._model(contender, 0)
            calls = [functools.partial(model, *args, **kwargs) for model in (baseline, other)]
            with undisturbed(baseline, on_kernels=True), undisturbed(other, on_kernels=True):
                times = race(dict(enumerate(calls)), device, 0.05, 3)
            return {"inference_ms": (times[0]["ms"], times[1]["ms"])}

        found = in_pairs(self.contenders, timed)
        return [found[each] for each in self.contenders]

    def facts(self, contender: Contender, outcomes: list[Outcome]) -> dict[str, Any]:
        return {"attention": contender.name, "parameters": self.parameters[contender]}

    def conclude(self, results: dict[str, Any], outcomes: dict[Run, Outcome]) -> dict[str, Any]:
        records = {run: outcome.record for run, outcome in outcomes.items()}
        failed = [(run, record["error"]) for run, record in records.items() if "error" in record]
        notes = [f"{run.contender.name}, seed {run.seed}: {error}." for run, error in failed[:_MOST_NOTES]]
        if older := sum(record.get("version", self.version) != self.version for record in records.values()):
            notes.append(f"{older} runs are kept from another version of run. If that trained otherwise, start anew.")
        if untrained := {run.contender.name for run, record in records.items() if record.get("untrained_gates")}:
            notes.append(f"The gates of {', '.join(sorted(untrained))} ran, but their weights never changed.")
        return {"notes": notes}

    def report(self, path: Path, results: dict[str, Any], outcomes: dict[Run, Outcome]) -> None:
        if self.writes_report:
            write_report(path, results)


def _folder_name(choice: _Choice) -> str:
    start = "-".join(filter(None, [choice.kind, version_of(choice.kind)]))
    has_options = choice.options and choice.kind != "none"
    return f"{start}-{_digest(sorted(choice.options.items()))[:8]}" if has_options else start
