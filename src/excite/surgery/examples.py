"""Running a model on an example without leaving a trace on it."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import ops
from .._trees import tensors_in, with_tensors

# Sizes to try, by the number of spatial axes.
_SIZES: dict[int, list[tuple[int, ...]]] = {
    1: [(256,), (1024,), (16000,)],
    2: [(224, 224), (256, 256), (32, 32), (28, 28), (299, 299)],
    3: [(32, 32, 32), (64, 64, 64), (16, 112, 112)],
}


_locks = WeakIdKeyDictionary()  # by model: two threads would each restore what the other had set
_locking = threading.Lock()


@contextlib.contextmanager
def undisturbed(model: nn.Module, on_kernels: bool = False) -> Iterator[None]:
    """Eval mode, and for this thread the reference back end unless `on_kernels`."""
    with _locking:
        lock = _locks.setdefault(model, threading.RLock())
    with lock, _resting(model), contextlib.nullcontext() if on_kernels else ops.reference_here():
        yield


@contextlib.contextmanager
def _resting(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Modes, buffers and the random state come back afterwards."""
    modules = list(model.modules())
    modes = [module.training for module in modules]
    buffers = [(m, name, b, b.clone()) for m in modules for name, b in m._buffers.items() if b is not None]
    devices = {p.device.index for p in model.parameters() if p.is_cuda}
    try:
        for module in modules:
            module.training = False
        with torch.random.fork_rng(devices), torch.no_grad():
            yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for module, name, buffer, value in buffers:
            module._buffers[name] = buffer
            if buffer.is_meta or not torch.equal(buffer, value):
                buffer.data = value


def arguments(example: Any) -> tuple[tuple, dict[str, Any]]:
    """A tuple holds positional arguments and a dict keyword ones. They are copied, as a model may write to them."""
    example = with_tensors(example, lambda t: t.detach().clone())
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example if isinstance(example, tuple) else (example,)), {}


def run(model: nn.Module, example: Any, on_kernels: bool = False) -> Any:
    args, kwargs = arguments(example)
    with undisturbed(model, on_kernels):
        return model(*args, **kwargs)


def noise(like: Tensor, *shape: int) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return values.to(like.device, like.dtype)


def guesses(model: nn.Module) -> Iterator[Tensor]:
    """Images that fit the model's first convolution."""
    conv = next((m for m in model.modules() if isinstance(m, nn.modules.conv._ConvNd)), None)
    if conv is None:
        raise ValueError(f"{type(model).__name__} has no convolution, so there is no feature map to attend to")
    sizes = list(_SIZES[len(conv.kernel_size)])
    if stated := (getattr(model, "pretrained_cfg", None) or {}).get("input_size"):
        sizes.insert(0, tuple(stated[1:]))
    for size in sizes:
        yield noise(conv.weight, 1, conv.in_channels, *size)


def on_some_example(model: nn.Module, example: Any, action: Any) -> tuple[Any, Any]:
    """`action(model, example)` and the example: the one given, or the first guess that the model takes."""
    if example is not None:
        return action(model, example), example
    failure = None
    for guess in guesses(model):
        try:
            return action(model, guess), guess
        except Exception as error:
            failure = failure or (tuple(guess.shape), error)
    assert failure is not None
    raise ValueError(
        f"{type(model).__name__} does not run on an input of shape {failure[0]} ({failure[1]}): "
        "pass example=, a tensor or a tuple or dict of its arguments"
    ) from failure[1]


def same_outputs(expected: Any, actual: Any) -> bool:
    """Whether all tensors in two outputs agree, up to rounding."""
    left, right = tensors_in(expected), tensors_in(actual)
    if [(t.shape, t.dtype) for t in left] != [(t.shape, t.dtype) for t in right]:
        return False
    for a, b in zip(left, right, strict=True):
        if a.is_floating_point() and a.numel() and not a.is_meta:
            tolerance = max(1e-3, 8 * torch.finfo(a.dtype).eps) * float(a.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True):
                return False
    return True
