import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import zoo
from parity import KINDS, assert_near

import excite

COLUMNS = [
    (None, {}),
    ("se", {}),
    ("se", {"bias": False}),
    ("cbam", {}),
    ("cbam", {"bias": False, "norm": False}),
    ("gct", {}),
]
COUNTS = {
    "resnet18": [11_689_512, 11_778_592, 11_776_552, 11_779_392, 11_777_336, 11_701_041],
    "resnet34": [21_797_672, 21_958_868, 21_954_856, 21_960_468, 21_956_424, 21_820_337],
    "resnet50": [25_557_032, 28_088_024, 28_071_976, 28_089_624, 28_073_544, 25_624_625],
    "resnet101": [44_549_160, 49_326_872, 49_292_328, 49_330_172, 49_295_562, 44_695_089],
}


def count(*arguments, **options):
    return sum(p.numel() for p in excite.create_model(*arguments, **options).parameters())


@pytest.mark.parametrize("name", COUNTS)
def test_published_parameter_counts(name):
    assert [count(name, kind, image_size=96, **options) for kind, options in COLUMNS] == COUNTS[name]


def test_other_parameter_counts():
    assert count("resnext50_32x4d", "sk") == 27_479_784
    assert count("resnet50", num_classes=100, image_size=32) == 23_705_252
    assert [count(f"resnet{depth}", num_classes=10) for depth in (20, 56, 110)] == [272_474, 855_770, 1_730_714]


@pytest.mark.parametrize("kind", KINDS)
def test_variants_share_the_backbone_and_the_random_state(kind):
    (plain, state), (gated, other) = [
        (torch.manual_seed(3), excite.create_model("resnet8", attention).state_dict(), torch.get_rng_state())[1:]
        for attention in (None, kind)
    ]
    torch.testing.assert_close({key: gated[key] for key in plain}, plain, rtol=0, atol=0)
    assert torch.equal(state, other)


@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b0", "convnext_atto", "densenet121", "repvgg_a0"])
def test_any_timm_model_at_a_small_size(name):
    model = excite.create_model(name, "cbam", 7, image_size=32)
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 7)
    excite.verify(model, torch.randn(1, 3, 32, 32))


@pytest.mark.parametrize(("name", "words"), [("resnet5o", "did you mean .*resnet50"), ("hf-hub:a/b", "unknown model")])
def test_unknown_names(name, words):
    with pytest.raises(ValueError, match=words):
        excite.create_model(name)


def test_unusual_models_load_from_the_file_alone_in_a_new_process(tmp_path, python):
    x = torch.randn(2, 3, 16, 16)
    models = [
        excite.create_model("resnet8", "cbam", 3, order="parallel", kernel_size=3, placement="shortcut", stages=[1, 3]),
        excite.create_model("resnet8", "sk", 3, kernel_sizes=(3, 5, 7), dilated=False).double(),
        excite.create_model("seresnet18", None, 3, image_size=16),
    ]
    excite.fuse(models[2])
    excite.attach(models[2], "gct", x, sites="layer4", norm="l1")
    models[2].reset_classifier(4)
    for i, model in enumerate(models):
        dtype = next(model.parameters()).dtype
        zoo.shake_gates(model).to(memory_format=torch.channels_last).eval()
        torch.save((x.to(dtype), model(x.to(dtype))), tmp_path / f"{i}.pt")
        excite.save(model, tmp_path / f"{i}.safetensors")
    python("""
import torch, excite
for i in range(3):
    x, y = torch.load(f"{i}.pt")
    torch.testing.assert_close(excite.load(f"{i}.safetensors")(x), y)
""")


def test_a_model_attached_in_parts_and_saved_whole(tmp_path):
    def build():
        return torch.nn.Sequential(torch.nn.Identity(), zoo.Signal()).eval()

    model, x = build(), torch.randn(2, 2, 20)
    excite.attach(model[1], "sk")
    excite.save(zoo.shake_gates(model), tmp_path / "m")
    assert torch.equal(excite.load(tmp_path / "m", build())(x), model(x))
    assert torch.equal(excite.load(tmp_path / "m", model)(x), model(x))


def test_files_that_do_not_fit_are_refused_and_change_nothing(tmp_path):
    model, path = zoo.Signal(), tmp_path / "m.safetensors"
    excite.attach(model, "se")
    excite.save(model, path)
    with pytest.raises(ValueError, match="pass an instance"):
        excite.load(path)
    other = zoo.Signal()
    other.head = torch.nn.Linear(8, 5)
    before = {key: value.clone() for key, value in other.state_dict().items()}
    with pytest.raises(ValueError, match=r"wrong shape, such as head"):
        excite.load(path, other)
    torch.testing.assert_close(other.state_dict(), before)

    for metadata, words in [(None, "not saved by Excite"), ({"excite": json.dumps({"format": 2})}, "format 2")]:
        safetensors.torch.save_file({}, path, metadata)
        with pytest.raises(ValueError, match=words):
            excite.load(path)
    torch.save(model.state_dict(), path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        excite.load(path)


def test_param_groups():
    model = excite.create_model("resnet8", "gct")
    model.fc.weight.requires_grad_(False)
    names = {parameter: name for name, parameter in model.named_parameters()}
    decayed, spared = ({names[p] for p in group["params"]} for group in excite.param_groups(model, 0.1))
    assert {"conv1.weight", "gct_conv1.alpha", "gct_conv1.gamma"} <= decayed
    assert {"bn1.weight", "fc.bias", "gct_conv1.beta"} <= spared
    assert decayed | spared == set(names.values()) - {"fc.weight"}
    groups = excite.param_groups(model, 0.1, decay_all=True)
    assert [group["weight_decay"] for group in groups] == [0.1, 0]
    assert {names[p].rpartition(".")[2] for p in groups[1]["params"]} == {"beta"}


FLOWERS = Path(__file__).parents[2] / "shared" / "data" / "flowers"


@pytest.mark.skipif(not FLOWERS.is_dir(), reason="needs the flower photos, and downloads weights")
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "efficientnet_b0.ra_in1k", "mobilenetv3_small_100.lamb_in1k"])
def test_pretrained_predictions_are_kept(name):
    import timm
    from PIL import Image

    original = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    x = torch.stack([transform(Image.open(path).convert("RGB")) for path in sorted(FLOWERS.glob("*/*.jpg"))[::100]])
    with torch.no_grad():
        expected = original(x)
        for kind in KINDS if name.startswith("resnet") else [None]:
            model = excite.create_model(name, kind, pretrained=True).eval()
            if kind is None:
                excite.fuse(model)
            assert_near(y := model(x), expected, 1e-4)
            assert torch.equal(y.argmax(1), expected.argmax(1))


def test_a_resnets_stem_is_fused_unless_it_is_hooked(passes):
    model, x, seen = excite.create_model("resnet8", image_size=8).double(), torch.randn(4, 3, 8, 8).double(), []
    model.layer1.register_forward_pre_hook(lambda module, args: seen.append((args[0], list(passes))))
    model(x)
    with model.act1.register_forward_hook(lambda module, args, y: -y):
        model(x)
    (fused, launched), (hooked, _) = seen
    assert launched == ["channel_pool", "write", "write_grad", "input_grad"]
    torch.testing.assert_close(fused, model.bn1(model.conv1(x)).relu())
    torch.testing.assert_close(hooked, -fused)
