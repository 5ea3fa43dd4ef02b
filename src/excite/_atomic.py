"""Writing a file without losing one."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash or a full disk, `path` holds either its old content or all of the new."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, names: Collection[str]) -> None:
    """Those that a killed process left while it wrote one of these files."""
    for path in folder.glob(".*.partial"):
        if (match := re.fullmatch(r"\.(.+)\.\d+\.partial", path.name)) and match[1] in names:
            path.unlink()


def check_replaceable(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """Excite replaces only what it wrote itself."""
    if os.path.lexists(path) and not (path.is_file() and is_ours(path)):
        raise ValueError(f"{path} exists, and Excite did not write it: move it, or write elsewhere")
