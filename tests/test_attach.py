"""Choosing sites, and what must hold when a model is changed."""

import copy
import gc
import pickle
import weakref

import pytest
import timm
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import KINDS, assert_near
from torch import nn
from torch.utils.checkpoint import checkpoint

import excite


def names(plan):
    return [site.name for site in plan]


def snapshot(model):
    return [(name, type(module), module.training, sorted(vars(module))) for name, module in model.named_modules()]


def unit(inputs=4, outputs=4, norm=nn.BatchNorm2d):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), norm(outputs), nn.ReLU())


def test_plan_changes_nothing_and_prints_a_table():
    model, _ = zoo.build("resnet")
    model.train().bn1.eval()
    before, state, random = snapshot(model), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = excite.plan(model, "se")
    assert snapshot(model) == before
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert str(plan).splitlines()[1].split() == ["layer1.0.bn2", "after", "se", "1", "64", "580"]
    del plan.sites[1:]
    plan.sites[0].options["reduction"] = 8
    assert excite.attach(model, plan).parameters == 64 * 8 * 2 + 64 + 8


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"sites": "layer1"}, ["layer1.0.bn2", "layer1.1.bn2"]),
        ({"sites": ["layer[34].*", "maxpool"]}, ["layer3.0.bn2", "layer4.0.bn2", "maxpool"]),
        ({"sites": "conv1"}, ["bn1"]),  # never between a convolution and its norm
        ({"sites": lambda name, module: name.endswith("2.0")}, ["layer2.0.bn2"]),
        ({"stages": [2, 4]}, ["layer2.0.bn2", "layer4.0.bn2"]),
        ({"stages": "deep"}, ["layer3.0.bn2", "layer4.0.bn2"]),
        ({"stages": 2, "placement": "pre"}, ["layer2.0.conv1"]),
        ({"stages": 2, "placement": "post"}, ["layer2.0"]),
        ({"stages": 2, "placement": "3x3"}, ["layer2.0.bn1"]),
    ],
)
def test_choosing_sites(choice, expected):
    model, x = zoo.build("resnet")
    assert names(excite.attach(model, "se", x, **choice)) == expected


@pytest.mark.parametrize("placement", ["standard", "pre", "post", "shortcut", "3x3"])
@pytest.mark.parametrize("kind", ["se", "cbam", "gct"])
def test_placements_follow_their_definition(placement, kind):
    model, x = zoo.build("resnet")
    excite.attach(model, kind, x, placement=placement, stages=1)
    block, x = zoo.shake_gates(model).layer1[0].double().train(), torch.randn(2, 64, 4, 4).double().requires_grad_()
    (gate,) = (child for child in block.children() if isinstance(child, excite.layers.Gate))

    def at(place, x):
        return gate(x) if place == placement else x

    y = at("3x3", block.bn1(block.conv1(at("pre", x)))).relu()
    y = at("post", (at("standard", block.bn2(block.conv2(y))) + at("shortcut", x)).relu())
    own, wanted = block(x), [x, *block.parameters()]
    torch.testing.assert_close(own, y)
    torch.testing.assert_close(*(torch.autograd.grad(t.square().sum(), wanted) for t in (own, y)))


@settings(max_examples=25)
@given(
    st.sampled_from(list(KINDS)), st.sampled_from(["paper", "identity"]), st.booleans(), st.booleans(), st.booleans()
)
def test_fused_blocks_equal_the_reference(kind, start, is_bottleneck, training, checkpointed):
    from timm.models.resnet import BasicBlock, Bottleneck

    torch.manual_seed(0)
    model = nn.Sequential(Bottleneck(32, 8) if is_bottleneck else BasicBlock(32, 32)).double().train(training)
    x = torch.randn(4, 32, 24, 24, dtype=torch.float64, requires_grad=True)  # large enough for GCT to recompute
    excite.attach(model, kind, x, start=start)
    other = copy.deepcopy(zoo.shake_gates(model))

    def run(model):
        y = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()]), model.state_dict()

    with excite.backend("reference"):
        expected = run(other)
    torch.testing.assert_close(run(model), expected)


@pytest.mark.parametrize(("kind", "count"), [("se", 2), ("cbam", 3)])
def test_known_blocks_get_the_fused_tail_unless_it_would_skip_a_hook(kind, count, passes, step_by_step):
    model, x = zoo.build("resnet")
    excite.attach(model, kind, x)
    block, x, seen = model.layer1[0].train(), torch.randn(2, 64, 4, 4), []
    passes.clear()  # those of attach's own check
    with torch.profiler.profile() as profile:
        block(x)
    assert len(passes) == 2 + count  # the first two are bn1 and its ReLU
    assert sum(e.name == "aten::batch_norm" for e in profile.events()) == (kind == "cbam")  # which has its own
    for module in (block.bn2, block.relu):
        with module.register_forward_hook(lambda *arguments: seen.append(arguments[0])):
            block(x)
    assert seen == [block.bn2, block.relu, block.relu]


def test_drop_path_still_drops():
    model = timm.create_model("resnet10t", drop_path_rate=0.6, zero_init_last=False)
    other, x = copy.deepcopy(model), torch.randn(8, 3, 64, 64)
    excite.attach(model, "se", x)
    torch.testing.assert_close(*[(torch.manual_seed(1), m(x))[1] for m in (model, other)], atol=1e-4, rtol=1e-4)


def test_gct_does_not_keep_the_gated_map(monkeypatch):
    monkeypatch.setattr("excite.backends.cpu.lend", lambda tensor: id)  # which would hand its memory on
    model, x = zoo.build("resnet")
    excite.attach(model, "gct", x)
    block, maps = model.layer1[0], []
    zoo.watch_input(block.conv1, lambda x: maps.append(weakref.ref(x.untyped_storage())), monkeypatch)
    y = block(torch.randn(4, 64, 32, 32, requires_grad=True))
    gc.collect()
    assert maps[0]() is None
    y.sum().backward()
    assert block.conv1.weight.grad.any()


def test_the_memory_of_gcts_map_goes_to_the_blocks_output(monkeypatch):
    model, x = zoo.build("resnet")
    excite.attach(model, "gct", x)
    block, maps = model.layer1[0], []
    zoo.watch_input(block.conv1, lambda x: maps.append(weakref.ref(x.untyped_storage())), monkeypatch)
    y = block(torch.randn(4, 64, 32, 32, requires_grad=True))
    assert maps[0]() is y.untyped_storage()


def test_a_closed_gate_leaves_the_shortcut():
    model, x = zoo.build("resnet")
    excite.attach(model, "se", x)
    nn.init.constant_(model.layer1[0].bn2_se.fc2.bias, -1e4)
    x = torch.randn(2, 64, 5, 5)
    assert torch.equal(model.layer1[0](x), x.relu())


@pytest.mark.parametrize("name", ["resnet", "signal", "vgg"])
def test_a_deep_copy_is_independent_and_functional_call_works(name):
    model, x = zoo.build(name)
    excite.attach(model, "se", x)
    twin, before = copy.deepcopy(model), model(x)
    after = zoo.shake_gates(model)(x)
    assert torch.equal(twin(x), before)
    assert torch.equal(torch.func.functional_call(twin, model.state_dict(), (x,)), after)


def test_other_ways_in_pass_the_gates():
    model, x = zoo.build("timm resnet")
    excite.attach(model, "gct", x, sites=["conv1.0", "layer1"])
    excite.attach(model, "se", x, sites="maxpool")
    y = zoo.shake_gates(model)(x)
    assert torch.equal(model.forward_head(model.forward_features(x)), y)
    excite.fuse(chain := nn.Sequential(*model.children()), x)  # so that both take the same routes
    assert torch.equal(chain(x), model(x))
    assert_near(chain(x), y, 1e-5)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), y, atol=1e-4, rtol=1e-4)
    model.reset_classifier(2)
    assert model(x).shape == (2, 2)
    with pytest.raises(RuntimeError, match="cannot be scripted"):
        torch.jit._script.script(model)


class Odd(nn.Module):
    calls = -100  # a default that the instance overrides

    def __init__(self):
        super().__init__()
        self.chain = nn.Sequential(*unit(3), *unit())
        self.act, self.conv, self.unused = nn.ReLU(), nn.Conv2d(4, 4, 3), unit()
        self.plain_list, self.calls = [self.act], 0
        self.head = nn.Sequential(nn.Conv2d(4, 1, 1), nn.Sigmoid())

    def forward(self, image, scale=1.0):
        self.calls += 1
        return {"mask": self.head(self.plain_list[0](self.conv(self.chain[3:](self.chain[:3](image * scale)))))}


@pytest.mark.parametrize(
    "example", [None, (torch.ones(1, 3, 9, 9), 2.0), {"image": torch.ones(1, 3, 9, 9), "scale": 2}]
)
def test_an_awkward_model(example):
    model = Odd()
    plan = excite.attach(model, "se", example)
    assert names(plan) == ["chain.2", "chain.5"]
    assert {name: reason.split()[2] for name, reason in plan.skipped} == {"unused": "runs", "act": "is"}
    calls = model.calls
    model(torch.randn(2, 3, 9, 9))["mask"].sum().backward()
    assert model.calls == calls + 1
    assert all(p.grad is not None for name, p in model.named_parameters() if "unused" not in name)
    assert "head.0: it is a logit head" in str(excite.plan(Odd(), "gct"))


def test_se_never_sits_straight_after_instance_norm():
    class Block(nn.Module):
        def __init__(self, activation):
            super().__init__()
            self.branch, self.activation = nn.Sequential(*unit(), *unit(norm=nn.InstanceNorm2d)[:2]), activation

        def forward(self, x):
            return self.activation(x + self.branch(x))

    plan = excite.plan(nn.Sequential(Block(nn.Identity()), nn.AvgPool2d(2), Block(nn.ReLU())), "se")
    assert names(plan) == ["0.activation", "2.activation"]  # the first is after the add


def test_sk_is_modest_on_mobilenet_and_fits_unpadded_convolutions():
    model = timm.create_model("mobilenetv2_100")
    assert excite.plan(model, "sk").parameters < 0.3 * sum(p.numel() for p in model.parameters())
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 4, 5, padding="valid"), nn.ReLU())
    assert len(excite.attach(model, "sk")) == 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_gates_take_the_dtype_and_mode_of_their_site(kind, dtype):
    model = nn.Sequential(unit(3), unit()).to(dtype).eval()
    excite.attach(model, kind)
    assert {p.dtype for p in model.parameters()} == {dtype}
    assert not any(module.training for module in model.modules())


class Indexed(nn.Module):
    def __init__(self):
        super().__init__()
        self.chain = nn.Sequential(*unit(3), *unit())

    def forward(self, x):
        return self.chain(x) * len(self.chain)


@pytest.mark.parametrize(
    ("model", "choice", "words"),
    [
        (nn.Sequential(nn.Linear(2, 2)), {}, "no convolution"),
        (nn.Sequential(nn.Conv2d(3, 2, 1)), {}, "found no place"),
        (nn.Sequential(unit(3), nn.Flatten(), nn.Linear(7, 2)), {}, "pass example="),
        (Indexed(), {}, "would change the model's output"),
        (Indexed(), {"sites": "chian"}, "did you mean 'chain'"),
        (Indexed(), {"stages": 3}, "from 1 to 1"),
        (Indexed(), {"reducton": 3}, "no option 'reducton'"),
        (Indexed(), {"placement": "shortcut"}, "no shortcut"),
        (timm.create_model("test_vit"), {}, "transformer block"),
        (timm.create_model("seresnet18"), {}, "already has a gate"),
    ],
)
def test_a_refusal_says_why_and_leaves_the_model_untouched(model, choice, words):
    before = snapshot(model)
    with pytest.raises(ValueError, match=words):
        excite.attach(model, "se", **choice)
    assert snapshot(model) == before


def test_attaching_twice_and_failing_half_way():
    model, x = zoo.build("resnet")
    plan, before = excite.plan(model, "se", x), snapshot(model)
    plan.sites[-1].options["reduction"] = 0
    with pytest.raises(ValueError, match="reduction"):
        excite.attach(model, plan)
    assert snapshot(model) == before
    excite.attach(model, "se", x)
    for again in ({}, {"stages": 1}, {"sites": "layer1"}):
        with pytest.raises(ValueError, match="already"):
            excite.attach(model, "cbam", x, **again)


def test_verify_misses_no_lost_gate():
    model, x = zoo.build("resnet")
    with pytest.raises(RuntimeError, match="no gate"):
        excite.verify(model, x)
    spare = copy.deepcopy(model.layer2)
    excite.attach(model, "se", x)
    excite.verify(model, x)
    model.layer2 = spare
    with pytest.raises(RuntimeError, match=r"1 of 5 gates no longer run: layer2\.0\.bn2_se"):
        excite.verify(model, x)


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("se", [(2, 64), None, None]),
        ("cbam", [(2, 64), (2, 16, 16), None]),
        ("sk", [None, None, (2, 2, 64)]),
        ("gct", [(2, 3), None, None]),
    ],
)
def test_record(kind, shapes):
    model, x = zoo.build("resnet")
    plan = excite.attach(model, kind, x)
    with excite.record(model) as gates:
        model(x)
    assert set(gates) == set(names(plan))
    values = list(vars(gates[plan.sites[0].name]).values())
    assert [None if value is None else value.shape for value in values] == shapes
    assert all(value is None or (value == 1).all() for value in values)
    assert not any("recorder" in vars(module) for module in model.modules())


def test_load_backbone():
    model, x = zoo.build("resnet")
    state, expected = copy.deepcopy(model.state_dict()), model(x)
    excite.attach(model, "cbam", x)
    nn.init.zeros_(model.conv1.weight)
    with pytest.raises(ValueError, match=r"missing, such as fc\.bias"):
        excite.load_backbone(model, {key: value for key, value in state.items() if key != "fc.bias"})
    assert not model.conv1.weight.any()
    excite.load_backbone(model, state)
    assert_near(model(x), expected, 1e-4)


@pytest.mark.parametrize("name", ["resnet", "vgg", "timm resnet", "signal", "mobilenet"])
def test_the_stems_weight_stays_the_first_parameter(name):
    model, x = zoo.build(name)
    first, last = next(model.parameters()), list(model.parameters())[-1]
    excite.attach(model, "gct", x)
    for each in (model, pickle.loads(pickle.dumps(model)), nn.Sequential(model)):
        listed = [key for key, _ in each.named_parameters()]
        assert torch.equal(each.get_parameter(listed[0]), first)
        assert torch.equal(each.get_parameter(listed[-1]), last)
        assert listed == [key for key in each.state_dict() if key in set(listed)]
    assert excite.param_groups(model)[0]["params"][0].shape == (
        x.size(1),
    )  # as in the optimisers that users have stored
