"""Holding images out, and telling where a given split leaks."""

from collections import Counter, defaultdict

import numpy as np

from .._text import counted
from .sources import Source

FOLDS = 5
NEVER_HELD_OUT = -1


def assign_folds(labels: np.ndarray, units: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Each image's fold. The images of a unit stay together, and each fold gets its share of each class.

    Units of one size are dealt in the order of their digests, which is random but depends on no seed, file name or
    machine. There are five folds, or as many as a usual class has units. The first is the most typical.
    """
    contents: dict[int, Counter[int]] = defaultdict(Counter)
    order = np.lexsort((digests, -np.bincount(units)[units]))
    for unit, label in zip(units[order].tolist(), labels[order].tolist(), strict=True):
        contents[unit][label] += 1
    units_of = Counter(label for content in contents.values() for label in content)
    several = [count for count in units_of.values() if count > 1]
    count = min(FOLDS, int(np.median(several))) if several else 1
    sizes, loads = np.bincount(labels).tolist(), [[0] * (labels.max() + 1) for _ in range(count)]

    fold_of = np.full(units.max() + 1, NEVER_HELD_OUT)
    for unit, content in contents.items():
        if all(units_of[label] > 1 for label in content):  # or nothing of some class would be left to train on
            crowding = [sum(n * load[label] / sizes[label] ** 2 for label, n in content.items()) for load in loads]
            fold_of[unit] = fold = crowding.index(min(crowding))
            for label, n in content.items():
                loads[fold][label] += n
    typical_first = sorted(range(count), key=lambda f: (loads[f].count(0), abs(count * sum(loads[f]) - len(labels))))
    return np.append(np.argsort(typical_first), NEVER_HELD_OUT)[fold_of[units]]


def first_hold_out(labels: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """The one fold of Excite 0.1, which its jobs go on with: a fifth of each class, identical files together."""
    _, first, unit = np.unique(digests, return_index=True, return_inverse=True)
    order = np.argsort(labels[first], kind="stable")
    fold_of = np.full(len(first), NEVER_HELD_OUT)
    for members in np.split(order, np.flatnonzero(np.diff(labels[first][order])) + 1):
        if len(members) > 1:
            fold_of[members[: max(1, round(0.2 * len(members)))]] = 0
    return fold_of[unit]


def report_leaks(source: Source, copies: np.ndarray) -> list[str]:
    """Notes on the copies and groups that a source's own splits separate."""
    notes, train = [], source.splits["train"]
    kinds = [(copies, "have a copy", "is")]
    if source.groups is not None:
        kinds.append((source.groups, "have their group", "is with"))
    for name, indices in source.splits.items():
        for keys, fault, relation in kinds if name != "train" else ():
            if len(leaked := indices[np.isin(keys[indices], keys[train]) & (keys[indices] >= 0)]):
                twin = train[keys[train] == keys[leaked[0]]][0]
                notes.append(
                    f"{len(leaked):,} of the {len(indices):,} {name} images {fault} in the training set, which "
                    f"flatters the scores: {source.describe(leaked[0])} {relation} {source.describe(twin)}."
                )
    return notes


def report_clashes(source: Source, copies: np.ndarray) -> list[str]:
    """A note on copies with different labels."""
    by_label: dict[int, dict[int, int]] = defaultdict(dict)
    for i in np.flatnonzero(np.bincount(copies)[copies] > 1).tolist():
        by_label[copies[i]][source.labels[i]] = i
    if not (clashes := [list(found.values()) for found in by_label.values() if len(found) > 1]):
        return []
    first, second = map(source.describe, clashes[0][:2])
    return [f"Filed under two labels, as copies or near copies: {counted(len(clashes), 'image')}. {first} is {second}."]
