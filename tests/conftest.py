import os
import subprocess
import sys
from pathlib import Path

import parity
import pytest
import torch
from hypothesis import HealthCheck, settings

import excite
from excite.cli import terminal
from excite.kernels import launch
from excite.tapes import replay

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# The model hub's client passes this to epoll, which takes at most 24 days. It is read when the client is imported.
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 24 * 60 * 60))

if "PYTEST_XDIST_WORKER" in os.environ:  # one worker a core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def step_by_step():
    with parity.step_by_step():
        yield


@pytest.fixture(params=["fused", "step by step", "reference"])
def each_backend(request):
    with parity.step_by_step() if request.param == "step by step" else excite.backend(request.param):
        yield


@pytest.fixture
def each_epoch_logged(monkeypatch):
    monkeypatch.setattr(terminal, "_SILENCE", 0)


@pytest.fixture
def passes(monkeypatch):
    """The names of the passes that are launched on kernels, or recorded for them, from here on."""
    names, run = [], launch.run

    def counted(name, operands, flags):
        if "total" not in flags and name != "dot":  # a tape's sums and products
            names.append(name)
        return run(name, operands, flags)

    monkeypatch.setattr(launch, "run", counted)
    monkeypatch.setattr(replay, "_recordings", {})
    return names


@pytest.fixture
def python(tmp_path):
    """Runs code in a new process that can import the tests' helpers, and returns what it prints."""

    def run(code, **environment):
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": path, **environment}
        done = subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True, capture_output=True, timeout=1500
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return run
