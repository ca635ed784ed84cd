"""Read the targets in a table's columns: a class, several labels, or numbers."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from nago.csv_files import MAX_CELLS, Sheet
from nago.errors import ConfigError, printable, show
from nago.number_formats import with_plain_numbers
from nago.targets import LABELS, NUMBER

_MISSING = re.compile(r"|nan|#?n/a|<na>|null|#[a-z/0]+[!?]", re.IGNORECASE)
"""Empty cells as programs write them, and a spreadsheet's errors, such as #REF!."""
_CONTROL = re.compile(r"[\x00-\x1f]")
_WHOLE = re.compile(r"(-?\d{1,18})(?:[.,]0+)?")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(?:[eE][-+]?\d+)?")
_BETWEEN_LABELS = re.compile(r"[;|,]")
_MARKS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
Targets = tuple[np.ndarray, list[str]]
"""The labels as `Split` takes them, and the outputs' names."""
log = logging.getLogger(__name__)


def filled_texts(sheet: Sheet, column: str, may_be_empty: bool = False) -> list[str]:
    texts = [text.strip() for text in sheet.texts(column)]
    for text in dict.fromkeys(texts):
        if _MISSING.fullmatch(text) and (text or not may_be_empty):
            fault = f"{column} is {show(text)}, so it is missing. Fill it in, or remove the row."
            raise sheet.error(texts.index(text), fault)
        if _CONTROL.search(text):
            fault = f"{column} is {show(text)}. Remove its line breaks and control characters."
            raise sheet.error(texts.index(text), fault)
    return texts


def numbered(sheet: Sheet, column: str, texts: list[str], rows: Sequence[int] | None = None) -> Targets:
    """Each text's index among the distinct names, and those. Whole numbers are ordered by their value.

    `rows` has the row of each text, unless there is one a row.
    """
    distinct = set(texts)
    if all(map(_WHOLE.fullmatch, distinct)):
        plain = {text: _WHOLE.sub(r"\1", text) for text in distinct}
        texts = [plain[text] for text in texts]
        names = sorted(set(texts), key=lambda name: (int(name), name))
        spellings = [str(int(name)) for name in names]
    else:
        names = sorted(distinct)
        spellings = [name.casefold() for name in names]
    seen: dict[str, str] = {}
    for name, spelling in zip(names, spellings, strict=True):
        if (other := seen.setdefault(spelling, name)) != name:
            fault = f"{column} is {show(name)}, and elsewhere {show(other)}. Spell them alike, or clearly apart."
            raise sheet.error(rows[texts.index(name)] if rows else texts.index(name), fault)
    return pd.Index(names).get_indexer(texts), names


def _classes(sheet: Sheet, column: str, is_named: bool) -> Targets:
    labels, names = numbered(sheet, column, filled_texts(sheet, column))

    def error(name: str, fault: str) -> ConfigError:
        return sheet.error(int(np.argmax(labels == names.index(name))), f"{column} is {fault}")

    fractions = [name for name in names if _FRACTION.fullmatch(name) and not _WHOLE.fullmatch(name)]
    if fractions and all(_FRACTION.fullmatch(name) or _WHOLE.fullmatch(name) for name in names):
        raise error(fractions[0], f"{fractions[0]}, a measurement. Give --target number, or classes.")
    known = set(names)
    for name in () if is_named else names:
        if len(parts := _listed(name)) > 1 and known.intersection(parts):
            raise error(name, f"{show(name)}, which may be several labels. Give --target labels or --target class.")
    if len(names) < 2:
        raise ConfigError(printable(f"{sheet.path} has only the class {show(names[0])}. Give at least two."))
    return labels, names


def _listed(text: str) -> list[str]:
    """`a;b`, `a|b`, `a, b`, or a list as Python prints it."""
    parts = _BETWEEN_LABELS.split(text[1:-1] if text.startswith("[") and text.endswith("]") else text)
    return [name for part in parts if (name := part.strip().strip("'\""))]


def _labels_in_cells(sheet: Sheet, column: str) -> Targets:
    texts = filled_texts(sheet, column, may_be_empty=True)
    lists = {text: _listed(text) for text in set(texts)}
    if all(len(names) < 2 for names in lists.values()) and any(" " in text for text in lists):
        log.warning(printable(f"In {sheet.path}, spaces are taken to separate the labels. Otherwise use semicolons."))
        lists = {text: [word.strip("'\"") for name in names for word in name.split()] for text, names in lists.items()}
    rows = [row for row, text in enumerate(texts) for _ in lists[text]]
    indices, names = numbered(sheet, column, [name for text in texts for name in lists[text]], rows)
    if not names:
        raise ConfigError(printable(f"In {sheet.path}, the column {column} holds no label. Fill it in."))
    if len(names) * len(texts) > 20 * MAX_CELLS:
        found = f"{len(names):,} labels in {len(texts):,} rows"
        raise ConfigError(printable(f"{sheet.path} has {found}. Their product may be at most {20 * MAX_CELLS:,}."))
    labels = np.zeros((len(texts), len(names)), bool)
    labels[rows, indices] = True
    return labels, names


def _marks(sheet: Sheet, column: str) -> np.ndarray:
    texts = filled_texts(sheet, column)
    marks = {text: _MARKS.get(_WHOLE.sub(r"\1", text).lower()) for text in dict.fromkeys(texts)}
    for text, mark in marks.items():
        if mark is None:
            raise sheet.error(texts.index(text), f"{column} is {show(text)}. Write 1 or 0.")
    return np.array([marks[text] for text in texts])


def _numbers(sheet: Sheet, columns: Sequence[str]) -> np.ndarray:
    sheet = with_plain_numbers(replace(sheet, columns={column: sheet.columns[column] for column in columns}), ())
    found = np.empty((len(sheet.cells), len(columns)))
    for place, column in enumerate(columns):
        texts = filled_texts(sheet, column)
        if not (is_finite := np.isfinite(pd.to_numeric(texts, errors="coerce").astype(float))).all():
            index = int(is_finite.argmin())
            raise sheet.error(index, f"{column} is {show(texts[index])}, which is no number. Leave out any unit.")
        found[:, place] = list(map(float, texts))  # pandas rounds the last digit differently.
    return found


def read_targets(sheet: Sheet, columns: Sequence[str], target: str | None) -> Targets:
    """Several labels stand in one column as lists, or each in a column of its own as 1 or 0."""
    if target == NUMBER:
        return _numbers(sheet, columns), list(columns)
    if target == LABELS and len(columns) == 1:
        return _labels_in_cells(sheet, columns[0])
    if target == LABELS:
        return np.stack([_marks(sheet, column) for column in columns], 1), list(columns)
    if len(columns) > 1:
        raise ConfigError(f"A class has one column, not {len(columns)}. Give --target labels or --target number.")
    return _classes(sheet, columns[0], is_named=target is not None)
