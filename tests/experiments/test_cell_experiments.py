"""The measures on which the figures of arch2vec and Delta-NAS rest."""

import itertools

import networkx as nx
import numpy as np
import pytest
import refine_encoders
import refine_scaling
import refine_transnas

from nago.papers.cells import EDGES_201, Cells201


def test_the_result_of_random_search_is_the_mean_over_every_choice_of_cells():
    results = np.array([3.0, 1.0, 4.0, 1.0, 5.0, 9.0, 2.0])
    for queries in 1, 3, 7:
        bests = list(map(max, itertools.combinations(results, queries)))
        found = refine_transnas.random_search(results, queries)
        assert found == pytest.approx({"mean": np.mean(bests), "std": np.std(bests)})
        assert refine_transnas.queries_to_match(results, np.mean(bests) - 0.01) == queries


def graph_of(ops, edges):
    graph = nx.DiGraph(edges)
    graph.add_nodes_from((node, {"op": op}) for node, op in enumerate(["input", *ops, "output"]))
    return graph


def test_the_published_uniqueness_tells_dead_vertices_apart_but_not_numberings():
    graphs = [
        graph_of(["conv3x3", "conv1x1"], [(0, 1), (1, 3), (0, 2)]),
        graph_of(["conv1x1", "conv3x3"], [(0, 2), (2, 3), (0, 1)]),
        graph_of(["conv3x3", "input"], [(0, 1), (1, 3), (2, 3)]),
    ]
    assert all(map(refine_encoders.passes_on_101, graphs))
    assert not refine_encoders.passes_on_101(graph_of(["input"], [(0, 1), (1, 2)]))
    assert not refine_encoders.passes_on_101(graph_of(["conv3x3"], [(0, 1)]))
    assert len(set(refine_encoders.hashes(graphs))) == 2
    assert refine_encoders.dead_vertices(graphs)["uniqueness once pruned"] == 1 / 3


def test_a_climb_takes_one_generation_for_each_edit_that_its_best_member_lacks(monkeypatch):
    monkeypatch.setattr(refine_scaling, "POPULATION", 2)
    cells = list(itertools.product(range(2), repeat=len(EDGES_201)))
    space = Cells201(cells)
    ones = np.sum(cells, 1)
    run = refine_scaling.climb(space, ones, lambda configs: ones[list(map(space.row, configs))], seed=0)
    lacking = 6 - run["best"][0]
    assert lacking > 1
    assert refine_scaling.until(6, [run, run])["generations"]["mean"] == lacking
    assert refine_scaling.until(7, [run, run])["reached"] == 0
