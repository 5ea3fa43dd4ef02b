"""The trainer takes channels last, except where PyTorch gets it wrong."""

import pytest
import timm
import torch

from excite.training.layout import training_layout

CPU, CUDA, MPS = map(torch.device, ("cpu", "cuda", "mps"))


@pytest.mark.parametrize(
    ("name", "is_safe"),
    [
        ("resnet18", True),
        ("mobilenetv3_small_050", True),
        ("repvgg_a0", False),
        ("mobileone_s0", False),
        ("fastvit_t8", False),
    ],
)
def test_narrow_strided_pointwise_convolutions_train_contiguous_on_a_cpu(name, is_safe):
    with torch.device("meta"):
        model = timm.create_model(name)
    assert training_layout(model, CPU) == (torch.channels_last if is_safe else torch.contiguous_format)
    assert training_layout(model, CUDA) == torch.channels_last


@pytest.mark.parametrize(("version", "is_safe"), [("2.11.0", False), ("2.13.1+cpu", False), ("2.14.0", True)])
def test_mps_before_its_batch_norm_was_mended(version, is_safe, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert (training_layout(torch.nn.BatchNorm2d(4), MPS) == torch.channels_last) == is_safe


def test_repvgg_trains(python):
    """In a process of its own, which a corrupted heap would end."""
    python("""
from pathlib import Path
from pictures import write_folder
from excite.cli import main
write_folder(Path("data"), count=16)
assert main("train data --model repvgg_a0 --image-size 96 --epochs 2 --batch-size 8 --out run".split()) == 0
""")


def test_sk_has_the_right_gradient_in_bfloat16(python):
    """In a process of its own: PyTorch's gradient of a dilated convolution in groups can crash it."""
    python("""
import warnings
warnings.filterwarnings("error", "Excite runs in plain PyTorch")
import torch, excite, parity
for channels, groups in ((16, 16), (32, 8)):
    layer, grads = excite.SKConv(channels, channels, groups=groups).to(memory_format=torch.channels_last), []
    x, dy = (parity.lay_out(t, "last") for t in torch.randn(2, 4, channels, 32, 32))
    for is_half in (False, True):
        with torch.autocast("cpu", enabled=is_half):
            grads += torch.autograd.grad((layer(x) * dy).sum(), layer.branches.convs[0].weight)
    assert (grads[1] - grads[0]).norm() < 0.15 * grads[0].norm()
""")


def test_dilated_groups_train_contiguous_in_16_bits_on_a_cpu():
    model = timm.create_model("skresnext50_32x4d")
    assert training_layout(model, CPU, "bfloat16") == torch.contiguous_format
    assert training_layout(model, CPU) == training_layout(model, CUDA, "bfloat16") == torch.channels_last
