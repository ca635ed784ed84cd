"""Shortest-edit-path crossover: find a shortest path of edits between two parents, and apply a random half of it."""

import functools
import itertools
from collections.abc import Sequence
from typing import TypeVar

import networkx as nx
import numpy as np

from nago.refinement.cells import Cells101
from nago.refinement.space import Graph, NetworkSpace
from nago.trial import Config

_Step = TypeVar("_Step")
_ABSENT = -1


def _random_half(path: Sequence[_Step], rng: np.random.Generator) -> list[_Step]:
    return [path[index] for index in rng.permutation(len(path))[: (len(path) + 1) // 2]]


def _differing(first: Config, second: Config) -> list[str]:
    return [key for key in sorted(first) if first[key] != second[key]]


@functools.singledispatch
def cross(space: NetworkSpace, first: Config, second: Config, rng: np.random.Generator) -> Config | None:
    """A child halfway between two parents, or None if the half that was drawn gives no network of the space.

    Unless a space has its own form, an edit sets one key, and the path sets those in which the parents differ.
    """
    child = first | {key: second[key] for key in _random_half(_differing(first, second), rng)}
    return None if space.identity(child) is None else child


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
