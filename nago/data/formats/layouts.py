"""Which files of a folder make each split: the names that people give splits, catalogs, and the published layouts."""

import csv
import io
import logging
import re
import tarfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nago.core import files
from nago.core.errors import ConfigError, show
from nago.data.dataset import HELD_OUT, OFFICIAL
from nago.data.formats.base import only_split
from nago.data.listing import Listing, list_images, subfolders
from nago.data.splitting import BY_CONTENT
from nago.targets.base import Rules

ROLES = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "val": ("val", "valid", "validation", "eval", "evaluation", "dev"),
}
_ROLE_OF = {word: role for role, words in ROLES.items() for word in words}
_FILLER = "(?:(?:set|data|dataset|image|img|photo|picture|pic|file|folder|dir|split|sample)s?)"
ANNOTATIONS = "val_annotations.txt"
_DEVKIT = "ILSVRC2012_devkit_t12"
_MAX_LIST_BYTES = 2**26
log = logging.getLogger(__name__)


def split_role(name: str) -> tuple[str | None, str]:
    """The split that a folder's name speaks of, if just one, and its other words but for digits, "set" and the like.

    `seg_train` gives ("train", "seg"), and `TestImages2` gives ("test", "").
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [re.sub(f"{_FILLER}$", "", word) for word in re.findall(r"[^\W\d_]+", spaced)]
    roles = {_ROLE_OF[word] for word in words if word in _ROLE_OF}
    remainder = " ".join(word for word in words if word and word not in _ROLE_OF)
    return (roles.pop() if len(roles) == 1 else None), remainder


@dataclass(frozen=True)
class Reading:
    """How a folder is to be read: the `split` that is asked for, whether to `write` the cache, and the data version.

    `for_scoring`, only the test split is read, or all inputs if there is none.
    """

    split: str | None
    write: bool
    version: int
    for_scoring: bool = False

    @property
    def rules(self) -> Rules:
        return Rules(for_scoring=self.for_scoring, is_stored=self.version < BY_CONTENT)

    def list(self, folder: Path, flat: bool = False) -> Listing:
        return list_images(folder, self.write, flat, self.version)


@dataclass(frozen=True)
class Catalog:
    """The files of each split. Without `test`, a fifth of `train` is still to be held out.

    `test` lists its files when it is called. `split` says where they came from. `unused` names the other folders.
    So many `copies` of test and validation images are left out.
    """

    train: Listing
    test: Callable[[], Listing] | None = None
    split: str = HELD_OUT
    validation: Listing | None = None
    unused: Sequence[str] = ()
    copies: int = 0

    def parts(self, with_test: bool) -> dict[str, Listing]:
        """The listing of each split. Faults in the test split's names show even if it is not wanted."""
        test = self.test() if self.test and (with_test or self.train.version > 1) else None
        parts = {"train": self.train, "val": self.validation, "test": test if with_test else None}
        return {key: part for key, part in parts.items() if part is not None}


def _near(folder: Path, name: str) -> Path | None:
    """A file that was downloaded apart from `folder`, and lies in it or up to three folders above."""
    places = folder, *folder.resolve().parents[:3]
    return next((place / name for place in places if (place / name).is_file() or (place / name).is_dir()), None)


def _lines(path: Path, content: bytes | None = None) -> list[str]:
    with files.intact(path):
        text = (files.read_bytes(path, _MAX_LIST_BYTES) if content is None else content).decode("utf-8-sig")
    return [line.strip() for line in text.splitlines() if line.strip()]


def _matlab(path: Path, keys: Sequence[str], content: bytes | None = None) -> list[np.ndarray]:
    from scipy.io import loadmat, matlab

    try:
        stored = loadmat(io.BytesIO(content or files.read_bytes(path, _MAX_LIST_BYTES)), squeeze_me=True)
        return [np.atleast_1d(stored[key]) for key in keys]
    except (matlab.MatReadError, KeyError, ValueError, TypeError, OSError) as error:
        raise ConfigError(f"{path} cannot be read ({type(error).__name__}: {error}). Download it again.") from error


def _rows(listing: Listing, names: Iterable[str], source: Path) -> np.ndarray:
    rows, wanted = {name: row for row, name in enumerate(listing.names)}, list(names)
    if missing := [name for name in wanted if name not in rows]:
        raise ConfigError(
            f"{source} lists {len(missing):,} images that {listing.folder} lacks: {show(missing)}. Unpack it again."
        )
    if not wanted:
        raise ConfigError(f"{source} lists no images. Download it again.")
    return np.unique([rows[name] for name in wanted])


def _devkit_classes(path: Path, names: Sequence[str]) -> Mapping[str, str]:
    """Line i of the ground truth is about the i-th file, and holds an id that is not in the order of the wnids."""
    parts = "data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt"
    if path.is_dir():
        meta, truth = (files.read_bytes(path / part, _MAX_LIST_BYTES) for part in parts)
    else:
        try:
            with tarfile.open(path) as archive:
                members: list[Any] = [archive.extractfile(f"{_DEVKIT}/{part}") for part in parts]
                meta, truth = (member.read(_MAX_LIST_BYTES) for member in members)
        except (tarfile.TarError, KeyError, EOFError) as error:
            raise ConfigError(f"{path} cannot be read ({error}). Download it again.") from error
    with files.intact(path):
        wnids = {int(synset[0]): str(synset[1]) for synset in _matlab(path, ["synsets"], meta)[0]}
        ids = [wnids[int(line)] for line in _lines(path, truth)]
    if len(ids) != len(names):
        raise ConfigError(f"{path} labels {len(ids):,} images, but val/ has {len(names):,}. Unpack them again.")
    return dict(zip(names, ids, strict=True))


def _kaggle_classes(path: Path, names: Sequence[str]) -> Mapping[str, str]:
    with files.intact(path):
        wnids = {row["ImageId"]: row["PredictionString"].split()[0] for row in csv.DictReader(_lines(path))}
    if missing := [name for name in names if Path(name).stem not in wnids]:
        raise ConfigError(f"{path} has no label for {show(missing)}. Download it again.")
    return {name: wnids[Path(name).stem] for name in names}


def annotated(folder: Path, reading: Reading) -> Listing:
    """Tiny ImageNet's val/, whose list has a line for each file of images/, with its name and its class."""
    lines = [line.split() for line in _lines(folder / ANNOTATIONS)]
    classes = {line[0]: line[1] for line in lines if len(line) > 1}
    flat = reading.list(folder / "images", flat=True)
    if missing := [name for name in flat.names if name not in classes]:
        raise ConfigError(f"{folder / ANNOTATIONS} has no label for {show(missing)}. Unpack it again.")
    return flat.with_classes([classes[name] for name in flat.names])


def imagenet(root: Path, reading: Reading) -> Catalog:
    """The labels of ImageNet's test/ are not public, so results are on val/."""
    only_split(reading.split, OFFICIAL, root)
    train = reading.list(root / "train")
    val = root / "val"
    answers = _near(root, "LOC_val_solution.csv") or _near(root, _DEVKIT) or _near(root, f"{_DEVKIT}.tar.gz")

    def test() -> Listing:
        if (val / ANNOTATIONS).is_file() and (val / "images").is_dir():
            return annotated(val, reading).labelled_as(train)
        if subfolders(val):
            return reading.list(val).labelled_as(train)
        if answers is None:
            raise ConfigError(
                f"{val} has no class folders, and neither {_DEVKIT} nor LOC_val_solution.csv lies beside it. Get the "
                "development kit from https://image-net.org, or the CSV file from Kaggle."
            )
        flat = reading.list(val, flat=True)
        wnids = (_kaggle_classes if answers.suffix == ".csv" else _devkit_classes)(answers, flat.names)
        labels = {name: label for label, name in enumerate(train.class_names)}
        found = np.array([labels.get(wnids[name], -1) for name in flat.names])
        if (found < 0).any():
            log.warning("Left out %d images in %s, whose classes train/ lacks.", (found < 0).sum(), val)
        return replace(flat, labels=found, class_names=train.class_names).take(np.flatnonzero(found >= 0), "labelled")

    return Catalog(train, test, OFFICIAL)


def is_imagenet(root: Path) -> bool:
    """Wnids in train/, and a flat val/. With class folders in val/, it reads like any folder."""
    if not ((root / "train").is_dir() and (root / "val").is_dir()):
        return False
    names = [folder.name for folder in subfolders(root / "train")]
    return bool(names) and all(re.fullmatch(r"n\d{8}", name) for name in names) and not subfolders(root / "val")


def mit67(images: Path, reading: Reading) -> Catalog:
    everything = reading.list(images)
    if reading.split == HELD_OUT:
        return Catalog(everything)

    def listed(name: str) -> Listing:
        if not (path := _near(images, name)):
            raise ConfigError(
                f"The official split needs {name} beside {images}. Get it from "
                f"https://web.mit.edu/torralba/www/{name}, or use --split {HELD_OUT}."
            )
        return everything.take(_rows(everything, (line.replace("\\", "/") for line in _lines(path)), path), name)

    return Catalog(listed("TrainImages.txt"), lambda: listed("TestImages.txt"), OFFICIAL)


def flowers102(root: Path, reading: Reading) -> Catalog:
    """Labels and image ids start at 1. The official validation images train too, as in the data set's paper."""
    flat = reading.list(root / "jpg", flat=True)
    [labels] = _matlab(root / "imagelabels.mat", ["labels"])

    def rows(ids: Iterable[int], source: str) -> np.ndarray:
        return _rows(flat, (f"image_{id:05d}.jpg" for id in ids), root / source)

    listed = rows(range(1, len(labels) + 1), "imagelabels.mat")
    classes, indices = np.unique(labels.astype(int), return_inverse=True)
    everything = replace(flat.take(listed, "all"), labels=indices, class_names=list(map(str, classes)))
    if reading.split == HELD_OUT:
        return Catalog(everything)
    *train, test = _matlab(root / "setid.mat", ["trnid", "valid", "tstid"])

    def part(ids: np.ndarray, name: str) -> Listing:
        return everything.take(np.searchsorted(listed, rows(ids.astype(int).tolist(), "setid.mat")), name)

    return Catalog(part(np.concatenate(train), "train"), lambda: part(test, "test"), OFFICIAL)
