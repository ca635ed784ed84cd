"""The interface of a way in which data lie on a disk."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from nago.core import machine, sizes, values
from nago.core.errors import ConfigError
from nago.core.sizes import Size
from nago.data.dataset import HELD_OUT, DataInfo, Dataset
from nago.data.images import File, resampled, window_for
from nago.data.split import Split
from nago.data.splitting import Keys
from nago.settings import FileSettings

Source = str | os.PathLike[str]
OnImage = Callable[[int, int], object]
ImageList = list[tuple[str, File]]
"""Image files, each with the name that a prediction gives it."""


class Signals(list[np.ndarray]):
    """Each is (channels, length). Their lengths may differ."""


def only_split(split: str | None, offered: str, place: Path | str) -> None:
    if split not in (None, offered):
        raise ConfigError(f"{place} has only the {offered} split, and not {split}. Leave --split out.")


@dataclass(frozen=True)
class Place:
    """Where a data set lies, if anywhere, and in which `format`.

    `kind` is a published layout, or None for a user's data.

    `folder` is the file, if that is what was given. `typed` is `root` as the user gave it. `is_sorted_copy` marks a
    published set that was asked for by name, and lies in plain class folders.
    """

    name: str
    format: "Format"
    kind: str | None
    folder: Path | None
    root: Path
    typed: Source
    settings: FileSettings = field(default_factory=FileSettings)
    is_sorted_copy: bool = False

    @property
    def is_named(self) -> bool:
        """Whether it is a published set, by its name or by its layout."""
        return bool(self.kind or self.is_sorted_copy)

    def shown(self, path: Path) -> str:
        return str(values.as_typed(path, self.typed))


@dataclass(frozen=True)
class Loader:
    """A call loads the data at `place`, as `Dataset.remade` describes. `cropped` overrules what suits the data."""

    place: Place
    split: str | None = None
    size: Size | None = None
    with_test: bool = True
    cropped: bool | None = None

    def __call__(self, version: int, for_scoring: bool = False) -> Dataset:
        return self.place.format.load(self, version, for_scoring).made_by(self)

    def resized(self, dataset: Dataset) -> Dataset:
        """Data that are in memory, at the size that was asked for."""
        return _resized(dataset if self.cropped is None else replace(dataset, cropped=self.cropped), self.size)


@dataclass(frozen=True)
class Contents:
    """What `check_dataset` tells of a data set. `labels` has those of each split's usable inputs.

    `keys` has those of each split as it was given, with its copies. `files` has what is wrong with single files.
    So many training inputs have `near_copies`.
    """

    split: str
    image_size: Size
    channels: int
    class_names: Sequence[str]
    labels: dict[str, np.ndarray]
    keys: list[np.ndarray]
    copies_left_out: int
    groups: dict[str, list[str]]
    near_copies: int
    files: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Dataset) -> Self:
        parts = {"train": data.train, "val": data.validation, "test": data.test}
        splits = {key: part for key, part in parts.items() if part}
        labels = {key: part.labels[part.rows] for key, part in splits.items()}
        keys = [part.keys if data.split == HELD_OUT else part.content.all() for part in splits.values()]
        left_out = sum(map(len, keys)) - sum(map(len, splits.values()))
        groups = {key: part.group_list for key, part in splits.items() if part.group_list}
        near = 0 if data.is_published else near_copy_count(data.train.keys, data.train.clusters)
        channels = data.train.channels
        return cls(data.split, data.image_size, channels, data.class_names, labels, keys, left_out, groups, near)


def near_copy_count(keys: np.ndarray, clusters: np.ndarray) -> int:
    """Of inputs that have one."""
    return int(np.isin(clusters, clusters[clusters != keys]).sum())


class Format(ABC):
    """A way in which data lie on a disk. `ArrayFormat` is the easy one to subclass.

    Its files end in one of `suffixes`. `settings` names those for reading a file that it heeds, such as `layout`.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    settings: ClassVar[tuple[str, ...]] = ()

    def holds(self, path: Path) -> bool:
        """Whether a file or a folder is in this format."""
        return path.is_file() and path.name.lower().endswith(self.suffixes)

    @abstractmethod
    def load(self, loader: Loader, version: int, for_scoring: bool) -> Dataset:
        """The data, split as that data version does. `for_scoring`, no fifth is held out."""

    def describe(self, loader: Loader, version: int) -> DataInfo:
        """Without writing or downloading anything."""
        return loader(version).info

    def contents(self, loader: Loader, version: int, on_image: OnImage | None) -> Contents:
        """From reading every input, without writing anything."""
        return Contents.of(loader(version))

    def inputs(self, path: Path, typed: Path, settings: FileSettings) -> np.ndarray | ImageList | Signals:
        """What to predict for. `typed` is `path` as the user gave it."""
        raise ConfigError(f"Nothing can be predicted for {typed}. Give image files or arrays.")


def at_size(dataset: Dataset, size: Size | None) -> Dataset:
    """Data that came from files are read again. Others are resized in memory."""
    if size is None or size == dataset.image_size:
        return dataset
    if isinstance(maker := dataset.maker, Loader):
        return replace(maker, size=size)(dataset.version)
    if dataset.train.is_photos:
        raise ConfigError(f"The Dataset's images have {sizes.text(dataset.image_size)}. Load it at {sizes.text(size)}.")
    resized = _resized(dataset, size)
    return resized.made_by(lambda *arguments: _resized(maker(*arguments), size)) if maker else resized


def _resized(dataset: Dataset, size: Size | None) -> Dataset:
    if size is None or size == dataset.image_size:
        return dataset
    own = sizes.text(dataset.image_size)
    if sizes.is_signal(dataset.image_size) or sizes.is_signal(size):
        raise ConfigError(f"{dataset.name} has {own}, but {sizes.text(size)} is needed, and signals are not resized.")
    parts = dict.fromkeys(filter(None, (dataset.train, dataset.validation, dataset.test)))
    shape = *sizes.sides(size), dataset.train.channels
    kind = np.dtype(np.uint8 if dataset.train.is_eight_bit else np.float32)
    machine.refuse_beyond(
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
        content = Keys(images, part.keys, part.content.thumbnails()[part.rows])
        return replace(part, images=images, labels=labels, rows=np.arange(len(part)), groups=groups, content=content)

    resized = {part: resize(part) for part in parts}
    test, validation = (resized[part] if part else None for part in (dataset.test, dataset.validation))
    return replace(dataset, train=resized[dataset.train], test=test, validation=validation, image_size=size)
