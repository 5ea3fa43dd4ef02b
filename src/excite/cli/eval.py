import json
from dataclasses import dataclass

from .options import Data, OnDevice, RunFolder
from .terminal import describe_scores, print_table, progress_bars, tell


@dataclass(frozen=True, kw_only=True)
class Eval(OnDevice):
    """Score a trained model, overall and by class."""

    run_folder: RunFolder
    data: Data
    """Its test split is used or, without one, the images that the model was not trained on."""
    json: bool = False
    """Print one JSON object, with accuracies as fractions."""

    def run(self) -> None:
        from ..data.sources import open_source
        from ..training.classifier import Classifier
        from ..training.team import choose_device

        classifier = Classifier(self.run_folder, choose_device(self.device))
        with progress_bars() as progress:
            scores = classifier.evaluate(open_source(self.data), progress)
        tell(scores["notes"])
        if self.json:
            print(json.dumps(scores))
            return
        by_class = scores["per_class"]
        print_table(
            {"class": list(by_class), "top-1": [f"{value:.2%}" for value in by_class.values()]}, left=("class",)
        )
        print(f"\n{describe_scores(scores, scores['balanced'])}")
