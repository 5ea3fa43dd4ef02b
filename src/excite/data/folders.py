"""Finding the images, classes and splits of a folder."""

import difflib
import os
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

SUFFIXES = frozenset(".jpg .jpeg .jpe .jfif .mpo .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm".split())
_UNREADABLE = frozenset(".heic .heif .jxl .dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .psd .svg .dcm".split())
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "val"
)
_JUNK = ("__macosx", "__pycache__", "@eadir", "$recycle.bin")

Files = dict[str, list[str]]  # paths by class name


@dataclass
class Listing:
    splits: dict[str, Files]  # "train", "val" and "test"; or just "all"
    notes: list[str] = field(default_factory=list)


def check_exists(path: Path, others: tuple[str, ...] = ()) -> None:
    if not path.exists():
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        near = difflib.get_close_matches(path.name, [*others, *siblings], 1)
        hint = f": did you mean {near[0] if near[0] in others else path.with_name(near[0])}?" if near else ""
        raise ValueError(f"{path} does not exist{hint}")


def _entries(folder: str | Path) -> list[os.DirEntry]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in _JUNK]
    return sorted(kept, key=lambda entry: entry.name)


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def images_in(folder: str | Path, unread: Counter[str] | None = None, above: frozenset[str] = frozenset()) -> list[str]:
    """Every image at any depth, in a fixed order. Pictures in formats that cannot be read are counted in `unread`."""
    real = os.path.realpath(folder)
    if real in above:  # a link to a folder that holds it
        return []
    found = []
    for entry in _entries(folder):
        if entry.is_dir():
            found += images_in(entry.path, unread, above | {real})
        elif _suffix(entry.name) in SUFFIXES:
            found.append(entry.path)
        elif unread is not None and _suffix(entry.name) in _UNREADABLE:
            unread[_suffix(entry.name)] += 1
    return found


def list_folder(root: Path, descend: bool = True) -> Listing:
    """Read `root/<class>/...` or `root/<split>/<class>/...`, looking through folders that merely wrap those."""
    if not root.is_dir():
        raise ValueError(f"{root} is a file: give a folder with one subfolder of images for each class")
    folders = [entry for entry in _entries(root) if entry.is_dir()]
    named = {entry.name: _SPLITS[entry.name.lower()] for entry in folders if entry.name.lower() in _SPLITS}
    if descend and len(folders) == 1 and not named and any(entry.is_dir() for entry in _entries(folders[0].path)):
        return list_folder(Path(folders[0].path))

    listing = Listing({})
    unread: Counter[str] = Counter()
    # A class may be called "train" too, but then it holds images and no folders.
    if len(named) > 1 or any(entry.is_dir() for name in named for entry in _entries(root / name)):
        for name, split in named.items():
            if split in listing.splits:
                raise ValueError(f"{root} has two folders for the {split} split, one being {name}: keep one")
            if files := _classes(root / name, listing.notes, unread):
                listing.splits[split] = files
        if others := [entry.name for entry in folders if entry.name not in named]:
            listing.notes.append(f"Ignored folders beside the splits: {', '.join(others[:5])}.")
    elif files := _classes(root, listing.notes, unread):
        listing.splits["all"] = files

    if unread:
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in unread.items())
        listing.notes.append(
            f"Ignored pictures in formats that Excite cannot read ({kinds}): convert them to JPEG or PNG."
        )
    if not listing.splits:
        raise ValueError(
            " ".join([f"found no classes in {root}: it needs a subfolder of images for each.", *listing.notes])
        )
    return listing


def _classes(folder: Path, notes: list[str], unread: Counter[str]) -> Files:
    files: Files = {}
    loose = 0
    for entry in _entries(folder):
        if not entry.is_dir():
            loose += _suffix(entry.name) in SUFFIXES
        elif images := images_in(entry.path, unread):
            files.setdefault(class_name(entry.name), []).extend(images)
        else:
            notes.append(f"Ignored {folder.name}/{printable(entry.name)}, which holds no images.")
    if loose:
        notes.append(f"Ignored {loose} image{'s' * (loose > 1)} in {folder.name} outside any class folder.")
    return files


def printable(name: str) -> str:
    """A file name that is not valid UTF-8, with its odd bytes spelled out."""
    return os.fsencode(name).decode(errors="backslashreplace")


def class_name(folder_name: str) -> str:
    return unicodedata.normalize("NFC", printable(folder_name))  # macOS stores accents apart
