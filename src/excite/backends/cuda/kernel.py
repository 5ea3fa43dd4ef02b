"""Phases of tasks as one Triton kernel.

Blocks number themselves from a counter, in the order in which they start, and the number gives each its task. A block
waits until a second counter shows that all the blocks of earlier phases are done. Those have started before it, so it
cannot wait for ever, however few blocks the device runs at once. The last to finish sets both counters back to zero.
"""

import itertools
from typing import NamedTuple

import torch

from ...tapes.slots import SCRATCH, aligned
from . import small, sweep
from .tasks import Loop, Product, Sweep, Task
from .terms import Buffer, loads_in
from .text import Text

COUNTERS = 0  # their slot
COUNTER_BYTES = 256  # a cache line for each

# An acquiring look at the counter empties the multiprocessor's cache, so only the first and the last are such.
_WAIT = """\
if earlier > 0:
    if tl.atomic_add(done, 0, sem="acquire") < earlier:
        while tl.atomic_add(done, 0, sem="relaxed") < earlier:
            pass
        while tl.atomic_add(done, 0, sem="acquire") < earlier:
            pass"""
# The barrier lets one thread speak for all: each has stored its results.
_FINISH = """\
tl.debug_barrier()
if tl.atomic_add(done, 1, sem="release") == {blocks} - 1:
    tl.store(started, 0)
    tl.store(done, 0)"""


class KernelText(NamedTuple):
    text: str
    blocks: int
    slots: tuple[int, ...]  # its first arguments are their addresses
    numbers: tuple[float, ...]  # the other arguments
    maps: tuple[int, ...]  # the slots that must be aligned to 16 bytes


def place_in_scratch(phases: list[list[Task]]) -> int:
    """Give a place to each buffer that has none. Returns the bytes that they take."""
    size = 0
    for task in itertools.chain(*phases):
        for buffer in (*task.writes, *(term.buffer for term in loads_in(task.values))):
            if buffer is not None and buffer.place is None:
                buffer.place, size = (SCRATCH, size), size + aligned(buffer.length * buffer.dtype.itemsize)
    return size


def _blocks_of(task: Task) -> int:
    return sweep.blocks_of(task) if isinstance(task, Sweep) else small.blocks_of(task)


def _write_task(text: Text, task: Task) -> None:
    if isinstance(task, Loop):
        small.write_loop(text, task)
    elif isinstance(task, Product):
        small.write_product(text, task)
    else:
        sweep.write_sweep(text, task)


def _take_turn(text: Text, phase_starts: list[str]) -> None:
    """Define `index`, the block's number, and wait for the earlier phases."""
    text.add(
        f"started = {text.pointer(Buffer(torch.int32, COUNTER_BYTES // 4, (COUNTERS, 0)))}",
        f"done = started + {COUNTER_BYTES // 8}",
        'index = tl.atomic_add(started, 1, sem="relaxed")',
        "earlier = 0",
        *(f"earlier = tl.where(index >= {start}, {start}, earlier)" for start in phase_starts),
        *_WAIT.splitlines(),
    )


def _map_slots(tasks: list[Task]) -> tuple[int, ...]:
    sweeps = [task for task in tasks if isinstance(task, Sweep)]
    pairs = [pair for task in sweeps for pair in zip(task.job.program.operands, task.values, strict=True)]
    maps = [value.buffer for operand, value in pairs if operand.role == "map"]
    return tuple({buffer.place[0] for buffer in maps if buffer and buffer.place})


def write_kernel(phases: list[list[Task]]) -> KernelText:
    text, tasks = Text(), list(itertools.chain(*phases))
    ends = list(itertools.accumulate(map(_blocks_of, tasks)))
    bounds = ["0", *map(text.number, ends)]
    if len(phases) > 1:
        _take_turn(text, [bounds[first] for first in itertools.accumulate(map(len, phases[:-1]))])
    else:
        text.add("index = tl.program_id(0)")
    for task, (begin, end) in zip(tasks, itertools.pairwise(bounds), strict=True):
        with text.block(f"if (index >= {begin}) & (index < {end}):"):
            text.add(f"block = index - {begin}")
            _write_task(text, task)
    if len(phases) > 1:
        text.add(*_FINISH.format(blocks=bounds[-1]).splitlines())
    return KernelText(
        text.function("tape"), ends[-1], tuple(text.slots), tuple(text.numbers.values()), _map_slots(tasks)
    )
