"""What a finished run keeps with its model: its classes, its preprocessing, and which images it was trained on."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from .._atomic import write_atomically
from ..data.transforms import Preprocessing
from ..models.files import extra_of

TRAINED_ON = "trained-on.npy"


def described(model: Any, name: object) -> tuple[list[str] | None, Preprocessing | None]:
    """The classes and the preprocessing that a loaded model has."""
    extra = found if isinstance(found := extra_of(model), dict) else {}
    classes, fields = extra.get("classes"), extra.get("preprocessing")
    are_names = isinstance(classes, list) and all(isinstance(each, str) for each in classes)
    fit = are_names and len(classes or ()) == getattr(model, "num_classes", len(classes or ()))
    try:
        return classes if fit else None, None if fields is None else Preprocessing.stored(fields)
    except (TypeError, KeyError, ValueError) as error:
        raise ValueError(f"the preprocessing in {name} is damaged: {error}") from None


def note_trained_on(folder: Path, digests: np.ndarray) -> None:
    content = io.BytesIO()
    np.save(content, np.unique(digests))
    write_atomically(folder / TRAINED_ON, content.getvalue())


def trained_on(model_file: Path) -> np.ndarray | None:
    """The digests of the images, from the file beside the model if there is one."""
    if not (path := model_file.with_name(TRAINED_ON)).is_file():
        return None
    try:
        return np.array(np.load(path, mmap_mode="r").astype(np.int64, casting="equiv"))  # mapping checks its length
    except (ValueError, EOFError, TypeError, AttributeError):
        raise ValueError(f"{path} is damaged: restore or remove it") from None
