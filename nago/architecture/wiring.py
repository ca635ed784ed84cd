"""Check a list of nodes, which a user may have edited by hand, and put it into running order."""

from collections.abc import Sequence
from dataclasses import replace

import networkx as nx

from nago import values
from nago.architecture import nodes as terms
from nago.architecture.layers import plan_node
from nago.architecture.nodes import JUNCTION, STEM, Node
from nago.errors import ConfigError, show, unknown
from nago.operations.table import OPERATIONS, Convolution

_MAX_ID = 10**9


def _whole(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ConfigError(f"{name} must be a whole number from {low} to {high:,}, but is {show(value)}.")


def _check_fields(node: Node, stages: int) -> None:
    _whole("id", node.id, 1, _MAX_ID)
    _whole("stage", node.stage, 0, stages - 1)
    _whole("width", node.width, 1, terms.MAX_WIDTH * 16)
    for name, index in ("cell", node.cell), ("block", node.block):
        if index is not None:
            _whole(name, index, 0, terms.MAX_NODES)
    if node.op != JUNCTION and (spelling := OPERATIONS.resolve(node.op, "op")) != node.op:
        raise unknown("op", node.op, [spelling])
    if node.merge not in (*terms.MERGES, terms.MEAN):
        raise unknown("merge", node.merge, (*terms.MERGES, terms.MEAN))
    is_convolution = isinstance(OPERATIONS.entries.get(node.op), Convolution)
    if not isinstance(node.separable, bool) or (node.separable and not is_convolution):
        raise ConfigError(f"separable must be false, or true on a convolution, but is {show(node.separable)}.")
    if not isinstance(node.residual, bool) or (node.residual and node.op == JUNCTION):
        raise ConfigError(f"residual must be false, or true on an operation, but is {show(node.residual)}.")
    if not isinstance(node.inputs, tuple) or not node.inputs:
        raise ConfigError(f"inputs must list at least one id ({STEM} is the stem), but is {show(node.inputs)}.")
    for source in node.inputs:
        _whole("an input", source, STEM, _MAX_ID)
    if len(set(node.inputs)) < len(node.inputs):
        raise ConfigError(f"inputs {show(list(node.inputs))} names a node twice. Keep one.")


def _index(nodes: Sequence[Node], stages: int) -> dict[int, Node]:
    values.integer("The number of nodes", len(nodes), 1, terms.MAX_NODES)
    by_id: dict[int, Node] = {}
    edges = 0
    for given in nodes:
        node = replace(given, inputs=tuple(given.inputs)) if isinstance(given.inputs, list) else given
        try:
            _check_fields(node, stages)
        except ConfigError as error:
            raise type(error)(f"node {show(node.id)}: {error}") from error.__cause__
        if by_id.setdefault(node.id, node) is not node:
            raise ConfigError(f"node {node.id}: two nodes have this id. Give one of them a new one.")
        if (edges := edges + len(node.inputs)) > terms.MAX_EDGES:
            raise ConfigError(f"node {node.id}: the network passes the limit of {terms.MAX_EDGES:,} edges.")
    return by_id


def _running_order(by_id: dict[int, Node]) -> list[Node]:
    """The order as listed if that works, and else the nearest one that does."""
    position = {STEM: -1} | {id: index for index, id in enumerate(by_id)}
    for node in by_id.values():
        for source in node.inputs:
            if source not in position:
                raise ConfigError(f"node {node.id}: its input {source} does not exist. Add it, or remove the edge.")
    edges = [(source, node.id) for node in by_id.values() for source in node.inputs]
    if all(position[source] < position[target] for source, target in edges):
        return list(by_id.values())
    graph = nx.DiGraph(edges)
    try:
        return [by_id[id] for id in nx.lexicographical_topological_sort(graph, position.get) if id != STEM]
    except nx.NetworkXUnfeasible:
        source, target = next(
            (source, target)
            for knot in nx.strongly_connected_components(graph)
            for target in sorted(knot)
            for source in by_id[target].inputs
            if source in knot and position[source] >= position[target]
        )
        cycle = [*nx.shortest_path(graph, target, source), target]
        route = " -> ".join(map(str, cycle if len(cycle) < 12 else [*cycle[:5], "...", *cycle[-5:]]))
        raise ConfigError(
            f"node {target}: its input {source} closes the cycle {route}. Remove an edge of it."
        ) from None


def checked_order(nodes: Sequence[Node], widths: Sequence[int], output: int, downsample: str) -> tuple[Node, ...]:
    """`nodes` with every input before its consumers. A ConfigError names the first node that is wrong."""
    by_id = _index(nodes, len(widths))
    order = _running_order(by_id)
    if output not in by_id:
        raise ConfigError(f"output: node {output} does not exist. Name the node that feeds the head.")
    used = {output}.union(*(node.inputs for node in order))
    for node in order:
        sources = [by_id[id] for id in node.inputs if id != STEM]
        if late := [source.id for source in sources if source.stage > node.stage]:
            raise ConfigError(f"node {node.id}: its input {late[0]} lies in a later stage. Resolution cannot grow.")
        if node.op == JUNCTION:
            shapes = [(by_id[id].width, by_id[id].stage) if id != STEM else (widths[0], 0) for id in node.inputs]
            inputs = tuple((width, node.stage - stage) for width, stage in shapes)
            expected = plan_node(node, widths[node.stage], inputs, downsample).width
            reason = f"the {node.merge} of its inputs"
        else:
            expected, reason = widths[node.stage], f"an operation in stage {node.stage}"
        if node.width != expected:
            raise ConfigError(f"node {node.id}: width is {node.width}, but {reason} has width {expected}. Use that.")
        if node.id not in used:
            raise ConfigError(f"node {node.id}: nothing uses its output. Make it an input of a node, or remove it.")
    if by_id[output].stage != len(widths) - 1:
        raise ConfigError(f"output: node {output} must lie in the last stage, {len(widths) - 1}.")
    return tuple(order)
