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
