"""GCT (Yang, Zhu, Wu and Yang, "Gated Channel Transformation for Visual Recognition").

https://arxiv.org/abs/1909.11519

y = x · (1 + tanh(e · n + β))
l2: e = α · sqrt(Σ_space x² + ε),  n = γ / sqrt(mean_C e² + ε)
l1: e = α · Σ_space |x|,           n = γ / (mean_C |e| + ε)
"""

from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from .. import ops
from .base import Device, Gate, Start, check_choice, check_positive, check_start


@torch.fx.wrap
def _pixels(x: Tensor) -> int:
    count = x.size(2)
    for size in x.shape[3:]:
        count = count * size
    return count


@torch.fx.wrap  # one node, which quantisation leaves in float: its sums span too many magnitudes for eight bits
def _gate(alpha: Tensor, gamma: Tensor, beta: Tensor, norm: str, eps: float, pixels: int, mean: Tensor) -> Tensor:
    """From the mean of x² or |x| over `pixels`."""
    if norm == "l2":
        embedding = (mean * pixels + eps).sqrt() * alpha
        unit = embedding * ((embedding * embedding).mean(1, keepdim=True) + eps).rsqrt()
    else:
        embedding = mean * pixels * alpha
        unit = embedding / (embedding.abs().mean(1, keepdim=True) + eps)
    return 2 * torch.addcmul(2 * beta, unit, 2 * gamma).sigmoid()  # 1 + tanh(z) = 2σ(2z)


class GCT(Gate):
    """Gated channel transformation on `[N, C, *space]` with one to three spatial axes.

    Channels with γ > 0 compete and those with γ < 0 cooperate. The paper's start is the identity, so the two values
    of `start` mean the same.

    Args:
        channels: C.
        norm: Of each channel's embedding, and of their normalisation.
        eps: Added under the roots and to the divisor.

    Example:
        >>> y = excite.GCT(64, norm="l1")(torch.randn(2, 64, 8, 8))
    """

    def __init__(
        self,
        channels: int,
        norm: Literal["l2", "l1"] = "l2",
        *,
        eps: float = 1e-5,
        start: Start = "paper",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(channels=channels)
        check_choice("norm", norm, ("l2", "l1"))
        check_start(start)
        if not eps > 0:
            raise ValueError(f"eps must be above 0, not {eps!r}")
        self.channels, self.norm, self.eps = channels, norm, eps
        self.alpha = nn.Parameter(torch.ones(channels, device=device, dtype=dtype))
        self.gamma = nn.Parameter(torch.zeros(channels, device=device, dtype=dtype))
        self.beta = nn.Parameter(torch.zeros(channels, device=device, dtype=dtype))

    def describe(self, x: Tensor) -> ops.Gating:
        formula = partial(_gate, self.alpha, self.gamma, self.beta, self.norm, self.eps, _pixels(x))
        return ops.Gating(("square" if self.norm == "l2" else "magnitude",), self.noted("channel", formula))

    def extra_repr(self) -> str:
        return f"{self.channels}, norm={self.norm}"
