"""What the pages share: templates, and plots as inline SVG."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from .._atomic import check_replaceable, write_atomically

INK = "#1d2433"
_MARK = b"max-width: 62rem; color: #1d2433;"  # in the style of every page that any release has written
COLOURS = ("#5b6472", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fb5")
_STYLE = {
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "text.parse_math": False,  # a class may be called "$5"
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a93a3",
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e6e9ee",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def shorten(text: str, length: int = 22) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


@contextlib.contextmanager
def plotting() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def new_plot(height: float = 3.1) -> Any:
    """Axes narrow enough for their text to be read on a phone."""
    return Figure((4.8, height)).add_subplot()


def svg(axes: Any) -> Markup:
    text = io.StringIO()
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])  # matplotlib escapes the text in it


def with_legend(axes: Any) -> Markup:
    axes.grid()
    if names := axes.get_legend_handles_labels()[1]:
        across = max(1, min(5, 52 // (max(map(len, names)) + 5)))
        axes.figure.legend(loc="outside upper center", ncols=across, handlelength=1.2, columnspacing=1.2)
    return svg(axes)


def filled(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template(template).render(values)


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK in file.read(1024)


def render(path: Path, template: str, **values: Any) -> None:
    check_replaceable(path, _is_page)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, filled(template, **values).encode(errors="backslashreplace"))
