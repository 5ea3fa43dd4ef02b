"""Which images belong together, such as those of one patient, and so must stay on one side of a split."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .._text import counted
from .folders import Item

_ENOUGH = 3  # subfolders in a class. Two are more often kinds of image, such as day and night, than samples


def numbered(keys: Sequence[object]) -> np.ndarray:
    """A number for each group, and -1 where the key is empty."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) if key else -1 for key in keys], np.int64)


def by_subfolder(items: Sequence[Item]) -> tuple[np.ndarray, list[str]]:
    """Each image's group, and notes. A class is grouped at the first depth at which it has enough subfolders.

    A name means the same in every class, as one patient may have images in several.
    """
    folders: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for item in items:
        if item.group:
            folders[item.label].add(item.group)
    depths = {label: depth for label, own in folders.items() if (depth := _depth_with_enough(own))}
    known = {path[: depths[label]] for label in depths for path in folders[label]}
    keys = []
    for item in items:
        starts = (item.group[:depth] for depth in range(len(item.group), 0, -1))
        keys.append(next((start for start in starts if start in known), ()))

    notes = []
    if known:
        example = "/".join(min(known))
        notes.append(f"The {counted(len(known), 'subfolder')} below the classes, such as {example}, count as groups.")
    if few := [label for label, own in folders.items() if label not in depths and len(own) > 1]:
        notes.append(
            f"The class {few[0]} has too few subfolders to keep each on one side of a split. If their images are "
            "alike, as one patient's are, that flatters the scores."
        )
    return numbered(keys), notes


def _depth_with_enough(paths: set[tuple[str, ...]]) -> int | None:
    depths = range(1, max(map(len, paths)) + 1)
    return next((depth for depth in depths if len({path[:depth] for path in paths}) >= _ENOUGH), None)
