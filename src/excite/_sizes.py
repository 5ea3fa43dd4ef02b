"""An image's size, which users and stored files give as one number for a square."""

from collections.abc import Sequence

type Shape = tuple[int, int]  # height and width
type Size = int | Sequence[int]

MAX_SIDE = 4096


def shape_of(size: Size) -> Shape:
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ValueError(f"an image size is a whole number of at least 1, or a height and a width, not {size!r}")
    return sides[0], sides[1]


def briefly(size: Size) -> int | Shape:
    height, width = shape_of(size)
    return height if height == width else (height, width)


def written(size: Size) -> str:
    """As `--image-size` takes it."""
    height, width = shape_of(size)
    return str(height) if height == width else f"{height}x{width}"


def is_small(size: Size) -> bool:
    """Up to 64×64 pixels, a stem that shrinks the image fourfold leaves too little, and so does a crop."""
    height, width = shape_of(size)
    return height * width <= 64 * 64
