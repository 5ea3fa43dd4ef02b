"""Folders as users have them: depths, shapes, groups, near copies, links and odd files."""

import io
import os
import struct

import imagecodecs
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pictures import saved, scene, write_class, write_folder
from PIL import Image, ImageEnhance, ImageOps
from test_data import load

from excite.data import copies, formats, reading
from excite.data.decode import Frame, decode
from excite.data.folders import find_images
from excite.data.transforms import DRAWS, Preprocessing, Transform
from excite.training.sizing import sizing

CPU = torch.device("cpu")


def pixels_of(data):
    return next(data.store.batches([torch.arange(len(data.labels))], CPU)).int()


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("form", ["grey.png", "grey.tif", "colour.png", "colour.tif", "alpha.png", "planes.tif"])
def test_few_bits_in_a_file_of_sixteen(tmp_path, bits, form):
    draw = np.random.default_rng(0)
    for i in range(8):  # only the last is bright: white is the data set's, not each image's
        values = draw.integers(0, 256 if i == 7 else 40, (12, 12) if "grey" in form else (12, 12, 3), np.uint8)
        saved(values, tmp_path / f"plain/{'ab'[i % 2]}/{i}.png")
        deep = (values * ((2**bits - 1) / 255)).round().astype(np.uint16)
        if "alpha" in form:
            deep = np.dstack([deep, np.full((12, 12), 65535, np.uint16)])
        (path := tmp_path / f"deep/{'ab'[i % 2]}/{i}{form}").parent.mkdir(parents=True, exist_ok=True)
        if "planes" in form:
            path.write_bytes(imagecodecs.tiff_encode(deep.transpose(2, 0, 1).copy(), planarconfig=2, photometric="rgb"))
        else:
            imagecodecs.imwrite(path, deep)
    data = load(tmp_path / "deep")
    assert data.frame.white == 2**bits - 1
    assert torch.equal(pixels_of(data), pixels_of(load(tmp_path / "plain")))


def test_an_image_far_above_the_models_white_is_refused(tmp_path):
    dim = np.full((8, 8), 2000, np.uint16)
    dim[0, 0] = 5000
    paths = [str(saved(values, tmp_path / f"{i}.png")) for i, values in enumerate((dim, dim * 10))]
    chunks = list(reading.decode_all(paths, Frame((8, 8), white=4095)))
    assert chunks[0].pixels[0, 0, :2, 0].tolist() == [255, 125]
    assert [path for chunk in chunks for path in chunk.faults] == paths[1:]


@pytest.mark.parametrize(
    ("shapes", "model", "pretrained", "expected"),
    [
        ([(32, 128)], "resnet20", False, (32, 128)),
        ([(256, 1024)], "resnet20", False, (32, 128)),
        ([(32, 128), (30, 140), (33, 120)], "resnet18", True, (128, 448)),
        ([(176, 235), (235, 176), (176, 250)], "resnet18", True, (224, 224)),
        ([(480, 640)], "vit_base_r50_s16_224", True, (224, 224)),
    ],
)
def test_the_model_sees_the_datas_own_shape(shapes, model, pretrained, expected):
    preprocessing = sizing(shapes, [model], pretrained, None, True).preprocessing
    assert preprocessing.shape == expected
    assert preprocessing.resize == preprocessing.crop


@given(st.integers(0, 2**31), st.sampled_from([None, 1 / 8]), st.booleans())
def test_augmenting_keeps_the_end_of_a_strip(seed, shift, is_tall):
    images = torch.zeros(8, 16, 128, 3, dtype=torch.uint8)
    images[:, :, :12] = 255
    images = images.transpose(1, 2) if is_tall else images
    transform = Transform(Preprocessing(*[tuple(images.shape[1:3])] * 3, whole=True), CPU)
    draws = torch.rand(8, DRAWS, generator=torch.Generator().manual_seed(seed))
    assert (transform.augmented(images, draws, True, shift).mean((1, 2, 3)) > 0.03).all()


@pytest.mark.parametrize("layout", ["{label}/p{patient}", "{label}/2026/p{patient}", "{label}/p{patient}/visit{i}"])
def test_a_patient_stays_on_one_side(tmp_path, layout):
    for patient in range(12):
        for i in range(4):  # the first patient has images in both classes
            label = "ab"[(patient or i) % 2]
            saved(
                scene([patient, i], (12, 12)), tmp_path / layout.format(label=label, patient=patient, i=i) / f"{i}.png"
            )
    data = load(tmp_path, rotates=True)
    patients = np.array(
        [next(p for p in reversed(path.split(os.sep)) if p[0] == "p") for path in find_images([tmp_path])]
    )
    assert data.fold_count == 5
    for fold in map(data.for_seed, range(5)):
        assert not set(patients[fold.train]) & set(patients[fold.test])
    assert sorted(torch.cat([data.for_seed(seed).test for seed in range(5)]).tolist()) == list(range(48))
    assert "12 subfolders" in data.notes[0]


def test_two_subfolders_are_too_few_and_it_says_so(tmp_path):
    for colour, name in enumerate(["a/day", "a/night", "b/day", "b/night"]):
        write_class(tmp_path / name, 10, colour)
    data = load(tmp_path)
    assert len(data.test) == 8
    assert "too few subfolders" in data.notes[0]


CHANGES = {
    "smaller.jpg": lambda image: image.resize((48, 36)),
    "again.webp": lambda image: image,
    "grey.png": ImageOps.grayscale,
    "darker.jpg": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "mirrored.png": ImageOps.mirror,
}


@pytest.mark.parametrize("name", CHANGES)
def test_near_copies_stay_together_and_are_reported_across_splits(tmp_path, name):
    for i in range(40):
        saved(scene(i), tmp_path / f"train/{'ab'[i % 2]}/{i:02}.png")
        saved(CHANGES[name](scene(i)), tmp_path / f"train/{'ab'[i % 2]}/{i:02}{name}")
    data = load(tmp_path, (32, 32))
    assert np.array_equal(data.units[::2], data.units[1::2])
    assert len(set(data.units)) == 40
    for i in (0, 1, 98, 99):
        saved(CHANGES[name](scene(i)).rotate(0.2), tmp_path / f"test/{'ab'[i % 2]}/{i}{name}")
    assert "2 of the 4 test images have a copy" in load(tmp_path, (32, 32)).notes[0]


def test_a_fixed_view_and_drawn_shapes_are_no_copies(tmp_path):
    draw = np.random.default_rng(0)
    for i in range(40):
        view, (top, left) = np.array(scene(0, (32, 32))), draw.integers(0, 26, 2)
        view[top : top + 6, left : left + 6] = 255 * (i % 2)
        saved(view, tmp_path / f"view/{'ab'[i % 2]}/{i}.png")
        stripes = np.indices((32, 32))[i % 2] // 4 % 2 * 200 + draw.integers(0, 20, (32, 32))
        saved(stripes.astype(np.uint8), tmp_path / f"shapes/{'ab'[i % 2]}/{i}.png")
    assert len(set(load(tmp_path / "view", (32, 32)).units)) > 36
    assert len(set(load(tmp_path / "shapes", (32, 32)).units)) == 40


def test_copies_are_found_among_many_by_comparing_few(monkeypatch):
    draw, compared, directions = np.random.default_rng(0), [], copies._directions
    originals = draw.normal(0, 30, (10_000, 256))
    sketched = np.concatenate([originals, originals + draw.normal(0, 3, originals.shape)]).clip(-127, 127)
    monkeypatch.setattr(
        copies, "_directions", lambda rows, common: compared.append(len(rows)) or directions(rows, common)
    )
    (first, second), _ = copies.near_pairs(sketched.astype(np.int8))
    assert np.array_equal(second - first, np.full(len(first), 10_000))
    assert len(first) > 9_990
    assert sum(compared) < 5 * len(sketched)


@pytest.mark.parametrize(
    ("link", "target", "words"),
    [
        ("d", "gone", "d is a link to nothing"),
        ("a/more", "gone", "more is a link to nothing"),
        ("a/x.jpg", "gone", "x.jpg: it is a link to nothing"),
        ("d", ".", "d is a link to a folder that holds it"),
        ("a/up", "..", "up is a link to a folder that holds it"),
        ("a/up", "../..", "up is a link to a folder that holds it"),
    ],
)
def test_a_bad_link_is_named(tmp_path, link, target, words):
    (write_folder(tmp_path / "photos") / link).symlink_to(target)
    with pytest.raises(ValueError, match=words):
        load(tmp_path / "photos")


def test_links_to_classes_elsewhere_are_followed(tmp_path):
    write_folder(tmp_path / "store")
    (tmp_path / "view").mkdir()
    for name in "abc":
        (tmp_path / "view" / name).symlink_to(tmp_path / "store" / name)
    assert load(tmp_path / "view").fingerprint == load(tmp_path / "store").fingerprint


def test_a_class_called_train(tmp_path):
    assert load(write_folder(tmp_path / "flat", ["car", "test", "train"])).classes == ["car", "test", "train"]
    with pytest.raises(ValueError, match="train may be a split, or a class beside car"):
        load(write_folder(tmp_path / "deep", ["car", "train/steam", "train/diesel"]))


def test_images_go_by_their_content(tmp_path):
    root = write_folder(tmp_path)
    clean = load(root).fingerprint
    for old, new in [("a/0.png", "a/0"), ("a/1.png", "a/1.png_large"), ("b/2.png", "b/2.txt")]:
        (root / old).rename(root / new)
    (root / "c/notes").write_text("BMW, P6 and others")
    data = load(root)
    assert data.fingerprint == clean
    assert f"Ignored 1 file that held no image, such as c{os.sep}notes" in data.notes[0]


def test_heic_is_read_or_else_named(tmp_path, monkeypatch):
    assert "HEIF" in formats._formats()
    path = saved(Image.new("RGB", (64, 48), (200, 40, 90)), tmp_path / "IMG_1.HEIC", quality=95)
    (chunk,) = reading.decode_all(find_images([tmp_path]), Frame((8, 8)))
    assert np.abs(chunk.pixels.astype(int) - (200, 40, 90)).max() <= 3
    monkeypatch.setattr(formats, "_formats", lambda: ["PNG"])
    (chunk,) = reading.decode_all(find_images([tmp_path]), Frame((8, 8)))
    assert "[heic] extra" in chunk.faults[str(path)]


@pytest.mark.skipif(os.name != "posix", reason="makes a named pipe")
def test_files_that_would_be_misread_or_hang_are_named(tmp_path):
    root = write_folder(tmp_path)
    saved(scene(0), root / "a/pyramid.tif", save_all=True, append_images=[scene(0, (24, 18))])
    saved(scene(0), root / "a/stack.tif", save_all=True, append_images=[scene(1)])
    saved(scene(0), root / "b/raw.nef", format="TIFF")
    os.mkfifo(root / "c/pipe.jpg")
    os.mkfifo(root / "c/pipe")
    with pytest.raises(ValueError, match=r"(?s)^3 images.*stack.*several pages.*raw\.nef.*convert.*pipe\.jpg.*regular"):
        load(root)


def exif_with(*entries):
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + fields + bytes(4)


TURNED = (0x0112, 3, 1, b"\x06\0\0\0")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "is_turned"),
    [
        (b"Exif\0\0not a TIFF header", False),
        (exif_with(TURNED)[:17], False),
        (exif_with((0x0112, 2, 3, b"up\0\0")), False),
        (exif_with(TURNED, (0x011A, 2, 3, b"72\0\0")), True),
        (exif_with(TURNED, (0x8769, 4, 1, b"\xff\xff\xff\x7f")), True),
    ],
)
def test_malformed_exif_is_read_as_viewers_do(format, exif, is_turned):
    def decoded(**options):
        scene(0, (16, 16)).save(file := io.BytesIO(), format, **options)
        return decode(io.BytesIO(file.getvalue()), Frame((16, 16))).pixels

    assert np.array_equal(decoded(exif=exif), np.rot90(decoded(), -is_turned))
