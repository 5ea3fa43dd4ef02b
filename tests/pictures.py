"""Small image folders whose classes differ in colour."""

import numpy as np
from PIL import Image


def write_class(folder, count, colour=0, size=(12, 12), suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    draw = np.random.default_rng([colour, *"/".join(folder.parts[-2:]).encode()])
    for i in range(count):
        pixels = draw.integers(0, 120, (size[1], size[0], 3), np.uint8)
        pixels[..., colour % 3] += 130
        Image.fromarray(pixels).save(folder / f"{i}{suffix}")


def write_folder(root, classes="abc", count=10, **options):
    for colour, name in enumerate(classes):
        write_class(root / name, count, colour, **options)
    return root


def write_oblong_photos(root):
    """Wide and tall images whose ends differ from their middle, so that another crop gives other scores.

    A stored run was trained on these, so they never change.
    """
    for label, name in enumerate("abc"):
        (root / name).mkdir(parents=True)
        for i in range(12):
            height, width = [(72, 120), (130, 80), (70, 200)][i % 3]
            y, x = np.mgrid[:height, :width]
            pixels = np.stack([(x * (3 + i) + y * (1 + channel)) % 110 for channel in range(3)], -1)
            is_middle = np.maximum(abs(x - width // 2), abs(y - height // 2)) < min(height, width) // 2
            pixels[..., label] += 40 * is_middle
            pixels[..., (label + i) % 3] += 140 * ~is_middle
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{i}.png")
    return root


def scene(seed, size=(96, 72)):
    """Smooth, with detail at several scales, as a photo is."""
    draw = np.random.default_rng(seed)
    layers = [Image.fromarray(draw.integers(0, 256, (side, side, 3), np.uint8)) for side in (3, 7, 15, 31)]
    mean = np.mean([np.asarray(layer.resize(size, Image.Resampling.BICUBIC)) for layer in layers], 0)
    return Image.fromarray((2 * mean - 128).clip(0, 255).astype(np.uint8))


def saved(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path
