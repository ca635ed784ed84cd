"""Read a CSV file that lists images with their targets, or parquet files as Hugging Face stores them."""

import itertools
import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nago import targets
from nago.core import machine, values
from nago.core.errors import ConfigError, listed, printable, show
from nago.core.sheets import MAX_ROWS, Sheet, read_sheet, with_plain_numbers
from nago.core.values import distinct
from nago.data.arrays import means_no_groups, read_groups, refuse_unnamed_groups
from nago.data.dataset import HELD_OUT, WHOLE
from nago.data.formats.base import only_split
from nago.data.formats.layouts import Catalog, Reading, split_role
from nago.data.listing import Listing
from nago.settings import FileSettings
from nago.targets import Target
from nago.targets.base import TRAIN, Rules
from nago.targets.cells import Cells, text_of

_PATH = ("path", "file", "image")
_LABEL = ("label", "class")
_ALSO = {_PATH: ("img", "file_name", "image_path"), _LABEL: ("labels", "target")}
"""The names that count if a table has none of the usual ones."""
log = logging.getLogger(__name__)
MAX_BYTES = 2**35
_BATCH_ROWS = 64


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
    """`packed` has the content of the images that are no files. `class_names` are what numbered labels stand for.

    A cell is text, or a tuple of text for a list. `floats` is the type that the file held the labels in, if it has one.
    """

    sheet: Sheet
    columns: Columns
    packed: Mapping[str, bytes] = field(default_factory=dict)
    class_names: Sequence[str] = ()
    floats: type | None = None

    def take(self, marks: np.ndarray) -> "Table":
        sheet = self.sheet
        return replace(self, sheet=replace(sheet, cells=sheet.cells[marks], row_numbers=sheet.row_numbers[marks]))

    def cells(self, columns: Sequence[str], rows: np.ndarray) -> Cells:
        sheet = self.sheet
        found = sheet.cells[:, [sheet.columns[column] for column in columns]][rows]
        return Cells(found, str(sheet.path), lambda row: sheet.place(rows[row]), columns)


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
    has_none = means_no_groups(settings.group_column) and not values.find(settings.group_column, names)
    return Columns(
        needed(settings.path_column, _PATH),
        list(dict.fromkeys(needed(given, _LABEL) for given in settings.label_column or [None])),
        column(settings.split_column, ("split",)),
        None if has_none else column(settings.group_column, ("group",)),
    )


def read_csv(path: Path, settings: FileSettings, has_targets: bool) -> Table:
    named = [settings.path_column, *(settings.label_column or ()), settings.split_column, settings.group_column]
    sheet = read_sheet(
        path, [*_PATH, *_LABEL, *_ALSO[_PATH], *_ALSO[_LABEL], "split", "group", *filter(None, named)], has_targets
    )
    return Table(sheet, find_columns(path, list(sheet.columns), settings, has_targets))


def _filled_texts(sheet: Sheet, column: str) -> list[str]:
    texts = [str(text).strip() for text in sheet.texts(column)]
    if "" in texts:
        raise sheet.error(texts.index(""), f"{column} is '', so it is missing. Fill it in, or remove the row.")
    return texts


def image_paths(table: Table, folder: Path) -> list[str]:
    """Relative to `folder`, with forward slashes."""
    names = []
    for index, text in enumerate(_filled_texts(table.sheet, table.columns.path)):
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
    texts = _filled_texts(sheet, column)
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
    marks = {text_of(cell) or "" for column in table.columns.labels for cell in sheet.texts(column)[is_test]}
    if marks != {""} and not (marks == {"-1"} and table.class_names):
        return table
    log.warning(f"The {is_test.sum():,} test rows of {printable(sheet.path)} have no labels, and are unused.")
    return table.take(~is_test)


def _by_role(roles: np.ndarray) -> dict[str, np.ndarray]:
    """The rows of each split, the training split's first."""
    return {role: rows for role in (TRAIN, "val", "test") if len(rows := np.flatnonzero(roles == role))}


def _in_row_order(parts: Mapping[str, np.ndarray], rows: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([parts[role] for role in rows])[np.argsort(np.concatenate(list(rows.values())))]


def _targets(table: Table, target: Target, roles: np.ndarray, rules: Rules) -> tuple[np.ndarray, list[str]]:
    """The labels of all rows, and the outputs' names."""
    columns = table.columns.labels
    sheet = table.sheet
    if target.takes_numbers and all(isinstance(sheet.texts(column)[0], str) for column in columns):
        numbers = with_plain_numbers(replace(sheet, columns={column: sheet.columns[column] for column in columns}), ())
        table = replace(table, sheet=numbers)
    vocabulary = table.class_names if not target.takes_numbers and len(columns) == 1 else ()
    rows = _by_role(roles)
    parts = {role: replace(table.cells(columns, own), vocabulary=vocabulary) for role, own in rows.items()}
    if table.floats and target.takes_numbers:
        parts = {role: replace(cells, precision=table.floats) for role, cells in parts.items()}
    labels, names = target.read(parts, rules)
    return _in_row_order(labels, rows), names


def _rows_of_images(table: Table, paths: Sequence[str], labels: np.ndarray, roles: np.ndarray) -> np.ndarray:
    """The rows to keep. Rows of one image must agree in class or number. Its several labels are joined in `labels`."""
    images = pd.factorize(np.array(paths, object))[0]
    if labels.dtype != bool:
        for column, found in zip(itertools.cycle(table.columns.labels), labels.reshape(len(paths), -1).T):
            if (repeat := _first_to_differ(images, found)) is not None:
                raise table.sheet.error(repeat, f"{show(paths[repeat])} has another {column} further up. Keep one.")
        return np.arange(len(paths))
    _, firsts, places = np.unique(3 * images + pd.factorize(roles)[0], return_index=True, return_inverse=True)
    rows, columns = np.nonzero(labels)
    labels[firsts[places[rows]], columns] = True
    return np.sort(firsts)


def _groups(
    table: Table, labels: np.ndarray, roles: np.ndarray, settings: FileSettings, rules: Rules
) -> tuple[np.ndarray | None, Sequence[str]]:
    """The group of each row, and their names."""
    sheet = table.sheet
    unused = {name: sheet.texts(name) for name in sheet.columns if name not in table.columns.used}
    if not (table.columns.group or settings.group_column or rules.is_stored or rules.for_scoring):
        firsts = np.sort(np.unique(sheet.texts(table.columns.path), return_index=True)[1])  # An image may have several.
        refuse_unnamed_groups(str(sheet.path), {name: texts[firsts] for name, texts in unused.items()}, labels[firsts])
    if unused:
        log.warning(f"These columns of {printable(sheet.path)} are unused: {listed(list(unused))}.")
    if not table.columns.group:
        return None, ()
    rows = _by_role(roles)
    parts = {role: table.cells([table.columns.group], own) for role, own in rows.items()}
    found = read_groups(parts, rules.is_stored)
    return _in_row_order(found.indices, rows), found.names


def table_catalog(table: Table, reading: Reading, settings: FileSettings) -> Catalog:
    """Images are sorted by class and name, so the order of the rows changes nothing."""
    table = _without_unlabelled_test(table)
    path = table.sheet.path
    roles = _roles(table.sheet, table.columns.split) if table.columns.split else np.full(len(table.sheet.cells), TRAIN)
    scored = next(role for role in ("test", "val", TRAIN) if role in roles)
    if reading.for_scoring:
        table = table.take(roles == scored)
        roles = np.full(len(table.sheet.cells), TRAIN)
    elif TRAIN not in roles:
        raise ConfigError(printable(f"{path} has no row whose split is train. Add some, or remove that column."))
    folder = (path if path.is_dir() else path.parent).resolve()
    paths = image_paths(table, folder)
    target = targets.named(settings.target)
    rules = replace(reading.rules, is_named=settings.target is not None)
    labels, class_names = _targets(table, target, roles, rules)
    rows = _rows_of_images(table, paths, labels, roles)
    numbers, group_names = _groups(table, labels, roles, settings, rules)
    listing = Listing(
        folder,
        paths,
        labels,
        class_names,
        version=reading.version,
        groups=numbers,
        group_names=group_names,
        source="" if path.is_dir() else path.name,
        read_with=str(settings.given() or ""),
        packed=table.packed,
    )
    order = rows[np.lexsort((np.array(paths, object)[rows], target.strata(labels)[rows]))]
    if reading.for_scoring:
        return Catalog(listing.take(order, "scored"), split=WHOLE if scored == TRAIN else f"{scored} rows")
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


def _shards(path: Path) -> dict[Path, str | None]:
    """Each file with the split that its name or its folder's speaks of. A file that is given alone has none."""
    if path.is_file():
        return {path: None}
    shards = sorted([*path.glob("[!.]*.parquet"), *path.glob("[!.]*/[!.]*.parquet")])
    roles = {
        shard: split_role(shard.stem)[0] or (split_role(shard.parent.name)[0] if shard.parent != path else None)
        for shard in shards
    }
    if any(roles.values()) and (unnamed := [shard.name for shard, role in roles.items() if not role]):
        raise ConfigError(f"In {printable(path)}, {listed(unnamed)} belong to no split. Name them train, val or test.")
    homes = defaultdict(set)
    for shard, role in roles.items():
        homes[role].add(shard.parent.name)
    if twice := [sorted(names) for names in homes.values() if len(names) > 1]:
        raise ConfigError(f"{printable(path)} may hold several data sets, in {listed(twice[0])}. Give one folder.")
    return roles


def _class_names(schema: Any, column: str) -> list[str]:
    """Those that a ClassLabel's numbers stand for, also within a list."""
    noted = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = noted.get("info", {}).get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return distinct(feature.get("names", ()))


def _cell(value: Any) -> str | tuple[str, ...]:
    if isinstance(value, list):
        return tuple(str(_cell(entry)) for entry in value)
    return "" if value is None else str(value)


def _is_plain(kind: Any) -> bool:
    """Whether a column has one number or name a row, and so may name groups."""
    from pyarrow import types

    tests = types.is_integer, types.is_floating, types.is_string, types.is_large_string, types.is_dictionary
    return any(test(kind) for test in tests)


def _floats(schema: Any, columns: list[str]) -> type | None:
    """The narrowest type of floats among these columns and their lists, if it is narrower than float64."""
    kinds = {str(getattr(kind, "value_type", kind)) for kind in (schema.field(column).type for column in columns)}
    return np.float16 if "halffloat" in kinds else np.float32 if "float" in kinds else None


def _rows(file: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    for batch in file.iter_batches(_BATCH_ROWS, columns=columns):
        yield from batch.to_pylist()


def read_parquet(path: Path, settings: FileSettings, has_targets: bool) -> Table:
    """The cells as text, and the images' bytes, which stay in memory."""
    import pyarrow
    from pyarrow import parquet

    room = min(MAX_BYTES, machine.free_bytes() // 2)
    shards = _shards(path)
    folder = path if path.is_dir() else path.parent
    cells: list[list[Any]] = []
    places = []
    packed: dict[str, bytes] = {}
    class_names = []
    shard = next(iter(shards))
    try:
        schema = parquet.read_schema(shard)
        columns = find_columns(path, schema.names, settings, has_targets)
        others = [one.name for one in schema if has_targets and _is_plain(one.type) and one.name not in columns.used]
        read = [*columns.used, *others]
        has_split = columns.split or not any(shards.values())
        for shard, role in shards.items():
            shown = shard.relative_to(folder)
            with parquet.ParquetFile(shard) as file:
                if len(cells) + file.metadata.num_rows > MAX_ROWS:
                    raise ValueError(f"there are more than {MAX_ROWS:,} rows")
                class_names.append(_class_names(file.schema_arrow, (columns.labels or [""])[0]))
                for index, row in enumerate(_rows(file, read)):
                    places.append(f"{index} of {shown}" if shard != path else str(index))
                    image = row[columns.path]
                    if isinstance(image, dict | bytes):
                        stored = image if isinstance(image, dict) else {"bytes": image}
                        row[columns.path] = stored.get("path")
                        if (content := stored.get("bytes")) is not None:
                            name = printable(stored.get("path") or "").replace("\n", " ")
                            row[columns.path] = f"{name} ({shown}, row {index:07})".strip()
                            packed[row[columns.path]] = content
                            if (room := room - len(content)) < 0:
                                raise ValueError(f"its images pass {MAX_BYTES // 2**30} GiB or half the free memory")
                    cells.append([_cell(row.get(column)) for column in read] + [role or ""])
    except ConfigError:
        raise
    except (OSError, ValueError, LookupError, AttributeError, pyarrow.ArrowException) as error:
        cause = f"{shard} cannot be read as parquet: {str(error).rstrip('.')}"
        raise ConfigError(printable(f"{cause}. Download it again, or save its images as files.")) from error
    if not cells or any(names != class_names[0] for names in class_names):
        raise ConfigError(f"{printable(path)} must have rows, and the same classes in all its files.")
    indices = {column: index for index, column in enumerate(read)}
    if not has_split:
        columns = columns._replace(split="the file's split")
        indices["the file's split"] = len(indices)
    grid = np.fromiter((cell for row in cells for cell in row), object).reshape(len(cells), -1)  # Lists stay cells.
    sheet = Sheet(path, ",", indices, grid, np.array(places, object))
    return Table(sheet, columns, packed, class_names[0], _floats(schema, columns.labels))
