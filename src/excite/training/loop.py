"""One model, its optimisers, and an epoch of training.

An epoch's order, augmentation and dropout follow from the seed and its number, and the learning rate from the step.
So variants see the same batches, and resuming needs nothing but the model and the optimisers.
"""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Generator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.transforms import DRAWS, Transform
from . import graphs, starts
from .layout import training_layout
from .metrics import rank_images
from .optimisers import gates_of, head_of, make_optimisers, norms_of
from .precision import autocast, loss_scaler, precision_of
from .recipes import Precision
from .setup import Setup, Task
from .team import Team

_CHECK_EVERY = 50  # steps between looks at the loss, each of which waits for a GPU
_UNTIMED_STEPS = graphs.WARM_UP_STEPS + 1  # these load or compile kernels, and capture a graph
_REFRESH_IMAGES = 2048


class Trainer:
    def __init__(self, model: nn.Module, setup: Setup, transform: Transform, seed: int, team: Team) -> None:
        self.setup, self.transform, self.seed, self.team = setup, transform, seed, team
        self.precision = precision_of(setup.recipe, team.device)
        self.layout = training_layout(model, team.device, self.precision)
        self.model = model.to(team.device, memory_format=self.layout)  # type: ignore[call-overload]
        recipe, images = setup.recipe, len(setup.data.train)
        self.share = min(recipe.batch_size, images) // team.size
        if self.share < 2:
            raise ValueError(f"a batch of {min(recipe.batch_size, images)} is too small for {team.size} processes")
        self.steps = images // (self.share * team.size)  # the remainder is another one each epoch

        self.trained = gates_of(model) + head_of(model) if recipe.gates_only else [model]
        model.requires_grad_(False)
        for part in self.trained:
            part.requires_grad_(True)
        for norm in norms_of(model):
            if norm.momentum is not None:  # CBAM's is 0.01, which would lag through all of a short run
                norm.momentum = max(norm.momentum, min(0.1, 20 / (recipe.epochs * self.steps)))

        if recipe.opens_branches:
            starts.open_branches(model)
        if recipe.zero_head and not setup.keeps_head:
            starts.zero_head(model)
        example = torch.zeros(1, 3, *transform.preprocessing.shape, device=team.device)
        self.optimisers = make_optimisers(model, recipe, example)
        self.scaler = loss_scaler(team.device, self.precision)
        self.gradients: graphs.Step | None = None  # made for the first batch

    def batches(self, number: int) -> Generator[tuple[Tensor, Tensor], None, None]:
        """This process's images and labels in an epoch, counted from 0. It also seeds dropout."""
        data, recipe, team = self.setup.data, self.setup.recipe, self.team
        seeds = np.random.SeedSequence([self.seed, number]).generate_state(1 + team.size).tolist()
        generator = torch.Generator().manual_seed(seeds[0])
        torch.manual_seed(seeds[1 + team.rank])
        shape = (self.steps, team.size, self.share)
        order = data.train[torch.randperm(len(data.train), generator=generator)[: math.prod(shape)]]
        order = order.view(shape)[:, team.rank]
        draws = torch.rand(*shape, DRAWS, generator=generator)[:, team.rank].to(team.device)
        labels = data.labels[order].to(team.device)
        for step, images in enumerate(data.store.batches(order, team.device)):
            x = self.transform.augmented(
                images, draws[step], recipe.flip, recipe.shift if self.setup.is_small else None
            )
            yield x.contiguous(memory_format=self.layout), labels[step]

    def epoch(self, number: int, advance: Task) -> dict[str, float]:
        """Train for an epoch, counted from 0. A loss that is not finite ends it early."""
        team = self.team
        self.start_training()
        total, laps = torch.zeros((), device=team.device), [(0, time.perf_counter())]
        for step, (x, labels) in enumerate(self.batches(number)):
            total += self.step(x, labels, number * self.steps + step)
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

    def start_training(self) -> None:
        self.model.eval()
        for part in self.trained:
            part.train()

    def step(self, x: Tensor, labels: Tensor, number: int) -> Tensor:
        """Learn from a batch, at the rate of the run's step `number`, and return its loss."""
        if self.gradients is None:
            self.gradients = self._gradients_for(x)
        loss = self.gradients(x, labels)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = group["pace"] * self.setup.recipe.rate(number, self.steps, group.get("warms_up", True))
            self.scaler.step(optimiser)
        self.scaler.update()
        return loss

    def _gradients_for(self, x: Tensor) -> graphs.Step:
        is_shared = self.team.size > 1
        model = nn.parallel.DistributedDataParallel(self.model) if is_shared else self.model
        parameters, smoothing = list(model.parameters()), self.setup.recipe.label_smoothing
        step = functools.partial(_gradients, model, parameters, self.precision, self.scaler, smoothing)
        return graphs.Graphed(step) if graphs.suits(x) and not is_shared else step

    @torch.no_grad()
    def refresh_statistics(self) -> None:
        """Running averages lag behind the weights, and may still hold their start. Take plain means on these weights.

        The images are augmented, as the weights have only ever seen statistics of such.
        """
        norms = [norm for part in self.trained for norm in norms_of(part) if norm.track_running_stats]
        before = [(norm.momentum, norm.num_batches_tracked.clone()) for norm in norms]
        self.model.eval()  # as it will be used: without dropout
        for norm in norms:  # a plain mean from here on. A new momentum for each batch would record a new tape
            norm.training, norm.momentum = True, None
            norm.num_batches_tracked.zero_()
        count = math.ceil(_REFRESH_IMAGES / self.share) if norms else 0
        for x, _ in itertools.islice(self.batches(self.setup.recipe.epochs), count):
            with autocast(x.device, self.precision):
                self.model(x)
        for norm, (momentum, batches) in zip(norms, before, strict=True):
            norm.momentum = momentum
            norm.num_batches_tracked += batches
        self.model.eval()

    def rank(self, indices: Tensor, is_final: bool) -> Tensor:
        """A final score is taken in float32, as the saved model runs. The curves may be quicker."""
        if self.team.size > 1:  # score the model that the leader saves
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, 0)
        with autocast(self.team.device, "float32" if is_final else self.precision):
            return rank_images(self.model, self.setup.data.store, indices, self.transform, self.team)

    def state(self) -> dict[str, Tensor]:
        state = {f"model/{key}": value for key, value in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            for optimiser in self.optimisers:
                state |= {f"{key}/{name}": value for key, value in optimiser.state.get(parameter, {}).items()}
        scaling = self.scaler.state_dict().items()
        return state | {f"scaler/{key}": torch.from_numpy(np.array(value)) for key, value in scaling}

    def restore(self, state: dict[str, Tensor]) -> None:
        parameters, weights, scaling = dict(self.model.named_parameters()), {}, {}
        owners = {p: each for each in self.optimisers for group in each.param_groups for p in group["params"]}
        for path, value in state.items():
            key, _, name = path.partition("/")
            if key == "model":
                weights[name] = value
            elif key == "scaler":
                scaling[name] = value.item()
            else:  # fused optimisers take it for granted that their state is laid out like the parameter
                like = parameters[name]
                restored = value.to(like.device) if key == "step" else torch.empty_like(like).copy_(value)
                owners[like].state[like][key] = restored
        self.model.load_state_dict(weights)
        self.scaler.load_state_dict(scaling)


def _gradients(
    model: nn.Module,
    parameters: list[nn.Parameter],
    precision: Precision,
    scaler: torch.amp.GradScaler,
    smoothing: float,
    x: Tensor,
    labels: Tensor,
) -> Tensor:
    for parameter in parameters:
        parameter.grad = None
    with autocast(x.device, precision):
        logits = model(x)
    loss = F.cross_entropy(logits.float(), labels, label_smoothing=smoothing)
    scaler.scale(loss).backward()
    return loss.detach()
