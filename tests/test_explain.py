"""Grad-CAM and `explain` beyond image classifiers."""

import collections
import types

import pytest
import torch
import zoo
from test_attach import unit
from test_cli import Page
from torch import nn

import excite


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.body, self.head, self.spare, self.wrap = unit(3), nn.Conv2d(4, 3, 1), unit(), wrap

    def forward(self, x):
        features = self.body(x)
        return self.wrap(self.head(features), self.spare(features))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y, other: {"aux": other, "out": y},
        lambda y, other: types.SimpleNamespace(hidden=other, logits=y),
        lambda y, other: collections.namedtuple("Output", "aux logits")(other, y),
        lambda y, other: (y, other),
    ],
)
def test_a_segmenters_chosen_class(wrap, tmp_path):
    model, x = Wrapped(wrap).eval(), torch.randn(2, 3, 8, 8)
    maps, logits = excite.grad_cam(model, x, 1)
    expected = torch.einsum("c,nchw->nhw", model.head.weight[1].flatten(), model.body(x)).relu()
    torch.testing.assert_close(maps, expected / expected.amax((1, 2), keepdim=True).clamp_min(1e-30))
    assert logits.shape == (2, 3, 8, 8)
    torch.testing.assert_close(excite.explain(model, x, target=1).grad_cam, maps)
    with pytest.raises(ValueError, match="choose one"):
        excite.grad_cam(model, x)
    with pytest.raises(ValueError, match="classes 0 to 2"):
        excite.grad_cam(model, x, 3)


@pytest.mark.parametrize("kind", ["cbam", "sk", "gct"])
def test_signals(kind, tmp_path):
    model, x = zoo.build("signal")
    excite.attach(model, kind, x)
    explanation = excite.explain(zoo.shake_gates(model), x)
    assert explanation.grad_cam.shape == (2, 50)
    assert Page(explanation.save(tmp_path)).tags.count("img") >= 4


def test_a_flat_gate_is_called_flat_and_not_drawn(tmp_path):
    model, x = nn.Sequential(unit(3), nn.Conv2d(4, 2, 1)), torch.randn(1, 3, 8, 8)
    excite.attach(model, "cbam", x)
    pages = []
    for scale in (0, 0.001, 1):
        for parameter in (model[0].output_cbam.spatial.bn.weight, model[0].output_cbam.channel.fc2.weight):
            parameter.data.copy_(scale * torch.linspace(1, -1, parameter.numel()).view_as(parameter))
        explanation = excite.explain(model, x)
        pages.append(Page(explanation.save(tmp_path)))
    assert [page.text.count("flat, at 1.00") for page in pages] == [2, 2, 0]
    assert "flat, at" not in pages[2].text
    assert pages[0].links[-1] == pages[1].links[-1] != pages[2].links[-1]
    assert explanation._repr_html_().startswith('<iframe srcdoc="&lt;!doctype')
    assert len(repr(explanation)) < 100
