"""What each variant costs, timed in turns with the baseline so that a change in the machine's load falls on both."""

import contextlib
from collections.abc import Sequence

import torch

from .._timing import Call, Pair, in_pairs, race
from ..data.transforms import Transform
from ..training.graphs import WARM_UP_STEPS
from ..training.loop import Trainer
from ..training.setup import Setup, Task
from ..training.team import Team
from ..training.variants import Variant
from .conducting import COSTS

_SHARE = 0.01  # of a variant's training steps, which is how many are timed
_ROUNDS = 5, 100  # but at least and at most
_INFERENCE_SECONDS = 0.1


class _Contestant:
    def __init__(self, setup: Setup, variant: Variant, team: Team) -> None:
        transform = Transform(setup.for_model(variant.model), team.device)
        self.trainer = Trainer(setup.build(variant), setup, transform, 0, team)
        with contextlib.closing(self.trainer.batches(0)) as batches:
            self.x, self.labels = next(batches)
        for _ in range(WARM_UP_STEPS * self.x.is_cuda):  # so that a graph is captured before the timing
            self.training()()

    def training(self) -> Call:
        self.trainer.start_training()
        last = self.trainer.steps * self.trainer.setup.recipe.epochs - 1  # whose rate is too low to diverge
        return lambda: self.trainer.step(self.x, self.labels, last)

    def inference(self) -> Call:
        model, image = self.trainer.model.eval(), self.x[:1].clone()
        return torch.no_grad()(lambda: model(image))


def measure_costs(
    setup: Setup, variants: Sequence[Variant], seeds: int, team: Team, advance: Task
) -> dict[Variant, dict[str, float]]:
    """Milliseconds for a training step, and for one image in float32. The first variant is the baseline."""
    baseline = _Contestant(setup, variants[0], team)
    steps = seeds * setup.recipe.epochs * baseline.trainer.steps
    rounds = min(max(_ROUNDS[0], round(_SHARE * steps)), _ROUNDS[1])

    def timed(variant: Variant) -> dict[str, Pair]:
        pair = {"baseline": baseline, "other": _Contestant(setup, variant, team)}
        training = race({who: one.training() for who, one in pair.items()}, team.device, 0, rounds)
        inference = race({who: one.inference() for who, one in pair.items()}, team.device, _INFERENCE_SECONDS)
        advance()
        races = zip(COSTS, (training, inference), strict=True)
        return {cost: (times["baseline"]["ms"], times["other"]["ms"]) for cost, times in races}

    return in_pairs(variants, timed)
