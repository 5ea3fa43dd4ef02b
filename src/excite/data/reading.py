"""Decoding many files, in parallel."""

import contextlib
import hashlib
import io
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from .._sizes import Shape
from .._text import counted, safe
from . import depth
from .decode import Frame, decode, orientation_of
from .formats import open_file, open_image


class Decoded(NamedTuple):
    """Consecutive files. Those in `faults` are black."""

    pixels: np.ndarray  # [n, H, W, 3]
    digests: np.ndarray  # [n], of the files' bytes
    peaks: np.ndarray  # [n], as in a `Picture`
    faults: dict[str, str]  # what is wrong, by path


class Glance(NamedTuple):
    shape: Shape  # upright
    peak: int


def digest(content: bytes | np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)  # type: ignore[arg-type]


def glance(path: str) -> Glance | None:
    """Decodes only a 16-bit file. None if it is faulty, which decoding will tell."""
    with contextlib.suppress(Exception), open_file(path) as file:
        image = open_image(file, path)
        values = depth.deep_values(image, file)
        is_turned = image.format == "JPEG" and orientation_of(image) > 4  # a PNG would be loaded for its EXIF
        return Glance(image.size if is_turned else image.size[::-1], -1 if values is None else depth.peak_of(values))
    return None


def _decode_chunk(paths: Sequence[str], frame: Frame) -> Decoded:
    count = len(paths)
    chunk = Decoded(np.zeros((count, *frame.shape, 3), np.uint8), np.zeros(count, np.int64), np.full(count, -1), {})
    for i, path in enumerate(paths):
        try:
            with open_file(path, buffering=0) as file:  # with fewer system calls, which a small image notices
                content = file.read()
            picture = decode(io.BytesIO(content), frame, path)
            chunk.pixels[i], chunk.digests[i], chunk.peaks[i] = picture.pixels, digest(content), picture.peak
            if picture.is_too_bright:
                raise ValueError(
                    f"its values reach {picture.peak}, and white was {frame.white} in training: scale them"
                )
        except MemoryError:
            chunk.faults[path] = "there is not enough memory to decode it"
        except Exception as error:  # Pillow's decoders raise many kinds
            chunk.faults[path] = getattr(error, "strerror", None) or str(error)
    return chunk


def decode_all(paths: Sequence[str], frame: Frame) -> Iterator[Decoded]:
    """The files in order, decoded only a little ahead of the reader."""
    threads = min(32, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    step = max(1, min(32, len(paths) // threads))
    pool = ThreadPoolExecutor(threads)
    try:
        pending: deque[Future[Decoded]] = deque()
        for start in range(0, len(paths), step):
            pending.append(pool.submit(_decode_chunk, paths[start : start + step], frame))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def raise_faults(faults: dict[str, str]) -> None:
    """One file takes one line, and several a line each."""
    lines = [safe(f"{path}: {why}") for path, why in faults.items()]
    if len(lines) == 1:
        raise ValueError(f"cannot read {lines[0]}")
    if lines:
        raise ValueError("\n  ".join([f"{counted(len(lines), 'image')} cannot be read; remove or replace:", *lines]))
