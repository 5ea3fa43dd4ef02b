"""Timing calls fairly: interleaved, so that a change in the machine's load falls on all alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Call = Callable[[], Any]
Clock = Callable[[], float]
Pair = tuple[float, float]  # the baseline's milliseconds, and the other's


def _seconds(call: Call, repeats: int, device: torch.device, clock: Clock) -> float:
    started = clock()
    for _ in range(repeats):
        call()
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)
    return (clock() - started) / repeats


def race[Name](
    calls: Mapping[Name, Call],
    device: torch.device,
    seconds: float,
    fewest_rounds: int = 9,
    clock: Clock = time.perf_counter,
) -> dict[Name, dict[str, float]]:
    """Each contestant's median and quartiles in milliseconds, and the seconds of its first call, which compiles.

    There are as many rounds as give each about `seconds`, if that is more than `fewest_rounds`.
    """
    first = {name: _seconds(call, 1, device, clock) for name, call in calls.items()}
    rough = {name: _seconds(call, 1, device, clock) for name, call in calls.items()}
    repeats = {name: math.ceil((0.02 if device.type == "cuda" else 0.002) / rough[name]) for name in calls}
    a_round = sum(rough[name] * repeats[name] for name in calls)
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)  # a contestant inherits the heap and the cache of the one before it
    for _ in range(max(fewest_rounds, round(seconds * len(calls) / a_round))):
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


def in_pairs[Name](names: Sequence[Name], timed: Callable[[Name], dict[str, Pair]]) -> dict[Name, dict[str, float]]:
    """Milliseconds for contestants too large to exist all at once. `timed` races one against the first, by cost.

    Each time is the first's median over all races, times the ratio that the pair showed.
    """
    first, *others = dict.fromkeys(names)
    races = {name: timed(name) for name in others or [first]}
    found: dict[Name, dict[str, float]] = {name: {} for name in (first, *others)}
    for cost in next(iter(races.values())):
        typical = statistics.median(pairs[cost][0] for pairs in races.values())
        found[first][cost] = round(typical, 4)
        for name in others:
            baseline, own = races[name][cost]
            found[name][cost] = round(typical * own / baseline, 4)
    return found
