"""Read a CSV file that lists images with their labels, and perhaps their splits and groups."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from nago import values
from nago.csv_files import Sheet, read_sheet
from nago.data.dataset import HELD_OUT
from nago.data.layouts import Catalog, Reading, only_split
from nago.data.listing import Listing
from nago.data.names import listed, split_role
from nago.errors import ConfigError, printable, show

_PATH = ("path", "file", "image")
_LABEL = ("label", "class")
_MISSING = re.compile(r"|nan|#?n/a|<na>|null|#[a-z/0]+[!?]", re.IGNORECASE)
"""Empty cells as programs write them, and a spreadsheet's errors, such as #REF!."""
_CONTROL = re.compile(r"[\x00-\x1f]")
_WHOLE = re.compile(r"(-?\d{1,18})(?:[.,]0+)?")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(?:[eE][-+]?\d+)?")
log = logging.getLogger(__name__)


def _column(sheet: Sheet, names: Sequence[str]) -> str | None:
    found = [column for column in sheet.columns if values.find(column, names)]
    if len(found) > 1:
        raise ConfigError(printable(f"{sheet.path} has the columns {listed(found)}, which mean the same. Rename one."))
    return found[0] if found else None


def _needed_column(sheet: Sheet, names: Sequence[str]) -> str:
    if (column := _column(sheet, names)) is None:
        has = listed(list(sheet.columns))
        raise ConfigError(printable(f"{sheet.path} needs a column named {' or '.join(names)}, and has {has}."))
    return column


def _texts(sheet: Sheet, column: str) -> list[str]:
    texts = [text.strip() for text in sheet.texts(column)]
    for index, text in enumerate(texts):
        if _MISSING.fullmatch(text):
            raise sheet.error(index, f"{column} is {show(text)}, so it is missing. Fill it in, or remove the row.")
        if _CONTROL.search(text):
            raise sheet.error(index, f"{column} is {show(text)}. Remove its line breaks and control characters.")
    return texts


def _paths(sheet: Sheet, column: str, folder: Path) -> list[str]:
    """Relative to `folder`, with forward slashes."""
    names = []
    for index, text in enumerate(_texts(sheet, column)):
        name = text.replace("\\", "/").removeprefix("./")
        if not os.path.isfile(os.path.join(folder, name)):
            raise sheet.error(index, f"there is no file {show(text)}. A path is absolute, or starts from {folder}.")
        names.append(os.path.relpath(name, folder) if os.path.isabs(name) else name)
    return names


def _names(sheet: Sheet, column: str) -> tuple[np.ndarray, list[str]]:
    """Each row's index among a column's distinct names, and those. Whole numbers are ordered by their value."""
    texts = _texts(sheet, column)
    distinct = set(texts)
    if all(map(_WHOLE.fullmatch, distinct)):
        texts = [_WHOLE.sub(r"\1", text) for text in texts]
        names = sorted(set(texts), key=lambda name: (int(name), name))
        spellings = [str(int(name)) for name in names]
    else:
        names = sorted(distinct)
        spellings = [name.casefold() for name in names]
    seen: dict[str, str] = {}
    for name, spelling in zip(names, spellings, strict=True):
        if (other := seen.setdefault(spelling, name)) != name:
            fault = f"{column} is {show(name)}, and elsewhere {show(other)}. Spell them alike, or clearly apart."
            raise sheet.error(texts.index(name), fault)
    return pd.Index(names).get_indexer(texts), names


def _classes(sheet: Sheet, column: str, paths: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    labels, names = _names(sheet, column)
    fractions = [name for name in names if _FRACTION.fullmatch(name) and not _WHOLE.fullmatch(name)]
    if fractions and all(_FRACTION.fullmatch(name) or _WHOLE.fullmatch(name) for name in names):
        index = int(np.argmax(labels == names.index(fractions[0])))
        raise sheet.error(index, f"{column} is {fractions[0]}, a measurement. Give classes, as text or whole numbers.")
    if len(names) < 2:
        raise ConfigError(printable(f"{sheet.path} has only the class {show(names[0])}. Give at least two."))
    if (repeat := _first_to_differ(np.array(paths, object), labels)) is not None:
        raise sheet.error(repeat, f"{show(paths[repeat])} has another {column} further up. Give each image one class.")
    return labels, names


def _first_to_differ(keys: np.ndarray, found: np.ndarray) -> int | None:
    """The first row whose value in `found` is not that of the first row with its key."""
    differs = pd.Series(found).groupby(keys).transform("first").to_numpy() != found
    return int(differs.argmax()) if differs.any() else None


def _roles(sheet: Sheet, column: str) -> np.ndarray:
    texts = _texts(sheet, column)
    roles = {text: split_role(text) for text in dict.fromkeys(texts)}
    for text, (role, remainder) in roles.items():
        if role is None or remainder:
            raise sheet.error(texts.index(text), f"{column} is {show(text)}. Write train, val or test.")
    return np.array([roles[text][0] for text in texts])


def label_file(path: Path, reading: Reading) -> Catalog:
    """The catalog of a CSV file. Files are sorted by class and name, so the order of the rows changes nothing."""
    sheet = read_sheet(path, (*_PATH, *_LABEL, "split", "group"))
    path_column = _needed_column(sheet, _PATH)
    label_column = _needed_column(sheet, _LABEL)
    split_column = _column(sheet, ["split"])
    group_column = _column(sheet, ["group"])
    if unused := [
        name for name in sheet.columns if name not in (path_column, label_column, split_column, group_column)
    ]:
        hint = "" if group_column else " To keep each patient or the like in one split, name that column group."
        log.warning(f"These columns of {printable(path)} are unused: {listed(unused)}.{hint}")

    folder = path.parent.resolve()
    paths = _paths(sheet, path_column, folder)
    labels, class_names = _classes(sheet, label_column, paths)
    roles = _roles(sheet, split_column) if split_column else np.full(len(paths), "train")
    groups = None
    if group_column:
        groups, group_names = _names(sheet, group_column)
        if (index := _first_to_differ(groups, roles)) is not None:
            name = show(group_names[groups[index]])
            raise sheet.error(
                index, f"the group {name} is in {roles[index]}, but further up in another split. Move it."
            )
    if not (roles == "train").any():
        raise ConfigError(printable(f"{path} has no row whose split is train. Add some, or remove that column."))
    if (untrained := ~np.isin(labels, labels[roles == "train"])).any():
        index = int(untrained.argmax())
        raise sheet.error(index, f"no training row has the class {show(class_names[labels[index]])}. Check its name.")

    listing = Listing(folder, paths, labels, class_names, version=reading.version, groups=groups, source=path.name)
    order = np.lexsort((np.array(paths, object), labels))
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
