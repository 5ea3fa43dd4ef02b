"""Holding images out, and finding copies."""

from collections import defaultdict

import numpy as np

from .sources import Source

HELD_OUT = 0.2


def hold_out(indices: np.ndarray, labels: np.ndarray, digests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Training and test indices: a fifth of each class is held out, and copies of one file stay together.

    Images are taken in the order of their digests, which is random but depends on no seed, file name or machine.
    """
    _, first, group = np.unique(digests[indices], return_index=True, return_inverse=True)
    group_labels = labels[indices][first]
    order = np.argsort(group_labels, kind="stable")
    is_held = np.zeros(len(first), bool)
    for members in np.split(order, np.flatnonzero(np.diff(group_labels[order])) + 1):
        if len(members) > 1:
            is_held[members[: max(1, round(HELD_OUT * len(members)))]] = True
    return indices[~is_held[group]], indices[is_held[group]]


def report_copies(source: Source, splits: dict[str, np.ndarray], digests: np.ndarray) -> list[str]:
    """Notes on identical files in training and in another split, or under two labels."""
    notes = []
    train = splits["train"]
    for name, indices in splits.items():
        if name != "train" and len(leaked := indices[np.isin(digests[indices], digests[train])]):
            twin = train[digests[train] == digests[leaked[0]]][0]
            notes.append(
                f"{len(leaked)} of the {len(indices):,} {name} images are also in the training set, which flatters the "
                f"scores: {source.describe(leaked[0])} is {source.describe(twin)}."
            )
    _, group, counts = np.unique(digests, return_inverse=True, return_counts=True)
    by_label: dict[int, dict[int, int]] = defaultdict(dict)
    for i in np.flatnonzero(counts[group] > 1).tolist():
        by_label[group[i]][source.labels[i]] = i
    if clashes := [list(found.values()) for found in by_label.values() if len(found) > 1]:
        notes.append(
            f"{len(clashes)} image{'s are' if len(clashes) > 1 else ' is'} filed under two labels: "
            f"{source.describe(clashes[0][0])} is {source.describe(clashes[0][1])}."
        )
    return notes
