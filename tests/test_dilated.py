"""SK's dilated convolutions give what PyTorch's module gives, whichever way they are computed."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import lay_out

import excite
from excite.layers.base import CONVS

# The taps, the dilation, the padding in steps of the dilation, and the pixels beyond the least.
AXES = st.lists(
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 2), st.integers(0, 5)), min_size=1, max_size=3
)


def derivatives(call, conv, x):
    """The output, and the first and second derivatives of a function of it."""
    y, leaves = call(x), [leaf for leaf in (x, *conv.parameters()) if leaf.requires_grad]
    first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
    return y, first, torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)


@settings(max_examples=150)
@given(
    AXES,
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["last", "contiguous"]),
    st.sampled_from(["plain", "plain", "strided", "bias", "odd padding", "reflected", "frozen", "first layer"]),
)
def test_any_geometry_agrees_with_the_module(axes, groups, layout, case):
    taps, dilation, _, _ = zip(*axes, strict=True)
    padding = [step * rows + (case == "odd padding") for _, step, rows, _ in axes]
    space = [step * max(count - 1, rows) + 1 + more for count, step, rows, more in axes]
    stride, mode = dilation if case == "strided" else 1, "reflect" if case == "reflected" else "zeros"
    conv = CONVS[len(axes)](4, 8, taps, stride, padding, dilation, groups, case == "bias", mode).double()
    conv.requires_grad_(case != "frozen")
    x = lay_out(torch.randn(2, 4, *space).double(), layout).requires_grad_(case != "first layer")
    actual = derivatives(lambda x: excite.ops.call_dilated(conv, x), conv, x)
    torch.testing.assert_close(actual, derivatives(conv, conv, x))


@pytest.mark.parametrize(("channels", "groups", "side"), [(16, 16, 8), (64, 32, 7), (256, 32, 5)])
def test_the_weights_gradient_in_groups_comes_from_an_ordinary_convolution(channels, groups, side):
    conv = torch.nn.Conv2d(channels, channels, 3, 1, 2, 2, groups, bias=False).to(memory_format=torch.channels_last)
    x = lay_out(torch.randn(3, channels, side, side), "last")
    y, expected = excite.ops.call_dilated(conv, x), conv(x)
    assert torch.equal(y, expected)
    with torch.profiler.profile(record_shapes=True) as profile:
        (grad,) = torch.autograd.grad(y.sin().sum(), conv.weight)
    (call,) = (event for event in profile.events() if event.name == "aten::convolution_backward")
    assert call.input_shapes[0] == [12, channels, (side + 1) // 2, (side + 1) // 2]
    torch.testing.assert_close(grad, *torch.autograd.grad(expected.sin().sum(), conv.weight), atol=1e-4, rtol=1e-4)
