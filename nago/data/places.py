"""Find where a data set lies, and what kind it is, without loading it."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nago import caching, targets, values
from nago.data import array_files, cifar, folders, mnist, published
from nago.data.dataset import HELD_OUT
from nago.data.images import SUFFIXES
from nago.data.layouts import Catalog, Reading
from nago.data.listing import holds_images, subfolders
from nago.data.names import listed
from nago.data.published import BUILT_IN, PUBLISHED
from nago.errors import ConfigError, printable, unknown
from nago.settings import FileSettings

if TYPE_CHECKING:
    from nago.data.label_files import Table

Source = str | os.PathLike[str]
TABLES = (".csv", ".tsv", ".csv.gz", ".parquet")
_COLUMNS = ("path_column", "label_column", "split_column")
log = logging.getLogger(__name__)


def locate(dataset: object) -> str | Path:
    """A built-in name, or an existing folder or file. Text that could be either is refused."""
    path, name = values.path("dataset", dataset), values.find(dataset, BUILT_IN)
    if name in PUBLISHED and path.is_dir() and (published.recognise(path) or [None])[0] == name:
        return path
    if name in mnist.CLASSES and path.is_dir() and holds_images(path):
        return path
    if name and path.is_dir() and any(file.suffix.lower() in SUFFIXES for file in _samples(path)):
        if name in PUBLISHED and name not in cifar.FILES:  # The folder is meant.
            return path
        raise ConfigError(
            f"{dataset} is both a built-in data set and a folder of images here. Write ./{dataset} for the folder, "
            "or run from another folder for the built-in one."
        )
    if name or path.is_dir():
        return name or path
    if path.is_file() and path.name.lower().endswith((*TABLES, *array_files.SUFFIXES)):
        return path
    if path.exists():
        raise ConfigError(
            f"The data set {values.as_typed(path, str(dataset))} is a file, but no .csv, .parquet, .npz or .npy. "
            "Convert it to one, or unpack it and give the folder."
        )
    raise unknown("data set", str(dataset), BUILT_IN, f"There is no folder or file {path.absolute()} either.")


def _samples(path: Path) -> list[Path]:
    return [file for pattern in ("*/*", "*/*/*") for file, _ in zip(path.glob(pattern), range(100), strict=False)]


def file_settings(reading: Mapping[str, Any]) -> FileSettings:
    return FileSettings.among(values.keywords("data setting", reading, vars(FileSettings())))


def read_table(path: Path, settings: FileSettings, has_targets: bool = True) -> "Table":
    from nago.data import label_files, parquet  # pandas is slow to import.

    is_parquet = path.is_dir() or path.suffix.lower() == ".parquet"
    return (parquet.read_parquet if is_parquet else label_files.read_csv)(path, settings, has_targets)


@dataclass(frozen=True)
class Place:
    """Where a data set lies, if anywhere. `kind` is a published layout, or None for a user's own data.

    `folder` is the file, if that is what was given. `typed` is `root` as the user gave it. `is_sorted_copy` marks a
    published set that was asked for by name, and lies in plain class folders.
    """

    name: str
    kind: str | None
    folder: Path | None
    root: Path
    typed: Source
    settings: FileSettings = field(default_factory=FileSettings)
    is_sorted_copy: bool = False

    @classmethod
    def of(cls, dataset: Source, data_dir: Source | None, **reading: Any) -> "Place":
        """Refuses those of the FileSettings in `reading` that such data would ignore."""
        settings = file_settings(reading)
        place = replace(cls._found(dataset, data_dir), settings=settings)
        if settings.layout and not place.is_arrays:
            raise ConfigError(f"layout has no effect on {place.name}, which is no .npz or .npy. Leave it out.")
        if (idle := [key for key in _COLUMNS if key in settings.given()]) and not place.is_table:
            raise ConfigError(f"{idle[0]} has no effect on {place.name}, which is no table. Leave it out.")
        if settings.group_column and not (place.is_table or place.is_arrays):
            raise ConfigError(f"group_column has no effect on {place.name}, which is no table. Leave it out.")
        if targets.named(settings.target) is not targets.CLASSES and not (place.is_table or place.is_arrays):
            raise ConfigError(f"{place.name} has classes. For the target {settings.target}, give a table or arrays.")
        return place

    @classmethod
    def _found(cls, dataset: Source, data_dir: Source | None) -> "Place":
        if isinstance(source := locate(dataset), Path):
            if source.is_file():
                return cls(source.name, None, source, source, dataset)
            kind, folder = published.recognise(source) or (None, source)
            return cls(kind or source.resolve().name, kind, folder, source, dataset)
        root = caching.folder() / "downloads" if data_dir is None else values.path("data_dir", data_dir)
        if source == "digits":
            return cls(source, source, None, root, data_dir or root)
        if found := published.find(source, root):
            return cls(source, source, found, root, data_dir or root)
        # A copy that was sorted into train/<class>/ and test/<class>/, or into class folders alone.
        homes = [home for home in published.places(source, root) if data_dir and home.is_dir()]
        return cls(
            source, None, next(filter(_has_class_folders, homes), None), root, data_dir or root, is_sorted_copy=True
        )

    @property
    def is_named(self) -> bool:
        """Whether it is a published set, by its name or by its layout."""
        return bool(self.kind or self.is_sorted_copy)

    def is_published(self, catalog: Catalog) -> bool:
        """With class folders in val/, ImageNet and its subsets lie as any folder does, and only their classes tell."""
        are_wnids = all(re.fullmatch(r"n\d{8}", name) for name in catalog.train.class_names)
        return self.is_named or (are_wnids and catalog.test is not None)

    def _is_folder_of(self, holds: Callable[[Path], bool]) -> bool:
        """Class folders come first, whatever files lie beside them."""
        folder = self.folder
        return bool(folder and not self.kind and folder.is_dir() and holds(folder) and not holds_images(folder))

    @cached_property
    def is_arrays(self) -> bool:
        is_file = self.root.is_file() and self.root.suffix.lower() in array_files.SUFFIXES
        return is_file or self._is_folder_of(array_files.holds_arrays)

    @cached_property
    def is_table(self) -> bool:
        is_file = self.folder is not None and self.folder.is_file() and not self.is_arrays
        return is_file or self._is_folder_of(lambda path: any(path.glob("*.parquet")) or any(path.glob("*/*.parquet")))

    def shown(self, path: Path) -> str:
        return str(values.as_typed(path, self.typed))

    def catalog(self, reading: Reading) -> Catalog:
        if self.folder is None:
            raise self.missing()
        if self.is_table:
            from nago.data.label_files import table_catalog

            return table_catalog(read_table(self.folder, self.settings), reading, self.settings)
        catalog = (PUBLISHED[self.kind].catalog if self.kind else folders.class_folders)(self.folder, reading)
        if reading.split == HELD_OUT != catalog.split and not (self.is_named or reading.rules.is_stored):
            raise ConfigError(printable(f"{self.folder} has a split of its own. Leave --split out."))
        if catalog.unused:
            instead = "" if catalog.test else " A fifth of the training images is held out for testing."
            log.warning(f"These folders in {printable(self.folder)} are unused: {listed(catalog.unused)}.{instead}")
        return catalog

    def missing(self, detail: str = "") -> ConfigError:
        looked = ", ".join(str(values.as_typed(path, ".")) for path in published.places(self.name, self.root))
        return ConfigError(
            f"{self.name} was not found{detail}. It was looked for in {looked}. Get it from "
            f"{PUBLISHED[self.name].source}, unpack it, and give that folder as --data-dir."
        )


def _has_class_folders(home: Path) -> bool:
    """Only a split shows that a data directory holds this one set. A folder named for the set needs none."""
    named = values.find(home.resolve().name, BUILT_IN) and any(f.suffix.lower() in SUFFIXES for f in _samples(home))
    return bool(named or ((home / "train").is_dir() and subfolders(home / "train")))
