"""Not keeping a gated map for the convolution after it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import replay
from .autograd import Write, kernel_runner
from .plain import call_privately

_SMALLEST = 1 << 16  # elements that are worth a hook


def convolve_gated(conv: Callable[[Tensor], Tensor], gated: Tensor) -> Tensor:
    """`conv(gated)` for a gate's output that only the caller has seen, which the backward pass writes again.

    The gate's own node keeps all that this takes, and runs later. It costs one pass, and saves a map for each
    convolution that GCT precedes. Anything but a plain convolution might edit its input, and so keeps it.
    """
    output, may_drop = call_privately(conv, gated)
    if may_drop and type(output) is Tensor and output.grad_fn is not None:
        _drop_saved_input(output.grad_fn, gated)
    return output


def _drop_saved_input(conv: Any, gated: Tensor) -> None:
    gate: Any = gated.grad_fn
    if conv.name() != "ConvolutionBackward0" or conv.next_functions[0][0] is not gate or gated.numel() < _SMALLEST:
        return
    if conv._raw_saved_input.unpack_hook is not None:  # checkpointing or offloading has it already
        return
    if write_again := replay.writer_of(gate, gated) if hasattr(gate, "recording") else _writer(gate):
        conv._raw_saved_input.register_hooks(lambda tensor: None, write_again)


def _writer(gate: Any) -> Callable[[None], Tensor] | None:
    node, names, flags, saved_names = getattr(gate, "call", (None, (), (), ()))

    def write(_: None) -> Tensor:
        saved = gate.saved_tensors
        return Write.forward(kernel_runner(saved), dict(zip(saved_names, saved, strict=True)), flags, False)[0][0]

    return write if node is Write and "relu_last" not in flags and "residual" not in names else None
