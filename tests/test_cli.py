"""From a folder of photos to an explained, exported model."""

import html.parser
import json
import math
import shutil

import pytest
import torch
from pictures import write_class, write_folder

import excite
from excite.cli import main, terminal

CLASSES = ["<script>alert(1)<", "=1+1 $x^$ [", "é"]
STUDY = ["--model", "resnet8", "--epochs", "6", "--batch-size", "8", "--learning-rate", "0.05", "--image-size", "16"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    write_folder(root / "photos", CLASSES, size=(90, 70), suffix=".jpg")
    write_class(root / "photos" / CLASSES[0], 25, size=(70, 90))
    assert main(["compare", str(root / "photos"), *STUDY, "--seeds", "1", "--out", str(root / "out")]) == 0
    return root


def run_of(study, kind):
    return str(study / f"out/runs/resnet8-{kind}/seed0")


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data

    def is_safe_and_offline(self):
        return "script" not in self.tags and all(link.startswith(("data:", "#")) for link in self.links)


def test_results_and_report(study):
    results, page = json.loads((study / "out/results.json").read_text()), Page(study / "out/report.html")
    assert [row["name"] for row in results["variants"]] == ["none", "se", "cbam", "sk", "gct"]
    for row in results["variants"]:
        assert row["top1"] > 0.7
        assert row["top5"] is row["verdict"] is None
        assert min(row["parameters"], row["flops"], row["step_ms"]) > 0
    assert page.is_safe_and_offline()
    assert page.tags.count("svg") == 6
    for words in (*CLASSES, results["headline"], "balanced %", "cbam: last spatial gate", "excite compare ./photos"):
        assert words in page.text
    assert str(study) not in page.text


def test_raising_the_seeds_trains_only_the_new_ones_and_says_so(study, tmp_path, capsys, each_epoch_logged):
    shutil.copytree(study / "out", tmp_path / "out")
    more = ["--attention", "se", "none", "none", "--seeds", "3", "--out", str(tmp_path / "out")]
    assert main(["compare", str(study / "photos"), *STUDY, *more]) == 0
    printed = capsys.readouterr()
    assert "seed 0" not in printed.err
    assert printed.err.count("epoch 6/6") == 4
    assert "was extended" in Page(tmp_path / "out/report.html").text
    rows = json.loads((tmp_path / "out/results.json").read_text())["variants"]
    assert [row["name"] for row in rows] == ["none", "se", "none"]
    assert (rows[2]["difference"], rows[2]["verdict"]) == (0, None)
    assert "95% interval" in printed.out


def test_a_log_has_a_line_for_each_run_of_a_study_and_each_epoch_of_a_run(study, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_SILENCE", math.inf)
    job = [str(study / "photos"), "--model", "resnet8", "--attention", "se", "--epochs", "2", "--out"]
    assert main(["compare", *job, str(tmp_path / "study"), "--seeds", "1", "--jobs", "1"]) == 0
    lines = [line for line in capsys.readouterr().err.splitlines() if ", seed 0" in line]
    assert lines == ["runs: 1/2  none, seed 0 finished", "runs: 2/2  se, seed 0 finished"]
    assert main(["train", *job, str(tmp_path / "run")]) == 0
    assert capsys.readouterr().err.count("se, seed 0: epoch ") == 2


def test_several_models_on_the_default_data(tmp_path):
    options = ["--model", "resnet14", "resnet8", "--attention", "se:placement=post", "--seeds", "1", "--epochs", "1"]
    assert main(["compare", *options, "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "results.json").read_text())["variants"]
    assert [row["name"] for row in rows] == ["resnet14 se:placement=post", "resnet8 se:placement=post"]
    assert all(row["top5"] >= row["top1"] for row in rows)


def test_eval_and_predict_agree_with_training(study, capsys):
    run = run_of(study, "cbam")
    result = json.loads((study / run / "result.json").read_text())
    assert main(["eval", run, str(study / "photos"), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert all(scores[key] == result[key] for key in ("top1", "images", "per_class", "balanced_accuracy"))
    assert (
        main(["predict", run, str(study / "photos" / "é"), str(study / "photos" / CLASSES[1] / "0.jpg"), "--json"]) == 0
    )
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["label"] for line in lines] == ["é"] * 10 + [CLASSES[1]]
    assert all(1 / 3 < line["probability"] <= 1 for line in lines)
    assert main(["eval", run, str(study / "photos")]) == 0
    assert CLASSES[1] in capsys.readouterr().out
    page = Page(study / run / "eval.html")
    assert page.is_safe_and_offline()
    assert all(name in page.text for name in CLASSES)


def test_predict_labels_the_good_files_and_names_the_bad(study, tmp_path, capsys):
    write_class(tmp_path, 2)
    (tmp_path / "bad.png").touch()
    assert main(["predict", run_of(study, "se"), str(tmp_path)]) == 2
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 3
    assert "bad.png" in printed.err


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("none", "Grad-CAM"),
        ("se", "Channel gates"),
        ("cbam", "spatial gates"),
        ("sk", "enlarged 2×"),
        ("gct", "cooperation"),
    ],
)
def test_explain(study, tmp_path, kind, words):
    assert main(["explain", run_of(study, kind), str(study / "photos"), "--out", str(tmp_path)]) == 0
    page = Page(tmp_path / "explain.html")
    assert words in page.text
    assert page.is_safe_and_offline()


def test_grad_cam_on_a_frozen_model_with_in_place_relu():
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    x = torch.randn(3, 3, 8, 8)
    model.requires_grad_(False).train()
    maps, logits = excite.grad_cam(model, x)
    expected = torch.einsum("nc,nchw->nhw", model[4].weight[logits.argmax(1)], model[:2](x)).relu()
    torch.testing.assert_close(maps, expected / expected.amax((1, 2), keepdim=True).clamp_min(1e-30))
    with torch.inference_mode():
        assert excite.grad_cam(model.requires_grad_(), x, layer="0")[0].shape == (3, 6, 6)
    assert all(m.training and not m._forward_hooks for m in model.modules())
    assert all(p.grad is None for p in model.parameters())
    assert torch.is_grad_enabled()


def test_explain_from_python_on_a_model_that_is_no_classifier(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3), torch.nn.ReLU(), torch.nn.Conv2d(4, 2, 1))
    excite.attach(model, "cbam")
    explanation = excite.explain(model, torch.randn(2, 1, 9, 9))
    assert (explanation.grad_cam, explanation.spatial["1"].shape) == (None, (2, 7, 7))
    assert Page(explanation.save(tmp_path)).tags.count("img") == 4


@pytest.mark.parametrize("kind", ["se", "cbam", "sk", "gct"])
def test_export_is_one_file_of_standard_operators_with_free_sizes(study, tmp_path, kind):
    import onnx
    import onnxruntime

    assert main(["export", run_of(study, kind), str(tmp_path / "m.onnx")]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    content, x = (tmp_path / "m.onnx").read_bytes(), torch.randn(3, 3, 48, 40)
    assert {node.domain for node in onnx.load_from_string(content).graph.node} == {""}
    assert b"site-packages" not in content
    session = onnxruntime.InferenceSession(content)
    expected = excite.load(run_of(study, kind) + "/model.safetensors")(x)
    torch.testing.assert_close(
        torch.from_numpy(session.run(None, {"image": x.numpy()})[0]), expected, atol=1e-3, rtol=1e-3
    )
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == CLASSES
    assert json.loads(metadata["preprocessing"])["size"] == 16


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("comprae", "did you mean compare"),
        ("compare --epoch 3", "did you mean --epochs"),
        ("compare --epochs many", "many"),
        ("compare --epochs 0", "--epochs must be from 1"),
        ("compare --seeds 0", "--seeds"),
        ("compare --recipe clasic", "classic"),
        ("compare --attention cbma", "did you mean cbam"),
        ("compare --attention se,cbam", "--attention se cbam"),
        ("compare --attention cbam:kernel=3", "kernel_size"),
        ("compare --attention cbam:kernel_size=4", "odd"),
        ("compare --attention none:reduction=4", "no attention"),
        ("compare --model resnet81", "did you mean"),
        ("compare --model resnet20 --pretrained", "no pretrained weights"),
        ("compare --gates-only", "add --pretrained"),
        ("compare --image-size 100000", "4096"),
        ("compare --device tpu9", "--device cpu"),
        ("compare cifar-10", "did you mean cifar10"),
        ("train fotos", "did you mean photos"),
        ("train photos/é", "subfolder"),
        ("train", "DATA"),
        ("eval out photos", "such as out/runs/"),
        ("eval out/runs/resnet8-se/seed0 digits", "does not know the class '0'"),
        ("predict out/results.json photos", "not a safetensors file"),
        ("predict out/runs/resnet8-se/seed0 photos --top 0", "--top"),
        ("train photos --image-size 32y8", "32x128"),
        ("train photos --weights out/results.json --model resnet8", "state_dict"),
        ("train photos --weights out/runs/resnet8-se/seed0 --attention cbam", "only --attention se"),
        ("train photos --weights out/runs/resnet8-se/seed0 --model resnet14", "holds a resnet8"),
        ("train out/report.html", "report.html"),
        ("predict out/runs/resnet8-se/seed0", "one or more images"),
        ("export out/runs/resnet8-se/seed0 model.safetensors", ".onnx"),
        ("bench --shapes 3x3", "32x256x56x56"),
    ],
)
def test_a_mistake_gets_one_line(study, monkeypatch, capsys, command, words):
    monkeypatch.chdir(study)
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not (study / "runs").exists()


def test_help_loads_nothing_heavy(python):
    code = """
import contextlib, sys
from excite.cli import main, terminal
for command in [], ["compare"], ["train"], ["eval"], ["predict"], ["explain"], ["export"], ["bench"]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert not {"torch", "numpy"} & set(sys.modules)
"""
    assert python(code).count("usage:") == 8


def test_bench_writes_every_contestant(tmp_path, capsys):
    path = tmp_path / "bench.json"
    assert main(["bench", "--shapes", "2x16x4x4", "--no-compile", "--allocator", "default", "--out", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert len(rows) == 10
    assert all(set(row["times"]) == {"eager", "excite"} and "floor_ms" in row for row in rows)
    assert "geometric means" in capsys.readouterr().out


def test_bench_times_a_family_in_each_mode_and_precision(tmp_path, capsys, monkeypatch):
    from excite.bench import families

    small = families.Family(lambda: families.timm.create_model("test_resnet"), (2, 3, 32, 32))
    monkeypatch.setattr(families, "fastest_precision", lambda device: "bfloat16")
    monkeypatch.setitem(families.FAMILIES, "small", small)
    path, command = (
        tmp_path / "bench.json",
        "bench --suite families --no-compile --allocator default --families".split(),
    )
    assert main([*command, "small", "--out", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert [list(row["times"]) for row in rows] == [["plain", "no gate", "se", "cbam", "gct"]] * 4
    assert "geometric means" in capsys.readouterr().out
    assert main([*command, "resnet19"]) == 2
