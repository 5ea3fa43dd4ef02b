"""From one's own weights to an exported model, losing no file on the way."""

import csv
import io
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from examples import python_of
from pictures import saved, scene, write_folder
from PIL import Image, ImageCms
from sklearn.metrics import precision_recall_fscore_support
from test_cli import Page
from test_stored import STORED

import excite
from excite.cli import main
from excite.data import store
from excite.models.files import read_tensors, write_tensors
from excite.training.classifier import Classifier

QUICK = ["--model", "resnet8", "--epochs", "4", "--batch-size", "8", "--learning-rate", "0.05"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    write_folder(root / "photos", ["=a", "b", "c"], 15, size=(160, 40), suffix=".jpg")
    assert main(["train", str(root / "photos"), *QUICK, "--image-size", "8x32", "--out", str(root / "run")]) == 0
    return root


@pytest.fixture
def here(trained, tmp_path, monkeypatch, capsys):
    """Runs a command beside a copy of the photos and the run, and returns what it prints."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "here"))

    def command(line, status=0):
        capsys.readouterr()
        assert main(shlex.split(line)) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return command


AGAIN = f"train photos {' '.join(QUICK)} --image-size 8x32 --out run"


def test_evidence_at_the_end_of_a_strip_is_seen(tmp_path):
    draw = np.random.default_rng(0)
    for i in range(80):
        pixels = draw.integers(0, 100, (8, 64, 3), np.uint8)
        pixels[:, :6, i % 2] += 150
        saved(pixels, tmp_path / f"strips/{i % 2}/{i}.png")
    assert main(["train", str(tmp_path / "strips"), *QUICK, "--out", str(tmp_path / "run")]) == 0
    assert json.loads((tmp_path / "run/result.json").read_text())["top1"] == 1
    assert excite.load(tmp_path / "run").excite_extra["preprocessing"]["size"] == [8, 64]


def test_a_study_scores_every_image_and_its_commands_run(here):
    printed = here("compare photos --model resnet8 --attention se --epochs 1 --image-size 8 --out study")
    results = json.loads(Path("study/results.json").read_text())
    assert (results["seeds"], results["data"]["test"]) == (5, 45)
    held_out = [set(np.load(f"study/runs/resnet8-se/seed{seed}/trained-on.npy")) for seed in range(5)]
    assert (len(set.union(*held_out)), set.intersection(*held_out)) == (45, set())
    *lines, train, export = printed.splitlines()
    assert max(len(line) for line in lines if not line.startswith("  excite")) <= 80
    assert train.strip() in Page(Path("study/report.html")).text
    here(train.strip().removeprefix("excite"))
    here(export.strip().removeprefix("excite"))
    assert len(np.load("study-final/trained-on.npy")) == 45


def test_eval_by_class_and_its_mistakes(here):
    for i in range(6):  # wrongly labelled, and new to the model
        Image.open(f"photos/b/{i}.jpg").rotate(180).save(f"photos/c/wrong{i}.jpg")
    shutil.copytree("photos", "given/test")
    scores = json.loads(here("eval run given --json --out page"))["classes"]
    predicted = excite.predict("run", "given")
    expected = precision_recall_fscore_support(
        [Path(p.path).parent.name for p in predicted], [p.label for p in predicted], average=None
    )
    for key, values in zip(("precision", "recall", "f1", "images"), expected, strict=True):
        assert [row[key] for row in scores.values()] == pytest.approx(values)
    page = Page(Path("page/eval.html"))
    assert page.tags.count("img") == sum(Path(p.path).parent.name != p.label for p in predicted) >= 6
    assert "wrong0.jpg" in page.text


def test_predict_as_csv_and_from_python(here):
    rows = list(csv.DictReader(io.StringIO(here("predict run photos --csv --top 2"))))
    model = excite.load("run").train()
    found = excite.predict(model, [Path("photos")], top=9)
    assert model.training
    assert [row["label"] for row in rows] == [p.label.replace("=", "'=") for p in found]
    assert [float(row["probability_2"]) for row in rows] == pytest.approx(
        [[*p.top.values()][1] for p in found], abs=1e-5
    )
    assert sum(found[0].top.values()) == pytest.approx(1)


@pytest.mark.parametrize("run", ["run", STORED / "photos"])
def test_the_manuals_preprocessing_is_predicts(here, run):
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[0x0112] = 6
    paths = [saved(scene(0, (900, 700)), Path("one.jpg")), saved(scene(1, (333, 700)), Path("new/a.jpg"), exif=exif)]
    paths += [saved(scene(2, (640, 333)).convert(mode), Path(f"new/{mode}.png")) for mode in ("P", "L", "RGBA")]
    paths += [saved(scene(3), Path("new/profile.jpg"), icc_profile=profile)]
    paths += [saved(np.asarray(scene(4))[..., 0].astype(np.uint16) * 200, Path("new/deep.png"))]
    here(f"export {run} model.onnx")
    exec(python_of("docs/shipping.md"), scope := {})
    classifier = Classifier.of_run(Path(run), torch.device("cpu"))
    for path in paths:
        ((_, chunk),) = classifier.decoded([str(path)])
        x = scope["prepare"](path)
        torch.testing.assert_close(torch.from_numpy(x), next(classifier.inputs(chunk.pixels)), atol=1e-4, rtol=0)
        assert (
            scope["classes"][scope["session"].run(None, {"image": x})[0].argmax()] == excite.predict(run, path)[0].label
        )


def test_int8(here):
    import onnx

    header, whole, small = (line.split() for line in here("export run m.onnx --int8 photos").splitlines()[3:6])
    assert (header[1], whole[:2], small[:2]) == ("top-1", ["m.onnx", "100.00%"], ["m.int8.onnx", "100.00%"])
    assert os.path.getsize("m.int8.onnx") < 0.6 * os.path.getsize("m.onnx")
    assert onnx.load("m.int8.onnx").metadata_props == onnx.load("m.onnx").metadata_props
    here("export run m.int8.onnx")  # its own files it may replace


def test_a_run_trains_on_and_is_scored_only_on_what_it_has_not_seen(here):
    here("train photos --weights run --epochs 1 --learning-rate 1e-9 --out more")
    before, after = excite.load("run"), excite.load("more")
    torch.testing.assert_close(dict(after.named_parameters()), dict(before.named_parameters()))
    assert after.excite_extra == before.excite_extra
    write_folder(Path("photos"), ["=a", "b", "c"], 25, size=(160, 40), suffix=".jpg")  # ten more of each
    here("train photos --weights run --epochs 1 --out grown")
    scored = json.loads(Path("grown/result.json").read_text())["images"]
    assert json.loads(here("eval grown photos --json"))["images"] == scored > 0
    here("train photos --weights grown --epochs 1 --all-data --out all")
    assert "trained on all these images" in here("train photos --weights all --out again", 2)


def test_other_classes_get_another_head(here):
    write_folder(Path("other"), "xyz")
    here("train other --weights run/model.safetensors --epochs 1 --learning-rate 1e-9 --out new")
    model = excite.load("new")
    assert model.excite_extra["classes"] == list("xyz")
    assert model.fc.weight.abs().max() < 1e-6
    torch.testing.assert_close(model.conv1.weight, excite.load("run").conv1.weight)


@pytest.mark.parametrize("form", ["plain.pt", "lightning.ckpt", "plain.safetensors"])
def test_a_plain_checkpoint(here, form):
    state = timm.create_model("test_resnet", num_classes=7).state_dict()
    content = {"epoch": 3, "state_dict": {f"model.{k}": v for k, v in state.items()}} if "ckpt" in form else state
    (safetensors.torch.save_file if "safe" in form else torch.save)(content, form)
    assert "add --model" in here(f"train photos --weights {form}", 2)
    assert "is no resnet8" in here(f"train photos --weights {form} --model resnet8", 2)
    options = "--model test_resnet --attention se --image-size 32 --epochs 1 --learning-rate 1e-9"
    here(f"train photos --weights {form} {options} --out new")
    torch.testing.assert_close(excite.load("new").layer1[0].conv1.weight, state["layer1.0.conv1.weight"])


def test_create_model_passes_timms_arguments_on_and_keeps_them(tmp_path):
    model = excite.create_model("test_resnet", "se", 3, reduction=2, drop_rate=0.25, global_pool="max").eval()
    excite.save(model, tmp_path / "model")
    loaded, x = excite.load(tmp_path / "model"), torch.randn(2, 3, 32, 32)
    assert (loaded.drop_rate, loaded.global_pool.pool_type) == (0.25, "max")
    torch.testing.assert_close(loaded(x), model(x))
    with pytest.raises(ValueError, match="se has no option 'reductoin', nor has test_resnet"):
        excite.create_model("test_resnet", "se", reductoin=2)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_new_head_has_no_stale_names(here, classes):
    model = excite.load("run")
    excite.save(model, "same.safetensors")
    assert excite.load("same.safetensors").excite_extra == model.excite_extra
    model.reset_classifier(classes)
    excite.save(model, "new.safetensors")
    assert list(excite.load("new.safetensors").excite_extra) == ["preprocessing"]
    assert "no names for its classes" in here("predict new.safetensors photos", 2)
    model.excite_extra["classes"] = list("xyz")[:classes]
    assert excite.predict(model, "photos")[0].label in "xyz"


@pytest.mark.parametrize(
    ("name", "command", "status"),
    [
        *((name, f"train photos {' '.join(QUICK)} --out mine", 2) for name in ("trained-on.npy", "settings.json")),
        *((name, f"train photos {' '.join(QUICK)} --out mine", 0) for name in (".x.partial", ".x.12.partial", ".lock")),
        ("report.html", "compare photos --out mine", 2),
        ("explain.html", "explain run photos --out mine", 2),
        ("eval.html", "eval run photos --out mine", 2),
        ("m.onnx", "export run mine/m.onnx", 2),
        ("m.int8.onnx", "export run mine/m.onnx --int8 photos", 2),
        ("b.json", "bench --out mine/b.json", 2),
    ],
)
def test_no_file_of_the_users_is_lost(here, name, command, status):
    Path("mine").mkdir()
    Path("mine", name).write_text('{"mine": 1}')
    printed = here(command, status)
    assert Path("mine", name).read_text() == '{"mine": 1}'
    assert not status or name in printed


@pytest.mark.parametrize("kept", [None, 0, 5000])
def test_a_finished_run_without_its_model_is_trained_again(here, kept):
    whole = Path("run/model.safetensors").read_bytes()
    os.remove("run/model.safetensors") if kept is None else os.truncate("run/model.safetensors", kept)
    here(AGAIN)
    assert Path("run/model.safetensors").read_bytes() == whole


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 1}', b'{"format": 1, "status": 3}', b"\xff" * 99])
@pytest.mark.parametrize("name", ["result.json", "settings.json", "trained-on.npy"])
def test_a_damaged_file_gets_one_line(here, name, content):
    Path("run", name).write_bytes(content)
    _, message = here("eval run photos" if "npy" in name else AGAIN, 2).split("excite: ")  # after any notes on the data
    (line,) = message.splitlines()
    assert f"{name} is damaged" in line


@pytest.mark.parametrize(
    "damage",
    [
        lambda header: header["architecture"].update(in_channels=10**9),
        lambda header: header["architecture"].update(name="vit_gigantic_patch14_224"),
        lambda header: header["architecture"].update(options={"checkpoint_path": "x"}),
        lambda header: header["architecture"].update(num_classes="3"),
        lambda header: header["sites"][0]["options"].update(hidden=10**10),
        lambda header: header["extra"]["preprocessing"].update(std=[0, 1, 1]),
        lambda header: header["extra"]["preprocessing"].update(resize=10**6),
        lambda header: header["extra"]["preprocessing"].pop("size"),
        lambda header: header["extra"].update(classes=["one"]),
    ],
)
def test_a_damaged_description_gets_one_line(here, damage):
    state, header = read_tensors("run/model.safetensors")
    damage(header)
    write_tensors("run/model.safetensors", state, header)
    assert len(here("predict run photos", 2).splitlines()) == 1


@pytest.mark.skipif(os.name != "posix", reason="makes a named pipe")
def test_a_full_disk_no_memory_a_pipe_and_control_characters(here, monkeypatch):
    os.mkfifo("pipe.jpg")
    assert "not a regular file" in here("predict run pipe.jpg", 2)
    assert "not a regular file" in here("predict pipe.jpg photos", 2)
    write_folder(Path("odd"), ["\x1b[2Jx\ny"])
    assert "\\x1b[2Jx\\ny" in here("train odd", 2)
    with monkeypatch.context() as patch:
        patch.setattr(Classifier, "logits", lambda *_: torch.empty(1 << 50))
        assert "ran out of memory" in here("predict run photos", 2)
    if os.path.exists("/dev/full"):
        monkeypatch.setattr(store.tempfile, "TemporaryFile", lambda **_: open("/dev/full", "wb", 0))  # noqa: SIM115
        assert f"{Path.cwd()}: No space left" in here("train photos --out new", 2)
