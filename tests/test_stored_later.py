"""The kinds of stored file that came with 0.2.0, in `format-1/later`. They are never written again.

`gates.pt.xz` has, for each of `GATES` on `Listed`, the whole model, its state dict and its output on `X`; and the same
for `Handwritten` after `fuse`. `folds` is the output of the command in `FOLDS`, without its report,
with the run of `none` as it was after its first epoch, and with what `predict` printed for the other.
`python` is `study_of_small`.
"""

import io
import json
import lzma
import shutil
from pathlib import Path

import pytest
import stored_models
import torch
from parity import assert_near

import excite
from excite.cli import main
from excite.layers import kinds

STORED = Path(__file__).parent / "format-1/later"
GATES = {"se": {"min_hidden": 3}, "cbam": {"kernel_size": 3}, "sk": {}, "gct": {}, "eca": {}}
GATES |= {"timm.coord": {}, "contrast": {}}
FOLDS = "compare photos --model resnet8 --attention none se --image-size 24x32 --seeds 1 --epochs 3".split()
X = torch.arange(2 * 3 * 6 * 6.0).sin().view(2, 3, 6, 6)


@pytest.fixture(scope="module")
def gates():
    return torch.load(io.BytesIO(lzma.decompress((STORED / "gates.pt.xz").read_bytes())), weights_only=False)


@pytest.fixture
def folds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "photos", "photos")  # a study knows its images by their bytes
    return shutil.copytree(STORED / "folds", Path("folds"))


@pytest.mark.parametrize("name", [*GATES, "fused"])
def test_a_pickled_model_gives_its_output(name, gates):
    assert_near(gates[name]["model"](X), gates[name]["output"], 1e-4)


@pytest.mark.parametrize("name", GATES)
def test_a_state_dict_brings_its_gates_back(name, gates, monkeypatch):
    monkeypatch.setattr(kinds, "_registered", {})
    excite.register("contrast", stored_models.Contrast)
    model = excite.load(gates[name]["state"], stored_models.Listed()).eval()
    assert_near(model(X), gates[name]["output"], 1e-4)


def test_a_run_sees_the_whole_picture_as_it_did(folds, capsys):
    assert main(["predict", "folds/runs/resnet8-se/seed0", "photos", "--json"]) == 0
    found = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    stored = [json.loads(line) for line in (folds / "predicted.jsonl").read_text().splitlines()]
    assert [row["probability"] for row in found] == pytest.approx([row["probability"] for row in stored], abs=1e-3)
    assert [row["label"] for row in found] == [row["label"] for row in stored]


def test_a_study_over_folds_goes_on(folds, capsys, each_epoch_logged):
    def runs():
        return [row["runs"][0] for row in json.loads((folds / "results.json").read_text())["variants"]]

    before = runs()
    assert main([*FOLDS, "--out", "folds"]) == 0
    assert capsys.readouterr().err.count(": epoch ") == 2
    assert runs()[1] == before[1]
    losses = ([epoch["loss"] for epoch in run["history"]] for run in (runs()[0], before[0]))
    assert next(losses) == pytest.approx(next(losses), rel=0.01)


def test_a_study_from_python_trains_nothing_again(tmp_path):
    out = shutil.copytree(STORED / "python", tmp_path / "python")
    stored = json.loads((out / "results.json").read_text())["variants"][1]
    study = stored_models.study_of_small(lambda model, seed: pytest.fail("a kept run was trained"), out)
    assert study["se:reduction=2"].difference == pytest.approx(stored["difference"])
    assert stored["difference"] != 0
