"""Where the rules put gates in networks of other styles, and the reasons that they give."""

import pytest
import timm
import torch
import torch.nn.functional as F
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import KINDS, assert_near
from test_attach import names, unit
from torch import nn

import excite

X = torch.randn(2, 3, 16, 16)


class Residual(nn.Module):
    def __init__(self, ending=lambda self, y: y, **layers):
        super().__init__()
        self.body, self.ending = nn.Sequential(*unit(8, 8), nn.Conv2d(8, 8, 3, padding=1)), ending
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return x + self.ending(self, self.body(x))


def reasons(plan):
    return dict(plan.skipped)


OWN_GATES = {
    "expand_as": lambda b, y: y * b.fc(y.mean((2, 3))).sigmoid()[:, :, None, None].expand_as(y),
    "repeat": lambda b, y: b.conv(F.avg_pool2d(y, y.shape[2:])).sigmoid().repeat(1, 1, *y.shape[2:]) * y,
    "einsum": lambda b, y: torch.einsum("nchw,nc->nchw", y, b.fc(y.flatten(2).std(2)).sigmoid()),
    "expanded first": lambda b, y: y * (b.conv(F.adaptive_max_pool2d(y, 1)).expand_as(y)).sigmoid(),
    "hard": lambda b, y: y.mul(F.relu6(b.conv(y.square().mean((2, 3), keepdim=True)) + 3) / 6),
    "tanh": lambda b, y: y * (1 + b.fc(y.view(len(y), 8, -1).max(2)[0]).tanh()).view(-1, 8, 1, 1),
    "spatial": lambda b, y: y * b.conv(y).amax(1, keepdim=True).sigmoid(),
    "no parameters": lambda b, y: y * (y - y.mean((2, 3), keepdim=True)).square().sigmoid(),
    "added context": lambda b, y: (
        y + b.conv(y.flatten(2).matmul(y.mean(1).flatten(1).softmax(1)[..., None])[..., None])
    ),
    "two products": lambda b, y: y * b.conv(y.mean((2, 3), True)).sigmoid() + y * y.mean(1, True).sigmoid(),
    "coordinates": lambda b, y: b.coord(y),
}


@pytest.mark.parametrize("style", OWN_GATES)
def test_a_blocks_own_gate_is_seen_however_it_is_written(style):
    layers = {"fc": nn.Linear(8, 8), "conv": nn.Conv2d(8, 8, 1), "coord": timm.layers.create_attn("coord", 8)}
    model = nn.Sequential(nn.Conv2d(3, 8, 1), Residual(OWN_GATES[style], **layers), Residual())
    plan = excite.plan(model, "se", X)
    assert (names(plan), reasons(plan)["1"]) == (["2.body"], "it already has a gate")
    assert names(excite.plan(model, "gct", X)) == ["0", "1.body.0", "1.body.3", "2.body.0", "2.body.3"]


def test_a_gate_after_a_unit_is_its_own_and_a_gated_activation_is_none():
    model = nn.Sequential(*unit(3, 8), timm.layers.SEModule(8), Residual(lambda b, y: y * y.roll(1, 1).sigmoid()))
    assert "has a gate" not in reasons(excite.plan(nn.Sequential(*model, Residual()), "se", X))["4"]
    plan = excite.plan(nn.Sequential(*model[:4], *unit(8, 8)), "se", X)
    assert (names(plan), reasons(plan)) == (["6"], {"0": "it already has a gate"})


def test_each_convolution_is_in_a_site_or_in_a_skip():
    scripted = torch.jit._script.script(unit(8, 8))
    shrink = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())
    grow = nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2), nn.ReLU())
    model = nn.Sequential(unit(3, 8), Residual(), shrink, Residual(), grow, Residual(), scripted, nn.Conv2d(8, 8, 1))
    model.extend([Residual(), nn.Sequential(unit(8, 8), nn.Conv2d(8, 2, 1))])
    found = {name: reason.split()[-1] for name, reason in excite.plan(model, "se", X).skipped}
    assert {name: found.pop(name) for name in ("0", "6", "7")} == {"0": "stem", "6": "scripted", "7": "it"}
    assert found == {"2": "head", "4": "head", "9.0": "head"}
    assert reasons(excite.plan(model, "gct", X))["4.0"] == "it is a transposed convolution"


def test_a_block_that_ends_in_instance_norm_gets_its_gate_after_the_add():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), Residual(lambda b, y: b.norm(y), norm=nn.InstanceNorm2d(8)))
    assert [names(excite.plan(model, kind, X)) for kind in ("se", "eca", "cbam")] == [["1"], ["1"], ["1.norm"]]


def test_an_encoder_is_no_stem_and_links_are_alike():
    def down(steps):
        return nn.Sequential(*(m for _ in range(steps) for m in (nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())))

    encoder = nn.Sequential(unit(3, 8), *(unit(8, 8) for _ in range(5)))
    model = nn.Sequential(encoder, Residual(), down(1), Residual(), down(2), Residual(), unit(8, 8), unit(8, 8))
    expected = [*(f"0.{i}" for i in range(6)), "1.body", "3.body", "5.body", "6", "7"]
    assert names(excite.plan(model, "se", X)) == expected


def test_heads_get_gates_only_when_asked():
    from torchvision.models.segmentation.fcn import FCNHead

    model = nn.Sequential(unit(3, 16), unit(16, 16), FCNHead(16, 2), nn.Upsample(scale_factor=2))
    assert names(excite.plan(model, "se", X)) == ["0", "1"]
    assert names(excite.plan(model, "gct", X)) == ["0.0", "1.0"]
    assert names(excite.plan(model, "se", X, sites="2")) == ["2.2"]
    denoiser = nn.Sequential(nn.Sequential(unit(3), unit(), nn.Conv2d(4, 3, 3)))
    assert len(excite.plan(denoiser, "se", X)) == 2


def test_after_each_of_these_modules():
    from torchvision.models.resnet import BasicBlock

    model, x = zoo.build("resnet")
    assert names(excite.plan(model, "se", x, after=["layer[34]*"])) == ["layer3", "layer4"]
    assert names(excite.attach(model, "se", x, after=BasicBlock))[:3] == ["layer1.0", "layer1.1", "layer2.0"]


class Twice(nn.Module):
    """Its convolutions have two names, and its one activation runs twice."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv1d(8, 8, 3, padding=4, dilation=2) for _ in range(2))
        self.chain, self.act = nn.Sequential(self.first, nn.ReLU(), self.second), nn.ReLU()

    def forward(self, x):
        return self.act(self.act(x) + self.chain(x)[..., : x.size(2)])


def nnunet():
    from monai.networks.nets import DynUNet

    return DynUNet(2, 3, 2, [3, 3, 3], [1, 2, 2], [2, 2], filters=[8, 16, 16])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("make", "x", "least"), [(lambda: nn.Sequential(Twice(), Twice()), torch.randn(2, 8, 20), 2), (nnunet, X, 10)]
)
def test_shared_layers_and_layers_with_two_names(make, x, least, kind):
    model = make().eval()
    plain = model(x)
    plan = excite.attach(model, kind, x)
    assert len(plan) >= least, plan
    assert ("see the future" in str(plan)) == (x.ndim == 3)
    y = zoo.shake_gates(model)(x)
    assert (y - plain).abs().max() > 1e-3
    excite.verify(model, x)
    assert_near(excite.load(model.state_dict(), make().eval())(x), y, 1e-5)


@settings(max_examples=40)
@given(st.integers(2, 11), st.integers(1, 4), st.integers(0, 6), st.integers(1, 2), st.integers(40, 47))
def test_sk_fits_any_geometry_at_any_size(kernel, stride, padding, dilation, length):
    model = nn.Sequential(nn.Conv1d(2, 4, kernel, stride, padding, dilation), nn.ReLU(), nn.Conv1d(4, 2, 1))
    with excite.backend("reference"):
        excite.attach(model, "sk", torch.randn(1, 2, 48))
        first, branches = model[0], model[1]
        x = torch.arange(length * 2.0).view(1, 2, length)
        expected = first(x).shape
        assert zoo.shake_gates(model).eval()(x).shape[2] == expected[2]
    margins = branches.margins and branches.margins[0]
    left = margins[0] if margins else branches.convs[0].padding[0]
    assert abs((dilation * (kernel - 1) / 2 - padding) - (2 * dilation - left)) <= 0.5  # the same centre


def test_one_site_that_cannot_take_a_gate_does_not_fail_the_rest():
    class Picky(nn.Module):
        def __init__(self, channels):
            super().__init__()
            assert channels != 5, "not five"

        def forward(self, x):
            return x[:, :4].tanh()

    model = nn.Sequential(unit(3, 4), unit(4, 5), unit(5, 6), unit(6, 4))
    plan = excite.attach(model, Picky, X)
    assert names(plan) == ["0", "3"]
    assert "not five" in reasons(plan)["1"]
    assert "must keep its input's shape" in reasons(plan)["2"]
    assert "<td>picky</td>" in plan._repr_html_()


def test_a_tensor_that_lends_only_its_type_makes_no_shortcut():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = unit(3), nn.Sequential(unit(), unit())

        def forward(self, x):
            anchors = torch.ones(2, 4, 16, 16).type_as(x := self.first(x)) + x.new_ones(1)
            return anchors + self.rest(x)

    assert names(excite.plan(Detector(), "se", X)) == ["first", "rest.0", "rest.1"]
