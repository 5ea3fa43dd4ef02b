"""Runs a pass on the kernels of its device: checks the operands, allocates the results and joins partial sums."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .choice import NotNow, kernels_for, report_fault, thread
from .layout import dense, is_channels_last
from .passes import Flags, Tensors
from .program import Program, trace
from .reference import wide_dtype


class Job(NamedTuple):
    """What a back end's `prepare` is asked to run."""

    name: str
    operands: Tensors  # on the meta device
    flags: Flags
    program: Program
    results: tuple[str, ...]
    samples: int
    rows: int
    columns: int
    sample_strides: tuple[int, ...]  # for each operand; 0 if all samples share it
    device: torch.device


class Kernel(NamedTuple):
    """A back end's answer. It splits each sample into tiles, and each tile writes its own partial reductions."""

    launch: Callable[[list[Tensor]], None]  # takes the operands, then the results
    row_tiles: int
    column_tiles: int


class Launcher(NamedTuple):
    """A kernel, with what has to be done around it for operands of one form."""

    launch: Callable[[list[Tensor]], None]
    channels_last: bool
    copies: tuple[tuple[int, bool], ...]  # operands in the wrong layout, and whether they are maps
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...] | None, ...]  # None for a map
    joins: tuple[tuple[int, str], ...]  # results that come in parts
    empty: Callable[[tuple[int, ...]], Tensor]  # allocates a reduction


def run(name: str, operands: Tensors, flags: Flags) -> Tensors:
    """Run a pass. The first operand is x, whose layout and dtype the result `out` takes."""
    tensors = list(operands.values())
    forms = [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]
    try:
        launcher = _launcher(name, tuple(operands), flags, thread.recording_for, *forms)
    except NotNow:
        launcher = None
    if launcher is not None:
        return run_with(launcher, tensors)
    last, results = is_channels_last(tensors[0]), reference.run(name, operands, flags)
    wide = wide_dtype(tensors[0].dtype)
    return {key: dense(t, last) if key == "out" else t.to(wide).contiguous() for key, t in results.items()}


def run_with(launcher: Launcher, tensors: list[Tensor]) -> Tensors:
    for i, is_map in launcher.copies:
        tensors[i] = dense(tensors[i], is_map and launcher.channels_last)
    x = tensors[0]
    results = [torch.empty_like(x) if shape is None else launcher.empty(shape) for shape in launcher.shapes]
    launcher.launch(tensors + results)
    if launcher.joins:
        parts = results.copy()
        for i, how in launcher.joins:
            if how in ("ties", "winner"):
                parts[i] *= parts[i - 1] == results[i - 1].unsqueeze(1)
            results[i] = parts[i].amax(1) if how in ("max", "winner") else parts[i].sum(1)
    return dict(zip(launcher.names, results, strict=True))


def _trace(name: str, operands: Tensors, flags: Flags) -> tuple[Program, tuple[str, ...], dict[str, int]]:
    x = operands["x"]
    last = is_channels_last(x)
    dtypes = {key: str(t.dtype).removeprefix("torch.") for key, t in operands.items()}
    channels, pixels = x.size(1), math.prod(x.shape[2:])
    lengths = {"row": pixels, "column": channels} if last else {"row": channels, "column": pixels}
    return *trace(name, dtypes, flags, last), lengths


def job_for(name: str, operands: Tensors, flags: Flags, device: torch.device) -> Job:
    program, results, lengths = _trace(name, operands, flags)
    samples = operands["x"].size(0)
    strides = tuple(tensor.numel() // samples if tensor.ndim > 1 else 0 for tensor in operands.values())
    return Job(name, operands, flags, program, results, samples, lengths["row"], lengths["column"], strides, device)


@functools.lru_cache(maxsize=8192)
def _launcher(
    name: str, keys: tuple[str, ...], flags: Flags, recording_for: torch.device | None, *forms: tuple
) -> Launcher | None:
    """None if the kernel is faulty."""
    tensors = [torch.empty_strided(shape, stride, dtype=dtype, device="meta") for shape, stride, dtype, _ in forms]
    x, device = tensors[0], forms[0][3]
    job = job_for(name, dict(zip(keys, tensors, strict=True)), flags, recording_for or device)
    for i, (operand, tensor) in enumerate(zip(job.program.operands, tensors, strict=True)):
        length = job.rows if operand.role == "row" else job.columns
        fitting = [x.shape] if operand.role == "map" else [(job.samples, length), (length,)]
        if tensor.shape not in fitting or forms[i][3] != device or not tensor.is_floating_point():
            raise ValueError(  # kernels take raw addresses, so nothing may get past this
                f"{keys[i]} should be floating point of shape {tuple(fitting[0])} on {device}, "
                f"but is {tensor.dtype} of shape {tuple(tensor.shape)} on {forms[i][3]}"
            )
    try:
        return launcher_for(job, kernels_for(job.device).prepare(job), device)
    except (NotNow, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if recording_for is not None:
            raise
        report_fault(device, error)
        return None


def launcher_for(job: Job, kernel: Kernel, device: torch.device | None = None) -> Launcher:
    """`device` is that of the tensors, if they are stand-ins."""
    x, program, samples = job.operands["x"], job.program, job.samples
    last, lengths = is_channels_last(x), {"row": job.rows, "column": job.columns}
    is_map = [operand.role == "map" for operand in program.operands]
    copies = [(i, is_map[i]) for i, t in enumerate(job.operands.values()) if dense(t, is_map[i] and last) is not t]
    parts = {"map": 1, "row": kernel.column_tiles, "column": kernel.row_tiles}

    def shape_of(role: str) -> tuple[int, ...] | None:
        if role == "map":
            return None
        return (samples, parts[role], lengths[role]) if parts[role] > 1 else (samples, lengths[role])

    shapes = tuple(shape_of(result.role) for result in program.results)
    joins = tuple((i, how) for i, (role, how, _) in enumerate(program.results) if parts[role] > 1)
    empty = functools.partial(torch.empty, dtype=wide_dtype(x.dtype), device=device or job.device)
    return Launcher(kernel.launch, last, tuple(copies), job.results, shapes, joins, empty)


# The same through the dispatcher, for torch.compile and whatever else must see each operation.

torch.library.define("excite::run", "(str name, str keys, Tensor[] operands, str flags) -> Tensor[]")


@torch.library.impl("excite::run", ("cpu", "cuda"))
def _run_op(name: str, keys: str, operands: list[Tensor], flags: str) -> list[Tensor]:
    return list(run(name, dict(zip(keys.split(), operands, strict=True)), tuple(flags.split())).values())


@torch.library.register_fake("excite::run")
def _run_fake(name: str, keys: str, operands: list[Tensor], flags: str) -> list[Tensor]:
    program, _, lengths = _trace(name, dict(zip(keys.split(), operands, strict=True)), tuple(flags.split()))
    x = dense(operands[0], is_channels_last(operands[0]))
    return [
        torch.empty_like(x) if role == "map" else x.new_empty((x.size(0), lengths[role]), dtype=wide_dtype(x.dtype))
        for role, _, _ in program.results
    ]


def run_dispatched(name: str, operands: Tensors, flags: Flags) -> Tensors:
    _, names = trace(name, dict.fromkeys(operands, ""), flags, False)
    results = torch.ops.excite.run(name, " ".join(operands), list(operands.values()), " ".join(flags))
    return dict(zip(names, results, strict=True))
