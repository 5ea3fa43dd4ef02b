"""What `attach`, `fuse` and `verify` check, and that checking disturbs no other thread."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import twins
import zoo
from parity import KINDS
from timm.layers import SEModule
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import excite
from excite import ops
from excite.ops import pending
from excite.surgery.fusion import tracing
from excite.surgery.fusion.flow import Flow
from excite.tapes import replay


@pytest.fixture
def wrong_tapes(monkeypatch):
    """Every call on the kernels comes out too large. The reference back end is left alone."""
    play = replay.play
    monkeypatch.setattr(replay, "play", lambda *arguments: play(*arguments) * 1.05)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("host", ["timm", "own"])
@pytest.mark.parametrize("start", ["identity", "paper"])
def test_attach_refuses_kernels_that_are_wrong(kind, host, start, wrong_tapes):
    model, x = nn.Sequential(twins.HOSTS[host]()), torch.randn(1, 8, 6, 6)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="differs from plain PyTorch"):
        excite.attach(model, kind, x, start=start)
    assert type(model[0]) is type(before[0])
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_attach_notices_a_route_that_leaves_an_identity_gate_out(monkeypatch):
    compute = pending.compute
    monkeypatch.setattr(pending, "compute", lambda chain, fused: compute(chain._replace(gating=ops.Gating()), fused))
    with pytest.raises(ValueError, match="bn2_se differs from plain PyTorch"):
        excite.attach(nn.Sequential(twins.HOSTS["timm"]()), "se", torch.randn(1, 8, 6, 6))


@pytest.mark.parametrize("change", [lambda model, x: excite.attach(model, "se", x), excite.fuse])
def test_a_wrong_branch_behind_a_norm_of_zeros_is_noticed(change, monkeypatch):
    model, call = nn.Sequential(twins.HOSTS["timm"]()), Flow.call
    model[0].zero_init_last()
    monkeypatch.setattr(Flow, "call", lambda flow, f, x: x if f is model[0].act1 else call(flow, f, x))
    with pytest.raises(ValueError, match="the model differs from plain PyTorch"):
        change(model, torch.randn(1, 8, 6, 6))
    assert not model[0].bn2.weight.any()
    assert type(model[0]) is timm.models.resnet.BasicBlock


@pytest.mark.parametrize("make", [lambda: SEModule(16), lambda: InvertedResidual(8, 8, se_layer=SqueezeExcite)])
def test_fuse_refuses_kernels_that_are_wrong(make, wrong_tapes):
    kinds = list(map(type, (block := make()).modules()))
    with pytest.raises(ValueError, match="differs from plain PyTorch"):
        excite.fuse(block)
    assert list(map(type, block.modules())) == kinds


def test_fuse_leaves_a_gate_that_was_traced_wrongly(monkeypatch):
    follow = tracing.follow
    monkeypatch.setattr(tracing, "follow", lambda *arguments: follow(*arguments) * 1.05)
    assert "other numbers" in excite.fuse(block := SEModule(16)).skipped[0].reason
    assert type(block) is SEModule


class Recompute(torch.autograd.Function):
    """Checkpointing as diffusion U-Nets write it: only the parameters that it is handed get a gradient."""

    @staticmethod
    def forward(ctx, function, x, *parameters):
        ctx.function, ctx.x, ctx.parameters = function, x.detach(), parameters
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad():
            y = ctx.function(x := ctx.x.requires_grad_())
        return None, *torch.autograd.grad(y, [x, *ctx.parameters], dy)


class Checkpointing(nn.Module):
    def __init__(self, parameters_of):
        super().__init__()
        self.first, self.last = nn.Conv2d(4, 4, 3, padding=1), nn.ModuleList([nn.Conv2d(4, 4, 3, padding=1)])
        self.parameters_of, self.listed = parameters_of, list(self.parameters())

    def branch(self, x):
        return x + self.last[0](self.first(x).relu())

    def forward(self, x):
        return Recompute.apply(self.branch, x, *self.parameters_of(self)) if self.training else self.branch(x)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "parameters_of",
    [
        lambda block: block.parameters(),
        lambda block: dict(block.named_parameters()).values(),
        lambda block: [p for module in block.modules() for p in module.parameters(recurse=False)],
        lambda block: [*block.first.parameters(), *block.last.parameters()],
    ],
)
def test_a_host_that_checkpoints_by_itself_trains_its_gates(kind, parameters_of):
    model, x = nn.Sequential(Checkpointing(parameters_of)).double(), torch.randn(2, 4, 5, 5).double()
    excite.attach(model, kind, x)
    excite.verify(zoo.shake_gates(model), x)
    direct = copy.deepcopy(model)
    direct[0].training = False
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sin().sum(), list(m.parameters())) for m in (model, direct)))


def test_verify_names_gates_that_get_no_gradient():
    model, x = nn.Sequential(Checkpointing(lambda block: block.listed)).eval(), torch.randn(1, 4, 5, 5)
    excite.attach(model, "se", x)
    with pytest.raises(RuntimeError, match=r"1 of 1 gates get no gradient.*0\.last_0_se"):
        excite.verify(model, x)
    model[0].last_0_se.requires_grad_(False)
    excite.verify(model, x)


def test_verify_leaves_gradients_hooks_and_statistics_alone():
    (model, x), stepped = zoo.build("resnet"), []
    excite.attach(model, "cbam", x)
    model.train().fc.weight.grad = grad = torch.ones_like(model.fc.weight)
    model.fc.weight.register_post_accumulate_grad_hook(stepped.append)
    prune.identity(model.conv1, "weight")
    before = copy.deepcopy(model.state_dict())
    excite.verify(model, x)
    copy.deepcopy(model)
    assert [p.grad for p in model.parameters() if p.grad is not None] == [grad]
    assert not stepped
    assert (grad == 1).all()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model(x).sum().backward()
    assert len(stepped) == 1


class Waiting(nn.Module):
    """Holds the first call that it gets until it is told to go on."""

    def __init__(self):
        super().__init__()
        self.entered, self.go = threading.Event(), threading.Event()

    def forward(self, x):
        self.entered.set()
        assert self.go.wait(60)
        return x


def busy_with(action, pool):
    """Start the action on a model of its own, and return while that model is running."""
    gate = excite.SE(8) if action in ("verify", "explain") else SEModule(8)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), gate, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    waiting, x = Waiting(), torch.randn(2, 3, 8, 8)
    setattr(*((gate, "act") if action == "fuse" else (model, "1")), waiting)
    arguments = {"fuse": (), "attach": ("eca", x)}.get(action, (x,))
    done = pool.submit(getattr(excite, action), model, *arguments, **({"sites": "2"} if action == "attach" else {}))
    assert waiting.entered.wait(60)
    return waiting.go, done


ACTIONS = ["attach", "fuse", "verify", "explain"]


@pytest.mark.parametrize("action", ACTIONS)
def test_another_threads_checkpointed_step_stays_on_the_kernels(action):
    (model, twin), x = twins.build("se in torchvision"), torch.randn(3, 8, 6, 6).double().requires_grad_()
    y = checkpoint(model, x, use_reentrant=False)
    with ThreadPoolExecutor(1) as pool:
        go, done = busy_with(action, pool)
        try:
            assert ops.use_kernels(x)
            found = torch.autograd.grad(y.sum(), x)
        finally:
            go.set()
        done.result()
    torch.testing.assert_close(found, torch.autograd.grad(twin(x).sum(), x))


@pytest.mark.parametrize("action", ACTIONS)
def test_two_at_once_leave_the_back_end_as_it_was(action):
    with ThreadPoolExecutor(2) as pool:
        for go, done in [busy_with(action, pool) for _ in range(2)]:  # the first to start is the first to end
            go.set()
            done.result()
        assert all(pool.map(ops.use_kernels, torch.ones(8, 1, 1, 1)))
    assert ops.use_kernels(torch.ones(1, 1, 1))


def test_threads_that_verify_one_model_leave_it_in_training():
    model, x = timm.create_model("test_resnet"), torch.randn(1, 3, 32, 32)
    excite.attach(model, "se", x)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: excite.verify(model, x), range(12)))
    assert all(module.training and "recorder" not in vars(module) for module in model.modules())
