"""The recipe of docs/yolo.md, offline, in a process of its own: Ultralytics patches torch when it is imported."""

import pytest
from examples import python_of
from PIL import Image, ImageDraw

CHECK = """
import torch
gates = excite.surgery.hosting.installing.attached(model.model)
assert len(gates) > 8
assert not any(hasattr(m, "bn") for m in model.model.modules() if type(m).__name__ == "Conv"), "not folded"
with excite.record(model.model) as values:
    results = model.predict("photo.jpg", imgsz=64, conf=0, device="cpu")
assert len(values) == len(gates) and len(results[0].boxes)
factors = [factor for value in values.values() for factor in vars(value).values() if factor is not None]
assert any((factor != 1).any() for factor in factors), "not trained"
x, unfolded = torch.rand(1, 3, 64, 64), YOLO(checkpoint).model
torch.testing.assert_close(model.model(x)[0], unfolded(x)[0], atol=1e-3, rtol=1e-3)
trainer.__class__ = AttentionTrainer
resumed = trainer.get_model(unfolded.yaml, unfolded, False)
torch.testing.assert_close(resumed.state_dict(), unfolded.state_dict())
assert not any(name.startswith("model.23") for name in gates), "in the head"
assert list(excite.surgery.hosting.installing.attached(neck.model))[0] == "model.13.output_timm_coord"
"""
GOING_ON = """
import pytest
assert study["cbam"].score is not None and study.results["notes"] == [], study
def stop(trainer): raise KeyboardInterrupt
more = YOLO(checkpoint)
more.add_callback("on_model_save", stop)
with pytest.raises(KeyboardInterrupt):
    more.train(**dict(data="data.yaml", {0}) | dict(epochs=2))
last = YOLO(more.trainer.last)
last.train(resume=True)
assert last.trainer.start_epoch == 1
assert excite.surgery.hosting.installing.attached(last.model).keys() == gates.keys()
with pytest.raises(ValueError, match="several GPUs"):
    last.train(data="data.yaml", device=[0, 1])
with pytest.raises(ValueError, match="pass its .model"):
    excite.attach(YOLO("yolo11n.yaml"), "se")
"""


@pytest.mark.parametrize("kind", ["cbam", "sk", "gct"])
def test_yolo_trains_reloads_folds_and_predicts(kind, tmp_path, python):
    for folder in ("images", "labels", "settings/Ultralytics"):
        (tmp_path / folder).mkdir(parents=True)
    for i in range(8):
        image = Image.new("RGB", (64, 64), (20 * i, 90, 90))
        ImageDraw.Draw(image).rectangle((4 * i, 16, 4 * i + 32, 48), "white")
        image.save(tmp_path / f"images/{i}.jpg")
        (tmp_path / f"labels/{i}.txt").write_text(f"0 {(4 * i + 16) / 64} 0.5 0.5 0.5\n")
    image.save(tmp_path / "photo.jpg")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [box]\n")
    (tmp_path / "settings/Ultralytics/Arial.ttf").touch()  # or it would be downloaded

    small = "epochs=1, imgsz=64, batch=2, nbs=2, warmup_epochs=0, workers=0, plots=False, amp=False, device='cpu'"
    recipe = python_of("docs/yolo.md").replace("yolo11n.pt", "yolo11n.yaml").replace("epochs=100", small)
    recipe = recipe.replace('"cbam"', repr(kind)).replace("checkpoint = ", "trainer = model.trainer\ncheckpoint = ")
    recipe, study = recipe.split("study = ")
    code = (
        recipe + CHECK + (f"study = {study.replace('seeds=3', 'seeds=1')}{GOING_ON.format(small)}" * (kind == "cbam"))
    )
    python(code, YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(tmp_path / "settings"))


def test_yolo_counts_flops_and_exports_at_opset_12(tmp_path, python):
    (tmp_path / "settings/Ultralytics").mkdir(parents=True)
    code = """
import onnxruntime, torch, excite, parity, zoo
from onnxruntime.quantization.shape_inference import quant_pre_process
from ultralytics import YOLO
from ultralytics.utils.torch_utils import get_flops

x = torch.rand(1, 3, 64, 64)
for kind in parity.KINDS:
    yolo = YOLO("yolo11n.yaml")
    plain = get_flops(yolo.model, 64)
    excite.attach(yolo.model, kind, x, sites=["model.0", "model.2"])
    assert get_flops(yolo.model, 64) > 0.99 * plain > 0, kind
    expected = zoo.warmed(zoo.shake_gates(yolo.model), x)(x)[0]
    quant_pre_process(yolo.export(format="onnx", opset=12, imgsz=64, simplify=False), "prepared.onnx")
    (found,) = onnxruntime.InferenceSession("prepared.onnx").run(None, {"images": x.numpy()})
    parity.assert_near(torch.from_numpy(found), expected, 1e-3, kind)
"""
    python(code, YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(tmp_path / "settings"))
