import csv
import json
import sys
from dataclasses import dataclass

from .._text import inert, safe
from .options import Images, OnDevice, RunFolder


@dataclass(frozen=True, kw_only=True)
class Predict(OnDevice):
    """Label images with a trained model."""

    run_folder: RunFolder
    images: Images
    """Files, or folders of them."""
    top: int = 1
    """How many classes to give for each image, the likeliest first."""
    json: bool = False
    """Print a line of JSON for each image."""
    csv: bool = False
    """Print CSV, with a row for each image."""

    def run(self) -> None:
        from ..data.folders import find_images
        from ..training.classifier import Classifier
        from ..training.team import choose_device

        if self.json and self.csv:
            raise ValueError("choose one of --json and --csv")
        if self.top < 1:
            raise ValueError(f"--top is a number of classes, from 1 up, not {self.top}")
        paths = find_images(self.images)
        classifier = Classifier.of_run(self.run_folder, choose_device(self.device))
        width, table = max(len("label"), *map(len, classifier.classes)), csv.writer(sys.stdout, lineterminator="\n")
        if self.csv:
            ranks = ["", *(f"_{rank + 1}" for rank in range(1, min(self.top, len(classifier.classes))))]
            table.writerow(["path", *(name + rank for rank in ranks for name in ("label", "probability"))])
        elif not self.json:
            print(f"{'label':<{width}}  probability  path")
        for path, label, chance, top in classifier.predictions(paths, self.top):
            if self.json:
                print(
                    json.dumps(
                        {"path": path, "label": label, "probability": chance} | ({"top": top} if self.top > 1 else {})
                    )
                )
            elif self.csv:
                cells = (cell for name, own in top.items() for cell in (name, f"{own:.6f}"))
                table.writerow(inert(safe(cell)) for cell in (path, *cells))
            else:
                print("\n".join(f"{safe(name):<{width}}  {own:>11.1%}  {safe(path)}" for name, own in top.items()))
