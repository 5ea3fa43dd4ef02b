"""What the mechanisms share: input checks, recording, and small layers run in the precision of their input."""

from collections.abc import Callable, Collection
from typing import Any, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from .._plain import is_plain
from ..ops import Formula
from ..pickles import Restorable
from .foreign import translated

Start = Literal["paper", "identity"]
Device = torch.device | str | int | None

CONVS: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
NORMS: dict[int, Any] = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
RECORD = "_extra_state"  # an attached gate's key for its site; the name is the one that PyTorch's tools pass over


class Attention(Restorable, nn.Module):
    """Any of Excite's mechanisms."""

    recorder: Callable[[str, Tensor], None] | None = None  # set by `excite.record`
    site: Any = None  # set by `excite.attach`
    on_unpickling: ClassVar[Callable[[], None]] = staticmethod(lambda: None)  # set by `surgery`, which lies above

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        Attention.on_unpickling()

    def noted(self, name: str, formula: Formula) -> Formula:
        """`formula`, telling `excite.record` of its result."""
        if (recorder := self.recorder) is None:
            return formula

        def telling(*statistics: Tensor) -> Tensor:
            recorder(name, gate := formula(*statistics))
            return gate

        return telling

    def check(self, x: Tensor, channels: int | None, dims: int | None = None) -> None:
        if isinstance(x, torch.fx.Proxy) or torch.jit.is_tracing():
            return
        name = type(self).__name__
        if dims is None and not 3 <= x.ndim <= 5:
            raise ValueError(f"{name} takes [N, C, *space] with 3 to 5 axes, but got {x.ndim}: {tuple(x.shape)}")
        if dims is not None and x.ndim != dims + 2:
            raise ValueError(f"{name} with dims={dims} takes {dims + 2} axes, but got {x.ndim}: {tuple(x.shape)}")
        if channels is not None and x.size(1) != channels:
            raise ValueError(f"{name} was built for {channels} channels, but got {x.size(1)}: {tuple(x.shape)}")
        if not x.is_floating_point():
            raise ValueError(f"{name} takes floating-point input, but got {x.dtype}")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.site is not None:
            destination[prefix + RECORD] = self.site.record()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """A layer with the paper's start also takes the weights of other people's."""
        state = state_dict  # PyTorch's own copy, from which it goes on to load the children
        state.pop(prefix + RECORD, None)
        given = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if self.site is None and given and not any(key.endswith("gain") for key in given):
            own = self.state_dict()
            found = translated(given, own)
            is_whole = all(key in found or key.endswith("num_batches_tracked") for key in own)
            if is_whole and all(value.is_meta or value == 1 for key, value in own.items() if key.endswith("gain")):
                for key in given:
                    del state[prefix + key]
                state.update({prefix + key: value for key, value in found.items()})
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("Excite's layers cannot be scripted: use torch.export or torch.compile")


class Gate(Attention):
    """A mechanism that multiplies one feature map by a gate. Subclasses define `describe`."""

    channels: int | None = None
    dims: int | None = None
    gain: Tensor

    def add_gain(self, start: Start, **factory: Any) -> None:
        """The factor after a sigmoid. The identity start doubles it, so that a logit of zero changes nothing."""
        self.register_buffer("gain", torch.tensor(2.0 if check_start(start) else 1.0, **factory))

    def forward(self, x: Tensor) -> Tensor:
        y = ops.apply_gate(self, x)
        return ops.attend(x, self.gating(x)) if y is None else y

    def gating(self, x: Tensor) -> ops.Gating:
        self.check(x, self.channels, self.dims)
        return self.describe(x)

    def describe(self, x: Tensor) -> ops.Gating:
        """This gate's statistics and formulas, for maps of the shape of x."""
        raise NotImplementedError


def parts_of_gates(model: nn.Module) -> set[nn.Module]:
    """Excite's gates in a model, and every module inside them."""
    return {part for gate in model.modules() if isinstance(gate, Attention) for part in gate.modules()}


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_positive(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")


def check_odd(**values: int) -> None:
    check_positive(**values)
    for name, value in values.items():
        if value % 2 == 0:
            raise ValueError(f"{name} must be odd, not {value}")


def check_start(start: Start) -> bool:
    """Whether this is the identity start."""
    check_choice("start", start, ("paper", "identity"))
    return start == "identity"


def cast(parameter: Tensor | None, like: Tensor) -> Any:
    return parameter if parameter is None or parameter.dtype is like.dtype else parameter.to(like.dtype)


class Projection(NamedTuple):
    """Of a plain 1×1 convolution, in its place. The module's other settings would make a tape slower to find."""

    weight: Tensor
    bias: Tensor | None


def call(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)` for a small x that may be wider than the layer's parameters."""
    dtype, wide = dtype_of(layer), torch.float32 if isinstance(x, torch.fx.Proxy) else x.dtype
    if dtype is None or dtype is wide or (dtype is torch.float64 and isinstance(x, torch.fx.Proxy)):
        return layer(x)
    return layer(x.to(dtype)).to(wide)


def dtype_of(layer: nn.Module) -> torch.dtype | None:
    """Of its first floating-point tensor. Not of `weight`, which a hook may compute and a quantised layer packs."""
    for tensor in (*layer._parameters.values(), *layer._buffers.values()):
        if tensor is not None and tensor.is_floating_point():
            return tensor.dtype
    for child in layer._modules.values():
        if child is not None and (dtype := dtype_of(child)) is not None:
            return dtype
    return None


def is_linear(layer: object, x: Tensor) -> bool:
    """Whether `project` uses the layer's weights without calling it. `torch.fx` should see a call, to quantise it."""
    return type(layer) is Projection or bool(is_plain(layer, nn.Linear) and not isinstance(x, torch.fx.Proxy))


def project(layer: Any, x: Tensor) -> Tensor:
    """A linear layer on `[N, C]`. If `is_linear`, x may have more leading axes."""
    if not is_linear(layer, x):
        return call(layer, x)
    return F.linear(x, cast(layer.weight.flatten(1), x), cast(layer.bias, x))


def convolve(conv: Any, x: Tensor) -> Tensor:
    """A gate's own small convolution."""
    if isinstance(x, torch.fx.Proxy) or not is_plain(conv, *CONVS.values()) or conv.padding_mode != "zeros":
        return call(conv, x)
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    return ops.convolve(x, cast(conv.weight, x), cast(conv.bias, x), *geometry)


def normalise(norm: Any, x: Tensor) -> Tensor:
    """`call(norm, x)` for an x that may hold one value a channel.

    That has no variance, so a BatchNorm then uses its running statistics, as in eval mode, and leaves them alone.
    """
    if isinstance(x, torch.fx.Proxy) or not norm.training or x.numel() > x.size(1):
        return call(norm, x)
    if is_plain(norm, *NORMS.values()) and norm.running_mean is not None:
        mean, variance = norm.running_mean.to(x.dtype, copy=True), norm.running_var.to(x.dtype, copy=True)
        return F.batch_norm(x, mean, variance, cast(norm.weight, x), cast(norm.bias, x), False, 0.0, norm.eps)
    parts = [part for part in norm.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]
    resting = [part for part in parts if part.training and not _is_synchronised(part)]
    try:
        for part in resting:
            part.training = False
        return call(norm, x)
    finally:
        for part in resting:
            part.training = True


def _is_synchronised(norm: nn.Module) -> bool:
    distributed = torch.distributed
    if not (isinstance(norm, nn.SyncBatchNorm) and distributed.is_available() and distributed.is_initialized()):
        return False
    return distributed.get_world_size(norm.process_group) > 1
