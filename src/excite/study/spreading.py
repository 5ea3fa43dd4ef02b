"""How many runs of a study train at once, and where.

It is estimated from sizes and never timed, as a run's last bits depend on its number of threads.
"""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ..training.footprint import footprint, output_sizes
from ..training.setup import Setup
from ..training.variants import Variant
from .workers import Seat

_START_SECONDS = 6  # of a process, which imports torch and timm and loads kernels
_PROCESS_BYTES = 1 << 30
_FLOPS = {"cpu": 1.5e11, "cuda": 3e13}  # a second, of a core or a GPU
_SERIAL = 0.1  # the part of a CPU's arithmetic that more threads do not shorten
_LAYER_SECONDS = 5e-5  # of Python for a layer in a step
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


class Demand(NamedTuple):
    """Of one run."""

    arithmetic: float  # seconds, on one core or GPU
    python: float  # seconds
    memory: int  # bytes, at most

    def seconds(self, runs: int, processes: int, threads: int) -> float:
        one = self.python + self.arithmetic * (_SERIAL + (1 - _SERIAL) / threads)
        return math.ceil(runs / processes) * one + _START_SECONDS * (processes > 1)


def demand_of(setup: Setup, variants: Sequence[Variant], device: torch.device) -> Demand:
    """That of the heaviest model. Gates add little to it."""
    shape, recipe, demands = setup.preprocessing.shape, setup.recipe, []
    images = recipe.epochs * len(setup.data.train)
    batch = min(recipe.batch_size, len(setup.data.train))
    for variant in {variant.model: variant for variant in reversed(variants)}.values():  # each model's first
        model = setup.build(variant)
        (parameters, flops), outputs = footprint(model, shape), output_sizes(model, shape)
        arithmetic = 3 * flops * images / _FLOPS[device.type]  # backward is twice forward
        # Weights, gradients, two moments and a checkpoint's two copies; half as much again for gates and scratch.
        memory = _PROCESS_BYTES + int(1.5 * 4 * (6 * parameters + batch * sum(outputs)))
        demands.append(Demand(arithmetic, _LAYER_SECONDS * len(outputs) * images / batch, memory))
    return Demand(*map(max, zip(*demands, strict=True)))


def can_spread(device: torch.device) -> bool:
    return os.name == "posix" and device.type in _FLOPS  # processes share the images by inheriting a file


def on_cores(demand: Demand, runs: int, jobs: int | None, threads: int | None) -> list[Seat]:
    """`jobs` is the user's number of processes, and `threads` what each had when the study began."""
    cores = torch.get_num_threads()
    most = max(1, min(cores, runs, free_memory() // demand.memory))
    if jobs:
        threads = max(1, cores // min(jobs, runs))
    elif threads:
        threads = min(threads, cores)
        jobs = min(most, cores // threads)
    else:
        jobs = min(range(1, most + 1), key=lambda count: demand.seconds(runs, count, cores // count))
        threads = cores // jobs
    return [Seat(torch.device("cpu"), threads)] * jobs


def on_gpus(demand: Demand, runs: int, jobs: int | None, first: torch.device) -> list[Seat]:
    """One process on `first`, and one on each other GPU that has room."""
    others = [torch.device("cuda", index) for index in range(torch.cuda.device_count()) if index != first.index]
    most = max(1, min(1 + len(others), free_memory() // (3 * _PROCESS_BYTES)))  # CUDA's libraries take the rest
    count = jobs or min(range(1, most + 1), key=lambda count: demand.seconds(runs, count, 1))
    roomy = (gpu for gpu in others if torch.cuda.mem_get_info(gpu)[0] >= demand.memory)
    gpus = [first, *itertools.islice(roomy, count - 1)]
    return [Seat(gpu, max(1, torch.get_num_threads() // len(gpus))) for gpu in gpus]


def free_memory() -> int:
    """Bytes. In a container, psutil tells of the whole machine."""
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    own = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(int(limit) - own for limit in limits if limit.isdigit())])
