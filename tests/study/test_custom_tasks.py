"""What users' own spaces and functions bring."""

import datetime
import gc
import json
import math
import weakref
from pathlib import Path

import ConfigSpace as CS
import numpy as np
import pytest
import torch
from helpers import OF_GENERATORS, bowl, plane
from hypothesis import given
from hypothesis import strategies as st

import nago

DECLARED = {
    "mixed": [1, 0.5, 2],
    "switch": [False, 2, 4],
    "kernel": [(1, 1), (1, 2)],
    "clip": [1.0, math.inf],
    "any": [None, "1", 1, [2, 3]],
}


def assert_declared(config):
    for key, choices in DECLARED.items():
        assert repr(config[key]) in map(repr, choices)
    assert config["weighted"] != "never"


@pytest.mark.parametrize("method", OF_GENERATORS)
def test_every_method_gives_the_declared_values_also_after_a_resume(method, cli):
    space = CS.ConfigurationSpace(DECLARED)
    space.add(CS.Categorical("weighted", ["a", "never", "b"], weights=[1, 0, 2]))
    seen = []

    def task(config, budget, seed):
        seen.append(config)
        return config["mixed"] + config["switch"]

    def known(config):
        seen.append(config)
        return {"size": 1}

    budgets = [1] if method == "hpbandster" else [1, 2]
    settings = {"space": space, "task": task, "known": known, "method": method, "budgets": budgets, "output": "s"}
    nago.search(trials=2, start_from={"kernel": [1, 2]}, **settings)
    nago.search(trials=20, start_from={"kernel": [1, 2]}, **settings)
    with nago.load_study("s") as study:
        seen += [trial.config for trial in study.trials] + [study.ask().config]
    assert [trial.state for trial in study.trials[:20]] == ["done"] * 20
    assert study.trials[0].config["kernel"] == (1, 2)
    for config in seen:
        assert_declared(config)
    json.loads(cli("status", "s", "--json").stdout, parse_constant=pytest.fail)


def nested():
    space = CS.ConfigurationSpace({"a": [1, 0], "b": [1, 0], "c": [1, 0], "x": (0.0, 1.0), "y": (1, 9), "z": [0, 1]})
    a, b, c = (CS.EqualsCondition(space["x"], space[key], 1) for key in "abc")
    space.add(CS.OrConjunction(CS.AndConjunction(a, b), c))
    a, b, c = (CS.EqualsCondition(space["y"], space[key], 1) for key in "abc")
    space.add(CS.AndConjunction(CS.OrConjunction(a, b), c))
    space.add(CS.NotEqualsCondition(space["z"], space["y"], 3))
    return space


def assert_active_keys(config):
    assert ("x" in config) == bool((config["a"] and config["b"]) or config["c"])
    assert ("y" in config) == bool((config["a"] or config["b"]) and config["c"])
    assert ("z" in config) == (config.get("y", 3) != 3)


@given(seed=st.integers(0, 9999))
def test_nested_conditions_give_exactly_the_active_keys(seed):
    space, rng = nago.SearchSpace(nested()), np.random.default_rng(seed)
    for config in (drawn := space.sample(rng)), space.mutate(drawn, rng), space.decode(rng.random(6)):
        assert_active_keys(config)


@pytest.mark.parametrize("method", ["bohb", "bo", "evolution", "hpbandster"])
def test_models_keep_to_nested_conditions(method):
    study = nago.search(space=nested(), task=lambda c, *_: c.get("x", 1), method=method, budgets=[1], trials=20)
    assert {trial.source for trial in study.trials} == {"random", "model"}
    for trial in study.trials:
        assert_active_keys(trial.config)


class Opaque:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("result", "metrics"),
    [
        ({"a": 1, "b": 2, "file": Path("x/y")}, {"file": "x/y"}),
        ({"a": 1, "b": 2, "by_class": {np.int64(3): np.float32(0.5)}}, {"by_class": {"3": 0.5}}),
        ({"a": 1, "b": 2, np.int64(7): {4}, "day": datetime.date(2020, 1, 2)}, {"7": [4], "day": "2020-01-02"}),
        ({"a": 1, "b": 2, "huge": 10**400}, {"huge": None}),
        ({"a": 1, "b": 2, "odd": Opaque()}, {"odd": "(its message cannot be shown)"}),
        ({"a": np.ones((1, 1)), "b": torch.full((1, 1, 1), 2.0, requires_grad=True)}, {}),
        ((1, np.float32(2)), {}),
        (np.array([[1], [2]]), {}),
    ],
    ids=range(8),
)
def test_usable_results_are_kept(result, metrics):
    settings = {"space": plane(), "objectives": ["a", "b"], "directions": "min,min", "method": "random"}
    nago.search(task=lambda *_: result, trials=1, output="s", **settings)
    with nago.create_study(**settings) as study:
        told = study.tell(study.ask(), result)
    assert nago.load_study("s").best().metrics == told.metrics == {"a": 1, "b": 2} | metrics


def test_values_without_names_go_to_the_objectives_that_are_not_known():
    settings = {
        "space": plane(),
        "objectives": ["size", "a"],
        "directions": "min,min",
        "method": "random",
        "known": lambda config: {"size": 5},
    }
    with nago.create_study(**settings) as study:
        assert study.tell(study.ask(), 0.5).metrics == {"size": 5, "a": 0.5}
        assert "3 values" in study.tell(study.ask(), (1, 2, 3)).error


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("engine", ["inline", "local"])
def test_an_odd_result_or_exception_costs_only_its_trial(engine, cli):
    def task(config, budget, seed):
        if config["x"] == 0.1:
            raise Unprintable
        return {0.2: 10**400, 0.3: 10**5000, 0.4: 10**30}.get(config["x"], 0.5)

    starts = [{"x": x} for x in (0.1, 0.2, 0.3, 0.4)]
    study = nago.search(space=plane(), task=task, start_from=starts, budgets=[1], trials=9, engine=engine, output="s")
    assert [trial.state for trial in study.trials] == ["failed"] * 3 + ["done"] * 6
    assert "Unprintable" in study.trials[0].error
    assert "1e+30" in cli("status", "s", "--all").stdout
    assert nago.report("s").files[0].exists()


@pytest.mark.parametrize("layers", [1, 800])
def test_a_model_in_a_cycle_is_freed_before_the_next_trial(layers):
    models, alive = weakref.WeakSet(), []

    def task(config, budget, seed):
        alive.append(len(models))
        model = torch.nn.Sequential(*(torch.nn.ReLU() for _ in range(layers)))
        model.itself = [model]
        models.add(model)
        return 0.5

    nago.search(space=plane(), task=task, trials=6)
    assert alive == [0] * 6


def test_cheap_tasks_pay_for_no_full_collection():
    gc.collect()
    before = gc.get_stats()[2]["collections"]
    nago.search(space=plane(), task=bowl, method="random", trials=100)
    assert gc.get_stats()[2]["collections"] - before <= 2


def test_a_study_that_is_still_open_here_says_so():
    first = nago.create_study(space=plane(), output="s")
    with pytest.raises(nago.ConfigError, match=r"this very process.*close\(\)"):
        nago.create_study(space=plane(), output="s")
    first.close()
    nago.create_study(space=plane(), output="s").close()


@pytest.mark.parametrize(
    ("changed", "named"),
    [({"y": (0.0, 2.0)}, r"y\.upper was 1\.0 and is now 2\.0"), ({"k": [*range(19), 99]}, "19 and is now 99")],
)
def test_a_changed_space_is_named_by_its_key(changed, named):
    keys = {"x": (0.0, 1.0), "y": (0.0, 1.0), "k": list(range(20))}
    nago.search(space=CS.ConfigurationSpace(keys), task=bowl, trials=1, output="s")
    with pytest.raises(nago.ConfigError, match=named):
        nago.search(space=CS.ConfigurationSpace(keys | changed), task=bowl, trials=2, output="s")


@pytest.mark.parametrize(("typed", "near"), [("bohbb", "bohb"), ("bhob", "bohb"), ("hyperopt", None), ("tpe", None)])
def test_a_near_miss_is_pointed_out_and_never_hides_the_valid_names(typed, near):
    with pytest.raises(nago.ConfigError, match=r"Choose from: bohb, mf-bo, .*random") as error:
        nago.search(space=plane(), task=bowl, method=typed)
    assert f"Did you mean '{near}'" in str(error.value) if near else "Did you mean" not in str(error.value)
