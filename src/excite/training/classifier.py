"""A finished run, for evaluating and predicting."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import is_balanced
from ..data.decode import Decoded, decode_all, raise_faults
from ..data.folders import check_exists
from ..data.sources import Source
from ..data.transforms import Preprocessing, Transform
from ..models import load
from .metrics import inference_batch, ranked, score
from .run import MODEL, TRAINED_ON
from .setup import Progress, no_progress


class Classifier:
    """`run` is the folder of a run, or its model file."""

    def __init__(self, run: Path, device: torch.device) -> None:
        check_exists(run)
        self.path, self.device = run / MODEL if run.is_dir() else run, device
        if not self.path.exists():
            inner = min(run.glob(f"runs/*/*/{MODEL}"), default=None)
            hint = f"choose one of its runs, such as {inner.parent}" if inner else "finish excite train there first"
            raise ValueError(f"{run} has no {MODEL}: {hint}")
        self.model: Any = load(self.path).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        extra = self.model.excite_extra
        if "classes" not in extra:
            raise ValueError(f"{self.path} has no class names or preprocessing: give a run of excite train")
        self.classes: list[str] = extra["classes"]
        self.preprocessing = Preprocessing(**extra["preprocessing"])
        self.transform = Transform(self.preprocessing, device)

    @torch.no_grad()
    def logits(self, pixels: np.ndarray) -> Tensor:
        batches = torch.from_numpy(pixels).split(inference_batch(self.preprocessing.size))
        return torch.cat([self.model(self.transform.plain(batch.to(self.device))) for batch in batches]).cpu()

    def decoded(self, paths: Sequence[str]) -> Iterator[tuple[list[str], Decoded]]:
        """The files in chunks, with their paths."""
        done = 0
        for chunk in decode_all(paths, self.preprocessing.resize):
            yield list(paths[done : done + len(chunk.pixels)]), chunk
            done += len(chunk.pixels)

    def evaluate(self, source: Source, progress: Progress = no_progress) -> dict[str, Any]:
        """Scores on the source's test split or, if it has none, on the images that the model was not trained on."""
        split = next(name for name in ("test", "val", "all", "train") if name in source.splits)
        indices, label_of = source.splits[split], {name: i for i, name in enumerate(self.classes)}
        if unknown := sorted({source.classes[i] for i in source.labels[indices]} - set(label_of)):
            raise ValueError(f"the model does not know the class {unknown[0]!r}: it has {', '.join(self.classes[:10])}")
        labels = torch.tensor([label_of.get(name, -1) for name in source.classes])[source.labels[indices]]

        record = self.path.with_name(TRAINED_ON)
        trained_on = np.load(record) if record.exists() else np.empty(0, np.int64)
        advance, tops, digests, faults = progress("evaluating", len(indices)), [], [], {}
        for chunk in source.decoded(indices, self.preprocessing.resize):
            faults.update(chunk.faults)
            if not faults:
                tops.append(ranked(self.logits(chunk.pixels)))
                digests.append(chunk.digests)
            advance(len(chunk.pixels))
        raise_faults(faults)

        top, notes = torch.cat(tops), list(source.notes)
        seen = torch.from_numpy(np.isin(np.concatenate(digests), trained_on))
        if split in ("all", "train") and seen.any() and not seen.all():
            top, labels = top[~seen], labels[~seen]
            notes.append(f"Left out the {int(seen.sum()):,} images that the model was trained on.")
        elif seen.any():
            notes.append(f"The model was trained on {int(seen.sum()):,} of these images, which flatters the scores.")
        elif not record.exists():
            notes.append(f"Without the run's {TRAINED_ON}, images that the model was trained on cannot be left out.")
        return {**score(top, labels, self.classes), "split": split, "balanced": is_balanced(labels), "notes": notes}
