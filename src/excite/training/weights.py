"""`--weights`: a user's own model as the start of a job."""

import dataclasses
import hashlib
import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from .._sizes import Shape, briefly
from ..data.folders import check_exists
from ..data.formats import open_file
from ..data.transforms import Preprocessing
from ..models import load
from ..models.backbones import Architecture, build
from ..models.factory import complete
from ..models.files import model_file, read_header
from ..surgery.checkpoints import restore_gates, sites_in, unwrapped
from ..surgery.weights import load_checked
from .optimisers import head_of
from .stored import described, trained_on
from .variants import Variant


class Weights:
    """A run, one of Excite's model files, or a plain checkpoint. It holds no tensor, so it is cheap to pickle."""

    def __init__(self, path: Path) -> None:
        check_exists(path)
        self.path = model_file(path).absolute()
        try:
            with open_file(self.path) as file:
                self._is_safetensors = file.read(9)[8:] == b"{"  # after the length of its header
                file.seek(0)
                self.digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]  # type: ignore[call-overload]
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        header = (read_header(self.path) if self._is_safetensors else None) or {}
        self.model: str | None = None
        self.kind: str | None = None  # of its gates
        self.classes: list[str] | None = None
        self.preprocessing: Preprocessing | None = None
        if header.get("architecture"):
            model: Any = load(self.path)
            self.model, self.kind = model.excite_architecture.name, next((s["kind"] for s in header["sites"]), None)
            self.classes, self.preprocessing = described(model, self.path)
        else:
            self.kind = next((site.kind for site in sites_in(self._state(nn.Module()))), None)
        self.known = trained_on(self.path)

    def check(self, variant: Variant) -> None:
        if self.model not in (None, variant.model):
            raise ValueError(f"--weights holds a {self.model}, not a {variant.model}: leave out --model")
        if self.kind not in (None, variant.attention):
            raise ValueError(
                f"--weights has trained {self.kind} gates, without which it is another model: only --attention "
                f"{self.kind} can go on from it. To compare gates, start from weights that have none"
            )

    def keeps_head(self, model: str, classes: list[str]) -> bool:
        """A head stays if it is for these classes or, where their names are unknown, for as many."""
        if self.classes is not None:
            return self.classes == classes
        with torch.device("meta"):
            outline = build(Architecture(model, len(classes), 3, 224, False))
        state, head = self._state(outline), _head(outline)
        return all(key in state and state[key].shape == tensor.shape for key, tensor in head.items())

    def build(self, variant: Variant, classes: list[str], shape: Shape) -> nn.Module:
        keeps_head = self.keeps_head(variant.model, classes)
        is_whole = self.kind and self.model  # only the file's own header knows its gates
        model: Any = load(self.path) if is_whole else self._backbone(variant.model, len(classes), keeps_head)
        if is_whole and not keeps_head:
            model.reset_classifier(len(classes))
        changes: dict[str, Any] = {"num_classes": len(classes), "image_size": briefly(shape)}
        model.excite_architecture = dataclasses.replace(model.excite_architecture, **changes)
        kind = None if variant.kind == "none" or self.kind else variant.kind
        return complete(model, kind, **dict(variant.options)).train()

    def _backbone(self, name: str, classes: int, keeps_head: bool) -> nn.Module:
        stored = read_header(self.path) if self.model else None
        # A plain checkpoint does not say which stem it has.
        guesses = [Architecture(name, classes, 3, 224, small_stem) for small_stem in (False, True)]
        errors = []
        for architecture in [Architecture(**stored["architecture"] | {"num_classes": classes})] if stored else guesses:
            model = build(architecture)
            state, new = self._state(model), {} if keeps_head else _head(model)
            try:
                restore_gates(model, sites_in(state))
                load_checked(model, {key: value for key, value in state.items() if key not in new}, new)
                return model
            except ValueError as error:
                errors.append(error)
        raise ValueError(f"{self.path} is no {name}: {errors[0]}")

    def _state(self, model: nn.Module) -> dict[str, Tensor]:
        try:
            read: Any = safetensors.torch.load_file if self._is_safetensors else _unpickled
            state = read(self.path)
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
            raise ValueError(
                f"{self.path} is damaged, or holds more than tensors: save the model's state_dict()"
            ) from None
        return unwrapped(state, model)


def _unpickled(path: Path) -> Any:
    return torch.load(path, "cpu", weights_only=True)


def _head(model: nn.Module) -> dict[str, Tensor]:
    """The classifier's part of the state dict."""
    own = {parameter for head in head_of(model) for parameter in head.parameters()}
    return {name: parameter for name, parameter in model.named_parameters() if parameter in own}
