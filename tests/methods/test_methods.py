import math
import shutil
import statistics
from pathlib import Path

import ConfigSpace as CS
import moocore
import numpy as np
import pytest
import torch
from helpers import OF_GENERATORS, SMALL_FLAGS, bowl, plane
from hypothesis import given
from hypothesis import strategies as st

import nago
from nago import State
from nago.methods import surrogate
from nago.methods.base import best_first
from nago.methods.registry import METHODS
from nago.methods.surrogate import Improvement


def mixed():
    space = CS.ConfigurationSpace({"k": 3, "n": (1, 4), "kind": ["a", "b", "c"], "x": (0.0, 1.0)})
    space.add(CS.Float("rate", (1e-4, 1), log=True), CS.Categorical("size", [8, 16, 64], ordered=True))
    space.add(CS.EqualsCondition(space["rate"], space["kind"], "a"))
    both = CS.ForbiddenEqualsClause(space["n"], 2), CS.ForbiddenEqualsClause(space["kind"], "b")
    space.add(CS.ForbiddenAndConjunction(*both))
    return space


def cost(config):
    return {"cost": config["n"] * config["size"]}


def noisy(config, budget, seed):
    noise = np.random.default_rng(seed).normal(0, 0.02)
    return math.nan if seed % 7 == 0 else (config["x"] - 0.3) ** 2 + 1 / budget + 1 / config["size"] + noise


def objectives(method):
    names = ["error"] if METHODS[method].for_several else ["error", "cost"]
    return {"objectives": names, "directions": ["minimize"] * len(names)}


@pytest.mark.parametrize(("method", "repeats"), [*((name, 1) for name in OF_GENERATORS), ("bohb", 2), ("mf-bo", 2)])
def test_stopped_after_any_event_and_resumed_every_method_makes_the_same_next_proposal(method, repeats):
    """Three trials run at once and end out of order. Some fail, and a limit turns some proposals away."""
    settings = {"space": mixed(), "method": method, **objectives(method), "known": cost}
    settings |= {"budgets": [1, 2] if method in ("bo", "mobo", "mf-bo") else [4], "limits": "cost=150"}
    settings |= {"repeats": repeats, "start_from": {"n": 1, "kind": "c"}}
    with nago.create_study(output="whole", **settings) as study:
        running = []
        for step in range((20 if method == "hpbandster" else 14) * repeats - 8 * (repeats - 1)):
            running.append(study.ask())
            if len(running) == 3:
                trial = running.pop(step % 2)
                study.tell(trial, noisy(trial.config, trial.budget, trial.seed))
    for trial in study.trials:
        CS.Configuration(mixed(), trial.config).check_valid_configuration()
    sources = {trial.source for trial in study.trials} - ({"promotion"} if method == "mf-bo" else set())
    assert sources == {"given", "random"} | (set() if method in ("random", "hyperband") else {"model"})

    lines = Path("whole/trials.jsonl").read_text().splitlines(keepends=True)
    shutil.copytree("whole", "cut")
    for count, line in enumerate(lines):
        if '"state": "running"' in line or '"state": "rejected"' in line:  # After the other events, a result comes.
            Path("cut/trials.jsonl").write_text("".join(lines[:count]))
            with nago.create_study(output="cut", **settings) as resumed:
                for _ in range(1 + sum(trial.state is State.RUNNING for trial in resumed.trials)):
                    resumed.ask()
            assert Path("cut/trials.jsonl").read_text().splitlines(keepends=True)[count] == line


@pytest.mark.parametrize("method", ["bo", "mf-bo", "evolution"])
def test_a_model_beats_chance(method):
    def lowest(method, seed):
        trials = 60 if method in ("evolution", "random") else 16
        study = nago.search(space=plane(), task=bowl, method=method, budgets=[2, 4], trials=trials, seed=seed)
        return min(trial.metrics["error"] for trial in study.trials)

    ours, chance = (statistics.geometric_mean(lowest(name, seed) for seed in range(4)) for name in (method, "random"))
    assert ours < 0.5 * chance


def test_mobo_finds_most_of_a_known_front_and_spends_no_trial_on_learning_the_cost():
    def task(config, budget, seed):
        return 1 - math.sqrt(config["x"]) + 3 * (config["y"] - 0.6) ** 2

    settings = {"space": plane(), "task": task, "known": lambda config: {"size": config["x"]}, "trials": 20}
    study = nago.search(method="mobo", objectives=["error", "size"], directions="min,min", **settings)
    front = [[trial.metrics["error"], trial.metrics["size"]] for trial in study.pareto_front()]
    everything = [[trial.metrics["error"], trial.metrics["size"]] for trial in study.trials]
    assert sorted(front) == sorted(moocore.filter_dominated(np.array(everything)).tolist())
    assert moocore.hypervolume(front, [1, 1]) > 0.9 * 2 / 3  # The area under the square root.


def test_three_objectives_work_and_parallel_proposals_differ():
    def result(x, y):
        return {"a": x, "b": y, "c": 2 - x - y}

    with nago.create_study(space=plane(), method="mobo", objectives="a,b,c", directions="min,min,min") as study:
        for _ in range(6):
            study.tell(trial := study.ask(), result(**trial.config))
        batch = [study.ask() for _ in range(4)]
    points = np.array([[trial.config["x"], trial.config["y"]] for trial in batch])
    assert {trial.source for trial in batch} == {"model"}
    assert (np.linalg.norm(points[:, None] - points, axis=2) + np.eye(4)).min() > 0.05


@pytest.mark.parametrize("count", [1, 2, 3])
def test_expected_improvement_equals_the_mean_gain_in_hypervolume(count):
    rng = np.random.default_rng(count)
    points, reference = rng.uniform(0.3, 1, (6, count)), np.full(count, 1.2)
    beliefs = [surrogate.Belief(0.1, np.array([-1.0]), np.array([0.6])) for _ in range(count)]
    draws = 0.1 + np.exp(rng.normal(-1, 0.6, (20_000, count)))
    gains = [moocore.hypervolume([*points, x], reference) - moocore.hypervolume(points, reference) for x in draws]
    assert Improvement(points, reference).expected(beliefs)[0] == pytest.approx(np.mean(gains), rel=0.04)


def test_the_noise_of_a_result_depends_on_its_config():
    rng = np.random.default_rng(0)
    x, levels = rng.random((120, 1)), np.zeros(120, int)
    values = 1 + x[:, 0] + np.where(x[:, 0] > 0.5, 0.3, 0.01) * rng.standard_normal(120)
    noises = surrogate.Surrogate(np.array([0]), [1]).posterior(x, levels, values, (x[:0], levels[:0])).noises
    assert noises[x[:, 0] > 0.7].mean() > 4 * noises[x[:, 0] < 0.3].mean()


@pytest.mark.parametrize("errors", [[0.5], [1e9, 0.05], [0.1, math.nan], [-3, 0, 1e-300]])
@pytest.mark.parametrize("method", ["bo", "mobo"])
def test_degenerate_results_and_repeated_configs_need_no_fallback(method, errors):
    space = CS.ConfigurationSpace({"k": 3, "n": (1, 2), "kind": ["a", "b"]})
    study = nago.search(
        space=space,
        task=lambda config, budget, seed: errors[seed % len(errors)],
        known=lambda config: {"cost": 7},
        **{"method": method, **objectives(method), "trials": 12},
    )
    assert {trial.source for trial in study.trials} == {"random", "model"}


def test_a_fit_error_falls_back_to_chance_and_no_global_random_state_moves(monkeypatch):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    for method in "bo", "hpbandster":
        nago.search(space=plane(), task=bowl, method=method, budgets=[1], trials=9)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()
    monkeypatch.setattr(surrogate, "fit_settings", lambda *_: torch.linalg.cholesky(-torch.eye(2)))
    assert nago.search(space=plane(), task=bowl, method="bo", trials=7).summary()["sources"]["fallback"] == 2


def test_the_hpbandster_sampler_starts_its_model_at_2d_plus_2_results():
    studies = [
        nago.search(space=plane(), task=bowl, method="hpbandster", budgets=[1], trials=9, seed=s) for s in range(4)
    ]
    assert min(trial.id for study in studies for trial in study.trials if trial.source == "model") == 6


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 3, math.inf])] * 2), min_size=1, max_size=12))
def test_no_result_ranks_ahead_of_one_that_dominates_it(rows):
    ranked = np.array(rows, float)[best_first(np.array(rows, float))]
    finite = np.isfinite(ranked).all(1)
    assert finite.tolist() == sorted(finite, reverse=True)
    for index, row in enumerate(ranked[finite]):
        assert not any((later <= row).all() and (later < row).any() for later in ranked[finite][index:])


def test_mo_bohb_promotes_the_front():
    results = iter([{"a": 1, "b": 9}, {"a": 2, "b": 10}, {"a": 3, "b": 11}, {"a": 8, "b": 1}] * 2)
    settings = {"method": "mo-bohb", "objectives": "a,b", "directions": "min,min", "budgets": [1, 2, 4], "trials": 6}
    assert [t.parent for t in nago.search(space=plane(), task=lambda *_: next(results), **settings).trials[4:]] == [
        0,
        3,
    ]


def test_the_plan_of_mf_bo_is_what_it_trains_and_it_models_after_five_trials():
    settings = {"space": plane(), "task": bowl, "method": "mf-bo", "budgets": [2, 8], "total_epochs": 50}
    trials = nago.search(**settings).trials
    assert nago.plan_search(**settings)["trials_by_budget"] == {
        str(budget): sum(trial.budget == budget for trial in trials) for budget in (2, 8)
    }
    assert [trial.source for trial in trials[4:6]] == ["random", "model"]


def needle(config, budget, seed):
    """Most configs learn nothing, some diverge, and one in ten learns."""
    return 0.3 + config["x"] if config["x"] < 0.1 else 30.0 if config["x"] > 0.8 else 0.693 + config["y"] / 1e3


def test_mf_bo_trains_the_leader_of_each_budget_longer_and_only_once():
    space = CS.ConfigurationSpace({"x": (0.0, 1.0), "y": (0.0, 1.0)})
    trials = nago.search(space=space, task=needle, method="mf-bo", budgets=[1, 3, 9], trials=30).trials
    promotions = [trial for trial in trials if trial.source == "promotion"]
    assert {trial.budget for trial in promotions} == {3, 9}
    assert len({trial.parent for trial in promotions}) == len(promotions)
    for trial in promotions:
        parent = trials[trial.parent]
        rivals = [rival for rival in trials[: trial.id] if rival.budget == parent.budget]
        assert parent == min(rivals, key=lambda rival: rival.metrics["error"])
        assert trial.config == parent.config and trial.budget > parent.budget


def test_mf_bo_tries_all_starts_briefly_before_it_promotes_the_best():
    starts = [{"x": x / 10} for x in range(8)]
    settings = {
        "space": CS.ConfigurationSpace({"x": (0.0, 1.0)}),
        "start_from": starts,
        "budgets": [1, 3],
        "trials": 10,
    }
    trials = nago.search(task=lambda config, budget, seed: abs(config["x"] - 0.7), **settings).trials
    assert [trial.budget for trial in trials] == [1] * 9 + [3]
    assert trials[-1].config == starts[-1]


def test_mf_bo_promotes_no_leader_with_several_objectives():
    settings = {"objectives": ["error", "cost"], "directions": "min,min"}
    study = nago.search(space=mixed(), task=noisy, known=cost, method="mf-bo", budgets=[1, 2], trials=6, **settings)
    assert (study.trials[5].budget, study.trials[5].source) == (2, "model")


@given(seed=st.integers(0, 999))
def test_snapping_many_points_equals_configspace_on_each(seed):
    space, points = nago.SearchSpace(mixed()), np.random.default_rng(seed).random((8, 6))
    expected = [space.encode(config) for config in map(space.decode, points) if config]
    np.testing.assert_allclose(space.snap(points), np.reshape(expected, (-1, 6)))


@pytest.mark.slow
def test_a_point_of_a_real_front_is_shown_sampled_and_trained(cli):
    flags = "--method", "mobo", "--objective", "val_error", "--objective", "memory", "--max-epochs", 1, "--trials", 6
    assert "Pareto front" in cli("search", *SMALL_FLAGS, *flags, "--no-compile", "--output", "s").stdout
    study = nago.load_study("s")
    lightest = study.pareto_front()[-1]
    assert study.trials[-1].source == "model"
    assert lightest.metrics["memory"] == min(trial.metrics["memory"] for trial in study.trials)
    cli("sample", "s", "--trial", lightest.id, "--output", "a.json")
    cli("train", "s", "--trial", lightest.id, "--epochs", 1, "--output", "run")
    assert (
        nago.load_model("run").arch == nago.Architecture.load("a.json") == study.generator(lightest.id).sample(0, 8, 1)
    )


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"objectives": "a,b", "directions": "min,min", "method": "bohb"}, "mo-bohb"),
        ({"objectives": "a,b,c,d", "method": "mobo"}, "1 to 3"),
        ({"objectives": "a,a", "method": "mobo"}, "different"),
        ({"repeats": 0}, "repeats"),
        ({"start_from": {"z": 1}}, "'z'"),
        ({"start_from": {"x": 2}}, "between"),
        ({"start_from": "nowhere"}, "not a study"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, named, tmp_path):
    with pytest.raises(nago.ConfigError, match=named):
        nago.search(space=plane(), task=bowl, output="s", **settings)
    assert not list(tmp_path.iterdir())


def test_within_a_front_the_ends_rank_first_and_the_most_crowded_point_last():
    assert best_first(np.array([[1, 9], [0, 10], [2, 8], [6, 4], [10, 0]], float)) == [1, 4, 3, 2, 0]


def test_bohb_follows_the_largest_budget_where_the_smallest_misleads():
    def task(config, budget, seed):
        return config["x"] if budget == 1 else 1 - config["x"]

    space = CS.ConfigurationSpace({"x": (0.0, 1.0)})
    trials = nago.search(space=space, task=task, method="bohb", budgets=[1, 2], trials=80).trials
    assert statistics.median(trial.config["x"] for trial in trials[40:] if trial.source == "model") > 0.7
