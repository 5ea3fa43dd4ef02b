"""From an image file to what a picture viewer shows, as 8-bit RGB of one size."""

import contextlib
import functools
import io
import warnings
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from .._sizes import Shape
from . import depth
from .formats import open_image

_TURN = Image.Transpose
# By EXIF's orientation. Pillow's `exif_transpose` also writes the EXIF anew, and fails where that is malformed.
_UPRIGHT = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}

warnings.filterwarnings("ignore", "(?i).*corrupt EXIF|Truncated File Read|Metadata Warning", module="PIL")


class Frame(NamedTuple):
    """What images are decoded to."""

    shape: Shape
    whole: bool = True  # or only the central square, as in Excite 0.1
    white: int = depth.FULL_WHITE  # of 16-bit files


class Picture(NamedTuple):
    pixels: np.ndarray  # [H, W, 3]
    peak: int  # the largest value in a 16-bit file; -1 for any other
    is_too_bright: bool  # for the frame's white


def orientation_of(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # viewers pass over malformed EXIF, which raises many kinds
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return orientation
    return 1


def decode(file: IO[bytes], frame: Frame, name: str = "") -> Picture:
    """The upright image, in sRGB and on white where it is transparent."""
    image = open_image(file, name)
    _check_one_page(image)
    image.draft(None, (2 * max(frame.shape),) * 2)  # JPEG decodes straight to a fraction of its size
    values = depth.deep_values(image, file)
    if values is None:
        image.load()
    profile, orientation = image.info.get("icc_profile"), orientation_of(image)
    if values is not None:
        image = depth.to_8_bits(values, frame.white, image.info.get("transparency"))
    if orientation != 1:
        image = image.transpose(_UPRIGHT[orientation])
    image = _fitted(_flattened(image), frame)
    transform = _to_srgb(profile, image.mode) if profile else None
    pixels = np.asarray(transform.apply(image) if transform else image if image.mode == "RGB" else image.convert("RGB"))
    peak = -1 if values is None else depth.peak_of(values)
    return Picture(pixels, peak, values is not None and peak > frame.white and depth.is_too_bright(values, frame.white))


def _check_one_page(image: Image.Image) -> None:
    """Smaller pages after the first are its thumbnails."""
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        pixels = image.width * image.height
        image.seek(1)
        if 2 * image.width * image.height > pixels:
            raise ValueError("it is a TIFF of several pages: save each as an image of its own")
        image.seek(0)


def _flattened(image: Image.Image) -> Image.Image:
    """To RGB, grey or CMYK."""
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")


def _fitted(image: Image.Image, frame: Frame) -> Image.Image:
    if image.size == frame.shape[::-1]:
        return image
    side = min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    box = None if frame.whole else (left, top, left + side, top + side)
    return image.resize(frame.shape[::-1], Image.Resampling.BICUBIC, box, 3.0)


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (ImageCms.PyCMSError, OSError):  # viewers ignore a profile that does not fit
        return None
