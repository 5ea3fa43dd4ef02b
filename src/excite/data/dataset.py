"""A source, decoded and split, ready to train on."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._text import counted
from .copies import equal_pairs, find_copies, joined, sketches
from .decode import Frame
from .depth import FULL_WHITE, white_for
from .reading import raise_faults
from .sources import Source
from .splits import NEVER_HELD_OUT, assign_folds, first_hold_out, report_clashes, report_leaks
from .store import Store


class Splitting(NamedTuple):
    """What a job asks of its split."""

    rotates: bool = False  # hold out another fold for each seed, if the data has no split of its own
    holds_out: bool = True
    known: np.ndarray = np.empty(0, np.int64)  # the digests of images that the first weights were trained on


@dataclass
class Dataset:
    name: str
    classes: list[str]
    store: Store
    frame: Frame
    labels: Tensor
    digests: np.ndarray
    units: np.ndarray  # a number for each image, which those of its group and its copies share
    notes: list[str]
    train: Tensor  # indices
    watched: Tensor  # scored after each epoch, for the curves: the validation set if there are three splits
    test: Tensor
    folds: np.ndarray | None = None  # each image's, if the seeds rotate through them

    @property
    def fold_count(self) -> int:
        return 1 if self.folds is None else int(self.folds.max()) + 1

    def for_seed(self, seed: int) -> "Dataset":
        return self if self.folds is None else self.holding_out(self.folds == seed % self.fold_count)

    def holding_out(self, is_held: np.ndarray) -> "Dataset":
        train, test = (torch.from_numpy(np.flatnonzero(part)) for part in (~is_held, is_held))
        return replace(self, train=train, watched=test, test=test)

    @property
    def fingerprint(self) -> str:
        """Changes with any image, label or split, but not when the folder moves."""
        total = hashlib.sha256(json.dumps(self.classes).encode())
        for part in (self.train, self.watched, self.test):
            total.update(self.digests[part.numpy()].tobytes() + self.labels[part].numpy().tobytes() + b"/")
        return total.hexdigest()[:16]

    @property
    def is_balanced(self) -> bool:
        parts = [self.labels[self.train], self.labels[self.test]] if self.folds is None else [self.labels]
        return all(is_balanced(part) for part in parts if len(part))

    def colour_statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and deviation of each colour, from 0 to 1, on a sample of the training images."""
        sample = self.train[:: len(self.train) * math.prod(self.store.shape) // 2_000_000 + 1]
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


class _Images(NamedTuple):
    store: Store
    frame: Frame
    digests: np.ndarray
    sketched: np.ndarray | None


def _decode(source: Source, frame: Frame, scratch: Path | None, advance: Callable[[int], None]) -> _Images:
    """The frame's white comes from a sample. If another image is brighter, all are decoded again."""
    count, faults, peak = len(source.labels), {}, -1
    store, digests, sketched = Store(count, frame.shape, scratch), [], []
    for chunk in source.decoded(np.arange(count), frame):
        store.append(chunk.pixels)
        digests.append(chunk.digests)
        if frame.whole and source.has_files:
            sketched.append(sketches(chunk.pixels))
        faults.update(chunk.faults)
        peak = max(peak, int(chunk.peaks.max()))
        advance(len(chunk.pixels))
    if frame.whole and white_for(peak) != frame.white:
        del store
        return _decode(source, frame._replace(white=white_for(peak)), scratch, advance)
    raise_faults(faults)
    return _Images(store, frame, np.concatenate(digests), np.concatenate(sketched) if sketched else None)


def load_dataset(
    source: Source, frame: Frame, splitting: Splitting, scratch: Path | None, advance: Callable[[int], None]
) -> Dataset:
    """Decode every image once, so that all faults are named before training and decoding never holds it up."""
    store, frame, digests, sketched = _decode(source, frame, scratch, advance)
    count, labels = len(digests), torch.from_numpy(source.labels).long()
    copies, units = find_copies(digests, sketched, source.labels)
    if source.groups is not None:
        units = joined(count, equal_pairs(units), equal_pairs(source.groups, source.groups >= 0))
    everything, nothing = torch.arange(count), torch.arange(0)
    notes = [*source.notes, *source.group_notes]
    if frame.white != FULL_WHITE:
        notes.append(f"The 16-bit images use {frame.white.bit_length()} bits, so white is {frame.white}.")
    data = Dataset(source.name, source.classes, store, frame, labels, digests, units, notes, everything, *[nothing] * 2)  # type: ignore[arg-type]

    is_known = np.isin(units, units[np.isin(digests, splitting.known)])
    if not splitting.holds_out:
        notes.append(f"Training on all {count:,} images, so none is left to score.")
    elif len(source.splits) > 1:
        data = _as_given(data, source, copies, is_known)
    else:
        data = _split(data, source, splitting.rotates, is_known)
        if twins := count - len(np.unique(copies)):
            notes.append(f"Copies or near copies, which stay with their originals: {counted(twins, 'image')}.")
    if len(data.train) < 2 or (splitting.holds_out and not len(data.test)):
        kind = "different images" if source.groups is None else "groups"
        raise ValueError(f"{source.name} has too few {kind} to train and test on: add more to each class")
    notes += report_clashes(source, copies)
    return data


def _as_given(data: Dataset, source: Source, copies: np.ndarray, is_known: np.ndarray) -> Dataset:
    splits = source.splits
    test = splits["test"] if "test" in splits else splits["val"]
    data.notes += report_leaks(source, copies)
    if known := int(is_known[test].sum()):
        data.notes.append(f"The first weights were trained on {known:,} of the test images, which flatters the scores.")
    train, watched, test = map(torch.from_numpy, (splits["train"], splits.get("val", test), test))  # type: ignore[assignment]
    return replace(data, train=train, watched=watched, test=test)  # type: ignore[arg-type]


def _split(data: Dataset, source: Source, rotates: bool, is_known: np.ndarray) -> Dataset:
    if data.frame.whole:
        folds = assign_folds(source.labels, data.units, data.digests)
    else:
        folds = first_hold_out(source.labels, data.digests)
    together = " Each group stays on one side." * (source.groups is not None)
    if is_known.any():
        fresh = folds[~is_known & (folds != NEVER_HELD_OUT)]
        if not len(fresh):
            raise ValueError(
                "the first weights were trained on all these images: add new ones, or train with --all-data"
            )
        data = data.holding_out(~is_known & (folds == np.bincount(fresh).argmax()))
        data.notes.append(f"The test set is {counted(len(data.test), 'image')} that the first weights have not seen.")
    elif rotates and source.has_files and folds.max() > 0:
        data = replace(data, folds=folds).for_seed(0)
        data.notes.append(f"The seeds take turns to hold out one of {data.fold_count} folds.{together}")
    else:
        data = data.holding_out(folds == 0)
        data.notes.append(f"Held out as the test set: {len(data.test):,} of the {len(folds):,} images.{together}")
    return data
