"""Load a data set by its name, its folder or its file."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nago import caching, sizes, targets, values
from nago.data import array_files, cache, cifar, folders, mnist, published
from nago.data.dataset import (
    HELD_OUT,
    OFFICIAL,
    DataInfo,
    Dataset,
    Split,
    is_photo_size,
    safe_augment,
    stored_size,
    usual_augment,
)
from nago.data.images import SUFFIXES, resampled
from nago.data.layouts import Catalog, Reading, only_split
from nago.data.listing import DATA_VERSION, Listing, holds_images, skipped_kinds, subfolders
from nago.data.names import listed
from nago.data.photos import Streamed
from nago.data.published import BUILT_IN, DOWNLOADED, PUBLISHED
from nago.data.splitting import four_fifths, strata
from nago.data.survey import warn_of_losses
from nago.errors import ConfigError, printable, unknown
from nago.settings import FileSettings
from nago.sizes import Size
from nago.targets import CLASS

if TYPE_CHECKING:
    from nago.data.label_files import Table

Source = str | os.PathLike[str]
CACHED_PIXELS = 2**31
"""Photographs are cached if their number times the square of their stored side is at most this: 32,768 at 224 px."""
SURVEYED_PHOTOS = 2**16
"""Up to this many photographs are searched for copies before a fifth is held out, whatever size they train at."""
TABLES = (".csv", ".tsv", ".csv.gz", ".parquet")
_COLUMNS = ("path_column", "label_column", "split_column", "group_column")
_SPLITS = {OFFICIAL: OFFICIAL, HELD_OUT: HELD_OUT, "80-20": HELD_OUT, "nas": HELD_OUT}
log = logging.getLogger(__name__)


def locate(dataset: object) -> str | Path:
    """A built-in name, or an existing folder or file. Text that could be either is refused."""
    path, name = values.path("dataset", dataset), values.find(dataset, BUILT_IN)
    if name in PUBLISHED and path.is_dir() and (published.recognise(path) or [None])[0] == name:
        return path
    if name in mnist.CLASSES and path.is_dir() and holds_images(path):
        return path
    if name and path.is_dir() and any(file.suffix.lower() in SUFFIXES for file in _samples(path)):
        if name in PUBLISHED and name not in cifar.FILES:  # The folder is meant.
            return path
        raise ConfigError(
            f"{dataset} is both a built-in data set and a folder of images here. Write ./{dataset} for the folder, "
            "or run from another folder for the built-in one."
        )
    if name or path.is_dir():
        return name or path
    if path.is_file() and path.name.lower().endswith((*TABLES, *array_files.SUFFIXES)):
        return path
    if path.exists():
        raise ConfigError(
            f"The data set {values.as_typed(path, str(dataset))} is a file, but no .csv, .parquet, .npz or .npy. "
            "Convert it to one, or unpack it and give the folder."
        )
    raise unknown("data set", str(dataset), BUILT_IN, f"There is no folder or file {path.absolute()} either.")


def _samples(path: Path) -> list[Path]:
    return [file for pattern in ("*/*", "*/*/*") for file, _ in zip(path.glob(pattern), range(100), strict=False)]


def split_name(split: object) -> str | None:
    return None if split is None else _SPLITS[values.choice("split", split, _SPLITS)]


def file_settings(reading: Mapping[str, Any]) -> FileSettings:
    return FileSettings.among(values.keywords("data setting", reading, vars(FileSettings())))


def read_table(path: Path, settings: FileSettings, has_targets: bool = True) -> "Table":
    from nago.data import label_files, parquet  # pandas is slow to import.

    is_parquet = path.is_dir() or path.suffix.lower() == ".parquet"
    return (parquet.read_parquet if is_parquet else label_files.read_csv)(path, settings, has_targets)


def checked_version(data_version: object) -> int:
    return DATA_VERSION if data_version is None else values.integer("data_version", data_version, 1, DATA_VERSION)


@dataclass(frozen=True)
class Place:
    """Where a data set lies, if anywhere. `kind` is a published layout, or None for a user's own data.

    `folder` is the file, if that is what was given. `typed` is `root` as the user gave it.
    """

    name: str
    kind: str | None
    folder: Path | None
    root: Path
    typed: Source
    settings: FileSettings = field(default_factory=FileSettings)

    @classmethod
    def of(cls, dataset: Source, data_dir: Source | None, **reading: Any) -> "Place":
        """Refuses those of the FileSettings in `reading` that such data would ignore."""
        settings = file_settings(reading)
        place = replace(cls._found(dataset, data_dir), settings=settings)
        if settings.layout and not place.is_arrays:
            raise ConfigError(f"layout has no effect on {place.name}, which is no .npz or .npy. Leave it out.")
        if (idle := [key for key in _COLUMNS if key in settings.given()]) and not place.is_table:
            raise ConfigError(f"{idle[0]} has no effect on {place.name}, which is no table. Leave it out.")
        if settings.target not in (None, CLASS) and not (place.is_table or place.is_arrays):
            raise ConfigError(f"{place.name} has classes. For the target {settings.target}, give a table or arrays.")
        return place

    @classmethod
    def _found(cls, dataset: Source, data_dir: Source | None) -> "Place":
        if isinstance(source := locate(dataset), Path):
            if source.is_file():
                return cls(source.name, None, source, source, dataset)
            kind, folder = published.recognise(source) or (None, source)
            return cls(kind or source.resolve().name, kind, folder, source, dataset)
        root = caching.folder() / "downloads" if data_dir is None else values.path("data_dir", data_dir)
        if source == "digits":
            return cls(source, source, None, root, data_dir or root)
        if found := published.find(source, root):
            return cls(source, source, found, root, data_dir or root)
        # A copy that was sorted into train/<class>/ and test/<class>/, or into class folders alone.
        homes = [home for home in published.places(source, root) if data_dir and home.is_dir()]
        return cls(source, None, next(filter(_has_class_folders, homes), None), root, data_dir or root)

    def _is_folder_of(self, holds: Callable[[Path], bool]) -> bool:
        """Class folders come first, whatever files lie beside them."""
        folder = self.folder
        return bool(folder and not self.kind and folder.is_dir() and holds(folder) and not holds_images(folder))

    @cached_property
    def is_arrays(self) -> bool:
        is_file = self.root.is_file() and self.root.suffix.lower() in array_files.SUFFIXES
        return is_file or self._is_folder_of(array_files.holds_arrays)

    @cached_property
    def is_table(self) -> bool:
        is_file = self.folder is not None and self.folder.is_file() and not self.is_arrays
        return is_file or self._is_folder_of(lambda path: any(path.glob("*.parquet")) or any(path.glob("*/*.parquet")))

    def shown(self, path: Path) -> str:
        return str(values.as_typed(path, self.typed))

    def catalog(self, reading: Reading) -> Catalog:
        if self.folder is None:
            raise self.missing()
        if self.is_table:
            from nago.data.label_files import table_catalog

            return table_catalog(read_table(self.folder, self.settings), reading, self.settings)
        catalog = (PUBLISHED[self.kind].catalog if self.kind else folders.class_folders)(self.folder, reading)
        if catalog.unused:
            instead = "" if catalog.test else " A fifth of the training images is held out for testing."
            log.warning(f"These folders in {printable(self.folder)} are unused: {listed(catalog.unused)}.{instead}")
        return catalog

    def image_size(self, train: Listing, write: bool) -> Size:
        return BUILT_IN[self.kind].image_size if self.kind else cache.own_size(train, write)

    def missing(self, detail: str = "") -> ConfigError:
        looked = ", ".join(str(values.as_typed(path, ".")) for path in published.places(self.name, self.root))
        return ConfigError(
            f"{self.name} was not found{detail}. It was looked for in {looked}. Get it from "
            f"{PUBLISHED[self.name].source}, unpack it, and give that folder as --data-dir."
        )


def held_out(catalog: Catalog, write: bool) -> Catalog:
    """The catalog with a test split: its own, or else a fifth of each class. Only with `write` are images decoded."""
    if catalog.test:
        return catalog
    files = catalog.train
    copies = None
    if files.version > 1 and (len(files) <= SURVEYED_PHOTOS or not is_photo_size(cache.own_size(files, write))):
        files = cache.surveyed(files, write)
        copies = files.copies
    kept = four_fifths(strata(files.labels), copies, files.groups)
    test = files.take(np.flatnonzero(~kept), f"{HELD_OUT} test")
    return replace(catalog, train=files.take(np.flatnonzero(kept), f"{HELD_OUT} train"), test=lambda: test)


def same_split(dataset: Source | Dataset, data_dir: Source | None, name: str | None, split: str | None) -> str | None:
    """The `split` that earlier work used, if it was on this data set. Another one would test on its training images."""
    again = (
        split in (OFFICIAL, HELD_OUT) and not isinstance(dataset, Dataset) and Place.of(dataset, data_dir).kind == name
    )
    return split if again else None


def _has_class_folders(home: Path) -> bool:
    """Only a split shows that a data directory holds this one set. A folder named for the set needs none."""
    named = values.find(home.resolve().name, BUILT_IN) and any(f.suffix.lower() in SUFFIXES for f in _samples(home))
    return bool(named or ((home / "train").is_dir() and subfolders(home / "train")))


def _size(image_size: object) -> Size | None:
    return None if image_size is None else sizes.checked("image_size", image_size)


def _files_augment(target: str, size: Size, is_deep: bool) -> str:
    """Pictures of classes may be flipped, and their colours changed."""
    if target != CLASS:
        return safe_augment(target)
    return "crop" if is_deep else usual_augment(size)


def describe_dataset(
    dataset: Source | Dataset,
    image_size: Size | str | None = None,
    *,
    data_dir: Source | None = None,
    split: str | None = None,
    data_version: int | str | None = None,
    **reading: Any,
) -> DataInfo:
    """The shape of a data set, or the published one if it is not on the disk. Nothing is written or downloaded."""
    if isinstance(dataset, Dataset):
        return load_dataset(dataset, image_size=image_size, split=split, data_version=data_version, **reading).info
    version = checked_version(data_version)
    place = Place.of(dataset, data_dir, **reading)
    size = _size(image_size)
    split = split_name(split)
    if place.is_arrays:
        return load_dataset(dataset, image_size=size, split=split, data_version=version, **reading).info
    if place.folder is None or place.kind in DOWNLOADED:
        _check_split(place.name, split)
        info = (
            DOWNLOADED[place.name].read(place.folder, place.name, False).info if place.folder else BUILT_IN[place.name]
        )
        return replace(info, image_size=size or info.image_size)
    parts = held_out(place.catalog(Reading(split, False, version)), write=False).parts(with_test=False)
    train = parts["train"]
    size = size or place.image_size(train, write=False)
    target = targets.of_labels(train.labels)
    is_deep = cache.are_deep(train)
    augment = _files_augment(target, size, is_deep)
    info = DataInfo(size, 3, len(train.class_names), len(train), augment, len(parts.get("val", ())), target)
    return replace(info, is_eight_bit=not is_deep, is_known=target == CLASS)


def _check_split(name: str, split: str | None) -> None:
    if name == "digits":
        only_split(split, HELD_OUT, name)
    elif name in DOWNLOADED:
        only_split(split, OFFICIAL, name)


def load_dataset(
    dataset: Source | Dataset,
    *,
    data_dir: Source | None = None,
    image_size: Size | str | None = None,
    test: bool = True,
    split: str | None = None,
    data_version: int | str | None = None,
    **reading: Any,
) -> Dataset:
    """Load a data set by its name, its folder or its file. Without `test`, the test split is left out.

    A named set is looked for in `data_dir`, by default in the cache, where the CIFARs and MNISTs are downloaded.
    `split` is "official" or "80/20", by default the official one where there is one.
    `data_version` 1 reads and splits as older studies and runs did. The default is the newest, or a Dataset's own.
    `reading` is `layout`, `target`, `path_column`, `label_column`, `split_column` and `group_column`, as in `fit`.
    """
    size = _size(image_size)
    split = split_name(split)
    version = checked_version(data_version)
    if isinstance(dataset, Dataset):
        if size and size != dataset.image_size:
            own, needed = map(sizes.text, (dataset.image_size, size))
            raise ConfigError(f"The Dataset's images have {own}, but {needed} are needed.")
        if idle := [key for key, value in file_settings(reading).given().items() if value != dataset.target]:
            raise ConfigError(f"A Dataset has been read already. Give {idle[0]} where it is made.")
        if split:
            raise ConfigError("A Dataset is already split. Leave split out.")
        if data_version is not None and version != dataset.version:
            dataset = replace(dataset, version=version)
        return dataset if test else replace(dataset, test=None)
    place = Place.of(dataset, data_dir, **reading)
    if place.kind == "digits":
        _check_split(place.name, split)
        return replace(_resized(_load_digits(test), size), version=version)
    if place.is_arrays:
        data = array_files.read(place.root, place.settings)
        only_split(split, data.split, place.root)
        return _resized(replace(data, test=data.test if test else None, version=version), size)
    if place.kind in DOWNLOADED or (place.name in DOWNLOADED and place.folder is None):
        _check_split(place.name, split)
        folder = place.folder or _downloaded(place)
        if version > 1:
            DOWNLOADED[place.name].check_test_file(folder, place.name)
        return replace(_resized(DOWNLOADED[place.name].read(folder, place.name, test), size), version=version)
    return _load_files(place, Reading(split, True, version), size, test)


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
        raise place.missing(f", and downloading it failed ({error})") from error
    if not (folder := published.find(place.name, place.root)):
        raise place.missing()
    return folder


def _resized(dataset: Dataset, size: Size | None) -> Dataset:
    if size is None or size == dataset.image_size:
        return dataset
    own = sizes.text(dataset.image_size)
    if sizes.is_signal(dataset.image_size) or sizes.is_signal(size):
        raise ConfigError(f"{dataset.name} has {own}, but {sizes.text(size)} is needed, and signals are not resized.")
    if isinstance(size, int) and not isinstance(dataset.image_size, int):
        log.warning(f"The images of {dataset.name} have {own}, and are cropped to the centre square for {size} px.")

    def resize(part: Split) -> Split:
        images = np.stack([resampled(part.array[row], size) for row in part.rows])
        groups = None if part.groups is None else part.groups[part.rows]
        return Split(images, part.labels[part.rows], origin=part.origin, groups=groups)

    test, validation = (resize(part) if part else None for part in (dataset.test, dataset.validation))
    return replace(dataset, train=resize(dataset.train), test=test, validation=validation, image_size=size)


def _load_files(place: Place, reading: Reading, size: Size | None, with_test: bool) -> Dataset:
    catalog = held_out(place.catalog(reading), write=True)
    parts = catalog.parts(with_test)  # Faults in the test split show before the wait for decoding.
    size = size or place.image_size(catalog.train, write=True)
    is_deep = cache.are_deep(catalog.train)
    form = cache.DEEP if is_deep else cache.PHOTOS if is_photo_size(size) else cache.EIGHT_BIT
    stored = stored_size(size) if form == cache.PHOTOS else size
    streams = form == cache.PHOTOS and len(catalog.train) * sizes.area(stored) > CACHED_PIXELS
    target = targets.of_labels(catalog.train.labels)

    def read(part: Listing) -> Split:
        if streams:
            photos = Streamed(part)
            split = Split(photos, part.labels, facts=part.facts, facts_of=photos, groups=part.groups)
        else:
            part = cache.surveyed(part, write=True)
            split = cache.decoded(part, stored, form)
        warn_of_losses(part, size, is_deep)
        how = f"the {catalog.split} split of " if catalog.split in (OFFICIAL, HELD_OUT) else ""
        return replace(split, origin=how + place.shown(part.folder / part.source))

    # Asking a million files for their sizes takes minutes on a network disk.
    lengths = b"" if streams else catalog.train.stamps[:, 0].tobytes()
    fingerprint = hashlib.sha256(catalog.train.digest.encode() + lengths).hexdigest()[:16]
    splits = {key: read(part) for key, part in parts.items() if len(part)}
    if catalog.split != HELD_OUT:
        _warn_of_leaks(splits)
    return Dataset(
        splits["train"],
        splits.get("test"),
        catalog.train.class_names,
        place.name,
        catalog.split,
        size,
        _files_augment(target, size, is_deep),
        is_known=target == CLASS,
        fingerprint=fingerprint,
        validation=splits.get("val"),
        version=reading.version,
        left_out=_left_out(catalog, list(parts.values()), sum(map(len, splits.values()))),
    )


def _warn_of_leaks(splits: dict[str, Split]) -> None:
    trained = splits["train"].copies()
    for key, part in splits.items():
        if key != "train" and (count := np.isin(part.copies(), trained[trained != 0]).sum()):
            log.warning(
                f"{count:,} of the {len(part):,} {key} images are copies of training images, which flatters the "
                "score. nago data check lists them."
            )


def _left_out(catalog: Catalog, parts: list[Listing], loaded: int) -> tuple[str, ...]:
    skipped = sum(map(Counter, {part.folder: part.skipped for part in parts}.values()), Counter[str]())
    broken = sum(map(len, parts)) - loaded
    notes = [
        f"{skipped.total():,} skipped files ({skipped_kinds(skipped)})" if skipped else "",
        f"{broken:,} broken files" if broken else "",
        f"the unused folders {listed(catalog.unused)}" if catalog.unused else "",
    ]
    return tuple(filter(None, notes))
