"""Which files are images, and opening one."""

import contextlib
import functools
import importlib.util
import os
import stat
import warnings
from typing import IO

from PIL import Image, UnidentifiedImageError

MAX_PIXELS = 500_000_000  # the largest cameras make 400 million
MAX_BYTES = 4 << 30

FIRST_SUFFIXES = frozenset(  # all that Excite 0.1 read
    ".jpg .jpeg .jpe .jfif .mpo .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm".split()
)
_HEIC = frozenset(".heic .heif .hif".split())
SUFFIXES = FIRST_SUFFIXES | {".jp2", ".j2k"}
# Pictures that cannot be read. Raw files would open as TIFF, and give their thumbnails.
_FOREIGN = frozenset(".jxl .dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .pef .psd .svg .dcm .exr .hdr .tga .pcx".split())
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "HEIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")

Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit would refuse a phone's 200 million
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


@functools.cache
def _formats() -> list[str]:
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    return [name for name in _FORMATS if name in Image.registered_extensions().values()]


def is_unreadable_kind(path: str) -> bool:
    return (suffix := suffix_of(path)) in _FOREIGN or (suffix in _HEIC and "HEIF" not in _formats())


def is_picture(path: str) -> bool:
    """By its suffix or, failing that, by its content. It need not be one that can be read."""
    if (suffix := suffix_of(path)) in SUFFIXES or suffix in _HEIC or suffix in _FOREIGN:
        return True
    with contextlib.suppress(OSError, ValueError), open_file(path) as file:
        start = file.read(16)
        verdicts = (Image.OPEN[name][1](start) for name in _formats())  # type: ignore[misc]
        if start[4:12] in _HEIC_BRANDS:
            return True
        if any(verdicts):  # two letters mark a BMP, and may begin a text
            with contextlib.suppress(Exception):
                return bool(Image.open(file, formats=_formats()))
    return False


def open_file(path: str | os.PathLike[str], buffering: int = -1) -> IO[bytes]:
    """Opening a pipe would wait for ever."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if os.path.islink(path):
            raise ValueError("it is a link to nothing") from None
        raise
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if status.st_size > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 30} GiB")
    return open(path, "rb", buffering)


def open_image(file: IO[bytes], name: str = "") -> Image.Image:
    """Reads only the header."""
    start = file.read(12)
    if start[4:] in _HEIC_BRANDS[:2] and "HEIF" not in _formats():
        raise ValueError("HEIC needs Excite's [heic] extra, which installs pillow-heif")
    if suffix_of(name) in _FOREIGN:
        raise ValueError(f"Excite does not read {suffix_of(name)} files: convert it to JPEG, PNG or TIFF")
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(file, formats=_formats())
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except UnidentifiedImageError:
        raise ValueError("it is empty or not an image") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(too_large)
    return image
