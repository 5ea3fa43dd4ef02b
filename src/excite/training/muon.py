"""Muon (Jordan and others, https://kellerjordan.github.io/posts/muon/) for convolutions and linear layers.

`torch.optim.Muon` takes only matrices, one at a time and in bfloat16, which most processors emulate.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ITERATIONS = 3
_TINY = 1e-7
_QUINTIC = 3.4445, -4.775, 2.0315  # its authors': steep at 0, and roughly 1 from there on


def orthogonalised(matrices: Tensor) -> Tensor:
    """A batch of matrices of norm 1 with their singular values moved towards 1, by Newton and Schulz's iteration."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _QUINTIC
    x = matrices
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised for each layer. `dtype` is that of the iteration.

    A group has a `momentum` and a `decay`. None is for layers that a norm follows: before a step their filters are
    scaled to a mean length of 1, which the norm undoes, so `lr` is the fraction by which they turn.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(groups, {"lr": lr})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike: dict[torch.Size, list[Tensor]] = defaultdict(list)  # taken together, for fewer launches
            for weight in group["params"]:
                if weight.grad is not None:
                    alike[weight.shape].append(weight)
            for weights in alike.values():
                self._move(weights, group["lr"], group["momentum"], group["decay"])

    def _move(self, weights: list[Tensor], rate: float, momentum: float, decay: float | None) -> None:
        grads: Any = [weight.grad for weight in weights]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_mul_(momenta, momentum)
        torch._foreach_add_(momenta, grads)

        # The order of a matrix's columns does not matter, so they are taken as they lie with channels last.
        ahead = torch.stack([t.movedim(1, -1) for t in torch._foreach_add(grads, momenta, alpha=momentum)])
        matrices = F.normalize(ahead.flatten(1), eps=_TINY).view(len(weights), len(weights[0]), -1)
        turns = orthogonalised(matrices.to(self._dtype)).to(ahead.dtype).reshape(ahead.shape).movedim(-1, 2)

        rows, columns = matrices.shape[1:]
        if decay is None:
            lengths = torch.stack(torch._foreach_norm(weights)) / rows**0.5
            torch._foreach_div_(weights, lengths.clamp_min(_TINY).unbind())
        else:
            torch._foreach_mul_(weights, 1 - rate * decay)
            rate *= max(1, rows / columns) ** 0.5  # so that each row of a tall matrix moves as far
        torch._foreach_add_(weights, turns.unbind(), alpha=-rate)
