"""Data version 1 gives what the first release gave. The figures here were taken from that release."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import VERSION_1, VERSION_2
from miniatures import noise, tree

import nago

FOLDERS = {
    "bare": {"a": 30, "b": 6, "c": 2, "d": 1},
    "three splits": {"train/a": 20, "train/b": 9, "val/a": 3, "val/b": 3, "test/b": 2},
    "splits as classes": {"training_set/a": 8, "training_set/b": 8, "test_set/a": 5, "test_set/b": 5},
    "ignored eval": {"train/a": 12, "train/b": 12, "eval/a": 2, "eval/b": 2},
}
RELEASED = {
    "bare": ("80/20", 4, 34, "207fd1332e9abc1b", "25cc3b1b3fb4"),
    "three splits": ("test folder", 2, 35, "1c10b66217981f43", "13ff2eaf054c"),
    "splits as classes": ("80/20", 2, 25, "6b906adaebd8fe16", "b292f691b534"),
    "ignored eval": ("80/20", 2, 23, "56647a560974f274", "eef02ffafbe0"),
    "digits": ("80/20", 10, 1433, "44f2a74d861acf6f", "f22c2d237bfa"),
}


def make(layout):
    """With copies, a broken file and a dead link among the training images."""
    if layout == "digits":
        return layout
    root = tree(Path("d"), FOLDERS[layout])
    first = root / next(iter(FOLDERS[layout]))
    for index in range(6):
        shutil.copy(first / f"{index}.bmp", first / f"copy {index}.bmp")
    (first / "broken.bmp").touch()
    (first / "dead.bmp").symlink_to("nowhere")
    return root


def figures(data):
    search = data.for_search(8, 6, seed=3)
    digest = hashlib.sha256()
    for part in data.train, data.test, data.subset(9, seed=1).train, search.train, search.test:
        digest.update(part.rows.tobytes() + part.labels.tobytes() + part.images.tobytes())
    return data.split, len(data.class_names), len(data.train), data.fingerprint, digest.hexdigest()[:12]


@pytest.mark.parametrize("layout", RELEASED)
def test_version_1_gives_the_released_splits_pixels_and_fingerprint(layout):
    source = make(layout)
    nago.load_dataset(source)  # The newer version's cache must not be mistaken for it.
    data = nago.load_dataset(source, splits_of=VERSION_1)
    assert figures(data) == RELEASED[layout]
    assert (data.version, data.validation, data.identity()) == (1, None, data.fingerprint)
    assert nago.check_dataset(source, splits_of=VERSION_1)["images"] == {
        "train": len(data.train),
        "test": len(data.test),
    }


def test_without_copies_and_rare_classes_versions_1_and_2_split_alike():
    assert figures(nago.load_dataset("digits")) == RELEASED["digits"]
    root = tree(Path("d"), {"a": 21, "b": 17})
    assert figures(nago.load_dataset(root, splits_of=VERSION_2)) == figures(
        nago.load_dataset(root, splits_of=VERSION_1)
    )


def test_a_dataset_keeps_its_version_unless_another_is_asked_for():
    old = nago.load_dataset(nago.load_dataset("digits"), splits_of=VERSION_1)
    assert (old.version, nago.load_dataset(old).version) == (1, 1)


@pytest.mark.parametrize("function", [nago.load_dataset, nago.describe_dataset, nago.check_dataset])
def test_the_splits_of_what_is_no_stored_work_are_refused(function):
    with pytest.raises(nago.ConfigError, match="no run and no study"):
        function("digits", splits_of=".")


BAD_EXIF = {
    "garbage": b"Exif\0\0" + b"junk" * 9,
    "cut short": b"Exif\0\0II*\0\x08",
    # Turned on its side, and with text where the resolution's fraction belongs.
    "wrong type": b"Exif\0\0II*\0\x08\0\0\0\x02\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0"
    b"\x1a\x01\x02\0\x02\0\0\0a\0\0\0\0\0\0\0",
}


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("image_size", [8, 72])
@pytest.mark.parametrize("fault", BAD_EXIF)
def test_a_jpeg_with_bad_exif_decodes_but_stays_left_out_in_version_1(fault, image_size):
    root = tree(Path("d"), {"train/a": 2, "train/b": 2, "test/a": 1})
    noise(root / "train/a/odd.jpg", 99, exif=BAD_EXIF[fault], dpi=(72, 72))
    data = nago.load_dataset(root, image_size=image_size)
    assert np.bincount(data.train.labels).tolist() == [3, 2]
    assert not nago.check_dataset(root)["broken"]
    assert len(nago.load_dataset(root, image_size=image_size, splits_of=VERSION_1).train) == 4
