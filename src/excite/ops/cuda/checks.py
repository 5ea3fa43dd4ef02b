"""No kernel is used on a device until it has matched the reference there, on a small random input."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import NotNow, reference_here
from ..layout import is_channels_last
from ..reference import wide_dtype
from ..tapes.player import Tapes
from ..tapes.recorder import Call, record, undisturbed
from .devices import DryRun, Gpu, gpu_of

_TOLERANCES = {8: 1e-6, 4: 5e-4, 2: 2e-2}  # by the bytes of the narrowest type
_TRIES = 3  # rounding can tip a ReLU or a maximum the other way, but not on every input
# Limits on the samples and on each spatial axis. A tape's kernel depends on its shape only a little.
_LIMITS = list(itertools.product((5, 2**31), (8, 16, 40, 1024)))

Pairs = Iterator[tuple[Tensor, Tensor]]  # what a kernel gave, and what the reference gave


class MismatchError(RuntimeError):
    pass


def establish(gpu: Gpu, texts: set[str], compare: Callable[[torch.Generator], Pairs], itemsize: int) -> None:
    """Compile these kernels and mark them as trusted, or else as faulty, and raise."""
    try:
        gpu.compile(texts)
        with undisturbed():
            seeds = (torch.Generator().manual_seed(seed) for seed in range(_TRIES))
            if not any(_agree(list(compare(generator)), _TOLERANCES[itemsize]) for generator in seeds):
                raise MismatchError("a kernel's result differs from PyTorch's")
    except torch.OutOfMemoryError:
        raise
    except Exception:
        gpu.faulty |= texts - gpu.trusted
        raise
    gpu.trusted |= texts


def untrusted(gpu: Gpu, texts: set[str]) -> set[str]:
    """Those that are still to be checked."""
    if texts & gpu.faulty:
        raise MismatchError("a kernel has failed before")
    new = set() if isinstance(gpu, DryRun) else texts - gpu.trusted
    if new and gpu.is_capturing():
        raise NotNow
    return new


def _agree(pairs: list[tuple[Tensor, Tensor]], tolerance: float) -> bool:
    """Each within its own size, or a hundredth of the largest: a gradient may be zero but for rounding."""
    errors = [float((found.cpu().double() - wanted.double()).square().mean().sqrt()) for found, wanted in pairs]
    sizes = [float(wanted.double().square().mean().sqrt()) for _, wanted in pairs]
    return all(error <= tolerance * max(size, max(sizes) / 100) for error, size in zip(errors, sizes, strict=True))


def smaller_maps(x: Tensor) -> Iterator[Tensor]:
    """Stand-ins with the channels, layout and alignment of the map x, the smallest first."""
    shapes = set()
    for samples, side in _LIMITS:
        space = [size if size <= side else side - (side - size) % 8 for size in x.shape[2:]]
        shapes.add((min(x.size(0), samples), x.size(1), *space))
    for shape in sorted(shapes - {x.shape}, key=math.prod):
        if is_channels_last(x):
            yield torch.empty(shape[0], *shape[2:], shape[1], dtype=x.dtype, device="meta").movedim(-1, 1)
        else:
            yield torch.empty(shape, dtype=x.dtype, device="meta")


def random_like(like: Tensor, generator: torch.Generator, is_map: bool) -> Tensor:
    """On the CPU. Vectors are positive, as a variance must be, and weights keep their products near 1."""
    values = torch.randn(like.shape, generator=generator, dtype=wide_dtype(like.dtype), device="cpu")
    if is_map:
        values += values[:, :, *[slice(1)] * (like.ndim - 2)].flip(0, 1)  # so that the channels' means differ
    else:
        values = values.sigmoid() + 0.5 if like.ndim < 2 else values / math.sqrt(values[0].numel())
    return _laid_out(values, like, torch.device("cpu"))


def _laid_out(values: Tensor, like: Tensor, device: torch.device) -> Tensor:
    """With the strides of `like`, even if its elements overlap."""
    reach = sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True)) + 1
    tensor = torch.zeros(reach, dtype=like.dtype, device=device).as_strided(like.shape, like.stride())
    apart = tuple(slice(None if stride else 1) for stride in like.stride())
    tensor[apart].copy_(values[apart])
    return tensor


def _texts(tapes: Tapes | None) -> set[str]:
    return {tape.source.text for tape in tapes.parts} if tapes else set()


class _Trial(NamedTuple):
    """A call's tapes, and tensors with the forms that they were recorded for."""

    tapes: Tapes
    call: Call
    likes: Sequence[Tensor]
    device: torch.device
    has_grad: bool


def check_tapes(tapes: Tapes, call: Call, tensors: Sequence[Tensor]) -> None:
    device = tensors[0].device
    if new := untrusted(gpu_of(device), _texts(tapes)):
        trial = _smallest(_Trial(tapes, call, tensors, device, torch.is_grad_enabled()), new)
        narrowest = min(t.itemsize for t in tensors if t.is_floating_point())
        establish(gpu_of(device), _texts(trial.tapes), functools.partial(_compare, trial), narrowest)


def _smallest(trial: _Trial, kernels: set[str]) -> _Trial:
    """The call on the smallest maps that give these kernels too."""
    x = trial.likes[0]
    for small in smaller_maps(x):
        likes = [
            torch.empty_like(small, dtype=t.dtype, requires_grad=t.requires_grad) if t.shape == x.shape else t
            for t in trial.likes
        ]
        with contextlib.suppress(RuntimeError, ValueError):  # such as a weight for each sample, which no longer fits
            if (tapes := record(trial.call, likes, trial.device)) and kernels <= _texts(tapes):
                return trial._replace(tapes=tapes, likes=likes)
    return trial


def _compare(trial: _Trial, generator: torch.Generator) -> Pairs:
    """The output, the inputs afterwards, such as running statistics, and the gradients."""
    tapes, call, likes, device, has_grad = trial
    plain = [random_like(like, generator, like.shape == likes[0].shape) for like in likes]
    own = [_laid_out(t, t, device) for t in plain]
    for t, like in zip(plain, likes, strict=True):
        t.requires_grad_(like.requires_grad)
    with reference_here(), torch.set_grad_enabled(has_grad):
        expected = call(plain, False)
    y, workspace = tapes.forward(own)
    kept: list = [workspace, y, *own]
    yield y, expected.detach()
    yield from ((a, b.detach()) for a, b in zip(own, plain, strict=True))
    if tapes.can_write_again:
        yield tapes.write_again(kept), expected.detach()
    if tapes.has_backward:
        dy = random_like(likes[0], generator, True)
        grads = tapes.backward(kept, dy)
        with reference_here():
            wanted = torch.autograd.grad(expected, [t for t in plain if t.requires_grad], dy, allow_unused=True)
        for grad, other in zip(grads, wanted, strict=True):
            if other is not None:
                yield torch.zeros_like(other) if grad is None else grad, other
