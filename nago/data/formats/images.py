"""The formats of image files: class folders, published layouts and tables.

Each gives a catalog of files. From that the size is chosen, and the files are divided, and decoded or streamed.
"""

import hashlib
import itertools
import logging
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nago import targets
from nago.core import sizes
from nago.core.errors import ConfigError, listed, printable
from nago.core.sizes import Size
from nago.data import cache, near_copies, splitting
from nago.data.cache import losses, survey
from nago.data.dataset import HELD_OUT, OFFICIAL, DataInfo, Dataset, is_photo_size, stored_size, usual_augment
from nago.data.formats import published
from nago.data.formats.base import Contents, Format, ImageList, Loader, OnImage, Place, near_copy_count
from nago.data.formats.folders import class_folders
from nago.data.formats.layouts import Catalog, Reading
from nago.data.formats.patterns import named_files, with_groups
from nago.data.formats.published import BUILT_IN, PUBLISHED
from nago.data.listing import Listing, holds_images, list_images, skipped_kinds
from nago.data.split import Split
from nago.data.splitting import BY_CONTENT, copy_groups, four_fifths
from nago.settings import FileSettings
from nago.targets import Target

if TYPE_CHECKING:
    from nago.data.formats.tables import Table

CACHED_PIXELS = 2**31
"""Photographs are cached if their number times the square of their stored side is at most this."""
SURVEYED_PHOTOS = 2**16
"""Version 2 looked for copies among up to this many photographs before it held out a fifth."""
_DESCRIBED_EXACTLY = 2_000
"""Up to this many files are decoded just to describe them. Of more, the training split's size is an estimate."""
_NAMED = 5
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageFiles:
    """The files at `place`, whose `catalog` has nothing held out.

    `asked_size` and `asked_crop` overrule what would suit them.
    """

    place: Place
    reading: Reading
    catalog: Catalog
    asked_size: Size | None = None
    asked_crop: bool | None = None

    @cached_property
    def is_published(self) -> bool:
        """With class folders in val/, ImageNet and its subsets lie as any folder does, and only their classes tell."""
        are_wnids = all(re.fullmatch(r"n\d{8}", name) for name in self.catalog.train.class_names)
        return self.place.is_named or (are_wnids and self.catalog.test is not None)

    @property
    def target(self) -> Target:
        return targets.named(self.place.settings.target)

    @property
    def is_by_content(self) -> bool:
        return self.reading.version >= BY_CONTENT and not self.is_published

    @property
    def is_cropped(self) -> bool:
        return not self.is_by_content if self.asked_crop is None else self.asked_crop

    @property
    def is_sound(self) -> bool:
        return self.catalog.train.is_sound

    @property
    def channels(self) -> int:
        return 1 if self.is_sound else 3

    def clusters(self, files: Listing) -> np.ndarray:
        """As those of a Split."""
        if files.facts is None or files.groups is not None or not self.is_by_content:
            return files.copies
        return near_copies.clusters(files.copies, files.facts["thumbnail"], self.target.strata(files.labels))

    @cached_property
    def size(self) -> Size:
        if self.is_sound and self.asked_size and min(sizes.sides(self.asked_size)) < 2:
            raise ConfigError(f"A sound becomes a spectrogram of bands by frames, not {sizes.text(self.asked_size)}.")
        if self.asked_size or self.place.kind:
            return self.asked_size or BUILT_IN[str(self.place.kind)].image_size
        if self.is_by_content:
            return cache.near_their_own(self.catalog.train)
        return cache.as_published(self._deciding, self.reading.write)

    @property
    def _deciding(self) -> Listing:
        """The files that decide how all are decoded."""
        return self.catalog.train if self.reading.version >= BY_CONTENT else self.divided.train

    @cached_property
    def is_deep(self) -> bool:
        return self.is_sound or cache.are_deep(self._deciding)

    @cached_property
    def _form(self) -> cache.Form:
        if self.is_sound:
            return cache.Form(self.size, cache.SOUND, is_cropped=False)
        if not self.is_deep and self.is_cropped and is_photo_size(self.size):
            return cache.Form(stored_size(self.size), cache.PHOTOS, is_cropped=True)
        return cache.Form(self.size, cache.DEEP if self.is_deep else cache.EIGHT_BIT, self.is_cropped)

    @cached_property
    def _is_streamed(self) -> bool:
        are_many = len(self._deciding) * sizes.area(self._form.size) > CACHED_PIXELS
        return are_many and is_photo_size(self.size) and not self.is_deep

    def _surveyed(self, listing: Listing) -> Listing:
        """With its facts, unless nothing may be written and they are neither cached nor quick to find."""
        listing = cache.surveyed(replace(listing, is_streamed=self._is_streamed), self.reading.write)
        if listing.facts is None and len(listing) <= _DESCRIBED_EXACTLY:
            listing = replace(listing, facts=survey(listing)[0])
        if self.is_by_content and self.reading.write and (lost := losses(listing, self.is_deep)):
            shown = "".join(f"\n  {printable(path)}: {reason}" for path, reason in list(lost.items())[:_NAMED])
            raise ConfigError(f"Training would lose much of {len(lost):,} files, which nago data check lists:{shown}")
        return listing

    @cached_property
    def divided(self) -> Catalog:
        return self.divide(self.catalog)

    def divide(self, catalog: Catalog) -> Catalog:
        """With a test split, its own or else a fifth, and for a user's data with no copy in two splits."""
        if self.reading.for_scoring:
            return replace(catalog, train=self._surveyed(replace(catalog.train, part="scored")))
        if catalog.test is None:
            return self._holding_out(catalog)
        if not self.is_by_content:
            return catalog
        parts = {name: self._surveyed(part) for name, part in catalog.parts(with_test=True).items()}
        marks = splitting.are_copies({name: part.copies for name, part in parts.items()})
        kept = {name: part.take(np.flatnonzero(~marks[name]), f"{part.part} kept") for name, part in parts.items()}
        copies = sum(int(found.sum()) for found in marks.values())
        return replace(
            catalog, train=kept["train"], validation=kept.get("val"), test=lambda: kept["test"], copies=copies
        )

    def _holding_out(self, catalog: Catalog) -> Catalog:
        files = catalog.train
        write = self.reading.write
        if files.version >= BY_CONTENT:
            files = self._surveyed(files)
        elif files.version > 1 and (
            len(files) <= SURVEYED_PHOTOS or not is_photo_size(cache.as_published(files, write))
        ):
            files = cache.surveyed(files, write)
        if self.is_by_content and files.facts is not None:
            held = splitting.held_out_side(files.labels, self.clusters(files), files.group_keys)
        else:
            copies = None if files.version == 1 or files.facts is None else files.copies
            held = ~four_fifths(self.target.strata(files.labels), copies, files.groups)
        test = files.take(np.flatnonzero(held), f"{HELD_OUT} test")
        return replace(catalog, train=files.take(np.flatnonzero(~held), f"{HELD_OUT} train"), test=lambda: test)

    @property
    def _augment(self) -> str:
        """Only a published set is known to bear flips and other colours."""
        if self.is_published:
            return "crop" if self.is_deep else usual_augment(self.size)
        return "sound" if self.is_sound and self.target.safe_augment != "none" else self.target.safe_augment

    def describe(self) -> DataInfo:
        parts = self.divided.parts(with_test=False)
        train = parts["train"]
        train_images, val_images = (
            0 if part is None else len(part) if part.facts is None else int(np.count_nonzero(part.copies))
            for part in (train, parts.get("val"))
        )
        return DataInfo(
            self.size,
            self.channels,
            len(train.class_names),
            train_images,
            self._augment,
            val_images,
            self.target.name,
            is_eight_bit=not self.is_deep,
            is_known=self.is_published,
            is_files=True,
            is_sound=self.is_sound,
        )

    def _read(self, part: Listing) -> Split:
        if self.reading.version >= BY_CONTENT or not self._is_streamed:
            part = cache.surveyed(replace(part, is_streamed=self._is_streamed), write=True)
        split = cache.streamed(part, self.is_cropped) if self._is_streamed else cache.decoded(part, self._form)
        how = f"the {self.catalog.split} split of " if self.catalog.split in (OFFICIAL, HELD_OUT) else ""
        return replace(split, origin=how + self.place.shown(part.folder / part.source), target=self.target.name)

    def load(self, with_test: bool) -> Dataset:
        catalog = self.divided
        parts = catalog.parts(with_test)  # Faults in the test split show before the wait for decoding.
        lengths = b"" if self._is_streamed else catalog.train.stamps[:, 0].tobytes()
        splits = {key: self._read(part) for key, part in parts.items() if len(part)}
        return Dataset(
            splits["train"],
            splits.get("train" if self.reading.for_scoring else "test"),
            catalog.train.class_names,
            self.place.name,
            catalog.split,
            self.size,
            self._augment,
            fingerprint=hashlib.sha256(catalog.train.digest.encode() + lengths).hexdigest()[:16],
            validation=splits.get("val"),
            version=self.reading.version,
            left_out=_left_out(catalog, list(parts.values()), sum(map(len, splits.values()))),
            is_known=self.is_published,
            is_published=self.is_published,
            cropped=self.is_cropped,
        )


def _left_out(catalog: Catalog, parts: list[Listing], loaded: int) -> tuple[str, ...]:
    skipped = sum(map(Counter, {part.folder: part.skipped for part in parts}.values()), Counter[str]())
    broken = sum(map(len, parts)) - loaded
    notes = [
        f"{skipped.total():,} skipped files ({skipped_kinds(skipped)})" if skipped else "",
        f"{broken:,} broken files" if broken else "",
        f"the unused folders {listed(catalog.unused)}" if catalog.unused else "",
    ]
    return *filter(None, notes), *splitting.copies_note(catalog.copies)


class ImageFolders(Format):
    """A folder for each class, or files whose names hold their targets, or the layout of a published set."""

    settings: ClassVar[tuple[str, ...]] = ("label_pattern", "group_pattern")

    def holds(self, path: Path) -> bool:
        return path.is_dir()

    def catalog(self, place: Place, folder: Path, reading: Reading) -> Catalog:
        if place.settings.label_pattern:
            catalog = named_files(folder, reading, place.settings)
        else:
            catalog = (PUBLISHED[place.kind].catalog if place.kind else class_folders)(folder, reading)
        if reading.split == HELD_OUT != catalog.split and not (place.is_named or reading.rules.is_stored):
            raise ConfigError(printable(f"{folder} has a split of its own. Leave --split out."))
        if catalog.unused:
            instead = "" if catalog.test else " A fifth of the training images is held out for testing."
            log.warning(f"These folders in {printable(folder)} are unused: {listed(catalog.unused)}.{instead}")
        return catalog

    def _image_files(self, loader: Loader, reading: Reading) -> ImageFiles:
        place = loader.place
        if place.folder is None:
            raise published.missing(place)
        catalog = self.catalog(place, place.folder, reading)
        catalog = with_groups(catalog, reading, place.settings) if place.settings.group_pattern else catalog
        return ImageFiles(place, reading, catalog, loader.size, loader.cropped)

    def load(self, loader: Loader, version: int, for_scoring: bool) -> Dataset:
        reading = Reading(loader.split, True, version, for_scoring and not loader.place.is_named)
        return self._image_files(loader, reading).load(loader.with_test)

    def describe(self, loader: Loader, version: int) -> DataInfo:
        if loader.place.folder is None:
            info = BUILT_IN[loader.place.name]
            return replace(info, image_size=loader.size or info.image_size)
        return self._image_files(loader, Reading(loader.split, False, version)).describe()

    def contents(self, loader: Loader, version: int, on_image: OnImage | None) -> Contents:
        place = loader.place
        source = self._image_files(loader, Reading(loader.split, False, version))
        given, broken = _surveyed(source.catalog, on_image)
        catalog = source.divide(given)
        usable = {key: part.take(np.flatnonzero(part.copies), key) for key, part in catalog.parts(True).items()}
        labels = {key: part.labels for key, part in usable.items()}
        groups = {
            key: [part.group_names[number] for number in np.unique(part.groups)]
            for key, part in usable.items()
            if part.groups is not None
        }
        near = near_copy_count(catalog.train.copies, source.clusters(catalog.train))
        listings = list((given if given.test else catalog).parts(with_test=True).values())
        lost = [losses(part, source.is_deep) for part in given.parts(True).values()] if source.is_by_content else []
        refused = {place.shown(path): reason for found in lost for path, reason in found.items()}
        files = _files(place, listings, broken) | {"refused": refused, "unused": list(catalog.unused)}
        keys = [part.copies for part in listings]
        shape, names = (source.size, source.channels), catalog.train.class_names
        return Contents(catalog.split, *shape, names, labels, keys, catalog.copies, groups, near, files)

    def inputs(self, path: Path, typed: Path, settings: FileSettings) -> ImageList:
        if not path.is_dir():
            return [(str(typed), path)]
        return [(str(typed / name), path / name) for name in list_images(path, write=False, flat=True).names]


class CsvTables(ImageFolders):
    """A CSV file that lists images with their targets. pandas is imported only to read one."""

    suffixes: ClassVar[tuple[str, ...]] = (".csv", ".tsv", ".csv.gz")
    settings = ("target", "path_column", "label_column", "split_column", "group_column", "group_pattern")

    def holds(self, path: Path) -> bool:
        return Format.holds(self, path)

    def table(self, path: Path, settings: FileSettings, has_targets: bool) -> "Table":
        from nago.data.formats.tables import read_csv

        return read_csv(path, settings, has_targets)

    def catalog(self, place: Place, folder: Path, reading: Reading) -> Catalog:
        from nago.data.formats.tables import table_catalog

        return table_catalog(self.table(folder, place.settings, has_targets=True), reading, place.settings)

    def inputs(self, path: Path, typed: Path, settings: FileSettings) -> ImageList:
        from nago.data.formats.tables import image_paths

        table = self.table(path, settings, has_targets=False)
        return [(name, table.packed.get(name, path.parent / name)) for name in image_paths(table, path.parent)]


class ParquetTables(CsvTables):
    """A parquet file, or a folder of them. Class folders come first, whatever files lie beside them."""

    suffixes = (".parquet",)

    def holds(self, path: Path) -> bool:
        has_shards = path.is_dir() and (any(path.glob("*.parquet")) or any(path.glob("*/*.parquet")))
        return super().holds(path) or (has_shards and not holds_images(path))

    def table(self, path: Path, settings: FileSettings, has_targets: bool) -> "Table":
        from nago.data.formats.tables import read_parquet

        return read_parquet(path, settings, has_targets)


def _surveyed(catalog: Catalog, on_image: OnImage | None) -> tuple[Catalog, dict[Path, str]]:
    """The catalog with the facts of each split, and the broken files. The cache is not asked."""
    parts = catalog.parts(with_test=True)
    total = sum(map(len, parts.values()))
    done = itertools.count(1)
    broken: dict[Path, str] = {}
    for key, part in parts.items():
        facts, failures = survey(part, lambda: on_image and on_image(next(done), total))
        parts[key] = replace(part, facts=facts)
        broken |= failures
    test = (lambda: parts["test"]) if catalog.test else None
    return replace(catalog, train=parts["train"], validation=parts.get("val"), test=test), broken


def _files(place: Place, parts: list[Listing], broken: dict[Path, str]) -> dict[str, Any]:
    skipped = Counter[str]()
    others = []
    for part in {part.folder: part for part in parts}.values():
        skipped.update(part.skipped)
        others += [place.shown(part.folder / name) for name in part.other_images]
    entries = [(part.folder, name) for part in parts for name in part.names]
    groups = copy_groups(np.concatenate([part.copies for part in parts]))
    return {
        "skipped": dict(skipped),
        "other_images": others,
        "broken": {place.shown(path): reason for path, reason in broken.items()},
        "copy_groups": [[place.shown(Path(*entries[row])) for row in group] for group in groups],
    }
