"""From stored images to a model's input, a batch at a time on its device."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

DRAWS = 5  # uniform numbers that augmenting one image takes


@dataclass(frozen=True)
class Preprocessing:
    """Scale the central square to `resize`, keep its central `crop`, scale that to `size`, and normalise.

    `mean` and `std` are for RGB values from 0 to 1.
    """

    resize: int
    crop: int
    size: int
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)


class Transform:
    """Takes `[N, resize, resize, 3]` bytes, and returns `[N, 3, size, size]` floats with channels last."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        self.preprocessing = preprocessing
        mean, std = (torch.tensor(v, device=device).view(3, 1, 1) for v in (preprocessing.mean, preprocessing.std))
        self._scale, self._shift = 1 / (255 * std), -mean / std

    def view(self, images: Tensor) -> Tensor:
        """What the model sees, before it is normalised: from 0 to 255."""
        p = self.preprocessing
        margin = (p.resize - p.crop) // 2
        return self._to_size(images[:, margin : margin + p.crop, margin : margin + p.crop])

    def plain(self, images: Tensor) -> Tensor:
        return self._normalise(self.view(images))

    def augmented(self, images: Tensor, draws: Tensor, flip: bool, shift: float = 1 / 8) -> Tensor:
        """Small images move by up to `shift` of their side, padded with black; photos get a random crop.

        `draws`, `[N, DRAWS]`, is all the randomness, so that every variant of a comparison sees the same batches.
        """
        flipped = draws[:, 0] < 0.5 * flip
        if self.preprocessing.resize == self.preprocessing.crop:
            return self._normalise(self._to_size(_shifted(images, draws[:, 1:3], flipped, shift)))
        return self._normalise(_cropped(images, draws[:, 1:], flipped, self.preprocessing.size))

    def _to_size(self, images: Tensor) -> Tensor:
        x, size = images.permute(0, 3, 1, 2).float(), self.preprocessing.size
        return x if x.size(2) == size else F.interpolate(x, (size, size), mode="bilinear")

    def _normalise(self, x: Tensor) -> Tensor:
        return torch.addcmul(self._shift, x, self._scale).contiguous(memory_format=torch.channels_last)


def _shifted(images: Tensor, draws: Tensor, flipped: Tensor, shift: float) -> Tensor:
    count, side = images.shape[:2]
    pad = max(1, int(side * shift))
    wide = side + 2 * pad
    along = torch.arange(side, device=images.device)
    offsets = (draws * (2 * pad + 1)).long().clamp_max(2 * pad)
    rows = offsets[:, :1] + along + wide * torch.arange(count, device=images.device)[:, None]
    columns = offsets[:, 1:] + torch.where(flipped[:, None], side - 1 - along, along)
    pixels = (rows[:, :, None] * wide + columns[:, None, :]).flatten()
    return F.pad(images, (0, 0, pad, pad, pad, pad)).reshape(-1, 3).index_select(0, pixels).view(count, side, side, 3)


def _cropped(images: Tensor, draws: Tensor, flipped: Tensor, size: int) -> Tensor:
    area, aspect = 0.35 + 0.65 * draws[:, 0], ((2 * draws[:, 1] - 1) * math.log(4 / 3)).exp()
    extent = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp_max(1)  # as fractions of width and height
    centre = (2 * draws[:, 2:] - 1) * (1 - extent)
    along = (2 * torch.arange(size, device=images.device) + 1) / size - 1
    across = centre[:, :1] + torch.where(flipped, -extent[:, 0], extent[:, 0])[:, None] * along
    down = centre[:, 1:] + extent[:, 1:] * along
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), -1)
    return F.grid_sample(images.permute(0, 3, 1, 2).float(), grid, padding_mode="border", align_corners=False)
