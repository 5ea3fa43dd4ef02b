"""A feature map on its way through the passes, with the BatchNorm that they apply to it."""

import torch
from torch import Tensor, nn

from . import norm as batch_norm
from .autograd import call
from .passes import Flags, Tensors


class Source:
    """A feature map, and the scale and shift that are still to be applied to it."""

    def __init__(self, x: Tensor, norm: nn.Module | None, statistics: Flags, fused: bool) -> None:
        self.x, self.norm, self.statistics, self.fused = x, norm, statistics, fused
        self.operands = {"x": x}
        self.carriers: Tensors = {}

    def pool(self, carriers: list[str], first: Flags = ()) -> list[Tensor]:
        """The statistics of the normalised map. `carriers` are what the later passes will send back,
        and `first` is their activation."""
        x, norm, wanted = self.x, self.norm, self.statistics
        inputs = {"x": x}
        if norm is not None:
            inputs["centre"] = self.operands["centre"] = batch_norm.centre_of(norm, x)
            if "max" in wanted and norm.weight is not None:  # a negative weight makes the minimum the maximum
                inputs["direction"] = norm.weight.detach().sign().to(inputs["centre"].dtype)  # type: ignore[operator]
            needed = ("mean", "square") if batch_norm.uses_batch(norm) else ("mean",) if wanted else ()
            wanted = (*needed, *[name for name in wanted if name not in needed])
        names = flags = wanted
        if self.fused and x.requires_grad and torch.is_grad_enabled():
            names = (*wanted, "to_dy", *carriers)
            flags = (*names, *first)
        pooled = dict(zip(names, call("ChannelPool", inputs, flags, self.fused), strict=True)) if names else {}
        self.carriers = {name: pooled[name] for name in names[len(wanted) :]}
        if norm is None:
            return [pooled[name] for name in self.statistics]
        scale, shift = batch_norm.fold(norm, x, inputs["centre"], pooled)  # type: ignore[arg-type]
        self.operands.update(scale=scale, shift=shift)
        return [_normalised(name, pooled, scale, shift, inputs.get("direction")) for name in self.statistics]

    def pool_rectified(self, name: str) -> Tensor:
        """The `mean` or the `square` of the normalised map after a ReLU."""
        flags = ("square",) if name == "square" else ()
        carriers = [*self.affine_carriers("to_pool_", False), *[f"to_d_active_{flag}" for flag in ("mean", *flags)]]
        self.pool(self.affine_carriers("to_", True) + carriers, ("relu_first",))
        mean, active, *square = self.call("ActivePool", carriers, {}, flags)
        if self.norm is None:
            return square[0] if square else mean
        scale, shift = self.operands["scale"], self.operands["shift"]
        if not square:
            return torch.addcmul(scale * mean, shift, active)
        return (scale * scale * square[0]).addcmul(2 * scale * shift, mean).addcmul(shift * shift, active).clamp_min(0)

    def multiply(self, gate: Tensor) -> None:
        for name in ("scale", "shift"):
            if name in self.operands:
                self.operands[name] = self.operands[name] * gate
        if "scale" not in self.operands:
            self.operands["scale"] = gate

    def call(self, node: str, carriers: list[str], extra: Tensors, flags: Flags = ()) -> list[Tensor]:
        own = {name: self.carriers[name] for name in carriers} if self.carriers else {}
        return call(node, self.operands | extra | own, flags, self.fused)

    def affine_carriers(self, prefix: str, gated: bool) -> list[str]:
        if self.norm is not None:
            return [f"{prefix}scale", f"{prefix}shift"]
        return [f"{prefix}scale"] if gated else []


def _normalised(name: str, pooled: Tensors, scale: Tensor, shift: Tensor, direction: Tensor | None) -> Tensor:
    """A statistic of `scale * x + shift` from those of x."""
    mean = pooled["mean"]
    if name == "square":
        variance = (pooled["square"] - mean.square()).clamp_min(0)
        return scale.square() * variance + torch.addcmul(shift, scale, mean).square()
    if name == "max" and direction is not None:  # a zero weight ties every pixel, and their even shares make the mean
        return torch.addcmul(shift, scale, torch.where(direction == 0, mean, pooled["max"] * direction))
    return torch.addcmul(shift, scale, pooled[name])
