"""Load a data set by its name, its folder or its file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nago import memory, sizes, values
from nago.data import array_files, published
from nago.data.dataset import HELD_OUT, OFFICIAL, DataInfo, Dataset
from nago.data.image_files import ImageFiles
from nago.data.images import resampled, window_for
from nago.data.keys import Keys
from nago.data.layouts import Reading, only_split
from nago.data.listing import BY_CONTENT, DATA_VERSION
from nago.data.places import Place, Source, file_settings
from nago.data.published import BUILT_IN, DOWNLOADED
from nago.data.split import Split
from nago.errors import ConfigError
from nago.sizes import Size

_SPLITS = {OFFICIAL: OFFICIAL, HELD_OUT: HELD_OUT, "80-20": HELD_OUT, "nas": HELD_OUT}


def split_name(split: object) -> str | None:
    return None if split is None else _SPLITS[values.choice("split", split, _SPLITS)]


def checked_version(data_version: object) -> int:
    return DATA_VERSION if data_version is None else values.integer("data_version", data_version, 1, DATA_VERSION)


def same_split(dataset: Source | Dataset, data_dir: Source | None, name: str | None, split: str | None) -> str | None:
    """The `split` that earlier work used, if it was on this data set. Another one would test on its training images."""
    again = (
        split in (OFFICIAL, HELD_OUT) and not isinstance(dataset, Dataset) and Place.of(dataset, data_dir).kind == name
    )
    return split if again else None


def _size(image_size: object) -> Size | None:
    return None if image_size is None else sizes.checked("image_size", image_size)


def describe_dataset(
    dataset: Source | Dataset,
    image_size: Size | str | None = None,
    *,
    data_dir: Source | None = None,
    split: str | None = None,
    data_version: int | str | None = None,
    **reading: Any,
) -> DataInfo:
    """The shape of a data set, or the published one if it is not on the disk. Nothing is written or downloaded.

    For a large folder that has never been loaded, the number of training images is an estimate.
    """
    if isinstance(dataset, Dataset):
        return load_dataset(dataset, image_size=image_size, split=split, data_version=data_version, **reading).info
    version = checked_version(data_version)
    place = Place.of(dataset, data_dir, **reading)
    size = _size(image_size)
    split = split_name(split)
    if place.is_arrays:
        return Loader(place, split, size)(version).info
    if place.folder is None or place.kind in DOWNLOADED:
        _check_split(place.name, split)
        info = (
            DOWNLOADED[place.name].read(place.folder, place.name, False).info if place.folder else BUILT_IN[place.name]
        )
        return replace(info, image_size=size or info.image_size)
    return ImageFiles(place, Reading(split, False, version), size).describe()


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
    `data_version` 1 or 2 reads and splits as older studies and runs did. The default is the newest, or a Dataset's own.
    `reading` is `layout`, `target`, `path_column`, `label_column`, `split_column` and `group_column`, as in `fit`.
    """
    size = _size(image_size)
    split = split_name(split)
    version = checked_version(data_version)
    if not isinstance(dataset, Dataset):
        return Loader(Place.of(dataset, data_dir, **reading), split, size, test)(version)
    dataset = dataset.remade(dataset.version if data_version is None else version)
    if size and size != dataset.image_size:
        own, needed = map(sizes.text, (dataset.image_size, size))
        raise ConfigError(f"The Dataset's images have {own}, but {needed} are needed.")
    if idle := [key for key, value in file_settings(reading).given().items() if value != dataset.target]:
        raise ConfigError(f"A Dataset has been read already. Give {idle[0]} where it is made.")
    if split:
        raise ConfigError("A Dataset is already split. Leave split out.")
    return dataset if test else replace(dataset, test=None)


@dataclass(frozen=True)
class Loader:
    """A call loads the data at `place`, as `Dataset.remade` describes. `cropped` overrules what suits the data."""

    place: Place
    split: str | None = None
    size: Size | None = None
    with_test: bool = True
    cropped: bool | None = None

    def __call__(self, version: int, for_scoring: bool = False) -> Dataset:
        return self._loaded(version, for_scoring).made_by(self)

    def _loaded(self, version: int, for_scoring: bool) -> Dataset:
        place = self.place
        reading = Reading(self.split, True, version, for_scoring and not place.is_named)
        if place.is_arrays:
            data = array_files.read(place.root, place.settings, reading.rules)(version, for_scoring)
            only_split(self.split, data.split, place.root)
            data = replace(data, test=data.test if self.with_test else None, cropped=version < BY_CONTENT)
        elif place.kind in ("digits", *DOWNLOADED) or (place.name in DOWNLOADED and place.folder is None):
            _check_split(place.name, self.split)
            data = replace(self._in_memory(version), version=version, is_published=True, cropped=True)
        else:
            return ImageFiles(place, reading, self.size, self.cropped).load(self.with_test)
        return _resized(data if self.cropped is None else replace(data, cropped=self.cropped), self.size)

    def _in_memory(self, version: int) -> Dataset:
        place = self.place
        if place.kind == "digits":
            return _load_digits(self.with_test)
        folder = place.folder or _downloaded(place)
        if version > 1:
            DOWNLOADED[place.name].check_test_file(folder, place.name)
        data: Dataset = DOWNLOADED[place.name].read(folder, place.name, self.with_test)
        return data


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
    parts = dict.fromkeys(filter(None, (dataset.train, dataset.validation, dataset.test)))
    shape = *sizes.sides(size), dataset.train.channels
    kind = np.dtype(np.uint8 if dataset.train.is_eight_bit else np.float32)
    memory.refuse_beyond(
        sum(map(len, parts)) * int(np.prod(shape)) * kind.itemsize,
        f"At {sizes.text(size)}, {dataset.name}",
        "Lower --image-size, or save the arrays at that size as .npy files, which are mapped.",
    )
    window = window_for(size, 1.0 if dataset.cropped else None)

    def resize(part: Split) -> Split:
        images = np.empty((len(part), *shape), kind)
        for index, row in enumerate(part.rows):
            images[index] = resampled(part.array[row], size, window)
        groups = None if part.groups is None else part.groups[part.rows]
        labels = part.labels[part.rows]
        content = Keys(images, part.keys)
        return Split(images, labels, origin=part.origin, groups=groups, group_names=part.group_names, content=content)

    resized = {part: resize(part) for part in parts}
    test, validation = (resized[part] if part else None for part in (dataset.test, dataset.validation))
    return replace(dataset, train=resized[dataset.train], test=test, validation=validation, image_size=size)
