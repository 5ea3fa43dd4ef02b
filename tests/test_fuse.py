import copy
import pickle

import parity
import pytest
import timm
import torch
import torchvision
import zoo
from parity import assert_near, shake
from timm.layers import EffectiveSEModule, SelectiveKernel, SEModule, cbam
from timm.models import _efficientnet_blocks, senet
from torch import nn
from torch.nn.utils import prune

import excite

BLOCKS = {
    "se": lambda: SEModule(16),
    "se with norm and max": lambda: SEModule(
        16, add_maxpool=True, norm_layer=nn.BatchNorm2d, gate_layer="hard_sigmoid"
    ),
    "legacy": lambda: senet.SEModule(16, 4),
    "efficientnet": lambda: _efficientnet_blocks.SqueezeExcite(16, act_layer=nn.SiLU),
    "effective": lambda: EffectiveSEModule(16, add_maxpool=True),
    "torchvision": lambda: torchvision.ops.SqueezeExcitation(16, 4, scale_activation=nn.Hardsigmoid),
    "cbam": lambda: cbam.CbamModule(16, 0.25),
    "channel half": lambda: cbam.ChannelAttn(16, 0.25, mlp_bias=True),
    "spatial half": lambda: cbam.SpatialAttn(),
    "sk": lambda: SelectiveKernel(16),
    "sk with silu": lambda: SelectiveKernel(16, 8, [3, 5, 7], stride=2, split_input=False, act_layer=nn.SiLU),
}


def assert_same_training(model, original, x):
    for training in (True, False):
        outputs = [m.train(training)(x) for m in (model, original)]
        torch.testing.assert_close(*outputs)
        found, wanted = (
            torch.autograd.grad(y.sin().sum(), [x, *m.parameters()])
            for y, m in zip(outputs, (model, original), strict=True)
        )
        for a, b in zip(found, wanted, strict=True):
            assert_near(a, b, 1e-7)
        torch.testing.assert_close(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("name", BLOCKS)
def test_known_blocks(name, passes):
    original = shake(BLOCKS[name]()).double()
    block, x = copy.deepcopy(original), torch.randn(4, 16, 6, 6).double().round().relu().requires_grad_()  # with ties
    assert len(excite.fuse(block)) == 1
    assert_same_training(pickle.loads(pickle.dumps(block)), original, x)
    assert "input_grad" in passes
    assert parity.all_taped()


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("test_efficientnet_ln", 2),
        ("mobilenetv3_small_050", 9),
        ("regnety_002", 13),
        ("seresnet18", 8),
        ("skresnet18", 8),
    ],
)
def test_networks(name, count):
    x = torch.randn(3, 3, 64, 64)
    original = zoo.warmed(timm.create_model(name), x).double()
    model = copy.deepcopy(original)
    parameters = list(model.parameters())
    assert len(excite.fuse(model)) == count
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_same_training(model, original, x := x.double().requires_grad_())
    original.load_state_dict(model.state_dict(), strict=True)
    excite.verify(model, x)
    with torch.no_grad():
        torch.compiler.reset()
        torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), original(x))
        torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), original(x))


@pytest.mark.parametrize(
    ("kind", "expected"), [("se", ["channel_pool", "write"]), ("cbam", ["channel_pool", "pixel_pool", "write"])]
)
def test_a_models_own_gate_joins_the_fused_tail(kind, expected, passes):
    model = timm.create_model("resnet18", block_args={"attn_layer": kind})
    excite.fuse(model)
    block = model.layer1[0]
    assert type(block).forward is not timm.models.resnet.BasicBlock.forward
    passes.clear()  # those of fuse's own check
    with torch.no_grad():
        block(torch.randn(2, 64, 4, 4))
    assert passes == ["channel_pool", "write", *expected]  # the first two are bn1 and its ReLU


@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv3_small_050"])
def test_an_inverted_blocks_norms_join_its_gate(name, passes):
    original = shake(timm.create_model(name).blocks[3][1]).double()
    original.se.gate = nn.Sigmoid()  # PyTorch has no second derivative of a hard one
    block, seen = copy.deepcopy(original), []
    excite.fuse(block)
    x = torch.randn(3, block.conv_pw.in_channels, 5, 5).double().requires_grad_()
    assert_same_training(pickle.loads(pickle.dumps(block)), copy.deepcopy(original), x)
    assert "activated_pool" in passes
    penalties = []
    for model in (block, original):
        (grad,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        penalties.append(torch.autograd.grad(grad.square().sum(), x)[0])
    assert_near(*penalties, 1e-6)
    for module in (block.bn1, block.bn2, block.bn2.act, block.aa, block.se):
        with module.register_forward_hook(lambda *arguments: seen.append(arguments[0])):
            torch.testing.assert_close(block(x), original(x))
        assert seen.pop() is module


@pytest.mark.parametrize(
    ("make", "index"), [(torchvision.models.efficientnet_b0, "3.1"), (torchvision.models.mobilenet_v3_small, "5")]
)
def test_torchvisions_inverted_blocks(make, index, passes):
    original = shake(make(stochastic_depth_prob=0.0).features.get_submodule(index)).double()
    block, seen = copy.deepcopy(original), []
    excite.fuse(block)
    x = torch.randn(3, block.block[0][0].in_channels, 5, 5).double().requires_grad_()
    assert_same_training(pickle.loads(pickle.dumps(block)), copy.deepcopy(original), x)
    assert "activated_pool" in passes
    with torch.no_grad():
        expected = original.eval()(x)
        torch.testing.assert_close([block.eval()(x), block(x)], [expected] * 2)
        for module in list(block.modules()):
            with module.register_forward_hook(lambda *arguments: seen.append(arguments[0])):
                torch.testing.assert_close(block(x), expected)
            assert seen.pop() is module
        torch.compiler.reset()
        torch.testing.assert_close(torch.compile(block, backend="eager", fullgraph=True)(x), expected)
    if hasattr(block, "stochastic_depth"):
        block.stochastic_depth.p = 1.0
        assert torch.equal(block.train()(x), x)


def test_mixed_convolutions():
    x = torch.randn(2, 24, 8, 8)
    original = shake(timm.create_model("mixnet_s").blocks[2]).eval()
    stage = copy.deepcopy(original)
    assert len(excite.fuse(stage)) == len(stage)
    assert all(type(a) is not type(b) for a, b in zip(stage, original, strict=True))
    assert_near(stage(x), original(x), 1e-5)


def test_lookalikes_are_left_with_the_reason():
    class SqueezeExcite(SEModule):
        def forward(self, x):
            return x + super().forward(x)

    pruned, odd = SEModule(16), SEModule(16)
    prune.l1_unstructured(pruned.fc1, "weight", 0.5)
    odd.fc2 = nn.Conv2d(8, 1, 1)
    model = nn.Sequential(SEModule(16), SqueezeExcite(16), pruned, odd)
    x = torch.randn(2, 16, 4, 4)
    expected, plan = model(x), excite.fuse(model)
    assert [site.name for site in plan] == ["0"]
    for skip, words in zip(plan.skipped, ["applies add", "has a hook", "neither"], strict=True):
        assert words in skip.reason
    torch.testing.assert_close(model(x), expected)
    assert excite.fuse(model) == plan


def test_a_hook_added_later_still_runs():
    block, x = SEModule(16), torch.randn(2, 16, 4, 4)
    excite.fuse(block)
    block.fc2.register_forward_hook(lambda module, args, output: output * 0)
    torch.testing.assert_close(block(x), x / 2)


def test_a_fused_block_is_recorded():
    block, x = SEModule(16), torch.randn(2, 16, 4, 4)
    excite.fuse(block)
    y = block(x)
    with excite.record(block) as gates:
        torch.testing.assert_close(block(x), y)
    torch.testing.assert_close(x * gates[""].channel[..., None, None], y)
