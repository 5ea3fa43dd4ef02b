"""Not keeping a gated map for the convolution after it."""

from typing import Any

from torch import Tensor

from .. import _compat
from ..tapes import replay

_SMALLEST = 1 << 16  # elements that are worth a hook


def write_again_for(output: Tensor, gated: Tensor) -> None:
    """Have a plain convolution's backward pass write its input again: a gate's output that nobody else has seen.

    The gate's own node keeps all that this takes, and runs later. It costs one pass, and saves a map.
    """
    conv: Any = output.grad_fn
    gate = gated.grad_fn
    if conv is None or not hasattr(gate, "recording") or gated.numel() < _SMALLEST:
        return
    is_direct = conv.name() == "ConvolutionBackward0" and conv.next_functions[0][0] is gate
    if is_direct and _compat.is_input_saved_plainly(conv) and (write_again := replay.writer_of(gate, gated)):
        _compat.drop_saved_input(conv, write_again)
