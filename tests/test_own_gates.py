"""Gates that users bring, and taking gates off again."""

import copy
import functools
import pickle

import pytest
import torch
import zoo
from examples import python_of
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import KINDS, assert_near, shake
from pictures import write_folder
from test_attach import snapshot
from test_battery import assert_learns
from torch import nn

import excite
from excite.cli import main
from excite.layers import kinds
from excite.models.export import export_onnx

exec(python_of("docs/own-gates.md").split("x = torch")[0])


class InPlace(nn.Module):
    def __init__(self, channels, power=1):
        super().__init__()
        self.weight, self.power = nn.Parameter(torch.randn(channels, 1, 1)), power

    def forward(self, x):
        return x.add_(self.weight.sigmoid() ** self.power)


class Pooled(excite.ChannelGate):
    def __init__(self, channels, statistics=("mean", "square")):
        super().__init__()
        self.statistics, self.fc = statistics, nn.Linear(channels * len(statistics), channels)

    def formula(self, *statistics):
        return self.fc(torch.cat(statistics, 1)).sigmoid()


class Subclass(excite.SE):
    def __init__(self, channels):
        super().__init__(channels, hidden=16)

    def forward(self, x):
        return x * 0.5 + super().forward(x)


@pytest.fixture(autouse=True)
def no_names(monkeypatch):
    monkeypatch.setattr(kinds, "_registered", {})


GATES = [SimAM, InPlace, Pooled, Subclass, "timm.coord", "timm.ese", functools.partial(InPlace, power=2)]  # noqa: F821


@pytest.mark.parametrize("gate", GATES)
def test_any_gate_starts_as_the_identity_learns_and_is_kept(gate, tmp_path):
    model, x = zoo.build("vgg")
    before, y = set(model.parameters()), model(x)
    plan = excite.attach(model, gate, x)
    assert_near(model(x), y, 1e-5)
    new = [p for p in model.parameters() if p not in before]
    assert (len(plan), plan.parameters) == (3, sum(p.numel() for p in new))
    assert_learns(model, new, x)
    y = zoo.shake_gates(model.eval())(x)
    excite.verify(model, x)
    excite.save(model, tmp_path / "model")
    for stored in (tmp_path / "model", model.state_dict()):
        assert_near(excite.load(stored, zoo.build("vgg")[0])(x), y, 1e-5)
    assert_near(torch.export.export(model, (x,)).module()(x), y, 1e-4)


@pytest.mark.parametrize("gate", [SimAM, Pooled])  # noqa: F821
def test_pickles_compiling_and_onnx(gate):
    model, x = zoo.shake_gates(excite.create_model("resnet8", gate, 4, image_size=8)).eval(), torch.randn(2, 3, 8, 8)
    y = model(x)
    assert_near(pickle.loads(pickle.dumps(model))(x), y, 1e-6)
    torch.compiler.reset()
    assert_near(torch.compile(model, backend="eager", fullgraph=True)(x), y, 1e-4)
    assert export_onnx(model, (8, 8), {})[1] < 1e-4
    assert_near(model.bfloat16()(x.bfloat16()).float(), y, 0.1)


@settings(max_examples=8)
@given(st.permutations(["mean", "max", "square"]), st.integers(1, 3), st.sampled_from(["identity", "paper"]))
def test_a_channel_gate_joins_its_norm_on_the_kernels(statistics, count, start):
    from timm.models.resnet import BasicBlock

    model, x = nn.Sequential(BasicBlock(8, 8)).double(), torch.randn(3, 8, 6, 6).double().requires_grad_()
    excite.attach(model, Pooled, x, statistics=tuple(statistics[:count]), start=start)
    block = shake(model)[0]
    gate, y = block.bn2_pooled, block.bn2(block.conv2(block.bn1(block.conv1(x)).relu()))
    pooled = {"mean": y.mean((2, 3)), "max": y.amax((2, 3)), "square": y.square().mean((2, 3))}
    factors = gate.inner.formula(*(pooled[name] for name in statistics[:count]))
    factors = factors if start == "paper" else 1 + gate.mix * (factors - 1)
    results = model(x), (y * factors[:, :, None, None] + x).relu()
    torch.testing.assert_close(
        *([t, *torch.autograd.grad(t.square().sum(), [x, *model.parameters()])] for t in results)
    )
    assert excite.routes(model, x)[-1][1:3] == ("BatchNorm2d + CustomChannels + add + relu", "step by step")
    with gate.inner.register_forward_hook(lambda module, inputs, output: 2 * output):
        assert not torch.allclose(model(x), results[1])


def test_a_file_names_its_gate_and_imports_nothing(tmp_path):
    excite.register("Mine", InPlace)
    model, x = zoo.shake_gates(excite.create_model("resnet8", InPlace, power=3)).eval(), torch.randn(1, 3, 8, 8)
    excite.save(model, tmp_path / "model")
    kinds._registered.clear()
    with pytest.raises(ValueError, match=r"unknown attention 'mine'.*excite\.register"):
        excite.load(tmp_path / "model")
    excite.register("mine", InPlace)
    assert_near(excite.load(tmp_path / "model")(x), model(x), 1e-5)


def test_functions_that_build_other_gates_have_other_names():
    first, second, again = (
        kinds.name_of(lambda channels, power=power: InPlace(channels, power)) for power in (1, 2, 1)
    )
    assert first == again != second


@pytest.mark.parametrize(
    ("gate", "options", "words"),
    [
        (nn.Identity(), {}, "its own gate"),
        (lambda channels: channels, {}, "must return a torch.nn.Module"),
        (lambda channels: nn.Conv2d(channels, channels, 3), {}, "keep its input's shape"),
        (InPlace, {"powr": 2}, "no option 'powr'"),
        (Pooled, {"statistics": ("median",)}, "some of mean"),
        ("timm.nothing", {}, "timm has such as"),
    ],
)
def test_a_gate_that_cannot_work_is_refused_for_a_true_reason(gate, options, words):
    model, x = zoo.build("vgg")
    before = snapshot(model)
    with pytest.raises((ValueError, TypeError), match=words):
        excite.attach(model, gate, x, **options)
    assert [row[:3] for row in snapshot(model)] == [row[:3] for row in before]


def test_both_forms_of_compare_take_them(tmp_path, capsys):
    from test_study import compare

    assert list(compare(variants=["none", InPlace, "timm.ese"], seeds=1)) == ["none", "inplace", "timm.ese"]
    (tmp_path / "gates.py").write_text(
        python_of("docs/own-gates.md").split("x = torch")[0] + "excite.register('sim', SimAM)"
    )
    gates, photos = ["--gates", str(tmp_path / "gates.py")], str(write_folder(tmp_path / "photos"))
    study = ["--model", "resnet8", "--attention", "sim", "timm.coord", "--epochs", "1", "--seeds", "1", "--jobs", "2"]
    assert main(["compare", photos, *gates, *study, "--out", str(tmp_path / "out")]) == 0
    kinds._registered.clear()
    kinds.FILES.clear()
    (run,) = tmp_path.glob("out/runs/resnet8-sim-*/seed0")
    assert main(["predict", str(run), photos]) == 2
    assert "--gates" in capsys.readouterr().err
    assert main(["predict", str(run), photos, *gates]) == 0
    kinds.FILES.clear()


@pytest.mark.parametrize("kind", [*KINDS, InPlace])
@pytest.mark.parametrize("name", ["resnet", "vgg", "timm resnet"])
def test_detach_undoes_everything(name, kind):
    model, x = zoo.build(name)
    original, before = copy.deepcopy(model), snapshot(model)
    excite.attach(model, kind, x)
    excite.fuse(zoo.shake_gates(model), x)
    model(x)
    host, _, child = next(iter(excite.surgery.hosting.installing.attached(model))).rpartition(".")
    model.get_submodule(host)._modules[child] = nn.Sequential(model.get_submodule(host)._modules[child])
    assert excite.detach(model) is model
    assert snapshot(model) == before
    assert b"excite" not in pickle.dumps(model)
    assert torch.equal(model(x), original(x))
    excite.attach(model, kind, x)
