"""Read a CSV file as text, within limits and with its decimal marks settled; and write one for spreadsheets.

The header is the first of the top 50 rows that names the wanted columns. A number such as 1,300 is read by the decimal
mark that its own or the other columns show, and is refused if none does.
"""

import csv
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
import numpy as np
import pandas as pd

from nago.core import values
from nago.core.errors import ConfigError, printable, show

MAX_ROWS = 2_000_000
MAX_COLUMNS = 50_000
MAX_CELLS = 50_000_000
MAX_BYTES = 2**30
MAX_LINE = 2**20
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
_BAD_ARCHIVE = (EOFError, ImportError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_FORMATS = {
    ".": re.compile(r"[-+]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?"),
}
_PLAIN = {".": str.maketrans("", "", ","), ",": str.maketrans(",", ".", ".")}
_TYPESET = re.compile(r"[-\u2212]?(\d{1,3}([\u00a0\u202f]\d{3})+|\d+)([.,]\d+)?")
_UNSET = str.maketrans("\u2212", "-", "\u00a0\u202f")


@dataclass(frozen=True)
class Sheet:
    """A CSV file's text. `cells` is (rows, columns), and `row_numbers` count as a spreadsheet does."""

    path: Path
    separator: str
    columns: dict[str, int]
    cells: np.ndarray
    row_numbers: np.ndarray

    def column(self, name: str) -> str:
        """The column that `name` spells."""
        return values.choice(f"column of {self.path}", name, self.columns)

    def texts(self, column: str) -> np.ndarray:
        return self.cells[:, self.columns[column]]

    def place(self, index: int) -> str:
        return f"{self.path}, row {self.row_numbers[index]}"

    def error(self, index: int, fault: str) -> ConfigError:
        return ConfigError(printable(f"{self.place(index)}: {fault}"))


class _Header(NamedTuple):
    matches: int
    width: int
    separator: str
    rows_above: int


def _find_header(head: str, wanted: Sequence[str]) -> _Header:
    """The first row that names all `wanted` columns, or else the one that comes nearest. Above it are titles."""
    nearest = _Header(0, 1, ",", 0)
    for separator in _SEPARATORS:
        rows = csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True)
        for index, row in enumerate(itertools.islice(rows, _HEADER_WITHIN)):
            if len(row) > MAX_COLUMNS:
                raise ValueError(f"it has more than {MAX_COLUMNS:,} columns")
            matches = sum(values.find(name, row) is not None for name in wanted)
            found = _Header(matches, len(row), separator, index)
            if found.width > 1 and matches == len(wanted):
                return found
            if found.width > 1 and found[:2] > nearest[:2]:
                nearest = found
    return nearest


def _scan(stream: IO[str], wanted: Sequence[str]) -> _Header:
    """Find the header, and hold the whole stream against the limits, one chunk at a time."""
    header = None
    size = feeds = returns = 0
    while chunk := stream.read(MAX_LINE):
        if len(chunk) == MAX_LINE and "\n" not in chunk and "\r" not in chunk:
            raise ValueError(f"a line is longer than {MAX_LINE:,} characters")
        header = header or _find_header(chunk, wanted)
        size += len(chunk)
        feeds += chunk.count("\n")
        returns += chunk.count("\r")
        lines = max(feeds, returns)
        if size > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes")
        if lines > 2 * MAX_ROWS + _HEADER_WITHIN:  # An empty line may follow each row.
            raise ValueError(f"it has more than {MAX_ROWS:,} rows")
        if lines * header.width > MAX_CELLS:  # pandas fills short rows up.
            raise ValueError(f"it has more than {MAX_CELLS:,} cells")
    if not header:
        raise ValueError("it is empty")
    return header


def _parse(path: Path, wanted: Sequence[str]) -> tuple[_Header, np.ndarray]:
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("it is not a file")
    if path.suffix.lower() == ".zip":  # Some of its methods cannot be unpacked in chunks.
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES:
        raise ValueError(f"it holds more than {MAX_BYTES:,} bytes")
    compression = fsspec.utils.infer_compression(path.name)
    with path.open("rb") as file, fsspec.compression.compr[compression](file, mode="r") as unpacked:
        header = _scan(io.TextIOWrapper(unpacked, "utf-8-sig", newline=""), wanted)
    frame = pd.read_csv(
        path,
        sep=header.separator,
        header=None,
        skiprows=header.rows_above,
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    )
    return header, frame.to_numpy(object, copy=True)


def read_sheet(path: Path, wanted: Sequence[str], has_several: bool = True) -> Sheet:
    """The rows below the header that names the columns `wanted`, less empty rows and repeats of the header.

    A file that `has_several` columns is refused if only one is found.
    """
    try:
        header, cells = _parse(path, wanted)
    except (OSError, ValueError, csv.Error, *_BAD_ARCHIVE) as error:
        cause = f"{path} cannot be read as CSV in UTF-8: {str(error).strip()}"
        raise ConfigError(printable(f"{cause}. Repair the file, or save the part that you need.")) from error
    names = [name.strip() for name in cells[0]]
    kept = np.flatnonzero((cells != "").any(1) & (cells != cells[0]).any(1))
    if not 1 <= len(kept) <= MAX_ROWS:
        raise ConfigError(f"{path} must have a header and 1 to {MAX_ROWS:,} rows.")
    if len(names) == 1 and has_several:
        raise ConfigError(f"{path} has the one column {show(names[0])}. Separate the columns by commas.")
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ConfigError(f"{path} has two columns named {show(twice[0])}. Rename one.")
    columns = {name: index for index, name in enumerate(names) if name}
    return Sheet(path, header.separator, columns, cells[kept], kept + header.rows_above + 1)


def any_text() -> Any:
    """A context or decorator. Where pyarrow is installed, pandas otherwise refuses text with undecodable bytes."""
    return pd.option_context("mode.string_storage", "python")


def _as_text(value: object) -> object:
    """A spreadsheet would run text that starts like a formula. A class such as -1 is harmless."""
    if not isinstance(value, str) or re.fullmatch("-[0-9]+", value):
        return value
    return printable(f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value)


def for_spreadsheets(rows: pd.DataFrame | list[dict[str, Any]]) -> bytes:
    """A CSV file's content."""
    with any_text():
        table = pd.DataFrame(rows, dtype=object)
    texts = [list(map(_as_text, row)) for row in table.to_numpy()]
    cells = pd.DataFrame(texts, columns=list(map(_as_text, table.columns)), dtype=object)
    text: str = cells.to_csv(index=False, lineterminator="\r\n")
    return text.encode("utf-8-sig")


def _marked(texts: Iterable[str]) -> dict[str, set[str]]:
    """Each number that holds a point or a comma, with the decimal marks under which it can be read."""
    found = (text for text in dict.fromkeys(texts) if "," in text or "." in text)
    marks = {text: {mark for mark, form in _FORMATS.items() if form.fullmatch(text.strip())} for text in found}
    return {text: fitting for text, fitting in marks.items() if fitting}


def _decimal_mark(sheet: Sheet, column: str, numbers: dict[str, set[str]], proven: set[str]) -> str | None:
    """The decimal mark of a column, given those that the file's columns prove. None leaves the column as it is."""
    fitting = set.intersection(*numbers.values())
    has_points = any("." in text for text in numbers)
    with_comma = [text for text in numbers if "," in text]
    if sheet.separator == "," and (not with_comma or ("." in proven and "." not in fitting and not has_points)):
        return None  # Beside decimal points, 3,3 is a list.
    if len(fitting) > 1 and proven:
        fitting &= proven
    if len(fitting) == 1:
        return fitting.pop()
    if not with_comma and not proven and sheet.separator != ";":
        return None
    text = (with_comma or list(numbers))[0]
    raise sheet.error(
        sheet.texts(column).tolist().index(text),
        f"{column} is {show(text)}, and the file does not show whether its decimal mark is a point or a comma. "
        "Write the column without thousands separators and with one decimal mark, as in 1300 or 1.3.",
    )


def _without_typography(sheet: Sheet) -> Sheet:
    """`sheet` without the true minus sign in its numbers, and without no-break spaces between thousands."""
    columns = [column for column in sheet.columns if not "".join(sheet.texts(column)).isascii()]
    cells = sheet.cells.copy() if columns else sheet.cells
    for column in columns:
        texts = sheet.texts(column)
        cells[:, sheet.columns[column]] = [x.translate(_UNSET) if _TYPESET.fullmatch(x) else x for x in texts]
    return replace(sheet, cells=cells)


def with_plain_numbers(sheet: Sheet, choices: Collection[str]) -> Sheet:
    """`sheet` with its numbers as Python writes them.

    In the columns `choices`, `64,128` may be a list. They change only among decimal commas, and if they hold a `0,5`.
    """
    sheet = _without_typography(sheet)
    if sheet.separator == "," and not any("," in "".join(sheet.texts(column)) for column in sheet.columns):
        return sheet
    marked = {column: numbers for column in sheet.columns if (numbers := _marked(sheet.texts(column)))}
    fitting = (set.intersection(*numbers.values()) for column, numbers in marked.items() if column not in choices)
    proven = {mark for marks in fitting if len(marks) == 1 for mark in marks}
    cells = sheet.cells.copy()
    for column, numbers in marked.items():
        if column in choices and not (proven == {","} and any(text.startswith("0,") for text in numbers)):
            continue
        if mark := _decimal_mark(sheet, column, numbers, proven):
            plain = {text: text.translate(_PLAIN[mark]) for text in numbers}
            cells[:, sheet.columns[column]] = [plain.get(text, text) for text in sheet.texts(column)]
    return replace(sheet, cells=cells)
