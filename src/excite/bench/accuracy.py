"""Time to accuracy: whole commands, with the first edition of the defaults and with today's."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .timing import Conditions

_COMMANDS = {"train": ["--attention", "none"], "compare": ["--attention", "none", "se", "--seeds", "2"]}


class Timed(NamedTuple):
    epochs: int
    top1: float  # of the plain network
    seconds: float
    precision: str | None = None


def time_to_accuracy(conditions: Conditions, data: str, model: str) -> Iterator[dict[str, Any]]:
    """A row for each command and precision. Today's recipe gets the fewest epochs that score what the first did."""
    shared = [data, "--model", model, "--device", str(conditions.device)]
    epochs = None
    for name, options in _COMMANDS.items():
        command = [name, *shared, *options]
        first = outcome_of([*command, "--defaults", "1"])
        for choice in ([], ["--precision", "float32"]):
            today = _reaching(first, [*command, *choice], epochs)
            epochs = epochs or today.epochs
            yield {
                "name": name,
                "case": f"{model}, {today.precision}",
                "outcomes": {"first": first._asdict(), "today": today._asdict()},
            }
            if today.precision == "float32":
                break


def _reaching(goal: Timed, command: list[str], fewest: int | None) -> Timed:
    """The shortest run that reaches the goal's accuracy or, if none does, one as long as the goal's."""

    def run(epochs: int) -> Timed:
        return outcome_of([*command, "--epochs", str(epochs)])

    found = run(fewest or max(1, goal.epochs // 2))
    if found.top1 < goal.top1:
        while found.top1 < goal.top1 and found.epochs < goal.epochs:
            found = run(found.epochs + 1)
    elif fewest is None:
        while found.epochs > 1 and (shorter := run(found.epochs - 1)).top1 >= goal.top1:
            found = shorter
    return found


def outcome_of(command: list[str]) -> Timed:
    """In a new process and folder, so that starting, decoding and the report all count."""
    with tempfile.TemporaryDirectory() as folder:
        out, started = Path(folder, "out"), time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-P", "-m", "excite", *command, "--out", str(out)], capture_output=True, text=True
        )
        seconds = time.perf_counter() - started
        if done.returncode:
            raise ValueError(done.stderr.strip().rpartition("\n")[2].removeprefix("excite: "))
        settings = json.loads((out / "settings.json").read_bytes())
        if command[0] == "train":
            top1 = json.loads((out / "result.json").read_bytes())["top1"]
        else:
            top1 = json.loads((out / "results.json").read_bytes())["variants"][0]["top1"]
        return Timed(settings["epochs"], top1, round(seconds, 1), settings.get("precision"))
