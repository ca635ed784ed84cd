"""The space and the methods that a search and a refinement take unless they are told."""

import pytest
from helpers import SMALL_SEARCH

import nago
from nago.study.refining import refine_settings


@pytest.mark.parametrize(
    ("settings", "space"),
    [
        ({}, "hnag-plus"),
        ({"bottom": "er", "max_params": "100k", "pins": "stages=2"}, "hnag-plus"),
        ({"space": "hnag"}, "hnag"),
        ({"top": "ba"}, "hnag"),
        ({"ranges": "mid_n=1..2"}, "hnag"),
        ({"downsample": "conv"}, "hnag"),
    ],
)
def test_a_search_takes_hnag_plus_and_mf_bo_unless_a_setting_is_only_the_papers(settings, space):
    plan = nago.plan_search(dataset="digits", **settings)
    assert (plan["space"], plan["method"]) == (space, "mf-bo")


def test_a_study_goes_on_with_the_space_and_the_method_that_it_began_with():
    nago.search("digits", **SMALL_SEARCH | {"method": "bohb", "max_epochs": 1, "trials": 1, "output": "s"})
    unnamed = {key: value for key, value in SMALL_SEARCH.items() if key != "space"}
    study = nago.search("digits", **unnamed | {"max_epochs": 1, "trials": 2, "output": "s"})
    assert (study.space.blueprint.name, study.summary()["method"], len(study.trials)) == ("hnag-small", "bohb", 2)


@pytest.mark.parametrize(
    ("settings", "method"),
    [({}, "morph"), ({"epochs": 1}, "delta-nas"), ({"proxy": "zen"}, "delta-nas"), ({"repeats": 2}, "delta-nas")],
)
def test_a_refinement_takes_morph_unless_a_setting_rules_that_out(settings, method):
    arch = nago.PlusGenerator(max_params=5_000).sample(image_size=8, channels=1)
    assert refine_settings(arch, **settings)["method"] == method
