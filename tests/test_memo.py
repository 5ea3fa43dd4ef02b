"""What a block keeps between calls, its memo and the memory of dropped maps, must never show in a result."""

import copy
import gc
import pickle
import weakref

import pytest
import timm
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import assert_near, make_layer, shake
from timm.layers import DropPath
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode

import excite
from excite.backends.cpu import spares
from excite.tapes import replay


def inverted():
    block = timm.models._efficientnet_blocks.InvertedResidual(
        8, 8, exp_ratio=2, act_layer=nn.SiLU, se_layer=timm.models._efficientnet_blocks.SqueezeExcite
    )
    excite.fuse(shake(block))
    return block.eval(), block.conv_dw, block.se.conv_expand


def residual():
    block = timm.models.resnet.BasicBlock(8, 8, attn_layer="se")
    excite.fuse(shake(block))
    return block.eval(), block.conv2, block.se.fc2


def expected(block, x):
    with excite.backend("reference"):
        return copy.deepcopy(block)(x)


def new_values(tensor):
    tensor.data = torch.rand_like(tensor) + 0.5


CHANGES = {
    "values": lambda block, fc: fc.bias.data.add_(1),
    "storage": lambda block, fc: (new_values(fc.weight), new_values(block.bn2.running_var)),
    "strides": lambda block, fc: setattr(fc.weight, "data", torch.randn(fc.weight.shape[::-1]).permute(3, 2, 1, 0)),
    "parameter": lambda block, fc: setattr(fc, "bias", nn.Parameter(torch.randn(fc.out_channels))),
    "buffer": lambda block, fc: setattr(block.bn2, "running_mean", torch.randn(block.bn2.num_features)),
    "eps": lambda block, fc: setattr(block.bn1, "eps", block.bn1.eps + 0.3),
    "mode": lambda block, fc: block.train(not block.training),
    "child": lambda block, fc: setattr(block.se, "gate", nn.ReLU6()),
    "norm": lambda block, fc: setattr(block, "bn1", shake(copy.deepcopy(block.bn1))),
    "class": lambda block, fc: setattr(block.se.gate, "__class__", nn.Tanh),
    "attribute": lambda block, fc: setattr(block.se, "add_maxpool", True),
    "hook": lambda block, fc: block.se.gate.register_forward_hook(lambda module, args, y: y * 0.7),
    "forward": lambda block, fc: setattr(block.se.gate, "forward", torch.sin),
    "parametrised": lambda block, fc: parametrize.register_parametrization(fc, "weight", nn.Tanh()),
    "frozen": lambda block, fc: block.bn2.requires_grad_(False),
}


@pytest.mark.parametrize("make", [inverted, residual])
@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=3)
@given(has_grad=st.booleans(), before=st.sampled_from(["values", "mode", "storage", "eps"]))
def test_a_change_takes_effect(make, change, has_grad, before):
    block, _, fc = make()
    for name in (before, change):
        for side in (5, 5, 4, 5):
            x = torch.randn(2, 8, side, side)
            with torch.set_grad_enabled(has_grad):
                wanted = expected(block, x)
                assert_near(block(x), wanted, 1e-4)
        CHANGES[name](block, fc)
    with torch.set_grad_enabled(has_grad):
        wanted = expected(block, x)
        assert_near(block(x), wanted, 1e-4)


@pytest.mark.parametrize("make", [inverted, residual])
def test_later_calls_skip_the_signature_and_give_the_same_bits(make, monkeypatch):
    block, x = make()[0], torch.randn(1, 8, 6, 6)
    original = x.clone()
    with torch.no_grad():
        first = block(x)
        monkeypatch.setattr(replay, "run", None)
        assert torch.equal(block(x), first)
    assert torch.equal(x, original)


def test_pruning_and_global_hooks_after_the_first_call():
    (block, _, fc), x, seen = residual(), torch.randn(2, 8, 5, 5), []
    block(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(module)):
        block(x)
    assert {block.bn1, block.bn2, fc} <= set(seen)
    before = block(x)
    prune.l1_unstructured(fc, "weight", 0.9)
    after = block(x)
    with excite.backend("reference"):
        assert_near(after, block(x), 1e-5)
    assert not torch.allclose(after, before)


@pytest.mark.parametrize("make", [inverted, residual])
@torch.no_grad()
def test_a_convolutions_output_that_someone_saw_is_not_overwritten(make):
    (block, conv, _), x, seen = make(), torch.randn(1, 8, 6, 6), []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            y = function(*args, **(kwargs or {}))
            if function is torch.conv2d:
                seen.append((y, y.clone()))
            return y

    def once(module, args, y):
        seen.append((y, y.clone()))
        handle.remove()

    block(x)
    handle = conv.register_forward_hook(once)
    block(x)
    with Watching():
        block(x)
    assert len(seen) > 2
    assert all(torch.equal(*pair) for pair in seen)


def test_a_used_block_is_copied_and_freed_like_a_new_one():
    block, x = inverted()[0], torch.randn(2, 8, 5, 5)
    y = block(x).detach()
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert torch.equal(twin(x), y)
        assert not torch.equal(shake(twin)(x), y)
    assert torch.equal(block(x), y)
    weight = weakref.ref(block.bn1.weight)
    gc.disable()
    try:
        del block
        assert weight() is None
    finally:
        gc.enable()


def test_an_inverted_block_still_drops_paths():
    block, x = inverted()[0].train(), torch.randn(32, 8, 4, 4)
    block.drop_path = DropPath(0.5)
    assert 4 < (block(x) == x).flatten(1).all(1).sum() < 28


@pytest.mark.parametrize("keep", [None, lambda t: t, torch.Tensor.detach, torch.Tensor.untyped_storage])
def test_the_memory_of_gcts_output_is_reused_unless_someone_kept_it(keep, monkeypatch):
    model = zoo.shake_gates(excite.create_model("resnet8", "gct", 4, image_size=32)).double()
    x, twin, addresses, kept = torch.randn(4, 3, 32, 32).double(), copy.deepcopy(model), [], []

    def note(gated):
        addresses.append(gated.data_ptr())
        if keep:
            kept.append((keep(gated), gated.detach().clone()))

    for conv in (model.layer1[0].conv1, model.layer1[0].conv2):
        zoo.watch_input(conv, note, monkeypatch)
    loss = model(x).square().sum()
    assert spares._current
    loss.backward()
    assert not spares._current  # nothing outlives the backward pass
    assert (addresses[0] == addresses[1]) == (keep is None)
    for held, value in kept:
        assert torch.equal(held if torch.is_tensor(held) else value.new_empty(0).set_(held).view_as(value), value)
    with excite.backend("reference"):
        twin(x).square().sum().backward()
    for a, b in zip(model.parameters(), twin.parameters(), strict=True):
        assert_near(a.grad, b.grad, 1e-7)


def test_weights_lent_by_functional_call_are_used_and_not_kept():
    block, x = residual()[0], torch.randn(2, 8, 5, 5)
    before = block(x)
    lent = {name: parameter * 1.5 for name, parameter in block.named_parameters()}
    with excite.backend("reference"):
        wanted = torch.func.functional_call(block, lent, (x,)).detach()
    assert_near(torch.func.functional_call(block, lent, (x,)), wanted, 1e-5)
    weight = weakref.ref(lent["bn1.weight"])
    del lent
    assert weight() is None
    assert torch.equal(block(x), before)


@pytest.mark.parametrize("make", [inverted, residual])
@torch.no_grad()
def test_a_used_block_exports_and_follows_autocast(make):
    block, x = make()[0], torch.randn(2, 8, 5, 5)
    y = block(x)
    assert_near(torch.export.export(block, (x,)).module()(x), y, 1e-5)
    with torch.autocast("cpu"):
        wanted = expected(block, x)
        for found in (block(x), block(x)):
            assert found.dtype == wanted.dtype
            assert_near(found, wanted, 5e-2)


@pytest.mark.parametrize("kind", ["se", "gct", "cbam", "eca"])
@torch.no_grad()
def test_a_lone_layer_follows_changes_too(kind):
    layer, x = shake(make_layer(kind, 8)).eval(), torch.randn(2, 8, 5, 5)
    for change in (lambda: None, lambda: [new_values(p) for p in layer.parameters()], layer.double, layer.train):
        change()
        for _ in range(2):
            wanted = expected(layer, x)
            assert_near(layer(x), wanted, 1e-5)
    with excite.record(layer) as gates:
        layer(x)
    assert gates


def test_a_subclass_that_reads_outside_state_is_called_every_time():
    calls = []

    class Counting(excite.SE):
        def describe(self, x):
            calls.append(x)
            return super().describe(x)

    layer, x = Counting(8), torch.randn(2, 8, 3, 3)
    assert torch.equal(layer(x), layer(x))
    assert len(calls) == 2
