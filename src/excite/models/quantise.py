"""An exported model in 8 bits, and running exported models."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

_QUANTISED = ["Conv", "Gemm", "MatMul", "Relu", "Add", "MaxPool"]


def quantised(content: bytes, batches: Iterable[np.ndarray]) -> bytes:
    """Convolutions and linear layers in int8, with the ranges that they have on these inputs."""
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._batches = iter(batches)

        def get_next(self) -> Any:
            return next(({"image": batch} for batch in self._batches), None)

    model = onnx.load_from_string(content)
    logging.disable(logging.WARNING)  # it advises preprocessing that the exporter has done
    try:
        with tempfile.TemporaryDirectory() as folder:
            # 7 bits for the weights: with 8, processors without VNNI overflow, and score far lower than others.
            path, metadata = Path(folder, "int8.onnx"), {item.key: item.value for item in model.metadata_props}
            options: dict[str, Any] = {"per_channel": True, "reduce_range": True}
            options["activation_type"] = quantization.QuantType.QUInt8
            quantization.quantize_static(model, path, Reader(), op_types_to_quantize=_QUANTISED, **options)
            result = onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)
    onnx.helper.set_model_props(result, metadata)
    return result.SerializeToString()
