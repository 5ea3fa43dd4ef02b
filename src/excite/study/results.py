"""What `compare` and `judge` return."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._hints import suggest
from ..report.comparison import fragment, write_report
from ..report.plaintext import as_text
from ..training.folder import claim, write_json

RESULTS, REPORT = "results.json", "report.html"


@dataclass(frozen=True)
class Result:
    """One variant of a study. Numbers are in the score's own unit, and None where they cannot be given."""

    name: str
    score: float | None  # the mean over the seeds
    scores: list[float | None]  # by seed
    difference: float | None  # its score less the baseline's
    interval: tuple[float, float] | None  # of the difference. Those of a study hold together with 95% confidence
    verdict: str | None  # "better", "worse" or "no detectable difference"
    detectable: float | None  # the true gain that the study would detect four times in five
    explanation: str  # the verdict, or why there is none


class Study(Mapping[str, Result]):
    """The `Result` of each variant, by its name. It prints as a table. `results` is what `results.json` holds."""

    def __init__(self, results: dict[str, Any]) -> None:
        self.results = results
        self._rows = {row["name"]: row for row in reversed(results["variants"])}

    def __getitem__(self, name: str) -> Result:
        if name not in self._rows:
            raise KeyError(f"the study has no variant {name!r}: {suggest(str(name), list(self))}")
        row = self._rows[name]
        interval = row["interval"] and tuple(row["interval"])
        rest = (row[key] for key in ("verdict", "detectable", "explanation"))
        return Result(name, row["score"], row["scores"], row["difference"], interval, *rest)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(row["name"] for row in self.results["variants"]))

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def use(self) -> str | None:
        """The name of the variant that the study advises."""
        return self.results["use"]

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `results.json` and `report.html`, and return the path of the latter."""
        with claim(Path(folder), self.results["settings"]):
            write_json(Path(folder, RESULTS), self.results)
            write_report(Path(folder, REPORT), self.results)
        return Path(folder, REPORT)

    def __repr__(self) -> str:
        return as_text(self.results)

    def _repr_html_(self) -> str:
        return fragment(self.results)
