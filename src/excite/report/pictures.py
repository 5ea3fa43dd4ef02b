"""Photos, and maps over them, as data URLs."""

import base64
import io

import matplotlib
import numpy as np
from PIL import Image, ImageDraw

_SIDE = 160
_FLAT = 0.05  # a gate's range, over its mean
_TRACES = 3  # channels of a signal that are drawn


def _url(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def _fitted(photo: np.ndarray) -> Image.Image:
    image = Image.fromarray((photo.transpose(1, 2, 0) * 255).round().clip(0, 255).astype(np.uint8))
    scale = _SIDE / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(size, Image.Resampling.NEAREST if scale > 3 else Image.Resampling.BICUBIC)


def picture(photo: np.ndarray) -> str:
    """Of `[3, H, W]` from 0 to 1."""
    return _url(_fitted(photo))


def traces(signals: np.ndarray) -> np.ndarray:
    """Pictures `[N, 1, H, W]` of signals `[N, C, L]` from 0 to 1."""
    width, height, pictures = 2 * _SIDE, _SIDE, []
    for signal in np.nan_to_num(signals):
        image = Image.new("L", (width, height), "white")
        for shade, values in reversed(list(enumerate(signal[:_TRACES]))):
            points = np.stack([np.linspace(0, width - 1, len(values)), (1 - values) * (height - 1)], 1)
            ImageDraw.Draw(image).line(points.flatten().tolist(), 80 * shade, 2)
        pictures.append(np.asarray(image, np.float32)[None] / 255)
    return np.stack(pictures)


def is_flat(gate: np.ndarray) -> bool:
    """Stretching such a gate would make a picture out of next to nothing."""
    return not np.ptp(gate) > _FLAT * abs(gate.mean())


def overlay(photo: np.ndarray, heat: np.ndarray) -> str:
    """The photo in grey under `heat`, `[h, w]` or `[w]`, stretched from dark to bright unless it is flat."""
    base = _fitted(photo).convert("L").convert("RGB")
    heat = np.atleast_2d(np.nan_to_num(heat).astype(np.float32))
    if is_flat(heat):
        return _url(base)
    stretched = (heat - heat.min()) / max(float(np.ptp(heat)), 1e-6)
    smooth = np.asarray(Image.fromarray(stretched).resize(base.size, Image.Resampling.BICUBIC)).clip(0, 1)
    return _url(Image.blend(base, Image.fromarray(matplotlib.colormaps["inferno"](smooth, bytes=True)[..., :3]), 0.6))
