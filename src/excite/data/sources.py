"""Where labelled images come from: a folder, or a data set known by name."""

import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from .decode import Decoded, decode_all, digest, short_side
from .folders import check_exists, list_folder, printable

NAMED = ("digits", "cifar10", "cifar100")


@dataclass
class Source:
    """Images that have been listed but not yet decoded."""

    name: str
    classes: list[str]
    labels: np.ndarray
    splits: dict[str, np.ndarray]  # indices for "train", "val" and "test"; or just "all"
    images: list[str] | np.ndarray  # paths, or `[n, side, side, 3]` bytes
    notes: list[str] = field(default_factory=list)
    may_flip: bool = True

    def describe(self, index: int) -> str:
        """The end of an image's path, which says enough and gives nothing away in a report."""
        if isinstance(self.images, list):
            return printable(Path(*Path(self.images[index]).parts[-3:]).as_posix())
        return f"image {index}"

    def typical_side(self) -> int:
        if not isinstance(self.images, list):
            return self.images.shape[1]
        sides = [side for path in self.images[:: len(self.images) // 101 + 1] if (side := short_side(path))]
        return statistics.median_low(sides) if sides else 32

    def decoded(self, indices: np.ndarray, size: int) -> Iterator[Decoded]:
        if isinstance(self.images, list):
            yield from decode_all([self.images[i] for i in indices], size)
            return
        for start in range(0, len(indices), 1024):
            pixels = self.images[indices[start : start + 1024]]
            digests = np.array([digest(image) for image in pixels], np.int64)
            if pixels.shape[1] != size:
                pixels = np.array([Image.fromarray(p).resize((size, size), Image.Resampling.BICUBIC) for p in pixels])
            yield Decoded(pixels, digests, {})


def open_source(data: str) -> Source:
    """`digits`, `cifar10`, `cifar100`, or a folder. A folder with one of those names is written `./digits`."""
    if data == "digits":
        return _digits()
    if data in NAMED:
        return _cifar(data)
    root = Path(data).expanduser()
    check_exists(root, NAMED)
    listing = list_folder(root)
    classes = sorted({name for files in listing.splits.values() for name in files})
    label_of = {name: i for i, name in enumerate(classes)}
    paths: list[str] = []
    labels: list[int] = []
    splits = {}
    for split, files in sorted(listing.splits.items()):
        first = len(paths)
        for name in sorted(files):
            paths += files[name]
            labels += [label_of[name]] * len(files[name])
        splits[split] = np.arange(first, len(paths))
    return Source(printable(root.resolve().name), classes, np.array(labels), splits, paths, listing.notes)


def _digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images * (255 / 16)).round().astype(np.uint8)[..., None].repeat(3, -1)
    return Source("digits", list("0123456789"), digits.target, {"all": np.arange(len(images))}, images, may_flip=False)


def _cifar(name: str) -> Source:
    import torch
    from torchvision import datasets

    root = os.path.join(os.path.dirname(torch.hub.get_dir()), "datasets")

    def read(download: bool) -> list[Any]:
        return [getattr(datasets, name.upper())(root, train=part, download=download) for part in (True, False)]

    try:
        try:
            train, test = read(download=False)  # which checks every file, and needs no right to write
        except RuntimeError:
            os.makedirs(root, exist_ok=True)
            with FileLock(os.path.join(root, f"{name}.lock")):  # under `torchrun`, all processes come here at once
                train, test = read(download=True)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"could not download {name} ({error}): put its archive in {root}, or give a folder") from None
    count = len(train.data)
    splits = {"train": np.arange(count), "test": np.arange(count, count + len(test.data))}
    labels = np.array(train.targets + test.targets)
    return Source(name, list(train.classes), labels, splits, np.concatenate([train.data, test.data]))
