"""The tables of NAS-Bench-201 and NAS-Bench-101 as tasks whose configs are single networks."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nago import values
from nago.errors import ConfigError, show
from nago.refinement.cells import EDGES_201, OPS_101, OPS_201, Cells, Cells101, Cells201, Proxies
from nago.study.table import Row, naming_columns, read_table
from nago.trial import Config


class CellTable(ABC):
    """Pass it to `search` as the `task`. It takes arch2vec, Delta-NAS, `evolution` and `random`.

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
        self.path, self._metrics = values.path("path", path), metrics
        self._names, self._lines = read_table(self.path)
        places = [self._names[values.choice(f"column of {self.path}", name, self._names)] for name in self._columns]
        cells: dict[Any, None] = {}
        for number, texts in enumerate(self._lines[:, places].tolist(), 1):
            if (cell := self._cell(*map(str.strip, texts))) is None or cell in cells:
                fault = "stands twice" if cell else f"is no cell. {self._rule}"
                raise ConfigError(f"{self.path}, row {number}: {show(texts)} {fault}.")
            cells[cell] = None
        self.space = self._space(list(cells), proxies)
        self.known = (lambda config: known(self.row(config))) if known else None

    @abstractmethod
    def _cell(self, *texts: str) -> Any:
        """A row's cell as its space has it, or None."""

    def row(self, config: Config) -> Row:
        """It maps the columns to numbers, text or None."""
        if (index := self.space.row(config)) is None:
            raise ConfigError(f"{self.path} has no row for {show(config)}.")
        return Row(self._names, self._lines[index])

    def __call__(self, config: Config, budget: int, seed: int) -> Any:
        return self._metrics(self.row(config), budget)

    def check(self, budgets: Sequence[int]) -> None:
        """Refuse, before a search starts, a budget or a column that the table lacks."""
        config = self.space.member(0)
        with naming_columns(self.path, self._names):
            if self.known:
                self.known(config)
            for budget in budgets:
                self(config, budget, 0)


class NasBench201(CellTable):
    """A CSV file with a row for each cell of NAS-Bench-201, and the columns e01, e02, e12, e03, e13 and e23."""

    _columns, _space = EDGES_201, Cells201
    _codes = {text: code for code, name in enumerate(OPS_201) for text in (name, f"{code}", f"{code}.0")}  # noqa: RUF012
    _rule = f"Each edge is one of {', '.join(OPS_201)}, or 0 to 4 for those"

    def _cell(self, *texts: str) -> Any:
        return None if None in (cell := tuple(map(self._codes.get, texts))) else cell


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
