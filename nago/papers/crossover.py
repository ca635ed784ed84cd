"""Regularised evolution with shortest-edit-path crossover (Qiu and Miikkulainen, 2023).

A child lies on a shortest path of edits between its two parents.

On NAS-Bench-101 and DARTS the path is the shortest under any numbering of the nodes. The population is the 50 latest
results, so the first 50 trials are random. A parent is the best of 10. Crossover and mutation take turns, and mutation
stands in when 50 tries give no new child.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import TypeVar

import networkx as nx
import numpy as np

from nago.core.errors import ConfigError
from nago.core.trial import Config, Trial
from nago.generators.edits import KINDS, Edit
from nago.methods.refiner import Refiner
from nago.papers.cells import Cells101
from nago.papers.darts import EDGES, DartsCells, config_of, genotype, has_two_sources_each, renumberings
from nago.search_spaces.networks import GeneratedNetworks, Graph, NetworkSpace

_Step = TypeVar("_Step")
_ABSENT = -1
POPULATION = 50
TOURNAMENT = 10
TRIES = 50


def _random_half(path: Sequence[_Step], rng: np.random.Generator) -> list[_Step]:
    return [path[index] for index in rng.permutation(len(path))[: (len(path) + 1) // 2]]


def _differing(first: Config, second: Config) -> list[str]:
    return [key for key in sorted(first) if first[key] != second[key]]


def _halfway(first: Config, second: Config, rng: np.random.Generator) -> Config:
    return first | {key: second[key] for key in _random_half(_differing(first, second), rng)}


@functools.singledispatch
def cross(space: NetworkSpace, first: Config, second: Config, rng: np.random.Generator) -> Config | None:
    """A child halfway between two parents, or None if the half that was drawn gives no network of the space.

    Unless a space has its own form, an edit sets one key, and the path sets those in which the parents differ.
    """
    child = _halfway(first, second, rng)
    return None if space.identity(child) is None else child


def nearest_spelling(first: Config, second: Config, rng: np.random.Generator) -> tuple[Config, Config]:
    """Two DARTS cells, with their nodes and each node's edges ordered so that they differ in the fewest keys."""
    pairs = []
    for one, other in itertools.product(renumberings(first), renumberings(second)):
        for edge in range(0, EDGES, 2):
            cell = genotype(other)
            cell[edge : edge + 2] = cell[edge + 1], cell[edge]
            other = min(other, config_of(cell), key=lambda spelling: len(_differing(one, spelling)))
        pairs.append((one, other))
    shuffled: list[tuple[Config, Config]] = [pairs[index] for index in rng.permutation(len(pairs))]
    return min(shuffled, key=lambda pair: len(_differing(*pair)))


@cross.register
def _cross_darts(space: DartsCells, first: Config, second: Config, rng: np.random.Generator) -> Config | None:
    child = _halfway(*nearest_spelling(first, second, rng), rng)
    return child if has_two_sources_each(child) else None


def _by_place(config: Config) -> dict[tuple[str, int, str], Edit]:
    """The edits under what they set: an edge, or a node's operation or merge."""
    edits = map(Edit.of, config["edits"])
    return {(edit.kind, edit.node, str(edit.value) if edit.kind in ("add", "remove") else ""): edit for edit in edits}


@cross.register
def _cross_edits(space: GeneratedNetworks, first: Config, second: Config, rng: np.random.Generator) -> Config | None:
    """The path is the edits that the parents do not share. No edits lead from one sample of a generator to another."""
    if first["sample"] != second["sample"]:
        return None
    one, other = _by_place(first), _by_place(second)
    path = sorted(place for place in one | other if one.get(place) != other.get(place))
    taken = _random_half(path, rng)
    edits = [edit for place, edit in one.items() if place not in taken]
    edits += [other[place] for place in taken if place in other]
    edits.sort(key=lambda edit: (KINDS.index(edit.kind), edit))
    child = {"sample": first["sample"], "edits": list(map(str, edits))}
    try:
        space.graph(child)
    except ConfigError:  # An edit of one parent has made one of the other impossible.
        return None
    return child


def _padded(graph: Graph, size: int) -> np.ndarray:
    """The adjacency matrix with the labels on its diagonal. The output is last, and spare vertices are _ABSENT."""
    places = np.array([*range(len(graph.labels) - 1), size - 1])
    matrix = np.diag(np.full(size, _ABSENT))
    matrix[places, places] = graph.labels[:, 0]
    matrix[tuple(places[graph.edges].T)] = 1
    return matrix


def aligned(first: Graph, second: Graph, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Two graphs as matrices of `size` that differ in as few entries as can be. That is their graph edit distance."""
    one = _padded(first, size)
    orders = np.array([(0, *inner, size - 1) for inner in itertools.permutations(range(1, size - 1))])
    others = _padded(second, size)[orders[:, :, None], orders[:, None, :]]
    distances = (others != one).sum((1, 2))
    return one, others[rng.choice(np.flatnonzero(distances == distances.min()))]


@cross.register
def _cross_graphs(space: Cells101, first: Config, second: Config, rng: np.random.Generator) -> Config | None:
    """An edit adds, removes or relabels a vertex, or adds or removes an edge. The numbering does not count."""
    graphs = [space.graph(first), space.graph(second)]
    child, other = aligned(graphs[0], graphs[1], max(len(graph.labels) for graph in graphs), rng)
    for entry in _random_half(list(map(tuple, np.argwhere(child != other))), rng):
        child[entry] = other[entry]
    labels = child.diagonal().copy()
    np.fill_diagonal(child, 0)
    wiring = nx.DiGraph(child).subgraph(np.flatnonzero(labels != _ABSENT).tolist())
    if not nx.is_directed_acyclic_graph(wiring):
        return None
    order = list(nx.lexicographical_topological_sort(wiring))
    row = space.row_of(Graph(labels[order, None], np.argwhere(child[np.ix_(order, order)])))
    return None if row is None else space.member(row)


# Regularised evolution with shortest-edit-path crossover (Qiu and Miikkulainen, 2023), Delta-NAS's baseline.


class SepEvolution(Refiner):
    """The population is the latest results, and starts at random. Crossover and mutation take turns.

    Mutation also stands in where two parents have no new child, as when they are one edit apart.
    """

    def _winner(self, population: list[Trial], rng: np.random.Generator) -> Trial:
        drawn = rng.choice(len(population), min(TOURNAMENT, len(population)), replace=False)
        entrants: list[Trial] = [population[index] for index in drawn]
        return min(entrants, key=lambda trial: (self.loss(trial), trial.id))

    def _is_new(self, child: Config | None) -> bool:
        return child is not None and self.space.identity(child) not in self.seen

    def choose(self, rng: np.random.Generator) -> tuple[Config, int] | None:
        if len(self.ended) < POPULATION or not self.done:
            return None
        population = self.ended[-POPULATION:]
        if len(self.seen) % 2 == 0:
            first = self._winner(population, rng)
            second = self._winner([trial for trial in population if trial is not first], rng)
            for _ in range(TRIES):
                child = cross(self.space, first.config, second.config, rng)
                if child and self._is_new(child):
                    return child, 0
        for _ in range(TRIES):
            child = self.space.mutate(self._winner(population, rng).config, rng)
            if self._is_new(child):
                return child, 0
        return None
