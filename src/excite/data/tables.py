"""Labels in a CSV table: a path and a label in each row, and optionally a group and a split."""

import csv
import io
import itertools
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from .._text import counted
from .folders import SPLITS, Item, Listing, class_name
from .formats import SUFFIXES, open_file, suffix_of
from .locating import locate

MAX_TABLE_BYTES = 1 << 30
_TITLE_ROWS = 20  # that may stand above the header

# The headers of each column, the surest first, in lower case and without spaces or punctuation.
_HEADERS = {
    "path": "path filepath imagepath imgpath filename file fname imagefile imagefilename imagename imgname image img "
    "images imageid imgid idcode photo picture id name",
    "label": "label labels class classname classes category target diagnosis dx species breed tag tags classid y",
    "group": "group groupid patientid patient subjectid subject caseid lesionid videoid",
    "split": "split set subset dataset partition isvalid",
}
_SPLIT_VALUES = SPLITS | {"false": "train", "true": "val"}  # the latter under fastai's is_valid
_INVISIBLE = re.compile("[\0\u200b\ufeff]")
_ONE_LABEL = "the command line takes one label an image; for several, train in a loop of your own with excite.compare"


class Row(NamedTuple):
    line: int
    cells: list[str]


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = (Row(reader.line_num, [_INVISIBLE.sub("", cell).strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _key(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def _named_columns(header: list[str]) -> dict[str, int]:
    keys = list(map(_key, header))
    found = {role: next((name for name in names.split() if name in keys), None) for role, names in _HEADERS.items()}
    if repeated := [name for name in found.values() if name and keys.count(name) > 1]:
        raise ValueError(f"it has two columns called {repeated[0]}: remove one")
    return {role: keys.index(name) for role, name in found.items() if name}


def _read(path: Path) -> tuple[Row, list[Row]]:
    """The header and the rows below it. A table of just paths and labels needs no header."""
    with open_file(path) as file:
        content = file.read(MAX_TABLE_BYTES + 1)
    if len(content) > MAX_TABLE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_TABLE_BYTES >> 30} GiB")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save it as CSV UTF-8, or give a folder of class folders") from None

    start = "".join(itertools.islice(io.StringIO(text, newline=""), 2 * _TITLE_ROWS))
    tops = {mark: [row for row in _rows(start, mark) if sum(map(bool, row.cells)) > 1] for mark in ",;\t|"}
    headers = [(row, mark) for mark, rows in tops.items() for row in rows[:_TITLE_ROWS] if _is_header(row)]
    delimiter = headers[0][1] if headers else max(tops, key=lambda mark: len(tops[mark]))
    if not tops[delimiter]:
        raise ValueError("it needs a column of paths and one of labels")
    header = headers[0][0] if headers else tops[delimiter][0]
    rows = [row for row in _rows(text, delimiter) if row.line >= header.line]
    if not headers and suffix_of(header.cells[0]) in SUFFIXES:
        return Row(0, ["path", *[""] * (len(header.cells) - 1)]), rows
    return header, [row for row in rows if row.cells != header.cells]


def _is_header(row: Row) -> bool:
    return {"path", "label"} <= _named_columns(row.cells).keys()


def _names(rows: list[Row], column: int) -> list[str]:
    """In a column of whole numbers, 7.0 is 7: pandas writes them so if one is missing."""
    cells = [class_name(row.cells[column]) for row in rows]
    are_whole = all(re.fullmatch(r"(-?\d+([.,]0+)?)?", cell) for cell in cells)
    return [re.sub(r"[.,]0+$", "", cell) for cell in cells] if are_whole else cells


def _labels(header: Row, columns: dict[str, int], rows: list[Row]) -> list[str]:
    """From the column that is called so, from the only one that is left, or from a column of 0 and 1 for each class."""
    left = [i for i in range(len(header.cells)) if i not in columns.values() and any(row.cells[i] for row in rows)]
    left = [i for i in left if header.cells[i] or not header.line]  # pandas writes its index under no name
    if "label" in columns or len(left) == 1:
        return _names(rows, columns["label"] if "label" in columns else left[0])
    if not left or not all(re.fullmatch(r"[01](\.0+)?", row.cells[i]) for row in rows for i in left):
        raise ValueError(f"none of its columns ({', '.join(header.cells[:10])}) is called label: rename the right one")
    marked = [[class_name(header.cells[i]) for i in left if row.cells[i][0] == "1"] for row in rows]
    for row, names in zip(rows, marked, strict=True):
        if len(names) != 1:
            raise ValueError(f"line {row.line} has {len(names)} labels, but {_ONE_LABEL}")
    return [names[0] for names in marked]


def _check_labels(labels: list[str], rows: list[Row], is_plural: bool) -> None:
    lines = {label: row.line for label, row in zip(reversed(labels), reversed(rows), strict=True) if label}
    spellings = defaultdict(list)
    for label, line in lines.items():
        spellings[" ".join(label.casefold().split())].append(label)
        parts = [part.strip("'\" []") for part in re.split(r"[|;,+]" if re.search(r"[|;,+]", label) else " ", label)]
        # "golden retriever" is one label, and so is "crane, wader". "cat dog" is two beside a "cat" and a "dog".
        known = [part in lines for part in parts]
        if len(parts) > 1 and (all(known) or "|" in label or label[0] == "[" or (is_plural and any(known))):
            raise ValueError(f"line {line} has several labels, {label!r}, but {_ONE_LABEL}")
    for first, *others in spellings.values():
        if others:
            raise ValueError(
                f"{first!r} on line {lines[first]} and {others[0]!r} on line {lines[others[0]]} may be one class or "
                "two: spell them alike, or tell them apart"
            )


def _split(row: Row, column: int | None) -> str:
    if column is None:
        return "all"
    if (value := row.cells[column].lower()) not in _SPLIT_VALUES:
        raise ValueError(f"line {row.line} has the split {row.cells[column]!r}: write train, val or test")
    return _SPLIT_VALUES[value]


def _listing(path: Path) -> Listing:
    header, rows = _read(path)
    width, columns = len(header.cells), {"path": 0} | _named_columns(header.cells)
    if long := next((row for row in rows if any(row.cells[width:])), None):
        raise ValueError(f"line {long.line} has more cells than the header. If they are labels: {_ONE_LABEL}")
    if not rows:
        raise ValueError("it has no row with a label")
    rows = [Row(row.line, (row.cells + [""] * width)[:width]) for row in rows]
    if "split" in columns and _key(header.cells[columns["split"]]) != "split":  # or "dataset" may be where it is from
        columns = {r: i for r, i in columns.items() if r != "split" or rows[0].cells[i].lower() in _SPLIT_VALUES}
    labels = _labels(header, columns, rows)
    _check_labels(labels, rows, "label" in columns and _key(header.cells[columns["label"]]) in ("labels", "tags"))

    listing = Listing()
    if unlabelled := [row.line for row, label in zip(rows, labels, strict=True) if not label]:
        listing.notes.append(
            f"Ignored {counted(len(unlabelled), 'row')} without a label, such as line {unlabelled[0]}."
        )
        rows, labels = list(itertools.compress(rows, labels)), list(filter(None, labels))
    if not rows:
        raise ValueError("it has no row with a label")
    if "group" in columns:
        listing.notes.append(f"The column {header.cells[columns['group']]} gives the groups.")
    files = locate(path, [row.cells[columns["path"]] for row in rows], [row.line for row in rows])
    items: dict[str, tuple[Item, int]] = {}
    groups = _names(rows, columns["group"]) if "group" in columns else [""] * len(rows)
    for row, label, file, group in zip(rows, labels, files, groups, strict=True):
        item = Item(_split(row, columns.get("split")), label, file, (group.casefold(),) * bool(group))
        first, line = items.setdefault(os.path.normpath(file), (item, row.line))
        if first.label != label:
            raise ValueError(f"lines {line} and {row.line} give one image two labels, but {_ONE_LABEL}")
        if first != item._replace(path=first.path):
            raise ValueError(f"lines {line} and {row.line} give one image two splits or groups: remove one")
    listing.items = sorted(item for item, _ in items.values())
    return listing


def list_table(path: Path) -> Listing:
    try:
        return _listing(path)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
