"""What arch2vec and Delta-NAS need to know about a space whose configs are single networks."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import ConfigSpace as CS
import numpy as np

from nago.search_spaces.domain import SearchSpace
from nago.trial import Config

if TYPE_CHECKING:
    from torch import nn

_CHUNK_NODES = 4_096


class Graph(NamedTuple):
    """`labels` is (nodes, fields), with indices into the space's `fields`. `edges` is (edges, 2), low to high."""

    labels: np.ndarray
    edges: np.ndarray


class Batch(NamedTuple):
    """Several graphs as one, in their order. `sizes` has each one's number of nodes."""

    labels: np.ndarray
    edges: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, graphs: Sequence[Graph]) -> Self:
        sizes = np.array([len(graph.labels) for graph in graphs])
        shifts = np.repeat(sizes.cumsum() - sizes, [len(graph.edges) for graph in graphs])
        labels, edges = map(np.concatenate, zip(*graphs, strict=True))
        return cls(labels, edges + shifts[:, None], sizes)


class NetworkSpace(SearchSpace, ABC):
    """arch2vec picks from a *pool* of `size` networks. Delta-NAS starts in it, and edits may lead beyond it.

    `fields` names the values of each label of a node. Spaces with the same fields can share an encoder.
    """

    fields: Mapping[str, tuple[str, ...]]
    structure = "single networks"
    default_method = "delta-nas"

    def __init__(self, configuration_space: CS.ConfigurationSpace, size: int) -> None:
        super().__init__(configuration_space)
        self.size = size
        self.embeddings: dict[str, np.ndarray] = {}
        """The pool's embeddings by the fingerprint of their encoder, which searches of one process share."""

    @abstractmethod
    def member(self, index: int) -> Config:
        """A network of the pool."""

    @abstractmethod
    def identity(self, config: Config) -> Hashable:
        """The same for configs that are one network: its index if it is in the pool."""

    @abstractmethod
    def graph(self, config: Config) -> Graph: ...

    @abstractmethod
    def encoding(self, config: Config) -> Mapping[str, int]:
        """A sparse vector, with an entry for each choice at each position. An edit changes one or two entries."""

    @abstractmethod
    def neighbours(self, config: Config) -> list[Config]:
        """Other networks that are one edit away. The same config always gives the same ones."""

    @abstractmethod
    def model(self, config: Config) -> tuple["nn.Module", tuple[int, ...]]:
        """The network to compute a proxy on, and the shape of one input."""

    @cached_property
    def distinct(self) -> np.ndarray:
        """Marks the members of the pool that repeat no earlier one."""
        return np.ones(self.size, bool)

    def member_graph(self, index: int) -> Graph:
        return self.graph(self.member(index))

    @cached_property
    def batches(self) -> list[Batch]:
        """The whole pool, in order."""
        step, indices = max(1, _CHUNK_NODES // len(self.member_graph(self.size - 1).labels)), range(self.size)
        return [Batch.of(list(map(self.member_graph, indices[start : start + step]))) for start in indices[::step]]

    def proxy(self, name: str, config: Config) -> float:
        """A zero-cost proxy's score. Higher is better."""
        from nago.refinement.proxies import score

        return score(name, lambda: self.model(config))

    def sample(self, rng: np.random.Generator) -> Config:
        return self.member(int(rng.integers(self.size)))

    def mutate(self, config: Config, rng: np.random.Generator) -> Config:
        found = self.neighbours(config)
        return found[int(rng.integers(len(found)))] if found else config
