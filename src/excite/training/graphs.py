"""A step's forward and backward pass as a CUDA graph, which the host launches in one call."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# Takes a batch and its labels, replaces the parameters' gradients, and returns the loss, detached.
Step = Callable[[Tensor, Tensor], Tensor]

WARM_UP_STEPS = 2  # in the first, kernels compile and are checked; the second shows whether the step waits for the GPU
_MAX_PIXELS = 128 * 224 * 224  # in a batch; with more, a GPU is busy enough, and a graph would only hold memory


def suits(x: Tensor) -> bool:
    return x.is_cuda and x.numel() <= _MAX_PIXELS * x.size(1)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all runs: cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """Graphs cannot be captured on the default stream."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


def _watched(step: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """The step's loss, and whether it waited for the GPU, as a copy from the host does. A capture would fail there."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            loss = step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return loss, any("called a synchronizing" in str(warning.message) for warning in caught)


def _capture(step: Callable[[], Tensor], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """The graph, and where it leaves the loss. Nothing has run yet."""
    gc.collect()  # or it may free an earlier run's graph in the middle of this capture
    graph = torch.cuda.CUDAGraph()
    # Another thread may be reading the next batch into pinned memory.
    with _aside(device), torch.cuda.graph(graph, stream=_side_stream(device), capture_error_mode="thread_local"):
        loss = step()
    return graph, loss


class Graphed:
    """A step on batches of one shape: as it comes at first, then as a graph if it can be captured.

    It holds no cycle, so the graph and its memory go with the last reference to it.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._calls, self._can_capture = step, 0, True
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None
        self._inputs: tuple[Tensor, ...] = ()

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    def __call__(self, x: Tensor, labels: Tensor) -> Tensor:
        self._calls += 1
        if self._calls <= WARM_UP_STEPS:
            with _aside(x.device):
                if self._calls < WARM_UP_STEPS:
                    return self._step(x, labels)
                loss, has_waited = _watched(functools.partial(self._step, x, labels))
            self._can_capture = not has_waited
            return loss
        if self._calls == WARM_UP_STEPS + 1 and self._can_capture:
            self._try_capture(x, labels)
        if self._captured is None:
            return self._step(x, labels)
        for own, given in zip(self._inputs, (x, labels), strict=True):
            own.copy_(given)
        graph, loss = self._captured
        graph.replay()
        return loss

    def _try_capture(self, x: Tensor, labels: Tensor) -> None:
        inputs = x.clone(), labels.clone()
        try:
            self._captured, self._inputs = _capture(functools.partial(self._step, *inputs), x.device), inputs
        except RuntimeError:
            # A failed capture leaves the random generator expecting to be captured, until another one ends.
            _capture(inputs[0].zero_, x.device)
