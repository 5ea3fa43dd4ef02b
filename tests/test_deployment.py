"""Quantising and exporting work after `attach` and `fuse`, as they did before."""

import copy
from pathlib import Path

import pytest
import torch
import twins
import zoo
from parity import KINDS, TOLERANCES, assert_near
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import excite
from excite.models.export import export_onnx

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]
WITH_GATES = [name for name in twins.MODELS if not name.startswith("fused")]


def in_float32(name):
    """In eval mode, with an input."""
    return *(model.float().eval() for model in twins.build(name)), torch.randn(16, 8, 6, 6)


def error(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())


def quantised(model, x, is_trained=False):
    model = copy.deepcopy(model).train(is_trained)
    if is_trained:
        observed = quantize_fx.prepare_qat_fx(model, quantization.get_default_qat_qconfig_mapping("x86"), (x,))
        observed(x).sum().backward()
        assert all(p.grad is not None for p in observed.parameters())
    else:
        observed = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping("x86"), (x,))
    observed.eval()(x)
    return quantize_fx.convert_fx(observed)


@pytest.mark.parametrize("name", WITH_GATES)
def test_dynamic_quantisation(name):
    model, twin, x = in_float32(name)
    model(x)
    found, expected = (quantization.quantize_dynamic(m, {nn.Linear})(x) for m in (model, twin))
    assert_near(found, expected, 2e-3)


@pytest.mark.parametrize("name", WITH_GATES)
def test_fx_quantisation(name):
    model, _, x = in_float32(name)
    y = (small := quantised(model, x))(x)
    assert error(y, model(x)) < 0.1
    assert torch.equal(torch.jit._script.script(small)(x), y)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_fx_traces_other_precisions(kind, dtype):
    model, _, x = (part.to(dtype) for part in in_float32(f"{kind} in own"))
    y = torch.fx.symbolic_trace(model)(x)
    assert y.dtype is dtype
    assert_near(y, model(x), TOLERANCES[dtype])


@pytest.mark.parametrize("name", twins.FUSABLE)
def test_fx_quantisation_of_a_fused_model_is_that_of_the_original(name):
    model, twin, x = in_float32(f"fused {name}")
    assert torch.equal(quantised(model, x)(x), quantised(twin, x)(x))


@pytest.mark.parametrize("kind", KINDS)
def test_quantisation_aware_training(kind):
    model, _, x = in_float32(f"{kind} in torchvision")
    model = zoo.warmed(model, x)
    assert error(quantised(model, x, is_trained=True)(x), model(x)) < 0.2


@pytest.mark.parametrize("kind", KINDS)
def test_fx_runs_the_hook_of_a_gate_once(kind):
    model, _, x = in_float32(f"{kind} in torchvision")
    for gate in excite.surgery.hosting.installing.attached(model).values():
        gate.register_forward_hook(lambda module, args, y: y / 2)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))
    assert error(quantised(model, x)(x), model(x)) < 0.1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("exporter", ["opset 12", "torch", "excite"])
def test_onnxruntime_can_prepare_an_export_for_quantising(kind, exporter, tmp_path):
    import onnxruntime
    from onnxruntime.quantization.shape_inference import quant_pre_process

    model = zoo.shake_gates(excite.create_model("resnet8", kind, 4, image_size=32, stages=2), 1.0).eval()
    x, exported, prepared = torch.randn(3, 3, 24, 40), tmp_path / "exported.onnx", tmp_path / "prepared.onnx"
    if exporter == "excite":
        Path(exported).write_bytes(export_onnx(model, (32, 32), {})[0])
    elif exporter == "torch":
        torch.onnx.export(model, (x,), exported, input_names=["image"], external_data=False)
    else:
        free = {"image": {0: "batch", 2: "height", 3: "width"}}
        example = (torch.randn(1, 3, 32, 32),)
        torch.onnx.export(
            model, example, exported, input_names=["image"], dynamic_axes=free, opset_version=12, dynamo=False
        )
    quant_pre_process(exported, prepared)
    (y,) = onnxruntime.InferenceSession(prepared).run(None, {"image": x.numpy()})
    assert_near(torch.from_numpy(y), model(x), 1e-4)
