"""Random cases, each checked against the oracle. Plain Python, so that `gpu_check.py` runs without pytest."""

import contextlib
import copy
import itertools
import math
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import oracle
import torch
from torch import nn

import excite
from excite.ops import memo
from excite.surgery.fusion.flow import Flow
from excite.tapes import replay

if not hasattr(torch.jit, "interface"):  # MONAI 1.6 still uses it, on two classes that no test runs
    torch.jit.interface = lambda kind: kind

KINDS = {"se": excite.SE, "cbam": excite.CBAM, "gct": excite.GCT, "sk": excite.SKConv, "eca": excite.ECA}
LAYOUTS = ("contiguous", "last", "sliced", "permuted", "expanded")
OPTIONS = {
    "se": {
        "reduction": [1, 4, 16],
        "hidden": [None, 3],
        "squeeze": ["mean", "max"],
        "bias": [True, False],
        "activation": ["relu", "silu", "gelu", "hardswish"],
        "gate": ["sigmoid", "hardsigmoid"],
    },
    "cbam": {
        "reduction": [2, 16],
        "kernel_size": [1, 3, 7],
        "pool": ["both", "mean", "max"],
        "bias": [True, False],
        "norm": [True, False],
        "order": ["channel_first", "spatial_first", "parallel"],
        "only": [None, None, None, "channel", "spatial"],
    },
    "eca": {"kernel_size": [None, 1, 5]},
    "gct": {"norm": ["l2", "l1"]},
    "sk": {
        "stride": [1, 2],
        "groups": [None, 1],
        "kernel_sizes": [(3, 5), (3, 5, 7), (1, 3)],
        "dilated": [True, False],
        "reduction": [2, 16],
        "min_hidden": [4, 32],
    },
}
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4, torch.float16: 8e-3, torch.bfloat16: 5e-2}


@contextlib.contextmanager
def step_by_step():
    """No tapes: each pass is launched from Python, as under `torch.compile`."""

    def refuse(*arguments):
        raise replay.OpaqueError

    with (
        patch.object(replay, "describe", refuse),
        patch.object(replay, "is_gpu", lambda device: False),  # so that norms are still folded
        patch.object(memo.Memo, "holds", lambda *arguments: False),
    ):
        yield


def joined(x, *parts):
    """As a fused block would run these in turn: a tensor is added, and anything else is called."""
    flow = Flow()
    for part in parts:
        x = flow.add(x, part) if isinstance(part, torch.Tensor) else flow.call(part, x)
    return flow.value(x)


def all_taped():
    return all(isinstance(found, replay.Recording) for found in replay._recordings.values())


@dataclass
class Case:
    kind: str
    options: dict
    shape: tuple
    layout: str = "last"
    dtype: torch.dtype = torch.float64
    tail: bool = False  # with a BatchNorm before, and an add and a ReLU after
    training: bool = True
    tied: bool = False
    seed: int = 0


def draw_case(random, kind, dtype=torch.float64):
    options = {name: random.choice(values) for name, values in OPTIONS[kind].items()}
    options["start"] = random.choice(["paper", "identity"])
    space = [random.randint(1, (40, 9, 5)[dims - 1]) for dims in [random.randint(1, 3)] for _ in range(dims)]
    space[0] += 4 * (kind == "sk" or math.prod(space) < 3)
    shape = (random.choice([1, 3, 4]), random.choice([1, 3, 8, 15, 16, 33, 70]), *space)
    flags = [kind != "sk" and random.random() < 0.5, random.random() < 0.7, random.random() < 0.3]
    return Case(kind, options, shape, random.choice(LAYOUTS), dtype, *flags, random.randrange(10_000))


def make_layer(kind, channels, dims=2, **options):
    if kind in ("cbam", "sk"):
        options["dims"] = dims
    return KINDS[kind](*[channels] * (2 if kind == "sk" else 1), **options)


@torch.no_grad()
def shake(module, scale=0.5):
    """Move every parameter off its start, where gates are the identity and a fault would not show."""
    for parameter in module.parameters():
        parameter.add_(torch.randn_like(parameter) * scale / math.sqrt(parameter[0].numel()))
    return module


def lay_out(x, layout):
    if layout == "last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "sliced":
        return x.repeat_interleave(2, -1)[..., ::2]
    if layout == "permuted":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    return x[:, :, :1].expand_as(x) if layout == "expanded" and x.ndim > 3 and x[0, 0, 0].numel() > 2 else x


def assert_near(actual, expected, tolerance, what=""):
    """Relative to the largest value, as small ones carry the rounding of the sums that they came from."""
    expected = expected.detach().cpu().double()
    atol = tolerance * max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0)
    actual = actual.detach().cpu().double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol, equal_nan=True, msg=lambda text: f"{what}: {text}")


def gradients(y, inputs, dy):
    return torch.autograd.grad(y, inputs, dy, allow_unused=True, materialize_grads=True)


def assert_same(y, inputs, expected, exact_inputs, dy, what):
    found, wanted = [y, *gradients(y, inputs, dy)], [expected, *gradients(expected, exact_inputs, dy.cpu().double())]
    for actual, reference in zip(found, wanted, strict=True):
        assert_near(actual, reference, TOLERANCES[dy.dtype], what)


def check(case, device="cpu"):
    """Outputs and all gradients. Parameters stay in float32 beside 16-bit maps, as under autocast."""
    torch.manual_seed(case.seed)
    dims, wide = len(case.shape) - 2, torch.promote_types(case.dtype, torch.float32)
    norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[dims - 1](case.shape[1])
    both = shake(nn.ModuleList([make_layer(case.kind, case.shape[1], dims, **case.options), norm])).train(case.training)
    with torch.no_grad():
        norm.weight[1::3] *= -1
        norm.weight[2::5] = 0
        norm.running_mean.normal_()
    exact = copy.deepcopy(both).double()
    both.to(device, wide)

    x, shortcut, dy = torch.randn(3, *case.shape).to(case.dtype)
    x = x + torch.randn(*case.shape[:2], *[1] * dims).to(case.dtype)
    x = x.round().relu() if case.tied else x
    inputs = [lay_out(t.to(device), case.layout).requires_grad_() for t in (x, shortcut)]
    exact_inputs = [t.detach().cpu().double().contiguous().requires_grad_() for t in inputs]

    formula = oracle.FORMULAS[KINDS[case.kind]]
    if case.tail:
        y = joined(inputs[0], both[1], both[0], inputs[1], torch.relu)
        expected = (
            formula(exact[0], oracle.batch_norm(exact[1], exact_inputs[0]), case.options) + exact_inputs[1]
        ).relu()
    else:
        y, expected = both[0](inputs[0]), formula(exact[0], exact_inputs[0], case.options)
    tolerance = TOLERANCES[case.dtype]
    assert y.dtype == case.dtype
    assert_near(y, expected, tolerance, f"output of {case}")

    dy = dy[tuple(map(slice, y.shape))]
    names = ["x", "shortcut", *(name for name, _ in both.named_parameters())]
    found = gradients(y, [*inputs, *both.parameters()], dy.to(device))
    wanted = gradients(expected, [*exact_inputs, *exact.parameters()], dy.double())
    for name, actual, reference in zip(names, found, wanted, strict=True):
        assert_near(actual, reference, tolerance, f"gradient of {name} in {case}")


def fixed_cases(dtypes):
    """The default layers and their tails, in both layouts, on shapes of one tile and of many."""
    for dtype in dtypes:
        for kind in KINDS:
            if kind == "sk" and dtype.itemsize == 2:  # its convolutions round; `check_selection` covers its passes
                continue
            for layout in LAYOUTS[:2]:
                for tail in {False, kind != "sk"}:
                    yield Case(kind, {}, (4, 20, 5, 7), layout, dtype, tail)
    for layout in LAYOUTS[:2]:
        yield Case("cbam", {}, (2, 3, 67, 71), layout, tail=True, tied=True)
        yield Case("cbam", {"hidden": 2}, (2, 4200, 3), layout, tail=True, tied=True)


def weigh(mean):
    return torch.stack([mean, -mean], 1).softmax(1)


def check_selection(dtype, layout, device="cpu"):
    """SK's passes alone, on maps of any dtype."""
    torch.manual_seed(0)
    norms = shake(nn.ModuleList([nn.BatchNorm2d(20), nn.BatchNorm2d(20)]))
    exact = copy.deepcopy(norms).double()
    *maps, dy = (lay_out(x.to(device, dtype), layout).requires_grad_() for x in torch.randn(3, 4, 20, 5, 7))
    exact_maps = [x.detach().cpu().double().requires_grad_() for x in maps]

    y = excite.ops.select(list(zip(maps, norms.to(device), strict=True)), partial(weigh), rectify=True)
    branches = torch.stack([oracle.batch_norm(norm, x).relu() for norm, x in zip(exact, exact_maps, strict=True)], 1)
    expected = (weigh(branches.sum(1).mean((2, 3)))[..., None, None] * branches).sum(1)
    assert_same(
        y, [*maps, *norms.parameters()], expected, [*exact_maps, *exact.parameters()], dy, f"selection, {layout}"
    )


def check_after_relu(norm, layout, training, device="cpu"):
    """GCT with the BatchNorm and ReLU before it."""
    torch.manual_seed(0)
    both = shake(nn.ModuleList([excite.GCT(20, norm), nn.BatchNorm2d(20)])).train(training)
    with torch.no_grad():
        both[1].weight[1::3] *= -1
        both[1].bias[:2] = torch.tensor([-9.0, -2.5])  # channels that are never or seldom active
    exact = copy.deepcopy(both).double()
    x, dy = (lay_out(t.to(device), layout).requires_grad_() for t in torch.randn(2, 4, 20, 5, 7))
    exact_x = x.detach().cpu().double().requires_grad_()
    y = joined(x, both.to(device)[1], torch.relu, both[0])
    expected = oracle.gct(exact[0], oracle.batch_norm(exact[1], exact_x).relu(), {"norm": norm})
    assert_same(
        y, [x, *both.parameters()], expected, [exact_x, *exact.parameters()], dy, f"GCT {norm} after a ReLU, {layout}"
    )


def check_activated(activation, layout, gated, device="cpu"):
    """timm's BatchNorm that ends in an activation, alone and with SE after it."""
    from timm.layers import BatchNormAct2d

    torch.manual_seed(0)
    both = shake(nn.ModuleList([excite.SE(20, 2), BatchNormAct2d(20, act_layer=activation, inplace=False)]), 2)
    exact = copy.deepcopy(both).double()
    x, dy = (lay_out(t.to(device), layout).requires_grad_() for t in torch.randn(2, 4, 20, 5, 7))
    exact_x = x.detach().cpu().double().requires_grad_()
    y = joined(x, both.to(device)[1], *[both[0]] * gated)
    expected = activation()(oracle.batch_norm(exact[1], exact_x))
    expected = oracle.se(exact[0], expected, {}) if gated else expected
    assert_same(
        y, [x, *both.parameters()], expected, [exact_x, *exact.parameters()], dy, f"{activation.__name__}, {layout}"
    )


NORMS = {
    "batch": lambda dims: (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[dims - 1](20),
    "instance": lambda dims: (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)[dims - 1](20, affine=dims > 1),
    "group": lambda dims: nn.GroupNorm((1, 4, 20)[dims - 1], 20),
}
ACTIVATIONS = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky": lambda: nn.LeakyReLU(0.2),
    "prelu": nn.PReLU,
    "prelus": lambda: nn.PReLU(20),
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
    "gelu": nn.GELU,
    "tanh gelu": lambda: nn.GELU("tanh"),
}


def check_chain(norm, first, gate, adds, last, layout="last", dims=2, dtype=torch.float32, device="cpu"):
    """Any of the first five may be None. The parts that PyTorch has are compared with PyTorch's."""
    torch.manual_seed(0)
    made = [NORMS[norm](dims), first and ACTIVATIONS[first](), gate and make_layer(gate, 20, dims)]
    layers = shake(nn.ModuleList(layer or nn.Identity() for layer in (*made, last and ACTIVATIONS[last]())), 2)
    exact, shape = copy.deepcopy(layers).double(), (3, 20, *[(35,), (5, 7), (3, 7, 4)][dims - 1])
    x, shortcut, dy = (lay_out(t.to(device, dtype), layout).requires_grad_() for t in torch.randn(3, *shape))
    exact_x, exact_shortcut = (t.detach().cpu().double().requires_grad_() for t in (x, shortcut))
    y = joined(x, *layers.to(device, dtype)[:3], *[shortcut] * adds, layers[3])
    expected = exact[1](exact[0](exact_x))
    expected = oracle.FORMULAS[KINDS[gate]](exact[2], expected, {}) if gate else expected
    expected = exact[3](expected + exact_shortcut if adds else expected)
    inputs, exact_inputs = [x, shortcut, *layers.parameters()], [exact_x, exact_shortcut, *exact.parameters()]
    assert_same(y, inputs, expected, exact_inputs, dy, f"{norm}, {first}, {gate}, {adds}, {last}, {layout}")
    assert hasattr(y.grad_fn, "recording") or hasattr(y.grad_fn, "call")


def check_first_maximum(layout, shape, device="cpu"):
    """A gate that pools with `max` sends all of a tie's gradient to its first place, as PyTorch does."""
    import handwritten

    torch.manual_seed(0)
    exact = shake(nn.Sequential(nn.BatchNorm2d(shape[1]), handwritten.CBAM(shape[1]))).double()
    exact[0].weight.data[:3] = torch.tensor([0.0, -1, 1])
    with excite.backend("reference"):
        excite.fuse(layers := copy.deepcopy(exact))
    x, dy = (lay_out(t.double().round().to(device), layout).requires_grad_() for t in torch.randn(2, *shape))
    for own, plain in ((layers.to(device), exact), (layers[1], exact[1])):
        y, exact_x = own(x), x.detach().cpu().contiguous().requires_grad_()
        assert_same(y, [x, *own.parameters()], plain(exact_x), [exact_x, *plain.parameters()], dy, layout)
        assert hasattr(y.grad_fn, "recording") or hasattr(y.grad_fn, "call")


def check_special_value(kind, value, layout, device="cpu"):
    """One NaN or inf reaches the same outputs as in plain PyTorch, and spoils the gradients if it does there."""
    torch.manual_seed(0)
    layer = shake(make_layer(kind, 6)).eval()
    exact = copy.deepcopy(layer)
    x = torch.randn(2, 6, 9, 9)
    x[0, 1, 2, 3] = value
    own, plain = lay_out(x.to(device), layout).detach().requires_grad_(), x.clone().requires_grad_()
    y, expected = layer.to(device)(own), oracle.FORMULAS[KINDS[kind]](exact, plain, {})
    assert torch.equal(y.isfinite().cpu(), expected.isfinite()), (kind, value, layout)
    assert_near(y[1], expected[1], 1e-3)
    (found,), (wanted,) = torch.autograd.grad(y.sum(), own), torch.autograd.grad(expected.sum(), plain)
    assert found.isfinite().flatten(1).all(1).tolist() == wanted.isfinite().flatten(1).all(1).tolist()


def check_network(name, kind, shape, device="cpu"):
    """Under autocast, a training step and inference are as near to float32 as they are in plain PyTorch.

    With no `kind`, the network is timm's, fused.
    """
    import timm

    torch.manual_seed(0)
    with excite.backend("reference"):  # or `attach` tries the kernels on a whole image, which is slow to interpret
        model = excite.create_model(name, kind, 10) if kind else timm.create_model(name, num_classes=10)
    if not kind:
        excite.fuse(model)
    shake(model, 0.1).to(device, memory_format=torch.channels_last)
    x, labels = lay_out(torch.randn(shape, device=device), "last"), torch.arange(shape[0], device=device) % 10

    def results(backend, is_half):
        twin = copy.deepcopy(model)
        with excite.backend(backend), torch.autocast(x.device.type, torch.bfloat16, enabled=is_half):
            y = twin(x)
            grads = gradients(nn.functional.cross_entropy(y, labels), list(twin.parameters()), None)
            with torch.no_grad():
                inferred = twin.eval()(x)
        return [
            torch.cat([t.detach().float().flatten() for t in part]) for part in ([y], grads, twin.buffers(), [inferred])
        ]

    exact, plain, fused = results("reference", False), results("reference", True), results("fused", True)
    for what, a, b, c in zip(("output", "gradients", "buffers", "inference"), exact, plain, fused, strict=True):
        errors = [float((other - a).norm() / a.norm()) for other in (b, c)]
        assert errors[1] <= 2 * errors[0] + 1e-3 and errors[0] < 0.4, f"{what}: PyTorch and Excite are off by {errors}"  # noqa: PT018


def all_checks(random, device, count):
    """Pairs of a name and a function: what every kernel back end must pass."""
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    for case in [*fixed_cases(dtypes), *(draw_case(random, kind) for kind in KINDS for _ in range(count))]:
        yield str(case), lambda case=case: check(case, device)
    for layout in LAYOUTS[:2]:
        for dtype in dtypes:
            yield f"selection {dtype} {layout}", lambda d=dtype, layout=layout: check_selection(d, layout, device)
        for norm, training in itertools.product(("l2", "l1"), (True, False)):
            yield f"after relu {norm} {training} {layout}", partial(check_after_relu, norm, layout, training, device)
        for activation, gated in itertools.product((nn.ReLU, nn.SiLU, nn.Hardswish), (True, False)):
            yield (
                f"activated {activation.__name__} {gated} {layout}",
                partial(check_activated, activation, layout, gated, device),
            )
        for number, name in enumerate(ACTIVATIONS):
            norm, gate = list(NORMS)[number % 3], ("se", "gct")[number % 2]
            for chain in ((norm, name, gate, True, name), (norm, name, None, False, None))[: 1 + (layout == "last")]:
                yield f"chain {chain} {layout}", partial(check_chain, *chain, layout, device=device)
        for shape in ((2, 8, 5, 7), (1, 20, 70, 67)):
            yield f"first maximum {shape} {layout}", partial(check_first_maximum, layout, shape, device)
        for kind in KINDS:
            for value in (math.nan, math.inf, -math.inf):
                yield f"{kind} {value} {layout}", lambda a=(kind, value, layout): check_special_value(*a, device)
