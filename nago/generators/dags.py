"""Turn whatever a graph model draws into a connected, directed acyclic graph."""

import networkx as nx
import numpy as np

from nago.errors import ConfigError, PluginError, show
from nago.generators.graphs import MAX_GRAPH_NODES
from nago.generators.registry import GraphModel, name_of

DRAWS = 10
"""How often a disconnected graph is drawn before its components are joined."""


def draw_graph(model: GraphModel, rng: np.random.Generator) -> nx.Graph:
    """What a graph model or generator draws. A ConfigError holds the rest of a sentence about it."""
    try:
        graph = model.sample(rng)
    except Exception as error:
        raise ConfigError(f"raised {error!r} in sample(rng).") from error
    if not isinstance(graph, nx.Graph):
        raise ConfigError(f"returned {show(graph)}. sample(rng) must return a networkx graph.")
    if not 1 <= len(graph) <= MAX_GRAPH_NODES:
        raise ConfigError(f"returned {len(graph):,} nodes. A graph needs 1 to {MAX_GRAPH_NODES:,}.")
    if nx.number_of_selfloops(graph):
        node = show(next(nx.nodes_with_selfloops(graph)))
        raise ConfigError(f"returned a self-loop, a cycle of one edge, at node {node}. Remove it.")
    if graph.is_directed() and not nx.is_directed_acyclic_graph(graph):
        cycle = [edge[0] for edge in nx.find_cycle(graph)]
        raise ConfigError(f"returned a directed graph with a cycle through {show(cycle)}. Remove an edge of it.")
    return graph


def _draw(model: GraphModel, rng: np.random.Generator) -> nx.Graph:
    def fault(text: object) -> PluginError:
        return PluginError(f"Graph model {name_of(type(model))!r}, as {show(model)}, {text}")

    try:
        graph = draw_graph(model, rng)
    except ConfigError as error:
        raise fault(error) from error.__cause__
    try:
        labels = sorted(graph)
    except TypeError:
        raise fault(f"returned nodes that cannot be sorted: {show(list(graph))}. Number them from 0.") from None
    if graph.is_directed():
        labels = list(nx.lexicographical_topological_sort(graph))
    elif labels == list(range(len(labels))):
        return graph
    return nx.relabel_nodes(nx.Graph(graph), {label: index for index, label in enumerate(labels)})


def draw_dag(model: GraphModel, rng: np.random.Generator) -> list[list[int]]:
    """The predecessors of each node. Edges point from the lower index to the higher."""
    for _ in range(DRAWS):
        graph = _draw(model, rng)
        parts = sorted(map(sorted, nx.connected_components(graph)))
        if len(parts) == 1:
            break
    sources = [{int(other) for other in graph[node] if other < node} for node in range(len(graph))]
    joined, *rest = [parts[index] for index in rng.permutation(len(parts))]
    for part in rest:
        low, high = sorted((int(rng.choice(joined)), int(rng.choice(part))))
        sources[high].add(low)
        joined += part
    return [sorted(found) for found in sources]
