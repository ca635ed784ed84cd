"""One part of a data set: labelled images or signals, in memory, mapped or streamed; and their values' range."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from nago import targets
from nago.core import values
from nago.core.errors import ConfigError, printable
from nago.data import near_copies, splitting
from nago.data.images import File, centre, whole
from nago.data.listing import Photos, Streamed
from nago.data.splitting import Keys, checksum, four_fifths
from nago.targets import Target

_MARGIN, _MOST_OUTSIDE = 0.25, 0.05
"""This share of the values may lie beyond the range by more than that share of its width."""
_NARROWER = 8
_DARKEST = 1.01 * _NARROWER / 255
"""However dark an 8-bit image is, only one that was divided by 255 twice is too narrow."""
_NEAR = 0.15
_STATISTICS_PIXELS = 2**22
_STATISTICS_PHOTOS = 256


@dataclass(frozen=True)
class InputRange:
    """Of all channels together, with uint8 as 0..1. `spread` is that of the flattest inputs, from low to high."""

    low: float
    high: float
    mean: float
    std: float
    spread: float

    @classmethod
    def of(cls, inputs: np.ndarray) -> Self:
        """From some (count, height, width, channels)."""
        rows = inputs.reshape(len(inputs), -1) / (255.0 if inputs.dtype == np.uint8 else np.float64(1))
        spreads = np.ptp(rows, axis=1)
        spread = np.quantile(spreads[spreads > 0], 0.01) if spreads.any() else 0
        low, high, spread = (0, 1, _DARKEST) if inputs.dtype == np.uint8 else (rows.min(), rows.max(), spread)
        return cls(*map(float, (low, high, rows.mean(dtype=np.float64), rows.std(dtype=np.float64), spread)))

    @classmethod
    def estimated(cls, means: Sequence[float], stds: Sequence[float], is_eight_bit: bool) -> Self:
        """For a run that stored only each channel's mean and deviation."""
        mean, std = np.array(means), np.array(stds)
        low, high = (0, 1) if is_eight_bit else ((mean - 6 * std).min(), (mean + 6 * std).max())
        pooled = math.sqrt(np.square(std).mean() + mean.var())
        return cls(*map(float, (low, high, mean.mean(), pooled, _DARKEST if is_eight_bit else std.min() / 2)))

    def _is_standard(self) -> bool:
        return abs(self.mean) < 0.5 and 0.5 < self.std < 2 and self.low < 0

    def fault(self, chunks: Iterable[np.ndarray]) -> str | None:
        """How the values in `chunks`, which are taken together, are on another scale. A few outliers are not."""
        margin = _MARGIN * (self.high - self.low)
        low, high = math.inf, -math.inf
        count = outside = 0
        total = squares = 0.0
        for chunk in chunks:
            found = np.asarray(chunk, np.float64)
            low, high = min(low, found.min()), max(high, found.max())
            count += found.size
            outside += int(((found < self.low - margin) | (found > self.high + margin)).sum())
            total += found.sum()
            squares += np.square(found).sum()
        mean = total / count
        looks_standard = abs(mean) < _NEAR and abs(math.sqrt(max(0, squares / count - mean**2)) - 1) < _NEAR and low < 0
        is_narrow = 0 < high - low < self.spread / _NARROWER
        if outside > _MOST_OUTSIDE * count or is_narrow or (looks_standard and not self._is_standard()):
            return f"has values from {low:.4g} to {high:.4g}{', which look standardised' if looks_standard else ''}"
        return None

    def check(self, name: str, chunks: Iterable[np.ndarray], is_eight_bit: bool) -> None:
        """Raise ConfigError, with both ranges, if there is a `fault`."""
        if fault := self.fault(chunks):
            own = "0 to 1, or as uint8 0 to 255" if is_eight_bit else f"{self.low:.4g} to {self.high:.4g}"
            raise ConfigError(
                printable(f"{name} {fault}, but the network trained on values from {own}. ")
                + "Give them on that scale: it standardises them itself."
            )


@dataclass(frozen=True, eq=False)
class Split:
    """`images` is (count, height, width, channels), with a height of 1 for signals. `rows` picks some without a copy.

    uint8 stands for 0..1, and any other type for its own values. `labels` is (count,) indices of classes, or (count,
    outputs): booleans for several labels, or floats for numbers. The images of a folder of photographs are no array:
    they stay on the disk until a batch needs them. `origin` says where the images came from. `facts` has the checksums
    of the files that `facts_of` was decoded from, and `names` their paths. Both are dropped if other `images` take its
    place. Images with one number in `groups`, such as a patient's, stay on one side when some are held out. Those
    numbers index `group_names`, if there are any. `target` names a plug-in's, which the labels alone do not tell.
    `sounds` are the recordings that the images are spectrograms of.
    """

    images: np.ndarray | Photos
    labels: np.ndarray
    rows: np.ndarray = field(default=None)  # type: ignore[arg-type]
    origin: str = ""
    facts: np.ndarray | None = field(default=None, repr=False)
    facts_of: object = field(default=None, repr=False)
    groups: np.ndarray | None = field(default=None, repr=False)
    group_names: Sequence[str] = field(default=(), repr=False)
    names: Sequence[str] = field(default=(), repr=False)
    content: Keys = field(default=None, repr=False)  # type: ignore[assignment]
    target: str | None = None
    sounds: Sequence[File] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        labels = np.asarray(self.labels)
        if not self.is_photos:
            images = np.asarray(self.images)
            if images.dtype.kind not in "biuf" or images.ndim != 4 or not images.size:
                found = f"{images.dtype} {images.shape}"
                raise ConfigError(f"images must be numbers of the shape (count, height, width, channels), not {found}.")
            values.settle(self, images=images)
        if labels.shape[:1] != (len(self.images),):
            raise ConfigError(f"labels must have a row for each of {len(self.images)} images, not {labels.shape}.")
        if self.groups is not None:
            groups = np.asarray(self.groups)
            if groups.shape != labels.shape[:1] or groups.dtype.kind not in "iu":
                raise ConfigError(f"groups must be {len(labels)} whole numbers, not {groups.dtype} {groups.shape}.")
            values.settle(self, groups=groups.astype(np.int64, copy=False))
        rows = np.arange(len(labels)) if self.rows is None else self.rows
        values.settle(
            self, labels=labels.astype(targets.of_labels(labels, self.target).stored_as, copy=False), rows=rows
        )
        if self.facts_of is not self.images:
            values.settle(self, facts=None, facts_of=None, names=(), sounds=())
        if self.content is None or self.content.inputs is not self.images:
            unknown = np.full(len(labels), splitting.UNKNOWN, np.uint64) if self.is_photos else None
            known = (unknown, None) if self.facts is None else (self.facts["pixels"], self.facts["thumbnail"])
            values.settle(self, content=Keys(self.images, *known))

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

    @property
    def is_eight_bit(self) -> bool:
        return self.is_photos or self.array.dtype == np.uint8

    @property
    def kind(self) -> Target:
        return targets.of_labels(self.labels, self.target)

    @property
    def keys(self) -> np.ndarray:
        """For each chosen image, the key of its content as it was given, whatever size it trains at."""
        return np.asarray(self.content.all()[self.rows])

    @property
    def group_keys(self) -> np.ndarray | None:
        return None if self.groups is None else splitting.of_groups(self.groups[self.rows], self.group_names)

    @cached_property
    def clusters(self) -> np.ndarray:
        """Like `keys`, but near copies share one. Groups that are given say better which inputs belong together."""
        if self.groups is not None:
            return self.keys
        return near_copies.clusters(self.keys, self.content.thumbnails()[self.rows], self.strata)

    @property
    def units(self) -> np.ndarray:
        """For each chosen image, a key that all share which must stay on one side of a split."""
        return splitting.units_of(self.clusters, self.group_keys)

    def group_name(self, number: int) -> str:
        return self.group_names[number] if self.group_names else str(number)

    @property
    def group_list(self) -> list[str]:
        """The names of the chosen images' groups."""
        return [] if self.groups is None else list(map(self.group_name, np.unique(self.groups[self.rows]).tolist()))

    @property
    def strata(self) -> np.ndarray:
        """For each chosen image, the class whose share a split keeps."""
        return self.kind.strata(self.labels[self.rows])

    def some_pixels(self) -> np.ndarray:
        """Those of an even share of the images."""
        if isinstance(self.images, np.ndarray):
            _, height, width, channels = self.images.shape
            pixels = len(self) * height * width * max(1, channels // 4)
            return np.asarray(self.images[self.rows[:: -(-pixels // _STATISTICS_PIXELS)]])
        window = centre() if self.images.crops else whole
        crops = (self.images.crop(row, window, 128) for row in self.rows[:: -(-len(self) // _STATISTICS_PHOTOS)])
        if not (found := [pixels for pixels in crops if pixels is not None]):
            raise ConfigError("No image that was tried can be read. Run nago data check.")
        return np.stack(found)

    def some_values(self) -> list[np.ndarray]:
        """The same as one chunk for an `InputRange`, with uint8 as 0..1."""
        return [self.some_pixels() / 255 if self.is_eight_bit else self.some_pixels()]

    def copies(self) -> np.ndarray:
        """Like `keys`, but of an array's very bytes. Fingerprints, and the splits of stored work, rest on these."""
        if self.facts is not None or self.is_photos:
            return self.keys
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

    def content_key(self) -> str:
        """Like `fingerprint`, but the same whatever the labels are."""
        return replace(self, labels=np.zeros_like(self.labels), groups=None).fingerprint()

    def numbered(self) -> Self:
        """With each input's row as its label, so that a batch says which rows it holds."""
        return replace(self, labels=np.arange(len(self.labels)))

    def pick(self, marks: np.ndarray) -> Self:
        """Some of the chosen images, given by their positions among those or by a mask."""
        return replace(self, rows=np.sort(self.rows[marks]))

    def divide(self, count: int, seed: int) -> tuple[Self, Self]:
        """`count` images in which each class has its share, and the rest."""
        order = splitting.stratified(self.strata, seed)
        return self.pick(order[:count]), self.pick(order[count:])

    def hold_out(self) -> tuple[Self, Self]:
        """Four fifths of each class, and the rest."""
        kept = four_fifths(self.strata, groups=None if self.groups is None else self.groups[self.rows])
        return replace(self, rows=self.rows[kept]), replace(self, rows=self.rows[~kept])
