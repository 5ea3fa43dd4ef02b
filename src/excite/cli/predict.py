import json
from dataclasses import dataclass

from .options import Images, OnDevice, RunFolder, find_images
from .terminal import safe


@dataclass(frozen=True, kw_only=True)
class Predict(OnDevice):
    """Label images with a trained model."""

    run_folder: RunFolder
    images: Images
    """Files, or folders of them."""
    json: bool = False
    """Print a line of JSON for each image."""

    def run(self) -> None:
        from ..data.decode import raise_faults
        from ..training.classifier import Classifier
        from ..training.team import choose_device

        paths = find_images(self.images)
        classifier = Classifier(self.run_folder, choose_device(self.device))
        width, faults = max(len("label"), *map(len, classifier.classes)), {}
        if not self.json:
            print(f"{'label':<{width}}  probability  path")
        for names, chunk in classifier.decoded(paths):
            faults.update(chunk.faults)
            chances, labels = classifier.logits(chunk.pixels).softmax(1).max(1)
            for path, chance, index in zip(names, chances.tolist(), labels.tolist(), strict=True):
                label = classifier.classes[index]
                if path not in chunk.faults:
                    row = f"{safe(label):<{width}}  {chance:>11.1%}  {safe(path)}"
                    print(json.dumps({"path": path, "label": label, "probability": chance}) if self.json else row)
        raise_faults(faults)
