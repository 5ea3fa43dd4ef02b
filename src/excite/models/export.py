"""Export to one ONNX file, checked against PyTorch."""

import contextlib
import io
import json
import logging
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from .._sizes import Shape
from ..surgery.examples import noise, undisturbed


def is_export(path: Path) -> bool:
    """Whether Excite wrote this file, by the metadata at its end."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        return bool(re.search(rb'preprocessing.{2,3}\{"resize"', file.read(), re.DOTALL))


def runner(content: bytes) -> Callable[[np.ndarray], np.ndarray]:
    """From images to logits, on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle threads slow whatever runs next
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"image": images})[0]


def export_onnx(model: nn.Module, shape: Shape, metadata: dict[str, Any]) -> tuple[bytes, float]:
    """`model` with free batch and image size, and its largest difference from PyTorch.

    The input is `image`, `[N, C, H, W]`; the output `logits`. Each value of `metadata` is stored as JSON. It raises
    unless the result agrees with PyTorch at two sizes.
    """
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ValueError(f"export needs {error.name}: install Excite with its [onnx] extra") from None

    weight = next(m.weight for m in model.modules() if isinstance(m, nn.Conv2d))
    shapes = [(1, weight.size(1), *shape), (3, weight.size(1), shape[0] + 16, shape[1] + 8)]
    with undisturbed(model):
        try:
            content = _to_onnx(model, weight, min(shape), metadata)
            run = runner(content)
            inputs = [noise(weight, *each) for each in shapes]
            pairs = [(run(x.cpu().numpy()), model(x).cpu().numpy()) for x in inputs]
        except Exception as error:  # the exporter and the runtime raise many kinds
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ValueError(f"this model cannot be exported with a free image size: {cause}") from error
    differences = [float(abs(actual - expected).max()) for actual, expected in pairs]
    for difference, each, (_, expected) in zip(differences, shapes, pairs, strict=True):
        if not difference <= 1e-3 * max(1.0, float(abs(expected).max())):
            raise ValueError(f"the ONNX model differs from PyTorch by {difference:.2g} at {each}; nothing was written")
    return content, max(differences)


def _to_onnx(model: nn.Module, weight: torch.Tensor, image_size: int, metadata: dict[str, Any]) -> bytes:
    side = max(image_size, 96)  # a map that shrinks to one pixel would fix the size
    axes = {0: "batch", 2: "height", 3: "width"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        program: Any = torch.onnx.export(
            model,
            (noise(weight, 2, weight.size(1), side, side + 32),),
            input_names=["image"],
            output_names=["logits"],
            dynamic_shapes=(dict.fromkeys(axes, torch.export.Dim.DYNAMIC),),
            dynamo=True,
        )
        program.rename_axes({str(program.model.graph.inputs[0].shape[i]): name for i, name in axes.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    return program.model_proto.SerializeToString()
