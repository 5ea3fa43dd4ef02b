"""Finding the images, classes and splits of a folder."""

import difflib
import os
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._text import counted, printable
from .formats import is_picture, is_unreadable_kind

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "val"
)
_JUNK = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")


class Item(NamedTuple):
    """One labelled image. Items sort into the order of a data set."""

    split: str  # "train", "val" or "test"; or "all"
    label: str
    path: str
    group: tuple[str, ...] = ()  # the subfolders below its class, or what a table says


@dataclass
class Listing:
    items: list[Item] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # files that are no pictures


def check_exists(path: Path, others: tuple[str, ...] = ()) -> None:
    if not path.exists():
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        near = difflib.get_close_matches(path.name, [*others, *(name for name in siblings if name != path.name)], 1)
        hint = f": did you mean {near[0] if near[0] in others else path.with_name(near[0])}?" if near else ""
        raise ValueError(f"{path} {'is a link to nothing' if path.is_symlink() else 'does not exist'}{hint}")


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        kept = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in _JUNK]
    return sorted(kept, key=lambda entry: entry.name)


def _check_link(entry: os.DirEntry[str], top: str | Path) -> None:
    """A link must lead somewhere, and not to a folder around `top`, whose other images would get this label."""
    if not entry.is_symlink():
        return
    if not os.path.exists(entry.path) and not is_picture(entry.path):
        raise ValueError(f"{entry.path} is a link to nothing: mend or remove it")
    place = Path(top).absolute()
    if Path(entry.path).resolve() in (place.parent.resolve() / place.name).parents:
        raise ValueError(f"{entry.path} is a link to a folder that holds it: remove it")


def images_in(folder: str | Path, ignored: list[str] | None = None) -> list[str]:
    """Every picture at any depth, in a fixed order. Other files are added to `ignored`."""
    found, seen, waiting = [], set(), [iter(entries(folder))]
    seen.add(os.path.realpath(folder))
    while waiting:
        if (entry := next(waiting[-1], None)) is None:
            waiting.pop()
            continue
        _check_link(entry, folder)
        if entry.is_dir():
            if (real := os.path.realpath(entry.path)) not in seen:
                seen.add(real)
                waiting.append(iter(entries(entry.path)))
        elif is_picture(entry.path):
            found.append(entry.path)
        elif ignored is not None:
            ignored.append(entry.path)
    if not (unreadable := set(filter(is_unreadable_kind, found))):
        return found
    readable = {os.path.splitext(path)[0] for path in found if path not in unreadable}  # a raw file's JPEG
    return [path for path in found if path not in unreadable or os.path.splitext(path)[0] not in readable]


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """The files named, and the pictures at any depth in the folders named."""
    found, named = [], list(map(Path, paths))
    for path in named:
        check_exists(path)
        found += images_in(path) if path.is_dir() else [str(path)]
    if not found:
        raise ValueError(f"found no images in {named[0]}" if named else "give one or more images, or folders of them")
    return found


def _subfolders(folder: str | Path) -> list[os.DirEntry[str]]:
    for entry in (found := entries(folder)):
        _check_link(entry, entry.path)
    return [entry for entry in found if entry.is_dir()]


def list_folder(root: Path, descend: bool = True) -> Listing:
    """Read `root/<class>/...` or `root/<split>/<class>/...`, looking through a folder that merely wraps those."""
    folders = _subfolders(root)
    named = [entry.name for entry in folders if entry.name.lower() in SPLITS]
    if descend and len(folders) == 1 and not named and _subfolders(folders[0].path):
        return list_folder(Path(folders[0].path))

    listing = Listing()
    others = [entry.name for entry in folders if entry.name not in named]
    if _are_splits(root, named, others):
        for name in named:
            if any(SPLITS[other.lower()] == SPLITS[name.lower()] for other in named if other != name):
                raise ValueError(f"{root} has two folders for the {SPLITS[name.lower()]} split, one being {name}")
            _add_classes(listing, root / name, SPLITS[name.lower()])
        if others:
            listing.notes.append(f"Ignored folders beside the splits: {', '.join(map(printable, others[:5]))}.")
    else:
        _add_classes(listing, root, "all")
    if ignored := listing.ignored:
        example = printable(os.path.relpath(ignored[0], root))
        listing.notes.append(f"Ignored {counted(len(ignored), 'file')} that held no image, such as {example}.")
    if not listing.items:
        hint = "it needs a subfolder of images for each, or give a CSV table of labels."
        raise ValueError(" ".join([f"found no classes in {root}: {hint}", *listing.notes]))
    return listing


def _are_splits(root: Path, named: list[str], others: list[str]) -> bool:
    """A class may be called "train" too."""
    with_folders = [name for name in named if _subfolders(root / name)]
    if len(named) > 1 and with_folders:
        return True
    beside = next((name for name in others if images_in(root / name)), None) if named else None
    if with_folders and beside:
        name = with_folders[0]
        raise ValueError(
            f"{root / name} may be a split, or a class beside {beside}: give {root / name} itself if it holds the "
            "classes, and otherwise rename it or give a CSV table of labels"
        )
    return bool(with_folders) or (len(named) > 1 and not beside)


def _add_classes(listing: Listing, folder: Path, split: str) -> None:
    for entry in _subfolders(folder):
        images, label = images_in(entry.path, listing.ignored), class_name(entry.name)
        for path in images:
            below = path[len(entry.path) + 1 :].split(os.sep)[:-1]
            listing.items.append(Item(split, label, path, tuple(map(class_name, below))))
        if not images:
            listing.notes.append(f"Ignored {printable(folder.name)}/{label}, which holds no images.")
    if loose := sum(not entry.is_dir() and is_picture(entry.path) for entry in entries(folder)):
        listing.notes.append(f"Ignored {counted(loose, 'image')} in {printable(folder.name)} outside any class folder.")


def class_name(text: str) -> str:
    return unicodedata.normalize("NFC", printable(text))  # macOS stores accents apart
