"""Timing contestants fairly: interleaved, under one allocator, with the first call apart."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

Call = Callable[[], Any]
Clock = Callable[[], float]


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


def _seconds(call: Call, repeats: int, device: torch.device, clock: Clock) -> float:
    started = clock()
    for _ in range(repeats):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (clock() - started) / repeats


def race(
    calls: dict[str, Call], conditions: Conditions, fewest_rounds: int = 9, clock: Clock = time.perf_counter
) -> dict[str, dict[str, float]]:
    """Each contestant's median and quartiles in milliseconds, and the seconds of its first call, which compiles."""
    device = conditions.device
    first = {name: _seconds(call, 1, device, clock) for name, call in calls.items()}
    rough = {name: _seconds(call, 1, device, clock) for name, call in calls.items()}
    repeats = {name: math.ceil((0.02 if device.type == "cuda" else 0.002) / rough[name]) for name in calls}
    a_round = sum(rough[name] * repeats[name] for name in calls)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    gc.collect()
    shuffler = random.Random(0)  # a contestant inherits the heap and the cache of the one before it
    for _ in range(max(fewest_rounds, round(conditions.seconds * len(calls) / a_round))):
        for name in shuffler.sample(list(calls), len(calls)):
            samples[name].append(1000 * _seconds(calls[name], repeats[name], device, clock))
    quartiles = {name: statistics.quantiles(times, n=4, method="inclusive") for name, times in samples.items()}
    return {
        name: {
            "ms": round(q[1], 4),
            "low": round(q[0], 4),
            "high": round(q[2], 4),
            "first_call_s": round(first[name], 2),
        }
        for name, q in quartiles.items()
    }


def copy_bandwidth(conditions: Conditions) -> float:
    """Bytes read plus bytes written a second, copying a tensor that is far larger than any cache."""
    source = torch.ones(1 << 27, device=conditions.device)
    target = torch.zeros_like(source)
    return 2 * source.nbytes / (race({"copy": lambda: target.copy_(source)}, conditions)["copy"]["ms"] / 1000)


def compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=False)
