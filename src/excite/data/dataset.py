"""A source, decoded and split, ready to train on."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .decode import raise_faults
from .sources import Source
from .splits import hold_out, report_copies
from .store import Store


@dataclass
class Dataset:
    name: str
    classes: list[str]
    store: Store
    labels: Tensor
    digests: np.ndarray
    train: Tensor  # indices
    watched: Tensor  # scored after each epoch, for the curves: the validation set if there are three splits
    test: Tensor
    notes: list[str]

    @property
    def fingerprint(self) -> str:
        """Changes with any image, label or split, but not when the folder moves."""
        total = hashlib.sha256(json.dumps(self.classes).encode())
        for part in (self.train, self.watched, self.test):
            total.update(self.digests[part.numpy()].tobytes() + self.labels[part].numpy().tobytes() + b"/")
        return total.hexdigest()[:16]

    @property
    def is_balanced(self) -> bool:
        return is_balanced(self.labels[self.train]) and is_balanced(self.labels[self.test])

    def colour_statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and deviation of each colour, from 0 to 1, on a sample of the training images."""
        sample = self.train[:: len(self.train) * self.store.size**2 // 2_000_000 + 1]
        (images,) = self.store.batches([sample], torch.device("cpu"))
        values = images.numpy().reshape(-1, 3) / 255
        return tuple(values.mean(0).round(3).tolist()), tuple(values.std(0).round(3).clip(0.01).tolist())


def is_balanced(labels: Tensor) -> bool:
    counts = labels.unique(return_counts=True)[1]
    return bool(counts.max() <= 1.5 * counts.min())


def check_trainable(source: Source) -> None:
    """What can be checked before decoding."""
    train = source.splits.get("train", source.splits.get("all"))
    if train is None:
        raise ValueError(f"{source.name} has no training images: add train/<class>/, or give a folder of class folders")
    known = set(source.labels[train].tolist())
    for split, indices in source.splits.items():
        if unknown := sorted(set(source.labels[indices].tolist()) - known):
            names = ", ".join(repr(source.classes[label]) for label in unknown[:10])
            raise ValueError(f"the {split} split has classes that train lacks: {names}. Rename or remove them")
    if len(known) < 2:
        raise ValueError(
            f"{source.name} has one class, {source.classes[0]!r}: it needs a subfolder for each of two or more"
        )


def load_dataset(source: Source, size: int, scratch: Path | None, advance: Callable[[int], None]) -> Dataset:
    """Decode every image once, so that all faults are named before training and decoding never holds it up."""
    count = len(source.labels)
    store, chunks, faults = Store(count, size, scratch), [], {}
    for chunk in source.decoded(np.arange(count), size):
        store.append(chunk.pixels)
        chunks.append(chunk.digests)
        faults.update(chunk.faults)
        advance(len(chunk.pixels))
    raise_faults(faults)
    digests = np.concatenate(chunks)

    splits, notes = dict(source.splits), list(source.notes)
    if len(splits) == 1:
        train, test = hold_out(np.arange(count), source.labels, digests)
        splits = {"train": train, "test": test}
        notes.append(f"A fifth of each class, {len(test):,} images, is held out as the test set.")
    test = splits.get("test", splits.get("val", np.empty(0)))
    if len(splits["train"]) < 2 or not len(test):
        raise ValueError(f"{source.name} has too few different images to train and test on: add more to each class")
    notes += report_copies(source, splits, digests)
    parts = (torch.from_numpy(part) for part in (splits["train"], splits.get("val", test), test))
    labels = torch.from_numpy(source.labels).long()
    return Dataset(source.name, source.classes, store, labels, digests, *parts, notes)  # type: ignore[call-arg, arg-type]
