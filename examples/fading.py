from dataclasses import dataclass

import networkx as nx
import numpy as np

import nago


@nago.register_graph_model("fading")
@dataclass(frozen=True)
class Fading:
    """A row of `n` nodes, where an edge that skips k of them exists with chance `p ** k`."""

    n: int = nago.tunable(3, 8)
    p: float = nago.tunable(0.0, 1.0)

    def sample(self, rng: np.random.Generator) -> nx.Graph:
        pairs = nx.complete_graph(self.n).edges
        return nx.Graph((a, b) for a, b in pairs if rng.random() < self.p ** (b - a - 1))
