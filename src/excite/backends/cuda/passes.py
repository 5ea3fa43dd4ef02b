"""One pass on a GPU: noted for a tape, or else launched as a tape of its own."""

import math

import torch
from torch import Tensor

from ...kernels import reference
from ...kernels.choice import thread
from ...kernels.launch import Job, Kernel, job_for, launcher_for, run_with
from ...kernels.passes import PASSES
from ...tapes.slots import WORKSPACE
from . import sweep
from .checks import Compared, establish, random_like, smaller_maps, untrusted
from .devices import gpu_of
from .lowering import PassCall, note
from .tape import Tape


def prepare(job: Job) -> Kernel:
    if thread.launches is not None:
        # Always in parts, or a tape would take seconds to compile again for each way that its maps are tiled.
        tiling = sweep.tile(job, gpu_of(job.device).multiprocessors, least_parts=2)
        parts = max(2, tiling.row_tiles), max(2, tiling.column_tiles)
        return Kernel(lambda tensors: note(PassCall(job, tiling, tensors)), *parts)
    kernel, text = _alone(job)
    if untrusted(gpu_of(job.device), {text}):
        _check(job, text)
    return kernel


def probe(device: torch.device) -> None:
    """Raise if no kernel runs. Triton may lack a C compiler, or not know the device."""
    prepare(job_for("write", {"x": torch.empty(1, 1, 1, dtype=torch.float32, device="meta")}, (), device))


def _alone(job: Job) -> tuple[Kernel, str]:
    tiling = sweep.tile(job, gpu_of(job.device).multiprocessors, least_parts=1)
    operands = [torch.empty(t.shape, dtype=t.dtype, device="meta") for t in job.operands.values()]
    wide = reference.wide_dtype(operands[0].dtype)
    results = [operands[0].new_empty(1, dtype=None if role == "map" else wide) for role, _, _ in job.program.results]
    places = {tensor.untyped_storage(): (slot, 0) for slot, tensor in enumerate(operands + results, WORKSPACE)}
    tape = Tape([PassCall(job, tiling, operands + results)], places, WORKSPACE + len(places), job.device)
    kernel = Kernel(lambda tensors: tape.play(tensors[0], tensors), tiling.row_tiles, tiling.column_tiles)
    return kernel, tape.source.text


def _resized(job: Job, x: Tensor) -> Job:
    """The job on a map of another shape."""
    operands, kinds = {}, PASSES[job.name].kinds
    for key, like in job.operands.items():
        length = x.size(1) if kinds[key] == "Channel" else math.prod(x.shape[2:])
        shape = (x.size(0), length)[-like.ndim :]
        operands[key] = x.to(like.dtype) if kinds[key] == "Map" else like.new_empty(shape)
    return job_for(job.name, operands, job.flags, job.device)


def _check(job: Job, text: str) -> None:
    jobs = (_resized(job, x) for x in smaller_maps(job.operands["x"]))
    small = next((other for other in jobs if _alone(other)[1] == text), job)
    launcher = launcher_for(small, _alone(small)[0])

    def compare(generator: torch.Generator) -> list[Compared]:
        operands = {key: random_like(like, generator, like.ndim > 1) for key, like in small.operands.items()}
        # On a coarse grid, values are exact in any type, and maxima are tied and found again.
        operands = {key: (2 * values).round() / 2 for key, values in operands.items()}
        found = run_with(launcher, [values.to(job.device) for values in operands.values()])
        expected = reference.run(job.name, operands, job.flags).values()
        return list(map(Compared, found.values(), expected, expected))

    establish(gpu_of(job.device), {text}, compare, job.operands["x"].itemsize)
