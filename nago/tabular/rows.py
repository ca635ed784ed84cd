"""A table's row, which turns its text into values."""

import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nago.errors import ConfigError, unknown

_CODE = re.compile(r"[-+]?(0\d.*|\d{16,}|.*_.*)")


def cell_value(text: str) -> Any:
    """A number where the text is one, None where it is empty, and else the text."""
    try:
        number = float(text)
    except ValueError:
        return text or None
    return int(number) if number.is_integer() else number


def holds_codes(texts: Iterable[str]) -> bool:
    """Whether making numbers of a column would merge two texts, or lose digits as in `010`, `3_3` or `12e345`."""
    read = {text: cell_value(text) for text in map(str.strip, set(texts))}
    numbers = {text: value for text, value in read.items() if isinstance(value, int | float) and text[-1].isdigit()}
    loses_digits = any(_CODE.fullmatch(text) or math.isinf(value) for text, value in numbers.items())
    return loses_digits or len(set(numbers.values())) < len(numbers)


class Row(Mapping[str, Any]):
    """A row that maps its columns to numbers, text or None. Those in `text_columns` give no numbers."""

    def __init__(self, columns: Mapping[str, int], cells: np.ndarray, text_columns: Container[str] = ()) -> None:
        self._columns = columns
        self._cells = cells
        self._text_columns = text_columns

    def __getitem__(self, name: str) -> Any:
        text = self._cells[self._columns[name]].strip()
        return (text or None) if name in self._text_columns else cell_value(text)

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


@contextmanager
def naming_columns(path: Path, columns: Iterable[str]) -> Iterator[None]:
    """Explain the errors of a user's functions on the first row."""
    try:
        yield
    except KeyError as error:
        raise unknown(f"column of {path}", error.args[0], columns, "Check the metrics and the budgets.") from error
    except TypeError as error:
        raise ConfigError(f"The first row of {path} gives no result ({error}). Check its cells.") from error
