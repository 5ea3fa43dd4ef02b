import io
import shutil
import struct
import threading
import time
import unicodedata
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pictures import write_class, write_folder
from PIL import Image, ImageCms

from excite.data import store
from excite.data.dataset import Splitting, check_trainable, load_dataset
from excite.data.decode import Frame, decode
from excite.data.sources import open_source
from excite.data.splits import assign_folds
from excite.data.transforms import DRAWS, Preprocessing, Transform

CPU = torch.device("cpu")


def load(root, shape=(12, 12), **splitting):
    source = open_source(str(root))
    check_trainable(source)
    return load_dataset(source, Frame(shape), Splitting(**splitting), None, lambda count: None)


@pytest.mark.parametrize("held_out", ["val", "valid", "Validation", "test"])
def test_labels_go_by_name(tmp_path, held_out):
    write_folder(tmp_path / "Train", "abé", 4, suffix=".JPG")
    write_folder(tmp_path / held_out, ["b", unicodedata.normalize("NFD", "é")], 2)
    data = load(tmp_path)
    assert data.classes == ["a", "b", "é"]
    assert data.labels[data.test].tolist() == [1, 1, 2, 2]
    write_class(tmp_path / held_out / "zebra", 1)
    with pytest.raises(ValueError, match="'zebra'"):
        load(tmp_path)


def test_with_three_splits_the_curves_watch_validation(tmp_path):
    for split, count in [("train", 4), ("val", 2), ("test", 1)]:
        write_folder(tmp_path / split, count=count)
    data = load(tmp_path)
    assert (len(data.train), len(data.watched), len(data.test)) == (12, 6, 3)


def test_clutter_and_wrapping_change_nothing(tmp_path):
    root = write_folder(tmp_path / "download" / "photos", ["car", "train", "ship"])
    clean = load(root).fingerprint
    for folder in (root / ".ipynb_checkpoints", root / "__MACOSX" / "car", root / "car" / ".ipynb_checkpoints"):
        write_class(folder, 1)
    for name in ("LICENSE.txt", "car/._0.png", "car/Thumbs.db", "car/0.dng"):
        (root / name).write_text("x")
    (root / "car" / "loop").symlink_to(root / "car")
    data = load(tmp_path / "download")
    assert data.fingerprint == clean
    assert len(data.labels) == 30


def test_splits_without_class_folders_are_not_taken_for_classes(tmp_path):
    with pytest.raises(ValueError, match="found no classes"):
        load(write_folder(tmp_path, ["train", "test"]))


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT")
    )


def test_every_bad_file_is_named(tmp_path):
    write_folder(tmp_path, size=(80, 80), suffix=".jpg")
    (tmp_path / "a/1.jpg").write_bytes((tmp_path / "a/1.jpg").read_bytes()[:1500])
    (tmp_path / "b/2.jpg").write_bytes(b"")
    (tmp_path / "c/huge.png").write_bytes(png_header(25_000, 25_000))
    (tmp_path / "c/huger.png").write_bytes(png_header(90_000, 90_000))
    with pytest.raises(
        ValueError, match=r"(?s)4 images.*1\.jpg: .*truncated.*2\.jpg: .*empty.*huge\.png: .*limit.*huger\.png: .*limit"
    ):
        load(tmp_path)


def test_copies_are_reported(tmp_path):
    write_folder(tmp_path / "train")
    write_folder(tmp_path / "test", count=2)
    shutil.copy(tmp_path / "train/a/3.png", tmp_path / "test/a/copy.png")
    shutil.copy(tmp_path / "train/b/3.png", tmp_path / "train/c/copy.png")
    leak, clash = load(tmp_path).notes
    assert "test/a/copy.png is train/a/3.png" in leak
    assert "train/b/3.png is train/c/copy.png" in clash


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 60)), min_size=1, max_size=200))
def test_an_automatic_split_never_separates_copies(items):
    labels, digests = np.array(items).T
    folds = assign_folds(labels, digests, digests)
    for fold in range(folds.max() + 1):
        assert not set(digests[folds == fold]) & set(digests[folds != fold])
    assert all(len(set(folds[labels == label]) - {-1}) > 1 or -1 in folds[labels == label] for label in set(labels))


def test_an_automatic_split_is_stratified():
    labels = np.repeat([0, 1, 2, 3], [100, 10, 2, 1])
    test = assign_folds(labels, np.arange(113), np.random.default_rng(0).permutation(113)) == 0
    assert np.bincount(labels[test], minlength=4).tolist() == [20, 2, 1, 0]


def decoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    file.seek(0)
    return decode(file, Frame((8, 8))).pixels.astype(int)


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.fromarray(np.full((9, 20), 128 * 257, np.uint16)), {}, (128, 128, 128)),
        (Image.fromarray(np.full((8, 8), 77, np.uint16)), {"transparency": 77}, (255, 255, 255)),
        (Image.new("F", (8, 8), 0.2), {"format": "TIFF"}, (51, 51, 51)),
        (Image.new("RGBA", (30, 9), (255, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), {}, (127, 127, 127)),
        (Image.new("RGB", (16, 16), (0, 51, 204)).convert("P"), {"format": "GIF"}, (0, 51, 204)),
        (Image.new("CMYK", (64, 64), (255, 0, 0, 0)), {"format": "JPEG"}, (0, 255, 255)),
        (Image.new("1", (16, 16), 1), {}, (255, 255, 255)),
        (Image.new("RGB", (8, 8), (9, 99, 199)), {"icc_profile": b"damaged"}, (9, 99, 199)),
        (
            Image.new("RGB", (8, 8), (9, 99, 199)),
            {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()},
            (9, 99, 199),
        ),
    ],
)
def test_decoding_shows_what_a_viewer_shows(image, options, colour):
    assert np.abs(decoded(image, **options) - colour).max() <= 1


def test_exif_rotation():
    image, exif = Image.fromarray(np.random.default_rng(0).integers(0, 255, (8, 12, 3), np.uint8)), Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(decoded(image.rotate(90, expand=True), exif=exif), decoded(image))


def test_streaming_from_disk_gives_the_same_batches(tmp_path, monkeypatch):
    root, batches = write_folder(tmp_path), torch.randperm(30).split(7)
    in_memory = list(load(root).store.batches(batches, CPU))
    monkeypatch.setattr(store, "IN_MEMORY_BYTES", 100)
    streamed = load(root).store
    assert streamed._held is None
    torch.testing.assert_close(list(streamed.batches(batches, CPU)), in_memory)


def test_cifar_comes_through_torchvision(monkeypatch):
    import torchvision

    class Fake:
        classes = ("x", "y")

        def __init__(self, root, train, download):
            self.targets = [1, 0, 1] if train else [0]
            self.data = np.full((len(self.targets), 32, 32, 3), train, np.uint8)

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", Fake)
    data = load("cifar10")
    assert (data.labels[data.train].tolist(), data.labels[data.test].tolist()) == ([1, 0, 1], [0])


def test_processes_that_start_together_download_cifar_once(monkeypatch, tmp_path):
    import torchvision

    downloads, all_there = [], threading.Barrier(3)

    class Fake:
        classes, targets, data = ("x", "y"), (0, 1), np.zeros((2, 32, 32, 3), np.uint8)

        def __init__(self, root, train, download):
            if not download:
                all_there.wait(60)
                raise RuntimeError("Dataset not found or corrupted")
            if "finished" not in downloads:
                downloads.append("started")
                time.sleep(0.1)
                downloads.append("finished")

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", Fake)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "hub"))
    with ThreadPoolExecutor(3) as pool:
        assert [len(source.labels) for source in pool.map(open_source, ["cifar10"] * 3)] == [4] * 3
    assert downloads == ["started", "finished"]


@given(st.integers(0, 2**31), st.sampled_from([8, 11, 32]), st.booleans())
def test_small_images_are_padded_cropped_and_flipped(seed, side, flip):
    torch.manual_seed(seed)
    images, draws, pad = torch.randint(1, 256, (3, side, side, 3), dtype=torch.uint8), torch.rand(3, DRAWS), side // 8
    batch = Transform(Preprocessing(side, side, side), CPU).augmented(images, draws, flip, 1 / 8)
    for image, (mirror, top, left, *_), result in zip(images, draws, batch, strict=True):
        top, left = int(top * (2 * pad + 1)), int(left * (2 * pad + 1))
        expected = torch.nn.functional.pad(image.permute(2, 0, 1), [pad] * 4)[:, top : top + side, left : left + side]
        torch.testing.assert_close(result, (expected.flip(2) if flip and mirror < 0.5 else expected) / 255)


def test_the_largest_crop_of_a_photo_is_the_photo():
    images = torch.randint(0, 256, (2, 10, 10, 3), dtype=torch.uint8)
    draws = torch.tensor([[0.9, 1, 0.5, 0.3, 0.3], [0.1, 1, 0.5, 0.8, 0.8]])
    batch = Transform(Preprocessing(10, 8, 10), CPU).augmented(images, draws, True, None)
    torch.testing.assert_close(batch, torch.stack([images[0], images[1].flip(1)]).permute(0, 3, 1, 2) / 255)
