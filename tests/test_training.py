"""Recipes, fairness, and losing nothing."""

import dataclasses
import errno
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch
from pictures import write_class, write_folder

import excite
from excite.cli import main
from excite.study import images
from excite.training import loop, recipes, run
from excite.training.folder import claim, read_json
from excite.training.variants import Variant

FREE = {"step_ms": 0.0, "inference_ms": 0.0}


@pytest.fixture
def photos(tmp_path):
    return write_folder(tmp_path / "photos", count=14)  # 33 to train on


def train(photos, out, *more):
    return [
        "train",
        str(photos),
        "--model",
        "resnet8",
        "--attention",
        "cbam",
        "--epochs",
        "3",
        "--out",
        str(out),
        *more,
    ]


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def test_the_classic_schedule_scales_with_the_epochs():
    rates = [recipes.CLASSIC.rate(390 * epoch, 390) for epoch in (0, 1, 59, 60, 119, 120, 160, 199)]
    assert rates == pytest.approx([0.1 / 390, 0.1, 0.1, 0.02, 0.02, 0.004, 0.0008, 0.0008])
    short = dataclasses.replace(recipes.CLASSIC, epochs=20)
    assert [short.rate(390 * epoch, 390) for epoch in (5, 6, 12, 16)] == pytest.approx([0.1, 0.02, 0.004, 0.0008])


def test_variants_take_options():
    variant = Variant.parse("m", "SK:kernel_sizes=3+5+7,dilated=false,stages=[1,2],start=identity")
    assert dict(variant.options) == {"kernel_sizes": (3, 5, 7), "dilated": False, "stages": (1, 2), "start": "identity"}
    assert Variant.parse("m", variant.attention) == variant


def test_variants_see_the_same_batches_and_seeds_different_ones(photos, tmp_path, monkeypatch):
    seen, step = {}, loop.Trainer.step

    def watched(self, x, labels, number):
        seen.setdefault(self, [self.model.conv1.weight.clone()]).append(x.clone())
        return step(self, x, labels, number)

    monkeypatch.setattr(loop.Trainer, "step", watched)
    monkeypatch.setattr(images, "measure_costs", lambda setup, variants, *_: dict.fromkeys(variants, FREE))
    arguments = [
        "--model",
        "resnet8",
        "--attention",
        "none",
        "sk",
        "--seeds",
        "2",
        "--epochs",
        "2",
        "--batch-size",
        "8",
    ]
    assert main(["compare", str(photos), *arguments, "--out", str(tmp_path / "out")]) == 0
    plain, gated, other_seed, _ = seen.values()
    assert len(plain) == 1 + 2 * 4
    torch.testing.assert_close(gated, plain, rtol=0, atol=0)
    assert not any(map(torch.equal, plain, other_seed))


@pytest.mark.parametrize(
    ("fault", "recipe", "precision", "status"),
    [
        (KeyboardInterrupt(), "classic", "float32", 130),
        (OSError(errno.ENOSPC, "No space"), "finetune", "float32", 2),
        (KeyboardInterrupt(), "short", "float16", 130),
    ],
)
@pytest.mark.parametrize("at", [3, 5, 8, 10, 11])  # in checkpoints, logs, the model and the result
def test_an_interrupted_run_ends_with_the_same_bits(
    photos, tmp_path, monkeypatch, fault, recipe, precision, status, at
):
    options = ["--recipe", recipe, "--precision", precision, "--batch-size", "8"]
    assert main(train(photos, tmp_path / "whole", *options)) == 0
    writes = iter(range(1, 100))

    def sync(file):
        if next(writes) == at:
            raise fault

    monkeypatch.setattr(os, "fsync", sync)
    assert main(train(photos, tmp_path / "broken", *options)) == status
    assert main(train(photos, tmp_path / "broken", *options)) == 0
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert [json.loads(line)["epoch"] for line in (tmp_path / "broken/metrics.jsonl").read_text().splitlines()] == [
        1,
        2,
        3,
    ]
    assert sorted(os.listdir(tmp_path / "broken")) == sorted(os.listdir(tmp_path / "whole"))


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_a_killed_run_goes_on_from_its_last_epoch(photos, tmp_path, capsys):
    killed, whole = (train(photos, tmp_path / name, "--epochs", "40") for name in ("killed", "whole"))
    with subprocess.Popen([sys.executable, "-m", "excite", *killed], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "killed/metrics.jsonl").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert main(killed) == 0
    assert "epoch 1/40" not in capsys.readouterr().err
    assert main(whole) == 0
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_folder_is_never_mixed_or_shared(photos, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(train(photos, out)) == 0
    before = {path: path.read_bytes() for path in out.iterdir()}

    def refusal(*arguments):
        capsys.readouterr()
        assert main(list(arguments)) == 2
        return capsys.readouterr().err

    assert "seed 0, not 1" in refusal(*train(photos, out, "--seed", "1"))
    assert "output of excite train" in refusal("compare", str(photos), "--attention", "se", "--out", str(out))
    with claim(out, read_json(out / "settings.json")):
        assert "another command" in refusal(*train(photos, out))
    write_class(photos / "a", 15)
    assert "other data" in refusal(*train(photos, out))
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    (out / "settings.json").unlink()
    assert "from elsewhere" in refusal(*train(photos, out))


def test_a_diverged_run_stops_and_says_so(photos, tmp_path, capsys):
    assert main(train(photos, tmp_path / "run", "--learning-rate", "1e30")) == 2
    assert "diverged in epoch" in capsys.readouterr().err
    assert not (tmp_path / "run" / run.MODEL).exists()
    assert main(["compare", *train(photos, tmp_path / "study", "--learning-rate", "1e30")[1:], "--seeds", "3"]) == 0
    assert "diverged in 3 of 3 runs" in (tmp_path / "study/report.html").read_text()


def test_gates_only_leaves_the_pretrained_backbone_alone(photos, tmp_path, monkeypatch):
    import timm

    create, original = timm.create_model, timm.create_model("test_resnet", num_classes=3, zero_init_last=False)

    def offline(name, pretrained, **options):
        model = create(name, **options)
        if pretrained:
            model.load_state_dict({k: v for k, v in original.state_dict().items() if "fc." not in k}, strict=False)
        return model

    monkeypatch.setattr(timm, "create_model", offline)
    options = ["--model", "test_resnet", "--pretrained", "--gates-only", "--image-size", "64"]
    assert main(train(photos, tmp_path / "run", *options)) == 0
    model = excite.load(tmp_path / "run" / run.MODEL)
    for key, value in original.state_dict().items():
        assert key.startswith("fc.") or torch.equal(model.state_dict()[key], value), key
    assert model.layer1[0].bn2_cbam.channel.gain == 2
    assert model.layer1[0].bn2_cbam.channel.fc2.weight.any()
    assert model.excite_extra["preprocessing"]["mean"] == list(original.pretrained_cfg["mean"])


def torchrun(arguments, program=("-m", "excite")):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    loopback = ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launcher, *loopback, *program, *arguments, "--device", "cpu"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_two_processes_train_one_model_and_score_each_image_once(photos, tmp_path, capsys):
    assert torchrun(train(photos, tmp_path / "run", "--batch-size", "8")).count("Run:") == 1
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert main(["eval", str(tmp_path / "run"), str(photos), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["images"], scores["per_class"]) == (9, result["per_class"])
    assert len(result["predictions"]) == 9
    assert result["top1"] > 0.6


def test_two_processes_share_the_runs_of_a_comparison(photos, tmp_path):
    shared, alone = (["compare", *train(photos, tmp_path / name)[1:], "--seeds", "3"] for name in ("shared", "alone"))
    assert torchrun(shared).count("Report:") == 1
    assert main(alone) == 0
    runs = sorted(path.relative_to(tmp_path / "alone") for path in (tmp_path / "alone").glob("runs/*/*"))
    assert len(runs) == 6
    for folder in runs:
        torch.testing.assert_close(
            weights(tmp_path / "shared" / folder), weights(tmp_path / "alone" / folder), atol=1e-3, rtol=1e-3
        )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_the_process_group_is_left_to_abort_at_exit(python):
    code = """
import glob, torch, torch.distributed as dist
from excite.training import team
start = dist.init_process_group
dist.init_process_group = lambda backend, timeout: start(backend, store=dist.HashStore(), rank=0, world_size=1)
def count(): return sum("pt_gloo" in open(path).read() for path in glob.glob("/proc/self/task/*/comm"))
with team.assemble("cpu"):
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
    assert count()
assert not count()
"""
    python(code, WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
