"""One battery over every model and kind. Gates are moved off the identity, or a lost one would pass."""

import copy

import pytest
import torch
import zoo
from parity import KINDS, assert_near
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import excite


def fold(model):
    """As folding scripts do it: each BatchNorm goes into the convolution before it, if that feeds it."""
    pairs = []
    for parent in model.modules():
        children = [(name, child) for name, child in parent._modules.items()]
        for (a, conv), (b, norm) in zip(children, children[1:], strict=False):  # noqa: RUF007
            is_pair = type(conv) in (nn.Conv1d, nn.Conv2d, nn.Conv3d) and type(norm).__module__.endswith("batchnorm")
            if is_pair and not isinstance(parent, excite.layers.Attention) and "dense" not in type(parent).__module__:
                pairs.append((parent, a, b))
    for parent, a, b in pairs:
        conv = parent._modules[a]
        fresh = type(conv)(
            conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
        )
        fresh.load_state_dict(fuse_conv_bn_eval(conv, parent._modules[b]).state_dict())
        parent._modules[a], parent._modules[b] = fresh, nn.Identity()
    return model


def frozen(model):
    from timm.utils import freeze

    freeze(model)
    return model


@pytest.mark.parametrize("name", zoo.ZOO)
def test_battery(name, tmp_path, python):
    baseline, x = zoo.build(name)
    expected, outputs = baseline(x).detach(), {}
    for kind in KINDS:
        model = copy.deepcopy(baseline)
        before = dict(model.named_parameters())
        plan = excite.attach(model, kind, example=x)
        assert kind != "se" or len(plan) == zoo.ZOO[name][2], plan
        assert_near(model(x), expected, 1e-4, kind)
        assert set(baseline.state_dict()) < set(model.state_dict())
        assert all(model.get_parameter(key) is parameter for key, parameter in before.items())
        new = [p for key, p in model.named_parameters() if key not in before]
        assert sum(p.numel() for p in new) == plan.parameters
        assert_learns(model, new, x)

        model.load_state_dict(baseline.state_dict(), strict=False)
        with torch.no_grad():
            y = outputs[kind] = zoo.shake_gates(model.eval())(x)
            assert (y - expected).abs().max() > 5e-3 * expected.abs().max(), kind
            for change in (copy.copy, nn.SyncBatchNorm.convert_sync_batchnorm, frozen, fold):
                changed = change(copy.deepcopy(model))
                assert_near(changed(x), y, 1e-3, f"{kind} after {change.__name__}")
            excite.verify(changed, x)
        excite.save(model, tmp_path / f"{kind}.safetensors")
        torch.save(model, tmp_path / f"{kind}.pickle")
    torch.save(outputs, tmp_path / "outputs.pt")
    python(f"""
import torch, zoo, excite, parity
torch.set_grad_enabled(False)
for kind, y in torch.load("outputs.pt").items():
    model, x = zoo.build({name!r})
    for loaded in excite.load(kind + ".safetensors", model), torch.load(kind + ".pickle", weights_only=False):
        parity.assert_near(loaded(x), y, 1e-4, kind)
""")
    for file in tmp_path.iterdir():
        file.unlink()


def assert_learns(model, parameters, x):
    optimiser, waiting = torch.optim.Adam(parameters, 1e-3), set(parameters)
    for _ in range(3):
        optimiser.zero_grad()
        y = model.train()(torch.randn(3, *x.shape[1:]))
        (y * torch.randn_like(y)).sum().backward(inputs=parameters)
        waiting -= {p for p in parameters if p.grad.any()}
        optimiser.step()
    assert not waiting, [name for name, p in model.named_parameters() if p in waiting]


@pytest.mark.parametrize("name", zoo.ZOO)
def test_compile_after_the_baseline_and_export(name):
    torch.compiler.reset()
    baseline, x = zoo.build(name)
    with torch.no_grad():
        expected = torch.compile(baseline, backend="eager")(x)
        for kind in KINDS:
            model = copy.deepcopy(baseline)
            plan = excite.plan(model, kind, example=x)
            plan.sites = plan.sites[:2] + plan.sites[2:][-2:]  # every way of hosting, at a fraction of the tracing
            excite.attach(model, plan)
            y = zoo.shake_gates(model, 1.0)(x)
            assert (y - expected).abs().max() > 1e-3 * expected.abs().max(), kind
            assert_near(torch.compile(model, backend="eager", fullgraph=True)(x), y, 2e-4, kind)
            assert_near(torch.export.export(model, (x,)).module()(x), y, 2e-4, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_mask_rcnn_takes_a_training_step(kind):
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    few = {"rpn_post_nms_top_n_test": 8, "rpn_post_nms_top_n_train": 8, "box_detections_per_img": 2}
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    model = MaskRCNN(backbone, 3, min_size=64, max_size=64, box_score_thresh=0, **few).eval()
    images = [torch.rand(3, 64, 64), torch.rand(3, 48, 64)]
    expected = model(images)
    plan = excite.attach(model, kind, example=images)
    assert {site.name.partition(".")[0] for site in plan} >= {"backbone", "roi_heads"}
    torch.testing.assert_close(model(images), expected, rtol=1e-3, atol=1e-3)
    box, label = torch.tensor([[4.0, 4, 40, 40]]), torch.tensor([1])
    targets = [{"boxes": box, "labels": label, "masks": torch.ones(1, *i.shape[1:], dtype=torch.uint8)} for i in images]
    sum(model.train()(images, targets).values()).backward()
    gates = excite.surgery.hosting.installing.attached(model).values()
    assert all(any(p.grad.any() for p in gate.parameters()) for gate in gates)


def test_inductor_trains_an_attached_resnet():
    torch.compiler.reset()
    model = zoo.shake_gates(excite.create_model("resnet8", "cbam", 4, image_size=8, stages=3))
    x = torch.randn(4, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    block, x = (
        zoo.warmed(model, x).train().layer3,
        torch.randn(4, 32, 4, 4).contiguous(memory_format=torch.channels_last),
    )
    other = copy.deepcopy(block)
    for module in (block, torch.compile(other, fullgraph=True)):
        module(x).square().sum().backward()
    for a, b in zip(block.parameters(), other.parameters(), strict=True):
        assert_near(b.grad, a.grad, 1e-3)
    torch.testing.assert_close(other.state_dict(), block.state_dict())
