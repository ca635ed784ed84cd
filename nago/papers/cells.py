"""The cells of NAS-Bench-201 (Dong and Yang, 2020), TransNAS-Bench-101 and NAS-Bench-101, and their tables as tasks."""

import functools
import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ConfigSpace as CS
import numpy as np

from nago.core import values
from nago.core.errors import ConfigError, show
from nago.core.sheets import read_sheet, with_plain_numbers
from nago.core.trial import Config
from nago.search_spaces.networks import Graph, NetworkSpace
from nago.study.tables import Row, naming_columns

if TYPE_CHECKING:
    from torch import nn

Proxies = Mapping[str, Callable[[Config], float]]
PROXY_INPUT = 3, 16, 16


# The cells of NAS-Bench-201 (Dong and Yang, 2020), TransNAS-Bench-101 and NAS-Bench-101 (Ying et al., 2019).


class Cells(NetworkSpace):
    """The `cells` of a table, in its order. An edit sets one key of a config. `proxies` stand in for computed ones."""

    choices: Mapping[str, tuple[Any, ...]]

    def __init__(self, cells: Sequence[Any], proxies: Proxies | None = None) -> None:
        super().__init__(CS.ConfigurationSpace({key: list(found) for key, found in self.choices.items()}), len(cells))
        self._cells, self._rows, self._proxies = cells, {cell: row for row, cell in enumerate(cells)}, proxies or {}

    @abstractmethod
    def row(self, config: Config) -> int | None:
        """The table's row for `config`, or None if that is no cell of it."""

    @abstractmethod
    def row_of(self, graph: Graph) -> int | None:
        """The row of a graph as a decoder gives it, or None if that is no cell of the table."""

    def identity(self, config: Config) -> Hashable:
        return self.row(config)

    def encoding(self, config: Config) -> Mapping[str, int]:
        return {f"{key} {value}": 1 for key, value in config.items() if value or len(self.choices[key]) > 2}

    def neighbours(self, config: Config) -> list[Config]:
        edited = (
            config | {key: value} for key, found in self.choices.items() for value in found if value != config[key]
        )
        own = self.row(config)
        return [other for other in edited if self.row(other) not in (None, own)]

    def proxy(self, name: str, config: Config) -> float:
        return float(self._proxies[name](config)) if name in self._proxies else super().proxy(name, config)


EDGES_201 = ("e01", "e02", "e12", "e03", "e13", "e23")


OPS_201 = ("none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")


_WIRING_201 = np.array([(0, 1), (0, 2), (0, 4), (1, 3), (1, 5), (2, 6), (3, 6), (4, 7), (5, 7), (6, 7)])


class Cells201(Cells):
    """A config maps each of a cell's six edges to an index of OPS_201. In the graph, those edges are nodes."""

    choices = dict.fromkeys(EDGES_201, tuple(range(len(OPS_201))))
    fields: Mapping[str, tuple[str, ...]] = {"op": (*OPS_201, "input", "output")}

    @property
    def _ends(self) -> tuple[int, int]:
        """The labels of the input and the output."""
        count = len(self.fields["op"])
        return count - 2, count - 1

    def member(self, index: int) -> Config:
        return dict(zip(EDGES_201, self._cells[index], strict=True))

    def row(self, config: Config) -> int | None:
        return self._rows.get(tuple(map(config.get, EDGES_201)))

    def graph(self, config: Config) -> Graph:
        first, last = self._ends
        return Graph(np.array([first, *map(config.get, EDGES_201), last])[:, None], _WIRING_201)

    def row_of(self, graph: Graph) -> int | None:
        first, *inner, last = graph.labels[:, 0].tolist()
        is_wired = sorted(graph.edges.tolist()) == _WIRING_201.tolist()
        return self._rows.get(tuple(inner)) if (first, last) == self._ends and is_wired else None

    def model(self, config: Config) -> tuple["nn.Module", tuple[int, int, int]]:
        from nago.papers.cell_networks import network_201

        return network_201([OPS_201[config[edge]] for edge in EDGES_201], width=8, repeats=1), PROXY_INPUT


OPS_TRANSNAS = OPS_201[:4]


_TRANSNAS_INPUT = 3, 64, 64


class CellsTransNas(Cells201):
    """TransNAS-Bench-101's cells (Duan et al., 2021): NAS-Bench-201's without pooling, in another network."""

    choices = dict.fromkeys(EDGES_201, tuple(range(len(OPS_TRANSNAS))))
    fields = {"op": (*OPS_TRANSNAS, "input", "output")}  # noqa: RUF012

    def model(self, config: Config) -> tuple["nn.Module", tuple[int, int, int]]:
        from nago.papers.cell_networks import network_transnas

        return network_transnas([OPS_TRANSNAS[config[edge]] for edge in EDGES_201], width=8, repeats=1), _TRANSNAS_INPUT


OPS_101 = "31m"


_VERTICES = 7


_PAIRS = [list(itertools.combinations(range(count), 2)) for count in range(_VERTICES + 1)]


Edges = frozenset[tuple[int, int]]


def _orders(waiting: frozenset[int], edges: Edges) -> Iterator[tuple[int, ...]]:
    """Every topological order of the vertices `waiting`."""
    if not waiting:
        yield ()
    for first in sorted(waiting - {target for source, target in edges if source in waiting}):
        yield from ((first, *rest) for rest in _orders(waiting - {first}, edges))


@functools.lru_cache(2**16)
def _spellings(edges: Edges, last: int) -> list[tuple[str, tuple[int, ...]]]:
    """Each adjacency string of a cell without its dead vertices, with the order of the inner vertices that gives it."""
    fed, feeding = {0}, {last}
    for source, target in sorted(edges):
        fed |= {target} if source in fed else set()
    for source, target in sorted(edges, reverse=True):
        feeding |= {source} if target in feeding else set()
    orders = _orders(frozenset(fed & feeding), edges) if last in fed else ()
    return [("".join("01"[pair in edges] for pair in itertools.combinations(o, 2)), o[1:-1]) for o in orders]


class Cells101(Cells):
    """A cell of the table is its strings `(adjacency, ops)`.

    A config always has seven vertices, so that an edit never renumbers one: `e01` to `e56` are 0 or 1, and `op1` to
    `op5` one of OPS_101. Vertices on no path from 0 to 6 do not count, and neither does the numbering.
    """

    choices = {f"e{a}{b}": (0, 1) for a, b in _PAIRS[-1]} | {f"op{v}": tuple(OPS_101) for v in range(1, 6)}
    fields = {"op": ("conv3x3", "conv1x1", "maxpool3x3", "input", "output")}  # noqa: RUF012

    def _edges(self, index: int) -> list[tuple[int, int]]:
        adjacency, ops = self._cells[index]
        return [pair for pair, bit in zip(_PAIRS[len(ops) + 2], adjacency, strict=True) if bit == "1"]

    def member(self, index: int) -> Config:
        """A small cell's spare vertices read the input, so that one new edge brings one into use."""
        ops = self._cells[index][1]
        edges = {(a, b if b <= len(ops) else 6) for a, b in self._edges(index)}
        edges |= {(0, spare) for spare in range(len(ops) + 1, 6)}
        chosen = [*(int(pair in edges) for pair in _PAIRS[-1]), *ops.ljust(5, OPS_101[0])]
        return dict(zip(self.choices, chosen, strict=True))

    def _find(self, edges: Edges, ops: Sequence[str]) -> int | None:
        cells = ((bits, "".join(ops[v - 1] for v in order)) for bits, order in _spellings(edges, len(ops) + 1))
        return next((self._rows[cell] for cell in cells if cell in self._rows), None)

    def row(self, config: Config) -> int | None:
        chosen = list(map(config.__getitem__, self.choices))
        return self._find(frozenset(itertools.compress(_PAIRS[-1], chosen)), chosen[-5:])

    def member_graph(self, index: int) -> Graph:
        labels = [3, *map(OPS_101.index, self._cells[index][1]), 4]
        return Graph(np.array(labels)[:, None], np.array(self._edges(index)))

    def graph(self, config: Config) -> Graph:
        row = self.row(config)
        assert row is not None
        return self.member_graph(row)

    def row_of(self, graph: Graph) -> int | None:
        first, *inner, last = graph.labels[:, 0].tolist()
        if (first, last) != (3, 4) or max(inner, default=0) >= len(OPS_101):
            return None
        return self._find(frozenset(map(tuple, graph.edges.tolist())), [OPS_101[label] for label in inner])

    def model(self, config: Config) -> tuple["nn.Module", tuple[int, int, int]]:
        from nago.papers.cell_networks import network_101

        labels, edges = self.graph(config)
        ops = [self.fields["op"][label] for label in labels[1:-1, 0]]
        return network_101(ops, list(map(tuple, edges.tolist())), width=16, repeats=1), PROXY_INPUT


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
    """A CSV file with a row for each cell of NAS-Bench-201, and the columns e01, e02, e12, e03, e13 and e23.

    Each holds none, skip_connect, nor_conv_1x1, nor_conv_3x3 or avg_pool_3x3, or 0 to 4 for those.
    """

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
    """A CSV file with a row for each cell of NAS-Bench-101, and the columns `adjacency` and `ops`.

    Those hold the upper triangle in 0 and 1, row by row, and 3, 1 or m for each inner vertex.
    """

    _columns, _space = ("adjacency", "ops"), Cells101
    _rule = (
        "adjacency is the upper triangle in 0 and 1, row by row, and ops has 3, 1 or m for each inner vertex. "
        "A spreadsheet damages both unless it reads them as text"
    )

    def _cell(self, *texts: str) -> Any:
        adjacency, ops = texts
        fits = len(ops) <= 5 and len(adjacency) == math.comb(len(ops) + 2, 2) and "1" in adjacency
        return texts if fits and not adjacency.strip("01") and not ops.strip(OPS_101) else None
