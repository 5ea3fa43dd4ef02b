"""Compiling and launching a kernel: on a GPU or, for lack of one, in Triton's interpreter or not at all."""

import functools
import hashlib
import linecache
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource

from ... import _compat
from .kernel import COUNTER_BYTES, COUNTERS, KernelText
from .text import ARGUMENT_TYPES

# A backward pass finds the maxima by recomputing the forward's bits, which a fused multiply-add in one would change.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

Launcher = Callable[[list[int]], object]


@functools.cache
def jit(text: str) -> Any:
    file = f"<excite kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)  # Triton reads it back
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, file, "exec"), scope)
    return triton.jit(scope["tape"])


def compile_for(text: str, target: Any) -> Any:
    function = jit(text)
    signature = {name: ARGUMENT_TYPES[name[0]] for name in function.arg_names}
    return triton.compile(ASTSource(function, signature), target, OPTIONS)


class Gpu:
    """A CUDA device. Kernels are known by their text."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.trusted: set[str] = set()  # those that have matched the reference
        self.faulty: set[str] = set()
        self._compiled: dict[str, Any] = {}
        self._counters: dict[int, Tensor] = {}

    @property
    def multiprocessors(self) -> int:
        return torch.cuda.get_device_properties(self.device).multi_processor_count

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured, during which no kernel can be checked."""
        return torch.cuda.is_current_stream_capturing()

    def compile(self, texts: Iterable[str]) -> None:
        with ThreadPoolExecutor() as pool:  # most of the work is outside Python
            list(pool.map(self._compile, set(texts) - self._compiled.keys()))

    def _compile(self, text: str) -> None:
        with torch.cuda.device(self.device):
            kernel = compile_for(text, triton.runtime.driver.active.get_current_target())
            kernel._init_handles()  # loads it
        self._compiled[text] = kernel

    def launcher(self, source: KernelText) -> Launcher:
        """A function that launches the kernel on the current stream, given its slots but for the counters'."""
        kernel, index, counters_of = self._compiled[source.text], self.device.index, self._counters
        # As `kernel[grid]` does, less the profiler's hooks, which take as long as the launch.
        run, handles = kernel.run, (kernel.function, kernel.packed_metadata, None, None, None)

        def launch(addresses: list[int]) -> None:
            if _compat.current_gpu() != index:
                with torch.cuda.device(index):
                    return launch(addresses)
            stream = _compat.current_stream(index)
            if COUNTERS in source.slots:
                # Kernels of one stream never overlap, so they share counters. A graph may be played on any stream.
                counters: Tensor | None
                if self.is_capturing():
                    counters = self._new_counters()
                elif (counters := counters_of.get(stream)) is None:
                    counters = counters_of[stream] = self._new_counters()
                addresses.insert(0, counters.data_ptr())
            return run(source.blocks, 1, 1, stream, *handles, *addresses, *source.numbers)

        return launch

    def _new_counters(self) -> Tensor:
        return torch.zeros(COUNTER_BYTES, dtype=torch.uint8, device=self.device)


class _Simulated(Gpu):
    multiprocessors = 132  # an H100's

    def is_capturing(self) -> bool:
        return False

    def compile(self, texts: Iterable[str]) -> None:
        pass


class Interpreter(_Simulated):
    """Runs kernels on CPU tensors, one block after the other. It takes `TRITON_INTERPRET=1`."""

    def launcher(self, source: KernelText) -> Launcher:
        kernel, counters = jit(source.text)[(source.blocks,)], self._counters.setdefault(0, self._new_counters())
        first = [counters.data_ptr()] if COUNTERS in source.slots else []
        return lambda addresses: kernel(*first, *addresses, *source.numbers)


class DryRun(_Simulated):
    """Takes meta tensors. In place of a launch it runs one operation, for a dispatch mode to count."""

    def launcher(self, source: KernelText) -> Launcher:
        token = torch.empty((), device=self.device)
        return lambda addresses: token.zero_()


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    return {"cuda": Gpu, "cpu": Interpreter, "meta": DryRun}[device.type](device)
