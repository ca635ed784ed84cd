"""The built-in graph models. Their declared ranges bound a search; by hand, any valid value is accepted."""

import random
from dataclasses import dataclass

import networkx as nx
import numpy as np

from nago import values
from nago.generators.registry import register_graph_model, tunable

MAX_GRAPH_NODES = 1_000


def _size(name: str, n: object) -> int:
    return values.integer(f"n of {name}", n, 1, MAX_GRAPH_NODES)


def _seed(rng: np.random.Generator) -> random.Random:
    """NetworkX is several times faster on Python's generator than on NumPy's."""
    return random.Random(int(rng.integers(2**63)))


@register_graph_model("ws")
@dataclass(frozen=True)
class WS:
    """Watts-Strogatz: a ring of `n` nodes, each joined to its `k` nearest, with edges rewired with chance `p`.

    `k` is clamped to `n - 1`, and an odd `k` acts as `k - 1`, as in NetworkX.
    """

    n: int = tunable(3, 10)
    k: int = tunable(2, 5)
    p: float = tunable(0.1, 0.9)

    def __post_init__(self) -> None:
        k, p = values.integer("k of ws", self.k, 0), values.number("p of ws", self.p, 0, 1)
        values.settle(self, n=_size("ws", self.n), k=k, p=p)

    def sample(self, rng: np.random.Generator) -> nx.Graph:
        return nx.watts_strogatz_graph(self.n, min(self.k, self.n - 1), self.p, seed=_seed(rng))


@register_graph_model("er")
@dataclass(frozen=True)
class ER:
    """Erdős-Rényi: each pair of `n` nodes is joined with chance `p`."""

    n: int = tunable(1, 10)
    p: float = tunable(0.1, 0.9)

    def __post_init__(self) -> None:
        values.settle(self, n=_size("er", self.n), p=values.number("p of er", self.p, 0, 1))

    def sample(self, rng: np.random.Generator) -> nx.Graph:
        return nx.gnp_random_graph(self.n, self.p, seed=_seed(rng))


@register_graph_model("ba")
@dataclass(frozen=True)
class BA:
    """Barabási-Albert: each of `n` nodes joins `m` earlier ones, and prefers those with many edges.

    `m` is clamped to `n - 1`.
    """

    n: int = tunable(3, 10)
    m: int = tunable(1, 4)

    def __post_init__(self) -> None:
        values.settle(self, n=_size("ba", self.n), m=values.integer("m of ba", self.m, 1))

    def sample(self, rng: np.random.Generator) -> nx.Graph:
        if self.n == 1:
            return nx.empty_graph(1)
        return nx.barabasi_albert_graph(self.n, min(self.m, self.n - 1), seed=_seed(rng))


@register_graph_model("chain")
@dataclass(frozen=True)
class Chain:
    """A row of `n` nodes."""

    n: int = tunable(1, 10)

    def __post_init__(self) -> None:
        values.settle(self, n=_size("chain", self.n))

    def sample(self, rng: np.random.Generator) -> nx.Graph:
        return nx.path_graph(self.n)


@register_graph_model("complete")
@dataclass(frozen=True)
class Complete:
    """Each of `n` nodes feeds every later one."""

    n: int = tunable(1, 10)

    def __post_init__(self) -> None:
        values.settle(self, n=_size("complete", self.n))

    def sample(self, rng: np.random.Generator) -> nx.Graph:
        return nx.complete_graph(self.n)
