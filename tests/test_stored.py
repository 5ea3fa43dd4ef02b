"""Files in format 1, which every release must open. They are never written again: a new format gets a new folder.

`study` is the output of the command in `STUDY`, without its report, and with the run of `none` as it was after its
first epoch. `own.safetensors` is `own()` with a gate of each kind, and holds its output on `X`. `photos` is the
run of `train --model resnet8 --attention eca --image-size 32 --epochs 12` on `write_oblong_photos`, with
what `predict` printed for them.

`pickles` holds compressed files of `torch.save`. `models` has whole models with every kind of gate and every way of
hosting and fusing, every seventeenth of their outputs on `IMAGES`, and a plan. `yolo-*` are checkpoints that
Ultralytics wrote, with their output added.
"""

import copy
import io
import json
import lzma
import pickle
import pickletools
import shutil
from pathlib import Path

import pytest
import timm
import torch
from parity import KINDS, assert_near
from pictures import write_oblong_photos
from torch import nn

import excite
from excite.cli import main

STORED = Path(__file__).parent / "format-1"
STUDY = ["compare", "digits", "--model", "resnet8", "--attention", "none", "cbam", "--seeds", "1", "--epochs", "2"]
X = torch.arange(2 * 3 * 6 * 6.0).sin().view(2, 3, 6, 6)
IMAGES = torch.arange(2 * 3 * 8 * 8.0).sin().view(2, 3, 8, 8)


def own():
    units = [
        nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for inputs in (3, 4, 4, 4, 4)
    ]
    return nn.Sequential(*units).eval()


@pytest.fixture
def study(tmp_path):
    return shutil.copytree(STORED / "study", tmp_path / "study")


def rows(study):
    return json.loads((study / "results.json").read_text())["variants"]


def test_a_model_of_ones_own():
    model = excite.load(STORED / "own.safetensors", own())
    with excite.record(model) as gates:
        y = model(X)
    assert len(gates) == 5
    torch.testing.assert_close(y, torch.tensor(model.excite_extra["output"]), rtol=1e-4, atol=1e-5)


def test_a_run_scores_what_it_scored(study, capsys):
    assert main(["eval", str(study / "runs/resnet8-cbam/seed0"), "digits", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["top1"] == pytest.approx(rows(study)[1]["top1"], abs=0.003)


def test_a_study_goes_on(study, capsys, each_epoch_logged):
    before = rows(study)
    assert main([*STUDY, "--out", str(study)]) == 0
    assert capsys.readouterr().err.count(": epoch ") == 1
    after = rows(study)
    assert after[1]["runs"] == before[1]["runs"]
    assert after[0]["runs"][0]["history"][0] == before[0]["runs"][0]["history"][0]
    assert after[0]["top1"] == pytest.approx(before[0]["top1"], abs=0.05)


def test_a_run_on_oblong_photos_crops_them_as_it_did(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_oblong_photos(tmp_path / "photos")
    assert main(["predict", str(STORED / "photos"), "photos", "--json"]) == 0
    found = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    stored = [json.loads(line) for line in (STORED / "photos/predicted.jsonl").read_text().splitlines()]
    assert [row["label"] for row in found] == [row["label"] for row in stored]
    assert [row["probability"] for row in found] == pytest.approx([row["probability"] for row in stored], abs=1e-3)


def unpacked(name):
    return lzma.decompress((STORED / "pickles" / f"{name}.pt.xz").read_bytes())


@pytest.fixture(scope="module")
def pickles():
    return torch.load(io.BytesIO(unpacked("models")), weights_only=False)


def test_pickled_models_give_their_outputs(pickles):
    assert len(pickles["models"]) == 61
    for name, model in pickles["models"].items():
        for each in (model, copy.deepcopy(model)):
            with torch.no_grad():
                y = each(IMAGES)
            assert_near(y if "resnet" in name else y.flatten(1)[:, ::17], pickles["outputs"][name], 1e-4, name)
        if name != "resnet none":
            excite.verify(model, IMAGES)


def test_a_pickled_plan_is_carried_out(pickles):
    from stored_models import Listed

    plan = excite.attach(Listed(), pickles["plan"])
    assert [site.name for site in plan] == ["norms.1"]
    assert plan.skipped[-1].reason == "left out"


def test_ultralytics_opens_its_checkpoints(tmp_path, python):
    for kind in KINDS:
        (tmp_path / f"{kind}.pt").write_bytes(unpacked(f"yolo-{kind}"))
    (tmp_path / "settings/Ultralytics").mkdir(parents=True)
    code = f"""
import timm
import torch
from ultralytics import YOLO
x = torch.arange(3 * 32 * 32.0).sin().view(1, 3, 32, 32).abs()
for kind in {list(KINDS)}:
    yolo = YOLO(kind + ".pt")
    torch.testing.assert_close(yolo.model(x)[0], yolo.ckpt["output"], atol=1e-3, rtol=1e-3)
    assert hasattr(yolo.train, "keeps_gates")
    yolo.fuse()
    torch.testing.assert_close(yolo.model(x)[0], yolo.ckpt["output"], atol=1e-3, rtol=1e-3)
"""
    python(code, YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(tmp_path / "settings"))


def test_new_pickles_name_only_the_loader(pickles):
    content = pickle.dumps(pickles, protocol=2)
    names = {name for op, name, _ in pickletools.genops(content) if op.name == "GLOBAL" and name.startswith("excite")}
    assert names == {"excite.pickles restore"}
    again = pickle.loads(content)
    assert again["plan"] == pickles["plan"]
    with torch.no_grad():
        for name, model in pickles["models"].items():
            assert type(again["models"][name]) is type(model)
            assert torch.equal(again["models"][name](IMAGES), model(IMAGES)), name


def test_no_label_of_the_loader_is_lost():
    from excite.pickles import restore

    layers = "SE CBAM ChannelAttention SpatialAttention SKConv SKBranches GCT ECA".split()
    assert [type(restore(label)).__name__ for label in layers] == layers
    assert [type(restore(label)).__name__ for label in ("Site", "Plan", "Architecture")] == [
        "Site",
        "Plan",
        "Architecture",
    ]
    bases = {
        "chain": nn.Sequential,
        "host": nn.Sequential,
        "residual block": timm.models.resnet.BasicBlock,
        "inverted block": timm.models._efficientnet_blocks.InvertedResidual,
        "resnet": timm.models.ResNet,
        "fused gate": timm.layers.SEModule,
    }
    assert all(isinstance(restore(label, base), base) for label, base in bases.items())
    with pytest.raises(ValueError, match="upgrade Excite"):
        restore("a later layer")


class OwnSE(excite.SE):
    pass


def test_a_users_subclass_keeps_its_class():
    assert type(pickle.loads(pickle.dumps(OwnSE(4)))) is OwnSE


def test_a_gate_of_an_old_pickle_can_be_wrapped(pickles):
    model = copy.deepcopy(pickles["models"]["timm basic se"])
    y = model(IMAGES)
    model[1].bn2_se = nn.Sequential(model[1].bn2_se)
    assert_near(model(IMAGES), y, 1e-5)
