"""From stored images to a model's input, a batch at a time on its device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._sizes import MAX_SIDE, Shape, Size, briefly, shape_of
from .decode import Frame
from .depth import FULL_WHITE

DRAWS = 5  # uniform numbers that augmenting one image takes


@dataclass(frozen=True)
class Preprocessing:
    """Scale the picture to `resize`, keep its central `crop`, scale that to `size`, and normalise.

    `mean` and `std` are for RGB values from 0 to 1. Stored models that lack the last two fields get these defaults.
    """

    resize: Size
    crop: Size
    size: Size
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    whole: bool = False  # the whole picture is scaled, not its central square
    white: int = FULL_WHITE  # in a 16-bit file

    @classmethod
    def stored(cls, fields: Mapping[str, Any]) -> "Preprocessing":
        """From a file, which may be damaged."""
        found = cls(**{**fields, **{key: briefly(fields[key]) for key in ("resize", "crop", "size")}})
        resize, crop, size = map(shape_of, (found.resize, found.crop, found.size))
        if max(*size, *crop) > MAX_SIDE or not all(c <= r <= 2 * MAX_SIDE for c, r in zip(crop, resize, strict=True)):
            raise ValueError(f"its image size is over {MAX_SIDE}, or its crop outside the image")
        is_finite = len(found.mean) == len(found.std) == 3 and all(map(math.isfinite, (*found.mean, *found.std)))
        if not is_finite or min(found.std) < 1e-6 or not 1 <= found.white <= FULL_WHITE:
            raise ValueError(f"it cannot normalise with mean {found.mean}, std {found.std} and white {found.white}")
        return found

    @property
    def shape(self) -> Shape:
        """Of the model's input."""
        return shape_of(self.size)

    @property
    def frame(self) -> Frame:
        return Frame(shape_of(self.resize), self.whole, self.white)


class Transform:
    """Takes `[N, *resize, 3]` bytes, and returns `[N, 3, *size]` floats with channels last."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        self.preprocessing = preprocessing
        mean, std = (torch.tensor(v, device=device).view(3, 1, 1) for v in (preprocessing.mean, preprocessing.std))
        self._scale, self._shift = 1 / (255 * std), -mean / std

    def view(self, images: Tensor) -> Tensor:
        """What the model sees, before it is normalised: from 0 to 255."""
        height, width = shape_of(self.preprocessing.crop)
        top, left = (images.size(1) - height) // 2, (images.size(2) - width) // 2
        return self._to_size(images[:, top : top + height, left : left + width])

    def plain(self, images: Tensor) -> Tensor:
        return self._normalise(self.view(images))

    def augmented(self, images: Tensor, draws: Tensor, flip: bool, shift: float | None) -> Tensor:
        """Images move by up to `shift` of their shorter side, padded with black. Without one they get a random crop.

        `draws`, `[N, DRAWS]`, is all the randomness, so that every variant of a comparison sees the same batches.
        """
        flipped = draws[:, 0] < 0.5 * flip
        if shift is not None:
            return self._normalise(self._to_size(_shifted(images, draws[:, 1:3], flipped, shift)))
        # A model that is shown whole pictures must have trained on nearly whole ones.
        least = 0.5 if self.preprocessing.whole else 0.35
        return self._normalise(_cropped(images, draws[:, 1:], flipped, self.preprocessing.shape, least))

    def _to_size(self, images: Tensor) -> Tensor:
        x, shape = images.permute(0, 3, 1, 2).float(), self.preprocessing.shape
        return x if x.shape[2:] == shape else F.interpolate(x, shape, mode="bilinear")

    def _normalise(self, x: Tensor) -> Tensor:
        return torch.addcmul(self._shift, x, self._scale).contiguous(memory_format=torch.channels_last)


def _shifted(images: Tensor, draws: Tensor, flipped: Tensor, shift: float) -> Tensor:
    count, height, width = images.shape[:3]
    pad = max(1, int(min(height, width) * shift))
    down, across, samples = (torch.arange(size, device=images.device) for size in (height, width, count))
    offsets = (draws * (2 * pad + 1)).long().clamp_max(2 * pad)
    rows = offsets[:, :1] + down + (height + 2 * pad) * samples[:, None]
    columns = offsets[:, 1:] + torch.where(flipped[:, None], width - 1 - across, across)
    pixels = (rows[:, :, None] * (width + 2 * pad) + columns[:, None, :]).flatten()
    return F.pad(images, (0, 0, pad, pad, pad, pad)).reshape(-1, 3).index_select(0, pixels).view(images.shape)


def _cropped(images: Tensor, draws: Tensor, flipped: Tensor, shape: Shape, least_area: float) -> Tensor:
    area, aspect = least_area + (1 - least_area) * draws[:, 0], ((2 * draws[:, 1] - 1) * math.log(4 / 3)).exp()
    positions: list[Tensor] = []
    for side, squared, offset in zip(shape[::-1], (area * aspect, area / aspect), draws[:, 2:].T, strict=True):
        extent = squared.sqrt().clamp_max(1)[:, None]  # as a fraction of the side
        if side > min(shape):  # a strip loses no more pixels of its length than of its breadth
            extent = 1 - (1 - extent) * (min(shape) / side)
        along = (2 * torch.arange(side, device=images.device) + 1) / side - 1
        signed = extent if positions else torch.where(flipped[:, None], -extent, extent)
        positions.append((2 * offset[:, None] - 1) * (1 - extent) + signed * along)
    across, down = positions
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), -1)
    return F.grid_sample(images.permute(0, 3, 1, 2).float(), grid, padding_mode="border", align_corners=False)
