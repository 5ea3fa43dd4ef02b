"""Other libraries' attention blocks on Excite's kernels, with their own parameters and activations."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..layers.base import Attention, Formula, normalise, project
from ..layers.cbam import spatial_logits
from ..layers.se import excitation
from ..layers.sk import selection

SMALLEST = 1 << 17  # elements, when training on a GPU


class Known(NamedTuple):
    kind: str
    bypassed: tuple[str, ...]  # plain convolutions whose weights are used without calling them
    attend: Callable[..., Tensor]  # (block, x, **tail)


class _Weights(NamedTuple):
    """Of a bypassed 1×1 convolution. The module's other settings would make a tape slower to find."""

    weight: Tensor
    bias: Tensor | None


def _on_pixel(module: nn.Module, x: Tensor) -> Tensor:
    """A norm that expects `[N, C, 1, 1]`, on `[N, C]`."""
    return x if type(module) is nn.Identity else normalise(module, x.unsqueeze(-1).unsqueeze(-1)).flatten(1)


def _se_gate(
    fc1: Any, norm: nn.Module | None, activation: nn.Module, fc2: Any, squash: nn.Module, *pooled: Tensor
) -> Tensor:
    def activate(hidden: Tensor) -> Tensor:
        return activation(hidden if norm is None else _on_pixel(norm, hidden))

    return squash(excitation(pooled, fc1, activate, fc2))


def _effective_gate(fc: Any, squash: nn.Module, pooled: Tensor) -> Tensor:
    return squash(project(fc, pooled))


def _on_average(formula: Formula, mean: Tensor, peak: Tensor) -> Tensor:
    return formula(0.5 * (mean + peak))


def _squeeze(block: Any, x: Tensor, formula: Formula, **tail: Any) -> Tensor:
    statistics: tuple[str, ...] = ("mean",)
    if block.__dict__.get("add_maxpool"):
        statistics, formula = ("mean", "max"), partial(_on_average, formula)
    return ops.attend(x, ops.ChannelGate(statistics, block.noted("channel", formula)), **tail)


def _se(fc1: str, activation: str, fc2: str, squash: str, norm: str = "") -> Known:
    def attend(block: Any, x: Tensor, **tail: Any) -> Tensor:
        parts = block._modules
        first, last = parts[fc1], parts[fc2]
        first, last = _Weights(first.weight, first.bias), _Weights(last.weight, last.bias)
        formula = partial(_se_gate, first, parts[norm] if norm else None, parts[activation], last, parts[squash])
        return _squeeze(block, x, formula, **tail)

    return Known("se", (fc1, fc2), attend)


def _effective_se(block: Any, x: Tensor, **tail: Any) -> Tensor:
    return _squeeze(block, x, partial(_effective_gate, block.fc, block.gate), **tail)


def _channel_gate(block: Any, half: Any) -> ops.ChannelGate:
    formula = partial(_se_gate, half.fc1, None, half.act, half.fc2, half.gate)
    return ops.ChannelGate(("mean", "max"), block.noted("channel", formula))


def _pixel_gate(conv: Any, norm: nn.Module, squash: nn.Module, pooled: Tensor) -> Tensor:
    return squash(spatial_logits(pooled, conv, norm))


def _spatial_gate(block: Any, half: Any) -> Formula:
    return block.noted("spatial", partial(_pixel_gate, half.conv.conv, half.conv.bn, half.gate))


def _cbam(block: Any, x: Tensor, **tail: Any) -> Tensor:
    return ops.attend(x, _channel_gate(block, block.channel), _spatial_gate(block, block.spatial), **tail)


def _channel_half(block: Any, x: Tensor, **tail: Any) -> Tensor:
    return ops.attend(x, _channel_gate(block, block), **tail)


def _spatial_half(block: Any, x: Tensor, **tail: Any) -> Tensor:
    return ops.attend(x, None, _spatial_gate(block, block), **tail)


def _sk_weights(reduce: Any, norm: nn.Module, activation: nn.Module, select: Any, mean: Tensor) -> Tensor:
    return selection(mean, reduce, partial(_on_pixel, norm), activation, select)


def _sk(block: Any, x: Tensor) -> Tensor:
    attn, paths = block.attn, list(block.paths)
    width = block.in_channels // len(paths)
    inputs = [x.narrow(1, m * width, width) if block.split_input else x for m in range(len(paths))]
    formula = block.noted("branch", partial(_sk_weights, attn.fc_reduce, attn.bn, attn.act, attn.fc_select))
    if all(ops.is_bypassable(p) and p.aa is None and type(getattr(p.bn, "act", None)) is nn.ReLU for p in paths):
        branches = [(ops.call_dilated(path.conv, part), path.bn) for path, part in zip(paths, inputs, strict=True)]
        return ops.select(branches, formula, relu_first=True)
    return ops.select([(path(part), None) for path, part in zip(paths, inputs, strict=True)], formula)


KNOWN = {
    "timm.layers.squeeze_excite.SEModule": _se("fc1", "act", "fc2", "gate", "bn"),
    "timm.layers.squeeze_excite.EffectiveSEModule": Known("se", ("fc",), _effective_se),
    "timm.models.senet.SEModule": _se("fc1", "relu", "fc2", "sigmoid"),
    "timm.models._efficientnet_blocks.SqueezeExcite": _se("conv_reduce", "act1", "conv_expand", "gate"),
    "torchvision.ops.misc.SqueezeExcitation": _se("fc1", "activation", "fc2", "scale_activation"),
    "timm.layers.cbam.CbamModule": Known("cbam", ("channel.fc1", "channel.fc2", "spatial.conv.conv"), _cbam),
    "timm.layers.cbam.ChannelAttn": Known("cbam", ("fc1", "fc2"), _channel_half),
    "timm.layers.cbam.SpatialAttn": Known("cbam", ("conv.conv",), _spatial_half),
    "timm.layers.selective_kernel.SelectiveKernel": Known("sk", ("attn.fc_reduce", "attn.fc_select"), _sk),
}


def is_intact(block: nn.Module, known: Known) -> bool:
    """Whether the modules that the kernels bypass are still plain: not hooked, pruned, wrapped or quantised."""
    for path in known.bypassed:
        module: Any = block
        for name in path.split("."):
            module = module._modules.get(name)
            if module is None or not ops.is_bypassable(module):
                return False
        if type(module) is not nn.Conv2d:
            return False
    return True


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
        if (isinstance(x, torch.fx.Proxy) or x.ndim == 4) and _pays(self, x) and is_intact(self, known):
            return known.attend(self, x, **tail)
        norm = tail.pop("norm", None)
        return ops.attend(base.forward(self, x if norm is None else norm(x)), **tail)

    @wraps(base.forward)
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        return ops.attend_in(self, None, self, x) if known.kind != "sk" and ops.use_kernels(x) else attend(self, x)

    return {"excite_known": known, "forward": forward, "attend": attend, "recorder": None, "noted": Attention.noted}
