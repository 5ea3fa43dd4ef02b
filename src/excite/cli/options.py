"""What several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

Data = Annotated[Positional[str], arg(metavar="DATA")]
File = Annotated[Positional[Path], arg(metavar="FILE")]
Images = Annotated[Positional[tuple[Path, ...]], arg(metavar="IMAGE...")]
RunFolder = Annotated[Positional[Path], arg(metavar="RUN", help="The folder of a run, or its model.safetensors.")]


@dataclass(frozen=True, kw_only=True)
class WithGates:
    gates: Path | None = None
    """A Python file that is run first, and names gates of your own with excite.register."""


@dataclass(frozen=True, kw_only=True)
class OnDevice(WithGates):
    device: str | None = None
    """Such as cpu or cuda:1. By default a GPU if there is one."""
