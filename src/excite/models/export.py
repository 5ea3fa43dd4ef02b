"""Export to one ONNX file, checked against PyTorch."""

import contextlib
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._atomic import write_atomically
from ..surgery.examples import noise, undisturbed


def export_onnx(model: nn.Module, path: Path, image_size: int, metadata: dict[str, Any]) -> float:
    """Write `model` with free batch and image size, and return its largest difference from PyTorch.

    The input is `image`, `[N, C, H, W]`; the output `logits`. Each value of `metadata` is stored as JSON. Nothing is
    written unless the file agrees with PyTorch at two sizes.
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ValueError(f"export needs {error.name}: install Excite with its [onnx] extra") from None

    weight = next(m.weight for m in model.modules() if isinstance(m, nn.Conv2d))
    channels, free = weight.size(1), torch.export.Dim.DYNAMIC
    side = max(image_size, 96)  # a map that shrinks to one pixel would fix the size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with undisturbed(model), warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        program = torch.onnx.export(
            model,
            (noise(weight, 2, channels, side, side + 32),),
            input_names=["image"],
            output_names=["logits"],
            dynamic_shapes=({0: free, 2: free, 3: free},),
            dynamo=True,
        )
        assert program is not None
        program.rename_axes({str(program.model.graph.inputs[0].shape[i]): name for i, name in _AXES.items()})  # type: ignore[index]
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with the paths of this machine
        program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
        content = program.model_proto.SerializeToString()

        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        worst = 0.0
        for shape in ((1, channels, image_size, image_size), (3, channels, image_size + 16, image_size + 8)):
            x = noise(weight, *shape)
            expected = model(x).cpu()
            actual = torch.from_numpy(session.run(None, {"image": x.cpu().numpy()})[0])
            difference = float((actual - expected).abs().max())
            if not difference <= 1e-3 * max(1.0, float(expected.abs().max())):
                raise ValueError(f"the ONNX model differs from PyTorch by {difference:.2g} at {shape}; nothing written")
            worst = max(worst, difference)
    write_atomically(path, content)
    return worst


_AXES = {0: "batch", 2: "height", 3: "width"}
