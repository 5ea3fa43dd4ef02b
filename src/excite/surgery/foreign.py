"""Other libraries' attention blocks on Excite's kernels, with their own parameters and activations."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..layers.base import Attention, Formula, Weights, call, normalise, project
from ..layers.cbam import spatial_logits
from ..layers.se import excitation
from ..layers.sk import selection
from ..ops.norm import TIMM_NORM
from .subclass import base_of

SMALLEST = 1 << 17  # elements, when training under `torch.compile` on a GPU

_CONV_UNIT = "timm.layers.conv_bn_act.ConvNormAct"
_POINTWISE: tuple[Any, ...] = (
    *(nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Sigmoid, nn.Hardsigmoid, nn.Hardswish),
    *(f"timm.layers.activations.{name}" for name in ("Sigmoid", "HardSigmoid", "Swish", "HardSwish")),
)

Test = Callable[[Any], bool]


class Known(NamedTuple):
    kind: str
    attend: Callable[..., Tensor]  # (block, x, **tail)
    parts: dict[str, Test]  # by its path, what each module in the block must be for `attend` to apply


def _is_projection(conv: Any) -> bool:
    """Whether a convolution is a linear layer on a map of one pixel."""
    return ops.is_plain(conv, nn.Conv2d) and (conv.kernel_size, conv.padding, conv.groups) == ((1, 1), (0, 0), 1)


def _is_global_mean(pool: Any) -> bool:
    return ops.is_plain(pool, nn.AdaptiveAvgPool2d) and pool.output_size in (1, (1, 1))


def _is_conv_unit(unit: Any) -> bool:
    """Whether it is timm's convolution and norm, and no more."""
    if not ops.is_plain(unit, _CONV_UNIT) or unit.__dict__.get("aa") is not None:
        return False
    parts = unit._modules
    return parts.get("aa") is None and "conv" in parts and _is_unhooked(parts.get("bn"))


def _is_unhooked(module: object) -> bool:
    """For a module that `attend` calls, but in float32, where a hook would expect the block's precision."""
    return isinstance(module, nn.Module) and not ops.is_hooked(module)


def _exactly(name: str) -> Test:
    return lambda module: ops.is_plain(module, name)


def _weights(conv: Any) -> Weights:
    return Weights(conv.weight, conv.bias)


def _on_pixel(module: nn.Module, x: Tensor) -> Tensor:
    """A norm or an activation that expects `[N, C, 1, 1]`, on `[N, C]`."""
    if ops.is_plain(module, *_POINTWISE):
        return module(x)
    return normalise(module, x.unsqueeze(-1).unsqueeze(-1)).flatten(1)


def _se_gate(
    fc1: Weights, norm: nn.Module | None, activation: nn.Module, fc2: Weights, squash: nn.Module, *pooled: Tensor
) -> Tensor:
    def activate(hidden: Tensor) -> Tensor:
        return _on_pixel(activation, hidden if norm is None else _on_pixel(norm, hidden))

    return _on_pixel(squash, excitation(pooled, fc1, activate, fc2, ops.is_plain(activation, *_POINTWISE)))


def _effective_gate(fc: Weights, squash: nn.Module, pooled: Tensor) -> Tensor:
    return _on_pixel(squash, project(fc, pooled))


def _on_average(formula: Formula, mean: Tensor, peak: Tensor) -> Tensor:
    return formula(0.5 * (mean + peak))


def _squeeze(block: Any, x: Tensor, formula: Formula, **tail: Any) -> Tensor:
    statistics: tuple[str, ...] = ("mean",)
    if block.__dict__.get("add_maxpool"):
        statistics, formula = ("mean", "max"), partial(_on_average, formula)
    return ops.attend(x, ops.ChannelGate(statistics, block.noted("channel", formula)), **tail)


def _se(fc1: str, activation: str, fc2: str, squash: str, norm: str = "", **others: Test) -> Known:
    def attend(block: Any, x: Tensor, **tail: Any) -> Tensor:
        parts = block._modules
        first, last = _weights(parts[fc1]), _weights(parts[fc2])
        formula = partial(_se_gate, first, parts[norm] if norm else None, parts[activation], last, parts[squash])
        return _squeeze(block, x, formula, **tail)

    called = {name: _is_unhooked for name in (activation, squash, norm) if name}
    return Known("se", attend, {fc1: _is_projection, fc2: _is_projection, **called, **others})


def _effective_se(block: Any, x: Tensor, **tail: Any) -> Tensor:
    return _squeeze(block, x, partial(_effective_gate, _weights(block.fc), block.gate), **tail)


def _channel_gate(block: Any, half: Any) -> ops.ChannelGate:
    formula = partial(_se_gate, _weights(half.fc1), None, half.act, _weights(half.fc2), half.gate)
    return ops.ChannelGate(("mean", "max"), block.noted("channel", formula))


def _pixel_gate(conv: Any, norm: nn.Module, squash: nn.Module, pooled: Tensor) -> Tensor:
    return call(squash, spatial_logits(pooled, conv, norm))


def _spatial_gate(block: Any, half: Any) -> Formula:
    return block.noted("spatial", partial(_pixel_gate, half.conv.conv, half.conv.bn, half.gate))


def _cbam(block: Any, x: Tensor, **tail: Any) -> Tensor:
    return ops.attend(x, _channel_gate(block, block.channel), _spatial_gate(block, block.spatial), **tail)


def _channel_half(block: Any, x: Tensor, **tail: Any) -> Tensor:
    return ops.attend(x, _channel_gate(block, block), **tail)


def _spatial_half(block: Any, x: Tensor, **tail: Any) -> Tensor:
    return ops.attend(x, None, _spatial_gate(block, block), **tail)


def _sk_weights(reduce: Weights, norm: nn.Module, activation: nn.Module, select: Weights, mean: Tensor) -> Tensor:
    return selection(mean, reduce, partial(_on_pixel, norm), partial(_on_pixel, activation), select)


def _sk(block: Any, x: Tensor) -> Tensor:
    attn, paths = block.attn._modules, list(block.paths)
    width = block.in_channels // len(paths)
    inputs = [x.narrow(1, m * width, width) if block.split_input else x for m in range(len(paths))]
    formula = partial(_sk_weights, _weights(attn["fc_reduce"]), attn["bn"], attn["act"], _weights(attn["fc_select"]))
    if all(map(_ends_in_relu, paths)):
        units = [path._modules for path in paths]
        branches = [
            (ops.call_dilated(unit["conv"], part), unit["bn"]) for unit, part in zip(units, inputs, strict=True)
        ]
        return ops.select(branches, block.noted("branch", formula), relu_first=True)
    outputs = [(path(part), None) for path, part in zip(paths, inputs, strict=True)]
    return ops.select(outputs, block.noted("branch", formula))


def _ends_in_relu(path: Any) -> bool:
    if not (_is_conv_unit(path) and ops.is_plain(norm := path._modules["bn"], TIMM_NORM)):
        return False
    ends = norm._modules
    return ops.is_plain(ends.get("act"), nn.ReLU) and ops.is_plain(ends.get("drop"), nn.Identity)


def _within(name: str, kind: str, parts: dict[str, Test]) -> dict[str, Test]:
    return {name: _exactly(kind), **{f"{name}.{path}": test for path, test in parts.items()}}


_CHANNEL, _SPATIAL = "timm.layers.cbam.ChannelAttn", "timm.layers.cbam.SpatialAttn"
_CHANNEL_PARTS: dict[str, Test] = {
    "fc1": _is_projection,
    "act": _is_unhooked,
    "fc2": _is_projection,
    "gate": _is_unhooked,
}
_SPATIAL_PARTS: dict[str, Test] = {
    "conv": _is_conv_unit,
    "conv.conv": _exactly("torch.nn.modules.conv.Conv2d"),
    "gate": _is_unhooked,
}
_CBAM_PARTS = _within("channel", _CHANNEL, _CHANNEL_PARTS) | _within("spatial", _SPATIAL, _SPATIAL_PARTS)
_SK_PARTS = _within(
    "attn",
    "timm.layers.selective_kernel.SelectiveKernelAttn",
    {"fc_reduce": _is_projection, "bn": _is_unhooked, "act": _is_unhooked, "fc_select": _is_projection},
)

KNOWN = {
    "timm.layers.squeeze_excite.SEModule": _se("fc1", "act", "fc2", "gate", "bn"),
    "timm.layers.squeeze_excite.EffectiveSEModule": Known(
        "se", _effective_se, {"fc": _is_projection, "gate": _is_unhooked}
    ),
    "timm.models.senet.SEModule": _se("fc1", "relu", "fc2", "sigmoid"),
    "timm.models._efficientnet_blocks.SqueezeExcite": _se("conv_reduce", "act1", "conv_expand", "gate"),
    "torchvision.ops.misc.SqueezeExcitation": _se(
        "fc1", "activation", "fc2", "scale_activation", avgpool=_is_global_mean
    ),
    "timm.layers.cbam.CbamModule": Known("cbam", _cbam, _CBAM_PARTS),
    _CHANNEL: Known("cbam", _channel_half, _CHANNEL_PARTS),
    _SPATIAL: Known("cbam", _spatial_half, _SPATIAL_PARTS),
    "timm.layers.selective_kernel.SelectiveKernel": Known("sk", _sk, _SK_PARTS),
}


def is_intact(block: nn.Module, known: Known) -> bool:
    """Whether the block still computes its formula: nothing is hooked, patched, wrapped, resized or quantised."""
    for path, test in known.parts.items():
        module: Any = block
        for name in path.split("."):  # the test of each module on the way has passed
            module = module._modules.get(name)
        if not test(module):
            return False
    return bool(ops.original_name(base_of(block))) and "_scale" not in block.__dict__


def _pays(block: nn.Module, x: Tensor) -> bool:
    """On a small map the block's own forward is faster than kernels launched one by one."""
    if block.recorder is not None or not ops.use_kernels(x):
        return True
    return ops.is_large(x, SMALLEST if torch.is_grad_enabled() else 8 * SMALLEST)


def is_fused(module: object) -> bool:
    return hasattr(type(module), "excite_known")


def methods(base: Any) -> dict[str, Any]:
    known = KNOWN[f"{base.__module__}.{base.__qualname__}"]

    def attend(self: nn.Module, x: Tensor, **tail: Any) -> Tensor:
        if not isinstance(x, torch.fx.Proxy) and x.ndim == 4 and _pays(self, x) and is_intact(self, known):
            return known.attend(self, x, **tail)
        norm = tail.pop("norm", None)
        return ops.attend(base.forward(self, x if norm is None else norm(x)), **tail)

    @wraps(base.forward)
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        return ops.attend_in(self, None, self, x) if known.kind != "sk" and ops.use_kernels(x) else attend(self, x)

    return {"excite_known": known, "forward": forward, "attend": attend, "recorder": None, "noted": Attention.noted}
