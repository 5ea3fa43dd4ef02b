"""Text for terminals, CSV files and names. What users wrote stays text."""

import hashlib
import os
import re


def safe(text: str) -> str:
    """A file or class name must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def printable(name: str) -> str:
    """A file name that is not valid UTF-8, with its odd bytes spelled out."""
    return os.fsencode(name).decode(errors="backslashreplace")


def inert(cell: str) -> str:
    """For a CSV file: a spreadsheet would run a cell that starts like a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-]\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula else cell


def digest(description: object, length: int) -> str:
    """Of its `repr`, but for addresses, which differ between processes. Stored names and settings hold these."""
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(description)).encode()).hexdigest()[:length]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
