"""The cells of DARTS (Liu et al., 2019) as a space, in the form that arch2vec searches."""

import itertools
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import ConfigSpace as CS
import numpy as np

from nago import seeds
from nago.refinement.cells import PROXY_INPUT
from nago.refinement.space import Graph, NetworkSpace
from nago.trial import Config

if TYPE_CHECKING:
    from torch import nn

OPS = (
    "none",
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
)
NODES = 4
EDGES = 2 * NODES
Genotype = list[tuple[str, int]]
"""A cell as DARTS writes it: the operation and the source of each edge.

Sources 0 and 1 are the two cells before. Edges 0 and 1 sum to node 2, edges 2 and 3 to node 3, and so on.
"""
_ORDERS = list(itertools.permutations(range(NODES)))
_NUMBERS = np.array([(0, 1, *(2 + order.index(node) for node in range(NODES))) for order in _ORDERS])
"""For each order of the nodes, the new number of each source."""
_CHUNK = 4_096
_EARLIER, _LATEST, _OUTPUT = range(len(OPS), len(OPS) + 3)


def source_count(edge: int) -> int:
    """How many nodes run before the one that `edge` feeds."""
    return 2 + edge // 2


def genotype(config: Config) -> Genotype:
    return [(config[f"op{edge}"], config[f"source{edge}"]) for edge in range(EDGES)]


def config_of(cell: Genotype) -> Config:
    ops = {f"op{edge}": op for edge, (op, _) in enumerate(cell)}
    return ops | {f"source{edge}": source for edge, (_, source) in enumerate(cell)}


def has_two_sources_each(config: Config) -> bool:
    """Whether each node reads two different ones, as in every cell of the space."""
    return all(config[f"source{edge}"] != config[f"source{edge + 1}"] for edge in range(0, EDGES, 2))


def renumberings(config: Config) -> list[Config]:
    """The same cell with its nodes in each order in which they can run."""
    cell = genotype(config)
    found = []
    for order, numbers in zip(_ORDERS, _NUMBERS.tolist(), strict=True):
        moved = [(op, numbers[source]) for node in order for op, source in cell[2 * node : 2 * node + 2]]
        if all(source < source_count(edge) for edge, (_, source) in enumerate(moved)):
            found.append(config_of(moved))
    return found


def _codes(ops: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """For (cells, 8) indices, a number that is equal for cells that give one network.

    The order of the nodes and of a node's two edges does not count, and neither does the source of a `none`.
    """
    sources = np.where(ops == OPS.index("none"), 0, sources)
    edges = _NUMBERS[:, sources] * len(OPS) + ops  # (orders, cells, 8), and each fits in 6 bits.
    one = edges[:, :, 0::2]
    other = edges[:, :, 1::2]
    nodes = np.minimum(one, other) << 6 | np.maximum(one, other)
    return np.asarray((nodes << 12 * (_NUMBERS[:, None, 2:] - 2)).sum(2).min(0))


def _draw(count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, 2, 8): the operations and the sources of random cells."""
    choices = np.arange(2, 2 + NODES)
    first = rng.integers(choices, size=(count, NODES))
    second = (first + rng.integers(1, choices, size=(count, NODES))) % choices
    sources = np.sort(np.stack([first, second], 2)).reshape(count, EDGES)
    return np.stack([rng.integers(len(OPS), size=(count, EDGES)), sources], 1).astype(np.int8)


def _feeding(source: int) -> list[int]:
    """The nodes of a cell's graph whose sum is `source`."""
    return [source] if source < 2 else [2 * source - 2, 2 * source - 1]


class DartsCells(NetworkSpace):
    """One cell serves as the normal and the reduction cell. The pool is `size` random ones, no two of them alike.

    A config has `op0` to `op7` and `source0` to `source7`, and an edit sets one. The graph has 11 nodes: the two
    inputs, the eight edges and the output. A study stores `about`, and resumes only with the same.
    """

    fields = {"op": (*OPS, "earlier input", "latest input", "output")}  # noqa: RUF012
    choices: Mapping[str, tuple[Any, ...]] = {f"op{edge}": OPS for edge in range(EDGES)} | {
        f"source{edge}": tuple(range(source_count(edge))) for edge in range(EDGES)
    }

    def __init__(self, size: int, seed: int = 0, about: Mapping[str, Any] | None = None) -> None:
        space = CS.ConfigurationSpace("darts")
        stored: dict[Any, Any] = {"pool": size, "seed": seed, **(about or {})}
        for key, found in self.choices.items():
            space.add(CS.CategoricalHyperparameter(key, found, meta=stored if key == "op0" else None))
        super().__init__(space, size)
        self._seed = seed

    @cached_property
    def _pool(self) -> tuple[np.ndarray, dict[int, int]]:
        """The cells, and the index of each code."""
        rng = seeds.stream(self._seed, "cells")
        cells = np.empty((0, 2, EDGES), np.int8)
        codes = np.empty(0, np.int64)
        while len(cells) < self.size:
            drawn = _draw(self.size - len(cells), rng)
            chunks = np.split(drawn, range(_CHUNK, len(drawn), _CHUNK))
            codes = np.concatenate([codes, *(_codes(chunk[:, 0], chunk[:, 1]) for chunk in chunks)])
            firsts = np.sort(np.unique(codes, return_index=True)[1])
            cells = np.concatenate([cells, drawn])[firsts]
            codes = codes[firsts]
        return cells, {code: index for index, code in enumerate(codes.tolist())}

    def member(self, index: int) -> Config:
        ops, sources = self._pool[0][index].tolist()
        return config_of([(OPS[op], source) for op, source in zip(ops, sources, strict=True)])

    def identity(self, config: Config) -> Hashable:
        ops, sources = zip(*genotype(config), strict=True)
        code = int(_codes(np.array([list(map(OPS.index, ops))]), np.array([sources]))[0])
        return self._pool[1].get(code, f"cell {code}")

    def graph(self, config: Config) -> Graph:
        cell = genotype(config)
        labels = [_EARLIER, _LATEST, *(OPS.index(op) for op, _ in cell), _OUTPUT]
        edges = [(before, node) for node, (_, source) in enumerate(cell, 2) for before in _feeding(source)]
        edges += [(node, 2 + EDGES) for node in range(2, 2 + EDGES)]
        return Graph(np.array(labels)[:, None], np.array(edges))

    def row_of(self, graph: Graph) -> Hashable:
        """The identity of a graph as a decoder gives it, or None if that is no cell."""
        labels = graph.labels[:, 0].tolist()
        edges = sorted(graph.edges.tolist())
        cell = []
        for edge, label in enumerate(labels[2:-1]):
            before = [first for first, second in edges if second == 2 + edge]
            sources = [source for source in range(source_count(edge)) if _feeding(source) == before]
            if label >= len(OPS) or not sources:
                return None
            cell.append((OPS[label], sources[0]))
        config = config_of(cell)
        own = self.graph(config)
        is_same = own.labels[:, 0].tolist() == labels and sorted(own.edges.tolist()) == edges
        return self.identity(config) if is_same and has_two_sources_each(config) else None

    def encoding(self, config: Config) -> Mapping[str, int]:
        return {f"{key} {value}": 1 for key, value in config.items()}

    def neighbours(self, config: Config) -> list[Config]:
        edited = (config | {key: value} for key, found in self.choices.items() for value in found)
        own = self.identity(config)
        return [other for other in edited if has_two_sources_each(other) and self.identity(other) != own]

    def model(self, config: Config) -> tuple["nn.Module", tuple[int, int, int]]:
        from nago.refinement.darts_network import DartsNetwork

        return DartsNetwork(genotype(config), width=8, cells=3), PROXY_INPUT
