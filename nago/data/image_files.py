"""From a catalog of image files to a data set: choose the size, divide the files, and decode or stream them."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nago import sizes, targets
from nago.data import cache, holdout, image_sizes
from nago.data.dataset import HELD_OUT, OFFICIAL, DataInfo, Dataset, is_photo_size, stored_size, usual_augment
from nago.data.formats import Place
from nago.data.layouts import Catalog, Reading
from nago.data.listing import BY_CONTENT, Listing, skipped_kinds
from nago.data.names import listed
from nago.data.published import BUILT_IN
from nago.data.split import Split
from nago.data.splitting import four_fifths
from nago.data.survey import losses, survey
from nago.errors import ConfigError, printable
from nago.sizes import Size
from nago.targets import Target

CACHED_PIXELS = 2**31
"""Photographs are cached if their number times the square of their stored side is at most this."""
SURVEYED_PHOTOS = 2**16
"""Version 2 looked for copies among up to this many photographs before it held out a fifth."""
_DESCRIBED_EXACTLY = 2_000
"""Up to this many files are decoded just to describe them. Of more, the training split's size is an estimate."""
_NAMED = 5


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

    @cached_property
    def size(self) -> Size:
        if self.asked_size or self.place.kind:
            return self.asked_size or BUILT_IN[str(self.place.kind)].image_size
        if self.is_by_content:
            return image_sizes.near_their_own(self.catalog.train)
        return image_sizes.as_published(self._deciding, self.reading.write)

    @property
    def _deciding(self) -> Listing:
        """The files that decide how all are decoded."""
        return self.catalog.train if self.reading.version >= BY_CONTENT else self.divided.train

    @cached_property
    def is_deep(self) -> bool:
        return image_sizes.are_deep(self._deciding)

    @cached_property
    def _form(self) -> cache.Form:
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
        marks = holdout.are_copies({name: part.copies for name, part in parts.items()})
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
            len(files) <= SURVEYED_PHOTOS or not is_photo_size(image_sizes.as_published(files, write))
        ):
            files = cache.surveyed(files, write)
        if self.is_by_content and files.facts is not None:
            held = holdout.held_out_side(files.labels, files.copies, files.group_keys)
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
        return self.target.safe_augment

    def describe(self) -> DataInfo:
        parts = self.divided.parts(with_test=False)
        train = parts["train"]
        train_images, val_images = (
            0 if part is None else len(part) if part.facts is None else int(np.count_nonzero(part.copies))
            for part in (train, parts.get("val"))
        )
        return DataInfo(
            self.size,
            3,
            len(train.class_names),
            train_images,
            self._augment,
            val_images,
            self.target.name,
            is_eight_bit=not self.is_deep,
            is_known=self.is_published,
            is_files=True,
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
    return *filter(None, notes), *holdout.copies_note(catalog.copies)
