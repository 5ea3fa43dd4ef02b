"""The GPU's whole route on CPU tensors, in Triton's interpreter. Each function takes a process of its own."""

import contextlib
import copy
import dataclasses
import itertools
import random
import warnings
from unittest.mock import patch

import parity
import test_replay
import torch
from parity import assert_near, lay_out, shake
from torch import nn
from triton.runtime import interpreter

import excite
from excite.backends.cuda import checks, devices, tape, text
from excite.kernels import choice
from excite.ops import scaled
from excite.tapes import replay

GPU = devices.gpu_of(torch.device("cpu"))


def rounding(builder, source, target, cast=interpreter.InterpreterBuilder.cast_impl):
    """The interpreter cuts a float32 down to bfloat16, where a GPU rounds it."""
    if source.dtype.scalar.is_fp32() and target.scalar.is_bf16():
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, target.scalar)
    return cast(builder, source, target)


@contextlib.contextmanager
def interpreting():
    """Falling back is an error, and memory that nothing has written holds NaN."""
    warnings.simplefilter("ignore", RuntimeWarning)
    warnings.filterwarnings("error", "Excite runs in plain PyTorch")
    torch.use_deterministic_algorithms(True)
    # Outside its debug mode, the interpreter works out an overflow check for each integer operation, and drops it.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    with (
        choice.as_gpu("cpu"),
        patch.object(interpreter.InterpreterBuilder, "cast_impl", rounding),
        patch.object(interpreter.interpreter_builder, "options", options),
    ):
        yield


def all_checks():
    for _, check in parity.all_checks(random.Random(1), "cpu", 6):
        check()
    assert len(GPU.trusted) > 100


def with_tapes():
    all_checks()
    assert sum(isinstance(found, replay.Recording) for found in replay._recordings.values()) > 100


def step_by_step():
    with parity.step_by_step():
        all_checks()


def formulas():
    agree = test_replay.test_operations_agree_with_pytorch.hypothesis.inner_test
    for name in test_replay.FORMULAS:
        for samples, channels, is_double in ((1, 1, False), (2, 33, True), (40, 15, False)):
            agree(name, samples, channels, is_double)
    parity.check(parity.Case("cbam", {}, (2, 520, 3, 3), tail=True))  # a product that is split, and columns in tiles
    for name in ("products", "sums", "softmax"):  # long enough to be split among blocks
        agree(name, 2, 4200, True)
    for change in test_replay.CHANGES:
        test_replay.test_a_change_after_the_first_call_takes_effect(change)
    test_replay.test_second_derivatives_see_the_forward_pass_as_it_was()


def in_any_order():
    """The interpreter runs blocks in turn, so only another order shows a task that should have waited."""
    in_phases = tape.in_phases
    with patch.object(tape, "in_phases", lambda *arguments: [phase[::-1] for phase in in_phases(*arguments)]):
        for kind in parity.KINDS:
            for training in (True, False):
                parity.check(parity.Case(kind, {}, (5, 20, 9, 7), tail=kind != "sk", training=training))
        test_replay.test_a_change_after_the_first_call_takes_effect("new values")
    assert not GPU._counters[0].any()


def networks():
    for kind in ("se", "cbam", "gct", "sk"):
        parity.check_network("resnet8", kind, (4, 3, 8, 8))
    assert parity.all_taped()


def without_a_tape():
    """Norms are left to PyTorch, which changes no result. GELU has no lowering."""
    with patch.object(scaled, "fold", wraps=scaled.fold) as fold:
        for _ in range(2):
            fold.reset_mock()
            parity.check(parity.Case("cbam", {"activation": "gelu"}, (3, 8, 5, 5), tail=True))
        with patch.object(replay, "describe", side_effect=replay.OpaqueError):
            parity.check_selection(torch.float32, "last")
            parity.check_activated(nn.SiLU, "last", True)
    assert not fold.called


def no_false_alarms():
    """With 16-bit parameters, rounding alone moves some gradients by several percent."""
    for kind, start in itertools.product(parity.KINDS, ("paper", "identity")):
        layer = shake(parity.make_layer(kind, 32, start=start)).bfloat16()
        assert test_replay.is_replayed(layer(lay_out(torch.randn(6, 32, 4, 4).bfloat16(), "last").requires_grad_()))


def unaligned_maps():
    layer, whole = shake(excite.SE(8)), torch.randn(2 * 8 * 16 + 1)
    x, addresses, launcher = whole[1:].view(2, 8, 4, 4), [], GPU.launcher
    with patch.object(GPU, "launcher", lambda source: lambda given: (addresses.extend(given), launcher(source)(given))):
        y = layer(x)
    assert x.data_ptr() % 16
    assert addresses
    assert x.data_ptr() not in addresses
    assert torch.equal(y, layer(x.clone()))


def checked_on_small_maps():
    shapes, compare = [], checks._compare
    with patch.object(
        checks, "_compare", lambda *arguments: (shapes.append(arguments[0].likes[0].shape), compare(*arguments))[1]
    ):
        for shape in ((12, 16, 20, 28), (9, 16, 12, 12)):
            excite.SE(16, 2)(lay_out(torch.randn(shape), "last"))
    assert shapes == [(5, 16, 12, 12)]  # and the second shape has the same kernels


SABOTAGES = {
    "forward": {"sigmoid": "1.02 / (1 + tl.exp(-{0}))"},
    "backward": {"sigmoid_backward": "{0} * {1}"},
    "pass": {"le": "{0} >= {1}"},
    "no compiling": {"mul": "tl.no_such_function({0}, {1})"},
}


def sabotaged(how, has_tapes):
    both = shake(nn.ModuleList([excite.CBAM(8, 2), nn.BatchNorm2d(8)]))

    def steps(layer, norm):
        results = []
        for size in (5, 5, 6):
            x = lay_out(torch.randn(3, 8, size, size, generator=torch.Generator().manual_seed(0)), "last")
            y = parity.joined(x.requires_grad_(), norm, layer, x, torch.relu)
            results += y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters(), *norm.parameters()])
        return [*results, *layer.buffers(), *norm.buffers()]

    with excite.backend("reference"):
        expected = steps(*copy.deepcopy(both))
    with (
        patch.dict(text.OPS, SABOTAGES[how]),
        contextlib.nullcontext() if has_tapes else parity.step_by_step(),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        for a, b in zip(steps(*both), expected, strict=True):
            assert_near(a, b, 1e-4)
    assert GPU.faulty
    assert ["plain PyTorch" in str(w.message) for w in caught if w.category is UserWarning] == [True]


def while_capturing():
    """A kernel cannot be checked inside a CUDA graph, so it waits for a later call."""
    layer, x = shake(excite.SE(8)), torch.randn(2, 8, 4, 4, requires_grad=True)
    assert choice.has_kernels(x.device)
    with patch.object(GPU, "is_capturing", lambda: True):
        early = layer(x)
    assert not test_replay.is_replayed(early)
    late = layer(x)
    assert test_replay.is_replayed(late)
    torch.testing.assert_close(early, late)
