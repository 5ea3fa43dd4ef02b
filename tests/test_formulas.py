"""Every layer and option against the oracle, in outputs and gradients."""

import random

import parity
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import KINDS, make_layer, shake

import excite
from excite.kernels import launch
from excite.tapes import replay


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(seed=st.integers(0, 2**32))
def test_random_options_shapes_and_layouts(kind, seed, each_backend):
    parity.check(parity.draw_case(random.Random(seed), kind))


CHECKS = dict(parity.all_checks(random.Random(0), "cpu", 0))


@pytest.mark.parametrize("check", CHECKS.values(), ids=[name.replace(" ", "") for name in CHECKS])
def test_dtypes_tiles_and_special_values(check, passes):
    check()
    assert "input_grad" in passes
    assert replay._recordings
    assert parity.all_taped()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["contiguous", "last"])
@pytest.mark.parametrize("tail", [False, True])
def test_gradcheck_and_gradgradcheck(kind, layout, tail):
    layer = shake(make_layer(kind, 3, **({"min_hidden": 2} if kind == "sk" else {}))).double()
    norm = shake(torch.nn.BatchNorm2d(3)).double()
    x, shortcut = (parity.lay_out(t, layout).requires_grad_() for t in torch.randn(2, 4, 3, 2, 3, dtype=torch.float64))

    def function(x, shortcut, *parameters):  # gradcheck perturbs the parameters in place
        return parity.joined(x, norm, layer, shortcut, torch.relu) if tail and kind != "sk" else layer(x)

    inputs = (x, shortcut, *layer.parameters(), *norm.parameters())
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("layout", ["contiguous", "last", "sliced"])
def test_opcheck_of_every_pass(layout, monkeypatch, step_by_step):
    calls, run = {}, launch.run

    def keep(name, operands, flags):
        calls[name] = (name, " ".join(operands), [t.detach() for t in operands.values()], " ".join(flags))
        return run(name, operands, flags)

    with monkeypatch.context() as patch:
        patch.setattr(launch, "run", keep)
        for kind in ("sk", "cbam"):
            make_layer(kind, 4)(parity.lay_out(torch.randn(2, 4, 3, 5), layout).requires_grad_()).sum().backward()
        parity.check_activated(torch.nn.SiLU, layout, gated=True)
        launch.run("dot", {"x": parity.lay_out(torch.randn(2, 4, 3), layout), "vector": torch.randn(2, 3)}, ())
    assert set(calls) == set(excite.kernels.passes.PASSES)
    for arguments in calls.values():
        torch.library.opcheck(torch.ops.excite.run.default, arguments)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_halves_of_cbam_stand_alone(dims):
    x, whole = torch.randn(2, 8, *[5] * dims), shake(excite.CBAM(8, 2, dims=dims))
    channel, spatial = excite.ChannelAttention(8, 2), excite.SpatialAttention(7, dims)
    channel.load_state_dict(whole.channel.state_dict())
    spatial.load_state_dict(whole.spatial.state_dict())
    torch.testing.assert_close(spatial(channel(x)), whole(x))
