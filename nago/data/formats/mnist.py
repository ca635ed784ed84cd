"""MNIST and Fashion-MNIST, from their IDX files, packed or not."""

import gzip
import zlib
from pathlib import Path

import filelock
import numpy as np

from nago.core import files
from nago.core.errors import ConfigError
from nago.data.dataset import OFFICIAL, Dataset
from nago.data.split import Split

_MAX_BYTES = 2**28
_UNSIGNED_BYTES = 0x800
"""An IDX file starts with this plus its number of axes, and then each axis's length, as big-endian 32-bit numbers."""
CLASSES = {
    "mnist": tuple("0123456789"),
    "fashion-mnist": (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
}
AUGMENTS = {"mnist": "shift", "fashion-mnist": "crop"}


def _find(folder: Path, part: str, kind: str, axes: int) -> Path | None:
    """Unpacking on Windows turns a hyphen of the name into a dot."""
    names = (f"{part}-{kind}{mark}idx{axes}-ubyte{suffix}" for mark in "-." for suffix in ("", ".gz"))
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _needed(folder: Path, part: str, kind: str, axes: int) -> Path:
    if (path := _find(folder, part, kind, axes)) is None:
        raise ConfigError(f"{folder} lacks the file {part}-{kind}-idx{axes}-ubyte. Download it again.")
    return path


def holds(folder: Path) -> bool:
    return _find(folder, "train", "images", 3) is not None


def check_test_file(folder: Path, name: str) -> None:
    """Refuse a copy without its test split before a search, which would not miss it."""
    _needed(folder, "t10k", "images", 3)
    _needed(folder, "t10k", "labels", 1)


def _idx(folder: Path, part: str, kind: str, axes: int) -> np.ndarray:
    path = _needed(folder, part, kind, axes)
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(_MAX_BYTES)
        magic, *shape = np.frombuffer(content, ">u4", count=1 + axes).tolist()
        if magic != _UNSIGNED_BYTES + axes:
            raise ValueError("it does not start as an IDX file does")
        return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(shape).copy()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise ConfigError(f"{path} cannot be read ({error}). Download it again.") from error


def read(folder: Path, name: str, with_test: bool) -> Dataset:
    def split(part: str) -> Split:
        images = _idx(folder, part, "images", 3)[..., None]
        return Split(images, _idx(folder, part, "labels", 1), origin=f"the {OFFICIAL} split of {folder}")

    test = split("t10k") if with_test else None
    return Dataset(split("train"), test, CLASSES[name], name, OFFICIAL, augment=AUGMENTS[name])


def download(name: str, root: Path) -> None:
    """torchvision checks the files' checksums."""
    from torchvision import datasets

    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / files.LOCK):
        (datasets.MNIST if name == "mnist" else datasets.FashionMNIST)(root, download=True)
