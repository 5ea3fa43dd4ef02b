"""Images of more than 8 bits. A camera saves its 10 or 12 bits in a file of 16, so white differs by data set."""

from typing import IO

import numpy as np
from PIL import Image

FULL_WHITE = 65535
_CLIPPED = 0.1  # the share of an image's values that may lie above white


def white_for(peak: int) -> int:
    """Of a data set whose largest 16-bit value is `peak`; -1 if it has no such image."""
    levels = (2**bits - 1 for bits in (8, 10, 12, 14) if 0 < peak < 2**bits)
    return next(levels, FULL_WHITE)


def deep_values(image: Image.Image, file: IO[bytes]) -> np.ndarray | None:
    """`[H, W]` or `[H, W, channels]`, for an image that is not loaded yet. None if it has 8 bits."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    is_deep_png = image.format == "PNG" and ";16" in str(image.tile[0].args)  # type: ignore[attr-defined]
    if not is_deep_png and not (image.mode.startswith("RGB") and tags.get(258, (8,))[0] == 16):  # BitsPerSample
        return None
    import imagecodecs  # Pillow keeps only the upper 8 bits of a colour

    file.seek(0)
    values = (imagecodecs.png_decode if is_deep_png else imagecodecs.tiff_decode)(file.read())
    values = np.moveaxis(values, 0, -1) if tags.get(284) == 2 else values  # PlanarConfiguration
    return values[..., :3] if image.mode == "RGB" and not is_deep_png else values


def peak_of(values: np.ndarray) -> int:
    """The largest whole value of a colour; -1 for floats, whose white is 1."""
    return -1 if values.dtype.kind == "f" else int(_colours(values).max())


def _colours(values: np.ndarray) -> np.ndarray:
    return values[..., :-1] if values.ndim == 3 and values.shape[2] in (2, 4) else values


def to_8_bits(values: np.ndarray, white: int, transparent: object) -> Image.Image:
    """`transparent` is the grey that a file declares to be so, if any."""
    limit, white = (1, 1) if values.dtype.kind == "f" else (FULL_WHITE, white)
    if not 0 <= values.min() <= values.max() <= limit:
        raise ValueError(
            f"its values run from {values.min()} to {values.max()}, so white is unknown: save it with 8 or 16 bits"
        )
    scaled = values.astype(np.float32) * (255 / white)
    if _colours(values) is not values:  # opacity takes all 16 bits, or as many as the colours
        scaled[..., -1] *= white / max(white, white_for(int(values[..., -1].max())))
    result = scaled.round().clip(max=255).astype(np.uint8)
    if isinstance(transparent, int) and values.ndim == 2:
        result[values == transparent] = 255
    return Image.fromarray(result)


def is_too_bright(values: np.ndarray, white: int) -> bool:
    return bool((_colours(values) > white).mean() > _CLIPPED)
