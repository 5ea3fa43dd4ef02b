"""When the trainer captures a CUDA graph, with stand-ins for CUDA's calls. `gpu_cases.py` captures real ones."""

import contextlib
import dataclasses
import gc
import warnings
import weakref

import pytest
import torch
from gpu_cases import coloured_noise

from excite.data.transforms import Transform
from excite.training import graphs, loop, team
from excite.training.recipes import FINETUNE, SHORT
from excite.training.setup import no_progress
from excite.training.variants import Variant

CPU = torch.device("cpu")


class Graph:
    """Like a real one, it reads the tensors that it was captured with, and writes its loss to the same place."""

    def __init__(self, step):
        self.step, self.loss = step, torch.zeros(())

    def replay(self):
        self.loss.copy_(self.step().sum())


@pytest.fixture
def captures(monkeypatch):
    made = []

    def capture(step, device):
        made.append(weakref.ref(graph := Graph(step)))
        return graph, graph.loss

    monkeypatch.setattr(graphs, "_capture", capture)
    monkeypatch.setattr(graphs, "_aside", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    return made


def losses_of(step):
    graphed = graphs.Graphed(step)
    return [float(graphed(torch.tensor(float(i)), torch.tensor(10 * i))) for i in range(6)], graphed.is_captured


def test_every_step_sees_its_own_batch(captures):
    assert losses_of(torch.add) == ([0, 11, 22, 33, 44, 55], True)
    assert len(captures) == 1


def test_a_step_that_waits_for_the_gpu_is_never_captured(captures):
    def step(x, labels):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return x + labels

    with pytest.warns(UserWarning, match="synchronizing"):
        assert losses_of(step) == ([0, 11, 22, 33, 44, 55], False)
    assert not captures


def test_a_failed_capture_falls_back(captures, monkeypatch):
    attempts, capture = [], graphs._capture

    def fail_once(step, device):
        attempts.append(step)
        if len(attempts) == 1:
            raise RuntimeError("operation not permitted when stream is capturing")
        return capture(step, device)

    monkeypatch.setattr(graphs, "_capture", fail_once)
    assert losses_of(torch.add) == ([0, 11, 22, 33, 44, 55], False)


def test_a_graph_trains_alike_and_goes_with_its_trainer(captures, monkeypatch):
    variant = Variant("resnet8", "se")
    setup = coloured_noise([variant], dataclasses.replace(SHORT, epochs=1, batch_size=256), 8)

    def weights():
        torch.manual_seed(0)
        trainer = loop.Trainer(
            variant.build(10, False, 8), setup, Transform(setup.preprocessing, CPU), 0, team.Team(CPU)
        )
        trainer.epoch(0, no_progress("", 0))
        return trainer.model.state_dict()

    expected = weights()
    monkeypatch.setattr(graphs, "suits", lambda x: True)
    gc.disable()
    try:
        torch.testing.assert_close(weights(), expected, rtol=0, atol=0)
        assert [graph() for graph in captures] == [None]
    finally:
        gc.enable()


def test_the_default_batch_for_fine_tuning_suits_a_graph():
    with torch._subclasses.FakeTensorMode():
        batches = [torch.empty(count, 3, 224, 224, device="cuda") for count in (FINETUNE.batch_size, 512)]
        assert list(map(graphs.suits, batches)) == [True, False]


@pytest.mark.parametrize(
    ("device", "has_nccl", "protocol"), [("cuda", True, "nccl"), ("cuda", False, "gloo"), ("cpu", True, "gloo")]
)
def test_nccl_only_where_there_is_one(device, has_nccl, protocol, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert team._protocol(torch.device(device)) == protocol
