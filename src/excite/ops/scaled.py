"""One map on its way through the passes of a chain."""

import torch
from torch import Tensor

from ..kernels.passes import Flags, Tensors
from .activation import Activation
from .autograd import call
from .norm import Norm, centre_of, fold


class Scaled:
    """A map x, seen as `first(scale * (x - centre) + shift)`. Call one of the pools first, and `write` last.

    `operands` holds x and all that the passes are to apply to it. With `one_winner`, a tied maximum sends its gradient
    to the first of its places.
    """

    def __init__(
        self, x: Tensor, norm: Norm | None, first: Activation | None, fused: bool, one_winner: bool = False
    ) -> None:
        self.x, self.norm, self.fused = x, norm, fused
        self.operands = {"x": x}
        self._first: Flags = (f"first={first.name}",) if first is not None else ()
        self._peak: Flags = ("peak=winner",) * (one_winner and torch.is_grad_enabled())
        self._carriers: Tensors = {}
        if first is not None and (slopes := first.slopes(x)) is not None:
            self.operands["slope"] = slopes

    def pool(self, statistics: Flags = (), gates: Flags = (), others: Flags = (), flags: Flags = ()) -> list[Tensor]:
        """The statistics of the normalised map, before the activation.

        This pass writes the gradient of x, so it must know what later ones send back: `gates` are the operands that
        `write` will get for the gates, and `others` those that the other pools will, with their `flags`.
        """
        x, norm, wanted = self.x, self.norm, statistics
        inputs = {"x": x}
        if norm is not None:
            inputs["centre"] = self.operands["centre"] = centre_of(norm, x)
            if "max" in wanted and norm.weight is not None:  # a negative weight makes the minimum the maximum
                inputs["direction"] = norm.weight.detach().sign().to(inputs["centre"].dtype)
            needed = ("mean", "square") if norm.measures else ("mean",) if wanted else ()
            wanted = (*needed, *[name for name in wanted if name not in needed])
        self._written = ("dy", *self.affine(False), *["slope"] * ("slope" in self.operands), *gates)
        outputs = wanted
        if self.fused and x.requires_grad and torch.is_grad_enabled():
            outputs += tuple([f"to_{name}" for name in dict.fromkeys((*self._written, *others))])
        flags = (*outputs, *self._first, *self._peak, *flags)
        pooled = dict(zip(outputs, call("ChannelPool", inputs, flags, self.fused), strict=True)) if outputs else {}
        self._carriers = {name: pooled[name] for name in outputs[len(wanted) :]}
        if norm is None:
            return [pooled[name] for name in statistics]
        self.operands["scale"], self.operands["shift"] = fold(norm, x, inputs["centre"], pooled)
        return [self._normalised(name, pooled, inputs.get("direction")) for name in statistics]

    def _normalised(self, name: str, pooled: Tensors, direction: Tensor | None) -> Tensor:
        """A statistic of `scale * x + shift` from those of x."""
        mean, scale, shift = pooled["mean"], self.operands["scale"], self.operands["shift"]
        if name == "square":
            variance = (pooled["square"] - mean.square()).clamp_min(0)
            return scale.square() * variance + torch.addcmul(shift, scale, mean).square()
        if name != "max" or direction is None:
            return torch.addcmul(shift, scale, pooled[name])
        tied = mean  # a zero weight ties every pixel: even shares make the mean, or else the first wins
        if self._peak:
            tied = (self.x.detach() if self.fused else self.x).flatten(2)[:, :, 0] - self.operands["centre"]
        return torch.addcmul(shift, scale, torch.where(direction == 0, tied, pooled["max"] * direction))

    def pool_activated(self, statistic: str) -> Tensor:
        """In place of `pool`: a statistic after the activation, for a gate that goes in `operands`."""
        flags = (f"statistic={statistic}",)
        self.pool((), ("gate",), ("d_activated",), flags)
        sent_back, self._written = ("d_activated", *self._written[:-1]), ("dy", "gate")
        value, *for_dy = self._call("ActivatedPool", sent_back, {}, (*self._first, *flags))
        self._carriers.update(zip(["to_dy"], for_dy, strict=False))
        return value

    def for_pixels(self, is_gated: bool) -> Flags:
        """The `others` of `pool`, where `pool_pixels` follows."""
        own = ("d_pixel_mean", "d_pixel_max", "pixel_winner" if self._peak else "pixel_max")
        return *[f"pool_{name}" for name in self.affine(is_gated)], *own

    def pool_pixels(self, is_gated: bool) -> Tensor:
        """The mean and the maximum over the channels, `[N, 2, *space]`."""
        pooled = self._call("PixelPool", self.for_pixels(is_gated), {}, self._peak)
        return torch.stack(pooled, 1).unflatten(2, self.x.shape[2:])

    def affine(self, is_gated: bool) -> Flags:
        return ("scale", "shift") if self.norm is not None else ("scale",) * is_gated

    def multiply(self, gate: Tensor) -> None:
        """Take a gate into the scale and shift."""
        for name in ("scale", "shift"):
            if name in self.operands:
                self.operands[name] = self.operands[name] * gate
        self.operands.setdefault("scale", gate)

    def write(self, residual: Tensor | None = None, last: Activation | None = None) -> Tensor:
        extra, flags = {} if residual is None else {"residual": residual}, self._first
        if last is not None:
            flags += (f"last={last.name}",)
            if (slopes := last.slopes(self.x)) is not None:
                extra["last_slope"] = slopes
        return self._call("Write", self._written, extra, flags)[0]

    def _call(self, node: str, sent_back: Flags, extra: Tensors, flags: Flags) -> list[Tensor]:
        carriers = {f"to_{name}": self._carriers[f"to_{name}"] for name in sent_back} if self._carriers else {}
        return call(node, self.operands | extra | carriers, flags, self.fused)
