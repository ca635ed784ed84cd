"""Load a data set by its name, its folder or its file."""

import hashlib
import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nago import sizes, targets, values
from nago.data import array_files, cache, published
from nago.data.dataset import (
    HELD_OUT,
    OFFICIAL,
    DataInfo,
    Dataset,
    is_photo_size,
    safe_augment,
    stored_size,
    usual_augment,
)
from nago.data.images import resampled
from nago.data.layouts import Catalog, Reading, only_split
from nago.data.listing import DATA_VERSION, Listing, skipped_kinds
from nago.data.names import listed
from nago.data.photos import Streamed
from nago.data.places import Place, Source, file_settings
from nago.data.published import BUILT_IN, DOWNLOADED
from nago.data.split import Split
from nago.data.splitting import four_fifths, strata
from nago.data.survey import warn_of_losses
from nago.errors import ConfigError
from nago.sizes import Size
from nago.targets import CLASS

CACHED_PIXELS = 2**31
"""Photographs are cached if their number times the square of their stored side is at most this: 32,768 at 224 px."""
SURVEYED_PHOTOS = 2**16
"""Up to this many photographs are searched for copies before a fifth is held out, whatever size they train at."""
_SPLITS = {OFFICIAL: OFFICIAL, HELD_OUT: HELD_OUT, "80-20": HELD_OUT, "nas": HELD_OUT}
log = logging.getLogger(__name__)


def split_name(split: object) -> str | None:
    return None if split is None else _SPLITS[values.choice("split", split, _SPLITS)]


def checked_version(data_version: object) -> int:
    return DATA_VERSION if data_version is None else values.integer("data_version", data_version, 1, DATA_VERSION)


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
