"""One model, its optimiser, and an epoch of training.

An epoch's order, augmentation and dropout follow from the seed and its number, and the learning rate from the step.
So variants see the same batches, and resuming needs nothing but the model and the optimiser.
"""

import functools
import itertools
import math
import statistics
import time
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.transforms import DRAWS, Transform
from ..layers import Attention
from ..surgery import param_groups
from . import graphs
from .layout import training_layout
from .metrics import rank_images
from .setup import Setup, Task
from .team import Team

_CHECK_EVERY = 50  # steps between looks at the loss, each of which waits for a GPU
_UNTIMED_STEPS = graphs.WARM_UP_STEPS + 1  # these load or compile kernels, and capture a graph


class Trainer:
    def __init__(self, model: nn.Module, setup: Setup, transform: Transform, seed: int, team: Team) -> None:
        self.setup, self.transform, self.seed, self.team = setup, transform, seed, team
        self.layout = training_layout(model, team.device)
        self.model = model.to(team.device, memory_format=self.layout)  # type: ignore[call-overload]
        recipe, images = setup.recipe, len(setup.data.train)
        self.share = min(recipe.batch_size, images) // team.size
        if self.share < 2:
            raise ValueError(f"a batch of {min(recipe.batch_size, images)} is too small for {team.size} processes")
        self.steps = images // (self.share * team.size)  # the remainder is another one each epoch

        gates = [module for module in model.modules() if isinstance(module, Attention)]
        self.trained = gates + _head(model) if recipe.gates_only else [model]
        model.requires_grad_(False)
        for part in self.trained:
            part.requires_grad_(True)
        for module in model.modules():
            # CBAM's norm has momentum 0.01, and would end a short run with statistics from its start.
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.momentum is not None:
                module.momentum = max(module.momentum, min(0.1, 20 / (recipe.epochs * self.steps)))

        in_head = {parameter for part in _head(model) for parameter in part.parameters()}
        groups = [
            {**group, "params": params, "pace": recipe.head_rate if is_head else 1.0}
            for group in param_groups(model, recipe.weight_decay, decay_all=recipe.decay_all)
            for is_head in (False, True)
            if (params := [p for p in group["params"] if (p in in_head) == is_head])
        ]
        self.optimiser: torch.optim.Optimizer = (
            torch.optim.AdamW(groups, recipe.learning_rate, fused=True)
            if recipe.optimiser == "adamw"
            else torch.optim.SGD(groups, recipe.learning_rate, 0.9, nesterov=recipe.optimiser == "nesterov", fused=True)
        )
        self.gradients: graphs.Step | None = None  # made for the first batch

    def _gradients_for(self, x: Tensor) -> graphs.Step:
        is_shared = self.team.size > 1
        model = nn.parallel.DistributedDataParallel(self.model) if is_shared else self.model
        step = functools.partial(_gradients, model, self.optimiser, self.team, self.setup.recipe.label_smoothing)
        return graphs.Graphed(step) if graphs.suits(x) and not is_shared else step

    def epoch(self, number: int, advance: Task) -> dict[str, float]:
        """Train for an epoch, counted from 0. A loss that is not finite ends it early."""
        data, recipe, team = self.setup.data, self.setup.recipe, self.team
        seeds = np.random.SeedSequence([self.seed, number]).generate_state(1 + team.size).tolist()
        generator = torch.Generator().manual_seed(seeds[0])
        torch.manual_seed(seeds[1 + team.rank])
        shape = (self.steps, team.size, self.share)
        order = data.train[torch.randperm(len(data.train), generator=generator)[: math.prod(shape)]]
        order = order.view(shape)[:, team.rank]
        draws = torch.rand(*shape, DRAWS, generator=generator)[:, team.rank].to(team.device)
        labels = data.labels[order].to(team.device)

        self.model.eval()
        for part in self.trained:
            part.train()
        total, laps = torch.zeros((), device=team.device), [(0, time.perf_counter())]
        for step, images in enumerate(data.store.batches(order, team.device)):
            x = self.transform.augmented(images, draws[step], recipe.flip).contiguous(memory_format=self.layout)
            for group in self.optimiser.param_groups:
                group["lr"] = group["pace"] * recipe.rate(number * self.steps + step, self.steps)
            total += self._step(x, labels[step])
            advance()
            done = step + 1
            if done in (_UNTIMED_STEPS, self.steps) or done % _CHECK_EVERY == 0:
                loss = sum(team.gather(float(total))) / (team.size * done)
                laps.append((done, time.perf_counter()))
                if not math.isfinite(loss):
                    break
        # A median over stretches of steps, so that a pause or another program does not count.
        seconds = [(end - start) / (last - first) for (first, start), (last, end) in itertools.pairwise(laps)]
        return {"loss": loss, "step_ms": 1000 * statistics.median(seconds[1:] or seconds)}

    def _step(self, x: Tensor, labels: Tensor) -> Tensor:
        if self.gradients is None:
            self.gradients = self._gradients_for(x)
        loss = self.gradients(x, labels)
        self.optimiser.step()
        return loss

    def rank(self, indices: Tensor) -> Tensor:
        if self.team.size > 1:  # score the model that the leader saves
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, 0)
        return rank_images(self.model, self.setup.data.store, indices, self.transform, self.team)

    def state(self) -> dict[str, Tensor]:
        state = {f"model/{key}": value for key, value in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            state |= {f"{key}/{name}": value for key, value in self.optimiser.state.get(parameter, {}).items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        parameters, weights = dict(self.model.named_parameters()), {}
        for path, value in state.items():
            key, _, name = path.partition("/")
            if key == "model":
                weights[name] = value
            else:  # fused optimisers take it for granted that their state is laid out like the parameter
                like = parameters[name]
                restored = value.to(like.device) if key == "step" else torch.empty_like(like).copy_(value)
                self.optimiser.state[like][key] = restored
        self.model.load_state_dict(weights)


def _gradients(
    model: nn.Module, optimiser: torch.optim.Optimizer, team: Team, smoothing: float, x: Tensor, labels: Tensor
) -> Tensor:
    optimiser.zero_grad()
    with team.autocast():
        logits = model(x)
    loss = F.cross_entropy(logits.float(), labels, label_smoothing=smoothing)
    loss.backward()
    return loss.detach()


def _head(model: Any) -> list[nn.Module]:
    head = model.get_classifier()
    return list(head) if isinstance(head, tuple) else [head]
