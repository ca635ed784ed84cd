from dataclasses import dataclass

import networkx as nx
import numpy as np

import nago


@nago.register_generator("ladder")
@dataclass(frozen=True)
class Ladder:
    """Two rails of `depth` operations, each of which also reads the other rail with probability `p`."""

    depth: int = nago.tunable(3, 12)
    p: float = nago.tunable(0.0, 1.0)

    def sample(self, rng: np.random.Generator) -> nx.DiGraph:
        graph = nx.DiGraph()
        for step in range(self.depth):
            for rail, op in enumerate(["conv3x3", "conv1x1"]):
                graph.add_node((step, rail), op=op, stage=3 * step // self.depth)
                if step > 0:
                    graph.add_edge((step - 1, rail), (step, rail))
                if step > 0 and rng.random() < self.p:
                    graph.add_edge((step - 1, 1 - rail), (step, rail))
        return graph
