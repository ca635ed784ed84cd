"""The data sets that are known by name, and how to find them on a disk."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import numpy as np

from nago.core import values
from nago.core.errors import ConfigError
from nago.data.dataset import HELD_OUT, OFFICIAL, DataInfo, Dataset
from nago.data.formats import cifar, layouts, mnist
from nago.data.formats.base import Contents, Format, Loader, OnImage, Place, only_split
from nago.data.formats.folders import class_folders
from nago.data.listing import holds_images, subfolders
from nago.data.split import Split


@dataclass(frozen=True)
class Published:
    """`info` is of the default split. Unpacking leaves its files in one of `places`, which `fits` tells."""

    info: DataInfo
    source: str
    places: tuple[str, ...]
    fits: Callable[[Path], bool]
    catalog: Callable[[Path, layouts.Reading], layouts.Catalog] = class_folders


def _photos(classes: int, train_images: int) -> DataInfo:
    return DataInfo(224, 3, classes, train_images, "photo", is_files=True)


def _named(name: str) -> Callable[[Path], bool]:
    return lambda folder: folder.resolve().name == name


PUBLISHED = {
    "cifar10": Published(
        DataInfo(32, 3, 10, 50_000, "crop"),
        "https://www.cs.toronto.edu/~kriz/cifar.html",
        ("cifar-10-batches-py", "cifar-10-batches-bin"),
        lambda folder: cifar.holds(folder, "cifar10"),
    ),
    "cifar100": Published(
        DataInfo(32, 3, 100, 50_000, "crop"),
        "https://www.cs.toronto.edu/~kriz/cifar.html",
        ("cifar-100-python", "cifar-100-binary"),
        lambda folder: cifar.holds(folder, "cifar100"),
    ),
    "mnist": Published(
        DataInfo(28, 1, 10, 60_000, mnist.AUGMENTS["mnist"]),
        "https://yann.lecun.com/exdb/mnist/",
        ("MNIST/raw", "raw"),
        mnist.holds,
    ),
    "fashion-mnist": Published(
        DataInfo(28, 1, 10, 60_000, mnist.AUGMENTS["fashion-mnist"]),
        "https://github.com/zalandoresearch/fashion-mnist",
        ("FashionMNIST/raw", "raw"),
        mnist.holds,
    ),
    "imagenet": Published(
        _photos(1000, 1_281_167),
        "https://image-net.org (ILSVRC 2012) or Kaggle",
        ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC"),
        lambda folder: (folder / "train").is_dir() and (folder / "val").is_dir(),
        layouts.imagenet,
    ),
    "mit67": Published(
        _photos(67, 5_360),
        "https://web.mit.edu/torralba/www/indoor.html",
        ("indoorCVPR_09/Images", "Images"),
        _named("Images"),
        layouts.mit67,
    ),
    "flowers102": Published(
        _photos(102, 2_040),
        "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/",
        ("flowers-102",),
        lambda folder: (folder / "jpg").is_dir() and (folder / "imagelabels.mat").is_file(),
        layouts.flowers102,
    ),
    "sport8": Published(
        _photos(8, 1_261),
        "http://vision.stanford.edu/lijiali/event_dataset/",
        ("event_img", "event_dataset/event_img"),
        _named("event_img"),
    ),
}


DOWNLOADED: dict[str, ModuleType] = dict.fromkeys(cifar.FILES, cifar) | dict.fromkeys(mnist.CLASSES, mnist)
"""The sets that are downloaded if missing and read into memory, each with the module that does so."""


DIGITS = DataInfo(image_size=8, channels=1, classes=10, train_images=1433, augment="none")


BUILT_IN = {"digits": DIGITS} | {name: published.info for name, published in PUBLISHED.items()}


def places(name: str, root: Path) -> list[Path]:
    """Where the set is looked for: in `root`, and in its folders that are named for the set."""
    homes = [folder for folder in subfolders(root) if values.find(folder.name, [name])] if root.is_dir() else []
    return [home / place for home in (*homes, root) for place in (*PUBLISHED[name].places, "")]


def find(name: str, root: Path) -> Path | None:
    return next((place for place in places(name, root) if place.is_dir() and PUBLISHED[name].fits(place)), None)


def recognise(folder: Path) -> tuple[str, Path] | None:
    """The set that `folder` holds, and where, if its layout is not one of plain class folders."""
    found: dict[str, Path] = {}
    for name, published in PUBLISHED.items():
        for place in (folder / inner for inner in (*published.places, "")):
            if place.is_dir() and published.fits(place) and _is_distinct(name, folder, place):
                found.setdefault(name, place)
    if len(found) > 1:
        raise ConfigError(f"{folder} holds {' and '.join(found)}. Give one as --dataset, and the folder as --data-dir.")
    return next(iter(found.items()), None)


def _is_distinct(name: str, folder: Path, place: Path) -> bool:
    """Other sets, too, have a train/ and a val/, or a folder called Images. The two MNISTs name their files alike."""
    if name in mnist.CLASSES:
        home = folder.resolve().parent if folder.name == "raw" else folder.resolve()
        return values.find(home.name, [name]) is not None and not holds_images(folder)
    if name == "imagenet":
        return place != folder or layouts.is_imagenet(place)
    if name == "mit67":
        return (
            any((near / "TrainImages.txt").is_file() for near in (folder, place.parent))
            or "indoorCVPR_09" in place.resolve().parts
        )
    return True


def missing(place: Place, detail: str = "") -> ConfigError:
    looked = ", ".join(str(values.as_typed(path, ".")) for path in places(place.name, place.root))
    return ConfigError(
        f"{place.name} was not found{detail}. It was looked for in {looked}. Get it from "
        f"{PUBLISHED[place.name].source}, unpack it, and give that folder as --data-dir."
    )


class SmallSets(Format):
    """The published sets that are read into memory: the digits, and the CIFARs and MNISTs, which are downloaded."""

    def load(self, loader: Loader, version: int, for_scoring: bool) -> Dataset:
        place = loader.place
        _check_split(loader)
        if place.name in DOWNLOADED:
            folder = place.folder or _downloaded(place)
            if version > 1:
                DOWNLOADED[place.name].check_test_file(folder, place.name)
            data: Dataset = DOWNLOADED[place.name].read(folder, place.name, loader.with_test)
        else:
            data = _load_digits(loader.with_test)
        return loader.resized(replace(data, version=version, is_published=True, cropped=True))

    def describe(self, loader: Loader, version: int) -> DataInfo:
        _check_split(loader)
        name = loader.place.name
        folder = loader.place.folder
        info = DOWNLOADED[name].read(folder, name, False).info if folder else BUILT_IN[name]
        return replace(info, image_size=loader.size or info.image_size)

    def contents(self, loader: Loader, version: int, on_image: OnImage | None) -> Contents:
        if loader.place.name in DOWNLOADED and not loader.place.folder:
            raise missing(loader.place)
        return super().contents(loader, version, on_image)


def _check_split(loader: Loader) -> None:
    name = loader.place.name
    only_split(loader.split, OFFICIAL if name in DOWNLOADED else HELD_OUT, name)


def _load_digits(with_test: bool) -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images[..., None] * (255 / 16)).round().astype(np.uint8)
    train, test = Split(images, digits.target, origin=f"the {HELD_OUT} split of scikit-learn's digits").hold_out()
    return Dataset(train, test if with_test else None, digits.target_names, "digits", HELD_OUT, augment="none")


def _downloaded(place: Place) -> Path:
    try:
        DOWNLOADED[place.name].download(place.name, place.root)
    except (OSError, RuntimeError) as error:
        raise missing(place, f", and downloading it failed ({error})") from error
    if not (folder := find(place.name, place.root)):
        raise missing(place)
    return folder
