"""One `forward` for timm's and torchvision's residual blocks, which fuses BatchNorm, gate, add and ReLU."""

import functools
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import ops
from ..layers import GCT, Attention, Gate, SKBranches
from .foreign import is_fused
from .subclass import qualified_name, reads_only
from .views import Gated, gates_of, holding, on_view

SMALLEST = 1 << 23  # elements; compiled for a GPU, smaller maps leave a BatchNorm with no gate to the compiler
_DROPS = (
    "timm.layers.drop.DropPath",
    "timm.layers.drop.DropBlock2d",
    "torchvision.ops.stochastic_depth.StochasticDepth",
)


class Unit(NamedTuple):
    conv: str
    norm: str
    activation: str
    drop: str = ""  # between norm and activation
    after: str = ""


class Layout(NamedTuple):
    """The names of a block's children."""

    units: tuple[Unit, ...]
    last: Unit  # its `drop` comes before the add, and its activation after
    gate: str = ""

    def names(self) -> set[str]:
        return {name for unit in (*self.units, self.last) for name in (*unit, self.gate, "downsample") if name}


_TIMM_FIRST, _TORCHVISION_FIRST = Unit("conv1", "bn1", "act1"), Unit("conv1", "bn1", "relu")
_LAYOUTS = {
    "timm.models.resnet.BasicBlock": Layout(
        (Unit("conv1", "bn1", "act1", "drop_block", "aa"),), Unit("conv2", "bn2", "act2", "drop_path"), "se"
    ),
    "timm.models.resnet.Bottleneck": Layout(
        (_TIMM_FIRST, Unit("conv2", "bn2", "act2", "drop_block", "aa")), Unit("conv3", "bn3", "act3", "drop_path"), "se"
    ),
    "torchvision.models.resnet.BasicBlock": Layout((_TORCHVISION_FIRST,), Unit("conv2", "bn2", "relu")),
    "torchvision.models.resnet.Bottleneck": Layout(
        (_TORCHVISION_FIRST, Unit("conv2", "bn2", "relu")), Unit("conv3", "bn3", "relu")
    ),
}


def layout_of(block: nn.Module) -> Layout | None:
    layout = _LAYOUTS.get(qualified_name(block))
    if layout is None or "forward" in block.__dict__:
        return None
    return layout if reads_only(block, layout.names()) else None


def methods(base: Any) -> dict[str, Any]:
    layout = _LAYOUTS[f"{base.__module__}.{base.__qualname__}"]
    names, own_forward = tuple(layout.names()), on_view(base, "forward")

    @functools.wraps(base.forward)
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        return _Pass(self, x).block(layout, x) if is_as_written(self, base, names) else own_forward(self, x)

    return {"forward": forward, **holding(base)}


def is_as_written(block: nn.Module, base: type, names: tuple[str, ...]) -> bool:
    """Whether the class's `forward` is unpatched, and no function has taken the place of one of these children."""
    attributes = block.__dict__
    for name in names:
        if attributes.get(name) is not None:
            return False
    return bool(ops.original_name(base))


class _Pass:
    """One call of a block. Whatever cannot be fused is called as the block itself would call it."""

    def __init__(self, block: nn.Module, x: Tensor) -> None:
        self.module = block
        self.uses_kernels = ops.use_kernels(x)
        self.children: dict[str, Any] = block._modules
        self.gates = gates_of(block)
        self.gated = {name for name, _ in self.gates if name}
        self.inputs: dict[str, Tensor] = {}
        self.is_unseen = False  # the latest convolution's output

    def call(self, name: str, x: Tensor) -> Tensor:
        child = self.children.get(name)
        if child is None:
            return x
        return Gated(child, name, self.gates, self.inputs)(x) if name in self.gated else child(x)

    def convolve(self, name: str, x: Tensor) -> Tensor:
        if name in self.gated or (conv := self.children.get(name)) is None:
            y, self.is_unseen = self.call(name, x), False
        else:
            y, self.is_unseen = ops.call_privately(conv, x)
        return y

    def can_fuse(self, unit: Unit, x: Tensor, gate: Any) -> bool:
        return (
            self.uses_kernels
            and (ops.is_large(x, SMALLEST) if gate is None else _joins(gate))
            and ops.is_plain(self.children.get(unit.activation), nn.ReLU)
            and is_idle(self.children.get(unit.drop))
            and unit.activation not in self.gated
            and unit.drop not in self.gated
            and (norm := self.children.get(unit.norm)) is not None
            and not ops.is_hooked(norm)  # a hook may keep the norm's output, which the block then changes in place
            and (unit.norm, "before") not in self.gates
        )

    def fused(self, unit: Unit, x: Tensor, gate: Any, residual: Tensor | None) -> Tensor:
        if type(gate) is SKBranches:
            return gate.mix(x, self.inputs.pop(unit.norm), self.children[unit.norm], relu=True)
        return ops.attend_in(self.module, unit.norm, gate, x, residual, True, self.is_unseen)

    def joining_gate(self, unit: Unit, x: Tensor, conv: str) -> Any:
        """The GCT before the next convolution, if it can take over the unit's norm and ReLU."""
        gate, after = self.gates.get((conv, "before")), self.children.get(unit.after)
        if type(gate) is not GCT or (conv, "input") in self.gates or (conv, "after") in self.gates:
            return None
        is_direct = unit.norm not in self.gated and unit.after not in self.gated
        is_direct = is_direct and (after is None or ops.is_plain(after, nn.Identity))
        return gate if is_direct and self.can_fuse(unit, x, gate) else None

    def up_to(self, conv: str, unit: Unit, x: Tensor) -> Tensor:
        """From the output of the unit's convolution to that of the next."""
        if conv in self.gated and (gate := self.joining_gate(unit, x, conv)) is not None:
            relu, self.is_unseen = self.children[unit.activation], False
            gated = ops.attend_in(self.module, unit.norm, gate, x, activation=relu)
            return ops.convolve_gated(self.children[conv], gated)
        gate = self.gates.get((unit.norm, "after"))
        if self.can_fuse(unit, x, gate):
            y = self.fused(unit, x, gate, None)
        else:
            y = self.call(unit.activation, self.call(unit.drop, self.call(unit.norm, x)))
        return self.convolve(conv, self.call(unit.after, y))

    def block(self, layout: Layout, x: Tensor) -> Tensor:
        y = self.convolve(layout.units[0].conv, x)
        for unit, following in zip(layout.units, (*layout.units[1:], layout.last), strict=True):
            y = self.up_to(following.conv, unit, y)
        y = self.tail(layout, y, x)
        return self.gates["", "after"](y) if ("", "after") in self.gates else y

    def shortcut(self, x: Tensor) -> Tensor:
        chain: Any = self.children.get("downsample")
        if chain is None:
            return x
        if not (self.uses_kernels and ops.is_plain(chain, nn.Sequential) and "downsample" not in self.gated):
            return self.call("downsample", x)
        is_gated = False  # whether x comes straight from a gate
        for name, child in chain._modules.items():
            if type(child) is nn.BatchNorm2d and ops.is_large(x, SMALLEST):
                x, is_gated = ops.attend_in(chain, name, None, x), False
            else:
                is_gate = isinstance(child, Attention) and ops.is_plain(child)
                x, is_gated = ops.convolve_gated(child, x) if is_gated else child(x), is_gate
        return x

    def tail(self, layout: Layout, y: Tensor, x: Tensor) -> Tensor:
        unit, own, shortcut = layout.last, self.children.get(layout.gate), None
        gate = self.gates.get((unit.norm, "after"), own)
        is_single = own is None or (gate is own and is_fused(own) and layout.gate not in self.gated)
        can_fuse = is_single and type(gate) is not SKBranches and self.can_fuse(unit, y, gate)
        # Fusing takes the shortcut out of turn, before the norm, which a hook in it could notice.
        if can_fuse and _is_all_plain(self.children.get("downsample")):
            shortcut = self.gated_shortcut(x)
            if shortcut.shape == y.shape:
                return self.fused(unit, y, gate, shortcut)
        y = self.call(unit.drop, self.call(layout.gate, self.call(unit.norm, y)))
        y += self.gated_shortcut(x) if shortcut is None else shortcut
        return self.call(unit.activation, y)

    def gated_shortcut(self, x: Tensor) -> Tensor:
        x = self.shortcut(x)
        return self.gates["", "shortcut"](x) if ("", "shortcut") in self.gates else x


def _joins(gate: nn.Module) -> bool:
    """Whether a gate may be asked for its formula, and not called."""
    return (isinstance(gate, (Gate, SKBranches)) or is_fused(gate)) and ops.is_plain(gate)


def _is_all_plain(module: nn.Module | None) -> bool:
    return module is None or (ops.is_plain(module) and all(map(_is_all_plain, module._modules.values())))


def is_idle(drop: nn.Module | None) -> bool:
    """Whether a block's slot for dropping paths or patches just passes its input on."""
    return drop is None or ops.is_plain(drop, nn.Identity) or (ops.is_plain(drop, *_DROPS) and not drop.training)
