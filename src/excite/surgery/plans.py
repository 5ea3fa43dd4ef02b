"""What `plan`, `attach` and `fuse` return."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..pickles import Restorable, restore

Position = Literal["before", "after", "shortcut", "in place"]


@dataclass
class Site(Restorable):
    """One gate. All names are those of `model.named_modules()`."""

    name: str  # the module that the gate is next to
    position: Position  # "shortcut": on the identity shortcut of that block; "in place": the module is the gate
    kind: str
    channels: int
    dims: int = 2
    options: dict[str, Any] = field(default_factory=dict)  # for the layer's constructor
    host: str = ""  # the module that holds the gate
    conv: str = ""  # the nearest convolution: SK's first branch, and every gate's model for device and dtype
    block: str = ""
    stage: int = 0
    parameters: int = 0


class Skip(NamedTuple):
    name: str
    reason: str

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("Skip", *self)


@dataclass
class Plan(Restorable):
    """Sites in the order in which they run, and what was left out. Edit `sites` before passing it to `attach`."""

    sites: list[Site]
    skipped: list[Skip] = field(default_factory=list)
    example: Any = field(default=None, repr=False, compare=False)  # what `attach` checks the result on
    norms: int = 0  # how many `fuse` has found a kernel for

    def __len__(self) -> int:
        return len(self.sites)

    def __iter__(self) -> Iterator[Site]:
        return iter(self.sites)

    @property
    def parameters(self) -> int:
        """How many parameters the gates add."""
        return sum(site.parameters for site in self.sites)

    def __str__(self) -> str:
        rows = [("site", "position", "kind", "stage", "channels", "parameters")]
        for s in self.sites:
            rows.append(
                (s.name or "(model)", s.position, s.kind, str(s.stage or ""), str(s.channels), f"{s.parameters:,}")
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, "<<<>>>", widths, strict=True)) for row in rows]
        lines.append(f"{len(self)} gate{'s' * (len(self) != 1)}, {self.parameters:,} new parameters")
        lines += [f"{self.norms} norms join what follows them: see excite.routes"] * bool(self.norms)
        return "\n".join([*lines, *(f"skipped {name or '(model)'}: {reason}" for name, reason in self.skipped)])

    __repr__ = __str__


def summarise(skipped: list[Skip]) -> str:
    """The reasons in a line, for an error message."""
    parts = []
    for reason, group in itertools.groupby(sorted(skipped, key=lambda s: s.reason), key=lambda s: s.reason):
        first, *rest = group
        parts.append(f"{first.name or '(model)'}{f' and {len(rest)} more' if rest else ''}: {reason}")
    return "; ".join(parts)


def is_within(name: str, ancestor: str) -> bool:
    """Whether module `name` is `ancestor` or inside it."""
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def relative(name: str, ancestor: str) -> str:
    return name[len(ancestor) :].lstrip(".")


def joined(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child
