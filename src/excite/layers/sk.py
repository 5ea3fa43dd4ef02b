"""Selective kernels (Li, Wang, Hu and Yang, "Selective Kernel Networks").

https://arxiv.org/abs/1903.06586

U_m = relu(BN(conv_m x));  z = relu(BN(W mean_space(Σ U_m)));  a = softmax over m of A_m z;  y = Σ a_m · U_m

The identity start is a relative of SKNet, not SKNet: the added branches are zero convolutions with no BatchNorm or
ReLU, the weights are M · softmax with a zero selector, and the activation comes after the mix.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from .._plain import is_plain
from .base import (
    CONVS,
    NORMS,
    Attention,
    Device,
    Formula,
    Start,
    check_choice,
    check_positive,
    check_start,
    normalise,
    project,
)


def selection(
    mean: Tensor, reduce: Any, norm: Callable[[Tensor], Tensor], activation: Callable[[Tensor], Tensor], select: Any
) -> Tensor:
    """The weights of the branches, `[N, M, C]`, from the mean of their sum, `[N, C]`."""
    logits = project(select, activation(norm(project(reduce, mean))))
    return logits.reshape(-1, logits.size(1) // mean.size(1), mean.size(1)).softmax(1)


def _weights(reduce: nn.Linear, norm: nn.Module, select: nn.Linear, gain: Tensor, mean: Tensor) -> Tensor:
    return selection(mean, reduce, partial(normalise, norm), torch.relu, select) * gain


class SKBranches(Attention):
    """The branches that SK adds beside a convolution `first` of a network, and the selector that mixes them with it.

    It copies the geometry of `first`, and neither holds nor calls it. `trim` says that `first` does not pad by half
    its extent, so that the branches must pad or crop to match it. The other options are those of `SKConv`.
    """

    gain: Tensor
    margins: list[list[int] | None] | None = (
        None  # for each branch, as `F.pad` takes them, if its own padding cannot do
    )

    def __init__(
        self,
        first: Any,
        groups: int | None = None,
        *,
        trim: bool = False,
        kernel_sizes: Sequence[int] = (3, 5),
        dilated: bool = True,
        reduction: int = 16,
        min_hidden: int = 32,
        start: Start = "paper",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(reduction=reduction, min_hidden=min_hidden)
        _check_kernel_sizes(kernel_sizes)
        self.identity = check_start(start)
        inputs, outputs, dims = first.in_channels, first.out_channels, len(first.kernel_size)
        groups = max(_groups(groups, inputs, outputs), first.groups if groups is None else 1)  # depthwise stays so
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.convs = nn.ModuleList(_branch(first, size, dilated, groups, **factory) for size in kernel_sizes[1:])
        if trim:
            self.margins = [_match(conv, first) for conv in self.convs]
        self.norms = nn.ModuleList(NORMS[dims](outputs, **factory) for _ in self.convs if not self.identity)
        hidden = max(outputs // reduction, min_hidden)
        self.reduce = nn.Linear(outputs, hidden, bias=False, **factory)
        self.bn = nn.BatchNorm1d(hidden, **factory)
        self.select = nn.Linear(hidden, outputs * len(kernel_sizes), bias=False, **factory)
        self.register_buffer("gain", torch.tensor(float(len(kernel_sizes)) if self.identity else 1.0, **factory))
        if self.identity:
            for parameter in (*self.convs.parameters(), self.select.weight):
                nn.init.zeros_(parameter)

    def selector(self) -> Formula:
        parts: Any = self._modules | self._buffers  # as attributes, they would take a tenth of a small call
        return self.noted("branch", partial(_weights, parts["reduce"], parts["bn"], parts["select"], parts["gain"]))

    def forward(self, first: Tensor, x: Tensor | None = None) -> Tensor:
        """Mix `first`, the output of the first branch's norm, with the other branches on its input x."""
        if x is None:
            raise RuntimeError("an SK gate needs its convolution's input too: call the block that holds it as a whole")
        return self.mix(first, x)

    def mix(self, first: Tensor, x: Tensor, norm: nn.Module | None = None, relu: bool = False) -> Tensor:
        """`forward`, with the first branch's norm before it and a ReLU after it fused in."""
        branches = [(first, norm)]
        for m, conv in enumerate(self.convs):
            margins = self.margins and self.margins[m]
            branches.append(
                (ops.call_dilated(conv, F.pad(x, margins) if margins else x), None if self.identity else self.norms[m])
            )
        return ops.select(branches, self.selector(), rectify=not self.identity, relu=relu and self.identity)


class SKConv(Attention):
    """A selective-kernel unit, in place of a 3×3 convolution with its BatchNorm and ReLU.

    Args:
        in_channels, out_channels, stride: As for a convolution.
        groups: Of every branch; by default `gcd(32, in_channels, out_channels)`.
        dims: The number of spatial axes.
        kernel_sizes: The odd extent of each branch, two or more.
        dilated: Reach that extent by dilating a kernel of 3, not with a larger one.
        reduction, min_hidden: The width of z is `max(out_channels // reduction, min_hidden)`.
        start: `"identity"` starts equal to the first branch alone.

    In training on a batch of one, z is normalised with the running statistics, which stay as they are.

    Example:
        >>> y = excite.SKConv(64, 128, stride=2)(torch.randn(2, 64, 8, 8))
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int | None = None,
        dims: int = 2,
        *,
        kernel_sizes: Sequence[int] = (3, 5),
        dilated: bool = True,
        reduction: int = 16,
        min_hidden: int = 32,
        start: Start = "paper",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(in_channels=in_channels, out_channels=out_channels, stride=stride)
        check_choice("dims", dims, CONVS)
        _check_kernel_sizes(kernel_sizes)
        self.in_channels, self.dims = in_channels, dims
        groups = _groups(groups, in_channels, out_channels)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        shape = CONVS[dims](in_channels, out_channels, 3, stride, groups=groups, bias=False, device="meta")
        self.conv = _branch(shape, kernel_sizes[0], dilated, groups, **factory)
        self.bn = NORMS[dims](out_channels, **factory)
        options: dict[str, Any] = {"kernel_sizes": kernel_sizes, "dilated": dilated, "reduction": reduction}
        self.branches = SKBranches(shape, groups, min_hidden=min_hidden, start=start, **options, **factory)

    def forward(self, x: Tensor) -> Tensor:
        self.check(x, self.in_channels, self.dims)
        if not is_plain(self.branches, SKBranches):
            return self.branches(self.bn(self.conv(x)), x).relu()
        return self.branches.mix(self.conv(x), x, self.bn, relu=True)


def _check_kernel_sizes(sizes: Sequence[int]) -> None:
    listed = isinstance(sizes, list | tuple) and len(sizes) >= 2
    if not listed or not all(isinstance(size, int) and size > 0 and size % 2 for size in sizes):
        raise ValueError(f"kernel_sizes must be two or more odd numbers, not {sizes!r}")


def _groups(groups: int | None, inputs: int, outputs: int) -> int:
    check_positive(groups=groups)
    if groups is not None and (inputs % groups or outputs % groups):
        raise ValueError(f"groups={groups} must divide both the {inputs} input and the {outputs} output channels")
    return groups or math.gcd(32, inputs, outputs)


def _branch(like: Any, size: int, dilated: bool, groups: int, **factory: Any) -> Any:
    """A convolution of extent `size`, counted in the dilation of `like`, on each axis where `like` has an extent."""
    taps, spread = (3, size // 2) if dilated and size > 1 else (size, 1)
    kernel = [taps if extent > 1 else 1 for extent in like.kernel_size]
    dilation = [step * spread for step in like.dilation]
    padding = [step * (extent // 2) for step, extent in zip(dilation, kernel, strict=True)]
    return CONVS[len(kernel)](
        like.in_channels, like.out_channels, kernel, like.stride, padding, dilation, groups, bias=False, **factory
    )


def _match(branch: Any, first: Any) -> list[int] | None:
    """Pad a branch so that its output lies on that of `first`. Returns what its input needs if padding cannot do it."""
    given = (0,) * len(first.kernel_size) if first.padding == "valid" else first.padding
    wider = (
        step * (taps - 1) - own_step * (own_taps - 1)
        for step, taps, own_step, own_taps in zip(
            branch.dilation, branch.kernel_size, first.dilation, first.kernel_size, strict=True
        )
    )
    totals = [2 * padding + more for padding, more in zip(given, wider, strict=True)]
    if all(total >= 0 and total % 2 == 0 for total in totals):
        branch.padding = tuple(total // 2 for total in totals)
        return None
    branch.padding = (0,) * len(totals)
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
