"""Labelled images in memory or in a mapped file, and seeded splits of them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from nago import ranks, seeds, values
from nago.data.images import centre
from nago.data.photos import Photos
from nago.errors import ConfigError

SMALL_IMAGE = 64
"""Up to this size, images are augmented as CIFAR's are, and above it as photographs."""
MAX_VALIDATION = 5_000
OFFICIAL, HELD_OUT = "official", "80/20"
_STATISTICS_PIXELS = 2**22
_STATISTICS_PHOTOS = 256
_MOST_WORKERS = 32


def usable_cores() -> int:
    """For threads that decode. More than these only wait for each other."""
    return min(_MOST_WORKERS, ranks.cores())


def stored_size(image_size: int) -> int:
    """Photographs are kept with a margin to crop from: 256 px for 224."""
    return image_size if image_size <= SMALL_IMAGE else round(image_size * 256 / 224)


def usual_augment(image_size: int) -> str:
    return "crop" if image_size <= SMALL_IMAGE else "photo"


def _class_ranks(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The positions shuffled, each one's rank within its class, and the size of that class."""
    order = seeds.stream(seed, "split").permutation(len(labels))
    counts, places = np.bincount(labels), np.empty(len(labels), int)
    starts = np.repeat(np.cumsum(counts) - counts, counts)
    places[np.argsort(labels[order], kind="stable")] = np.arange(len(labels)) - starts
    return order, places, counts[labels[order]]


def four_fifths(labels: np.ndarray) -> np.ndarray:
    """Marks four fifths of each class, rounded down. No run's seed changes which."""
    order, places, sizes = _class_ranks(labels, 0)
    return np.asarray(places < np.maximum(1, sizes * 4 // 5))[np.argsort(order)]


@dataclass(frozen=True, eq=False)
class Split:
    """`images` is uint8 (count, side, side, channels) and `labels` (count,). `rows` picks some without a copy.

    The images of a folder of photographs are no array: they stay on the disk until a batch needs them.
    """

    images: np.ndarray | Photos
    labels: np.ndarray
    rows: np.ndarray = field(default=None)  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        labels = np.asarray(self.labels)
        if not self.is_photos:
            images = np.asarray(self.images)
            if images.dtype != np.uint8 or images.ndim != 4 or images.shape[1] != images.shape[2] or not len(images):
                found = f"{images.dtype} {images.shape}"
                raise ConfigError(f"images must be uint8 (count, side, side, channels), not {found}.")
            values.settle(self, images=images)
        if labels.shape != (len(self.images),) or labels.dtype.kind not in "iu":
            raise ConfigError(f"labels must be {len(self.images)} whole numbers, not {labels.dtype} {labels.shape}.")
        rows = np.arange(len(labels)) if self.rows is None else self.rows
        values.settle(self, labels=labels.astype(np.int64, copy=False), rows=rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_photos(self) -> bool:
        return hasattr(self.images, "crop")

    @property
    def array(self) -> np.ndarray:
        assert isinstance(self.images, np.ndarray)
        return self.images

    @property
    def channels(self) -> int:
        return 3 if self.is_photos else int(self.array.shape[3])

    def some_pixels(self) -> np.ndarray:
        """Those of an even share of the images."""
        if isinstance(self.images, np.ndarray):
            return np.asarray(
                self.images[self.rows[:: -(-len(self) * self.images.shape[1] ** 2 // _STATISTICS_PIXELS)]]
            )
        crops = (self.images.crop(row, centre(), 128) for row in self.rows[:: -(-len(self) // _STATISTICS_PHOTOS)])
        if not (found := [pixels for pixels in crops if pixels is not None]):
            raise ConfigError("No image that was tried can be read. Run nago data check.")
        return np.stack(found)

    def divide(self, count: int, seed: int) -> tuple[Self, Self]:
        """`count` images in which each class has its share, and the rest."""
        order, places, sizes = _class_ranks(self.labels[self.rows], seed)
        rows = self.rows[order[np.argsort((places + 0.5) / sizes, kind="stable")]]
        return replace(self, rows=np.sort(rows[:count])), replace(self, rows=np.sort(rows[count:]))

    def hold_out(self) -> tuple[Self, Self]:
        """Four fifths of each class, and the rest."""
        kept = four_fifths(self.labels[self.rows])
        return replace(self, rows=self.rows[kept]), replace(self, rows=self.rows[~kept])


@dataclass(frozen=True)
class DataInfo:
    """What is known of a data set without decoding or downloading it."""

    image_size: int
    channels: int
    classes: int
    train_images: int
    augment: str

    @property
    def shape(self) -> dict[str, int]:
        """The arguments of `Generator.sample` that suit the data."""
        return {"image_size": self.image_size, "channels": self.channels, "classes": self.classes}


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training images, and those that a trained network is scored on. Build one to train on arrays of your own.

    `image_size` is the side that the network sees, by default that of the images. `augment` is the strongest
    augmentation that suits them. `split` says where `test` came from. `fingerprint` tells on resuming whether
    the data are still the same, and is by default a hash of the training images.
    """

    train: Split
    test: Split | None
    class_names: Sequence[str]
    name: str = "arrays"
    split: str = "given"
    image_size: int = 0
    augment: str = ""
    fingerprint: str = ""

    def __post_init__(self) -> None:
        image_size = self.image_size or self.train.array.shape[1]
        for part in filter(None, (self.train, self.test)):
            if not 0 <= part.labels.min() <= part.labels.max() < len(self.class_names):
                raise ConfigError(f"Labels must lie from 0 to {len(self.class_names) - 1}, one for each class name.")
            if part.is_photos:
                continue
            if part.array.shape[1:] != self.train.array.shape[1:] or part.array.shape[1] < image_size:
                raise ConfigError(f"Training and test images must have one shape, of at least {image_size} px.")
        if len(self.train) < 2:
            raise ConfigError(f"{self.name} has {len(self.train)} training images. BatchNorm needs at least 2.")
        values.settle(
            self,
            class_names=tuple(map(str, self.class_names)),
            image_size=image_size,
            augment=self.augment or usual_augment(image_size),
            fingerprint=self.fingerprint or self._hash(),
        )

    def _hash(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.train.array).data)
        digest.update(self.train.labels.tobytes() + self.train.rows.tobytes())
        return digest.hexdigest()[:16]

    @property
    def info(self) -> DataInfo:
        return DataInfo(self.image_size, self.train.channels, len(self.class_names), len(self.train), self.augment)

    @property
    def centre_crop(self) -> float:
        """The share of an image's short side that the network sees in evaluation."""
        return self.image_size / (stored_size(self.image_size) if self.train.is_photos else self.train.array.shape[1])

    @cached_property
    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and deviation, for pixels in 0..1, over an even share of the training images."""
        images = self.train.some_pixels()
        counts = [np.bincount(images[..., channel].ravel(), minlength=256) for channel in range(images.shape[3])]
        levels = np.arange(256) / 255
        means = [np.average(levels, weights=count) for count in counts]
        stds = [
            np.average((levels - mean) ** 2, weights=count) ** 0.5 for mean, count in zip(means, counts, strict=True)
        ]
        return tuple(round(float(mean), 5) for mean in means), tuple(round(float(std), 5) or 1.0 for std in stds)

    def subset(self, train_size: int | None, seed: int) -> Self:
        if train_size is None:
            return self
        train, _ = self.train.divide(values.integer("train_size", train_size, 2, len(self.train)), seed)
        return replace(self, train=train)

    def for_search(self, train_size: int | None, val_size: int | None, seed: int) -> Self:
        """The training split alone, divided so that `test` holds validation images."""
        train_size, val_size = search_sizes(len(self.train), train_size, val_size)
        validation, rest = self.train.divide(val_size, seed)
        return replace(self, train=rest.divide(train_size, seed)[0], test=validation, split="validation")


def search_sizes(available: int, train_size: int | None, val_size: int | None) -> tuple[int, int]:
    """The numbers of training and validation images. By default a fifth validates, but not many more than train."""
    if val_size is None:
        val_size = max(1, min(available // 5, MAX_VALIDATION, max(500, train_size or available)))
        val_size = min(val_size, max(1, available - (train_size or 0)))
    train_size = max(2, available - val_size) if train_size is None else train_size
    if train_size + val_size > available:
        raise ConfigError(
            f"train_size {train_size:,} and val_size {val_size:,} need more than the {available:,} training images "
            "that there are. Lower one of them."
        )
    return train_size, val_size
