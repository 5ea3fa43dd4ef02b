"""Tables and progress bars. Results go to standard output, and all else to standard error."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any


def safe(text: str) -> str:
    """A file or class name must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def tell(lines: Iterable[str]) -> None:
    for line in lines:
        print(safe(line), file=sys.stderr)


def describe_scores(scores: dict[str, Any], is_balanced: bool) -> str:
    names = {"top1": "top-1", "top5": "top-5"} | ({} if is_balanced else {"balanced_accuracy": "balanced accuracy"})
    listed = ", ".join(f"{name} {scores[key]:.2%}" for key, name in names.items() if scores[key] is not None)
    return f"{listed} on {scores['images']:,} images"


def print_table(columns: dict[str, list[str]], left: tuple[str, ...]) -> None:
    """Never wrapped or cut, whatever the terminal's width, so that it can be pasted."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for name in columns:
        table.add_column(name, justify="left" if name in left else "right")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*map(safe, row))
    Console(width=10_000, markup=False, emoji=False, highlight=False).print(table)


@contextlib.contextmanager
def progress_bars(show: bool = True) -> Iterator[Any]:
    """A `training.setup.Progress`. In a log file, where bars cannot move, it writes a line for each status."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    label, status = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
    bars = Progress(
        label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), status,
        console=console, transient=True, refresh_per_second=2, speed_estimate_period=86_400,
        redirect_stdout=False, disable=not (show and console.is_terminal),
    )  # fmt: skip

    def start(name: str, total: int) -> Any:
        for old in bars.tasks:
            if old.finished:  # it may yet get a last status, so it stays known
                bars.update(old.id, visible=False)
        task = bars.add_task(safe(name), total=total, status="")

        def advance(steps: int = 1, status: str | None = None) -> None:
            bars.advance(task, steps)
            if status is not None:
                bars.update(task, status=status)
                if show and not console.is_terminal:
                    tell([f"{name}: {status}"])

        return advance

    with contextlib.nullcontext() if bars.disable else bars:
        yield start
