from dataclasses import dataclass
from pathlib import Path

from .._text import printable
from .options import Images, OnDevice, RunFolder
from .terminal import tell

_MOST_IMAGES = 200  # the plots show means, which more would hardly change


@dataclass(frozen=True, kw_only=True)
class Explain(OnDevice):
    """Show what a trained model attends to, as a web page."""

    run_folder: RunFolder
    images: Images
    """Files, or folders of them. An image in a folder that is named after a class counts as that class."""
    out: Path | None = None
    """The folder for explain.html. By default the run's."""

    def run(self) -> None:
        import numpy as np
        import torch

        from ..data.folders import class_name, find_images
        from ..data.reading import raise_faults
        from ..models.files import model_file
        from ..report import explain
        from ..training.classifier import Classifier
        from ..training.team import choose_device

        paths = find_images(self.images)
        if len(paths) > _MOST_IMAGES:
            tell([f"Using {_MOST_IMAGES} of the {len(paths):,} images, evenly spaced."])
            paths = [paths[i * len(paths) // _MOST_IMAGES] for i in range(_MOST_IMAGES)]
        classifier = Classifier.of_run(self.run_folder, choose_device(self.device))
        chunks = [chunk for _, chunk in classifier.decoded(paths)]
        raise_faults({path: why for chunk in chunks for path, why in chunk.faults.items()})
        pixels = torch.from_numpy(np.concatenate([chunk.pixels for chunk in chunks])).to(classifier.device)
        folders = [class_name(Path(path).absolute().parent.name) for path in paths]
        explanation = explain(
            classifier.model,
            classifier.transform.plain(pixels),
            classes=classifier.classes,
            labels=[folder if folder in classifier.classes else None for folder in folders],
            names=[printable(Path(*Path(path).parts[-2:]).as_posix()) for path in paths],
            photos=classifier.transform.view(pixels) / 255,
        )
        print(f"Page: {explanation.save(self.out or model_file(self.run_folder).parent)}")
