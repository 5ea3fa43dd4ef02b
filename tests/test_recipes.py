"""Muon, precision, BatchNorm's final statistics, and the editions of the defaults."""

import copy
import dataclasses
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from gpu_cases import coloured_noise
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import KINDS
from pictures import write_folder
from torch import nn

import excite
from excite.bench import accuracy
from excite.bench.tables import markdown
from excite.bench.timing import Conditions
from excite.cli import main
from excite.data.transforms import Transform
from excite.tapes import replay
from excite.training import precision
from excite.training.loop import Trainer
from excite.training.muon import Muon, orthogonalised
from excite.training.optimisers import make_optimisers, norms_of
from excite.training.recipes import FINETUNE, SHORT, fitted
from excite.training.setup import no_progress
from excite.training.team import Team
from excite.training.variants import Variant

CPU = torch.device("cpu")
TRAIN = ["--model", "resnet8", "--attention", "se", "--epochs", "2"]


def settings_in(folder):
    return json.loads(Path(folder, "settings.json").read_text())


def trainer_for(variant, **changes):
    setup = coloured_noise([variant], dataclasses.replace(SHORT, **changes), 8)
    torch.manual_seed(0)
    return Trainer(setup.build(variant), setup, Transform(setup.preprocessing, CPU), 0, Team(CPU))


@settings(max_examples=25)
@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20))
def test_orthogonalising_changes_only_the_singular_values(count, rows, columns):
    matrices = nn.functional.normalize(torch.randn(count, rows * columns).double()).view(count, rows, columns)
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalised(matrices), left @ values.diag_embed() @ right)


@pytest.mark.parametrize("decay", [None, 0.05])
def test_muon_moves_filters_alike_together_alone_and_in_any_layout(decay):
    together = [nn.Parameter(torch.randn(6, 4, 3, 3).double()) for _ in range(3)]
    alone = [nn.Parameter(w.detach().contiguous(memory_format=torch.channels_last)) for w in together]
    groups = [{"params": params, "momentum": 0.7, "decay": decay} for params in (together, *([w] for w in alone))]
    optimisers = [Muon([group], 0.1, torch.float64) for group in groups]
    for _ in range(3):
        before = [w.detach() * (6**0.5 / w.norm() if decay is None else 1 - 0.1 * decay) for w in together]
        for one, other in zip(together, alone, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(together, alone)
    assert all(((w - old) * w.grad).sum() < 0 for w, old in zip(together, before, strict=True))


def test_muon_takes_only_filters_whose_scale_a_norm_undoes():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.ReLU(), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)
    )
    model.get_classifier = lambda: model[-1]
    sgd, muon = make_optimisers(model, SHORT, torch.zeros(1, 3, 8, 8))
    assert [id(p) for p in muon.param_groups[0]["params"]] == [id(model[0].weight)]
    assert {p for group in sgd.param_groups for p in group["params"]} == set(model.parameters()) - {model[0].weight}


def test_fine_tuning_starts_from_an_even_guess_and_moves_small_weights_less():
    variant = Variant("resnet8", "se")
    setup = coloured_noise([variant], FINETUNE, 8)
    model = setup.build(variant)
    small, large, gate = model.layer1[0].conv1.weight, model.layer1[0].conv2.weight, model.layer1[0].bn2_se.fc2.weight
    nn.init.constant_(small, 0.025)
    nn.init.constant_(large, -0.2)
    trainer = Trainer(model, setup, Transform(setup.preprocessing, CPU), 0, Team(CPU))
    paces = {p: group["pace"] for group in trainer.optimisers[0].param_groups for p in group["params"]}
    assert [paces[p] for p in (small, large, gate, model.fc.weight)] == [0.25, 2, FINETUNE.gate_rate, 10]
    assert not model(torch.randn(2, 3, 8, 8)).any()


def test_fine_tuning_moves_a_network_without_batch_norm_less():
    model = excite.create_model("test_convnext", "cbam", 3, image_size=32)  # whose gates have a BatchNorm
    (optimiser,) = make_optimisers(model, FINETUNE, torch.zeros(1, 3, 32, 32))
    paces = {p: group["pace"] for group in optimiser.param_groups for p in group["params"]}
    assert (paces[model.stem[0].bias], paces[model.head.fc.weight]) == (0.25, 2.5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_run_opens_its_branches_and_leaves_its_gates_at_the_identity(kind):
    plain, gated = (trainer_for(Variant("resnet14", name)).model.eval() for name in ("none", kind))
    assert plain.layer2[1].bn2.weight.tolist() == pytest.approx([6**-0.5] * 32)
    x = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(gated(x), plain(x))


@pytest.mark.parametrize(
    ("attention", "width"), [("se", 32), ("se:reduction=4", 4), ("se:hidden=3", 3), ("se:start=paper", 1)]
)
def test_a_users_options_come_before_the_recipes(attention, width):
    model = Variant.parse("resnet8", attention).styled(SHORT.gates, False).build(10, False, 8)
    assert model.layer1[0].bn2_se.fc1.out_features == width


@pytest.mark.parametrize("kind", KINDS)
def test_weights_from_the_papers_start_keep_their_outputs_in_todays_model(kind, tmp_path):
    stored, today, other = (
        excite.create_model("resnet8", kind, 10, image_size=8, start=start).eval() for start in ("paper", None, None)
    )
    for parameter in stored.parameters():
        nn.init.normal_(parameter, std=0.3)
    today.load_state_dict(stored.state_dict())
    x = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(today(x), stored(x))
    excite.save(stored, tmp_path / "model")
    torch.testing.assert_close(excite.load(tmp_path / "model", other)(x), stored(x))


@pytest.mark.parametrize(("epochs", "pixels"), [(5, 1), (10, 2), (20, 4), (200, 4)])
def test_longer_runs_shift_their_images_further(epochs, pixels):
    assert int(32 * fitted(SHORT, 50_000, epochs=epochs).shift) == pixels


def test_a_short_run_ends_with_the_statistics_of_its_last_weights():
    trainer = trainer_for(Variant("resnet8", "cbam"), epochs=1, batch_size=512)
    trainer.epoch(0, no_progress("", 0))
    x, _ = next(trainer.batches(0))

    def gap():
        with torch.no_grad():
            on_batch = copy.deepcopy(trainer.model).train()(x)
            return (trainer.model.eval()(x) - on_batch).norm() / on_batch.norm()

    assert gap() > 0.3
    momentum = trainer.model.bn1.momentum
    trainer.refresh_statistics()
    assert gap() < 0.1
    assert trainer.model.bn1.momentum == momentum


def test_fresh_statistics_are_plain_means_and_take_no_tape_for_each_batch(monkeypatch):
    trainer = trainer_for(Variant("resnet8", "cbam"))
    trainer.epoch(0, no_progress("", 0))
    model, inputs = trainer.model, [x for x, _ in trainer.batches(trainer.setup.recipe.epochs)]
    monkeypatch.setattr(replay, "_recordings", {})
    trainer.refresh_statistics()
    means = torch.stack([model.conv1(x).mean((0, 2, 3)) for x in inputs])
    torch.testing.assert_close(model.bn1.running_mean, means.mean(0))
    assert model.bn1.num_batches_tracked == 2 * len(inputs) > 2
    assert 0 < len(replay._recordings) <= len(norms_of(model))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16"])
def test_each_precision_is_used_and_learns(name):
    trainer, seen = trainer_for(Variant("resnet8", "se"), epochs=2, precision=name), set()
    trainer.model.conv1.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    first, second = (trainer.epoch(number, no_progress("", 0))["loss"] for number in range(2))
    assert second < 0.8 * first
    assert seen == {getattr(torch, name)}
    seen.clear()
    trainer.rank(trainer.setup.data.test, is_final=True)
    assert seen == {torch.float32}


def test_a_step_that_overflows_float16_is_skipped_and_remembered():
    trainer = trainer_for(Variant("resnet8", "none"), precision="float16")
    trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": 2.0**40})
    before = [p.detach().clone() for p in trainer.model.parameters()]
    trainer.step(*next(trainer.batches(0)), 0)
    torch.testing.assert_close(trainer.model.conv1.weight, before[0], rtol=0, atol=0)
    again = trainer_for(Variant("resnet8", "none"), precision="float16")
    again.restore(trainer.state())
    assert again.scaler.get_scale() == 2.0**39


def test_the_fastest_precision_is_one_that_the_device_really_has(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True})
    assert precision.fastest_precision(CPU) == "float32"
    monkeypatch.setattr(precision, "_cpu_multiplies_bfloat16", lambda: True)
    found = [precision.fastest_precision(CPU, [nn.Conv2d(8, 8, 3, groups=groups)]) for groups in (1, 8)]
    assert found == ["bfloat16", "float32"]
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    assert precision.fastest_precision(torch.device("cuda")) == "float16"
    with pytest.raises(ValueError, match="no bfloat16"):
        precision.check_precision("bfloat16", torch.device("cuda"))


def test_a_job_keeps_its_precision_and_its_edition(tmp_path, capsys):
    train = ["train", str(write_folder(tmp_path / "photos")), *TRAIN, "--out"]
    assert main([*train, str(tmp_path / "half"), "--precision", "float16"]) == 0
    assert main([*train, str(tmp_path / "half")]) == 0
    assert main([*train, str(tmp_path / "half"), "--precision", "float32"]) == 2
    assert "precision float16, not float32" in capsys.readouterr().err
    assert main([*train, str(tmp_path / "half"), "--defaults", "1"]) == 2
    assert "with --defaults 2" in capsys.readouterr().err


def test_a_job_of_the_first_edition_is_found_without_its_folder_being_named(
    tmp_path, monkeypatch, capsys, each_epoch_logged
):
    monkeypatch.chdir(tmp_path)
    stored = Path(__file__).parent / "format-1/study"
    old = {key: value for key, value in settings_in(stored).items() if key != "format"}
    folder = Path("runs", f"digits-compare-{hashlib.sha256(json.dumps(old).encode()).hexdigest()[:6]}")
    shutil.copytree(stored, folder)
    study = ["compare", "digits", "--model", "resnet8", "--attention", "none", "cbam", "--seeds", "1", "--epochs", "2"]
    assert main(study) == 0
    assert capsys.readouterr().err.count(": epoch ") == 1
    assert list(Path("runs").iterdir()) == [folder]
    assert main([*study, "--defaults", "2"]) == 0
    assert sorted(settings_in(each).get("defaults", 1) for each in Path("runs").iterdir()) == [1, 2]


@pytest.mark.parametrize("options", [["--recipe", "classic"], ["--defaults", "1"]])
def test_the_published_gates_stay_within_reach(tmp_path, options):
    assert (
        main(["train", str(write_folder(tmp_path / "photos")), *TRAIN, *options, "--out", str(tmp_path / "run")]) == 0
    )
    gate = excite.load(tmp_path / "run/model.safetensors").layer1[0].bn2_se
    assert (gate.gain, gate.fc1.out_features) == (1, 1)


def test_time_to_accuracy_finds_the_fewest_epochs(monkeypatch):
    def outcome_of(command):
        if "--defaults" in command:
            return accuracy.Timed(10, 0.5 if command[0] == "train" else 2.0, 90.0)
        epochs = int(command[-1])
        return accuracy.Timed(epochs, 0.2 * epochs - 0.05, 10.0 * epochs)

    monkeypatch.setattr(accuracy, "outcome_of", outcome_of)
    rows = list(accuracy.time_to_accuracy(Conditions(CPU, torch.float32), "digits", "resnet8"))
    assert {(row["name"], row["outcomes"]["today"]["epochs"]) for row in rows} == {("train", 3), ("compare", 10)}
    table = markdown({"rows": [{"suite": "accuracy", "allocator": "default", **row} for row in rows]})
    assert "3.00×" in table
    assert "not reached" in table


def test_time_to_accuracy_reads_a_commands_own_result(tmp_path):
    outcome = accuracy.outcome_of(["train", str(write_folder(tmp_path)), "--model", "resnet8"])
    assert (outcome.epochs, outcome.top1) == (10, 1)
