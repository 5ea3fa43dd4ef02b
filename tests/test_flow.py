"""Whatever a `forward` does between a norm and what follows it, the fused model gives PyTorch's answer."""

import copy
import importlib.util
import itertools

import parity
import pytest
import torch
import torchvision
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import ACTIVATIONS, NORMS, assert_near, shake
from torch import nn

import excite
from excite.ops import memo
from excite.tapes import replay

HEAD = """
import torch
import torch.nn.functional as F
from torch import nn

import excite


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad / 2)


class Unit(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.group = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)
        self.act, self.relu, self.gate = nn.SiLU(), nn.ReLU(inplace=True), excite.SE(4, 2)
        self.unit, self.drop = Unit(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), nn.Dropout(0.3)
        self.layers = nn.ModuleList([nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()])
        self.flag, self.kept = False, None

    def helper(self, x, other=None):
        x = self.norm(x)
        return x if other is None else x + other

    def forward(self, a):
        b, c = self.conv(a), a * 1
"""
CALLS = "self.conv self.norm self.norm self.group self.act self.relu self.gate self.unit self.drop self.helper".split()
CALLS += ["F.gelu", "torch.relu_", "Halved.apply", "torch.sin"]
names = st.sampled_from("abc")
expressions = st.recursive(
    names,
    lambda inner: st.one_of(
        st.builds("{}({})".format, st.sampled_from(CALLS), inner),
        st.builds("{}(self.norm({}))".format, st.sampled_from(CALLS), inner),
        st.builds(str.format, st.sampled_from(["({} + {})", "({} * {})", "self.helper({}, {})"]), inner, inner),
        st.builds("({} if self.training else {})".format, inner, inner),
        st.builds(
            str.format, st.sampled_from(["{}.relu()", "[self.norm(t) for t in [{}]][0]", "(lambda: {})()"]), inner
        ),
    ),
    max_leaves=4,
)
LINES = ["{0} = {1}"] * 6 + [
    "{0} += {1}",
    "{0} *= 0.5",
    "{1}",
    "{0}[:, 0] = 1",
    "self.kept = {1}",
    "{0}.data.mul_(0.5)",
]
LINES += ["{0} = self.norm({0})"] * 3 + ["self.norm.eps += 0.1", "for layer in self.layers: {0} = layer({0})"]
HEADS = ["if self.flag:", "if self.training:", "for _ in range(2):", "with torch.no_grad():"]
lines = st.builds(lambda form, *parts: [form.format(*parts)], st.sampled_from(LINES), names, expressions)
blocks = st.builds(
    lambda head, body: [head, *(f"    {line}" for line in itertools.chain(*body))],
    st.sampled_from(HEADS),
    st.lists(lines, min_size=1, max_size=2),
)
_numbers = itertools.count()


def imported(text, folder):
    (path := folder / f"written{next(_numbers)}.py").write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def outcome(model, x, has_grad):
    torch.manual_seed(0)
    given, grads = x.clone().requires_grad_(has_grad), ()
    with torch.set_grad_enabled(has_grad):
        y = model(x := given * 1)
        if y.requires_grad:
            grads = torch.autograd.grad(y.sin().sum(), [given, *model.parameters()], materialize_grads=True)
    return y, x, grads, model.kept, model.state_dict()


@settings(max_examples=150)
@given(body=st.lists(lines | lines | blocks, min_size=2, max_size=6), result=expressions)
def test_random_programs(body, result, tmp_path):
    text = HEAD + "".join(f"        {line}\n" for line in [*itertools.chain(*body), f"return {result}"])
    torch.manual_seed(0)
    original, x = shake(imported(text, tmp_path).Model()).double(), torch.randn(2, 4, 3, 3).double()
    excite.surgery.fusion.containers.join(model := copy.deepcopy(original))
    for training, flag, has_grad in [(True, False, False)] * 2 + [(False, True, False), (True, True, True)] * 2:
        for each in (model, original):
            each.train(training).flag = flag
        try:
            with excite.backend("reference"):
                expected = outcome(original, x, has_grad)
        except RuntimeError:  # it has changed in place what a gradient needs
            return
        torch.testing.assert_close(outcome(model, x, has_grad), expected, msg=lambda cause: f"{text}\n{cause}")


@settings(max_examples=40)
@given(
    norm=st.sampled_from(list(NORMS)),
    first=st.sampled_from([None, "relu", "prelus", "silu"]),
    gate=st.sampled_from([None, "se", "cbam", "gct"]),
    adds=st.booleans(),
    last=st.sampled_from([None, "relu", "leaky"]),
    dims=st.integers(1, 3),
)
def test_any_chain(norm, first, gate, adds, last, dims):
    last = last if gate or adds or not first else None
    gate = "gct" if gate == "cbam" and norm != "batch" else gate
    parity.check_chain(norm, first, gate, adds, last, "last", dims, torch.float64)


@pytest.mark.parametrize("name", ["prelus", "silu", "relu"])
@pytest.mark.parametrize("has_tapes", [True, False])
def test_second_derivatives(name, has_tapes, request):
    has_tapes or request.getfixturevalue("step_by_step")
    layers = shake(nn.ModuleList([nn.GroupNorm(4, 20), ACTIVATIONS[name](), excite.SE(20, 4), ACTIVATIONS[name]()]))
    x, shortcut = (t.requires_grad_() for t in torch.randn(2, 2, 20, 3).double())

    def function(x, shortcut, *parameters):
        return parity.joined(x, *layers[:3], shortcut, layers[3])

    assert torch.autograd.gradgradcheck(function, (x, shortcut, *layers.double().parameters()), fast_mode=True)


@pytest.mark.parametrize("name", ["instance", "group"])
def test_a_sample_far_from_zero_with_an_odd_corner(name):
    norm, x = NORMS[name](2), 1000 + torch.randn(2, 20, 200, 200)
    x[:, :, 0, :16] = 900
    assert_near(parity.joined(x, norm), copy.deepcopy(norm).double()(x.double()), 2e-5)


def test_frozen_norms_keep_their_dtype():
    norm = torchvision.ops.FrozenBatchNorm2d(4)
    norm.running_mean.normal_(), norm.bias.normal_()
    excite.fuse(model := nn.Sequential(norm, nn.ReLU()), x := torch.randn(2, 4, 3, 3))
    for each, route in ((x, "tape"), (x.bfloat16(), "PyTorch")):
        torch.testing.assert_close(model(each), norm(each).relu())
        assert excite.routes(model, each)[0].route == route


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "densenet", "smp unet", "monai resunet", "signal"])
def test_every_norm_of_a_network_joins_its_activation(name):
    original, x = zoo.build(name)
    model = copy.deepcopy(original)
    assert not excite.fuse(model, x)
    assert_near(model(x), original(x), 1e-4)
    with torch.no_grad():
        routes = excite.routes(model, x)
    assert len(routes) == sum(isinstance(m, nn.modules.batchnorm._NormBase) for m in model.modules())
    assert {route[2:] for route in routes} == {("tape", "")}
    assert sum("+" in route.parts for route in routes) > 0.6 * len(routes)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fused_model_is_still_scripted_and_compiled():
    original, x = zoo.build("mobilenet")
    excite.fuse(model := copy.deepcopy(original.features[:4]))
    for changed in (torch.jit._script.script(model), torch.compile(model, backend="eager", fullgraph=True)):
        assert_near(changed(x), original.features[:4](x), 1e-5)
    assert excite.routes(model, x)[0].route == "tape"


def test_a_file_that_was_edited_after_its_import_is_not_believed(tmp_path):
    module = imported(HEAD + "        return self.norm(b) + c\n", tmp_path)
    original, x = module.Model().eval(), torch.randn(2, 4, 3, 3)
    with open(module.__file__, "w") as file:
        file.write(HEAD + "        return self.norm(b) - c\n")
    excite.fuse(model := copy.deepcopy(original), x)
    torch.testing.assert_close(model(x), original(x))
    assert "source cannot be read" in excite.routes(model, x)[0].reason


def test_routes_say_why():
    def unit(norm=nn.BatchNorm2d, activation=nn.ReLU):
        return nn.Sequential(nn.Conv2d(4, 4, 1), norm(4), activation())

    model, x = nn.Sequential(unit(), unit(activation=nn.Mish), unit(), unit(nn.LayerNorm)), torch.randn(2, 4, 4, 4)
    assert "call excite.fuse" in excite.routes(model, x)[0].reason
    excite.attach(model, "se", x, sites="0", activation="gelu")
    excite.fuse(model, x)
    model[2][1].register_forward_hook(lambda *arguments: None)
    state, routes = copy.deepcopy(model.state_dict()), excite.routes(model, x)
    assert [route[:3] for route in routes] == [
        ("0.output_se", "BatchNorm2d + relu + SE", "step by step"),
        ("1.1", "BatchNorm2d", "tape"),
        ("2.1", "BatchNorm2d", "PyTorch"),
        ("3.1", "LayerNorm", "PyTorch"),
    ]
    for route, words in zip(routes, ["a tape lacks", "Mish has no kernel", "hook", "LayerNorm has no"], strict=True):
        assert words in route.reason
    assert str(routes).endswith("1 of 4 on a tape")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_thousand_sizes_take_few_tapes_and_leave_room_for_the_next(monkeypatch):
    monkeypatch.setattr(replay, "_recordings", {})
    monkeypatch.setattr(replay, "MAX_RECORDINGS", 50)
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), excite.SE(4), nn.ReLU()).eval()
    excite.fuse(model)
    recorded, record = [], replay._record
    monkeypatch.setattr(replay, "_record", lambda *arguments: (recorded.append(1), record(*arguments))[1])
    with torch.no_grad():
        for size in range(2, 1002):
            model(torch.randn(1, 2, size))
        assert len(recorded) <= 2 * memo._RECENT
        assert len(replay._recordings) == 50
        x = torch.randn(1, 2, 2000)
        assert [excite.routes(model, x)[0].route for _ in range(4)][::3] == ["PyTorch", "tape"]


@pytest.mark.parametrize("norm", NORMS)
def test_an_example_of_zeros_raises_no_false_alarm(norm):
    model = nn.Sequential(nn.Conv1d(2, 20, 1), NORMS[norm](1), nn.LeakyReLU())
    assert excite.fuse(model, torch.zeros(1, 2, 37)).norms == 1
