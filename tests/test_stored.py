"""Files in format 1, which every release must open. They are never written again: a new format gets a new folder.

`study` is the output of the command in `STUDY`, without its report, and with the run of `none` as it was after its
first epoch. `own.safetensors` is `own()` with a gate of each kind, and holds its output on `X`.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import excite
from excite.cli import main

STORED = Path(__file__).parent / "format-1"
STUDY = ["compare", "digits", "--model", "resnet8", "--attention", "none", "cbam", "--seeds", "1", "--epochs", "2"]
X = torch.arange(2 * 3 * 6 * 6.0).sin().view(2, 3, 6, 6)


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


def test_a_study_goes_on(study, capsys):
    before = rows(study)
    assert main([*STUDY, "--out", str(study)]) == 0
    assert capsys.readouterr().err.count(": epoch ") == 1
    after = rows(study)
    assert after[1]["runs"] == before[1]["runs"]
    assert after[0]["runs"][0]["history"][0] == before[0]["runs"][0]["history"][0]
    assert after[0]["top1"] == pytest.approx(before[0]["top1"], abs=0.05)
