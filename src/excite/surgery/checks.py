"""The numeric checks of `attach` and `fuse`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .. import ops
from ..kernels.choice import observing
from ..layers.base import parts_of_gates
from . import examples

_HOW_TO_GO_ON = "Please report this, and until it is mended set EXCITE_BACKEND=reference"


@contextlib.contextmanager
def awake(model: nn.Module) -> Iterator[None]:
    """With the zeros that norms, convolutions and gates start from moved off zero, where they would hide a fault."""
    in_gates = parts_of_gates(model)
    zeros = [
        (module, name, parameter)
        for module in model.modules()
        if module in in_gates or _is_norm_or_convolution(module)
        for name, parameter in module._parameters.items()
        if type(parameter) is nn.Parameter and parameter.numel() and not parameter.is_meta and not parameter.any()
    ]
    try:
        for module, name, parameter in zeros:
            values = examples.noise(parameter, *parameter.shape) * 0.25 * parameter[:1].numel() ** -0.5
            module._parameters[name] = nn.Parameter(values, parameter.requires_grad)
        yield
    finally:
        for module, name, parameter in zeros:
            module._parameters[name] = parameter


def _is_norm_or_convolution(module: Any) -> bool:
    """Not just any module: an attention layer of timm's caches what it computes from its zeros."""
    is_norm = any("Norm" in kind.__name__ for kind in type(module).__mro__)
    return (is_norm or isinstance(module, nn.modules.conv._ConvNd)) and all(p.ndim for p in module.parameters(False))


def check_routes(model: nn.Module, example: Any) -> None:
    """Raise unless the routes that the model takes for a user give what plain PyTorch gives.

    Each chain is compared by itself and then passes PyTorch's result on, as a whole model may blow rounding up, or
    sort boxes by it. So the model's output must come out as it does without a flow.
    """
    names = {module: name or "the model" for name, module in model.named_modules()}

    def compare(pending: ops.Pending) -> Tensor:
        # On an example of zeros, a fault could hide, and InstanceNorm would give nothing but rounding.
        x, noisy = pending.x, pending.x + examples.noise(pending.x, *pending.x.shape)
        with ops.reference_here():
            pending.x = noisy.clone()
            expected = pending.in_turn()
        for is_private in (False, True):  # the second call takes the short cuts that the first has set up
            pending.x, pending.is_private = noisy, is_private
            with observing(None):
                if not examples.same_outputs(expected, pending.on_kernels()):
                    name = names.get(pending.norm if pending.gate is None else pending.gate, "a layer")
                    raise ValueError(f"on Excite's kernels, {name} differs from plain PyTorch. {_HOW_TO_GO_ON}")
        with ops.reference_here():
            pending.x = x
            return pending.in_turn()

    try:
        with awake(model):
            expected = examples.run(model, example)
            with observing(compare):
                is_same = examples.same_outputs(expected, examples.run(model, example, on_kernels=True))
            if not is_same and examples.same_outputs(expected, examples.run(model, example)):  # or it keeps a state
                raise ValueError(f"with its layers joined, the model differs from plain PyTorch. {_HOW_TO_GO_ON}")
    finally:
        ops.forget(model)
