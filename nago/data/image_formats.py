"""The formats of image files: class folders, the published sets' layouts, and tables that list images."""

import itertools
import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nago.data import folders, published
from nago.data.dataset import HELD_OUT, DataInfo, Dataset
from nago.data.formats import Contents, Format, ImageList, Loader, OnImage, Place
from nago.data.image_files import ImageFiles
from nago.data.layouts import Catalog, Reading
from nago.data.listing import Listing, holds_images, list_images
from nago.data.names import listed
from nago.data.published import BUILT_IN, PUBLISHED
from nago.data.splitting import copy_groups
from nago.data.survey import losses, survey
from nago.errors import ConfigError, printable
from nago.settings import FileSettings

if TYPE_CHECKING:
    from nago.data.label_files import Table

log = logging.getLogger(__name__)


class ImageFolders(Format):
    """A folder for each class, or the layout of a published set."""

    def holds(self, path: Path) -> bool:
        return path.is_dir()

    def catalog(self, place: Place, folder: Path, reading: Reading) -> Catalog:
        catalog = (PUBLISHED[place.kind].catalog if place.kind else folders.class_folders)(folder, reading)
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
        return ImageFiles(place, reading, self.catalog(place, place.folder, reading), loader.size, loader.cropped)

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
        labels = {key: part.labels[part.copies != 0] for key, part in catalog.parts(with_test=True).items()}
        listings = list((given if given.test else catalog).parts(with_test=True).values())
        lost = [losses(part, source.is_deep) for part in given.parts(True).values()] if source.is_by_content else []
        refused = {place.shown(path): reason for found in lost for path, reason in found.items()}
        files = _files(place, listings, broken) | {"refused": refused, "unused": list(catalog.unused)}
        keys = [part.copies for part in listings]
        return Contents(catalog.split, source.size, 3, catalog.train.class_names, labels, keys, catalog.copies, files)

    def inputs(self, path: Path, typed: Path, settings: FileSettings) -> ImageList:
        if not path.is_dir():
            return [(str(typed), path)]
        return [(str(typed / name), path / name) for name in list_images(path, write=False, flat=True).names]


class CsvTables(ImageFolders):
    """A CSV file that lists images with their targets. pandas is imported only to read one."""

    suffixes: ClassVar[tuple[str, ...]] = (".csv", ".tsv", ".csv.gz")
    settings = ("target", "path_column", "label_column", "split_column", "group_column")

    def holds(self, path: Path) -> bool:
        return Format.holds(self, path)

    def table(self, path: Path, settings: FileSettings, has_targets: bool) -> "Table":
        from nago.data.label_files import read_csv

        return read_csv(path, settings, has_targets)

    def catalog(self, place: Place, folder: Path, reading: Reading) -> Catalog:
        from nago.data.label_files import table_catalog

        return table_catalog(self.table(folder, place.settings, has_targets=True), reading, place.settings)

    def inputs(self, path: Path, typed: Path, settings: FileSettings) -> ImageList:
        from nago.data.label_files import image_paths

        table = self.table(path, settings, has_targets=False)
        return [(name, table.packed.get(name, path.parent / name)) for name in image_paths(table, path.parent)]


class ParquetTables(CsvTables):
    """A parquet file, or a folder of them. Class folders come first, whatever files lie beside them."""

    suffixes = (".parquet",)

    def holds(self, path: Path) -> bool:
        has_shards = path.is_dir() and (any(path.glob("*.parquet")) or any(path.glob("*/*.parquet")))
        return super().holds(path) or (has_shards and not holds_images(path))

    def table(self, path: Path, settings: FileSettings, has_targets: bool) -> "Table":
        from nago.data.parquet import read_parquet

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
