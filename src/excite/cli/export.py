import dataclasses
from dataclasses import dataclass

from .options import File, RunFolder


@dataclass(frozen=True, kw_only=True)
class Export:
    """Write a trained model as one ONNX file, checked against PyTorch."""

    run_folder: RunFolder
    file: File
    """Such as model.onnx."""

    def run(self) -> None:
        import torch

        from ..data.folders import check_exists
        from ..models.export import export_onnx
        from ..training.classifier import Classifier

        if self.file.suffix.lower() != ".onnx":  # which also keeps a slip from overwriting the weights
            raise ValueError(f"the file's name must end in .onnx, as in {self.file.stem or 'model'}.onnx")
        check_exists(self.file.parent)
        classifier = Classifier(self.run_folder, torch.device("cpu"))
        metadata = {"classes": classifier.classes, "preprocessing": dataclasses.asdict(classifier.preprocessing)}
        difference = export_onnx(classifier.model, self.file, classifier.preprocessing.size, metadata)
        print(f"Wrote {self.file}. Its logits are within {difference:.1e} of PyTorch's.")
