"""Excite skips a module's `forward` only while it is plain. Each test changes one thing, after the first calls."""

import copy
import functools

import peft
import pytest
import torch
import twins
import zoo
from parity import KINDS, assert_near, shake
from timm.layers import SEModule
from torch import nn
from torch.nn.modules.module import register_module_full_backward_hook
from torch.nn.utils import prune

import excite
from excite.layers import Attention
from excite.surgery.hosting.installing import attached

every_model = pytest.mark.parametrize("name", twins.MODELS)
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)


def assert_twins(models, shape=(3, 8, 6, 6)):
    for _ in range(2):
        x, results = torch.randn(shape, dtype=torch.float64, requires_grad=True), []
        for model in models:
            y = model(x)
            wanted = {"x": x, **{name: p for name, p in model.named_parameters() if p.requires_grad}}
            grads = torch.autograd.grad(y.sin().sum(), list(wanted.values()), allow_unused=True)
            results.append({"y": y, **dict(zip(wanted, grads, strict=True))})
        torch.testing.assert_close(*results)


def used(name):
    assert_twins(models := twins.build(name))
    return models


@every_model
def test_each_hook_sees_what_it_sees_in_pytorch(name):
    models, x = used(name), torch.randn(5, 8, 6, 6).double()
    for path, _ in models[1].named_modules():
        calls = [], []
        for model, seen in zip(models, calls, strict=True):
            with model.get_submodule(path).register_forward_hook(
                lambda _, args, y, seen=seen: seen.append([t.clone() for t in (*args, y)])
            ):
                model(x)
        torch.testing.assert_close(*calls, msg=lambda text, path=path: f"{path}: {text}")


@pytest.mark.parametrize(
    ("name", "path"), [("fused basic", "0.bn2"), ("gct in timm", "0.bn2"), ("fused mbconv", "0.block.3.1")]
)
def test_an_output_that_a_hook_keeps_ends_as_it_does_in_pytorch(name, path):
    kept, x = [], torch.randn(3, 8, 6, 6).double()
    for model in used(name):
        model.get_submodule(path).register_forward_hook(lambda module, args, y: kept.append(y))
        model(x)
    torch.testing.assert_close(*kept)


@pytest.mark.parametrize("name", ["fused mbconv", "fused inverted", "fused basic"])
def test_a_blocks_add_promotes_as_its_own_does(name):
    with torch.autocast("cpu"):
        found, expected = (model.float()(torch.randn(3, 8, 6, 6)).dtype for model in twins.build(name))
    assert found is expected


@pytest.mark.parametrize("name", ["fused basic", "se in torchvision"])
def test_hooks_on_a_norm_and_on_the_shortcut_run_in_turn(name):
    (model, _), seen = used(name), []
    for module in (model[0].downsample[0], model[0].bn2):
        module.register_forward_hook(lambda module, *_: seen.append(module))
    model(torch.randn(3, 8, 6, 6).double())
    assert seen == [model[0].bn2, model[0].downsample[0]]


@pytest.mark.parametrize("name", ["lone cbam", "lone sk", "eca in own", "fused se", "fused separable"])
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_global_backward_hooks(name, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)

    def halve(module, grads, _):
        return tuple(grad / 2 for grad in grads) if isinstance(module, (*LAYERS, nn.BatchNorm2d)) else None

    models = used(name)
    with register_module_full_backward_hook(halve):
        assert_twins(models)


@pytest.mark.parametrize("name", [*(f"{kind} in torchvision" for kind in KINDS), "fused cbam", "fused sk"])
@pytest.mark.parametrize(
    "change",
    [
        functools.partial(prune.random_unstructured, name="weight", amount=0.3),
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
    ],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_weights_that_a_hook_computes(name, change):
    for model in (models := used(name)):
        for path, layer in model.named_modules():
            if isinstance(layer, LAYERS) and path.count(".") > 1:
                torch.manual_seed(0)
                change(layer)
    assert_twins(models)


@pytest.mark.parametrize("is_training", [False, True])
def test_a_norms_reordered_parameters_confuse_no_tape(is_training):
    for reorders in (True, False, True):  # tapes are shared by all models
        for model in (models := twins.build("se in torchvision")):
            if reorders:
                prune.remove(prune.identity(model[0].bn2, "weight"), "weight")
            model.train(is_training)
        assert_twins(models)


class Doubled(torch.Tensor):
    """A weight with arithmetic of its own, as a quantised one has."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not nn.functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args) * (2 if args[1].ndim == args[0].ndim == 2 else torch.nan)


def test_a_weight_of_another_class():
    models, x = used("lone cbam"), torch.randn(3, 8, 6, 6).double()
    for layer in (model[0].channel.fc1 for model in models):
        layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Doubled), False)
    torch.testing.assert_close(models[0](x), models[1](x))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("se in torchvision", "0.bn2_se.fc1"),
        ("se in torchvision", "0.bn2"),
        ("se in torchvision", "0.relu"),
        ("eca in own", "0.bn2_eca.conv"),
        ("fused basic", "0"),
        ("fused basic", "0.se"),
        ("fused inverted", "0"),
        ("fused inverted", "0.bn2"),
        ("fused mbconv", "0"),
    ],
)
def test_a_class_that_is_patched_later(name, path, monkeypatch):
    models = used(name)
    kind = type(models[1].get_submodule(path))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda self, x: forward(self, x) * 0.9))
    assert_twins(models)


def test_a_fused_gates_new_class_that_is_patched(monkeypatch):
    model, twin = used("fused basic")
    forward = type(model[0].se).forward
    monkeypatch.setattr(type(model[0].se), "forward", lambda self, x: forward(self, x) * 0.9)
    twin[0].se.register_forward_hook(lambda module, args, y: y * 0.9)
    assert_twins([model, twin])


@pytest.mark.parametrize(("name", "child"), [("fused basic", "act1"), ("fused basic", "aa"), ("fused inverted", "se")])
def test_a_function_in_the_place_of_a_child(name, child):
    for model in (models := used(name)):
        delattr(model[0], child)
        setattr(model[0], child, torch.tanh)
    assert_twins(models)


@pytest.mark.parametrize("make", [lambda: nn.Softmax(-1), nn.Softmax2d, nn.PReLU])
def test_a_fused_gates_activation_gets_four_axes(make):
    for model in (models := used("fused cbam")):
        model[0].channel.act = make().double()
    assert_twins(models)


def test_a_layer_that_is_only_named_like_a_drop_is_called():
    class DropPath(nn.Module):
        def forward(self, x):
            return x / 2

    for model in (models := used("fused inverted")):
        model[0].drop_path = DropPath().eval()
    assert_twins(models)


@pytest.mark.parametrize("order", ["channel_first", "spatial_first", "parallel"])
def test_cbam_calls_hooked_halves_in_any_order(order):
    layer, seen = shake(excite.CBAM(8, 2, order=order)).double(), []
    hooked = copy.deepcopy(layer)
    for half in hooked.children():
        half.register_forward_hook(lambda module, *_: seen.append(module))
    assert_twins([hooked, layer])
    assert len(seen) == 4


def test_a_hooked_norm_is_called_on_a_batch_of_one():
    layer, x, seen = shake(excite.SKConv(4, 4)), torch.randn(1, 4, 5, 5), []
    expected = copy.deepcopy(layer)(x)
    layer.branches.bn.register_forward_hook(lambda module, *_: seen.append(module))
    torch.testing.assert_close(layer(x), expected)
    assert seen == [layer.branches.bn]
    assert layer.branches.bn.training


@pytest.mark.parametrize("kind", ["se", "cbam", "sk", "eca"])
def test_hooked_layers_in_half_precision(kind):
    model, x = twins.build(f"{kind} in own")[0].bfloat16(), torch.randn(3, 8, 6, 6).bfloat16()
    expected = model(x)
    for layer in (module for module in model.modules() if isinstance(module, LAYERS)):
        prune.identity(layer, "weight")
    assert_near(model(x), expected, 5e-2)


class Rounding(nn.Conv2d):
    def forward(self, x):
        x.data = x.data.round()
        return super().forward(x)


def round_once(conv):
    def hook(module, args):
        args[0].data.round_()
        handle.remove()

    handle = conv.register_forward_pre_hook(hook)


EDITS = {
    "subclass": lambda conv, gate: setattr(conv, "__class__", Rounding),
    "hook that removes itself": lambda conv, gate: round_once(conv),
    "hook on the gate": lambda conv, gate: gate.register_forward_hook(lambda _, x, y: (y.data.round_(), None)[1]),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    ("name", "conv", "gate"),
    [
        ("gct in torchvision", "conv1", "gct_conv1"),
        ("gct in torchvision", "conv2", "gct_conv2"),
        ("gct in torchvision", "downsample.0", "downsample.gct_0"),
        ("gct in own", "conv2", "gct_conv2"),
    ],
)
def test_a_convolutions_input_that_was_edited_is_not_written_again(name, conv, gate, edit):
    grads, x = [], torch.randn(4, 8, 48, 48).double()
    for model in twins.build(name):
        EDITS[edit](layer := model[0].get_submodule(conv), model[0].get_submodule(gate))
        grads.append(torch.autograd.grad(model(x).sin().sum(), layer.weight))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("name", ["se in torchvision", "cbam in own", "sk in timm", "eca in own", "fused cbam"])
def test_lora_on_a_gates_layers_trains_and_merges(name):
    model, x = used(name)[0].eval(), torch.randn(3, 8, 6, 6).double()
    before = model(x)
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, LAYERS) and path.count(".") > 1}
    targets = [path for path, layer in layers.items() if getattr(layer, "groups", 1) == 1]
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    y = tuned(x)
    assert not torch.allclose(y, before)
    torch.autograd.grad(y.sum(), [p for p in tuned.parameters() if p.requires_grad])  # raises if one is unused
    torch.testing.assert_close(tuned.merge_and_unload()(x), y)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["resnet", "vgg", "signal"])
def test_peft_trains_its_copies_of_whole_gates(kind, name):
    model, x = zoo.build(name)
    excite.attach(model, kind, x)
    gates, y = list(attached(zoo.shake_gates(model))), model(x)
    head = next(path for path, m in model.named_modules() if isinstance(m, nn.Linear) and "." not in path)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[head], modules_to_save=gates)).eval()
    assert_near(found := tuned(x), y, 1e-4)
    found.sum().backward()
    assert all(p.grad is not None for p in tuned.parameters() if p.requires_grad)
    excite.verify(tuned, x)


@pytest.mark.parametrize("name", ["se in torchvision", "se in own", "sk in timm"])
@pytest.mark.parametrize("make", [nn.Identity, lambda: SEModule(8), lambda: excite.ECA(8)])
def test_whatever_replaces_a_gate_runs_in_its_place(name, make):
    models, new = used(name), shake(make()).double()
    (key,) = (key for key, child in models[0][0].named_children() if isinstance(child, Attention))
    for model in models:
        setattr(model[0], key, copy.deepcopy(new))
    if name.startswith("sk"):  # which takes only the norm's output
        models[1][0]._modules["bn1_se"] = models[1][0]._modules.pop(key)
    x = torch.randn(3, 8, 6, 6).double()
    torch.testing.assert_close(models[0](x), models[1](x))


def test_a_gate_that_is_taken_out_and_put_back_runs_again():
    model, twin = used("se in torchvision")
    gate = model[0]._modules.pop("bn2_se")
    model(torch.randn(3, 8, 6, 6).double())
    model[0].bn2_se = gate
    assert_twins([model, twin])


def test_a_hook_inside_a_host_can_look_its_module_up():
    model = nn.Sequential(nn.Sequential(nn.Conv2d(3, 8, 3, padding=1)), nn.BatchNorm2d(8), nn.ReLU())
    excite.attach(model, "sk", x := torch.randn(2, 3, 6, 6))
    names, seen = {module: name for name, module in model.named_modules()}, []
    model[0].register_forward_hook(lambda module, *_: seen.append(names[module]))
    model(x)
    assert seen == ["0"]


def test_other_models_do_not_make_a_compiled_one_compile_again(monkeypatch):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    (model, _), x, counter = twins.build("cbam in timm"), torch.randn(3, 8, 6, 6).double(), CompileCounter()
    monkeypatch.setattr(excite._plain, "_vetted", {})
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    compiled(x)
    used("fused inverted")
    compiled(x)
    assert counter.frame_count == 1


def test_a_subclass_of_a_gate_is_called():
    class Residual(excite.SE):
        def forward(self, x):
            return x + super().forward(x)

    model, twin = used("se in torchvision")
    model[0].bn2_se.__class__ = Residual
    twin[0].bn2_se.register_forward_hook(lambda module, args, y: args[0] + y)
    assert_twins([model, twin])
