import networkx as nx
import numpy as np
import pytest
import torch
from helpers import TINY, VARIED
from hypothesis import given, settings
from hypothesis import strategies as st

import nago
from nago.search_spaces.networks import GeneratedNetworks


def wiring(arch):
    return {node.id: (node.op, node.separable, node.merge, node.inputs) for node in arch.nodes}


@settings(max_examples=15)
@given(st.integers(0, 999), st.randoms(use_true_random=False))
def test_any_run_of_edits_leaves_a_network_that_trains_within_the_limit(seed, chance):
    arch = start = VARIED.sample(seed, image_size=8)
    for kind in chance.choices(["op", "merge", "add", "remove"], k=8):
        if options := [edit for edit in nago.list_edits(arch) if edit.kind == kind]:
            before, arch = wiring(arch), nago.apply_edits(arch, edit := chance.choice(options))
            assert [id for id, node in wiring(arch).items() if node != before[id]] == [edit.node]
    assert list(wiring(arch)) == list(wiring(start))
    assert nx.is_directed_acyclic_graph(arch.to_networkx())
    assert nago.Architecture.from_dict(arch.to_dict()) == arch
    model = nago.create_model(arch, tuned=False)
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert sum(weight.numel() for weight in model.parameters()) <= VARIED.max_params


@settings(max_examples=5)
@given(st.integers(0, 999), st.randoms(use_true_random=False))
def test_nodes_come_and_go_and_the_network_still_trains_within_the_limit(seed, chance):
    arch = VARIED.sample(seed, image_size=8)
    for kind in chance.choices(["insert", "delete", "delete", "width"], k=6):
        before = len(arch.operations)
        arch = nago.apply_edits(arch, chance.choice(nago.list_edits(arch, kind)))
        assert len(arch.operations) - before == {"insert": 1, "delete": -1, "width": 0}[kind]
    assert nago.Architecture.from_dict(arch.to_dict()) == arch
    model = nago.create_model(arch, tuned=False)
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert sum(weight.numel() for weight in model.parameters()) <= VARIED.max_params


def test_a_new_node_takes_over_its_sources_consumers_and_deleting_it_gives_them_back():
    arch = TINY.sample(0)
    new = max(arch.shapes) + 1
    longer = nago.apply_edits(arch, "insert 1 conv1x1", max_params=1e6)
    graph = longer.to_networkx()
    assert (set(graph[1]), set(graph[new])) == ({new}, set(arch.to_networkx()[1]))
    assert nago.apply_edits(longer, f"delete {new}").nodes == arch.nodes


def test_widening_one_stage_at_the_limit_narrows_the_others():
    arch = TINY.sample(0)
    moved = nago.apply_edits(arch, f"width 0 {3 * arch.widths[0]}")
    assert moved.widths[0] > arch.widths[0] and moved.widths[2] < arch.widths[2] and moved.params <= 6000


def test_the_listed_edits_are_all_that_are_possible_between_near_nodes():
    arch = VARIED.sample(3, image_size=8)
    graph, ids, possible = arch.to_networkx().to_undirected(), list(arch.shapes), set()
    for edit in (nago.Edit(kind, node, source) for kind in ("add", "remove") for node in ids[1:14] for source in ids):
        try:
            nago.apply_edits(arch, edit)
        except nago.ConfigError:
            continue
        possible |= {edit} if nx.shortest_path_length(graph, edit.node, edit.value) <= 3 else set()
    assert possible == {e for e in nago.list_edits(arch) if e.kind in ("add", "remove") and e.node in ids[1:14]}


def test_stages_are_narrowed_only_if_the_limit_needs_it():
    arch = TINY.sample(0)
    last = arch.operations[-1].id
    smaller, larger = (nago.apply_edits(arch, f"op {last} {op}") for op in ("conv1x1", "conv5x5"))
    assert smaller.widths == arch.widths == nago.apply_edits(smaller, f"op {last} conv3x3").widths
    assert sum(larger.widths) < sum(arch.widths) and larger.params <= 6000
    assert nago.apply_edits(arch, f"op {last} conv5x5", max_params=1e6).widths == arch.widths
    assert larger.origin["edits"] == [f"op {last} conv5x5"]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ("op 999 conv1x1", "no such node"),
        ("op 1 conv3x4", "Did you mean.*sep_conv3x3.*--plugin"),
        ("merge 1 concat", "one input"),
        ("add 1 2", "runs before"),
        ("add 1 0", "exists"),
        ("remove 1 0", "only input"),
        ("swap 1", "such as"),
        ("insert 999 conv1x1", "no such node"),
        ("delete 1 2", "only a node"),
        ("width 3 8", "stages are 0 to 2"),
        ("width 0 0", "width must be"),
    ],
)
def test_an_impossible_edit_is_refused_with_its_reason(edit, reason):
    with pytest.raises(nago.ConfigError, match=reason):
        nago.apply_edits(TINY.sample(0), edit)


def variants(arch, pool=8):
    return GeneratedNetworks({"architecture": arch.to_dict(), "pool": pool, "seed": 0, "max_params": None})


@pytest.mark.parametrize("seed", range(3))
def test_a_neighbour_differs_in_one_node_and_in_few_entries_of_its_encoding(seed):
    space, rng = variants(VARIED.sample(seed)), np.random.default_rng(seed)
    config = space.sample(rng)
    for _ in range(25):
        parent, config = config, space.mutate(config, rng)
        before, after = (wiring(space.architecture(found)) for found in (parent, config))
        assert sum(before[id] != after[id] for id in before) == 1
        first, second = space.encoding(parent), space.encoding(config)
        assert 1 <= sum(first.get(key) != second.get(key) for key in first | second) <= 3
        assert len(space.graph(config).edges) == space.architecture(config).to_networkx().number_of_edges()
