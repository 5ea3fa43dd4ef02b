"""`excite.compare` and `excite.judge`."""

import copy
import io
import json
import random

import numpy as np
import pytest
import torch
from examples import ROOT
from hypothesis import example, given
from hypothesis import strategies as st
from test_cli import Page
from test_training import torchrun
from torch import nn

import excite
from excite.report.plaintext import as_text
from excite.study.advice import advise
from excite.study.summary import Design, Entry, Metric, Outcome, summarise

X = torch.randn(4, 3, 8, 8)


def build(width=4):
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 1, 1))


def is_gated(model):
    return any(isinstance(module, excite.layers.Attention) for module in model.modules())


def run(model, seed):
    """One step. Gates lower each of 50 errors by 2, under noise."""
    model(X).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return (
        10 - 2 * is_gated(model) + torch.randn(50, generator=torch.Generator().manual_seed(2 * seed + is_gated(model)))
    )


def compare(run=run, variants=("none", "se"), build=build, **options):
    return excite.compare(build, run, variants, example=X, **{"metric": "error", "higher_is_better": False} | options)


def test_a_verdict_in_the_scores_own_unit_and_direction(tmp_path):
    study = compare(variants=["se", "none", "cbam:kernel_size=3"], metric="<script>", out=tmp_path)
    assert list(study) == ["none", "se", "cbam:kernel_size=3"]
    low, high = study["se"].interval
    assert low < -2 < high < 0
    assert (study["se"].verdict, study["none"].verdict) == ("better", None)
    assert study["se"].difference == pytest.approx(np.mean(study["se"].scores) - study["none"].score)
    assert study.use != "none"
    assert json.loads((tmp_path / "results.json").read_text())["variants"][1]["interval"] == [low, high]
    assert Page(tmp_path / "report.html").is_safe_and_offline()
    assert "<table" in study._repr_html_()
    assert "<script>" not in study._repr_html_()
    assert "sampling of the test set" in " ".join(str(study).split())
    with pytest.raises(KeyError, match="did you mean none"):
        study["non"]


def test_variants_share_their_seeds_weights_and_random_numbers():
    seen = []

    def watch(model, seed):
        seen.append((model[0].weight.sum().item(), random.random(), np.random.rand(), torch.rand(1).item()))
        return run(model, seed)

    compare(watch, seeds=2)
    assert seen[0] == seen[1]
    assert not set(seen[0]) & set(seen[2])


def test_a_second_call_goes_on_where_the_first_stopped(tmp_path):
    calls = []

    def counted(model, seed):
        calls.append(seed)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return run(model, seed)

    with pytest.raises(KeyboardInterrupt):
        compare(counted, out=tmp_path)
    assert compare(counted, out=tmp_path)["se"] == compare()["se"]
    assert calls == [0, 0, 1, 1, 1, 2, 2]
    notes = compare(seeds=4, out=tmp_path).results["notes"]
    assert "6 runs are kept from another version of run" in notes[0]
    assert "was extended" in notes[1]


def constant(value):
    return lambda: build().apply(lambda m: isinstance(m, nn.Conv2d) and nn.init.constant_(m.weight, value))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"metric": "loss"}, "metric error, not loss"),
        ({"higher_is_better": True}, "higher_is_better"),
        ({"build": lambda: build(5)}, "another model"),
        ({"build": constant(0.2)}, "another model"),
        ({"settings": {"rate": 2}}, "1, not 2"),
        ({"groups": [0, 1] * 25}, "other groups"),
    ],
)
def test_a_folder_of_another_study_is_refused(tmp_path, change, words):
    first = {"build": constant(0.1), "settings": {"rate": 1}, "seeds": 1, "out": tmp_path}
    compare(**first)
    with pytest.raises(ValueError, match=words):
        compare(**first | change)


def test_failed_runs_are_reported_and_tried_again(tmp_path):
    def faulty(model, seed):
        kinds = {type(module).__name__ for module in model.modules()}
        return run(model, seed) * {"SE": 1, "GCT": np.nan, "Conv2d": 1}[max(kinds & {"SE", "GCT", "ECA", "Conv2d"})]

    with pytest.warns(UserWarning, match="KeyError"):
        study = compare(faulty, ["none", "se", "gct", "eca"], out=tmp_path)
    assert study["se"].interval == compare()["se"].interval
    assert study["gct"].explanation == "no verdict: gave NaN or infinity in 3 of 3 runs"
    assert study["eca"].explanation == "no verdict: raised KeyError in 3 of 3 runs"
    assert compare(run, ["none", "se", "gct", "eca"], out=tmp_path)["eca"].verdict == "better"


@pytest.mark.parametrize(
    ("result", "error"), [(None, TypeError), ({"dice": 1}, TypeError), (np.ones((3, 2)), ValueError), ([], ValueError)]
)
def test_if_no_run_gives_a_score_it_raises(result, error):
    with pytest.warns(UserWarning, match="seed 0"), pytest.raises(error, match="score"):
        compare(lambda model, seed: result, seeds=1)


def test_a_run_that_never_uses_its_gates_gets_no_verdict():
    with pytest.warns(UserWarning, match="never used the gates"):
        study = compare(lambda model, seed: run(build(), seed))
    assert (study["se"].verdict, study["se"].score) == (None, None)
    assert compare(lambda model, seed: run(copy.deepcopy(model), seed)).results["notes"] == []
    assert "never changed" in compare(lambda model, seed: model(X).flatten()).results["notes"][0]


def test_a_model_that_is_saved_before_it_runs_names_only_the_loader():
    def saving(model, seed):
        torch.save(model, file := io.BytesIO())
        assert b"witness" not in file.getvalue()
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(X), model(X))
        assert not any(module._forward_pre_hooks for module in model.modules())
        return run(model, seed)

    assert compare(saving, seeds=1)["se"].score is not None


def test_mistakes_are_told_before_any_run():
    model = build()
    with pytest.raises(ValueError, match="same weights each time"):
        compare(pytest.fail, build=lambda: model)
    with pytest.raises(ValueError, match="odd"):
        compare(pytest.fail, ["none", "cbam:kernel_size=4"])


def test_under_torchrun_the_processes_share_the_runs(tmp_path):
    script = tmp_path / "study.py"
    script.write_text(f"""
import os, sys, torch
sys.path.insert(0, {str(ROOT / "tests")!r})
import test_study
rank = os.environ["RANK"]
def run(model, seed):
    assert "WORLD_SIZE" not in os.environ and not torch.distributed.is_initialized()
    print("run on", rank, flush=True)
    return test_study.run(model, seed)
print(test_study.compare(run, out={str(tmp_path / "out")!r})["se"].interval, flush=True)
""")
    printed = torchrun([], [str(script)])
    assert (printed.count("run on 0"), printed.count("run on 1")) == (3, 3)
    assert printed.count(str(compare()["se"].interval)) == 2


def test_judge_takes_any_kind_of_scores(tmp_path):
    hits = torch.rand(2, 3, 200) < torch.tensor([0.5, 0.8]).view(2, 1, 1)
    forms = [hits, hits.numpy(), hits.tolist(), [list(each.half()) for each in hits]]
    studies = [excite.judge(dict(zip(("none", "se"), form, strict=True))) for form in forms]
    assert all(study["se"] == studies[0]["se"] for study in studies)
    assert studies[0]["se"].verdict == "better"
    assert "Next step" in Page(studies[0].save(tmp_path)).text
    assert "training noise only" in excite.judge({"a": [1, 2, 3.5], "b": [2, 3, 4]}).results["headline"]


@pytest.mark.parametrize(
    ("scores", "options", "words"),
    [
        ({"a": [1, 2, 3]}, {}, "two or more"),
        ({"a": [1, 2, 3], "b": [1, 2]}, {}, "paired by seed"),
        ({"a": [1, 2], "b": [[1, 2], [3, 4]]}, {}, "one number and 2"),
        ({"a": [[1, 2], [3]], "b": [1, 2]}, {}, "different lengths"),
        ({"a": [[1, 2]], "b": [[1, 2]]}, {"groups": "xyz"}, "3 entries"),
    ],
)
def test_judge_refuses(scores, options, words):
    with pytest.raises(ValueError, match=words):
        excite.judge(scores, **options)


@example("0", "000000\x1f\x1f\x1f\x1f", -5.0)
@given(st.text(min_size=1, max_size=120), st.text(min_size=1, max_size=60), st.floats(-9, 9))
def test_the_table_fits_eighty_columns(name, metric, exponent):
    scores = 10**exponent * np.random.default_rng(0).random((2, 3))
    text = str(excite.judge({f"{name}?": scores[0], name: scores[1]}, metric=metric))
    assert max(map(len, text.split("\n"))) <= 80
    assert "\x1b" not in text


def results_of(*variants, samples=400, own=0.0, noise=0.2):
    """Each variant is a model, an attention, a score and a time."""
    draw, entries = np.random.default_rng(0), []
    for model, attention, score, ms in variants:
        scores = score + draw.normal(0, own, samples) + draw.normal(0, noise, (3, samples))
        scores += score - scores.mean()
        facts = {"attention": attention, "step_ms": ms, "inference_ms": ms / 10, "parameters": 272_474, "flops": 8e7}
        entries.append(Entry(f"{model} {attention}", [Outcome({}, run) for run in scores], model, facts))
    results = summarise(entries, Design(Metric("top-1", is_share=True)))
    return results | advise(results) | {"notes": []}


def test_each_gate_is_judged_against_its_own_model():
    results = results_of(("res", "none", 0.8, 9), ("res", "se", 0.8, 9), ("mob", "none", 0.5, 2), ("mob", "se", 0.6, 2))
    assert [row["verdict"] for row in results["variants"]] == [None, "no detectable difference", None, "better"]
    assert [row["verdict"] for row in results["models"]] == [None, "worse"]
    assert results["use"] == "res none"
    assert max(map(len, as_text(results).splitlines())) <= 80


@pytest.mark.parametrize(("score", "use"), [(0.705, "m se"), (0.8, "m cbam")])
def test_cost_decides_only_where_the_scores_cannot(score, use):
    assert results_of(("m", "none", 0.6, 10), ("m", "se", 0.7, 10), ("m", "cbam", score, 15))["use"] == use


def test_an_undecided_study_says_what_would_decide_it():
    pair = ("m", "none", 0.6, 10), ("m", "se", 0.612, 10)
    by_seeds, by_data = results_of(*pair), results_of(*pair, own=0.2, noise=0.02)
    assert by_seeds["more_seeds"] > 3
    assert "more seeds: about" in by_seeds["advice"][-1]
    assert by_data["more_seeds"] is None
    assert "more data" in by_data["advice"][-1]
