"""The size at which a job decodes its images, and that at which the model sees them."""

import math
import statistics
from typing import NamedTuple

from .._sizes import MAX_SIDE, Shape, Size, briefly, is_small, shape_of, written
from ..data.transforms import Preprocessing
from ..models.backbones import cifar_depth

_NEARLY_SQUARE = 1.5  # images of several sizes become squares up to this ratio of their sides


class Sizing(NamedTuple):
    preprocessing: Preprocessing
    is_small: bool  # whether the files are, so that they are stored as they come and enlarged on the device
    note: str


def _with_area(area: float, aspect: float, step: int = 1) -> Shape:
    sides = math.sqrt(area * aspect), math.sqrt(area / aspect)
    height, width = (min(MAX_SIDE, step * max(1, round(side / step))) for side in sides)
    return height, width


def _typical(shapes: list[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    aspect = statistics.median_low(height / width for height, width in shapes)
    is_long = max(aspect, 1 / aspect) > _NEARLY_SQUARE
    return _with_area(statistics.median_low(map(math.prod, shapes)), aspect if is_long else 1)


def _default(own: Shape, models: list[str], pretrained: bool) -> Shape:
    """The data's shape, with as many pixels as are usual for the model. From scratch it is not enlarged."""
    import timm

    config = None if any(map(cifar_depth, models)) else timm.get_pretrained_cfg(models[0])
    usual = config.input_size[-1] if config else 64
    if not pretrained and math.prod(own) <= usual**2:
        return own
    if own[0] == own[1] or (config and config.fixed_input_size):
        return usual, usual
    return _with_area(usual**2, own[0] / own[1], 32 if pretrained else 8)


def sizing(shapes: list[Shape], models: list[str], pretrained: bool, size: Size | None, is_whole: bool) -> Sizing:
    """`shapes` are those of some of the images. Unless `is_whole`, their central squares are used."""
    own = _typical(shapes) if is_whole else shape_of(statistics.median_low(map(min, shapes)))
    if size is not None and not all(4 <= side <= MAX_SIDE for side in shape_of(size)):
        raise ValueError(f"--image-size must be from 4 to {MAX_SIDE}, not {written(size)}")
    shape = _default(own, models, pretrained) if size is None else shape_of(size)
    if not is_whole and shape[0] != shape[1]:
        raise ValueError("--defaults 1 takes squares: give --image-size one number")

    note = f"Images of {written(own)} pixels"
    if own != shape:
        note = f"Images of about {written(own)} pixels are resized to {written(shape)}"
    if pretrained:
        note += ", for the pretrained stem"
    elif is_small(shape) and not all(map(cifar_depth, models)):
        note += "; the network gets a small stem, with stride 1"
    crop = briefly(min(shape, own, key=math.prod) if is_small(own) else shape)
    resize = crop if is_whole or is_small(own) else shape[0] + 2 * max(1, round(shape[0] / 14))
    return Sizing(Preprocessing(resize, crop, briefly(shape), whole=is_whole), is_small(own), note + ".")
