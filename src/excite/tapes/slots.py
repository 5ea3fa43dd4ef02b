"""Where a tape finds its memory.

A tape gives each address as a *slot* and an offset. The slots are: nothing (for constants), scratch memory, the
workspace that the forward pass leaves for the backward, the output, the inputs, and then dy and the gradients.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, UntypedStorage

from .lowering import held_as

SCRATCH, WORKSPACE, OUTPUT, INPUTS = 1, 2, 3, 4
_ALIGNMENT = 64  # bytes: the widest vector

Places = dict[UntypedStorage, tuple[int, int]]


class Recorded(Protocol):
    """A launch that a back end has noted and not run."""

    @property
    def tensors(self) -> Sequence[Tensor]: ...


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def room_for(tensor: Tensor) -> int:
    """The bytes that a stand-in's whole storage takes in a tape."""
    return aligned(tensor.untyped_storage().nbytes() // tensor.itemsize * held_as(tensor.dtype).itemsize)


def used_by(launches: Sequence[Recorded]) -> dict[UntypedStorage, Tensor]:
    return {tensor.untyped_storage(): tensor for launch in launches for tensor in launch.tensors}
