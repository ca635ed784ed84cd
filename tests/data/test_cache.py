"""The cache is checked before it serves, and fingerprints follow the data's content."""

import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np
import pytest
from helpers import VERSION_2
from miniatures import noise, tree
from PIL import Image

import nago
from nago.data import cache as decoding
from nago.data import listing
from nago.data.formats import images

FOLDERS = {"train/a": 4, "train/b": 4, "val/a": 2, "test/b": 2}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NAGO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(listing, "INDEXED_FROM", 1)
    return tmp_path / "cache"


def loaded(root):
    small = nago.load_dataset(root)
    photos = nago.load_dataset(root, image_size=72)
    nago.load_dataset(root, splits_of=VERSION_2)
    return small.image_size, small.identity(), small.train.images.tobytes(), photos.normalisation


@pytest.mark.parametrize("damage", [lambda old: old[: len(old) // 2], lambda old: b"", lambda old: bytes(len(old))])
@pytest.mark.parametrize("pattern", ["*.npz", "*-size.json", "*.u8", "*.npy", "index", "*.crc"])
def test_a_damaged_file_in_the_cache_is_made_again(cache, pattern, damage):
    root = tree(Path("d"), FOLDERS)
    expected = loaded(root)
    paths = list(cache.rglob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(damage(path.read_bytes()))
    assert loaded(root) == expected


def test_a_read_only_cache_serves_what_it_has_and_says_what_to_do_for_the_rest(cache, monkeypatch):
    def refuse(*_, **__):  # File modes would not bind the root user.
        raise PermissionError(errno.EACCES, "Permission denied")

    root = tree(Path("d"), FOLDERS)
    expected = loaded(root)
    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    assert loaded(root) == expected
    with pytest.raises(nago.ConfigError, match="Set NAGO_CACHE"):
        nago.load_dataset(root, image_size=4)


@pytest.mark.parametrize("how", ["small", "cached photographs", "streamed"])
def test_fingerprints_follow_the_files_bytes_and_not_their_place_or_times(how, monkeypatch):
    def keys(root):
        data = nago.load_dataset(root, image_size=8 if how == "small" else 72)
        return np.array([data.identity(), data.identity(validation=True), data.test.fingerprint()])

    if how == "streamed":
        monkeypatch.setattr(images, "CACHED_PIXELS", 0)
    root = tree(Path("d"), FOLDERS)
    before = keys(root)
    assert (keys(shutil.copytree(root, "copy", copy_function=shutil.copy)) == before).all()
    for seed, (name, changed) in enumerate([("test/b", [0, 0, 1]), ("val/a", [0, 1, 0]), ("train/a", [1, 1, 0])]):
        status = (path := root / name / "1.bmp").stat()
        noise(path, 99 + seed)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        after = keys(root)
        assert (after != before).tolist() == changed
        before = after


def test_the_fingerprint_of_arrays_follows_their_pixels_labels_and_rows():
    split = nago.Split(np.zeros((4, 2, 2, 1), np.uint8), np.array([0, 0, 1, 1]))
    others = replace(split, labels=np.array([0, 1, 1, 1])), replace(split, rows=np.arange(3))
    found = {part.fingerprint() for part in (split, *others)}
    split.images[3, 1, 1] = 1
    assert len(found | {split.fingerprint()}) == 4


def test_a_folders_split_with_other_images_has_another_fingerprint():
    split = nago.load_dataset(tree(Path("d"), FOLDERS)).train
    assert replace(split, images=255 - split.images).fingerprint() != split.fingerprint()


@pytest.mark.parametrize("limit", [0, images.CACHED_PIXELS])
def test_a_loaded_dataset_outlives_a_change_of_working_folder(limit, monkeypatch):
    monkeypatch.setenv("NAGO_CACHE", "relative")
    monkeypatch.setattr(images, "CACHED_PIXELS", limit)
    data = nago.load_dataset(tree(Path("d"), FOLDERS), image_size=72)
    before = data.train.some_pixels().tobytes(), data.identity()
    tree(Path("elsewhere/d"), dict(reversed(FOLDERS.items())))
    monkeypatch.chdir("elsewhere")
    assert (data.train.some_pixels().tobytes(), data.identity()) == before


def test_a_replaced_file_is_noticed_among_very_many_streamed_ones(monkeypatch):
    monkeypatch.setattr(images, "CACHED_PIXELS", 0)
    monkeypatch.setattr(listing, "STAMPED_UP_TO", 1)
    root = tree(Path("d"), FOLDERS)
    os.utime(root / "train/a", (1, 1))
    before = nago.load_dataset(root, image_size=72).train.keys
    (root / "train/a/1.bmp").unlink()
    noise(root / "train/a/1.bmp", 999)
    assert (nago.load_dataset(root, image_size=72).train.keys != before).sum() == 1


def test_large_photographs_are_decoded_once_for_all_sizes_with_the_pixels_of_a_direct_decoding(monkeypatch):
    rng = np.random.default_rng(0)
    shapes = [(1100, 1500), (1507, 1033), (1200, 1200), (300, 400)]
    for number, shape in enumerate(shapes * 2):
        (folder := Path("photos", "train", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[274] = 1 + number
        noise = Image.fromarray(rng.integers(256, size=(40, 40, 3), dtype=np.uint8))
        noise.resize(shape).save(folder / f"{number}.{'png' if number == 6 else 'jpg'}", exif=exif)
    nago.load_dataset("photos", image_size=32)
    opened, decode = [], decoding.decode
    monkeypatch.setattr(
        decoding, "decode", lambda file, *others: opened.append(Path(file).name) or decode(file, *others)
    )
    monkeypatch.setattr(decoding.images, "decode_draft", None)
    train = nago.load_dataset("photos", image_size="48x64").train
    assert set(opened) <= {"3.jpg", "6.png", "7.jpg"}
    for row in train.rows:
        [file] = Path("photos").rglob(Path(train.names[row]).name)
        assert np.array_equal(train.array[row], decode(file, (48, 64), decoding.images.whole))
