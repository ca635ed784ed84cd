"""The rows of a text file of signals: its lines within limits, its separator and header, and each row's numbers."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import fsspec
import numpy as np

from nago.core import values
from nago.core.errors import ConfigError, printable, show
from nago.targets.cells import MISSING, Cells

MAX_BYTES, MAX_ROWS = 2**31, 2_000_000
_MAX_LINE = 2**26
FEWEST_STEPS = 3
_PEEKED = 60
LABEL_COLUMNS = ("label", "class", "target", "labels", "y")
NUMBER = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
Line = tuple[int, list[str]]
"""A row's number in its file, and its cells."""


@dataclass
class Rows:
    """Those of one file. `signals` are (channels, length) each. `columns` has the other cells, by name."""

    path: Path
    numbers: list[int] = field(default_factory=list)
    signals: list[np.ndarray] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=dict)
    labels: Sequence[str] = ()

    def cells(self, names: Sequence[str], rows: Sequence[int]) -> Cells:
        grid = np.array([[plain(self.columns[name][row]) for name in names] for row in rows], object)
        return Cells(grid, str(self.path), lambda row: f"{self.path}, row {self.numbers[rows[row]]}", names)


def plain(cell: str) -> str:
    """The archive writes the class 1 as 1.0000000e+00."""
    if not NUMBER.fullmatch(cell):
        return cell
    cell = cell.replace("\u2212", "-").replace(",", ".")
    return str(int(float(cell))) if "e" in cell.lower() and float(cell).is_integer() else cell


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    size, compression = 0, fsspec.utils.infer_compression(path.name)
    try:
        with path.open("rb") as file, fsspec.compression.compr[compression](file, mode="r") as raw:
            stream = io.TextIOWrapper(raw, "utf-8-sig")
            for number, line in enumerate(iter(lambda: stream.readline(_MAX_LINE), ""), 1):
                if (size := size + len(line)) > MAX_BYTES or number > 2 * MAX_ROWS or len(line) == _MAX_LINE:
                    raise ValueError(f"it has over {MAX_ROWS:,} rows or {MAX_BYTES >> 30} GiB, or a line of 64 MiB")
                if line.strip() and not line.startswith("#"):
                    yield number, line.strip("\n")
    except (OSError, ValueError, EOFError) as error:
        raise ConfigError(printable(f"{path} cannot be read as text in UTF-8: {error}. Save it again.")) from error


def table_lines(path: Path) -> Iterator[Line]:
    """From the first row that is as wide as a signal's. Above it are titles."""
    lines = text_lines(path)
    head = list(itertools.islice(lines, _PEEKED))
    widest = max((text for _, text in head), key=len, default="")
    separator = next((mark for mark in "\t;|," if widest.count(mark) >= FEWEST_STEPS - 1), None)

    lines = itertools.chain(head, lines)

    def cells(text: str) -> list[str]:
        """A quoted cell may go on in the next lines."""
        if not separator:
            return text.split()
        record = (f"{line}\n" for line in itertools.chain([text], (more for _, more in lines)))
        return [cell.strip() for cell in next(csv.reader(record, delimiter=separator, skipinitialspace=True))]

    rows = ((number, cells(text)) for number, text in lines)
    filled = (row for row in rows if any(row[1]))
    return itertools.dropwhile(lambda row: sum(map(bool, row[1])) < FEWEST_STEPS, filled)


def signal_in(cells: Sequence[str], place: str, marks: set[str]) -> np.ndarray:
    """Missing values at its end only fill the row up. `marks` gathers the file's decimal marks."""
    cells = list(cells)
    while cells and (cells[-1] == "?" or MISSING.fullmatch(cells[-1])):
        cells.pop()
    text = "\0".join(cells)
    marks.update(mark for mark in ".," if mark in text)
    if len(marks) > 1:
        raise ConfigError(printable(f"{place}: numbers have both points and commas. Write them as in 1300 or 1.3."))
    try:
        found = np.array(text.replace(",", ".").replace("\u2212", "-").split("\0"), np.float64)
    except ValueError:
        found = np.array([0 if NUMBER.fullmatch(cell) else math.nan for cell in cells or [""]])
    if not (is_finite := np.isfinite(found)).all():
        fault = f"value {is_finite.argmin() + 1:,} is {show([*cells, ''][is_finite.argmin()])}, and no number"
        raise ConfigError(printable(f"{place}: {fault}. Fill it in, or remove the row."))
    return found


def is_header(cells: Sequence[str]) -> bool:
    """Most are names, or they count the columns."""
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    counts = any(numbers == list(map(str, range(first, first + len(numbers)))) for first in (0, 1))
    is_named = any(values.find(cell, LABEL_COLUMNS) for cell in cells)
    return counts or is_named or len(numbers) < sum(not MISSING.fullmatch(cell) for cell in cells) / 2
