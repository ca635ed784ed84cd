"""Labelled images in memory or in a mapped file, and seeded splits of them."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from nago import ranks, values
from nago.data import splitting
from nago.data.images import centre
from nago.data.listing import DATA_VERSION
from nago.data.names import listed
from nago.data.photos import Photos, Streamed
from nago.data.splitting import four_fifths
from nago.errors import ConfigError, printable

SMALL_IMAGE = 64
"""Up to this size, images are augmented as CIFAR's are, and above it as photographs."""
MAX_VALIDATION = 5_000
OFFICIAL, HELD_OUT = "official", "80/20"
_STATISTICS_PIXELS = 2**22
_STATISTICS_PHOTOS = 256
_MOST_WORKERS = 32
log = logging.getLogger(__name__)


def usable_cores() -> int:
    """For threads that decode. More than these only wait for each other."""
    return min(_MOST_WORKERS, ranks.cores())


def stored_size(image_size: int) -> int:
    """Photographs are kept with a margin to crop from: 256 px for 224."""
    return image_size if image_size <= SMALL_IMAGE else round(image_size * 256 / 224)


def usual_augment(image_size: int) -> str:
    return "crop" if image_size <= SMALL_IMAGE else "photo"


def checksum(content: bytes) -> int:
    """64 bits of a hash, by which files and images are told apart."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


@dataclass(frozen=True, eq=False)
class Split:
    """`images` is uint8 (count, side, side, channels) and `labels` (count,). `rows` picks some without a copy.

    The images of a folder of photographs are no array: they stay on the disk until a batch needs them.
    `origin` says where the images came from. `facts` has the checksums of the files that `facts_of` was decoded
    from, and is dropped if other `images` take its place. Images with one number in `groups`, such as a patient's,
    stay on one side when some are held out for validation.
    """

    images: np.ndarray | Photos
    labels: np.ndarray
    rows: np.ndarray = field(default=None)  # type: ignore[arg-type]
    origin: str = ""
    facts: np.ndarray | None = field(default=None, repr=False)
    facts_of: object = field(default=None, repr=False)
    groups: np.ndarray | None = field(default=None, repr=False)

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
        if self.groups is not None:
            groups = np.asarray(self.groups)
            if groups.shape != labels.shape or groups.dtype.kind not in "iu":
                raise ConfigError(f"groups must be {len(labels)} whole numbers, not {groups.dtype} {groups.shape}.")
            values.settle(self, groups=groups.astype(np.int64, copy=False))
        rows = np.arange(len(labels)) if self.rows is None else self.rows
        values.settle(self, labels=labels.astype(np.int64, copy=False), rows=rows)
        if self.facts_of is not self.images:
            values.settle(self, facts=None, facts_of=None)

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

    def copies(self) -> np.ndarray:
        """A number for each chosen image, which its copies share. It is 0 for photographs that were never decoded."""
        if self.facts is not None:
            return np.asarray(self.facts["pixels"][self.rows])
        if self.is_photos:
            return np.zeros(len(self), np.uint64)
        return np.array([checksum(self.array[row].tobytes()) for row in self.rows], np.uint64)

    def fingerprint(self) -> str:
        """A hash of the chosen rows, their labels and their content: files' bytes, or arrays as they now are.

        A copy of a folder has the same one. Of a streamed folder, only a sample of the files is read.
        """
        digest = hashlib.sha256(np.asarray(self.rows, np.int64).tobytes() + self.labels[self.rows].tobytes())
        if self.groups is not None:
            digest.update(self.groups[self.rows].tobytes())
        if self.facts is not None:
            digest.update(self.facts["file"][self.rows].tobytes())
        elif isinstance(self.images, Streamed):
            digest.update(self.images.fingerprint())
        elif isinstance(self.images, np.ndarray):
            digest.update(self.copies().tobytes())
        else:
            digest.update(self.some_pixels().tobytes())
        return digest.hexdigest()[:16]

    def pick(self, marks: np.ndarray) -> Self:
        """Some of the chosen images, given by their positions among those or by a mask."""
        return replace(self, rows=np.sort(self.rows[marks]))

    def divide(self, count: int, seed: int) -> tuple[Self, Self]:
        """`count` images in which each class has its share, and the rest."""
        order = splitting.stratified(self.labels[self.rows], seed)
        return self.pick(order[:count]), self.pick(order[count:])

    def hold_out(self) -> tuple[Self, Self]:
        """Four fifths of each class, and the rest."""
        kept = four_fifths(self.labels[self.rows], groups=None if self.groups is None else self.groups[self.rows])
        return replace(self, rows=self.rows[kept]), replace(self, rows=self.rows[~kept])


@dataclass(frozen=True)
class DataInfo:
    """What is known of a data set without decoding or downloading it."""

    image_size: int
    channels: int
    classes: int
    train_images: int
    augment: str
    val_images: int = 0

    @property
    def shape(self) -> dict[str, Any]:
        """The arguments of `Generator.sample` that suit the data."""
        return {"image_size": self.image_size, "channels": self.channels, "classes": self.classes}


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training images, and those that a trained network is scored on. `from_arrays` and `from_torch` make one.

    `image_size` is the side that the network sees, by default that of the images. `augment` is the strongest
    augmentation that suits them. `split` says where `test` came from. `fingerprint` tells on resuming whether
    the data are still the same, and is by default a hash of the training images. A search validates on `validation`, if
    there is one. `version` is the data version that splits them, and `left_out` tells `describe` what is not used.
    """

    train: Split
    test: Split | None
    class_names: Sequence[str]
    name: str = "arrays"
    split: str = "given"
    image_size: int = 0
    augment: str = ""
    fingerprint: str = ""
    validation: Split | None = None
    version: int = DATA_VERSION
    left_out: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        image_size = self.image_size or self.train.array.shape[1]
        for part in filter(None, (self.train, self.validation, self.test)):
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

    @staticmethod
    def from_arrays(
        x_train: Any,
        y_train: Any,
        x_test: Any = None,
        y_test: Any = None,
        *,
        x_val: Any = None,
        y_val: Any = None,
        layout: str | None = None,
        groups: Any = None,
        class_names: Sequence[str] | None = None,
        augment: str = "shift",
    ) -> "Dataset":
        """Square images of 8 bits, as 0..255 or 0..1, with labels that are text or any whole numbers.

        `layout` is "nhwc", "nchw" or "nhw", and is needed only where the shape leaves doubt. Without a test split, the
        validation split takes its place, or else a fifth of the training images. `groups` has an entry for each
        training image, such as its patient, and no group is divided. With `class_names`, labels index those.
        `augment` is the strongest augmentation that suits the images: "crop" allows flips.
        """
        from nago.data import arrays

        given = dict(zip(arrays.NAMES, (x_train, y_train, x_val, y_val, x_test, y_test), strict=True))
        return arrays.from_arrays(given, layout=layout, groups=groups, class_names=class_names, augment=augment)

    @staticmethod
    def from_torch(
        train: Any,
        test: Any = None,
        *,
        val: Any = None,
        layout: str | None = None,
        groups: Any = None,
        class_names: Sequence[str] | None = None,
        augment: str = "shift",
    ) -> "Dataset":
        """As `from_arrays`, of torch Datasets that give (image, label). An image is a tensor, an array or Pillow's.

        Each item is read once, into memory, so leave out transforms that augment or normalise. `class_names` is by
        default the `classes` of `train`, if it has those.
        """
        from nago.data import arrays

        given = arrays.drawn("train", train)
        for part, dataset in ("val", val), ("test", test):
            given |= {} if dataset is None else arrays.drawn(part, dataset)
        names = getattr(train, "classes", None) if class_names is None else class_names
        return arrays.from_arrays(given, layout=layout, groups=groups, class_names=names, augment=augment)

    def _hash(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.train.array).data)
        digest.update(self.train.labels.tobytes() + self.train.rows.tobytes())
        return digest.hexdigest()[:16]

    def identity(self, validation: bool = False) -> str:
        """What stored work is keyed by: the training images' content, and on request the validation folder's.

        Under version 1 it is `fingerprint`, which for a folder covers only names and sizes.
        """
        if self.version == 1:
            return self.fingerprint
        parts = [self.fingerprint, self.train.fingerprint()]
        if validation and self.validation:
            parts.append(self.validation.fingerprint())
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]

    def describe(self) -> list[str]:
        """Lines for people: the classes, the images of each split and where they came from, and what is left out."""
        lines = [f"{self.name}: {len(self.class_names):,} classes ({listed(self.class_names)}), {self.image_size} px."]
        for title, part in (
            ("Training", self.train),
            ("Validation", self.validation),
            ("Validation" if self.split == "validation" else "Test", self.test),
        ):
            if part:
                lines.append(f"{title}: {len(part):,} images{f', from {part.origin}' if part.origin else ''}.")
        if self.left_out:
            lines.append(f"Left out: {'; '.join(self.left_out)}.")
        return [printable(line) for line in lines]

    @property
    def info(self) -> DataInfo:
        val_images = len(self.validation) if self.validation and self.version > 1 else 0
        classes = len(self.class_names)
        return DataInfo(self.image_size, self.train.channels, classes, len(self.train), self.augment, val_images)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The channels, height and width of one image as the network sees it."""
        return self.train.channels, self.image_size, self.image_size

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
        """With `train_size` training images: one of each class, and then each class's share."""
        if train_size is None:
            return self
        return self._training_on(self.train, values.integer("train_size", train_size, 2, len(self.train)), seed)

    def _training_on(self, pool: Split, count: int, seed: int) -> Self:
        if self.version == 1:
            train = pool.divide(count, seed)[0]
        else:
            train = pool.pick(splitting.training_subset(pool.labels[pool.rows], count, seed))
        if len(lost := np.setdiff1d(self.train.labels[self.train.rows], train.labels[train.rows])):
            names = listed([self.class_names[label] for label in lost])
            log.warning(f"With {len(train):,} training images, these classes have none: {names}. Raise train_size.")
        spare = len(pool) - len(train)
        unchosen = (f"{spare:,} training images not chosen by train_size",) if spare else ()
        return replace(self, train=train, left_out=self.left_out + unchosen)

    def for_search(self, train_size: int | None, val_size: int | None, seed: int) -> Self:
        """Without the test split: `test` holds validation images, from `validation` or else from the training split."""
        val_images = self.info.val_images
        takes_the_rest = train_size is None
        train_size, val_size = search_sizes(len(self.train), train_size, val_size, val_images)
        left_out = self.left_out
        if self.validation and val_size <= val_images:
            pool = self.train
            validation, spare = self.validation.divide(val_size, seed)
            if spare:
                left_out += (f"{len(spare):,} validation images not chosen by val_size",)
        else:
            if val_images:
                log.warning(
                    f"val_size is {val_size:,}, but there are only {val_images:,} validation images, so the search "
                    "validates on training images that it holds out. Lower val_size to use the validation images."
                )
                left_out += (f"{val_images:,} validation images, which are fewer than val_size",)
            validation, pool = self._held_for_validation(val_size, seed)
            validation = replace(validation, origin="the training split")
            if pool.groups is not None and takes_the_rest:  # Whole groups seldom add up to val_size.
                train_size = len(pool)
        data = replace(self, test=validation, validation=None, split="validation", left_out=left_out)
        return data._training_on(pool, train_size, seed)

    def _held_for_validation(self, count: int, seed: int) -> tuple[Split, Split]:
        labels = self.train.labels[self.train.rows]
        if self.train.groups is not None:
            held = splitting.whole_groups(labels, self.train.groups[self.train.rows], self.train.copies(), count, seed)
        elif self.version == 1:
            return self.train.divide(count, seed)
        else:
            held = splitting.validation_split(labels, self.train.copies(), count, seed)
        return self.train.pick(held), self.train.pick(~held)


def search_sizes(available: int, train_size: int | None, val_size: int | None, val_images: int = 0) -> tuple[int, int]:
    """The numbers of training and validation images. By default a fifth validates, but not many more than train.

    `val_images` lie apart from the `available` ones. They validate unless `val_size` asks for more.
    """
    if val_images and (val_size or 0) <= val_images:
        train_size = available if train_size is None else train_size
        if train_size > available:
            raise ConfigError(f"train_size is {train_size:,}, but there are {available:,} training images. Lower it.")
        return train_size, val_size or min(val_images, MAX_VALIDATION, max(500, train_size))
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
