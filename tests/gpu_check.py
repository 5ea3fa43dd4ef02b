"""`make gpu-check`: parity and the benchmark on a GPU, as JSON. It needs torch, Triton and timm, and no test runner."""

import argparse
import functools
import json
import random
import statistics
import sys
import time
from pathlib import Path

import parity
import torch

from excite.bench import layers, networks, trainer
from excite.bench.suites import markdown, run_suites
from excite.bench.timing import Conditions
from excite.ops import use_kernels


def check_huge_map(device):
    """Over 2³¹ elements, where 32-bit offsets would wrap."""
    layer = parity.shake(parity.make_layer("se", 64)).to(device)
    for form in (torch.contiguous_format, torch.channels_last):
        x = torch.empty(33, 64, 1024, 1024, device=device, dtype=torch.bfloat16, memory_format=form).normal_()
        with torch.no_grad():
            parity.assert_near(layer(x)[-1:, :, -8:], layer(x[-1:])[:, :, -8:], 1e-2)


def check_graph_and_compile(device):
    layer = parity.shake(parity.make_layer("cbam", 32)).to(device)
    first, x = (parity.lay_out(t, "last").requires_grad_() for t in torch.randn(2, 8, 32, 12, 12, device=device))
    graphed = torch.cuda.make_graphed_callables(torch.nn.Sequential(layer), (first,))
    expected = (y := layer(x), *torch.autograd.grad(y.square().sum(), x))
    for other in (graphed, torch.compile(layer, fullgraph=True)):
        for a, b in zip((y := other(x), *torch.autograd.grad(y.square().sum(), x)), expected, strict=True):
            parity.assert_near(a, b, 1e-3)


def run_parity(device):
    checks = dict(parity.all_checks(random.Random(1), device, 2))
    checks["CUDA graphs and torch.compile"] = lambda: check_graph_and_compile(device)
    if torch.cuda.mem_get_info(device)[0] > 20e9:
        checks["64-bit offsets"] = lambda: check_huge_map(device)
    if torch.cuda.device_count() > 1:
        checks["second GPU"] = lambda: parity.check(parity.Case("cbam", {}, (4, 20, 5, 7)), "cuda:1")
    failures = {}
    for name, check in checks.items():
        try:
            check()
        except Exception as error:
            failures[name] = repr(error)[:500]
    return {"checks": len(checks), "failures": failures}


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
        elif suite == "networks":
            figures[f"{name} network: time over plain"] = 1 / speed_up(suite, name, "plain")
        else:
            figures |= {
                f"{name}: over {peer}": speed_up(suite, name, peer) for peer in row["times"] if peer != "excite"
            }
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=420, help="start no further timing after this long")
    arguments, started = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA GPU, and PyTorch sees none")
    device = torch.device("cuda", 0)
    if not use_kernels(torch.ones(1, 1, 1, device=device)):
        sys.exit("gpu-check needs a working Triton")

    report = {}

    def write(**parts):
        report.update(parts, seconds=round(time.monotonic() - started))
        arguments.out.write_text(json.dumps(report, indent=1))

    def on_row(results):
        write(**results, figures=targets(results["rows"]))
        if report["seconds"] > arguments.seconds:
            raise TimeoutError

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        write(parity=run_parity(device), complete=False)
    torch.backends.cudnn.benchmark = True
    suites = {
        "passes": layers.passes,
        "networks": lambda c: networks.networks(Conditions(c.device, c.dtype, False, batch=c.batch), ("se", "cbam")),
        "trainer": trainer.trainer,
        "layers": functools.partial(layers.layers, layouts=(True,), names=("se", "gct", "cbam")),
    }
    try:
        run_suites(suites, Conditions(device, torch.bfloat16, batch=128), ["default"], on_row)
        write(complete=True)
    except TimeoutError:
        print("Out of time: the later rows are missing.")
    print(markdown(report), json.dumps(report["parity"], indent=1), sep="\n\n")
    sys.exit(bool(report["parity"]["failures"]))


if __name__ == "__main__":
    main()
