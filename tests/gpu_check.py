"""`make gpu-check`: checks and timings on a GPU, as one JSON file. It needs only torch, Triton and timm."""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import gpu_cases
import parity
import torch

from excite._machine import describe_machine
from excite.bench import launches, layers, networks, trainer
from excite.bench.suites import run_suites
from excite.bench.tables import markdown
from excite.bench.timing import Conditions
from excite.kernels import choice
from excite.ops import use_kernels

DEVICE = torch.device("cuda", 0)
CAPTURE = "a failed capture falls back"


def uncompiled_networks(batch, conditions):
    return networks.networks(dataclasses.replace(conditions, compile=False, batch=batch), ("se", "cbam"))


SUITES = {
    "passes": layers.passes,
    "networks": functools.partial(uncompiled_networks, 128),
    "networks at batch 32": functools.partial(uncompiled_networks, 32),
    "trainer": trainer.trainer,
    "layers": functools.partial(layers.layers, layouts=(True,), names=("se", "gct", "cbam")),
    "launches": launches.launches,
}


@functools.cache
def all_checks():
    checks = dict(gpu_cases.all_checks(DEVICE)) | dict(parity.all_checks(random.Random(1), DEVICE, 2))
    return checks | {CAPTURE: functools.partial(gpu_cases.check_failed_capture, DEVICE)}  # last, lest it spoil others


def run_check(name):
    """Why it failed, if it did. Falling back to plain PyTorch is a failure too."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    choice._reported.clear()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            all_checks()[name]()
    except Exception:
        return traceback.format_exc(-3)[-1500:]
    finally:
        torch.cuda.empty_cache()
    return next((str(warning.message) for warning in caught if "fail on cuda" in str(warning.message)), None)


def run_checks(on_progress):
    """In several processes, as most of the time goes to compiling."""
    workers = max(1, min(os.cpu_count() or 1, 16, torch.cuda.mem_get_info(DEVICE)[0] // (4 << 30)))
    outcome = {"checks": len(all_checks()), "done": 0, "failures": {}}
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        running = {pool.submit(run_check, name): name for name in all_checks()}
        for future in as_completed(running):
            if failure := future.exception() or future.result():
                outcome["failures"][running[future]] = str(failure)
                print(f"FAILED {running[future]}\n{failure}", flush=True)
            outcome["done"] += 1
            on_progress(outcome)


def targets(rows):
    """The figures that the targets in docs/performance.md are about."""

    def speed_up(suite, name, over):
        times = [row["times"] for row in rows if (row["suite"], row["name"]) == (suite, name)]
        return statistics.geometric_mean(t[over]["ms"] / t["excite"]["ms"] for t in times)

    figures = {}
    for row in rows:
        suite, name = row["suite"], row["name"]
        if suite == "passes":
            figures[f"{name}: share of copy bandwidth"] = row["floor_ms"] / row["times"]["excite"]["ms"]
        elif suite.startswith("networks"):
            figures[f"{name} {suite}: time over plain"] = 1 / speed_up(suite, name, "plain")
        else:
            figures |= {
                f"{name}: over {peer}": speed_up(suite, name, peer) for peer in row["times"] if peer != "excite"
            }
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=900, help="start no further timing after this long")
    parser.add_argument("--only", nargs="+", choices=["checks", *SUITES], default=["checks", *SUITES])
    arguments, started = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA GPU, and PyTorch sees none")
    if not use_kernels(torch.ones(1, 1, 1, device=DEVICE)):
        sys.exit("gpu-check needs a working Triton")

    report = {"machine": describe_machine(DEVICE), "complete": False, "parity": {"failures": {}}, "rows": []}

    def write(**parts):
        report.update(parts, seconds=round(time.monotonic() - started))
        arguments.out.write_text(json.dumps(report, indent=1))

    def on_row(results):
        write(**results, figures=targets(results["rows"]))
        if report["seconds"] > arguments.seconds:
            raise TimeoutError

    if "checks" in arguments.only:
        run_checks(lambda outcome: write(parity=outcome))
    torch.backends.cudnn.benchmark = True
    suites = {name: suite for name, suite in SUITES.items() if name in arguments.only}
    try:
        run_suites(suites, Conditions(DEVICE, torch.bfloat16, batch=128), ["default"], on_row)
        write(complete=True)
    except TimeoutError:
        print("Out of time: the later rows are missing.")
    if DEVICE in choice._reported:
        report["parity"]["failures"]["timings"] = "a kernel failed, so some are those of plain PyTorch"
        write()
    print(markdown(report), json.dumps(report["parity"], indent=1), sep="\n\n")
    sys.exit(bool(report["parity"]["failures"]))


if __name__ == "__main__":
    main()
