"""Recover the nested graphs of cells, blocks and operations from an architecture's flat list of nodes."""

from collections import defaultdict
from dataclasses import dataclass, field

from nago.architecture.network import Architecture
from nago.architecture.nodes import JUNCTION, STEM, Node

Place = tuple[int | None, ...]


@dataclass
class Graph:
    """`members` maps each cell, block or id, in running order, to its first operation."""

    members: dict[int | None, Node] = field(default_factory=dict)
    edges: set[tuple[int | None, int | None]] = field(default_factory=set)


def nested_graphs(arch: Architecture) -> dict[Place, Graph]:
    """The graph of cells at `()`, each cell's blocks at `(cell,)`, and each block's operations at `(cell, block)`."""
    graphs: dict[Place, Graph] = defaultdict(Graph)
    for depth in range(3):
        # For each node, the graph that it lies in, and those members of that graph whose output it passes on.
        passes: dict[int, tuple[Place, set[int | None]]] = {STEM: ((), set())}
        for node in arch.nodes:
            path = node.cell, node.block, node.id
            place, member = path[:depth], path[depth]
            sources = {source for id in node.inputs if passes[id][0] == place for source in passes[id][1]}
            passes[node.id] = place, sources if node.op == JUNCTION else {member}
            if node.op != JUNCTION:
                graphs[place].members.setdefault(member, node)
                graphs[place].edges.update((source, member) for source in sources - {member})
    return dict(graphs)
