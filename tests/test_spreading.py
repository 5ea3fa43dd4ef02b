"""A study's runs in several processes, and the timing of its variants."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import safetensors.torch
import torch
from gpu_cases import coloured_noise
from hypothesis import given
from hypothesis import strategies as st
from pictures import write_folder

from excite.cli import main
from excite.study import costs, spreading
from excite.study.spreading import Demand
from excite.study.workers import Seat, share_out
from excite.training.recipes import SHORT
from excite.training.setup import no_progress
from excite.training.team import Team
from excite.training.variants import Variant

CPU, GIB = torch.device("cpu"), 1 << 30
LONG, BRIEF = Demand(100, 2, 2 * GIB), Demand(0.2, 0.2, GIB)

pytestmark = pytest.mark.skipif(os.name != "posix", reason="processes inherit a file")


def on_cores(demand, runs, cores, memory=64 * GIB, jobs=None, threads=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: cores)
        patch.setattr(spreading, "free_memory", lambda: memory)
        return [place.threads for place in spreading.on_cores(demand, runs, jobs, threads)]


def test_runs_are_spread_only_where_that_is_quicker_and_fits():
    assert on_cores(LONG, 6, 2) == [1, 1]
    assert on_cores(LONG, 3, 2) == [2]  # a core would idle through the third run
    assert on_cores(BRIEF, 6, 2) == [2]
    assert on_cores(LONG, 4, 16) == [4] * 4
    assert on_cores(LONG, 6, 16, memory=5 * GIB) == [8, 8]
    assert on_cores(LONG, 6, 16, memory=5 * GIB, threads=2) == [2, 2]  # as when the study began
    assert on_cores(BRIEF, 6, 4, jobs=2) == [2, 2]


@given(st.integers(1, 200), st.integers(1, 64), st.integers(0, 100), st.none() | st.integers(1, 64))
def test_spreading_never_asks_for_more_than_there_is(runs, cores, memory, threads):
    found = on_cores(LONG, runs, cores, memory * GIB, threads=threads)
    assert 1 <= len(found) <= min(runs, max(1, memory // 2))
    assert len(found) <= sum(found) <= cores


def test_a_gpu_without_room_is_left_out(monkeypatch):
    monkeypatch.setattr(spreading, "free_memory", lambda: 64 * GIB)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: ((1 if gpu.index == 2 else 8) * GIB, 8 * GIB))
    assert [p.device.index for p in spreading.on_gpus(LONG, 12, None, torch.device("cuda:0"))] == [0, 1, 3]
    assert len(spreading.on_gpus(BRIEF, 12, None, torch.device("cuda:0"))) == 1


def refuse(job, device, progress):
    if job == "die":
        os._exit(9)
    raise ValueError(f"no {job}")


@pytest.mark.parametrize(("job", "error", "words"), [("luck", ValueError, "no luck"), ("die", OSError, "--jobs 1")])
def test_a_workers_failure_reaches_the_user_and_ends_the_others(job, error, words):
    before = psutil.Process().children()
    with pytest.raises(error, match=words):
        list(share_out(refuse, [job, job], [Seat(CPU, 1)] * 2, [], no_progress))
    assert psutil.Process().children() == before


def test_a_spread_study_that_is_killed_ends_with_the_same_bits(tmp_path):
    photos = write_folder(tmp_path / "photos")
    study = [
        "compare",
        str(photos),
        "--model",
        "resnet8",
        "--attention",
        "se",
        "--seeds",
        "2",
        "--epochs",
        "30",
        "--out",
    ]
    command = [sys.executable, "-m", "excite", *study, str(tmp_path / "killed"), "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "2"}) as process:
        while process.poll() is None and not list(tmp_path.glob("killed/runs/*/seed1/metrics.jsonl")):
            time.sleep(0.005)
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert (process.returncode, len(workers)) == (-signal.SIGKILL, 2)
    for worker in psutil.wait_procs(workers, timeout=5)[1]:
        assert worker.status() == psutil.STATUS_ZOMBIE  # where nothing reaps orphans

    assert main([*study, str(tmp_path / "killed")]) == 0
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert main([*study, str(tmp_path / "whole")]) == 0
    finally:
        torch.set_num_threads(threads)
    models = [sorted(tmp_path.glob(f"{name}/runs/*/*/model.safetensors")) for name in ("killed", "whole")]
    assert len(models[0]) == 4
    torch.testing.assert_close(*(list(map(safetensors.torch.load_file, files)) for files in models), rtol=0, atol=0)

    results = (tmp_path / "whole/results.json").read_text()
    assert all(row["step_ms"] > 0 < row["inference_ms"] for row in json.loads(results)["variants"])
    assert main([*study, str(tmp_path / "whole")]) == 0
    assert json.loads((tmp_path / "whole/results.json").read_text())["variants"] == json.loads(results)["variants"]


def test_a_change_of_load_between_pairs_is_not_charged_to_a_variant(monkeypatch):
    variants = [Variant("resnet8", kind) for kind in ("none", "se", "cbam", "gct")]
    times = iter([(10, 11), (1, 1.2), (30, 36), (3, 4.2), (10, 13), (1, 1.6)])  # thrice as slow during CBAM's turn

    def race(calls, *_):
        assert [call().numel() for call in calls.values()] in ([1, 1], [10, 10])  # a loss, or one image's logits
        return {who: {"ms": ms} for who, ms in zip(calls, next(times), strict=True)}

    monkeypatch.setattr(costs, "race", race)
    found = costs.measure_costs(coloured_noise(variants, SHORT, 8), variants, 1, Team(CPU), no_progress("", 0))
    assert [tuple(cost.values()) for cost in found.values()] == [(10, 1), (11, 1.2), (12, 1.4), (13, 1.6)]
