"""The tables of NAS-Bench-201, TransNAS-Bench-101 and NAS-Bench-101 as tasks whose configs are single networks."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nago import values
from nago.csv_files import read_sheet
from nago.errors import ConfigError, show
from nago.number_formats import with_plain_numbers
from nago.refinement.cells import (
    EDGES_201,
    OPS_101,
    OPS_201,
    OPS_TRANSNAS,
    Cells,
    Cells101,
    Cells201,
    CellsTransNas,
    Proxies,
)
from nago.tabular.rows import Row, naming_columns
from nago.trial import Config


class CellTable(ABC):
    """A CSV file of cells, to pass to `search` as the `task`. It takes arch2vec, Delta-NAS, `evolution`, `random`.

    `metrics(row, budget)` gives a row's result, and `known(row)` those that need no training. `proxies` maps a
    proxy's name to a function of a config that looks it up; others are computed on a small form of the network.
    """

    _columns: Sequence[str]
    _space: type[Cells]
    _rule: str

    def __init__(
        self,
        path: str | os.PathLike[str],
        metrics: Callable[[Row, int], Any],
        *,
        known: Callable[[Row], Mapping[str, Any]] | None = None,
        proxies: Proxies | None = None,
    ) -> None:
        self.path = values.path("path", path)
        self._metrics = metrics
        sheet = read_sheet(self.path, self._columns)
        keys = list(map(sheet.column, self._columns))
        self._sheet = with_plain_numbers(sheet, keys)
        cells: dict[Any, int] = {}
        for index, texts in enumerate(self._sheet.cells[:, [sheet.columns[key] for key in keys]].tolist()):
            if (cell := self._cell(*map(str.strip, texts))) is None:
                raise sheet.error(index, f"{show(texts)} is no cell. {self._rule}.")
            if cell in cells:
                raise sheet.error(
                    cells[cell], f"{show(texts)} stands twice. Delete it, or row {sheet.row_numbers[index]}."
                )
            cells[cell] = index
        self.space = self._space(list(cells), proxies)
        self.known = (lambda config: known(self.row(config))) if known else None

    @abstractmethod
    def _cell(self, *texts: str) -> Any:
        """A row's cell as its space has it, or None."""

    def row(self, config: Config) -> Row:
        """It maps the columns to numbers, text or None."""
        if (index := self.space.row(config)) is None:
            raise ConfigError(f"{self.path} has no row for {show(config)}.")
        return Row(self._sheet.columns, self._sheet.cells[index])

    def __call__(self, config: Config, budget: int, seed: int) -> Any:
        return self._metrics(self.row(config), budget)

    def check(self, budgets: Sequence[int]) -> None:
        """Refuse, before a search starts, a budget or a column that the table lacks."""
        config = self.space.member(0)
        with naming_columns(self.path, self._sheet.columns):
            if self.known:
                self.known(config)
            for budget in budgets:
                self(config, budget, 0)


def _edge_codes(ops: Sequence[str]) -> dict[str, int]:
    return {text: code for code, name in enumerate(ops) for text in (name, f"{code}", f"{code}.0")}


class _EdgeTable(CellTable):
    """Its cells have an operation on each of six edges, by name or by number."""

    _columns = EDGES_201
    _codes: Mapping[str, int]

    def _cell(self, *texts: str) -> Any:
        return None if None in (cell := tuple(map(self._codes.get, texts))) else cell


class NasBench201(_EdgeTable):
    """A CSV file with a row for each cell of NAS-Bench-201, and the columns e01, e02, e12, e03, e13 and e23."""

    _space = Cells201
    _codes = _edge_codes(OPS_201)
    _rule = f"Each edge is one of {', '.join(OPS_201)}, or 0 to 4 for those"


class TransNasBench101(_EdgeTable):
    """A CSV file with a row for each cell of TransNAS-Bench-101, and the columns e01, e02, e12, e03, e13 and e23.

    `metrics` chooses the task. The benchmark's figures are higher for better, so negate them or give `directions`.
    """

    _space = CellsTransNas
    _codes = _edge_codes(OPS_TRANSNAS)
    _rule = f"Each edge is one of {', '.join(OPS_TRANSNAS)}, or 0 to 3 for those"


class NasBench101(CellTable):
    """A CSV file with a row for each cell of NAS-Bench-101, and the columns `adjacency` and `ops`."""

    _columns, _space = ("adjacency", "ops"), Cells101
    _rule = (
        "adjacency is the upper triangle in 0 and 1, row by row, and ops has 3, 1 or m for each inner vertex. "
        "A spreadsheet damages both unless it reads them as text"
    )

    def _cell(self, *texts: str) -> Any:
        adjacency, ops = texts
        fits = len(ops) <= 5 and len(adjacency) == math.comb(len(ops) + 2, 2) and "1" in adjacency
        return texts if fits and not adjacency.strip("01") and not ops.strip(OPS_101) else None
