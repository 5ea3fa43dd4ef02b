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
