import os

import numpy as np
import pytest
import torch
from helpers import image_folder
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import nago
from nago.data import augment, batches, cache


def test_hidden_files_are_skipped_and_odd_names_kept(tmp_path, caplog):
    root = image_folder(tmp_path / "images", count=4)
    image_folder(root / ".ipynb_checkpoints")
    image_folder(root / "__MACOSX")
    for name in ".DS_Store", "._a.jpg", "Thumbs.db":
        (root / "red" / name).write_bytes(b"junk")
    for name in "B.JPG", "c d.JPEG":
        Image.new("RGB", (12, 12), "red").save(root / "red" / name)
    data = nago.load_dataset(root)
    assert data.class_names == ("blue", "red")
    assert len(data.train) + len(data.test) == 10
    assert "Skipped 3 files" in caplog.text


def test_odd_images_get_their_right_colours_and_broken_ones_are_named(tmp_path, caplog):
    root = image_folder(tmp_path / "images" / "train", count=1)
    image_folder(tmp_path / "images" / "test", count=1)
    odd = root / "zodd"
    odd.mkdir()
    Image.new("L", (12, 12), 100).save(odd / "a.png")
    Image.new("CMYK", (12, 12), (255, 0, 0, 0)).save(odd / "b.jpg")
    Image.new("RGBA", (12, 12), (0, 0, 0, 0)).save(odd / "c.png")
    Image.new("RGB", (12, 12), (10, 200, 30)).save(odd / "d.jpg", "BMP")
    Image.fromarray(np.full((12, 12), 128 * 257, np.uint16)).save(odd / "e.png")
    Image.effect_noise((12, 12), 90).save(odd / "half.jpg", quality=100)
    os.truncate(odd / "half.jpg", (odd / "half.jpg").stat().st_size - 100)
    (odd / "empty.jpg").touch()
    train = nago.load_dataset(root.parent).train
    expected = [(100, 100, 100), (0, 255, 255), (255, 255, 255), (10, 200, 30), (128, 128, 128)]
    np.testing.assert_allclose(train.images[train.labels == 2, 5, 5], expected, atol=2)
    assert "half.jpg" in caplog.text
    assert "empty.jpg" in caplog.text


def test_a_folder_is_decoded_once_outside_itself_and_again_when_it_changes(tmp_path, monkeypatch):
    root, decoded, decode = image_folder(tmp_path / "images"), [], cache.decode
    monkeypatch.setattr(cache, "decode", lambda path, *rest: decoded.append(path) or decode(path, *rest))
    before = sorted(root.rglob("*"))
    nago.load_dataset(root), nago.load_dataset(root)
    assert (len(decoded), sorted(root.rglob("*"))) == (20, before)
    Image.new("RGB", (12, 12), "white").save(root / "blue" / "0.png")
    data = nago.load_dataset(root)
    assert any((image == 255).all() for image in (*data.train.images, *data.test.images))


@pytest.mark.parametrize(
    ("sizes", "side"),
    [
        ([(64, 64)] * 2, 64),
        ([(100, 70)] * 2, (70, 100)),
        ([(640, 480)] * 2, 224),
        ([(30, 31), (55, 52)], 32),
        ([(200, 20), (240, 24)], (22, 220)),
    ],
)
def test_a_folder_trains_near_its_own_size_and_at_most_at_a_photographs(tmp_path, sizes, side):
    for name, size in zip(("blue", "red"), sizes, strict=True):
        image_folder(tmp_path / "images", [name], 2, size)
    assert nago.describe_dataset("images") == nago.load_dataset("images").info
    assert nago.describe_dataset("images").image_size == side


def test_a_test_split_that_lacks_a_class_keeps_the_training_labels(tmp_path):
    image_folder(tmp_path / "images" / "train")
    image_folder(tmp_path / "images" / "val", ["red"])
    assert set(nago.load_dataset("images").test.labels) == {1}


def test_digits_are_described_as_they_load():
    assert nago.describe_dataset("digits") == nago.load_dataset("digits").info


@given(counts=st.lists(st.integers(5, 60), min_size=2, max_size=6), seed=st.integers(0, 99))
def test_the_validation_split_is_stratified_seeded_and_apart_from_training(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    data = nago.Dataset(nago.Split(np.arange(len(labels)).reshape(-1, 1, 1, 1), labels), None, counts)
    split = data.for_search(len(labels) // 2, len(labels) // 4, seed)
    assert not set(split.train.rows) & set(split.test.rows)
    assert (split.test.rows == data.for_search(None, len(labels) // 4, seed).test.rows).all()
    shares = np.array(counts) * len(split.test) / len(labels)
    assert abs(np.bincount(labels[split.test.rows], minlength=len(counts)) - shares).max() <= 1.5


def test_crops_are_windows_of_the_padded_image_and_cover_every_place():
    image, generator = torch.rand(1, 6, 6, 1), torch.Generator().manual_seed(0)
    padded = np.pad(image[0, :, :, 0].numpy(), 1)
    windows = {padded[y : y + 6, x : x + 6][:, ::way].tobytes() for y in range(3) for x in range(3) for way in (1, -1)}
    assert {x.numpy().tobytes() for x in augment.shift_and_flip(image.repeat(300, 1, 1, 1), 1, generator)} == windows


def test_cutout_removes_the_expected_area():
    holes = (augment.cut_out(torch.ones(2000, 32, 32, 1), 16, torch.Generator().manual_seed(0)) == 0).sum((1, 2, 3))
    assert (holes.min(), holes.max()) == (64, 256)
    assert holes.float().mean() == pytest.approx(14**2, rel=0.03)


@pytest.mark.parametrize("kind", ["none", "crop", "photo"])
def test_held_and_streamed_data_give_the_same_epoch(kind, monkeypatch):
    split = nago.Split(np.random.default_rng(0).integers(256, size=(21, 10, 10, 3), dtype=np.uint8), np.arange(21))

    def epoch():
        return list(batches.Batches(split, 8, [0.5] * 3, [0.2] * 3, torch.device("cpu")).shuffled(5, kind, 2, seed=1))

    held = epoch()
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    torch.testing.assert_close(epoch(), held)
    assert {x.shape for x, _ in held} == {(5, 3, 8, 8)}
    assert len(torch.cat([labels for _, labels in held]).unique()) == 20
