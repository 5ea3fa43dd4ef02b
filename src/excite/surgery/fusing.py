"""`fuse`: moving the attention that a model already has to the fast kernels."""

import re
from typing import Any

from torch import nn

from ..layers import Attention
from . import checks, examples, foreign, hosting, inverted, residual
from .plans import Plan, Site, Skip, is_within, summarise
from .subclass import Methods, base_of, convert, qualified_name

_LOOKS_LIKE_ATTENTION = re.compile(
    r"Excit|(^|[a-z_])(SE|SK)([A-Z_][a-z]|$)|CBAM|Cbam|Selective|(Channel|Spatial)(Att|Gate)|Eca"
)


def fuse(model: nn.Module) -> Plan:
    """Move timm's and torchvision's SE, CBAM and SK blocks to Excite's kernels, in place.

    Outputs, gradients, the state dict and the `Parameter` objects stay the same. Blocks are matched by their exact
    class, and each is checked numerically. The plan lists them, and those that were left, with the reason.
    """
    hosting.check_changeable(model)
    plan = Plan([])
    with hosting.all_or_nothing(model):
        done: str | None = None
        for name, block in model.named_modules():
            if done is not None and is_within(name, done):
                continue
            known = foreign.KNOWN.get(qualified_name(block))
            if isinstance(block, Attention):
                done = name
            elif known and (reason := _fuse_block(block, known)):
                done = name
                plan.skipped.append(Skip(name, reason))
            elif known:
                done = name
                plan.sites.append(Site(name, "in place", known.kind, _channels(block), host=name))
            elif _LOOKS_LIKE_ATTENTION.search(type(block).__name__) and not _holds_known(block):
                plan.skipped.append(Skip(name, f"{qualified_name(block)} is not a class whose formula Excite knows"))
        if not plan.sites:
            why = summarise(plan.skipped) or "it has no SE, CBAM or SK block of timm or torchvision; attach adds one"
            raise ValueError(f"nothing to fuse in {type(model).__name__}: {why}")
        for name, block in model.named_modules():
            methods = _methods_around(block)
            if methods and not _convert_if_same(block, methods):
                plan.skipped.append(Skip(name, "with its norms and activations fused, it computes something else"))
    return plan


def _methods_around(block: Any) -> Methods | None:
    """For a known block's norms and activations to join its fused gate. Inverted blocks gain even without one."""
    if base_of(block) is not type(block) or "forward" in block.__dict__:
        return None
    layout = residual.layout_of(block)
    if layout and foreign.is_fused(block._modules.get(layout.gate)):
        return residual.methods
    return inverted.methods if inverted.is_known(block) else None


def _holds_known(block: nn.Module) -> bool:
    return any(qualified_name(module) in foreign.KNOWN for module in block.modules())


def _channels(block: Any) -> int:
    """Of the block's input; 2 for a spatial gate, which takes any number."""
    return next(module.in_channels for module in block.modules() if hasattr(module, "in_channels"))


def _fuse_block(block: nn.Module, known: foreign.Known) -> str:
    """Why the block was left, if it was."""
    if base_of(block) is not type(block):
        return "it is already fused" if foreign.is_fused(block) else "it holds an attached gate"
    if "forward" in block.__dict__ or not foreign.is_intact(block, known):
        return "it or its layers are hooked, patched or replaced"
    if not _convert_if_same(block, foreign.methods):
        return "it computes something other than its class's formula"
    return ""


def _convert_if_same(block: nn.Module, methods: Methods) -> bool:
    like, channels = next(block.parameters()), _channels(block)
    x = examples.noise(like, 2, channels, 8, 8) + examples.noise(like, 2, channels, 1, 1)
    try:
        with checks.awake(block):
            expected = examples.run(block, x)
            convert(block, methods)
            if checks.really_gives(expected, block, x) and examples.same_outputs(expected, examples.run(block, x)):
                return True
    except (RuntimeError, AttributeError, KeyError, IndexError, ValueError):
        pass  # such as a child that has been replaced by one of another shape
    block.__class__ = base_of(block)
    return False
