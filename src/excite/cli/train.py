from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._text import safe
from .options import Data
from .terminal import describe_scores, progress_bars, tell
from .training import Training

if TYPE_CHECKING:
    from ..data.dataset import Splitting
    from ..training.variants import Variant
    from ..training.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Train(Training):
    """Train one model. After an interruption, the same command goes on."""

    data: Data
    """A folder of images, a CSV table of labels, cifar10, cifar100 or digits."""
    model: str | None = None
    """A timm model or a CIFAR ResNet. By default resnet20, or convnext_atto with --pretrained."""
    attention: str | None = None
    """none, se, cbam, sk, gct, eca or such as timm.coord, with any options. By default se, or that of --weights."""
    all_data: bool = False
    """Train on every image, of every split. None is left to score."""
    seed: int = 0
    """Of the initial weights, the order of the data and the augmentation."""

    def variants(self, default_model: str, weights: "Weights | None") -> "list[Variant]":
        from ..training.variants import Variant

        default = (weights.kind or "none") if weights else "se"
        return [Variant.parse(self.model or default_model, self.attention or default)]

    def splitting(self) -> "Splitting":
        from ..data.dataset import Splitting

        return Splitting(holds_out=not self.all_data)

    def run(self) -> None:
        from ..training.run import run_settings, train
        from ..training.team import assemble

        if not 0 <= self.seed < 2**63:
            raise ValueError(f"--seed must be from 0 to 2**63 - 1, not {self.seed}")
        with assemble(self.device) as team, progress_bars(team.leads) as progress:
            job = self.job(self.data, lambda setup, own: run_settings(setup, own[0], self.seed, team), team, progress)
            setup, (variant,), out = job.setup, job.variants, job.out
            tell(setup.data.notes * team.leads)
            result = train(setup, variant, self.seed, out, team, progress)
        if result["status"] == "diverged":
            lower = f"{setup.recipe.learning_rate / 5:g}"
            raise ValueError(
                f"the run diverged in epoch {result['epoch']}: try --learning-rate {lower} and another --out"
            )
        if team.leads:
            if not self.all_data:
                print(describe_scores(result, setup.data.is_balanced))
            print(safe(f"Run: {out}"))
