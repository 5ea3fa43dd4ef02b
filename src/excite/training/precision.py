"""The type that convolutions run in while training. Weights, and the final scores, are always in float32."""

from collections.abc import Iterable

import torch
from torch import nn

from .. import _compat
from .recipes import Precision, Recipe


def precision_of(recipe: Recipe, device: torch.device) -> Precision:
    is_gpu_with_bfloat16 = device.type == "cuda" and fastest_precision(device) == "bfloat16"
    return recipe.precision or ("bfloat16" if is_gpu_with_bfloat16 else "float32")


def fastest_precision(device: torch.device, models: Iterable[nn.Module] = ()) -> Precision:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    is_faster = device.type == "cpu" and _cpu_multiplies_bfloat16() and not any(map(_has_depthwise, models))
    return "bfloat16" if is_faster else "float32"


def _has_depthwise(model: nn.Module) -> bool:
    """Their weights' gradients are so slow in bfloat16 that a step of MobileNet takes twice as long as in float32."""
    return any(isinstance(conv, nn.Conv2d) and 1 < conv.groups == conv.in_channels for conv in model.modules())


def check_precision(precision: Precision | None, device: torch.device) -> None:
    if precision == "bfloat16" and device.type == "cuda" and fastest_precision(device) != "bfloat16":
        raise ValueError("this GPU has no bfloat16: start anew, with --precision float16 or float32")


def _cpu_multiplies_bfloat16() -> bool:
    """oneDNN also takes bfloat16 on processors where it must emulate it, which is slower than float32."""
    features = torch.cpu.get_capabilities()
    is_native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return is_native and _compat.has_bfloat16_convolutions()


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Its cache of cast weights must be off for CUDA graphs."""
    if precision == "float32":
        return torch.autocast("cpu", enabled=False)
    return torch.autocast(device.type, getattr(torch, precision), cache_enabled=False)


def loss_scaler(device: torch.device, precision: Precision) -> torch.amp.GradScaler:
    """float16 would round small gradients to zero. For the other types this does nothing.

    A step that overflows is skipped and halves the scale, so that starts lower than usual: a short run has few steps.
    """
    return torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=precision == "float16")
