import dataclasses
from dataclasses import dataclass

from .._atomic import check_replaceable, write_atomically
from .._text import safe
from .options import File, RunFolder, WithGates
from .terminal import progress_bars, tell


@dataclass(frozen=True, kw_only=True)
class Export(WithGates):
    """Write a trained model as one ONNX file, checked against PyTorch."""

    run_folder: RunFolder
    file: File
    """Such as model.onnx."""
    int8: str | None = None
    """Labelled images, as for train. Also write model.int8.onnx, calibrated on them, and compare the two files."""

    def run(self) -> None:
        import torch

        from ..data.folders import check_exists
        from ..data.sources import open_source
        from ..models.export import export_onnx, is_export
        from ..training.classifier import Classifier

        if self.file.suffix.lower() != ".onnx":  # which also keeps a slip from overwriting the weights
            raise ValueError(f"the file's name must end in .onnx, as in {self.file.stem or 'model'}.onnx")
        check_exists(self.file.parent)
        small = self.file.with_suffix(".int8.onnx")
        for path in [self.file, small] if self.int8 else [self.file]:
            check_replaceable(path, is_export)
        classifier = Classifier.of_run(self.run_folder, torch.device("cpu"))
        source = open_source(self.int8) if self.int8 else None
        metadata = {"classes": classifier.classes, "preprocessing": dataclasses.asdict(classifier.preprocessing)}
        content, difference = export_onnx(classifier.model, classifier.preprocessing.shape, metadata)
        write_atomically(self.file, content)
        print(safe(f"Wrote {self.file}. Its logits are within {difference:.1e} of PyTorch's."))
        if source is None:
            return

        from ..models.files import model_file
        from ..report.plaintext import aligned
        from ..training.shrinking import shrink
        from ..training.stored import trained_on

        with progress_bars() as progress:
            shrunk = shrink(content, classifier, source, trained_on(model_file(self.run_folder)), progress)
        write_atomically(small, shrunk.content)
        tell(shrunk.notes)
        table = {
            "file": [self.file.name, small.name],
            "top-1": [f"{value:.2%}" for value in shrunk.top1],
            "MB": [f"{len(each) / 1e6:.2f}" for each in (content, shrunk.content)],
            "ms/image": [f"{value:.2f}" for value in shrunk.ms],
        }
        print(
            safe(f"Wrote {small}, calibrated on {shrunk.calibrated:,} images."),
            "",
            *aligned(table, ("file",)),
            sep="\n",
        )
        print(f"\nThe two give the same label to {shrunk.agreement:.1%} of {shrunk.images:,} images.")
