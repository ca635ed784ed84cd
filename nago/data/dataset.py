"""Labelled images in memory or in a mapped file, and seeded splits of them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from nago import seeds, values
from nago.errors import ConfigError

SMALL_IMAGE = 64
"""Up to this size, images are augmented as CIFAR's are, and above it as photographs."""
MAX_VALIDATION = 5_000
_STATISTICS_PIXELS = 2**22


def stored_size(image_size: int) -> int:
    """Photographs are kept with a margin to crop from: 256 px for 224."""
    return image_size if image_size <= SMALL_IMAGE else round(image_size * 256 / 224)


def usual_augment(image_size: int) -> str:
    return "crop" if image_size <= SMALL_IMAGE else "photo"


@dataclass(frozen=True, eq=False)
class Split:
    """`images` is uint8 (count, side, side, channels) and `labels` (count,). `rows` picks some without a copy."""

    images: np.ndarray
    labels: np.ndarray
    rows: np.ndarray = field(default=None)  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        images, labels = np.asarray(self.images), np.asarray(self.labels)
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[1] != images.shape[2] or not len(images):
            raise ConfigError(f"images must be uint8 (count, side, side, channels), not {images.dtype} {images.shape}.")
        if labels.shape != images.shape[:1] or labels.dtype.kind not in "iu":
            raise ConfigError(f"labels must be {len(images)} whole numbers, not {labels.dtype} {labels.shape}.")
        rows = np.arange(len(labels)) if self.rows is None else self.rows
        values.settle(self, images=images, labels=labels.astype(np.int64, copy=False), rows=rows)

    def __len__(self) -> int:
        return len(self.rows)

    def _ranks(self, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows shuffled, each one's rank within its class, and the size of that class."""
        rows = seeds.stream(seed, "split").permutation(self.rows)
        labels = self.labels[rows]
        counts = np.bincount(labels)
        ranks = np.empty(len(rows), int)
        ranks[np.argsort(labels, kind="stable")] = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
        return rows, ranks, counts[labels]

    def divide(self, count: int, seed: int) -> tuple[Self, Self]:
        """`count` images in which each class has its share, and the rest."""
        rows, ranks, sizes = self._ranks(seed)
        rows = rows[np.argsort((ranks + 0.5) / sizes, kind="stable")]
        return replace(self, rows=np.sort(rows[:count])), replace(self, rows=np.sort(rows[count:]))

    def hold_out(self) -> tuple[Self, Self]:
        """Four fifths of each class, rounded down, and the rest. No run's seed changes which."""
        rows, ranks, sizes = self._ranks(0)
        kept = ranks < np.maximum(1, sizes * 4 // 5)
        return replace(self, rows=np.sort(rows[kept])), replace(self, rows=np.sort(rows[~kept]))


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
        image_size = self.image_size or self.train.images.shape[1]
        for part in filter(None, (self.train, self.test)):
            if not 0 <= part.labels.min() <= part.labels.max() < len(self.class_names):
                raise ConfigError(f"Labels must lie from 0 to {len(self.class_names) - 1}, one for each class name.")
            if part.images.shape[1:] != self.train.images.shape[1:] or part.images.shape[1] < image_size:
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
        digest = hashlib.sha256(np.ascontiguousarray(self.train.images).data)
        digest.update(self.train.labels.tobytes() + self.train.rows.tobytes())
        return digest.hexdigest()[:16]

    @property
    def info(self) -> DataInfo:
        return DataInfo(
            self.image_size, self.train.images.shape[3], len(self.class_names), len(self.train), self.augment
        )

    @cached_property
    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and deviation, for pixels in 0..1, over an even share of the training images."""
        step = -(-len(self.train) * self.train.images.shape[1] ** 2 // _STATISTICS_PIXELS)
        images = self.train.images[self.train.rows[::step]]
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
