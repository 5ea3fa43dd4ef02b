"""Tapes: the operations that they can hold, and all that must keep a stale one from being played."""

import copy
import math
from functools import partial

import parity
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import assert_near, make_layer, shake
from torch import nn
from torch.nn.utils import parametrize

import excite
from excite import ops
from excite.kernels import choice
from excite.tapes import replay
from excite.tapes.lowering import LOWERINGS

FORMULAS = {
    "arithmetic": lambda z, w: (1 - z * w[0]) / (2 + z.abs()) - torch.sub(-z, w[1], alpha=3).lerp(z, 0.3),
    "roots": lambda z, w: (z.square() + 1).sqrt() + (z * z + w[0].exp()).rsqrt() + 1 / (3 + z.sigmoid()),
    "activations": lambda z, w: F.silu(z) + F.hardswish(4 * z) + F.relu6(8 * z) + z.relu(),
    "in place": lambda z, w: F.silu((z * w[0]).add_(1).relu_() - 1, inplace=True),
    "products": lambda z, w: F.linear(z @ w.T, w.T, w[0]),
    "sums": lambda z, w: (
        z.sum() + z.mean(0) * z.sum(1, keepdim=True) + z.T.mean(1) + (z[:, None] * w).sum((0, 2)).sum()
    ),
    "softmax": lambda z, w: z.softmax(1) + z.softmax(0) + torch.stack([z, z * w[0]], 1).softmax(1)[:, 1],
    "moves": lambda z, w: torch.cat([z[:, 1:], z[:, :1]], 1) * z.flip(0, 1) + z.T.contiguous().T * w[1],
    "masks": lambda z, w: torch.where(z > w[0], z, w[1]) + z.masked_fill(z <= 0, 2) + z.clamp(-0.1, 0.2) * z.sign(),
    "casts": lambda z, w: (z.double() * w[0].double()).to(z.dtype) + w[1].half() + w[1].bfloat16(),
}


def formula(name, w, z):
    return FORMULAS[name](z, w)


def gated(name, w, x):
    return ops.attend(x, ops.Gating(("mean",), partial(formula, name, w)))


def is_replayed(y):
    return hasattr(y.grad_fn, "recording")


@pytest.mark.parametrize("name", FORMULAS)
@settings(max_examples=12)
@given(
    samples=st.sampled_from([1, 2, 5, 40]), channels=st.sampled_from([1, 2, 15, 16, 33, 4200]), is_double=st.booleans()
)
def test_operations_agree_with_pytorch(name, samples, channels, is_double):
    torch.manual_seed(samples + channels)
    dtype = torch.float64 if is_double else torch.float32
    x, w = (torch.randn(*shape, dtype=dtype, requires_grad=True) for shape in ((samples, channels, 1), (3, channels)))
    y, expected, dy = gated(name, w, x), x * formula(name, w, x[..., 0])[..., None], torch.randn_like(x)
    assert is_replayed(y)
    found, wanted = ([t, *parity.gradients(t, [x, w], dy)] for t in (y, expected))
    for a, b in zip(found, wanted, strict=True):
        assert_near(a, b, 1e-2 if name == "casts" else 1e-12 if is_double else 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", ["exp", "sigmoid"])
def test_exponentials_are_right_to_rounding(dtype, function, monkeypatch):
    monkeypatch.setitem(FORMULAS, function, lambda z, w: getattr(w, function)())
    special = torch.tensor([0, 1e4, -1e4, 1e30, -1e30, math.inf, -math.inf, math.nan], dtype=dtype)
    w = torch.cat([torch.linspace(-80, 80, 10_001, dtype=dtype), special]).requires_grad_()
    y = gated(function, w, torch.ones(1, len(w), 1, dtype=dtype))
    assert is_replayed(y)
    torch.testing.assert_close(
        y.flatten(), getattr(w, function)(), rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True
    )


OUTSIDE = torch.ones(4)


@pytest.mark.parametrize(
    "other",
    [
        lambda z, w: z.erf(),
        lambda z, w: z * OUTSIDE,
        lambda z, w: z * float(w.detach().sum()),
        lambda z, w: z + w.div(0.3, rounding_mode="floor"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_what_a_tape_cannot_hold_runs_step_by_step(other, monkeypatch, passes):
    monkeypatch.setitem(FORMULAS, "other", other)
    x, w = torch.randn(2, 4, 1, requires_grad=True), torch.randn(4)
    y = gated("other", w, x)
    assert not is_replayed(y)
    torch.testing.assert_close(y, x * other(x[..., 0], w)[..., None])


def test_a_fault_in_a_lowering_gives_plain_pytorch_and_one_warning(monkeypatch, passes):
    monkeypatch.setitem(LOWERINGS, "sigmoid", lambda a: a.no_such_method())
    monkeypatch.setattr(choice, "_reported", set())
    with pytest.warns(UserWarning, match="plain PyTorch.*no_such_method") as caught:  # noqa: PT031
        for kind in ("se", "se", "cbam"):
            parity.check(parity.Case(kind, {}, (3, 8, 5, 5), tail=True))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_the_callers_own_fault_is_raised_and_not_remembered(monkeypatch, passes):
    monkeypatch.setitem(FORMULAS, "other", lambda z, w: z * w)
    with pytest.raises(RuntimeError, match="must match the size"):
        gated("other", torch.ones(3), torch.ones(2, 4, 1))
    assert not replay._recordings


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


CHANGES = {
    "new values": lambda layer, norm: shake(layer),
    "new storage": lambda layer, norm: setattr(layer.channel.fc1.weight, "data", torch.randn(4, 8)),
    "new strides": lambda layer, norm: setattr(layer.channel.fc1.weight, "data", torch.randn(8, 4).T),
    "no bias": lambda layer, norm: setattr(layer.channel.fc2, "bias", None),
    "activation": lambda layer, norm: setattr(layer.channel, "activation", "silu"),
    "frozen": lambda layer, norm: layer.spatial.requires_grad_(False),
    "eval": lambda layer, norm: (layer.eval(), norm.eval()),
    "eps": lambda layer, norm: (setattr(layer.spatial.bn, "eps", 1.0), setattr(norm, "eps", 0.5)),
    "momentum": lambda layer, norm: (setattr(layer.spatial.bn, "momentum", None), setattr(norm, "momentum", 0.7)),
    "hook": lambda layer, norm: layer.spatial.bn.register_forward_hook(lambda module, args, y: -y),
    "parametrised": lambda layer, norm: parametrize.register_parametrization(layer.channel.fc2, "weight", Doubled()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_takes_effect(change):
    both = shake(nn.ModuleList([excite.CBAM(8, 2), nn.BatchNorm2d(8)]))
    x = torch.randn(3, 8, 5, 5, requires_grad=True)

    def step(layer, norm):
        y = parity.joined(x, norm, layer, x, torch.relu)
        wanted = [x, *(p for p in (*layer.parameters(), *norm.parameters()) if p.requires_grad)]
        return y, *torch.autograd.grad(y.sin().sum(), wanted), *layer.buffers(), *norm.buffers()

    assert is_replayed(step(*both)[0])
    CHANGES[change](*both)
    with excite.backend("reference"):
        expected = step(*copy.deepcopy(both))
    for a, b in zip(step(*both), expected, strict=True):
        assert_near(a, b, 1e-4)


def test_second_derivatives_see_the_forward_pass_as_it_was():
    both = shake(nn.ModuleList([excite.CBAM(4, 2), nn.BatchNorm2d(4)])).double()
    x, results = torch.randn(3, 4, 5, 5).double().requires_grad_(), []
    for name in ("fused", "reference"):
        layer, norm = twin = copy.deepcopy(both)
        with excite.backend(name):
            y = parity.joined(x.sin(), norm, layer, x, torch.relu)
        twin.eval()
        (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        results.append([*parity.gradients(grad.square().sum(), [x, *twin.parameters()], None), *twin.buffers()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", parity.KINDS)
def test_saved_tensors_may_come_back_in_another_layout(kind):
    layer, x = shake(make_layer(kind, 8)), parity.lay_out(torch.randn(3, 8, 5, 5), "last").requires_grad_()
    expected = torch.autograd.grad(layer(x).sin().sum(), x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        y = layer(x)
    assert is_replayed(y)
    torch.testing.assert_close(torch.autograd.grad(y.sin().sum(), x), expected)


def test_an_input_changed_before_the_backward_pass_is_noticed():
    x = torch.randn(2, 8, 3, 3, requires_grad=True) * 1
    y = excite.SE(8)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "setting", [torch.autograd.set_detect_anomaly, partial(torch.autocast, "cpu", None), lambda _: torch.device("meta")]
)
def test_recording_ignores_the_callers_modes(setting, passes):
    layer, x = shake(excite.CBAM(8)), torch.randn(3, 8, 5, 5, requires_grad=True)
    with setting(True):
        y = layer(x)
    assert is_replayed(y)
    with excite.backend("reference"):
        torch.testing.assert_close(y, layer(x))
