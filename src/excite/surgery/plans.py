"""What `plan`, `attach` and `fuse` return."""

import html
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from .._text import counted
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

    def within(self, host: str) -> "Site":
        """With the names that it has if its host is called `host`."""
        name = joined(host, relative(self.name, self.host))
        conv = joined(host, relative(self.conv, self.host)) if is_within(self.conv, self.host) else host
        return replace(self, name=name, host=host, conv=conv)

    def record(self) -> torch.Tensor:
        """For a state dict: JSON as a tensor of bytes. As integers this small, they survive a cast and an average."""
        site = self.within("")
        fields = {
            name: getattr(site, name) for name in ("name", "position", "kind", "channels", "dims", "conv", "stage")
        }
        try:
            text = json.dumps({"excite": fields | {"options": self.options}})
        except TypeError:
            text = json.dumps({"excite": fields | {"options": None}})
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).int()

    @staticmethod
    def from_record(record: torch.Tensor, host: str) -> "Site | None":
        """None for another module's extra state."""
        content = bytes(record.detach().flatten().float().round().clamp(0, 255).int().tolist())
        if not content.startswith(b'{"excite"'):
            return None
        try:
            return Site(**json.loads(content)["excite"]).within(host)
        except (ValueError, TypeError, AttributeError):
            raise ValueError(f"the record of a gate in {host or 'the model'} is damaged") from None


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

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("site", "position", "kind", "stage", "channels", "parameters")]
        for s in self.sites:
            rows.append(
                (s.name or "(model)", s.position, s.kind, str(s.stage or ""), str(s.channels), f"{s.parameters:,}")
            )
        return rows

    def _remarks(self) -> list[str]:
        lines = [f"{counted(len(self), 'gate')}, {self.parameters:,} new parameters"]
        lines += [f"{counted(self.norms, 'norm')} joined with what follows: see excite.routes"] * bool(self.norms)
        if any(site.dims != 2 and site.position != "in place" for site in self.sites):
            lines.append("a gate pools over all of its input, time too: in a causal network it would see the future")
        return lines + [f"skipped {name or '(model)'}: {reason}" for name, reason in self.skipped]

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, "<<<>>>", widths, strict=True)) for row in rows]
        return "\n".join(lines + self._remarks())

    def _repr_html_(self) -> str:
        tags = itertools.chain(["th"], itertools.repeat("td"))
        rows = (
            "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in row)
            for row, tag in zip(self._rows(), tags, strict=False)
        )
        remarks = "<br>".join(map(html.escape, self._remarks()))
        return f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table><p>{remarks}</p>"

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
