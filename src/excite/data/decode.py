"""From an image file to what a picture viewer shows, as a square of 8-bit RGB."""

import contextlib
import functools
import hashlib
import io
import os
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

MAX_PIXELS = 500_000_000  # the largest cameras make 400 million
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")

Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit would refuse a phone's 200 million
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Decoded(NamedTuple):
    """Consecutive files. Those in `faults` are black."""

    pixels: np.ndarray  # [n, size, size, 3]
    digests: np.ndarray  # [n], of the files' bytes
    faults: dict[str, str]  # what is wrong, by path


def digest(content: bytes | np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)  # type: ignore[arg-type]


def _open(file: Any) -> Image.Image:
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(file, formats=[name for name in _FORMATS if name in _known_formats()])
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except UnidentifiedImageError:
        raise ValueError("it is empty or not an image") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(too_large)
    return image


@functools.cache
def _known_formats() -> frozenset[str]:
    return frozenset(Image.registered_extensions().values())


def short_side(path: str) -> int | None:
    with contextlib.suppress(Exception), open(path, "rb") as file:  # decoding will name the fault
        return min(_open(file).size)
    return None


def decode(file: Any, size: int) -> np.ndarray:
    """The central square of the upright image, on white where it is transparent: `[size, size, 3]`."""
    image = _open(file)
    image.draft(None, (2 * size, 2 * size))  # JPEG decodes straight to a fraction of its size
    image.load()
    profile = image.info.get("icc_profile")
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    image = _flatten(image)
    if image.size != (size, size):
        side = min(image.size)
        left, top = (image.width - side) / 2, (image.height - side) / 2
        image = image.resize((size, size), Image.Resampling.BICUBIC, (left, top, left + side, top + side), 3.0)
    transform = _to_srgb(profile, image.mode) if profile else None
    return np.asarray(transform.apply(image) if transform else image if image.mode == "RGB" else image.convert("RGB"))


def _flatten(image: Image.Image) -> Image.Image:
    """To RGB, grey or CMYK of 8 bits."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips at 255
        values = np.asarray(image)
        white = 1.0 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(
                f"its values run from {values.min()} to {values.max()}, so white is unknown: save it with 8 or 16 bits"
            )
        grey = (values.astype(np.float32) * (255 / white)).round().astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        return Image.fromarray(grey)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (ImageCms.PyCMSError, OSError):  # viewers ignore a profile that does not fit
        return None


def _decode_chunk(paths: Sequence[str], size: int) -> Decoded:
    chunk = Decoded(np.zeros((len(paths), size, size, 3), np.uint8), np.zeros(len(paths), np.int64), {})
    for i, path in enumerate(paths):
        try:
            with open(path, "rb") as file:
                content = file.read()
            chunk.pixels[i], chunk.digests[i] = decode(io.BytesIO(content), size), digest(content)
        except Exception as error:  # Pillow's decoders raise many kinds
            chunk.faults[path] = getattr(error, "strerror", None) or str(error)
    return chunk


def decode_all(paths: Sequence[str], size: int, threads: int | None = None) -> Iterator[Decoded]:
    """The files in order, decoded in parallel and only a little ahead of the reader."""
    threads = threads or min(
        32, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    step = max(1, min(32, len(paths) // threads))
    pool = ThreadPoolExecutor(threads)
    try:
        pending: deque[Future[Decoded]] = deque()
        for start in range(0, len(paths), step):
            pending.append(pool.submit(_decode_chunk, paths[start : start + step], size))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def raise_faults(faults: dict[str, str]) -> None:
    if faults:
        listed = "".join(f"\n  {path}: {why}" for path, why in faults.items())
        raise ValueError(f"{len(faults)} image{'s' * (len(faults) > 1)} cannot be read; remove or replace:{listed}")
