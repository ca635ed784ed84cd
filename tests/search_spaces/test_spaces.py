import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nago
from nago.search_spaces.blueprints import SPACES


def configs(space, count=60):
    rng = np.random.default_rng(0)
    return [space.sample(rng) for _ in range(count)]


def test_hnag_has_the_papers_eight_ranges():
    assert nago.plan_search(space="hnag")["ranges"] == {
        **{"top_n": "3..10", "top_k": "2..5", "top_p": "0.1..0.9", "mid_n": "1..10", "mid_p": "0.1..0.9"},
        **{"bottom_n": "3..10", "bottom_k": "2..5", "bottom_p": "0.1..0.9"},
    }


@pytest.mark.parametrize("name", SPACES)
def test_every_point_of_every_space_gives_a_network_within_its_limit(name):
    space = nago.SearchSpace.named(name)
    limit = 2.5e5 if name == "hnag-plus-small" else 2e5 if name.endswith("small") else 4e6
    for seed, config in enumerate(configs(space, 8)):
        assert space.generator(config).sample(seed).params <= limit


def test_hnag_full_reaches_every_choice():
    space = nago.SearchSpace.named("hnag-full-small")
    generators = list(map(space.generator, configs(space)))
    for level in "top", "mid", "bottom":
        assert {type(getattr(g, level)) for g in generators} == {nago.WS, nago.ER, nago.BA, nago.Chain, nago.Complete}
    nodes = [node for generator in generators[:10] for node in generator.sample().operations]
    assert (len({node.op for node in nodes}), len({node.merge for node in nodes})) == (7, 3)
    assert {generator.downsample for generator in generators} == {"pool", "conv"}
    assert all(("top_ws_k" in config) == (config["top_model"] == "ws") for config in configs(space))


def test_rnag_is_one_graph_a_stage():
    space = nago.SearchSpace.named("rnag")
    [config] = configs(space, 1)
    stages = nago.stage_costs(space.generator(config).sample())[1:-1]
    assert [row["nodes"] for row in stages] == [config[f"stage{i}_n"] for i in (1, 2, 3)]


@pytest.mark.parametrize("span", ["4..5", "4-5", [4, 5], {"low": 4, "high": 5}])
def test_pins_and_ranges_hold(span):
    found = configs(nago.SearchSpace.named("hnag", pins={"mid_n": 1}, ranges={"top_n": span, "top_k": "2..2"}))
    assert {(config["mid_n"], config["top_n"], config["top_k"]) for config in found} == {(1, 4, 2), (1, 5, 2)}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"pins": {"mid_m": 1}}, "Did you mean 'mid_"),
        ({"ranges": {"top_n": "9..3"}}, "LOW..HIGH"),
        ({"ranges": {"top_p": "0..2"}}, "p of ws"),
        ({"pins": {"top_n": 3}, "ranges": {"top_n": "3..4"}}, "both a pin and a range"),
        ({"max_params": 100}, "max_params is 100"),
    ],
)
def test_a_bad_space_is_refused_before_the_search(settings, named):
    with pytest.raises(nago.ConfigError, match=named):
        nago.plan_search(**settings)


FULL = nago.SearchSpace.named("hnag-full")


@given(st.integers(0, 2**32))
def test_encoding_loses_nothing(seed):
    config = FULL.sample(np.random.default_rng(seed))
    assert FULL.decode(np.nan_to_num(FULL.encode(config), nan=0.5)) == pytest.approx(config)


@pytest.mark.parametrize("name", ["hnag-small", "rnag-small"])
def test_the_papers_spaces_search_residual_operations_when_asked(name):
    space = nago.SearchSpace.named(name, ranges={"residual": "false,true"})
    found = {
        (config["residual"], node.residual)
        for config in configs(space, 8)
        for node in space.generator(config).sample().operations
    }
    assert found == {(False, False), (True, True)}
