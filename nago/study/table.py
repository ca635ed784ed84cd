"""A task that looks its results up in a CSV file."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ConfigSpace as CS
import numpy as np
import pandas as pd

from nago import seeds, values
from nago.errors import ConfigError, show, unknown
from nago.search_spaces.listed import ListedSpace
from nago.search_spaces.space import SearchSpace
from nago.trial import Config

MAX_ROWS = 2_000_000
MAX_BYTES = 2**30


def _cell(text: str) -> Any:
    """A number where the text is one, None where it is empty, and else the text."""
    try:
        number = float(text)
    except ValueError:
        return text or None
    return int(number) if number.is_integer() else number


class Row(Mapping[str, Any]):
    def __init__(self, columns: Mapping[str, int], cells: np.ndarray) -> None:
        self._columns, self._cells = columns, cells

    def __getitem__(self, name: str) -> Any:
        return _cell(self._cells[self._columns[name]].strip())

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def read_table(path: Path) -> tuple[dict[str, int], np.ndarray]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
        cells = pd.read_csv(path, header=None, dtype=str, na_filter=False, skipinitialspace=True, nrows=MAX_ROWS + 2)
    except (OSError, ValueError, EOFError) as error:
        raise ConfigError(f"{path} cannot be read as CSV in UTF-8: {str(error).strip()}. Repair the file.") from error
    header, rows = [name.strip() for name in cells.iloc[0]], cells.to_numpy(object)[1:]
    rows = rows[(rows != "").any(1)]
    if not 1 <= len(rows) <= MAX_ROWS:
        raise ConfigError(f"{path} must have a header and 1 to {MAX_ROWS:,} rows.")
    if len(header) == 1:
        raise ConfigError(f"{path} has the one column {show(header[0])}. Separate the columns by commas.")
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise ConfigError(f"{path} has two columns named {show(twice[0])}. Rename one.")
    return {name: index for index, name in enumerate(header) if name}, rows


@contextmanager
def naming_columns(path: Path, columns: Iterable[str]) -> Iterator[None]:
    """Explain the errors of a user's functions on the first row."""
    try:
        yield
    except KeyError as error:
        raise unknown(f"column of {path}", error.args[0], columns, "Check the metrics and the budgets.") from error
    except TypeError as error:
        raise ConfigError(f"The first row of {path} gives no result ({error}). Check its cells.") from error


class Table:
    """Pass it to `search` as the `task`. It brings its own `space`, and its `known` costs.

    The columns `choices` (unordered) and `numbers` (ordered) make a config. An empty cell there is a key that the
    config lacks. Rows that share a config are noisy samples of it, and a trial's seed picks one. `epochs` names the
    column of budgets, if there is a row for each. `metrics(row, budget)` gives a row's result, by default its other
    columns, and `known(row)` those that need no training. `where(row)` keeps only some rows.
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
        self.path, self._metrics, self._known = values.path("path", path), metrics, known
        columns, cells = read_table(self.path)

        def column(name: str) -> str:
            return values.choice(f"column of {self.path}", name, columns)

        choices, numbers = (list(map(column, values.items(names))) for names in (choices, numbers))
        self._keys, self._epochs = [*choices, *numbers], column(epochs) if epochs else None
        if not self._keys or len(set(self._keys)) < len(self._keys):
            raise ConfigError(f"Name the columns of a config as choices or numbers, each once, not {show(self._keys)}.")
        self._rows: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
        for row in filter(where, (Row(columns, line) for line in cells)):
            self._rows[tuple(row[key] for key in self._keys)].append(row)
        if not self._rows:
            raise ConfigError(f"where keeps no row of {self.path}.")
        self.space = self._space(numbers)
        self.known = self._costs if known else None

    def _space(self, numbers: Sequence[str]) -> SearchSpace:
        space, size = CS.ConfigurationSpace(), 1
        for key, column in zip(self._keys, zip(*self._rows, strict=True), strict=True):
            found = sorted(set(column) - {None}, key=lambda value: (isinstance(value, str), value))
            odd = [x for x in found if (key in numbers if isinstance(x, str) else not np.isfinite(float(x)))]
            if not found:
                raise ConfigError(f"The column {key} of {self.path} is empty. Fill it, or leave it out of the keys.")
            if odd:
                raise ConfigError(f"The column {key} of {self.path} holds {show(odd)}, not numbers.")
            space.add(CS.Categorical(key, found, ordered=key in numbers))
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
