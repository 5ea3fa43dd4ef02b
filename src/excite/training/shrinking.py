"""`export --int8`: calibrating on a user's images, and what the smaller file loses and gains."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._timing import race
from ..data.reading import raise_faults
from ..data.sources import Source
from ..models.export import runner
from ..models.quantise import quantised
from .classifier import Classifier
from .evaluation import evaluate
from .setup import Progress

_CALIBRATION_IMAGES = 200
_CALIBRATION_BATCH = 4  # the calibrator holds all of a batch's maps


class Shrunk(NamedTuple):
    """Pairs are of the float file and the int8 one."""

    content: bytes
    calibrated: int  # images
    images: int  # that were scored
    top1: list[float]
    ms: list[float]  # for one image
    agreement: float
    notes: list[str]


def _calibration(classifier: Classifier, source: Source, trained_on: np.ndarray | None) -> np.ndarray:
    """Decoded images from the training split or, in a folder without one, those that the model was trained on."""
    split = next(name for name in ("train", "all", "val", "test") if name in source.splits)
    indices = np.random.default_rng(0).permutation(source.splits[split])[: 2 * _CALIBRATION_IMAGES]
    chunks = list(source.decoded(indices, classifier.preprocessing.frame))
    raise_faults({path: why for chunk in chunks for path, why in chunk.faults.items()})
    pixels, digests = (np.concatenate([getattr(chunk, part) for chunk in chunks]) for part in ("pixels", "digests"))
    is_seen = np.isin(digests, () if trained_on is None else trained_on)
    return (pixels[is_seen] if is_seen.any() else pixels)[:_CALIBRATION_IMAGES]


def shrink(
    content: bytes, classifier: Classifier, source: Source, trained_on: np.ndarray | None, progress: Progress
) -> Shrunk:
    def logits(run: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray) -> Tensor:
        return torch.cat([torch.from_numpy(run(x.contiguous().numpy())) for x in classifier.inputs(pixels)])

    pixels = _calibration(classifier, source, trained_on)
    batches = (part.contiguous().numpy() for x in classifier.inputs(pixels) for part in x.split(_CALIBRATION_BATCH))
    small = quantised(content, batches)
    runs = [runner(content), runner(small)]
    scored = evaluate(classifier, source, trained_on, progress, [functools.partial(logits, run) for run in runs])
    image = next(classifier.inputs(pixels[:1])).contiguous().numpy()
    times = race({i: functools.partial(run, image) for i, run in enumerate(runs)}, torch.device("cpu"), 0.3)
    first, second = (top[:, 0] for top in scored.tops)
    top1 = [float((labels == scored.labels).double().mean()) for labels in (first, second)]
    agreement = float((first == second).double().mean())
    return Shrunk(small, len(pixels), len(first), top1, [t["ms"] for t in times.values()], agreement, scored.notes)
