"""Where labelled images come from: a folder, a table, or a data set known by name."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from .._text import printable
from .decode import Frame
from .folders import Item, check_exists, list_folder
from .formats import FIRST_SUFFIXES, suffix_of
from .groups import by_subfolder, numbered
from .reading import Decoded, Glance, decode_all, digest, glance
from .tables import list_table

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
    groups: np.ndarray | None = None  # a number for each image; -1 if it belongs to none
    group_notes: list[str] = field(default_factory=list)

    @property
    def has_files(self) -> bool:
        return isinstance(self.images, list)

    def describe(self, index: int) -> str:
        """The end of an image's path, which says enough and gives nothing away in a report."""
        return printable(Path(*Path(self.images[index]).parts[-3:]).as_posix()) if self.has_files else f"image {index}"

    def glances(self) -> list[Glance]:
        """At about a hundred of the images, and at least one."""
        if not isinstance(self.images, list):
            return [Glance(self.images.shape[1:3], -1)]
        return list(filter(None, map(glance, self.images[:: len(self.images) // 101 + 1]))) or [Glance((32, 32), -1)]

    def decoded(self, indices: np.ndarray, frame: Frame) -> Iterator[Decoded]:
        if isinstance(self.images, list):
            yield from decode_all([self.images[i] for i in indices], frame)
            return
        for start in range(0, len(indices), 1024):
            pixels = self.images[indices[start : start + 1024]]
            digests = np.array([digest(image) for image in pixels], np.int64)
            if pixels.shape[1:3] != frame.shape:
                size = frame.shape[::-1]
                pixels = np.array([Image.fromarray(p).resize(size, Image.Resampling.BICUBIC) for p in pixels])
            yield Decoded(pixels, digests, np.full(len(pixels), -1), {})

    def as_first_read(self) -> "Source":
        """With only the files that Excite 0.1 took, and no groups, for a job that began so."""
        if not isinstance(self.images, list):
            return self
        split_of = {i: split for split, indices in self.splits.items() for i in indices.tolist()}
        items = (Item(split_of[i], self.classes[self.labels[i]], path) for i, path in enumerate(self.images))
        kept = [item for item in items if suffix_of(item.path) in FIRST_SUFFIXES]
        if not kept:
            raise ValueError(f"{self.name} holds no image that --defaults 1 reads")
        return _of_items(self.name, kept, self.notes)


def open_source(data: str) -> Source:
    """`digits`, `cifar10`, `cifar100`, a folder or a table. A folder with one of those names is written `./digits`."""
    if data == "digits":
        return _digits()
    if data in NAMED:
        return _cifar(data)
    path = Path(data).expanduser()
    check_exists(path, NAMED)
    listing = list_folder(path) if path.is_dir() else list_table(path)
    items = sorted(listing.items, key=lambda item: (item.split, item.label))
    groups, notes = by_subfolder(items) if path.is_dir() else (numbered([item.group for item in items]), [])
    source = _of_items(printable(path.resolve().name if path.is_dir() else path.stem), items, listing.notes)
    return replace(source, groups=groups if groups.max() >= 0 else None, group_notes=notes)


def _of_items(name: str, items: list[Item], notes: list[str]) -> Source:
    classes = sorted({item.label for item in items})
    label_of, in_split = {label: i for i, label in enumerate(classes)}, np.array([item.split for item in items])
    splits = {str(split): np.flatnonzero(in_split == split) for split in np.unique(in_split)}
    labels = np.array([label_of[item.label] for item in items])
    return Source(name, classes, labels, splits, [item.path for item in items], notes)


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
