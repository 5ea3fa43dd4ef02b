"""Gates through any framework's checkpoint, and other libraries' weights in Excite's layers."""

import copy

import pytest
import timm
import torch
import torchvision
import zoo
from examples import python_of
from parity import KINDS, assert_near, shake
from test_attach import snapshot, unit
from torch import nn

import excite
from excite.surgery.finding import planning

OPTIONS = {
    "se": {"activation": "silu", "squeeze": "max", "placement": "shortcut"},
    "cbam": {"order": "parallel", "kernel_size": 3, "start": "paper"},
    "sk": {"kernel_sizes": (3, 5, 7), "stages": 2},
    "gct": {"norm": "l1"},
    "eca": {"after": "layer2"},
}


def without_records(state):
    return {key: value for key, value in state.items() if not key.endswith("_extra_state")}


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_is_enough(kind):
    model, x = zoo.build("resnet")
    excite.attach(model, kind, x, **OPTIONS[kind])
    y, state = zoo.shake_gates(model)(x), model.state_dict()
    forms = [
        state,
        {"epoch": 1, "state_dict": {"loss.weight": x} | {f"net._orig_mod.{k}": v for k, v in state.items()}},
        {key: (0.3 * value + 0.7 * value) for key, value in state.items()},  # an average of checkpoints
    ]
    for form in forms:
        assert_near(excite.load(form, zoo.build("resnet")[0])(x), y, 1e-4)
    assert_near(excite.load({k: v.bfloat16() for k, v in state.items()}, zoo.build("resnet")[0])(x), y, 0.2)
    assert excite.load(state, model) is model
    model.load_state_dict(without_records(state), strict=True)
    model.load_state_dict(state, strict=True)


def test_weights_that_do_not_fit_leave_the_model_untouched():
    model, x = zoo.build("resnet")
    fresh, other = copy.deepcopy(model), copy.deepcopy(model)
    excite.attach(model, "se", x)
    excite.attach(other, "se", x, activation="gelu")
    state, before = model.state_dict(), snapshot(fresh)
    with pytest.raises(ValueError, match="other gates"):
        excite.load(state, other)
    with pytest.raises(ValueError, match="attach the gates as before"):
        excite.load(without_records(state), fresh)
    with pytest.raises(ValueError, match="missing"):
        excite.load({key: value for key, value in state.items() if key != "fc.bias"}, fresh)
    with pytest.raises(ValueError, match="twice"):
        excite.load({f"{who}.{key}": value for who in ("ema", "own") for key, value in state.items()}, fresh)
    assert snapshot(fresh) == before


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_from_when_heads_got_gates(kind):
    def make():
        return nn.Sequential(unit(3), unit(), nn.Sequential(unit(), nn.Conv2d(4, 2, 1))).eval()

    old, new, x = make(), make(), torch.randn(2, 3, 8, 8)
    excite.attach(old, excite.Plan(planning.every_site(old, kind, x, None, {"start": "identity"})[:3]), x)
    assert len(excite.attach(new, kind, x)) == 2
    excite.load(without_records(zoo.shake_gates(old).state_dict()), new)
    assert_near(new(x), old(x), 1e-5)


def test_the_manuals_recipes_keep_trained_gates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = python_of("docs/checkpoints.md")
    for saver in ("net", "tuned"):
        code = code.replace(f"{saver}.save_pretrained", f"shake_gates({saver}).save_pretrained")
    exec(code, scope := {"shake_gates": zoo.shake_gates, "__name__": "example"})
    x = torch.randn(2, 3, 32, 32)
    assert_near(scope["again"](x).logits, scope["net"].eval()(x).logits, 1e-5)
    assert_near(scope["restored"].net.eval()(x), scope["task"].net.eval()(x), 1e-5)
    assert_near(scope["adapted"].eval()(x), scope["tuned"].eval()(x), 1e-5)
    assert scope["whole"].layer1[0].bn3_se.gain == 1


def test_smp(tmp_path):
    model, x = zoo.build("smp unet")
    excite.attach(model, "cbam", x, sites="decoder")
    zoo.shake_gates(model).save_pretrained(tmp_path)
    assert_near(excite.load(tmp_path, zoo.build("smp unet")[0])(x), model(x), 1e-5)


class AuthorsCBAM(nn.Module):
    """With their keys, and the maximum before the mean."""

    def __init__(self):
        super().__init__()
        mlp = nn.Sequential(nn.Flatten(), nn.Linear(32, 2), nn.ReLU(), nn.Linear(2, 32))
        spatial = nn.ModuleDict({"conv": nn.Conv2d(2, 1, 7, padding=3, bias=False), "bn": nn.BatchNorm2d(1)})
        self.ChannelGate, self.SpatialGate = nn.ModuleDict({"mlp": mlp}), nn.ModuleDict({"spatial": spatial})

    def forward(self, x):
        mlp, spatial = self.ChannelGate.mlp, self.SpatialGate.spatial
        x = x * (mlp(x.mean((2, 3))) + mlp(x.amax((2, 3)))).sigmoid()[:, :, None, None]
        return x * spatial.bn(spatial.conv(torch.stack([x.amax(1), x.mean(1)], 1))).sigmoid()


PAIRS = {
    "timm se": (lambda: timm.layers.SEModule(32), lambda **o: excite.SE(32, hidden=8, **o)),
    "torchvision": (lambda: torchvision.ops.SqueezeExcitation(32, 2), lambda **o: excite.SE(32, **o)),
    "efficientnet": (lambda: timm.models._efficientnet_blocks.SqueezeExcite(32), lambda **o: excite.SE(32, 4, **o)),
    "timm cbam": (lambda: timm.layers.create_attn("cbam", 32), lambda **o: excite.CBAM(32, **o)),
    "authors' cbam": (AuthorsCBAM, lambda **o: excite.CBAM(32, **o)),
    "eca": (lambda: timm.layers.EcaModule(32), lambda **o: excite.ECA(32, **o)),
    "sk": (lambda: timm.layers.SelectiveKernel(32, rd_channels=32), lambda **o: excite.SKConv(32, 32, groups=1)),
    "whole sk": (
        lambda: timm.layers.SelectiveKernel(32, groups=32, rd_channels=32, split_input=False),
        lambda **o: excite.SKConv(32, 32),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_other_libraries_weights(name):
    theirs, layer, x = shake(PAIRS[name][0]()).eval(), PAIRS[name][1]().eval(), torch.randn(2, 32, 9, 9)
    layer.load_state_dict(theirs.state_dict())
    assert_near(layer(x), theirs(x), 1e-5)
    assert_near(excite.load(theirs.state_dict(), PAIRS[name][1](start="identity").eval())(x), theirs(x), 1e-5)


def test_parameters_alone_do_not_halve_an_identity_start():
    layer = excite.ECA(8, start="identity")
    assert layer.load_state_dict(dict(layer.named_parameters()), strict=False).missing_keys == ["gain"]
    assert layer.gain == 2
    layer = excite.SE(8)
    layer.load_state_dict({"fc1.weight": torch.ones(1, 8)}, strict=False)
    assert layer.fc1.bias.all()


@pytest.mark.parametrize("kind", ["se", "cbam", "eca"])
def test_a_whole_network_of_timms(kind):
    small = {"layers": (1, 1, 1, 1), "num_classes": 3}
    theirs = timm.create_model("resnext50_32x4d", **small, block_args={"attn_layer": kind})
    x = torch.randn(2, 3, 32, 32)
    ours = excite.create_model("resnext50_32x4d", kind, **small).eval()
    assert_near(excite.load(zoo.warmed(theirs, x).state_dict(), ours)(x), theirs(x), 1e-4)
