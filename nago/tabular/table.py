"""A task that looks its results up in a CSV file."""

import copy
import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import ConfigSpace as CS

from nago import seeds, values
from nago.csv_files import read_sheet
from nago.errors import ConfigError, show
from nago.number_formats import with_plain_numbers
from nago.search_spaces.domain import SearchSpace
from nago.search_spaces.listed import ListedSpace
from nago.tabular.rows import Row, holds_codes, naming_columns
from nago.tabular.stray_rows import refuse_stray_rows
from nago.trial import Config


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
