"""A data set: its splits, their normalisation, and the seeded subsets that a search takes."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from nago import targets
from nago.core import sizes, values
from nago.core.errors import ConfigError, listed, printable
from nago.core.sizes import Size
from nago.core.values import distinct
from nago.data import lengths, splitting
from nago.data.arrays import as_array, inputs_by_split, read_groups, read_torch_datasets
from nago.data.split import InputRange, Split
from nago.data.splitting import BY_CONTENT, DATA_VERSION, chunks
from nago.settings.recipe import AUGMENTS
from nago.targets import CLASSES, Target
from nago.targets.base import TRAIN, Moments, Rules, moments
from nago.targets.cells import Cells

SMALL_IMAGE = 64
"""Up to this size, images are augmented as CIFAR's are, and above it as photographs."""
MAX_VALIDATION = 5_000
OFFICIAL, HELD_OUT = "official", "80/20"
WHOLE = "all"
"""The split of data that are only scored, and have no test split of their own."""
NO_KEYS = np.empty(0, np.uint64)
log = logging.getLogger(__name__)
GIVEN = "given"


def is_photo_size(image_size: Size) -> bool:
    """Large squares are those of photographs, which may be streamed from their files."""
    return isinstance(image_size, int) and image_size > SMALL_IMAGE


def stored_size(image_size: Size) -> Size:
    """Photographs that are cropped are kept with a margin to crop from: 256 px for 224."""
    return round(sizes.side(image_size) * 256 / 224) if is_photo_size(image_size) else image_size


def usual_augment(image_size: Size) -> str:
    return "photo" if is_photo_size(image_size) else "crop"


class Scaling(NamedTuple):
    """What a network's weights expect: the moments that standardise its inputs, and its numbers if it has any."""

    inputs: Moments
    outputs: Moments | None


@dataclass(frozen=True)
class DataInfo:
    """What is known of a data set without decoding or downloading it."""

    image_size: Size
    channels: int
    classes: int
    train_images: int
    augment: str
    val_images: int = 0
    target: str = CLASSES.name
    is_eight_bit: bool = True
    is_known: bool = True
    is_files: bool = False
    is_sound: bool = False

    @property
    def kind(self) -> Target:
        return targets.named(self.target)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return sizes.input_shape(self.channels, self.image_size)

    @property
    def shape(self) -> dict[str, Any]:
        """The arguments of `Generator.sample` that suit the data."""
        return {"image_size": self.image_size, "channels": self.channels, "classes": self.classes}


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training images, and those that a trained network is scored on. `from_arrays` and `from_torch` make one.

    `image_size` is the size that the network sees, by default that of the images. `augment` is the strongest
    augmentation that suits them. `split` says where `test` came from. `fingerprint` tells on resuming whether
    the data are still the same, and is by default a hash of the training images. A search validates on `validation`, if
    there is one. `version` is the data version that splits them, and `left_out` tells `describe` what is not used.
    For several labels or numbers, `class_names` names the outputs. Unless the data are of a kind that `is_known`,
    `augment` never mirrors them, and `auto` tries others. Data that are `is_published` keep their splits as they are.
    Data that are `cropped` show the centre of an image, and not all of it. `layout` is that of the arrays as they were
    given. With a `scaling`, values are standardised as it says, and not by the training split. Signals that
    came in unequal lengths have been made one, if the set `is_stretched`.
    """

    train: Split
    test: Split | None
    class_names: Sequence[str]
    name: str = "arrays"
    split: str = "given"
    image_size: Size = 0
    augment: str = ""
    fingerprint: str = ""
    validation: Split | None = None
    version: int = DATA_VERSION
    left_out: tuple[str, ...] = ()
    is_known: bool = True
    is_published: bool = False
    cropped: bool = False
    layout: str | None = None
    scaling: Scaling | None = None
    is_stretched: bool = False
    maker: "Maker | None" = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        image_size = sizes.checked("image_size", self.image_size or self.train.array.shape[1:3])
        for part in filter(None, (self.train, self.validation, self.test)):
            self._check_labels(part)
            if part.is_photos:
                continue
            shape = part.array.shape[1:]
            if shape != self.train.array.shape[1:] or np.less(shape[:2], sizes.sides(image_size)).any():
                raise ConfigError(
                    f"Training and test images must have one shape, of at least {sizes.text(image_size)}."
                )
        if len(self.train) < 2 and self.train is not self.test:
            raise ConfigError(f"{self.name} has {len(self.train)} training images. BatchNorm needs at least 2.")
        values.settle(
            self,
            class_names=tuple(distinct(self.class_names)),
            image_size=image_size,
            augment=self.augment or self.kind.safe_augment,
            fingerprint=self.fingerprint or self._hash(),
            is_known=self.is_known and bool(self.augment),
        )

    def _check_labels(self, part: Split) -> None:
        if part.kind is not self.kind:
            raise ConfigError(
                f"The labels of all splits must be of one kind, and the training split has {self.target}."
            )
        self.kind.check(part.labels, len(self.class_names))

    @property
    def kind(self) -> Target:
        return self.train.kind

    @property
    def target(self) -> str:
        """What is predicted: "class", "labels", "number", or a plug-in's target."""
        return self.kind.name

    def made_by(self, maker: "Maker") -> Self:
        """Note what gives these data again, for `remade`. A changed copy of them forgets it."""
        values.settle(self, maker=maker)
        return self

    def remade(self, version: int, for_scoring: bool = False) -> "Dataset":
        """As that data version splits them. `for_scoring`, no fifth is held out, and `test` has all inputs."""
        if self.maker and (version != self.version or (for_scoring and self.split == HELD_OUT)):
            return self.maker(version, for_scoring)
        if self.maker or self.is_published or version < BY_CONTENT or for_scoring:
            return self if version == self.version else replace(self, version=version)
        parts = {"train": self.train, "val": self.validation, "test": self.test}
        marks = splitting.are_copies({name: part.keys for name, part in parts.items() if part})
        train, validation, _ = (part.pick(~marks[name]) if part else None for name, part in parts.items())
        if not (copies := sum(int(found.sum()) for found in marks.values())) and version == self.version:
            return self
        assert train is not None
        left_out = self.left_out + splitting.copies_note(copies)
        return replace(self, train=train, validation=validation or None, version=version, left_out=left_out)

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
        target: str | None = None,
        groups: Any = None,
        class_names: Sequence[str] | None = None,
        augment: str | None = None,
    ) -> "Dataset":
        """Images or signals of any type of number. uint8 is divided by 255, and all other values stay as they are.

        `layout` is "nhwc", "nchw" or "nhw", or for signals "ncl", "nlc" or "nl". It is needed only where the shape
        leaves doubt. `target` is "class", the default, for text or any whole numbers; "labels", for a column of 0 and 1
        for each; or "number", for one or a row of them. Without a test split, the validation split takes its place, or
        else a fifth of the training rows. `groups` has an entry for each training row, such as its patient, and no
        group is divided. `class_names` names the classes that labels index, or the columns. `augment` is the strongest
        augmentation that suits the data: "crop" allows flips. A list of signals may have unequal lengths.
        """
        given = {"x_train": x_train, "y_train": y_train, "groups_train": groups}
        given |= {"x_val": x_val, "y_val": y_val, "x_test": x_test, "y_test": y_test}
        return Arrays.read(given, "arrays", layout, target, class_names, augment)()

    @staticmethod
    def from_torch(
        train: Any,
        test: Any = None,
        *,
        val: Any = None,
        layout: str | None = None,
        target: str | None = None,
        groups: Any = None,
        class_names: Sequence[str] | None = None,
        augment: str | None = None,
    ) -> "Dataset":
        """As `from_arrays`, of torch Datasets that give (input, target). An input is a tensor, an array or Pillow's.

        Each item is read once, into memory, so leave out transforms that augment or normalise. `class_names` is by
        default the `classes` of `train`, if it has those. Those of the other splits are matched to them by name.
        """
        parts = {"train": train, "val": val, "test": test}
        given, classes = read_torch_datasets({part: one for part, one in parts.items() if one is not None})
        names = classes if class_names is None and targets.named(target).has_classes else class_names
        return Arrays.read(given | {"groups_train": groups}, "arrays", layout, target, names, augment)()

    def _hash(self) -> str:
        digest = hashlib.sha256()
        for _, chunk in chunks(self.train.array):
            digest.update(np.ascontiguousarray(chunk).data)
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
        outputs = f"{self.kind.counted(len(self.class_names))} ({listed(self.class_names)})"
        channels = "" if self.train.channels in (1, 3) and len(self.shape) == 3 else f", channels: {self.shape[0]:,}"
        lines = [f"{self.name}: {outputs}, {sizes.text(self.image_size)}{channels}."]
        lines[0] += " The signals' lengths differ, and each is stretched to that." * self.is_stretched
        kind = "signals" if sizes.is_signal(self.image_size) else "recordings" if self.is_sound else "images"
        for title, part in (
            ("Training", self.train),
            ("Validation", self.validation),
            ("Validation" if self.split == "validation" else "Test", self.test),
        ):
            if part:
                lines.append(f"{title}: {len(part):,} {kind}{f', from {part.origin}' if part.origin else ''}.")
                lines[-1] += f" Groups: {listed(names)}." if (names := part.group_list) else ""
        if self.left_out:
            lines.append(f"Left out: {'; '.join(self.left_out)}.")
        trained = self.kind.members(self.train.labels[self.train.rows]).classes
        if self.kind.has_classes and len(lost := np.setdiff1d(np.arange(len(self.class_names)), trained)):
            lines.append(f"No training input is left of {listed([self.class_names[at] for at in lost])}.")
        return [printable(line) for line in lines]

    @property
    def info(self) -> DataInfo:
        val_images = len(self.validation) if self.validation and self.version > 1 else 0
        classes = len(self.class_names)
        return DataInfo(
            self.image_size,
            self.train.channels,
            classes,
            len(self.train),
            self.augment,
            val_images,
            target=self.target,
            is_eight_bit=self.train.is_eight_bit,
            is_known=self.is_known,
            is_files=self.is_files,
            is_sound=self.is_sound,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The channels, height and width of one image as the network sees it, or a signal's channels and length."""
        return sizes.input_shape(self.train.channels, self.image_size)

    @property
    def is_files(self) -> bool:
        return self.train.is_photos or self.train.facts is not None

    @property
    def is_sound(self) -> bool:
        return bool(self.train.sounds)

    @property
    def centre_crop(self) -> float | None:
        """The share of an image's short side that the network sees in evaluation. None if it sees the whole image."""
        if self.train.is_photos:
            stored = sizes.sides(stored_size(self.image_size) if self.cropped else self.image_size)
        else:
            stored = self.train.array.shape[1], self.train.array.shape[2]
        share = float(min(sizes.sides(self.image_size)) / min(stored))
        return share if self.cropped or share < 1 else None

    @cached_property
    def deviations(self) -> Moments | None:
        """The mean and deviation of each number in the training split. Classes and labels have none."""
        return self.kind.units(self.train.labels[self.train.rows])

    @property
    def units(self) -> Moments | None:
        """What standardises the numbers for training."""
        return (self.scaling and self.scaling.outputs) or self.deviations

    @cached_property
    def input_range(self) -> InputRange:
        return InputRange.of(self.train.some_pixels())

    @cached_property
    def normalisation(self) -> Moments:
        """Each channel's mean and deviation over an even share of the training images, with uint8 taken as 0..1."""
        if self.scaling:
            return self.scaling.inputs
        images = self.train.some_pixels()
        if not self.train.is_eight_bit:
            return moments(images.reshape(-1, images.shape[3]))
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
        members = self.kind.members(pool.labels[pool.rows])
        if self.version == 1:
            train = pool.divide(count, seed)[0]
        else:
            kept = members if self.version >= BY_CONTENT else None
            train = pool.pick(splitting.training_subset(pool.strata, count, seed, kept))
        before, after = (self.kind.members(part.labels[part.rows]).classes for part in (self.train, train))
        if len(lost := np.setdiff1d(before, after)):
            names = listed([self.class_names[label] for label in lost])
            lack = f"these {self.kind.plural} have none: {names}"
            log.warning(f"With {len(train):,} training images, {lack}. Raise train_size.")
        spare = len(pool) - len(train)
        unchosen = (f"{spare:,} training images not chosen by train_size",) if spare else ()
        return replace(self, train=train, left_out=self.left_out + unchosen)

    def for_search(
        self, train_size: int | None, val_size: int | None, seed: int, avoided: np.ndarray = NO_KEYS
    ) -> Self:
        """Without the test split: `test` holds validation images, from `validation` or else from the training split.

        None of them has one of the `avoided` keys.
        """
        val_images = self.info.val_images
        takes_the_rest = train_size is None
        train_size, val_size = search_sizes(len(self.train), train_size, val_size, val_images)
        left_out = self.left_out
        if self.validation and val_size <= val_images:
            pool = self.train
            allowed = self.validation.pick(~np.isin(self.validation.keys, avoided)) if len(avoided) else self.validation
            validation = allowed.divide(val_size, seed)[0] if allowed else allowed
            if spare := val_images - len(validation):
                left_out += (f"{spare:,} validation images not chosen by val_size",)
        else:
            if val_images:
                log.warning(
                    f"val_size is {val_size:,}, but there are only {val_images:,} validation images, so the search "
                    "validates on training images that it holds out. Lower val_size to use the validation images."
                )
                left_out += (f"{val_images:,} validation images, which are fewer than val_size",)
            validation, pool = self._held_for_validation(val_size, seed, avoided)
            validation = replace(validation, origin="the training split")
            if takes_the_rest and (pool.groups is not None or self.version >= BY_CONTENT):
                train_size = len(pool)  # Whole groups seldom add up to val_size.
        if not validation:
            cause = "were trained on before, or have been used to choose" if len(avoided) else "are copies of a few"
            raise ConfigError(
                f"No input of {printable(self.name)} can validate, since they {cause}. Add new ones, or a val/ split."
            )
        data = replace(self, test=validation, validation=None, split="validation", left_out=left_out)
        return data._training_on(pool, train_size, seed)

    def _held_for_validation(self, count: int, seed: int, avoided: np.ndarray) -> tuple[Split, Split]:
        labels = self.train.strata
        if self.version >= BY_CONTENT or len(avoided):
            train = self.train
            keys = train.clusters if self.version >= BY_CONTENT and not self.is_published else train.keys
            is_barred = np.isin(train.keys, avoided)
            held = splitting.validation_side(train.labels[train.rows], keys, train.group_keys, count, seed, is_barred)
        elif self.train.groups is not None:
            held = splitting.whole_groups(labels, self.train.groups[self.train.rows], self.train.copies(), count, seed)
        elif self.version == 1:
            return self.train.divide(count, seed)
        else:
            held = splitting.validation_split(labels, self.train.copies(), count, seed)
        return self.train.pick(held), self.train.pick(~held)


Maker = Callable[[int, bool], Dataset]
"""From the arguments of `Dataset.remade` to its result."""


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


def _unequal_signals(given: Mapping[str, Any], layout: str | None) -> dict[str, list[np.ndarray]]:
    """The inputs of each split, if they are lists of signals whose lengths differ. Rows of two axes may be images."""
    inputs = {key: rows for key, rows in given.items() if key.startswith("x_")}
    if not all(map(lengths.is_list, inputs.values())):
        return {}
    rows = [row for found in inputs.values() for row in found]
    is_signals = lengths.is_ragged(rows) and (layout in ("nl", "ncl") or (not layout and np.ndim(rows[0]) == 1))
    return {key: lengths.checked_signals(key, found) for key, found in inputs.items()} if is_signals else {}


@dataclass(frozen=True)
class Arrays:
    """The `splits` as they were given. A call divides them as that data version does."""

    splits: Mapping[str, Split]
    class_names: Sequence[str]
    name: str
    layout: str
    augment: str
    is_stretched: bool = False

    @classmethod
    def read(
        cls,
        given: Mapping[str, Any],
        name: str = "arrays",
        layout: str | None = None,
        target: str | None = None,
        class_names: Sequence[str] | None = None,
        augment: str | None = None,
        rules: Rules | None = None,
        length: int | None = None,
    ) -> "Arrays":
        """`given` has some of NAMES, with targets and groups perhaps as Cells. `Dataset.from_arrays` has the rest.

        Signals of unequal lengths are stretched to `length`, by default that of the longest training signal.
        """
        rules = replace(rules or Rules(), is_named=target is not None)
        augment = "" if augment is None else values.choice("augment", augment, AUGMENTS)
        kind = targets.named(target)
        given = {key: value for key, value in given.items() if value is not None}
        signals = _unequal_signals(given, layout)
        if signals:
            length = length or max(row.shape[1] for row in signals.get(f"x_{TRAIN}") or next(iter(signals.values())))
            given |= {key: lengths.stretched(rows, length)[:, 0].transpose(0, 2, 1) for key, rows in signals.items()}
        arrays: dict[str, Any] = {key: x if isinstance(x, Cells) else as_array(key, x) for key, x in given.items()}
        inputs, layout = inputs_by_split(arrays, "ncl" if signals else layout)
        if TRAIN not in inputs and not rules.for_scoring:
            raise ConfigError("x_train is missing. Give both x_train and y_train.")

        def cells(array: str, vocabulary: Sequence[str] = ()) -> dict[str, Cells]:
            keys = {part: key for part in inputs if (key := f"{array}_{part}") in arrays}
            return {
                part: one
                if isinstance(one := arrays[key], Cells)
                else Cells.of_array(key, one, len(inputs[part]), vocabulary)
                for part, key in keys.items()
            }

        roles = dict(zip(inputs, [TRAIN, *list(inputs)[1:]], strict=True))
        named = cells("y", distinct(() if class_names is None else class_names))
        labels, names = kind.read({roles[part]: found for part, found in named.items()}, rules)
        splits = {
            part: Split(x, labels[roles[part]], origin=f"x_{part}", target=kind.name) for part, x in inputs.items()
        }
        for part in splits if signals else ():  # A key must not depend on the other signals' lengths.
            keys = np.concatenate([splitting.of_array(row.T[None, None]) for row in signals[f"x_{part}"]])
            splits[part] = replace(splits[part], content=splitting.Keys(splits[part].images, keys))
        if grouped := cells("groups"):
            groups = read_groups(grouped, rules.is_stored)
            for part in grouped.keys() & [TRAIN] if rules.is_stored else grouped:
                splits[part] = replace(splits[part], groups=groups.indices[part], group_names=groups.names)
        return cls(splits, names, name, layout, augment, bool(signals))

    def __call__(self, version: int = DATA_VERSION, for_scoring: bool = False) -> Dataset:
        splits = dict(self.splits)
        if "val" in splits and "test" not in splits:
            splits["test"] = splits.pop("val")
        split = GIVEN if "test" in splits else WHOLE if for_scoring else HELD_OUT
        copies = 0
        if for_scoring:
            splits = dict.fromkeys((TRAIN, "test"), splits["test" if split == GIVEN else TRAIN])
        elif split == HELD_OUT:
            whole = splits[TRAIN]
            if version >= BY_CONTENT:
                held = splitting.held_out_side(whole.labels, whole.clusters, whole.group_keys)
            else:
                held = ~splitting.four_fifths(whole.strata, whole.copies(), whole.groups)
            splits = {TRAIN: whole.pick(~held), "test": whole.pick(held)}
        elif version >= BY_CONTENT:
            marks = splitting.are_copies({part: found.keys for part, found in splits.items()})
            splits = {part: found.pick(~marks[part]) for part, found in splits.items()}
            copies = sum(int(found.sum()) for found in marks.values())
        data = Dataset(
            splits[TRAIN],
            splits["test"] or None,
            self.class_names,
            self.name,
            split,
            augment=self.augment,
            validation=splits.get("val") or None,
            version=version,
            left_out=splitting.copies_note(copies),
            layout=self.layout,
            is_stretched=self.is_stretched,
        )
        return data.made_by(self)


def held_out(data: Dataset) -> Split:
    if not data.test:
        raise ConfigError(f"{data.name} has no images to test on. Add a test folder, or more images to each class.")
    return data.test
