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
class OnDevice:
    device: str | None = None
    """Such as cpu or cuda:1. By default a GPU if there is one."""


def find_images(paths: tuple[Path, ...]) -> list[str]:
    """The files named, and the images at any depth in the folders named."""
    from ..data.folders import check_exists, images_in

    found = []
    for path in paths:
        check_exists(path)
        found += images_in(path) if path.is_dir() else [str(path)]
    if not found:
        raise ValueError(f"found no images in {paths[0]}" if paths else "give one or more images, or folders of them")
    return found
