import json
import os
from collections import Counter
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch
from helpers import TINY, VARIED, python
from hypothesis import given
from hypothesis import strategies as st

import nago
from nago.architecture.drawing import nested_graphs
from nago.generators.graphs import draw_dag


def graph_of(model, seed):
    dag = draw_dag(model, np.random.default_rng(seed))
    return nx.Graph(dict(enumerate(dag)))


@pytest.mark.parametrize(
    "model", [nago.WS(10, 2, 1.0), nago.ER(10, 0.1), nago.ER(5, 0), nago.ER(1, 0.5), nago.WS(3, 5, 0.5), nago.BA(2, 4)]
)
def test_every_drawn_graph_is_connected(model):
    for seed in range(1000 if model == nago.WS(10, 2, 1.0) else 50):
        graph = graph_of(model, seed)
        assert len(graph) == model.n
        assert nx.is_connected(graph)


@pytest.mark.parametrize(
    ("model", "edges"),
    [
        (nago.ER(5, 0), 4),  # The fewest that join five components.
        (nago.WS(8, 4, 0.5), 16),
        (nago.WS(8, 5, 0.5), 16),
        (nago.BA(9, 2), 14),
        (nago.Chain(6), 5),
        (nago.Complete(6), 15),
    ],
)
def test_graph_models_have_their_textbook_number_of_edges(model, edges):
    assert graph_of(model, 0).number_of_edges() == edges


@given(st.integers(0, 2**32))
def test_points_of_hnag_use_their_limit_well(seed):
    space = nago.SearchSpace.named("hnag")
    config = space.sample(np.random.default_rng(seed))
    arch = space.generator(config).sample(seed)
    assert 0.85 * 4e6 <= arch.params <= 4e6
    assert len(arch.operations) == config["top_n"] * config["mid_n"] * config["bottom_n"]


def test_a_seed_gives_the_same_network_in_another_process():
    code = "import json, sys, nago; nago.Generator.from_dict(json.loads(sys.argv[1])).sample(7).save('a.json')"
    python(code, json.dumps(VARIED.to_dict()), env=os.environ | {"PYTHONHASHSEED": "5"})
    assert nago.Architecture.load("a.json") == VARIED.sample(7) != VARIED.sample(8)


@pytest.mark.parametrize(
    ("ratios", "cells"), [((1, 1, 1), [3, 3, 3]), ((20, 40, 30), [2, 4, 3]), ((99, 1, 1), [7, 1, 1]), ((1,), [9])]
)
def test_stage_ratios_are_normalised_and_every_stage_gets_a_cell(ratios, cells):
    arch = nago.Generator(nago.Chain(9), stage_ratios=ratios).sample()
    assert [row["cells"] for row in nago.stage_costs(arch)[1:-1]] == cells


def test_channel_ratios_set_the_widths():
    widths = nago.Generator(nago.Chain(8), channel_ratios=(1, 3, 2, 5)).sample().widths
    assert np.array(widths) / widths[0] == pytest.approx([1, 3, 2, 5], rel=0.03)


def test_operations_follow_their_odds_and_no_block_ends_in_a_pool():
    generator = nago.Generator(nago.Chain(10), nago.Chain(10), nago.Chain(10), ops={"conv1x1": 3, "pool5x5": 1})
    graphs = nested_graphs(generator.sample())
    blocks = [[node.op for node in graph.members.values()] for place, graph in graphs.items() if len(place) == 2]
    assert {ops[-1] for ops in blocks} == {"conv1x1"}
    assert Counter(op for ops in blocks for op in ops[:-1])["pool5x5"] / 900 == pytest.approx(0.25, abs=0.045)


def test_each_level_has_its_own_graph_model():
    graphs = nested_graphs(nago.Generator("complete:n=4", "chain:n=3", "ba:n=6,m=2").sample())
    assert Counter((len(place), len(graph.edges)) for place, graph in graphs.items()) == {
        (0, 6): 1,
        (1, 2): 4,
        (2, 8): 12,
    }


@pytest.mark.parametrize("level", ["top", "mid", "bottom"])
def test_merge_odds_apply_to_their_level_alone(level):
    arch = nago.Generator(*["complete:n=3"] * 3, **{f"{level}_merge": "attention"}).sample()
    assert sum(node.merge == "attention" for node in arch.nodes) == {"top": 1, "mid": 3, "bottom": 9}[level]


def test_every_cell_and_block_draws_its_own_graph():
    arch = nago.Generator(nago.Chain(3), nago.ER(8, 0.5), nago.ER(8, 0.5)).sample()
    assert len({frozenset(nested_graphs(arch)[cell,].edges) for cell in range(3)}) == 3


@pytest.mark.parametrize(("name", "published"), [("paper", 14.6), ("median", 22.4), ("large", 44.7)])
def test_memory_is_near_that_of_the_authors_code(name, published):
    assert nago.generator_costs(nago.BENCHMARK_GENERATORS[name])["memory"] == pytest.approx(published, rel=0.2)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max_params": 50}, "max_params is 50"),
        ({"top": "ws:n=0,k=2,p=0.5"}, "n of ws"),
        ({"top": "ws:n=4,k=2,p=1.5"}, "p of ws"),
        ({"top": "ws:n=4"}, "lacks k, p"),
        ({"mid": "err:n=4"}, "Did you mean 'er'"),
        ({"ops": "conv3x3=0"}, "above 0"),
        ({"stage_ratios": (1, 1)}, "channel_ratios 3"),
        (dict.fromkeys(("top", "mid", "bottom"), "complete:n=100"), "limit"),
    ],
)
def test_a_bad_generator_is_refused_by_name(change, named):
    with pytest.raises(nago.ConfigError, match=named):
        replace(TINY, **change).sample()


def test_residual_operations_leave_a_seeds_wiring_and_pass_their_input_on():
    generator = replace(TINY, residual=True)
    arch = nago.Generator.from_dict(generator.to_dict()).sample(3)
    assert [node.inputs for node in arch.nodes] == [node.inputs for node in TINY.sample(3).nodes]
    module = nago.create_model(arch, tuned=False).nodes[str(arch.operations[0].id)]
    module.body.register_forward_hook(lambda layer, given, result: 0 * result)
    maps = torch.randn(2, arch.widths[0], 4, 4)
    assert torch.equal(module([maps]), maps)
