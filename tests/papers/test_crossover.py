import itertools
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from helpers import DIGITS_ARCH

import nago
from nago.papers import crossover, darts
from nago.papers.cells import EDGES_201, Cells101, Cells201
from nago.papers.crossover import aligned, cross, nearest_spelling
from nago.search_spaces.networks import GeneratedNetworks


def differences(first, second):
    return sum(first[key] != second[key] for key in first)


def as_networkx(graph):
    found = nx.DiGraph(graph.edges.tolist())
    found.add_nodes_from((node, {"op": op}) for node, op in enumerate(graph.labels[:, 0].tolist()))
    return found


def edit_distance(first, second):
    return nx.graph_edit_distance(as_networkx(first), as_networkx(second), lambda a, b: a == b)


@pytest.fixture(scope="module")
def graphs():
    """Cells of four and five vertices in which each has an edge in and an edge out."""
    cells = []
    for size in 4, 5:
        pairs = list(itertools.combinations(range(size), 2))
        for bits in itertools.product((0, 1), repeat=len(pairs)):
            edges = list(itertools.compress(pairs, bits))
            if len({a for a, _ in edges}) == len({b for _, b in edges}) == size - 1:
                every_ops = itertools.product("31m", repeat=size - 2)
                cells += [("".join(map(str, bits)), "".join(ops)) for ops in every_ops]
    return Cells101(cells)


def test_the_path_between_two_graphs_is_as_short_as_networkx_finds_and_the_child_lies_on_it(graphs):
    rng = np.random.default_rng(0)
    children = 0
    for _ in range(12):
        parents = [graphs.sample(rng), graphs.sample(rng)]
        first, second = map(graphs.graph, parents)
        length = np.not_equal(*aligned(first, second, 5, rng)).sum()
        assert length == edit_distance(first, second)
        child = cross(graphs, *parents, rng)
        if child and len(first.labels) == len(second.labels) == len(graphs.graph(child).labels):
            assert edit_distance(first, graphs.graph(child)) == (length + 1) // 2
            assert edit_distance(second, graphs.graph(child)) == length // 2
            children += 1
    assert children >= 4


def test_a_child_of_six_edges_takes_a_random_half_from_each_parent():
    space = Cells201(list(itertools.product(range(2), repeat=6)))
    first, second = (dict(zip(EDGES_201, cell, strict=True)) for cell in ([1, 1, 0, 0, 0, 0], [1] * 6))
    children = [cross(space, first, second, np.random.default_rng(seed)) for seed in range(40)]
    assert {(differences(child, first), differences(child, second)) for child in children} == {(2, 2)}
    assert len(set(map(space.identity, children))) == 6


def test_the_numbering_of_a_darts_cell_adds_nothing_to_the_path():
    space = darts.DartsCells(2)
    first = darts.config_of(list(zip(darts.OPS[1:] + darts.OPS[1:2], [0, 1, 0, 1, 0, 2, 1, 3], strict=True)))
    edited = first | {"op0": "sep_conv_5x5", "op7": "sep_conv_5x5"}
    cell = darts.genotype(darts.renumberings(edited)[-1])
    second = darts.config_of([cell[edge ^ 1] for edge in range(8)])
    assert differences(first, second) > 8
    assert differences(*nearest_spelling(first, second, np.random.default_rng(0))) == 2
    children = {space.identity(cross(space, first, second, np.random.default_rng(seed))) for seed in range(8)}
    assert children == {space.identity(first | {key: "sep_conv_5x5"}) for key in ("op0", "op7")}


def test_a_child_of_our_own_networks_has_the_shared_edits_and_half_of_the_others():
    space = GeneratedNetworks({"architecture": DIGITS_ARCH.to_dict(), "pool": 2, "seed": 0, "max_params": None})
    shared, *others = {edit.node: str(edit) for edit in nago.list_edits(DIGITS_ARCH) if edit.kind == "op"}.values()
    first = {"sample": 0, "edits": [shared, others[0]]}
    second = {"sample": 0, "edits": [shared, others[1]]}
    children = [cross(space, first, second, np.random.default_rng(seed)) for seed in range(8)]
    assert {frozenset(child["edits"]) for child in children} == {frozenset([shared]), frozenset([shared, *others[:2]])}
    assert cross(space, first, second | {"sample": 1}, np.random.default_rng(0)) is None


@pytest.fixture
def transnas():
    cells = itertools.product(range(4), repeat=6)
    rows = [(*cell, sum(op == best for op, best in zip(cell, (3, 2, 1, 3, 1, 0), strict=True))) for cell in cells]
    Path("cells.csv").write_text("\n".join(",".join(map(str, row)) for row in [(*EDGES_201, "top1"), *rows]))
    return nago.TransNasBench101("cells.csv", metrics=lambda row, budget: -row["top1"])


def test_evolution_crosses_every_other_child_and_beats_chance(transnas, monkeypatch):
    children = []
    monkeypatch.setattr(crossover, "cross", lambda *given: children.append(cross(*given)) or children[-1])
    trials = nago.search(task=transnas, method="sep-evolution", trials=90).trials
    assert [trial.source for trial in trials] == ["random"] * 50 + ["model"] * 40
    assert len({transnas.space.row(trial.config) for trial in trials}) == 90
    assert sum(trial.config in children for trial in trials[50::2]) > 12
    assert np.mean([trial.metrics["error"] for trial in trials[50:]]) < -3  # Chance gives -1.5.


def test_evolution_searches_our_own_networks(monkeypatch):
    monkeypatch.setattr(crossover, "POPULATION", 4)
    space = GeneratedNetworks({"architecture": DIGITS_ARCH.to_dict(), "pool": 8, "seed": 0, "max_params": None})
    with nago.create_study(space=space, method="sep-evolution", dataset="digits") as study:
        for _ in range(12):
            trial = study.ask()
            study.tell(trial, -len(trial.config["edits"]))
    assert {trial.source for trial in study.trials[4:]} == {"model"}
    assert len({study.architecture(trial.id).nodes for trial in study.trials}) == 12


def test_transnas_has_no_pooling_and_computes_proxies_on_its_own_network(transnas):
    full, empty = (dict.fromkeys(EDGES_201, op) for op in (3, 0))
    assert len(transnas.space.neighbours(full)) == 6 * 3
    assert transnas.space.row_of(transnas.space.graph(full)) == 4_095
    assert transnas.space.proxy("naswot", full) > transnas.space.proxy("naswot", empty)
    model, shape = transnas.space.model(dict.fromkeys(EDGES_201, 1))
    assert nago.count_costs(model, shape=shape).params > 0 and model[-1].in_features == 8 * 8
    Path("pooled.csv").write_text(f"{','.join(EDGES_201)},top1\n4,3,3,3,3,3,50")
    with pytest.raises(nago.ConfigError, match="0 to 3"):
        nago.TransNasBench101("pooled.csv", metrics=lambda row, budget: -row["top1"])
