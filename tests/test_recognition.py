"""`fuse` tells other people's gates by what they compute."""

import copy

import handwritten
import pytest
import torch
from parity import shake
from torch import nn

import excite


def assert_alike(model, original, shape=(3, 8, 6, 5), shift=0):
    for training in (True, False, True):
        x, results = torch.randn(shape).double().add(shift).requires_grad_(), []
        for each in (model, original):
            torch.manual_seed(0)
            y = each.train(training)(x)
            grads = torch.autograd.grad(y.sin().sum(), [x, *each.parameters()], allow_unused=True)
            results.append((y, grads, each.state_dict()))
        torch.testing.assert_close(*results)


def fused(make, shape=(3, 8, 6, 5)):
    original = shake(make()).double()
    plan = excite.fuse(model := copy.deepcopy(original), torch.randn(shape).double())
    return model, original, plan


@pytest.mark.parametrize("kind", handwritten.GATES)
def test_a_gate_is_recognised_and_joins_its_norm(kind):
    model, original, plan = fused(lambda: nn.Sequential(nn.BatchNorm2d(8), kind(8), nn.ReLU()))
    assert [(site.name, site.kind, site.channels) for site in plan] == [("1", handwritten.GATES[kind], 8)]
    for shape in ((3, 8, 6, 5), (2, 8, 1, 8), (4, 8, 1, 1)):
        assert_alike(model, original, shape)
    (route,) = excite.routes(model, x := torch.randn(3, 8, 6, 5).double())
    assert route[1:] == (f"BatchNorm2d + {kind.__name__} + relu", "tape", "")
    with excite.record(model) as gates:
        model(x)
    assert gates["1"].channel.shape == (3, 8)


@pytest.mark.parametrize("kind", handwritten.GATES)
def test_a_gate_is_recognised_without_an_example(kind):
    assert len(excite.fuse(kind(12))) == 1


@pytest.mark.parametrize("shape", [(2, 8, 9), (2, 8, 3, 4, 5)])
def test_signals_and_volumes(shape):
    model, original, plan = fused(lambda: handwritten.FlatSE(8), shape)
    assert plan.sites[0].dims == len(shape) - 2
    assert_alike(model, original, shape)


@pytest.mark.parametrize("kind", handwritten.LOOKALIKES)
def test_a_lookalike_still_does_all_that_it_did(kind):
    model, original, _ = fused(lambda: nn.Sequential(nn.BatchNorm2d(8), kind(8), nn.ReLU()))
    assert_alike(model, original)
    handwritten.SEEN.clear()
    assert_alike(model[1], original[1], shift=30)
    assert len(handwritten.SEEN) == 6 * (kind is handwritten.Logging)
    torch.testing.assert_close(*(getattr(each[1], "last", None) for each in (model, original)))


def test_later_changes_to_anything_that_it_reads_take_effect(monkeypatch):
    def make():
        return nn.Sequential(nn.BatchNorm2d(8), handwritten.SE(8), handwritten.ConvSE(8), handwritten.CBAM(8))

    *models, _ = fused(make)
    changes = [
        lambda model: setattr(model[1], "is_on", False),
        lambda model: model[3].channel.pools.pop(),
        lambda model: monkeypatch.setattr(handwritten, "swish", torch.tanh),
        lambda model: monkeypatch.setattr(handwritten.PixelFactors, "forward", lambda self, x: x.mean(1, True)),
    ]
    for change in changes:
        assert_alike(*models)
        for model in models:
            change(model)
    assert_alike(*models)


def test_a_block_that_multiplies_by_its_gates_itself():
    import twins

    model, original, plan = fused(twins.Shaped)
    assert [site.name for site in plan] == ["channel", "spatial", "eca"]
    assert_alike(model, original)
    assert [route[1:3] for route in excite.routes(model, torch.randn(3, 8, 6, 5).double())] == [
        ("GroupNorm + silu + ECA + add", "tape"),
        ("InstanceNorm2d + gelu", "tape"),
        ("BatchNorm2d + Factors", "tape"),
        ("PixelFactors + add + prelu", "tape"),
    ]


def test_other_libraries_gates():
    from monai.networks.blocks import ChannelSELayer
    from timm.layers import EcaModule

    model, original, plan = fused(lambda: nn.Sequential(ChannelSELayer(2, 8), EcaModule(8)))
    assert [site.kind for site in plan] == ["se", "eca"]
    assert_alike(model, original)
