"""An output folder: one writer at a time, and never a mix of two jobs."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from .._atomic import remove_partials, write_atomically
from ..models.files import FORMAT, MODEL, check_format
from .stored import TRAINED_ON

_MANIFEST = "settings.json"
_DIGESTS = {
    "data": "other data",
    "weights": "other weights",
    "network": "another model",
    "groups": "other groups",
    "gate": "other code for its gate",
}
_LOCK = ".excite.lock"
_OURS = (MODEL, TRAINED_ON, "checkpoint.safetensors", "metrics.jsonl", "result.json", "results.json", "report.html")
_OURS_BELOW = "runs/threads.json"


def write_json(path: Path, content: dict[str, Any], indent: int | None = 1) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **content}, indent=indent, allow_nan=False).encode() + b"\n")


def read_json(path: Path, is_whole: Callable[[dict[str, Any]], object] = bool) -> dict[str, Any]:
    """`is_whole` looks at the content. It may raise where a key is missing or of another type."""
    content = None
    with contextlib.suppress(ValueError, RecursionError):
        content = json.loads(path.read_bytes()) if path.is_file() else None
    damaged = ValueError(f"{path} is damaged, or not Excite's: restore or remove it, or write to another folder")
    if not isinstance(content, dict) or "format" not in content:
        raise damaged
    check_format(content, path)
    del content["format"]
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
        if is_whole(content):
            return content
    raise damaged


def stored_settings(folder: Path) -> dict[str, Any] | None:
    if not os.path.lexists(path := folder / _MANIFEST):
        return None
    return read_json(path, lambda found: found["command"] and isinstance(found.get("defaults", 1), int))


@contextlib.contextmanager
def claim(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Lock `folder` for a job with these settings: a new folder, or one where the same job has run before."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"another command is writing to {folder}: wait for it, or write to another folder") from None
    try:
        _check_settings(folder, json.loads(json.dumps(settings)))
        remove_partials(folder, (*_OURS, _MANIFEST))
        yield
    finally:
        lock.release()


def _caller(command: str) -> str:
    return command if "." in command else f"excite {command}"


def _check_settings(folder: Path, settings: dict[str, Any]) -> None:
    if (before := stored_settings(folder)) is None:
        if found := [name for name in (*_OURS, _OURS_BELOW) if os.path.lexists(folder / name)]:
            raise ValueError(f"{folder} already holds a {found[0]} from elsewhere: write to another folder")
        write_json(folder / _MANIFEST, settings)
        return
    if before.get("command") != settings["command"]:
        raise ValueError(f"{folder} holds the output of {_caller(before['command'])}: write to another folder")
    if (edition := before.get("defaults", 1)) != settings.get("defaults", 1):  # and much else differs with it
        raise ValueError(f"{folder} holds a job with --defaults {edition}: write to another folder")
    changes = [
        _DIGESTS.get(key) or f"{key} {before.get(key)}, not {settings.get(key)}"
        for key in settings | before
        if before.get(key) != settings.get(key)
    ]
    if changes:
        raise ValueError(f"{folder} holds a job with {'; '.join(changes)}: write to another folder")
