"""Photos, and maps over them, as data URLs."""

import base64
import io

import matplotlib
import numpy as np
from PIL import Image

_SIDE = 160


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


def overlay(photo: np.ndarray, heat: np.ndarray) -> str:
    """The photo in grey under `heat`, `[h, w]`, whose range is stretched from dark to bright."""
    base = _fitted(photo).convert("L").convert("RGB")
    heat = np.nan_to_num(heat).astype(np.float32)
    stretched = (heat - heat.min()) / max(float(np.ptp(heat)), 1e-6)
    smooth = np.asarray(Image.fromarray(stretched).resize(base.size, Image.Resampling.BICUBIC)).clip(0, 1)
    return _url(Image.blend(base, Image.fromarray(matplotlib.colormaps["inferno"](smooth, bytes=True)[..., :3]), 0.6))
