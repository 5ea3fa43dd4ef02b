"""Finding the files that a table names. Kaggle's give neither the folder nor, often, the suffix."""

import os
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

from .folders import entries
from .formats import is_picture

_MAX_DEPTH = 4  # of folders below the table that are searched


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()  # as Windows and macOS compare names


def _by_name(folder: str, index: dict[str, list[str]], depth: int = 0) -> None:
    """Add the files below `folder`, each under its name with and without the suffix."""
    for entry in entries(folder):
        if not entry.is_dir():
            for name in {entry.name, os.path.splitext(entry.name)[0]}:
                index[_key(name)].append(entry.path)
        elif depth < _MAX_DEPTH:
            _by_name(entry.path, index, depth + 1)


def locate(table: Path, names: list[str], lines: list[int]) -> list[str]:
    """Names are paths from the table's folder, or else the ends of paths below it."""
    names = [name.replace("\\", "/") for name in names]
    direct = [os.path.normpath(table.parent / name) for name in names]
    if all(map(os.path.isfile, direct)):
        return direct
    index: dict[str, list[str]] = defaultdict(list)
    _by_name(str(table.parent), index)
    # For each name, the files that it may mean, by the folder that it would start from.
    meanings = [
        {"": [path]} if os.path.isfile(path) else _meanings(name, index)
        for name, path in zip(names, direct, strict=True)
    ]
    uses = Counter(start for own in meanings for start in own)

    def likelihood(start: str) -> tuple[int, bool, bool]:
        below = os.path.relpath(start or table.parent, table.parent).casefold()
        return uses[start], table.stem.casefold() in below, "train" in below

    likelihoods, found = {start: likelihood(start) for start in uses}, []
    for name, line, own in zip(names, lines, meanings, strict=True):
        if not own:
            missing = sum(not other for other in meanings)
            raise ValueError(f"found no file for {name!r} on line {line}, nor for {missing - 1:,} other rows")
        best = max(likelihoods[start] for start in own)
        first, *others = (path for start, paths in own.items() if likelihoods[start] == best for path in paths)
        if others:
            raise ValueError(f"{name!r} on line {line} may be {first} or {others[0]}: write its whole path")
        found.append(first)
    return found


def _meanings(name: str, index: dict[str, list[str]]) -> dict[str, list[str]]:
    *folders, last = _key(name).removeprefix("./").split("/")
    found = defaultdict(list)
    for path in index.get(last, ()):
        parts = Path(path).parent.parts
        split = len(parts) - len(folders)
        if split >= 0 and list(map(_key, parts[split:])) == folders and is_picture(path):
            found[str(Path(*parts[:split]))].append(path)
    return found
