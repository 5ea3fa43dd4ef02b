"""What the suites share: their conditions, and a contest between Excite and its peers."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch

from .._timing import Call, Clock, race


@dataclass(frozen=True)
class Conditions:
    device: torch.device
    dtype: torch.dtype
    compile: bool = True  # whether the peers also run under torch.compile
    seconds: float = 0.3  # for each contestant, if its fewest rounds take less
    batch: int | None = None  # in place of a suite's own


@dataclass
class Contest:
    """One row of a table. The first contestant is the one that the others are measured against."""

    name: str
    case: str
    calls: dict[str, Call]
    traffic: int | None = None  # bytes that must move
    memory: dict[str, int] = field(default_factory=dict)  # bytes kept for the backward pass
    rounds: int = 9
    launches: dict[str, int] = field(default_factory=dict)
    clock: Clock = time.perf_counter


def copy_bandwidth(conditions: Conditions) -> float:
    """Bytes read plus bytes written a second, copying a tensor that is far larger than any cache."""
    source = torch.ones(1 << 27, device=conditions.device)
    target = torch.zeros_like(source)
    times = race({"copy": lambda: target.copy_(source)}, conditions.device, conditions.seconds)
    return 2 * source.nbytes / (times["copy"]["ms"] / 1000)


def compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=False)
