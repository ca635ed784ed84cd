"""A task that looks its results up in a CSV file, with a space of only the configs that the file has."""

import copy
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import ConfigSpace as CS
import numpy as np
from scipy.spatial import KDTree

from nago.core import seeds, values
from nago.core.errors import ConfigError, show, unknown
from nago.core.sheets import Sheet, read_sheet, with_plain_numbers
from nago.core.trial import Config
from nago.search_spaces.domain import SearchSpace

_CODE = re.compile(r"[-+]?(0\d.*|\d{16,}|.*_.*)")
_SUMMARY = re.compile(
    r"(?P<total>(.* |sub-?)?totals?( .*)?|summe|gesamt\w*)|sum|mean|average|avg|median|overall|min|max", re.IGNORECASE
)
_FEWEST_FOR_PROOF = 4


class ListedSpace(SearchSpace):
    """Any point stands for the listed config that is nearest to it."""

    def __init__(self, configuration_space: CS.ConfigurationSpace, configs: Sequence[Config]) -> None:
        super().__init__(configuration_space)
        self._configs, self._points = configs, np.array(list(map(self.encode, configs)))
        self._tree = KDTree(self._places(self._points))

    def _places(self, points: np.ndarray) -> np.ndarray:
        return np.hstack([self.features(points), 1e-3 * np.isnan(points)])

    def _nearest(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self._tree.query(self._places(points))[1])

    def sample(self, rng: np.random.Generator) -> Config:
        return dict(self._configs[int(rng.integers(len(self._configs)))])

    def snap(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self._points[self._nearest(points)])

    def decode(self, vector: np.ndarray) -> Config:
        return dict(self._configs[self._nearest(vector[None])[0]])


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


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _adds_up(rows: Mapping[int, Row], index: int, keys: Sequence[str]) -> bool:
    """Whether each figure of a row is the sum or the mean of the other rows', as far as it is written out."""
    figures = {name: value for name, value in rows[index].items() if name not in keys and _is_number(value)}
    for name, figure in figures.items():
        others = [float(row[name]) for place, row in rows.items() if place != index and _is_number(row[name])]
        if len(others) < 2:
            return False
        if not any(math.isclose(figure, sum(others) / count, rel_tol=1e-3) for count in (1, len(others))):
            return False
    return bool(figures)


def _summary_label(rows: Mapping[int, Row], column: str, keys: Sequence[str]) -> int | None:
    """The row that `column` labels as a summary. The word alone is no proof, since `sum` may be a choice."""
    cells = {index: row[column] for index, row in rows.items()}
    counts = Counter(cells.values())
    labels = {
        text: found for text in counts if isinstance(text, str) and (found := _SUMMARY.fullmatch(text.strip(":")))
    }
    has_capitals = any(str(text)[0].isupper() for text in counts if text is not None and text not in labels)
    capitalised = [text for text in labels if text[0].isupper()]
    for index, text in cells.items():
        if text not in labels or (counts[text] > 1 and not text.lower().startswith("sub")):
            continue
        is_total = bool(labels[text]["total"])
        stands_out = text in capitalised and not has_capitals and len(labels) < len(counts)
        lacks_key = any(rows[index][key] is None for key in keys)
        signs = is_total + stands_out + lacks_key
        if signs > 1 or ((signs or len(rows) > _FEWEST_FOR_PROOF) and _adds_up(rows, index, keys)):
            return index
    return None


def _is_remark(rows: Mapping[int, Row], index: int, keys: Sequence[str]) -> bool:
    """Whether a row is a note, a row of units, or a total without a label."""
    filled = [value for value in rows[index].values() if value is not None]
    if all(rows[index][key] is None for key in keys):
        return not any(map(_is_number, filled)) or _adds_up(rows, index, keys)
    return len(filled) == 1 and bool(re.match(r"#|\S+: |\S+ \S+ \S", str(filled[0])))


def refuse_stray_rows(sheet: Sheet, rows: Mapping[int, Row], keys: Sequence[str]) -> None:
    """Raise for a row that would pass for a config, but looks like none. `rows` are keyed by their place in `sheet`."""
    labelled = (_summary_label(rows, column, keys) for column in dict.fromkeys([next(iter(sheet.columns)), *keys]))
    remarks = (index for index in (min(rows), max(rows)) if _is_remark(rows, index, keys))
    if strays := [index for index in (*labelled, *remarks) if index is not None]:
        text = next(text for text in sheet.cells[strays[0]] if text.strip())
        raise sheet.error(
            strays[0],
            f"the row that starts with {show(text)} looks like a total or a note. "
            "Delete it, or leave it out with where=. If it is a config, give it another name.",
        )


class Table:
    """A CSV file of results, to pass to `search` as the `task`. It brings its own `space`, and its `known` costs.

    The columns `choices` (unordered) and `numbers` (ordered) make a config. An empty cell there is a key that the
    config lacks. Rows that share a config are noisy samples of it, and a trial's seed picks one. `epochs` names the
    column of budgets, if there is a row for each. `metrics(row, budget)` gives a row's result, by default its other
    columns, and `known(row)` those that need no training. `where(row)` keeps only some rows.

    A column of `choices` stays text if numbers would merge two of its values or lose digits, as with `010` and `10`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        choices: Sequence[str] = (),
        numbers: Sequence[str] = (),
        *,
        epochs: str | None = None,
        metrics: Callable[[Row, int], Any] | None = None,
        known: Callable[[Row], Mapping[str, Any]] | None = None,
        where: Callable[[Row], object] | None = None,
    ) -> None:
        self.path = values.path("path", path)
        self._metrics = metrics
        self._known = known
        self._where = where
        choices = values.items(choices)
        numbers = values.items(numbers)
        sheet = read_sheet(self.path, [*choices, *numbers, *([epochs] if epochs else [])])
        choices = list(map(sheet.column, choices))
        self._numbers = list(map(sheet.column, numbers))
        self._keys = [*choices, *self._numbers]
        self._epochs = sheet.column(epochs) if epochs else None
        if not self._keys or len(set(self._keys)) < len(self._keys):
            raise ConfigError(f"Name the columns of a config as choices or numbers, each once, not {show(self._keys)}.")
        self._sheet = with_plain_numbers(sheet, choices)
        self._index({column for column in choices if holds_codes(self._sheet.texts(column))})

    def as_in_version_1(self) -> Self:
        """This table as studies of format version 1 read it: each choice that looks like a number is one."""
        table = copy.copy(self)
        table._index(set())
        return table

    def _index(self, text_columns: set[str]) -> None:
        """Group the rows by config, and make the space of those configs."""
        every = (Row(self._sheet.columns, cells, text_columns) for cells in self._sheet.cells)
        rows = {index: row for index, row in enumerate(every) if not self._where or self._where(row)}
        if not rows:
            raise ConfigError(f"where keeps no row of {self.path}.")
        refuse_stray_rows(self._sheet, rows, [*self._keys, *([self._epochs] if self._epochs else [])])
        self._rows: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
        for index, row in rows.items():
            self._rows[tuple(self._key_value(index, row, key) for key in self._keys)].append(row)
        self.space = self._space()
        self.known = self._costs if self._known else None

    def _key_value(self, index: int, row: Row, key: str) -> Any:
        value = row[key]
        if (isinstance(value, str) and key in self._numbers) or (isinstance(value, float) and not math.isfinite(value)):
            raise self._sheet.error(index, f"{key} is {show(value)}. Write a finite number, or leave the cell empty.")
        return value

    def _space(self) -> SearchSpace:
        space = CS.ConfigurationSpace()
        size = 1
        for key, column in zip(self._keys, zip(*self._rows, strict=True), strict=True):
            found = sorted(set(column) - {None}, key=lambda value: (isinstance(value, str), value))
            if not found:
                raise ConfigError(f"The column {key} of {self.path} is empty. Fill it, or leave it out of the keys.")
            space.add(CS.Categorical(key, found, ordered=key in self._numbers))
            size *= len(found)
        if size == len(self._rows) and not any(None in config for config in self._rows):
            return SearchSpace(space)
        return ListedSpace(space, [self._config(cells) for cells in self._rows])

    def _config(self, cells: tuple[Any, ...]) -> Config:
        return {key: value for key, value in zip(self._keys, cells, strict=True) if value is not None}

    def rows(self, config: Config) -> list[Row]:
        """Every row of `config`. A row maps the columns to numbers, text or None."""
        if not (found := self._rows.get(tuple(config.get(key) for key in self._keys))):
            raise ConfigError(f"{self.path} has no row for {show(config)}.")
        return found

    def configs(self) -> list[Config]:
        return list(map(self._config, self._rows))

    def _costs(self, config: Config) -> Mapping[str, Any]:
        return self._known(self.rows(config)[0]) if self._known else {}

    def _at(self, rows: list[Row], budget: int) -> list[Row]:
        return [row for row in rows if not self._epochs or row[self._epochs] == budget]

    def __call__(self, config: Config, budget: int, seed: int) -> Any:
        if not (rows := self._at(self.rows(config), budget)):
            raise ConfigError(f"{self.path} has no row for {show(config)} with {self._epochs} {budget}.")
        row = rows[seeds.derive(seed, "row") % len(rows)]
        if self._metrics:
            return self._metrics(row, budget)
        return {name: row[name] for name in row if name not in self._keys and name != self._epochs}

    def check(self, budgets: Sequence[int]) -> None:
        """Refuse, before a search starts, a budget or a column that the table lacks."""
        cells, [row, *_] = next(iter(self._rows.items()))
        with naming_columns(self.path, row):
            self._costs(self._config(cells))
            for budget in budgets:
                found = (key for key, rows in self._rows.items() if self._at(rows, budget))
                self(self._config(next(found, cells)), budget, 0)
