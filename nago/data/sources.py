"""Load a data set by its name or its folder."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np
from PIL import Image

from nago import files, values
from nago.architecture.nodes import MAX_IMAGE_SIZE
from nago.data import cache, folder
from nago.data.dataset import DataInfo, Dataset, Split, stored_size, usual_augment
from nago.data.images import SUFFIXES, square
from nago.errors import ConfigError, show, unknown

Source = str | os.PathLike[str]
BUILT_IN = {
    "digits": DataInfo(image_size=8, channels=1, classes=10, train_images=1433, augment="none"),
    "cifar10": DataInfo(image_size=32, channels=3, classes=10, train_images=50_000, augment="crop"),
    "cifar100": DataInfo(image_size=32, channels=3, classes=100, train_images=50_000, augment="crop"),
}
_HELD_OUT = "80/20 of each class"


def locate(dataset: object) -> str | Path:
    """A built-in name, or an existing folder. Text that could be either is refused."""
    path, name = values.path("dataset", dataset), values.find(dataset, BUILT_IN)
    if name and path.is_dir() and any(file.suffix.lower() in SUFFIXES for file in _samples(path)):
        raise ConfigError(
            f"{dataset} is both a built-in data set and a folder of images here. Write ./{dataset} for the folder, "
            "or run from another folder for the built-in one."
        )
    if name or path.is_dir():
        return name or path
    if path.exists():
        raise ConfigError(f"The data set {path} is a file. Unpack it, and give the folder.")
    raise unknown("data set", str(dataset), BUILT_IN, f"There is no folder {path.absolute()} either.")


def _samples(path: Path) -> list[Path]:
    return [file for pattern in ("*/*", "*/*/*") for file, _ in zip(path.glob(pattern), range(100), strict=False)]


def _size(image_size: int | None) -> int | None:
    return None if image_size is None else values.integer("image_size", image_size, 1, MAX_IMAGE_SIZE)


def describe_dataset(dataset: Source | Dataset, image_size: int | None = None) -> DataInfo:
    """The shape of a data set. Nothing is written, decoded or downloaded."""
    if isinstance(dataset, Dataset):
        return load_dataset(dataset, image_size=image_size).info
    source, size = locate(dataset), _size(image_size)
    if isinstance(source, str):
        return replace(BUILT_IN[source], image_size=size or BUILT_IN[source].image_size)
    listing = _training_files(source)
    counts = Counter(file.label for file in listing.files).values()
    count = sum(counts) if folder.find_splits(source)[1] else sum(max(1, n * 4 // 5) for n in counts)
    size = size or cache.cached_own_size(listing, write=False)
    return DataInfo(size, 3, len(counts), count, usual_augment(size))


def load_dataset(
    dataset: Source | Dataset, *, data_dir: Source | None = None, image_size: int | None = None, test: bool = True
) -> Dataset:
    """Load "digits", "cifar10", "cifar100" or a folder of images. Without `test`, the test split is left out.

    CIFAR is looked for in `data_dir`, by default in the cache, and downloaded if it is missing.
    """
    size = _size(image_size)
    if isinstance(dataset, Dataset):
        if size not in (None, dataset.image_size):
            raise ConfigError(f"The Dataset's images have {dataset.image_size} px, but {size} px are needed.")
        loaded = dataset
    elif isinstance(source := locate(dataset), Path):
        loaded = _load_folder(source, size, test)
    else:
        root = files.cache_folder() / "downloads" if data_dir is None else values.path("data_dir", data_dir)
        loaded = _resized(_load_digits() if source == "digits" else _load_cifar(source, root, test), size)
    return loaded if test else replace(loaded, test=None)


def _load_digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images[..., None] * (255 / 16)).round().astype(np.uint8)
    train, test = Split(images, digits.target).hold_out()
    return Dataset(train, test, digits.target_names, "digits", _HELD_OUT, augment="none")


def _load_cifar(name: str, root: Path, test: bool) -> Dataset:
    from torchvision import datasets

    reader = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    try:
        train = reader(root)
    except RuntimeError:  # Missing, or its checksums are wrong. torchvision unpickles nothing before they match.
        try:
            root.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(root / files.LOCK):
                train = reader(root, download=True)
        except (OSError, RuntimeError) as error:
            raise ConfigError(
                f"{name} is not in {root / reader.base_folder}, and downloading it failed ({error}). "
                f"Unpack {reader.url} into a folder and give that as --data-dir."
            ) from error
    held = reader(root, train=False) if test else None
    return Dataset(
        Split(train.data, np.array(train.targets)),
        Split(held.data, np.array(held.targets)) if held else None,
        *(train.classes, name, "official"),
        fingerprint=name,
    )


def _resized(dataset: Dataset, size: int | None) -> Dataset:
    if size in (None, dataset.image_size):
        return dataset

    def resize(part: Split) -> Split:
        images = np.empty((len(part), side, side, part.images.shape[3]), np.uint8)
        for index, row in enumerate(part.rows):
            images[index] = square(Image.fromarray(part.images[row].squeeze()), side)
        return Split(images, part.labels[part.rows])

    side, test = size or 0, dataset.test
    return replace(dataset, train=resize(dataset.train), test=resize(test) if test else None, image_size=side)


def _training_files(root: Path) -> folder.Listing:
    listing = folder.list_images(folder.find_splits(root)[0])
    if len(names := listing.class_names) < 2:
        raise ConfigError(
            f"{listing.folder} has only the class {names[0]!r}. Give a folder with at least two class folders, "
            f"perhaps {listing.folder / names[0]}."
        )
    return listing


def _load_folder(root: Path, size: int | None, with_test: bool) -> Dataset:
    listing, test_folder = _training_files(root), folder.find_splits(root)[1]
    size = size or cache.cached_own_size(listing, write=True)
    labels = {name: label for label, name in enumerate(listing.class_names)}

    def read(part: folder.Listing) -> Split:
        if strange := [name for name in part.class_names if name not in labels]:
            raise ConfigError(
                f"{part.folder} has classes that {listing.folder} lacks: {show(strange)}. Rename or remove them."
            )
        images, kept = cache.decoded(part, stored_size(size))
        return Split(images, np.array([labels[file.label] for file in kept]))

    train, test = read(listing), None
    if test_folder is None:
        train, test = train.hold_out()
    elif with_test:
        test = read(folder.list_images(test_folder))
    split = f"{test_folder.name} folder" if test_folder else _HELD_OUT
    return Dataset(train, test, list(labels), root.resolve().name, split, size, fingerprint=listing.digest(False))
