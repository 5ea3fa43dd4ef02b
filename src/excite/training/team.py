"""The processes that train together under `torchrun`, and this one's device."""

import contextlib
import datetime
import gc
import importlib
import itertools
import os
import pickle
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

_PATIENCE = datetime.timedelta(days=7)  # a process that has finished its share of a study may wait for a whole run
_PIECE_BYTES = 4 << 20  # a store refuses values of twice that
_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|TORCHELASTIC_RUN_ID")
_teams = itertools.count()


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
        outcome = self.gather(outcome)[0]
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


@dataclass(frozen=True)
class LooseTeam(Team):
    """Talks through `torchrun`'s store and has no process group, so that users' code in it trains by itself."""

    store: Any = None
    _rounds: Iterator[int] = field(default_factory=itertools.count)

    def gather[T](self, value: T) -> list[T]:
        turn, content = next(self._rounds), pickle.dumps(value)
        pieces = [content[start : start + _PIECE_BYTES] for start in range(0, len(content), _PIECE_BYTES)]
        for i, piece in enumerate(pieces):
            self.store.set(f"{turn}/{self.rank}/{i}", piece)
        self.store.set(f"{turn}/{self.rank}", str(len(pieces)))
        values = []
        for rank in range(self.size):
            count = int(self.store.get(f"{turn}/{rank}"))
            values.append(pickle.loads(b"".join(self.store.get(f"{turn}/{rank}/{i}") for i in range(count))))
        self.store.set(f"{turn}/{self.rank}/read", "")
        if self.leads:  # it may hold the store, so it must be the last to leave
            self.store.wait([f"{turn}/{rank}/read" for rank in range(self.size)])
        return values


@contextlib.contextmanager
def assemble_loosely() -> Iterator[Team]:
    """For the time, the environment no longer tells of `torchrun`, which Lightning and its like would act on."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(torch.device("cpu"))
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
    store.set_timeout(_PATIENCE)
    prefix = f"excite/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_teams)}"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if _TORCHRUN.fullmatch(name)}
    try:
        yield LooseTeam(torch.device("cpu"), rank, size, dist.PrefixStore(prefix, store))
    finally:
        os.environ.update(hidden)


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
    dist.init_process_group(_protocol(device), timeout=_PATIENCE)
    try:
        yield Team(device, dist.get_rank(), dist.get_world_size())
    finally:
        gc.collect()  # a leftover DistributedDataParallel keeps the group's threads alive, and they abort at exit
        dist.destroy_process_group()
