"""Read a table that lists images with their targets, and perhaps their splits and groups."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from nago import values
from nago.csv_files import Sheet, read_sheet
from nago.data import splitting
from nago.data.dataset import HELD_OUT
from nago.data.label_columns import Targets, filled_texts, numbered, read_targets
from nago.data.layouts import Catalog, Reading, only_split
from nago.data.listing import Listing
from nago.data.names import listed, split_role
from nago.errors import ConfigError, printable, show
from nago.settings import FileSettings

_PATH = ("path", "file", "image")
_LABEL = ("label", "class")
_ALSO = {_PATH: ("img", "file_name", "image_path"), _LABEL: ("labels", "target")}
"""The names that count if a table has none of the usual ones."""
log = logging.getLogger(__name__)


class Columns(NamedTuple):
    path: str
    labels: list[str]
    split: str | None
    group: str | None

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.path, *self.labels, self.split, self.group])))


@dataclass(frozen=True)
class Table:
    """`packed` has the content of the images that are no files. `class_names` are what numbered labels stand for."""

    sheet: Sheet
    columns: Columns
    packed: Mapping[str, bytes] = field(default_factory=dict)
    class_names: Sequence[str] = ()


def find_columns(path: Path, names: Sequence[str], settings: FileSettings, has_targets: bool) -> Columns:
    """Among the `names` of a table's columns, those that the settings name, or else the usual ones."""

    def column(given: str | None, usual: tuple[str, ...]) -> str | None:
        if given is not None:
            return values.choice(f"column of {printable(path)}", given, names)
        for wanted in usual, _ALSO.get(usual, ()):
            if len(found := [name for name in names if values.find(name, wanted)]) > 1:
                raise ConfigError(
                    printable(f"{path} has the columns {listed(found)}, which mean the same. Rename one.")
                )
            if found:
                return found[0]
        return None

    def needed(given: str | None, usual: tuple[str, ...]) -> str:
        if (found := column(given, usual)) is None:
            lack = f"{path} needs a column named {' or '.join(usual)}, and has {listed(names)}"
            raise ConfigError(printable(f"{lack}. Or name one with --{usual[0]}-column."))
        return found

    if not has_targets:
        return Columns(needed(settings.path_column, _PATH), [], None, None)
    columns = Columns(
        needed(settings.path_column, _PATH),
        list(dict.fromkeys(needed(given, _LABEL) for given in settings.label_column or [None])),
        column(settings.split_column, ("split",)),
        column(settings.group_column, ("group",)),
    )
    if unused := [name for name in names if name not in columns.used]:
        hint = "" if columns.group else " To keep each patient or the like in one split, give --group-column."
        log.warning(f"These columns of {printable(path)} are unused: {listed(unused)}.{hint}")
    return columns


def read_csv(path: Path, settings: FileSettings, has_targets: bool) -> Table:
    named = [settings.path_column, *(settings.label_column or ()), settings.split_column, settings.group_column]
    sheet = read_sheet(
        path, [*_PATH, *_LABEL, *_ALSO[_PATH], *_ALSO[_LABEL], "split", "group", *filter(None, named)], has_targets
    )
    return Table(sheet, find_columns(path, list(sheet.columns), settings, has_targets))


def image_paths(table: Table, folder: Path) -> list[str]:
    """Relative to `folder`, with forward slashes."""
    names = []
    for index, text in enumerate(filled_texts(table.sheet, table.columns.path)):
        name = text
        if text not in table.packed:
            name = text.replace("\\", "/").removeprefix("./")
            if not os.path.isfile(os.path.join(folder, name)):
                fault = f"there is no file {show(text)}. A path is absolute, or starts from {folder}."
                raise table.sheet.error(index, fault)
            name = os.path.relpath(name, folder) if os.path.isabs(name) else name
        names.append(name)
    return names


def _first_to_differ(keys: np.ndarray, found: np.ndarray) -> int | None:
    """The first row whose value in `found` is not that of the first row with its key."""
    differs = pd.Series(found).groupby(keys).transform("first").to_numpy() != found
    return int(differs.argmax()) if differs.any() else None


def _roles(sheet: Sheet, column: str) -> np.ndarray:
    texts = filled_texts(sheet, column)
    roles = {text: split_role(text) for text in dict.fromkeys(texts)}
    for text, (role, remainder) in roles.items():
        if role is None or remainder:
            raise sheet.error(texts.index(text), f"{column} is {show(text)}. Write train, val or test.")
    return np.array([roles[text][0] for text in texts])


def _without_unlabelled_test(table: Table) -> Table:
    """Competitions publish their test rows with empty labels, or on Hugging Face with -1."""
    sheet = table.sheet
    if not table.columns.split:
        return table
    is_test = _roles(sheet, table.columns.split) == "test"
    marks = {text.strip() for column in table.columns.labels for text in sheet.texts(column)[is_test]}
    if marks != {""} and not (marks == {"-1"} and table.class_names):
        return table
    log.warning(f"The {is_test.sum():,} test rows of {printable(sheet.path)} have no labels, and are unused.")
    return replace(table, sheet=replace(sheet, cells=sheet.cells[~is_test], row_numbers=sheet.row_numbers[~is_test]))


def _targets(table: Table, target: str | None) -> Targets:
    labels, names = read_targets(table.sheet, table.columns.labels, target)
    if not table.class_names or len(table.columns.labels) > 1:
        return labels, names
    stored = {str(index): name for index, name in enumerate(table.class_names)}
    for label, name in enumerate(names):
        if name not in stored:
            index = int(np.argmax(labels == label if labels.ndim == 1 else labels[:, label]))
            raise table.sheet.error(index, f"the label {show(name)} names no class. Fill it in, or remove the row.")
    return labels, [stored[name] for name in names]


def _rows_of_images(table: Table, paths: Sequence[str], labels: np.ndarray, roles: np.ndarray) -> np.ndarray:
    """The rows to keep. Rows of one image must agree in class or number. Its several labels are joined in `labels`."""
    images = pd.factorize(np.array(paths, object))[0]
    if labels.dtype != bool:
        for column, found in zip(table.columns.labels, labels.reshape(len(paths), -1).T, strict=True):
            if (repeat := _first_to_differ(images, found)) is not None:
                raise table.sheet.error(repeat, f"{show(paths[repeat])} has another {column} further up. Keep one.")
        return np.arange(len(paths))
    _, firsts, places = np.unique(3 * images + pd.factorize(roles)[0], return_index=True, return_inverse=True)
    rows, columns = np.nonzero(labels)
    labels[firsts[places[rows]], columns] = True
    return np.sort(firsts)


def _groups(sheet: Sheet, column: str, roles: np.ndarray) -> np.ndarray:
    groups, names = numbered(sheet, column, filled_texts(sheet, column))
    if (index := _first_to_differ(groups, roles)) is not None:
        name = show(names[groups[index]])
        raise sheet.error(index, f"the group {name} is in {roles[index]}, but further up in another split. Move it.")
    return groups


def table_catalog(table: Table, reading: Reading, settings: FileSettings) -> Catalog:
    """Images are sorted by class and name, so the order of the rows changes nothing."""
    table = _without_unlabelled_test(table)
    sheet = table.sheet
    path = sheet.path
    roles = _roles(sheet, table.columns.split) if table.columns.split else np.full(len(sheet.cells), "train")
    if not (roles == "train").any():
        raise ConfigError(printable(f"{path} has no row whose split is train. Add some, or remove that column."))
    folder = (path if path.is_dir() else path.parent).resolve()
    paths = image_paths(table, folder)
    labels, class_names = _targets(table, settings.target)
    rows = _rows_of_images(table, paths, labels, roles)
    groups = _groups(sheet, table.columns.group, roles) if table.columns.group else None
    strata = splitting.strata(labels)
    if (untrained := ~np.isin(strata, strata[roles == "train"])).any():
        index = int(untrained.argmax())
        raise sheet.error(index, f"no training row has the class {show(class_names[labels[index]])}. Check its name.")

    listing = Listing(
        folder,
        paths,
        labels,
        class_names,
        version=reading.version,
        groups=groups,
        source="" if path.is_dir() else path.name,
        read_with=str(settings.given() or ""),
        packed=table.packed,
    )
    order = rows[np.lexsort((np.array(paths, object)[rows], strata[rows]))]
    parts = {role: listing.take(order[roles[order] == role], role) for role in np.unique(roles).tolist()}
    return _catalog(parts, path, reading)


def _catalog(parts: dict[str, Listing], path: Path, reading: Reading) -> Catalog:
    """As with folders, a lone validation split is the test split."""
    catalog = Catalog(parts["train"])
    if len(parts) == 1:
        only_split(reading.split, HELD_OUT, path)
        return catalog
    if reading.split == HELD_OUT:
        raise ConfigError(printable(f"{path} has splits of its own. Leave --split out, or remove that column."))
    if "test" not in parts:
        return replace(catalog, test=lambda: parts["val"], split="val rows")
    return replace(catalog, test=lambda: parts["test"], split="test rows", validation=parts.get("val"))
