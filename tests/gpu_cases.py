"""Checks that only a real GPU can fail: of blocks that run at once, graphs, memory and several devices."""

import dataclasses
import gc
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import parity
import torch
from torch import nn

import excite
from excite.data.sources import Source
from excite.data.transforms import Transform
from excite.training import graphs
from excite.training.loop import Trainer
from excite.training.recipes import FINETUNE, SHORT
from excite.training.run import train
from excite.training.setup import no_progress, prepare
from excite.training.team import Team, assemble
from excite.training.variants import Variant


def check_huge_map(device):
    """Over 2³¹ elements, where 32-bit offsets would wrap."""
    layer = parity.shake(parity.make_layer("se", 64)).to(device)
    for form in (torch.contiguous_format, torch.channels_last):
        x = torch.empty(33, 64, 1024, 1024, device=device, dtype=torch.bfloat16, memory_format=form).normal_()
        with torch.no_grad():
            parity.assert_near(layer(x)[-1:, :, -8:], layer(x[-1:])[:, :, -8:], 1e-2)


def check_graph_and_compile(device):
    layer = parity.shake(parity.make_layer("cbam", 32)).to(device)
    first, x = (parity.lay_out(t, "last").requires_grad_() for t in torch.randn(2, 8, 32, 12, 12, device=device))
    graphed = torch.cuda.make_graphed_callables(torch.nn.Sequential(layer), (first,))
    expected = (y := layer(x), *torch.autograd.grad(y.square().sum(), x))
    for other in (graphed, torch.compile(layer, fullgraph=True)):
        for a, b in zip((y := other(x), *torch.autograd.grad(y.square().sum(), x)), expected, strict=True):
            parity.assert_near(a, b, 1e-3)


def check_no_race(kind, shape, device):
    """A block that read too early would find what the call before left, on other inputs. Four streams compete."""
    both = parity.shake(nn.ModuleList([parity.make_layer(kind, shape[1]), nn.BatchNorm2d(shape[1])])).to(device)
    inputs = [parity.lay_out(t, "last").requires_grad_() for t in torch.randn(3, *shape, device=device)]

    def step(x):
        y = parity.joined(x, both[1], both[0], x, torch.relu)
        return [y.detach(), *torch.autograd.grad(y, [x, *both.parameters()], y.detach())]

    expected, streams, differences = list(map(step, inputs)), [torch.cuda.Stream(device) for _ in range(4)], []
    with excite.backend("reference"):
        for a, b in zip(expected[0], step(inputs[0]), strict=True):
            assert (a - b).norm() <= 5e-3 * b.norm()
    torch.cuda.synchronize(device)
    for i in range(120):
        with torch.cuda.stream(streams[i % 4]):
            differences += [(a != b).any() for a, b in zip(step(inputs[i % 3]), expected[i % 3], strict=True)]
    torch.cuda.synchronize(device)
    assert not torch.stack(differences).any()


def coloured_noise(variants, recipe, size=None):
    """Ten classes that differ in their mean colour."""
    draw, labels = np.random.default_rng(0), np.arange(2560) % 10
    images = (draw.normal(0, 40, (len(labels), 32, 32, 3)) + draw.uniform(60, 200, (10, 1, 1, 3))[labels]).clip(0, 255)
    splits = {"train": np.arange(2048), "test": np.arange(2048, len(labels))}
    return prepare(
        Source("colours", list("0123456789"), labels, splits, images.astype(np.uint8)),
        variants,
        recipe,
        image_size=size,
    )


def check_study(device):
    """Each run learns, and leaves no memory behind, even if the garbage collector never comes."""
    variants = [Variant("resnet8", "none"), Variant("resnet8", "se")]
    setup, held = coloured_noise(variants, dataclasses.replace(SHORT, epochs=5)), []
    with tempfile.TemporaryDirectory() as folder, patch.object(gc, "collect"):
        gc.disable()
        try:
            for i, variant in enumerate(variants * 3):
                result = train(setup, variant, i, Path(folder, str(i)), Team(device))
                assert result["top1"] > 0.9, result["history"]
                torch.cuda.empty_cache()
                held.append(torch.cuda.memory_reserved(device))
        finally:
            gc.enable()
    assert held[-1] - held[1] <= 8 << 20, held


def check_capture(name, size, batch, is_captured, device):
    variant = Variant(name, "none")
    setup = coloured_noise([variant], dataclasses.replace(FINETUNE, epochs=2, batch_size=batch, head_rate=1), size)
    trainer = Trainer(variant.build(10, False, size), setup, Transform(setup.preprocessing, device), 0, Team(device))
    first, second = (trainer.epoch(number, no_progress("", 0))["loss"] for number in range(2))
    assert second < first
    assert trainer.gradients.is_captured == is_captured


def check_failed_capture(device):
    """A step that waits for the GPU only once it is captured. Random numbers must still work afterwards."""

    def step(x, labels):
        if torch.cuda.is_current_stream_capturing():
            float(x.sum())
        return (x + torch.rand_like(x)).floor().sum()

    graphed, ones = graphs.Graphed(step), torch.ones(4, device=device)
    assert [round(float(graphed(i * ones, ones)) / 4) for i in range(6)] == list(range(6))
    assert not graphed.is_captured
    assert torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def _rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    with assemble("cuda") as team:
        variant = Variant("resnet8", "se")
        setup = coloured_noise([variant], dataclasses.replace(SHORT, epochs=5))
        assert train(setup, variant, 0, Path(folder, "run"), team)["top1"] > 0.9


def check_two_ranks():
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT="29517"):
        torch.multiprocessing.spawn(_rank, (folder,), nprocs=2)


def all_checks(device):
    """Pairs of a name and a function, the slowest first."""
    for kind, batch in [(kind, batch) for kind in ("cbam", "se", "gct", "sk") for batch in (32, 128)]:
        yield (
            f"resnet50 {kind} under autocast, batch {batch}",
            partial(parity.check_network, "resnet50", kind, (batch, 3, 64, 64), device),
        )
    yield (
        "efficientnet_b0 fused under autocast",
        partial(parity.check_network, "efficientnet_b0", None, (32, 3, 64, 64), device),
    )
    yield "a study learns, and its memory stays level", partial(check_study, device)
    yield "CUDA graphs and torch.compile", partial(check_graph_and_compile, device)
    yield "the fine-tuning batch is captured", partial(check_capture, "resnet18", 224, 32, True, device)
    yield "a copy from the host is not captured", partial(check_capture, "edgenext_xx_small", 64, 128, False, device)
    for kind, shape in (("cbam", (32, 256, 28, 28)), ("se", (128, 1024, 7, 7)), ("gct", (2, 64, 112, 112))):
        yield f"no race in {kind}", partial(check_no_race, kind, shape, device)
    if torch.cuda.get_device_properties(device).total_memory > 39e9:
        yield "64-bit offsets", partial(check_huge_map, device)
    if torch.cuda.device_count() > 1:
        yield "second GPU", partial(parity.check, parity.Case("cbam", {}, (4, 20, 5, 7)), "cuda:1")
        if sys.platform == "linux":
            yield "two ranks", check_two_ranks
