import json
from dataclasses import dataclass
from pathlib import Path

from .options import Data, OnDevice, RunFolder
from .terminal import describe_scores, progress_bars, tell


@dataclass(frozen=True, kw_only=True)
class Eval(OnDevice):
    """Score a trained model, overall and by class, and show its mistakes."""

    run_folder: RunFolder
    data: Data
    """Its test split is used or, without one, the images that the model was not trained on."""
    json: bool = False
    """Print one JSON object, with shares as fractions. The page is then written only with --out."""
    out: Path | None = None
    """The folder for eval.html. By default the run's."""

    def run(self) -> None:
        from ..data.sources import open_source
        from ..models.files import model_file
        from ..report.plaintext import aligned
        from ..training.classifier import Classifier
        from ..training.evaluation import evaluate
        from ..training.stored import trained_on
        from ..training.team import choose_device

        classifier = Classifier.of_run(self.run_folder, choose_device(self.device))
        source, file = open_source(self.data), model_file(self.run_folder)
        with progress_bars() as progress:
            evaluation = evaluate(classifier, source, trained_on(file), progress)
        scores = evaluation.scores(classifier.classes)
        tell(scores["notes"])
        if self.json:
            print(json.dumps(scores))
            if not self.out:
                return
        from ..report.evaluation import class_table, write_page

        summary, page = describe_scores(scores, scores["balanced"]), (self.out or file.parent) / "eval.html"
        if not self.json:
            print(*aligned(class_table(scores["classes"]), left=("class",)), "", summary, sep="\n")
        try:
            write_page(page, evaluation, classifier, source, summary)
            tell([f"Page: {page}"])
        except (OSError, ValueError) as error:
            if self.out:
                raise
            tell([f"No page was written ({error}): give --out."])  # a run may be kept where none can write
