"""Tables and progress bars. Results go to standard output, and all else to standard error."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from .._text import safe

_SILENCE = 60  # seconds, after which a log tells of a part of a step


def tell(lines: Iterable[str]) -> None:
    for line in lines:
        print(safe(line), file=sys.stderr)


def describe_scores(scores: dict[str, Any], is_balanced: bool) -> str:
    names = {"top1": "top-1", "top5": "top-5"} | ({} if is_balanced else {"balanced_accuracy": "balanced accuracy"})
    listed = ", ".join(f"{name} {scores[key]:.2%}" for key, name in names.items() if scores[key] is not None)
    return f"{listed} on {scores['images']:,} images"


@contextlib.contextmanager
def progress_bars(show: bool = True) -> Iterator[Any]:
    """A `training.setup.Progress`.

    In a log file, where bars cannot move, it writes a line for each status of the outermost bar. A bar inside that,
    such as one run's of a study, writes only to break a long silence.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    label, status = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
    bars = Progress(
        label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), status,
        console=console, transient=True, refresh_per_second=2, speed_estimate_period=86_400,
        redirect_stdout=False, disable=not (show and console.is_terminal),
    )  # fmt: skip

    last_line = time.monotonic()

    def log(line: str, is_outermost: bool) -> None:
        nonlocal last_line
        if is_outermost or time.monotonic() - last_line >= _SILENCE:
            last_line = time.monotonic()
            tell([line])

    def start(name: str, total: int) -> Any:
        for old in bars.tasks:
            if old.finished:  # it may yet get a last status, so it stays known
                bars.update(old.id, visible=False)
        is_outermost = all(old.finished for old in bars.tasks)
        task = bars.add_task(safe(name), total=total, status="")

        def advance(steps: int = 1, status: str | None = None) -> None:
            bars.advance(task, steps)
            if status is not None:
                bars.update(task, status=status)
                if show and not console.is_terminal:
                    log(f"{name}: {status}", is_outermost)

        return advance

    with contextlib.nullcontext() if bars.disable else bars:
        yield start
