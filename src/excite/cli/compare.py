import functools
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .._text import safe
from .options import Data
from .terminal import progress_bars, tell
from .training import Job, Training

if TYPE_CHECKING:
    from ..data.dataset import Splitting
    from ..training.variants import Variant
    from ..training.weights import Weights

_MAX_JOBS = 256


@dataclass(frozen=True, kw_only=True)
class Compare(Training):
    """Find out which attention helps on your data, and write a report."""

    data: Data = "digits"
    """A folder of images, a CSV table of labels, cifar10, cifar100 or digits."""
    model: tuple[str, ...] = ()
    """One or more timm models or CIFAR ResNets. By default resnet20, or convnext_atto with --pretrained."""
    attention: tuple[str, ...] = ("none", "se", "cbam", "sk", "gct")
    """Also eca or timm.coord, and options, as in cbam:kernel_size=3. The baseline is none, or else the first."""
    seeds: int | None = None
    """Runs of each variant: by default 3, or one for each fold of data without a split. More later train only those."""
    metric: Literal["top1", "balanced"] | None = None
    """What the verdict is on. By default top1, or balanced accuracy if the classes differ in size."""
    jobs: int | None = None
    """Runs at a time, on the cores or on a GPU each. By default as many as are quickest and fit in memory."""

    def variants(self, default_model: str, weights: "Weights | None") -> "list[Variant]":
        from ..study.images import list_variants

        return list_variants(self.model or [default_model], self.attention)

    def splitting(self) -> "Splitting":
        from ..data.dataset import Splitting

        return Splitting(rotates=True)

    def run(self) -> None:
        from ..report.plaintext import as_text
        from ..study.conducting import MAX_SEEDS, conduct
        from ..study.images import ImageExperiment, study_settings
        from ..study.statistics import MIN_SEEDS
        from ..training.team import assemble

        for name, count, most in (("seeds", self.seeds, MAX_SEEDS), ("jobs", self.jobs, _MAX_JOBS)):
            if count is not None and not 1 <= count <= most:
                raise ValueError(f"--{name} is a count from 1 to {most}, not {count}")
        jobs = 1 if (self.device or "").startswith("cuda:") else self.jobs  # that GPU and no other
        with assemble(self.device) as team, progress_bars(team.leads) as progress:
            job = self.job(self.data, lambda setup, _: study_settings(setup), team, progress)
            data = job.setup.data
            tell(data.notes * team.leads)
            is_balanced_metric = self.metric == "balanced" if self.metric else not data.is_balanced
            commands = functools.partial(self._commands, job, is_passed_on=True)
            experiment = ImageExperiment(job.setup, job.variants, is_balanced_metric, team, jobs, commands, progress)
            results = conduct(
                experiment, self.seeds or max(MIN_SEEDS, data.fold_count), job.out, team, progress
            ).results
        if team.leads:
            tell(results["notes"][len(data.notes) :])
            print(safe(f"Report: {job.out / 'report.html'}"), end="\n\n")
            print(as_text(results | self._commands(job, results, is_passed_on=False), has_notes=False))

    def _commands(self, job: Job, results: dict[str, Any], is_passed_on: bool) -> dict[str, Any]:
        """The study's own, and those of the next step. A report that is passed on holds no path from outside."""

        def shown(path: str | Path) -> str:
            is_cut = is_passed_on and (Path(path).is_absolute() or ".." in Path(path).parts)
            return f"./{Path(path).resolve().name}" if is_cut else "./" * str(path).startswith("-") + str(path)

        recipe, shared = job.setup.recipe, ["--weights", shown(self.weights)] if self.weights else []
        for name in ("recipe", "epochs", "image_size", "batch_size", "learning_rate", "weight_decay"):
            if getattr(self, name) is not None:
                shared += [f"--{name.replace('_', '-')}", str(getattr(self, name))]
        shared += [f"--{n.replace('_', '-')}" for n in ("pretrained", "gates_only", "no_flip") if getattr(self, n)]
        shared += ["--defaults", str(recipe.defaults), *(["--precision", recipe.precision] if recipe.precision else [])]
        gates = ["--gates", shown(self.gates)] if self.gates else []
        shared += gates
        models = dict.fromkeys(variant.model for variant in job.variants)
        study = ["excite", "compare", shown(self.data), "--model", *models, "--attention", *self.attention, *shared]
        study += ["--metric", self.metric] if self.metric else []

        steps = []
        if results["more_seeds"]:
            steps.append([*study, "--seeds", str(results["more_seeds"]), "--out", shown(job.out)])
        if chosen := next((row for row in results["variants"] if row["name"] == results["use"]), None):
            final = f"{shown(job.out.resolve() if job.out.name in ('', '..') else job.out)}-final"
            choice = ["--model", chosen["model"], "--attention", chosen["attention"]]
            steps.append(["excite", "train", shown(self.data), *choice, *shared, "--all-data", "--out", final])
            steps.append(["excite", "export", final, f"{final}.onnx", *gates])
        return {
            "command": shlex.join([*study, "--seeds", str(results["seeds"])]),
            "commands": list(map(shlex.join, steps)),
        }
