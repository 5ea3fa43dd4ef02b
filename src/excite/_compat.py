"""Every private interface of PyTorch that Excite uses. `tests/test_compat.py` says what each is taken to mean.

One that is missing, or that fails when it is tried, is listed in `broken`. Excite then runs in plain PyTorch.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

broken: list[str] = []


def _private(name: str, stand_in: Any = None, works: Callable[[Any], bool] = lambda found: True) -> Any:
    """The stand-in serves the plain route, where that needs one."""
    with contextlib.suppress(Exception):
        if works(found := pkgutil.resolve_name(name)):
            return found
    broken.append(name.replace(":", "."))
    return stand_in


def _question(name: str, answer: Any) -> Callable[[], Any]:
    """A function of no arguments. `answer` is the cautious one."""
    return _private(name, lambda: answer, lambda ask: type(ask()) is type(answer))


# Who else is looking at the operations.
is_transformed = _question("torch:_C._are_functorch_transforms_active", True)  # by `torch.func`
has_function_mode = _question("torch:_C._is_torch_function_mode_enabled", True)
count_dispatch_modes = _question("torch:_C._len_torch_dispatch_stack", 1)
is_any_autocast_enabled = _question("torch:_C._is_any_autocast_enabled", True)
_compiler_callback = _private("torch:_C._dynamo.eval_frame.get_eval_frame_callback", bool, lambda ask: ask() or True)
_top_hooks = _private("torch:_C._autograd._top_saved_tensors_default_hooks", bool, lambda ask: ask(True) or True)
_has_forward_level = _private("torch.autograd.forward_ad:_current_level") is not None
_MODULE_CALL = _private("torch.nn:Module._wrapped_call_impl")


def has_forward_gradients() -> bool:
    return not _has_forward_level or forward_ad._current_level >= 0


def is_under_compiler() -> bool:
    """Inside a compiled function, even in a part of it that the compiler has left to Python."""
    return torch.compiler.is_compiling() or bool(_compiler_callback())


def has_saved_tensor_hooks() -> bool:
    """As under activation checkpointing."""
    return bool(_top_hooks(True))


def is_called_as_usual(kind: Any) -> bool:
    """Whether calling a module of this class only runs its hooks and its `forward`. Tracers patch that."""
    return kind.__call__ is _MODULE_CALL and kind._call_impl is nn.Module._call_impl


# Modules. These are the names of the tables on each, and the tables for all.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS: tuple[dict[Any, Any], ...] = tuple(
    _private(f"torch.nn.modules.module:_global{name}", {"unknown": None}) for name in HOOKS
)

# Tensors. The gradients that `torch.func.vmap` passes have no storage.
has_storage = _private("torch:_C._has_storage", lambda tensor: False, lambda ask: ask(torch.empty(1, device="cpu")))
_use_count = _private("torch:_C._storage_Use_Count")
_private("torch:_C._functions.ConvolutionBackward0._raw_saved_input")


def count_owners(storage: torch.UntypedStorage) -> int:
    return _use_count(storage._cdata)


def drop_saved_input(convolution: Any, find: Callable[[None], Tensor]) -> None:
    """Free the input that a convolution's autograd node has saved. Its backward pass calls `find` for it."""
    convolution._raw_saved_input.register_hooks(lambda tensor: None, find)


def is_input_saved_plainly(convolution: Any) -> bool:
    """Whether neither checkpointing nor offloading has taken it."""
    return convolution._raw_saved_input.unpack_hook is None


def tensor_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    tables = (getattr(tensor, name, None) for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))
    return [table for table in tables if table]


# The dispatcher, for recording a tape.
DispatchMode: Any = _private("torch.utils._python_dispatch:TorchDispatchMode", object)
decompositions = _private("torch._decomp:decomposition_table")
no_dispatch_modes = _private("torch:_C._DisableTorchDispatch")
no_function_modes = _private("torch:_C.DisableTorchFunction")
no_autocast = _private("torch:_C._DisableAutocast")
_push_mode = _private("torch:_C._push_on_torch_dispatch_stack")
_pop_mode = _private("torch:_C._pop_torch_dispatch_stack")
_has_kernel = _private("torch:_C._dispatch_has_kernel_for_dispatch_key")
_COMPOSITE = _private("torch:_C.DispatchKey.CompositeImplicitAutograd")
_run_backward = _private("torch.autograd.graph:_engine_run_backward")


class ThreadMode(DispatchMode):
    """A dispatch mode for one thread. The usual `with mode` also sets flags for the whole process."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # wrapping the mode for the compiler would import the compiler, which takes a second

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        _push_mode(self)
        try:
            yield
        finally:
            _pop_mode(None)


def name_of(op: Any) -> str:
    """Of an ATen operator, without its overload; "" for any other."""
    return op._opname if op.namespace == "aten" else ""


def composite_of(op: Any) -> Callable[..., Any] | None:
    """The operator as PyTorch writes it with other operators, if it does."""
    return (
        (lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs)) if _has_kernel(op.name(), _COMPOSITE) else None
    )


def gradients(y: Tensor, inputs: tuple[Tensor, ...], dy: Tensor) -> tuple[Tensor | None, ...]:
    """As `torch.autograd.grad`, whose check of dy's shape takes half a second to import."""
    return _run_backward((y,), (dy,), False, False, inputs, True, accumulate_grad=False)


def has_bfloat16_convolutions() -> bool:
    """On this CPU. Only the choice of a default depends on it."""
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", bool)()


def overriding_aten() -> Any:
    """A library whose kernels replace ATen's until its `with` block ends."""
    return torch.library._scoped_library("aten", "IMPL")


# CUDA, as Triton asks it. A build without CUDA lacks these, and a failure shows in the check of the first kernel.
def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def current_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)
