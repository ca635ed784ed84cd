"""Generators from plug-ins."""

import itertools
import json
from dataclasses import dataclass

import networkx as nx
import pytest
from helpers import ROOT, TINY
from properties import cost_errors, faults

import nago
from nago.generators.plugins import GENERATORS, check_generator, check_loaded, generator_from_dict, generator_ranges
from nago.search_spaces.networks import GeneratedNetworks

EXAMPLES = [ROOT / "examples" / name for name in ("fading.py", "squeeze.py", "ladder.py")]


def graph(nodes, edges=(), kind=nx.DiGraph):
    result = kind(edges)
    result.add_nodes_from(nodes.items())
    return result


def conv(stage, **more):
    return {"op": "conv3x3", "stage": stage} | more


def generator_of(draw, **settings):
    @nago.register_generator("odd")
    @dataclass(frozen=True)
    class Odd:
        n: int = nago.tunable(2, 4)

        def sample(self, rng):
            return draw()

    return nago.PluggedGenerator("odd", {"n": 2}, 9000, **settings)


def test_the_manual_shows_the_examples_and_they_pass_the_check():
    for path in EXAMPLES:
        assert path.read_text() in (ROOT / "docs" / "plugins.md").read_text()
        assert len(path.read_text().splitlines()) < 30
        nago.load_plugin(path)
    rows = check_loaded()
    kinds = [("graph model", "fading"), ("operation", "squeeze"), ("generator", "ladder")]
    assert [(row["kind"], row["name"]) for row in rows] == kinds
    assert rows[2]["ranges"] == {"depth": "3..12", "p": "0..1"}
    assert rows[2]["summary"].startswith("Two rails")
    assert GENERATORS.names() == ["ladder"]


def test_a_ladder_has_its_own_wiring_fits_the_limit_and_trains():
    nago.load_plugin(EXAMPLES[2])
    generator = nago.PluggedGenerator(
        "ladder", {"depth": "3", "p": 1}, "30k", channel_ratios="1,1,3", downsample="conv"
    )
    arch = generator.sample(0, image_size=12)
    assert [node.inputs for node in arch.nodes] == [(0,), (0,), (1, 2), (1, 2), (3, 4), (3, 4), (5, 6)]
    assert [node.stage for node in arch.nodes] == [0, 0, 1, 1, 2, 2, 2]
    assert arch.widths[2] / arch.widths[1] == pytest.approx(3, rel=0.1)
    assert arch.params > 0.85 * 30_000
    assert faults(arch, 30_000, compile=False) == []
    assert cost_errors(arch)["flops"] == 0
    assert arch._repr_svg_().count("fill: #8ecae6") == 3 + 1  # And the legend's.


def test_both_kinds_of_generator_come_back_from_json_and_a_seed_fixes_the_network():
    nago.load_plugin(EXAMPLES[2])
    for generator in TINY, nago.PluggedGenerator("ladder", {"depth": 9, "p": 0.5}, 9000):
        again = generator_from_dict(json.loads(json.dumps(generator.sample(1).origin["generator"])))
        assert again == generator
        assert again.sample(1) == generator.sample(1)
    assert again.sample(1) != again.sample(2)


def test_nodes_may_have_any_labels_a_merge_and_a_stage_of_their_choice():
    nodes = {"z": conv(0, separable=True), 3: conv(0, op="pool3x3", separable=True), "a": conv(2, merge="concat")}
    arch = generator_of(lambda: graph(nodes, [("z", "a"), (3, "a")])).sample(image_size=8)
    assert [(node.separable, node.merge) for node in arch.nodes] == [(True, "sum"), (False, "sum"), (False, "concat")]
    assert faults(arch, 9000, compile=False) == []
    with pytest.raises(nago.ConfigError, match="3 stages, but channel_ratios has 2"):
        generator_of(lambda: graph(nodes), channel_ratios=(1, 2)).sample()


def test_a_refinement_of_its_samples_offers_the_operations_that_they_use():
    nago.load_plugin(EXAMPLES[1])
    generator = generator_of(lambda: graph({0: conv(0, op="squeeze"), 1: conv(1)}, [(0, 1)]))
    shape = {"image_size": 8, "channels": 1, "classes": 10}
    space = GeneratedNetworks.new(
        {"generator": generator.to_dict(), "shape": shape, "pool": 3, "seed": 0, "max_params": 9000}
    )
    assert space.operations[7:] == ("squeeze",)
    assert [node.op for node in space.architecture({"sample": 1, "edits": ["op 2 squeeze"]}).nodes] == ["squeeze"] * 2


COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("draw", "fault"),
    [
        (lambda: graph({0: conv(0), 1: conv(0)}, [(0, 1), (1, 0)]), "cycle"),
        (lambda: graph({0: conv(0, op="conv9")}), "Unknown operation 'conv9'"),
        (lambda: graph({0: {"op": "conv3x3"}}), "no stage"),
        (lambda: graph({0: conv(0)}, [(0, 1)]), "node 1. It has no op"),
        (lambda: graph({0: conv(-1)}), "stage must be"),
        (lambda: graph({0: conv(0, merge="max")}), "Unknown merge"),
        (lambda: graph({0: conv(1), 1: conv(0)}, [(0, 1)]), "stage falls"),
        (lambda: graph({0: conv(0)}, kind=nx.Graph), "undirected"),
        (lambda: graph({0: conv(next(COUNTER) % 2)}), "two different graphs"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: None, "must return a networkx graph"),
    ],
)
def test_an_unusable_generator_is_named(draw, fault):
    generator = generator_of(draw)
    for attempt in generator.sample, lambda: check_generator("odd", generator_ranges("odd"), 0), check_loaded:
        with pytest.raises(nago.PluginError, match=f"Generator 'odd'.*{fault}"):
            attempt()


@pytest.mark.parametrize(
    ("name", "fields", "fault"),
    [
        ("lader", {}, "Did you mean 'ladder'"),
        ("ladder", {"depth": 3}, "lacks p"),
        ("ladder", {"q": 1}, "Unknown field"),
    ],
)
def test_a_wrong_name_or_field_is_refused(name, fields, fault):
    nago.load_plugin(EXAMPLES[2])
    with pytest.raises(nago.ConfigError, match=fault):
        nago.PluggedGenerator(name, fields)
