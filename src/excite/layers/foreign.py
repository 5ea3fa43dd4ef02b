"""The weights of other people's SE, CBAM, SK and ECA, under the keys of Excite's layers."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

# Each pattern is the start of a key. They are tried in turn, and the first that matches applies.
_LINEAR = (
    (r"(fc1|conv_reduce|fc\.0|mlp\.1)\.", "fc1."),  # timm and torchvision; EfficientNet; popular copies; CBAM's authors
    (r"(fc2|conv_expand|fc\.2|mlp\.3)\.", "fc2."),
)
_RENAMED = (
    *_LINEAR,
    *((rf"(channel|ChannelGate)\.{old}", f"channel.{new}") for old, new in _LINEAR),
    (r"(spatial\.conv|SpatialGate\.spatial)\.(?P<part>conv|bn)\.", r"spatial.\g<part>."),
    (r"(conv|spatial)\.(?P<part>conv|bn)\.", r"\g<part>."),  # a spatial half by itself
    (r"paths\.0\.", ""),
    (r"paths\.(\d+)\.conv\.", lambda match: f"branches.convs.{int(match[1]) - 1}."),
    (r"paths\.(\d+)\.bn\.", lambda match: f"branches.norms.{int(match[1]) - 1}."),
    (r"attn\.fc_(reduce|select)\.", r"branches.\1."),
    (r"attn\.bn\.", "branches.bn."),
)
_MAXIMUM_FIRST = re.compile(r"SpatialGate\.spatial\.conv\.weight")  # CBAM's authors stack it before the mean


def translated(state: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A layer's state with the keys and shapes of `own`, that of Excite's layer. What fits neither is left as it is."""
    result = {}
    for key, value in state.items():
        names = (re.sub(f"^{old}", new, key) for old, new in _RENAMED if re.match(old, key))  # type: ignore[call-overload]
        name = key if key in own else next((name for name in names if name in own), key)
        is_authors_half = key == "spatial.conv.weight" and name == "conv.weight"
        if name in own and isinstance(value, Tensor):
            value = _fitted(key, value.flip(1) if _MAXIMUM_FIRST.match(key) or is_authors_half else value, own[name])
        result[name] = value
    for key, like in own.items():
        if key.rpartition(".")[2] == "gain":  # theirs is the paper's formula
            result.setdefault(key, torch.ones_like(like))
        elif re.search(r"fc[12]\.bias$", key) and key.replace("bias", "weight") in result:
            result.setdefault(key, torch.zeros_like(like))
    return result


def _fitted(key: str, value: Tensor, like: Tensor) -> Tensor:
    if like.ndim == 2 and value.shape[:2] == like.shape and value.numel() == like.numel():  # a 1×1 convolution
        return value.flatten(1)
    path = re.match(r"paths\.(\d+)\.conv\.weight", key)
    if path and value.ndim == like.ndim and value.size(1) < like.size(1) and not like.size(1) % value.size(1):
        # timm's SK gives each branch its own share of the channels, which is a zero weight on the others.
        whole, width = value.new_zeros(len(value), like.size(1), *value.shape[2:]), value.size(1)
        whole[:, int(path[1]) * width :][:, :width] = value
        return whole
    return value
