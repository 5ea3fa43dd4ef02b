import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .options import Data
from .terminal import print_table, progress_bars, safe, tell
from .training import Job, Training

if TYPE_CHECKING:
    from ..training.variants import Variant

_MAX_JOBS = 256


@dataclass(frozen=True, kw_only=True)
class Compare(Training):
    """Find out which attention helps on your data, and write a report."""

    data: Data = "digits"
    """A folder of images, cifar10, cifar100 or digits."""
    model: tuple[str, ...] = ()
    """One or more timm models or CIFAR ResNets. By default resnet20, or convnext_atto with --pretrained."""
    attention: tuple[str, ...] = ("none", "se", "cbam", "sk", "gct")
    """These or eca, each with any options, as in cbam:kernel_size=3. The baseline is none, or else the first."""
    seeds: int = 3
    """Runs of each variant. A verdict takes three; raising it later trains only the new ones."""
    jobs: int | None = None
    """Runs at a time, on the cores or on a GPU each. By default as many as are quickest and fit in memory."""

    def variants(self, default_model: str) -> "list[Variant]":
        from ..study.compare import list_variants

        return list_variants(self.model or [default_model], self.attention)

    def run(self) -> None:
        from ..report.table import caveat, columns
        from ..study.compare import MAX_SEEDS, compare, study_settings
        from ..training.team import assemble

        if not 1 <= self.seeds <= MAX_SEEDS:
            raise ValueError(f"--seeds is a count from 1 to {MAX_SEEDS}, not {self.seeds}")
        if self.jobs is not None and not 1 <= self.jobs <= _MAX_JOBS:
            raise ValueError(f"--jobs is a count from 1 to {_MAX_JOBS}, not {self.jobs}")
        jobs = 1 if (self.device or "").startswith("cuda:") else self.jobs  # that GPU and no other
        with assemble(self.device) as team, progress_bars(team.leads) as progress:
            job = self.job(self.data, lambda setup, _: study_settings(setup), team, progress)
            setup, out = job.setup, job.out
            tell(setup.data.notes * team.leads)
            results = compare(setup, job.variants, self.seeds, out, team, self._command(job), progress, jobs)
        if team.leads:
            tell(results["notes"][len(setup.data.notes) :])
            print_table(columns(results), left=("variant", "verdict"))
            print(f"\n{safe(results['headline'])}\n{caveat(results)}\nReport: {out / 'report.html'}")

    def _command(self, job: Job) -> str:
        """For a report that will be passed on: what decides the result, and no more of the path than the folder."""
        is_plain = self.data == Path(self.data).name
        words = ["excite", "compare", self.data if is_plain else f"./{Path(self.data).resolve().name}"]
        words += ["--model", *(self.model or [job.variants[0].model]), "--attention", *self.attention]
        for name in ("seeds", "recipe", "epochs", "image_size", "batch_size", "learning_rate", "weight_decay"):
            if getattr(self, name) is not None:
                words += [f"--{name.replace('_', '-')}", str(getattr(self, name))]
        words += [
            f"--{name.replace('_', '-')}" for name in ("pretrained", "gates_only", "no_flip") if getattr(self, name)
        ]
        recipe = job.setup.recipe
        words += ["--defaults", str(recipe.defaults), *(["--precision", recipe.precision] if recipe.precision else [])]
        return shlex.join(words)
