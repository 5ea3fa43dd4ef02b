"""An output folder: one writer at a time, and never a mix of two jobs."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from .._atomic import write_atomically
from ..models.files import FORMAT, check_format

_MANIFEST = "settings.json"
_OURS = ("model.safetensors", "checkpoint.safetensors", "metrics.jsonl", "result.json", "results.json", "report.html")


def write_json(path: Path, content: dict[str, Any], indent: int | None = 1) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **content}, indent=indent, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}): restore it, or choose another --out") from None
    check_format(content, path)
    del content["format"]
    return content


def stored_settings(folder: Path) -> dict[str, Any] | None:
    return read_json(folder / _MANIFEST) if (folder / _MANIFEST).is_file() else None


@contextlib.contextmanager
def claim(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Lock `folder` for a job with these settings: a new folder, or one where the same job has run before."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file: --out takes a folder")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"another command is writing to {folder}: wait for it, or choose another --out") from None
    try:
        _check_settings(folder, json.loads(json.dumps(settings)))
        for partial in folder.glob(".*.partial"):  # from a killed process
            partial.unlink()
        yield
    finally:
        lock.release()


def _check_settings(folder: Path, settings: dict[str, Any]) -> None:
    if (before := stored_settings(folder)) is None:
        if found := [name for name in _OURS if (folder / name).exists()]:
            raise ValueError(f"{folder} already holds a {found[0]} from elsewhere: choose another --out")
        write_json(folder / _MANIFEST, settings)
        return
    if before.get("command") != settings["command"]:
        raise ValueError(f"{folder} holds the output of excite {before.get('command')}: choose another --out")
    if (edition := before.get("defaults", 1)) != settings.get("defaults", 1):  # and much else differs with it
        raise ValueError(f"{folder} holds a job with --defaults {edition}: choose another --out")
    changes = [
        "other data" if key == "data" else f"{key} {before.get(key)}, not {settings.get(key)}"
        for key in settings | before
        if before.get(key) != settings.get(key)
    ]
    if changes:
        raise ValueError(f"{folder} holds a job with {'; '.join(changes)}: choose another --out")
