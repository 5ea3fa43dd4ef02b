"""Inputs and uses that break other implementations."""

import copy
import pickle

import oracle
import parity
import pytest
import torch
from parity import KINDS, assert_near, make_layer, shake
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import excite

every_kind = pytest.mark.parametrize("kind", KINDS)
gates = pytest.mark.parametrize("kind", ["se", "cbam", "gct", "eca"])


def plain(layer):
    return lambda x: oracle.FORMULAS[type(layer)](layer, x, {})


def test_hidden_widths():
    assert [excite.SE(c, r).fc1.out_features for c, r in [(512, 4), (512, 16), (15, 16), (1, 16)]] == [128, 32, 1, 1]
    assert [excite.SKConv(c, c).branches.reduce.out_features for c in (64, 1024)] == [32, 64]
    assert [excite.ECA(c).conv.kernel_size[0] for c in (1, 64, 128, 1024, 2048)] == [3, 3, 5, 5, 7]


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: excite.SE(8, 0), "at least 1, not 0 .*8 channels"),
        (lambda: excite.SE(8)(torch.ones(1, 9, 2, 2)), "8 channels, but got 9"),
        (lambda: excite.GCT(8)(torch.ones(1, 8)), "3 to 5 axes, but got 2"),
        (lambda: excite.CBAM(8)(torch.ones(1, 8, 2)), "4 axes, but got 3"),
        (lambda: excite.SKConv(8, 8)(torch.ones(1, 4, 2, 2)), "8 channels, but got 4"),
        (lambda: excite.SE(8)(torch.ones(1, 8, 2, dtype=torch.uint8)), "floating-point"),
        (lambda: excite.CBAM(8, kernel_size=4), "odd"),
        (lambda: excite.SKConv(8, 6, groups=4), "groups=4"),
        (lambda: excite.GCT(8, start="zero"), "'paper', 'identity'"),
        (lambda: excite.backend("gpu").__enter__(), "'fused' or 'reference'"),
    ],
)
def test_bad_input_gets_a_clear_error(action, words):
    with pytest.raises(ValueError, match=words):
        action()


@gates
def test_identity_start_is_exact_and_its_gain_is_saved(kind):
    x, layer = torch.randn(2, 32, 5, 5), make_layer(kind, 32, start="identity")
    assert torch.equal(layer(x), x)
    other = make_layer(kind, 32, start="paper")
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), x)


def test_identity_start_of_sk_is_its_first_branch():
    x, layer = torch.randn(2, 8, 5, 5), excite.SKConv(8, 16, start="identity")
    torch.testing.assert_close(layer(x), layer.bn(layer.conv(x)).relu())


@gates
@pytest.mark.parametrize(("value", "side"), [(2, 256), (4, 64)])
def test_float16_sums_do_not_overflow(kind, value, side, each_backend):
    layer = shake(make_layer(kind, 4)).eval().half()
    x = torch.full((1, 4, side, side), value, dtype=torch.float16)
    y = layer(x)
    assert y.dtype == torch.float16
    assert_near(y, plain(copy.deepcopy(layer).double())(x.double()), 3e-3)


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast(kind, dtype, each_backend):
    layer, x = shake(make_layer(kind, 8)), torch.randn(8, 8, 6, 6).to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    assert y.dtype == (torch.bfloat16 if kind == "sk" else dtype)  # SK's convolutions follow autocast
    assert_near(y, plain(layer)(x.float()), 1e-5 if y.dtype == torch.float32 else 0.1)
    y.sum().backward()
    assert all(p.grad.isfinite().all() for p in (x, *layer.parameters()))


@every_kind
@pytest.mark.parametrize("fill", [0.0, -3.0])
def test_constant_input_and_the_gradient_of_sum(kind, fill, each_backend):
    layer, x = shake(make_layer(kind, 4)).double().eval(), torch.full((2, 4, 3, 3), fill).double().requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), x), torch.autograd.grad(plain(layer)(x).sum(), x))


@every_kind
def test_empty_batch(kind):
    layer, x = make_layer(kind, 4), torch.ones(0, 4, 3, 3, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == x.shape
    assert all(buffer.isfinite().all() for buffer in layer.buffers())


@every_kind
@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_layout_is_kept_and_calls_are_bit_equal(kind, form):
    layer, x = shake(make_layer(kind, 24)), torch.randn(3, 24, 40, 40).contiguous(memory_format=form).requires_grad_()
    results = [(y := layer(x), *torch.autograd.grad(y.square().sum(), x)) for _ in range(2)]
    assert results[0][0].is_contiguous(memory_format=form)
    assert all(map(torch.equal, *results))


@gates
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_tail_is_batch_norm_even_at_mean_1000(kind, options, passes):
    layer, norm = shake(make_layer(kind, 5)), shake(nn.BatchNorm2d(5, **options))
    exact_layer, exact_norm = copy.deepcopy(layer).double(), copy.deepcopy(norm).double()
    for training in (True, True, False):
        norm.train(training), exact_norm.train(training)
        excite.tapes.replay._recordings.clear()  # so that each step's passes are counted
        excite.ops.forget(norm)
        x, shortcut = (1000 + torch.randn(4, 5, 9, 9)).requires_grad_(), torch.randn(4, 5, 9, 9)
        y = parity.joined(x, norm, layer, shortcut, torch.relu)
        expected = (plain(exact_layer)(exact_norm(x.double())) + shortcut).relu()
        assert_near(y, expected, 2e-4)
        assert_near(*(torch.autograd.grad(t.square().sum(), x)[0] for t in (y, expected)), 1e-3)
        for own, other in zip(norm.buffers(), exact_norm.buffers(), strict=True):
            torch.testing.assert_close(own.double(), other.double(), rtol=1e-5, atol=1e-5)
    assert passes.count("write") == 3


def test_eval_backward_survives_a_later_training_step():
    layer, norm, x = excite.SE(4), nn.BatchNorm2d(4).eval(), torch.randn(2, 4, 3, 3, requires_grad=True)
    expected = torch.autograd.grad(layer(norm(x)).sum(), [x, norm.weight])
    y = parity.joined(x, norm, layer)
    parity.joined(x + 5, norm.train(), layer)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), [x, norm.weight]), expected)


def test_a_pruned_gate_trains():
    layer, x = excite.SE(8, 2), torch.randn(2, 8, 3, 3)
    prune.l1_unstructured(layer.fc2, "weight", 0.5)
    for _ in range(2):
        y = shake(layer)(x)
        torch.testing.assert_close(y, plain(layer)(x))
        y.sum().backward()


def test_sk_trains_on_a_batch_of_one():
    layer = excite.SKConv(4, 4)
    before = copy.deepcopy(layer.branches.bn.state_dict())
    layer(torch.randn(1, 4, 5, 5)).square().sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())
    torch.testing.assert_close(layer.branches.bn.state_dict(), before)


def penalty(function, x):
    (grad,) = torch.autograd.grad((y := function(x)).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum() + y.sum(), x)[0]


def twice(function, x):
    y = function(x).square().sum()
    return torch.autograd.grad(y, x, retain_graph=True)[0] + 2 * torch.autograd.grad(y, x)[0]


def forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x.detach(), x.detach().cos()))).tangent


def checkpointed(function, x, reentrant):
    x = x.detach().requires_grad_()
    checkpoint(function, x, use_reentrant=reentrant).square().sum().backward()
    return x.grad


USES = {
    "gradient penalty": penalty,
    "two backward passes": twice,
    "forward mode": forward_mode,
    "checkpoint": lambda f, x: checkpointed(f, x, False),
    "reentrant checkpoint": lambda f, x: checkpointed(f, x, True),
    "per-sample gradients": lambda f, x: torch.func.vmap(torch.func.grad(lambda one: f(one[None]).square().sum()))(x),
    "vectorised jacobian": lambda f, x: torch.autograd.functional.jacobian(
        lambda x: f(x).sum((1, 2, 3)), x, vectorize=True
    ),
    "in place afterwards": lambda f, x: torch.autograd.grad(f(x).add_(x).relu_().sum(), x)[0],
}


@every_kind
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("each_backend", ["fused", "step by step"], indirect=True)
def test_autograd_features(kind, use, each_backend):
    layer, x = shake(make_layer(kind, 4)).double().eval(), torch.randn(3, 4, 4, 4).double().requires_grad_()
    torch.testing.assert_close(USES[use](layer, x), USES[use](plain(layer), x))


@every_kind
@pytest.mark.parametrize("frozen", ["input", "parameters"])
def test_frozen(kind, frozen):
    layer, x = shake(make_layer(kind, 4)).double(), torch.randn(3, 4, 4, 4).double()
    layer.requires_grad_(frozen == "input")
    wanted = list(layer.parameters()) if frozen == "input" else [x.requires_grad_()]
    torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), wanted) for f in (layer, plain(layer))))


@every_kind
@pytest.mark.parametrize("compiler", ["aot_eager", "eager"])
def test_compile_runs_the_kernels_in_one_graph(kind, compiler, passes):
    torch.compiler.reset()
    layer = shake(make_layer(kind, 4)).double()
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for shape in [(3, 4, 4, 4), (5, 4, 6, 3)]:  # the second makes the shapes dynamic
        x = parity.lay_out(torch.randn(shape).double(), "last").requires_grad_()
        wanted = [x, *layer.parameters()]
        torch.testing.assert_close(*(torch.autograd.grad(f(x).sin().sum(), wanted) for f in (compiled, plain(layer))))
    assert "input_grad" in passes
    if compiler == "eager":
        torch.testing.assert_close(penalty(compiled, x), penalty(plain(layer), x))
    else:
        with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
            penalty(compiled, x)


TRACERS = {
    "export": lambda layer, x: torch.export.export(layer, (x,)).module(),
    "strict export": lambda layer, x: torch.export.export(layer, (x,), strict=True).module(),
    "fx": lambda layer, x: torch.fx.symbolic_trace(layer),
    "make_fx": lambda layer, x: torch.fx.experimental.proxy_tensor.make_fx(layer)(x),
    "jit": lambda layer, x: torch.jit._trace.trace(layer, x),
}


@every_kind
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracers_take_the_reference_route(kind, tracer):
    layer, (x, other) = shake(make_layer(kind, 4)).eval(), torch.randn(2, 2, 4, 5, 5)
    traced = TRACERS[tracer](layer, x)
    assert "excite::" not in str(traced.graph)
    assert "ops.excite" not in str(traced.graph)
    torch.testing.assert_close(traced(other), layer(other))


@every_kind
def test_copies_pickles_meta_and_inference_mode(kind):
    layer, x = shake(make_layer(kind, 4)).eval(), torch.randn(2, 4, 5, 5)
    with torch.inference_mode():
        torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), plain(layer)(x))
    assert make_layer(kind, 4, device="meta")(x.to("meta")).shape == x.shape


@pytest.mark.parametrize(("bias", "norm"), [(False, "l2"), (True, "l1")])
def test_gct_on_the_image_needs_no_input_gradient_of_the_stem(bias, norm):
    class Stem(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, 5, (5, 3), 2, (2, 0), (1, 2), bias=bias)
            self.rest = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Conv2d(5, 2, 3))

        def forward(self, x):
            return self.rest(self.conv(x))

    model, x, results = Stem().double(), torch.randn(3, 3, 100, 97).double(), []
    excite.attach(model, "gct", x, sites="conv", norm=norm)
    parameters = list(shake(model).parameters())
    for name in ("fused", "reference"):
        with excite.backend(name):
            y = model(x)
        stem = y.grad_fn.next_functions[0][0].next_functions[0][0]
        assert ("GatedStem" in stem.name()) == (name == "fused")
        grads = torch.autograd.grad(y.sin().sum(), parameters, create_graph=True)
        results.append([y, *grads, *torch.autograd.grad(sum(grad.square().sum() for grad in grads), parameters)])
    torch.testing.assert_close(*results)
