"""No kernel is used on a device until it has matched the reference there, on a small random input."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.choice import NotNow, reference_here
from ...kernels.layout import is_channels_last
from ...kernels.reference import wide_dtype
from ...tapes.player import Tapes
from ...tapes.recorder import Call, hidden, record
from .devices import DryRun, Gpu, gpu_of

_TOLERANCES = {8: 1e-6, 4: 5e-4, 2: 1e-2}  # by the bytes of the narrowest type
_TRIES = 3  # rounding can tip a ReLU or a maximum the other way, but not on every input
# Limits on the samples and on each spatial axis, which leave a pass several steps and tiles.
_LIMITS = list(itertools.product((5, 2**31), (16, 40, 1024)))


class Compared(NamedTuple):
    """One result three ways."""

    found: Tensor  # by the kernel
    plain: Tensor  # by the reference
    wide: Tensor  # by the reference, with no 16-bit type


Comparison = Callable[[torch.Generator], list[Compared]]


class MismatchError(RuntimeError):
    pass


def establish(gpu: Gpu, texts: set[str], compare: Comparison, itemsize: int) -> None:
    """Compile these kernels and mark them as trusted, or else as faulty, and raise."""
    try:
        gpu.compile(texts)
        with hidden():
            seeds = (torch.Generator().manual_seed(seed) for seed in range(_TRIES))
            if not any(_agree(compare(generator), _TOLERANCES[itemsize]) for generator in seeds):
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


def _size(tensor: Tensor) -> float:
    return float(tensor.double().square().mean().sqrt())


def _agree(outcomes: list[Compared], tolerance: float) -> bool:
    """Beyond what rounding does to the reference, each may be off by this share of its size."""
    least = max(_size(wide) for _, _, wide in outcomes) / 100  # a gradient may be zero but for rounding
    return all(
        _size(found.cpu() - wide) <= 3 * _size(plain - wide) + tolerance * max(_size(wide), least)
        for found, plain, wide in outcomes
    )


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


def check_tapes(tapes: Tapes, call: Call, tensors: Sequence[Tensor]) -> None:
    device = tensors[0].device
    if new := untrusted(gpu_of(device), _texts(tapes)):
        trial = _smallest(_Trial(tapes, call, tensors, device), new)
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


def _compare(trial: _Trial, generator: torch.Generator) -> list[Compared]:
    """The output, the inputs afterwards, such as running statistics, and the gradients."""
    tapes, likes = trial.tapes, trial.likes
    dy, *inputs = (random_like(like, generator, like.shape == likes[0].shape) for like in (likes[0], *likes))
    own = [_laid_out(t, t, trial.device) for t in inputs]
    y, workspace = tapes.forward(own)
    kept: list = [workspace, y, *own]
    found = [y, tapes.write_again(kept) if tapes.can_write_again else y, *own]
    if tapes.has_backward:
        grads = zip(tapes.backward(kept, dy), itertools.compress(own, tapes.is_wanted), strict=True)
        found += [torch.zeros_like(t) if grad is None else grad for grad, t in grads]
    widened = [t.float() if t.itemsize == 2 else t.clone() for t in inputs]
    return list(map(Compared, found, _reference(trial, inputs, dy), _reference(trial, widened, dy)))


def _reference(trial: _Trial, inputs: list[Tensor], dy: Tensor) -> list[Tensor]:
    wanted = [t.requires_grad_() for t in itertools.compress(inputs, trial.tapes.is_wanted)]
    with reference_here(), torch.set_grad_enabled(trial.tapes.has_backward):
        y = trial.call(inputs, False)
        grads = torch.autograd.grad(y, wanted, dy.to(y.dtype), materialize_grads=True) if y.requires_grad else ()
    return [t.detach() for t in (y, y, *inputs, *grads)]
