"""A finished run, and labelling image files with it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data.folders import check_exists, find_images
from ..data.reading import Decoded, decode_all, raise_faults
from ..data.transforms import Transform
from ..models import load
from ..models.files import PathLike, model_file
from ..surgery.examples import undisturbed
from .metrics import inference_batch
from .stored import described

__all__ = ["Prediction", "predict"]


class Prediction(NamedTuple):
    """What `predict` makes of one image."""

    path: str
    label: str
    probability: float
    top: dict[str, float]  # the probabilities of the likeliest classes, in their order


class Classifier:
    """A model with its classes and preprocessing."""

    def __init__(self, model: nn.Module, name: object = "the model") -> None:
        classes, preprocessing = described(model, name)
        if classes is None or preprocessing is None:
            raise ValueError(f"{name} has no names for its classes, or no preprocessing: give a run of excite train")
        self.model, self.classes, self.preprocessing = model, classes, preprocessing
        self._like = next(model.parameters())
        self.device = self._like.device
        self.transform = Transform(preprocessing, self.device)

    @classmethod
    def of_run(cls, run: Path, device: torch.device) -> "Classifier":
        """`run` is its folder, or its model file."""
        check_exists(run)
        model: Any = load(run)
        return cls(model.to(device, memory_format=torch.channels_last), model_file(run))

    def inputs(self, pixels: np.ndarray) -> Iterator[Tensor]:
        for batch in torch.from_numpy(pixels).split(inference_batch(self.preprocessing.shape)):
            yield self.transform.plain(batch.to(self.device)).to(self._like.dtype)

    @torch.no_grad()
    def logits(self, pixels: np.ndarray) -> Tensor:
        logits = torch.cat([self.model(x) for x in self.inputs(pixels)]).float().cpu()
        if not logits.isfinite().all():
            raise ValueError("the model's output is not finite: its weights are damaged")
        return logits

    def decoded(self, paths: Sequence[str]) -> Iterator[tuple[list[str], Decoded]]:
        """The files in chunks, with their paths."""
        done = 0
        for chunk in decode_all(paths, self.preprocessing.frame):
            yield list(paths[done : done + len(chunk.pixels)]), chunk
            done += len(chunk.pixels)

    def predictions(self, paths: Sequence[str], top: int) -> Iterator[Prediction]:
        """For the files that can be read. After them, it raises for the others."""
        if top < 1:
            raise ValueError(f"top is a number of classes, from 1 up, not {top}")
        faults = {}
        for names, chunk in self.decoded(paths):
            faults.update(chunk.faults)
            chances, labels = self.logits(chunk.pixels).softmax(1).topk(min(top, len(self.classes)))
            for path, own, indices in zip(names, chances.tolist(), labels.tolist(), strict=True):
                if path not in chunk.faults:
                    likeliest = {self.classes[i]: chance for i, chance in zip(indices, own, strict=True)}
                    yield Prediction(path, self.classes[indices[0]], own[0], likeliest)
        raise_faults(faults)


def predict(model: nn.Module | PathLike, images: PathLike | Iterable[PathLike], *, top: int = 1) -> list[Prediction]:
    """Label image files, with the model's own classes and preprocessing. It raises if a file cannot be read.

    Args:
        model: The folder of a run, its model file, or what `load` has made of either, on any device.
        images: Files, and folders of them.
        top: How many classes each prediction's `top` holds.

    Example:
        >>> for path, label, probability, _ in excite.predict("run", ["one.jpg", "new/"]):  # doctest: +SKIP
        ...     print(path, label, probability)
    """
    paths = find_images([images] if isinstance(images, str | os.PathLike) else images)
    is_loaded = isinstance(model, nn.Module)
    classifier = Classifier(model) if is_loaded else Classifier.of_run(Path(model), torch.device("cpu"))  # type: ignore[arg-type]
    with undisturbed(classifier.model, on_kernels=True):
        return list(classifier.predictions(paths, top))
