import shlex
from dataclasses import dataclass
from pathlib import Path

from .options import Data, Training
from .terminal import print_table, progress_bars, safe, tell


@dataclass(frozen=True, kw_only=True)
class Compare(Training):
    """Find out which attention helps on your data, and write a report."""

    data: Data = "digits"
    """A folder of images, cifar10, cifar100 or digits."""
    model: tuple[str, ...] = ()
    """One or more timm models or CIFAR ResNets. By default resnet20, or resnet18 with --pretrained."""
    attention: tuple[str, ...] = ("none", "se", "cbam", "sk", "gct")
    """These or eca, each with any options, as in cbam:kernel_size=3. The baseline is none, or else the first."""
    seeds: int = 3
    """Runs of each variant. A verdict takes three; raising it later trains only the new ones."""

    def run(self) -> None:
        from ..report.table import caveat, columns
        from ..study.compare import MAX_SEEDS, compare, list_variants, study_settings
        from ..training.team import assemble

        if not 1 <= self.seeds <= MAX_SEEDS:
            raise ValueError(f"--seeds is a count from 1 to {MAX_SEEDS}, not {self.seeds}")
        variants = list_variants(self.model or [self.default_model], self.attention)
        with assemble(self.device) as team, progress_bars(team.leads) as progress:
            setup = self.setup(self.data, variants, progress)
            out = self.folder(setup, study_settings(setup))
            tell(setup.data.notes * team.leads)
            results = compare(setup, variants, self.seeds, out, team, self._command(), progress)
        if team.leads:
            tell(results["notes"][len(setup.data.notes) :])
            print_table(columns(results), left=("variant", "verdict"))
            print(f"\n{safe(results['headline'])}\n{caveat(results)}\nReport: {out / 'report.html'}")

    def _command(self) -> str:
        """For a report that will be passed on: what decides the result, and no more of the path than the folder."""
        is_plain = self.data == Path(self.data).name
        words = ["excite", "compare", self.data if is_plain else f"./{Path(self.data).resolve().name}"]
        words += ["--model", *(self.model or [self.default_model]), "--attention", *self.attention]
        for name in ("seeds", "recipe", "epochs", "image_size", "batch_size", "learning_rate", "weight_decay"):
            if getattr(self, name) is not None:
                words += [f"--{name.replace('_', '-')}", str(getattr(self, name))]
        words += [
            f"--{name.replace('_', '-')}" for name in ("pretrained", "gates_only", "no_flip") if getattr(self, name)
        ]
        return shlex.join(words)
