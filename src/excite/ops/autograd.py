"""The passes as autograd nodes that write the gradient of a map only once.

Several passes read the same x. As ordinary nodes each would write a full-size gradient for autograd to add up. Here
only the first, `ChannelPool`, returns a gradient for x. It also outputs *carriers*: tensors with no content, named
`to_<operand>`. A later node takes them as inputs, and returns as their "gradient" what `passes.input_grad` needs from
it. Each carrier must have one consumer, or autograd would add up unrelated values, so none leaves this package.

The backward passes are themselves differentiable on the reference back end, which is where they run under
`create_graph=True`.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _compat
from .._version import __version__
from ..kernels import launch, reference
from ..kernels.choice import is_ordinary, is_watched
from ..kernels.passes import PASSES, Flags, Runner, Tensors

_MAP = ("x", "centre", "scale", "shift")


class AutogradNode(Protocol):
    @staticmethod
    def forward(run: Runner, inputs: Tensors, flags: Flags, recording: bool) -> tuple[list[Tensor], Tensors]:
        """The outputs, and what to save for `backward`."""

    @staticmethod
    def backward(run: Runner, saved: Tensors, grads: tuple[Tensor, ...], flags: Flags) -> Tensors:
        """Gradients by the name of the input. Those that no input asked for are dropped."""


def _pick(tensors: Tensors, *names: str) -> Tensors:
    return {name: tensors[name] for name in names if name in tensors}


def _options(flags: Flags, *names: str) -> Flags:
    return tuple([flag for flag in flags if flag.partition("=")[0] in names])


def _peak_flags(flags: Flags, recording: bool) -> Flags:
    """What the backward pass needs to find a maximum's places."""
    return ("winner",) if "peak=winner" in flags else ("ties",) if recording else ()


class ChannelPool:
    """Its flags name its outputs, statistics and carriers, in order. Those with a value follow."""

    @staticmethod
    def forward(run: Runner, inputs: Tensors, flags: Flags, recording: bool) -> tuple[list[Tensor], Tensors]:
        x = inputs["x"]
        wanted = tuple([name for name in flags if name in ("mean", "square", "magnitude", "max")])
        pooled = run("channel_pool", inputs, wanted + _peak_flags(flags, recording)) if wanted else {}
        outputs = [pooled[name] if name in wanted else _carrier(x, name) for name in flags if "=" not in name]
        return outputs, inputs | _pick(pooled, *(("winner",) if "winner" in pooled else ("max", "ties")))

    @staticmethod
    def backward(run: Runner, saved: Tensors, grads: tuple[Tensor, ...], flags: Flags) -> Tensors:
        operands = _pick(saved, "x", "centre", "direction", "max", "winner")
        for name, grad in zip(flags, grads, strict=False):
            operands[name[3:] if name.startswith("to_") else f"d_{name}"] = grad
        if "ties" in saved:
            operands["d_max"] = operands["d_max"] / saved["ties"]
        return {"x": run("input_grad", operands, _options(flags, "first", "statistic"))["out"]}


def _carrier(x: Tensor, name: str) -> Tensor:
    kind = PASSES["input_grad"].kinds[name[3:]]
    if kind == "Map":
        return x.new_empty_strided(x.shape, (0,) * x.ndim)
    length = x.size(1) if kind == "Channel" else x.numel() // (x.size(0) * x.size(1))
    return x.new_empty_strided((x.size(0), length), (0, 0), dtype=reference.wide_dtype(x.dtype))


class PixelPool:
    @staticmethod
    def forward(run: Runner, inputs: Tensors, flags: Flags, recording: bool) -> tuple[list[Tensor], Tensors]:
        source = _pick(inputs, *_MAP)
        pooled = run("pixel_pool", source, _peak_flags(flags, recording))
        return [pooled["mean"], pooled["max"]], source | _pick(pooled, "max", "ties", "winner")

    @staticmethod
    def backward(run: Runner, saved: Tensors, grads: tuple[Tensor, ...], flags: Flags) -> Tensors:
        if "winner" in saved:
            terms = {"d_pixel_mean": grads[0], "d_pixel_max": grads[1], "pixel_winner": saved["winner"]}
        else:
            terms = {"d_pixel_mean": grads[0], "d_pixel_max": grads[1] / saved["ties"], "pixel_max": saved["max"]}
        own = run("pixel_pool_grad", _pick(saved, *_MAP) | terms, ()) if "scale" in saved else {}
        sent = terms | {f"pool_{name}": saved[name] for name in ("scale", "shift") if name in saved}
        return own | {f"to_{name}": term for name, term in sent.items()}


class ActivatedPool:
    """It sends back what it shares with `Write`, as a second derivative may reach it and not that. `Write` sends dy
    through it, and so is sure to reach it."""

    @staticmethod
    def forward(run: Runner, inputs: Tensors, flags: Flags, recording: bool) -> tuple[list[Tensor], Tensors]:
        source = _pick(inputs, *_MAP, "slope")
        found = run("activated_pool", source, flags + ("derivatives",) * recording)
        outputs = [found.pop("value"), *[_carrier(inputs["x"], name) for name in _pick(inputs, "to_dy")]]
        return outputs, source | {f"by_{name}": derivative for name, derivative in found.items()}

    @staticmethod
    def backward(run: Runner, saved: Tensors, grads: tuple[Tensor, ...], flags: Flags) -> Tensors:
        if torch.is_grad_enabled():  # a second derivative must see how the first ones came about
            saved = ActivatedPool.forward(run, saved, flags, True)[1]
        own = {name.removeprefix("by_"): grads[0] * saved[name] for name in saved if name.startswith("by_")}
        shared = {f"to_{name}": tensor for name, tensor in _pick(saved, "scale", "shift", "slope").items()}
        return own | shared | {"to_d_activated": grads[0], "to_dy": grads[-1]}


class Write:
    @staticmethod
    def forward(run: Runner, inputs: Tensors, flags: Flags, recording: bool) -> tuple[list[Tensor], Tensors]:
        operands = {name: tensor for name, tensor in inputs.items() if not name.startswith("to_")}
        y = run("write", operands, flags)["out"]
        if _options(flags, "last") in ((), ("last=relu",)):  # no other activation needs the residual again
            operands.pop("residual", None)
        return [y], operands | {"y": y} if "last=relu" in flags else operands

    @staticmethod
    def backward(run: Runner, saved: Tensors, grads: tuple[Tensor, ...], flags: Flags) -> Tensors:
        own = run("write_grad", saved | {"dy": grads[0]}, flags)
        own["residual"] = own["to_dy"] = own.pop("out", grads[0])
        return own | {f"to_{name}": tensor for name, tensor in saved.items()}


_NODES: dict[str, AutogradNode] = {node.__name__: node for node in (ChannelPool, PixelPool, ActivatedPool, Write)}  # type: ignore[misc]


def kernel_runner(tensors: Any) -> Runner:
    return launch.run if all(map(is_ordinary, tensors)) and not is_watched() else launch.run_dispatched


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, node: AutogradNode, names: tuple[str, ...], flags: Flags, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, saved = node.forward(kernel_runner(tensors), dict(zip(names, tensors, strict=True)), flags, True)
        ctx.save_for_backward(*saved.values())
        ctx.call = node, names, flags, tuple(saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        node, names, flags, saved_names = ctx.call
        plain = torch.is_grad_enabled() or not all(map(_compat.has_storage, grads))  # create_graph, or vmap
        saved = dict(zip(saved_names, ctx.saved_tensors, strict=True))
        found = node.backward(reference.run if plain else kernel_runner(grads), saved, grads, flags)
        for name in names:
            if name.startswith("to_") and found[name].ndim == 1:  # a carrier has a row for each sample
                found[name] = found[name].expand(grads[0].size(0), -1)
        return None, None, None, *[found.get(name) for name in names]


def _apply(node: AutogradNode, inputs: Tensors, flags: Flags) -> list[Tensor]:
    tensors = inputs.values()
    if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        return list(_Function.apply(node, tuple(inputs), flags, *tensors))
    return node.forward(kernel_runner(tensors), inputs, flags, False)[0]


# Dynamo sees a node as this operator and leaves its inside to AOTAutograd. Were it to trace the Function itself, it
# would fix the backward as non-differentiable, and second derivatives would be silently wrong. The version is there
# to tell releases apart in the compiler's cache, which does not look inside either.
torch.library.define("excite::node", "(str node, str names, Tensor[] inputs, str flags, str version) -> Tensor[]")


@torch.library.impl("excite::node", "CompositeImplicitAutograd")
def _node_op(node: str, names: str, inputs: list[Tensor], flags: str, version: str) -> list[Tensor]:
    return _apply(_NODES[node], dict(zip(names.split(), inputs, strict=True)), tuple(flags.split()))


def call(node: str, inputs: Tensors, flags: Flags, fused: bool) -> list[Tensor]:
    """Run a node on the kernels or, under ordinary autograd and with no carriers, on the reference back end."""
    if not fused:
        return _NODES[node].forward(reference.run, inputs, flags, False)[0]
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.excite.node(node, " ".join(inputs), list(inputs.values()), " ".join(flags), __version__)
    return _apply(_NODES[node], inputs, flags)
