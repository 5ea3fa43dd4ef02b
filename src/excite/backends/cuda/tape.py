"""A tape on a GPU: its passes, and all that comes between them, as one launch."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...tapes.slots import SCRATCH, Places
from .devices import Launcher, gpu_of
from .fusion import Fusion
from .kernel import COUNTERS, place_in_scratch, write_kernel
from .lowering import Operation, PassCall
from .phases import in_phases


class Tape:
    def __init__(
        self, launches: Sequence[Operation | PassCall], places: Places, slots: int, device: torch.device
    ) -> None:
        fusion = Fusion(places)
        for item in launches:
            fusion.add(item)
        phases = in_phases(fusion.finish(), set(fusion.given.values()))
        self._scratch, self._gpu = place_in_scratch(phases), gpu_of(device)
        self.source = source = write_kernel(phases)
        # Positions in the scratch memory followed by the tensors of `play`.
        self._taken = [slot - SCRATCH for slot in source.slots if slot != COUNTERS]
        self._maps = [self._taken.index(slot - SCRATCH) for slot in source.maps]

    @functools.cached_property
    def _launcher(self) -> Launcher:
        return self._gpu.launcher(self.source)

    def play(self, x: Tensor, tensors: Sequence[Tensor | None]) -> None:
        """`tensors` fill the slots from the workspace on."""
        held: list = [x.new_empty(self._scratch, dtype=torch.uint8) if self._scratch else None, *tensors]
        addresses = [held[i].data_ptr() for i in self._taken]
        for i in self._maps:
            if addresses[i] % 16:  # a slice of a larger tensor, which the kernel only reads
                held.append(held[self._taken[i]].clone())
                addresses[i] = held[-1].data_ptr()
        self._launcher(addresses)
