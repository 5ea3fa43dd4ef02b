"""Running jobs in several processes, which end when their parent does."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

from .._machine import keep_freed_pages
from ..layers import kinds
from ..training.setup import Progress, Task
from ..training.team import choose_device

type Work[Job, Result] = Callable[[Job, torch.device, Progress], Result]


class Seat(NamedTuple):
    """Where one process works."""

    device: torch.device
    threads: int


def share_out[Job, Result](
    work: Work[Job, Result], jobs: Sequence[Job], seats: Sequence[Seat], files: Sequence[int], progress: Progress
) -> Generator[tuple[Job, Result], None, None]:
    """Each job with its result, as they finish. For other processes, `work` is pickled and they inherit `files`."""
    if len(seats) > 1 and len(jobs) > 1:
        with contextlib.ExitStack() as stack:
            pipes = [stack.enter_context(_worker(files)) for _ in seats[: len(jobs)]]
            yield from _supervise(work, jobs, dict(zip(pipes, seats, strict=False)), progress)
        return
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(seats[0].threads)
        for job in jobs:
            yield job, work(job, seats[0].device, progress)
    finally:
        torch.set_num_threads(before)


def _supervise[Job, Result](
    work: Work[Job, Result], jobs: Sequence[Job], seats: dict[Connection, Seat], progress: Progress
) -> Iterator[tuple[Job, Result]]:
    waiting = list(reversed(jobs))
    running: dict[Any, Job] = {}
    bars: dict[Any, Task] = {}

    def hand_on(pipe: Any) -> None:
        if waiting:
            running[pipe] = waiting.pop()
            _send(pipe, running[pipe])

    try:
        for pipe, seat in seats.items():
            _send(pipe, (work, seat, kinds.FILES))
            hand_on(pipe)
        while running:
            pipes: list[Any] = wait(list(running))
            for ready in pipes:
                match ready.recv():
                    case "bar", label, total:
                        bars[ready] = progress(label, total)
                    case "advance", steps, status:
                        bars[ready](steps, status)
                    case "error", error:
                        raise error
                    case "result", result:
                        job = running.pop(ready)
                        hand_on(ready)
                        yield job, result
    except (EOFError, ConnectionError):
        raise ChildProcessError("a training process was killed, perhaps for lack of memory: try --jobs 1") from None


def _send(pipe: Connection, message: object) -> None:
    pipe.send_bytes(pickle.dumps(message))  # `send` would put tensors into shared memory, which is often small


@contextlib.contextmanager
def _worker(files: Sequence[int]) -> Iterator[Connection]:
    """A new interpreter, as neither CUDA nor OpenMP survives a fork. In a group of its own, it gets no Ctrl-C."""
    near, far = Pipe()
    with far:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as w; w._serve(w.Connection({far.fileno()}))"],
            stdin=subprocess.PIPE,
            pass_fds=[far.fileno(), *files],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,
        )
    with near, process:
        try:
            yield near
        finally:
            process.kill()  # every file is replaced atomically, so this loses at most an epoch


def _serve(pipe: Connection) -> None:
    def progress(label: str, total: int) -> Task:
        _send(pipe, ("bar", label, total))
        return lambda steps=1, status=None: _send(pipe, ("advance", steps, status))

    threading.Thread(target=_end_with_parent, daemon=True).start()
    keep_freed_pages()
    try:
        work, seat, files = pipe.recv()
        for file in files:
            kinds.register_from(file)
        torch.set_num_threads(seat.threads)
        device = choose_device(str(seat.device))
        while True:
            _send(pipe, ("result", work(pipe.recv(), device, progress)))
    except (EOFError, ConnectionError):  # the parent has gone
        pass
    except Exception as error:
        error.add_note(traceback.format_exc())
        _send(pipe, ("error", error))


def _end_with_parent() -> None:
    """Or after a kill it would go on training, and hold the lock on its run."""
    os.read(sys.stdin.fileno(), 1)  # nothing is ever written, so this returns when the parent's end closes
    os._exit(1)
