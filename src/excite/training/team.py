"""The processes that train together under `torchrun`, and this one's device."""

import contextlib
import datetime
import gc
import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes and prints."""
        return self.rank == 0

    def alone(self) -> "Team":
        return Team(self.device)

    def gather[T](self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader[T](self, action: Callable[[], T]) -> T:
        """Run `action` on the leader only. Every process gets its result or its error, so none is left waiting."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = action()
            except (ValueError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


def choose_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.empty(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"there is no device {name!r} here: try --device cpu, or leave it out") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    return device


def _protocol(device: torch.device) -> str:
    """PyTorch for Windows has no NCCL. Gloo takes tensors on a GPU too, more slowly."""
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


@contextlib.contextmanager
def assemble(device_name: str | None) -> Iterator[Team]:
    device = choose_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(device)
        return
    # The optimisers import this. Were that after the group is made, its default arguments would keep the group alive.
    importlib.import_module("torch.distributed.nn")
    # A process that has finished its share of a comparison may wait for the length of a whole run.
    dist.init_process_group(_protocol(device), timeout=datetime.timedelta(days=7))
    try:
        yield Team(device, dist.get_rank(), dist.get_world_size())
    finally:
        gc.collect()  # a leftover DistributedDataParallel keeps the group's threads alive, and they abort at exit
        dist.destroy_process_group()
