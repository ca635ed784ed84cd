"""Measure arch2vec's encoders on the cells of NAS-Bench-201, NAS-Bench-101 and DARTS.

The folder `tables` is that of refine_tables.py. DARTS needs no table.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import torch
from common import record, summarise
from refine_tables import recorded, table
from scipy import stats

import nago
from nago.papers.darts import POOL, DartsCells
from nago.search_spaces.networks import Graph

ENCODERS = ["nb201", "nb201-without-kl", "nb101", "nb101-without-kl", "darts"]
DRAWS = 10_000
WALKS = 500


def labelled(space: Any, graph: Graph) -> nx.DiGraph:
    found = nx.DiGraph()
    found.add_nodes_from((node, {"op": space.fields["op"][label]}) for node, label in enumerate(graph.labels[:, 0]))
    found.add_edges_from(graph.edges.tolist())
    return found


def ops_of(graph: nx.DiGraph) -> list[str]:
    return [graph.nodes[node]["op"] for node in sorted(graph)]


def pruned(graph: nx.DiGraph) -> nx.DiGraph:
    """Without the vertices that lie on no path from the first to the last."""
    last = len(graph) - 1
    return graph.subgraph((nx.descendants(graph, 0) | {0}) & (nx.ancestors(graph, last) | {last}))


def has_ends_only_at_its_ends(ops: Sequence[str], inputs: Sequence[str], skipped: int = 0) -> bool:
    inner = ops[len(inputs) + skipped : -1]
    return ops[: len(inputs)] == inputs and ops[-1] == "output" and not {*inputs, "output"} & set(inner)


def passes_on_201(graph: nx.DiGraph) -> bool:
    """The published test skips the edges and the first inner node."""
    return has_ends_only_at_its_ends(ops_of(graph), ["input"], skipped=1)


def passes_on_101(graph: nx.DiGraph) -> bool:
    """The published test prunes first, so a dead vertex may have any label."""
    cell = pruned(graph)
    return 1 <= cell.number_of_edges() <= 9 and has_ends_only_at_its_ends(ops_of(cell), ["input"])


def passes_on_darts(graph: nx.DiGraph) -> bool:
    """The published test asks only that each operation reads something from before its own pair."""
    is_fed = all(any(source < node - node % 2 for source in graph.pred[node]) for node in range(2, 10))
    return is_fed and has_ends_only_at_its_ends(ops_of(graph), ["earlier input", "latest input"])


PUBLISHED_TESTS = {"nb201": passes_on_201, "nb101": passes_on_101, "darts": passes_on_darts}


def uniqueness(identities: Sequence[Any]) -> float:
    return len(set(identities)) / max(1, len(identities))


def hashes(graphs: Sequence[nx.DiGraph]) -> list[str]:
    """Equal for graphs that differ only in their numbering, as the published hash is."""
    with warnings.catch_warnings(action="ignore"):  # NetworkX says that its hashes have changed in 3.5.
        return [nx.weisfeiler_lehman_graph_hash(graph, node_attr="op", iterations=4) for graph in graphs]


def decoded_draws(space: Any, encoder: nago.Encoder, rng: np.random.Generator) -> list[Graph]:
    """Of a normal with each node's mean and deviation among cells of one size."""
    by_size = defaultdict(list)
    for means in encoder.node_means([space.member_graph(index) for index in rng.integers(space.size, size=DRAWS)]):
        by_size[len(means)].append(means)
    draws = [rng.normal(np.mean(same, 0), np.std(same, 0), np.shape(same)) for same in by_size.values()]
    return [encoder.decode(nodes) for same in draws for nodes in same]


def dead_vertices(passed: Sequence[nx.DiGraph]) -> dict[str, Any]:
    """What pruning does to the uniqueness of NAS-Bench-101's draws, in all and by the vertices that they keep."""
    cells = list(map(pruned, passed))
    by_size = defaultdict(list)
    for cell, identity in zip(cells, hashes(cells), strict=True):
        by_size[len(cell)].append(identity)
    return {
        "with dead vertices": np.mean([len(cell) < len(graph) for cell, graph in zip(cells, passed, strict=True)]),
        "uniqueness once pruned": uniqueness(hashes(cells)),
        "by live vertices": {
            size: {"share": len(same) / len(cells), "uniqueness": uniqueness(same)}
            for size, same in sorted(by_size.items())
        },
    }


def prior_samples(name: str, space: Any, encoder: nago.Encoder, rng: np.random.Generator) -> dict[str, Any]:
    """Ours count cells of the space. The published figures count decoded graphs as they are, dead vertices and all."""
    graphs = decoded_draws(space, encoder, rng)
    valid = [row for row in map(space.row_of, graphs) if row is not None]
    largest = max(len(graph.labels) for graph in graphs)
    full = [labelled(space, graph) for graph in graphs if len(graph.labels) == largest]
    passed = list(filter(PUBLISHED_TESTS[name], full))
    result = {
        "validity": len(valid) / DRAWS,
        "uniqueness": uniqueness(valid),
        "lenient validity": len(passed) / len(full),
        "lenient uniqueness": uniqueness(hashes(passed)),
        "lenient draws": len(full),
    }
    if name != "darts":  # Its pool is a small part of its cells.
        uniform = np.random.default_rng(0).integers(space.size, size=len(valid))
        result["uniqueness of uniform draws"] = uniqueness(uniform)
    return result | (dead_vertices(passed) if name == "nb101" else {})


def by_edit_distance(space: Any, encoder: nago.Encoder, rng: np.random.Generator) -> dict[str, Any]:
    """Random walks on which each edit changes another key, so that k steps are k edits."""
    found = defaultdict(list)
    for _ in range(WALKS):
        walk = [start := space.sample(rng)]
        for step in range(1, 7):
            onward = [other for other in space.neighbours(walk[-1]) if sum(other[k] != start[k] for k in start) == step]
            walk += [onward[rng.integers(len(onward))]] if onward else []
        first, *others = encoder.embed(map(space.graph, walk))
        for edits, other in enumerate(others, 1):
            found[edits].append(float(np.linalg.norm(other - first)))
    spearman = stats.spearmanr([(edits, distance) for edits, same in found.items() for distance in same]).statistic
    return {"distance by edits": {edits: summarise(same) for edits, same in found.items()}, "spearman": spearman}


def measure(args: argparse.Namespace, label: str) -> dict[str, Any]:
    name = label.removesuffix("-without-kl")
    space = DartsCells(POOL) if name == "darts" else table(args.tables, "c10" if name == "nb201" else name).space
    path = args.output / f"{label}.safetensors"
    if not path.exists():
        nago.pretrain_encoder(space, steps=args.steps, **({} if name == label else {"kl_weight": 0})).save(path)
    encoder = nago.Encoder.load(path)
    rng = np.random.default_rng(0)
    return encoder.metrics | prior_samples(name, space, encoder, rng) | by_edit_distance(space, encoder, rng)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--encoder", action="append", choices=ENCODERS, help="Default: all. Others keep their results.")
    parser.add_argument("--steps", type=int, help="Of pre-training. Default: as in a search.")
    parser.add_argument("--output", type=Path, default=Path("runs/refine"), help="Encoders are reused from here.")
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for chosen in given.encoder or ENCODERS:
        record("refine_encoders", recorded("refine_encoders") | {chosen: measure(given, chosen)})
