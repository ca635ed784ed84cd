import gc
import json
import math
import signal
import statistics
import subprocess
import weakref
from collections import Counter
from dataclasses import replace
from pathlib import Path

import ConfigSpace as CS
import numpy as np
import pytest
import torch
from helpers import NAGO, SMALL_FLAGS, SMALL_SEARCH, bowl, plane, wait_until
from probes import TINY_SPACE, folder_with_val, probe

import nago
from nago import State
from nago.methods.proposers import Density
from nago.train import fit


def outline(study):
    return [(trial.id, trial.config, trial.budget, trial.seed, trial.state, trial.parent) for trial in study.trials]


@pytest.mark.parametrize(
    ("low", "high", "eta", "budgets"),
    [(30, 120, 2, [30, 60, 120]), (1, 10, 3, [1, 3, 10]), (1, 243, 3, [1, 3, 9, 27, 81, 243]), (5, 5, 3, [5])],
)
def test_the_budgets_that_are_planned_are_those_trained(low, high, eta, budgets):
    trained = set()
    settings = {"space": plane(), "task": lambda config, budget, seed: trained.add(budget) or 0.0}
    settings |= {"min_epochs": low, "max_epochs": high, "eta": eta, "method": "hyperband", "trials": 2 * high // low}
    assert nago.plan_search(**settings)["budgets"] == budgets
    nago.search(**settings)
    assert sorted(trained) == budgets


def test_brackets_are_hpbandsters_and_the_best_are_promoted():
    trials = nago.search(space=plane(), task=bowl, method="bohb", min_epochs=30, max_epochs=120, trials=13).trials
    assert [list(Counter(t.budget for t in trials if t.bracket == b).values()) for b in range(3)] == [
        [4, 2, 1],
        [2, 1],
        [3],
    ]
    best = sorted(trials[:4], key=lambda trial: trial.metrics["error"])
    assert [trial.config for trial in trials[4:7]] == [best[0].config, best[1].config, best[0].config]
    assert len({trial.seed for trial in trials}) == 13


def test_free_workers_open_the_next_bracket_and_a_late_result_counts_once():
    with nago.create_study(space=plane(), method="bohb", budgets=[1, 2, 4], output="s") as study:
        asked = [study.ask() for _ in range(5)]
        assert [(trial.bracket, trial.budget) for trial in asked] == [(0, 1)] * 4 + [(1, 2)]
        study.tell(asked[0], 0.5), study.tell(asked[0], 0.1)
    assert nago.load_study("s").best().metrics == {"error": 0.5}


def test_bohb_models_from_d_plus_2_results_and_beats_chance():
    def run(method, seed):
        return nago.search(space=plane(), task=bowl, method=method, budgets=[1], trials=40, seed=seed)

    studies = [run("bohb", seed) for seed in range(6)]
    assert min(trial.id for study in studies for trial in study.trials if trial.source == "model") == 4
    bohb, chance = (
        [s.best().metrics["error"] for s in found] for found in (studies, [run("random", i) for i in range(6)])
    )
    assert statistics.geometric_mean(bohb) < 0.5 * statistics.geometric_mean(chance)


def test_the_kernel_density_integrates_to_one():
    space = nago.SearchSpace(CS.ConfigurationSpace({"x": (0.0, 1.0), "c": list("abcdef")}))
    rng = np.random.default_rng(0)
    density = Density(space.dimensions, [space.encode(space.sample(rng)) for _ in range(3)])
    grid = np.array([space.encode({"c": c, "x": x}) for c in "abcdef" for x in np.arange(0.001, 1, 0.002)])
    assert np.exp(density.log_density(grid)).mean() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("errors", [[0.5], [1e9, 0.05], [0.1, math.nan]])
def test_degenerate_results_still_give_valid_proposals(errors):
    space = CS.ConfigurationSpace(
        {"k": 3, "n": (1, 2), "kind": ["a", "b"], "rate": CS.Float("rate", (1e-4, 1), log=True)}
    )
    space.add(CS.EqualsCondition(space["rate"], space["kind"], "a"))
    space.add(
        CS.ForbiddenAndConjunction(
            CS.ForbiddenEqualsClause(space["n"], 2), CS.ForbiddenEqualsClause(space["kind"], "b")
        )
    )
    study = nago.search(space=space, task=lambda c, b, seed: errors[seed % len(errors)], budgets=[1], trials=25)
    for trial in study.trials:
        CS.Configuration(space, trial.config).check_valid_configuration()
    assert {trial.source for trial in study.trials} == {"random", "model"}


def test_a_failing_model_falls_back_to_chance_and_that_is_counted(monkeypatch, caplog):
    monkeypatch.setattr(Density, "log_density", lambda *_: np.linalg.inv(np.zeros((2, 2))))
    study = nago.search(space=plane(), task=bowl, method="bohb", budgets=[1], trials=12)
    assert study.summary()["sources"]["fallback"] == caplog.text.count("this proposal is random") > 0


def test_numbers_are_converted_and_anything_else_fails_its_trial_by_name():
    with open(__file__) as file:
        results = iter([{"error": np.float32(0.5), "loss": torch.tensor(2.0)}, {"error": 1, "log": file}, math.inf, {}])
        nago.search(space=plane(), task=lambda *_: next(results), trials=4, output="s")
    done, *failed = nago.load_study("s").trials
    assert done.metrics == {"error": 0.5, "loss": 2.0}
    assert [trial.state for trial in failed] == [State.FAILED] * 3
    assert "'log'" in failed[0].error


def test_a_search_in_which_all_fails_stops_early_with_the_reason(cli):
    with pytest.raises(nago.SearchError, match="ZeroDivisionError"):
        nago.search(space=plane(), task=lambda *_: 1 / 0, trials=100, output="s")
    assert len(nago.load_study("s").trials) == 8
    flags = "--learning-rate", "1e30", "--grad-clip", "0", "--max-epochs", "1", "--trials", "2"
    assert "diverged" in cli("search", *SMALL_FLAGS, *flags, status=1).stderr


def test_resuming_three_times_forgets_and_repeats_nothing():
    calls, stops = [], {3, 6, 11}

    def task(config, budget, seed):
        calls.append(seed)
        if len(calls) in stops:
            raise KeyboardInterrupt
        return math.nan if seed % 4 == 0 else bowl(config, budget, seed)

    settings = {"space": plane(), "task": task, "budgets": [1, 2, 4], "trials": 12}
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            nago.search(output="s", **settings)
        with open("s/trials.jsonl", "a") as journal:
            journal.write('{"format": "nago-tri')
    resumed = nago.search(output="s", **settings)
    assert len(calls) == 12 + 3
    assert outline(resumed) == outline(nago.load_study("s")) == outline(nago.search(output="whole", **settings))
    assert State.FAILED in {trial.state for trial in resumed.trials}


def test_limits_may_change_on_resuming_and_other_settings_are_named():
    settings = {"space": plane(), "task": bowl, "budgets": [2, 4], "output": "s"}
    assert nago.search(total_epochs=9, **settings).epochs == 8
    assert len(nago.search(trials=6, total_epochs="none", **settings).trials) == 6
    with pytest.raises(nago.ConfigError, match="seed was 0 and is now 1"):
        nago.search(seed=1, **settings)


def test_a_user_can_bring_an_optimizer():
    class Climb(nago.Optimizer):
        def ask(self, rng):
            best = min(self.done.values(), key=self.loss, default=None)
            return nago.Proposal(
                self.space.mutate(best.config, rng) if best else self.space.sample(rng), self.max_budget
            )

    assert nago.search(space=plane(), task=bowl, method=Climb, trials=60).best().metrics["error"] < 0.01


@pytest.mark.slow
def test_a_limit_turns_samples_away_untrained_and_the_search_learns_to_avoid_them():
    """The limit is on a cost of the user's own, to which no sample can be narrowed."""
    space, rng = nago.SearchSpace.named("hnag-sc-small"), np.random.default_rng(0)

    def known(config):
        return {"work": nago.count_costs(space.generator(config).sample()).flops}

    settings = {"space": "hnag-sc-small", "limits": {"work": 6e7}, "budgets": [1], "method": "random", "trials": 40}
    nago.search(task=lambda *_: 0.5, known=known, output="s", **settings)
    study = nago.load_study("s")
    assert [trial.id for trial in study.trials] == list(range(40))
    assert all(known(trial.config)["work"] <= 6e7 for trial in study.trials)
    within = statistics.fmean(known(space.sample(rng))["work"] <= 6e7 for _ in range(80))
    assert 0 < len(study.rejections) < 0.4 * 40 * (1 - within) / within


@pytest.mark.slow
def test_trials_and_samples_of_a_stored_study_keep_its_limit_on_flops():
    settings = {"space": "hnag-sc-small", "limits": {"flops": 6e7}, "budgets": [1], "method": "random", "trials": 40}
    nago.search(task=lambda *_: 0.5, output="s", **settings)
    study = nago.load_study("s")
    assert [trial.id for trial in study.trials] == list(range(40))
    for trial in study.trials:
        assert nago.count_costs(study.generator(trial.id).sample(trial.seed)).flops <= 6e7
    assert all(nago.count_costs(arch).flops <= 6e7 for arch in study.sample(5))


@pytest.mark.slow
def test_a_limit_out_of_reach_ends_with_the_lowest_cost_seen():
    with pytest.raises(nago.ConfigError, match="lowest size seen is 2"):
        nago.search(space=plane(), task=bowl, known=lambda config: {"size": 2}, limits="size=1")


@pytest.mark.slow
def test_a_trial_out_of_memory_costs_only_itself_and_no_network_stays_alive(monkeypatch):
    models, train = [], fit.train

    def cramped(phase, *rest):
        models.append(weakref.ref(phase.model))
        if len(models) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return train(phase, *rest)

    monkeypatch.setattr(fit, "train", cramped)
    study = nago.search(budgets=[1], trials=6, compile=False, **SMALL_SEARCH)
    assert [trial.state is State.DONE for trial in study.trials] == [True, False, True, True, True, True]
    assert "Out of memory" in study.trials[1].error
    gc.collect()
    assert [model() for model in models] == [None] * 6


def test_no_network_of_a_search_is_given_a_test_image():
    with probe() as seen:
        nago.search(folder_with_val(), budgets=[1], trials=1, **TINY_SPACE)
    assert max(seen.trained) < 100 <= min(seen.scored) <= max(seen.scored) < 200


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_killed_search_goes_on_from_its_checkpoint_and_a_second_driver_is_refused(stop, cli):
    flags = ["search", *SMALL_FLAGS, "--budgets", "12", "--trials", "2", "--no-compile", "--output"]
    metrics = Path("s/trials/0001/metrics.json")
    with subprocess.Popen([*NAGO, *flags, "s"]) as driver:
        try:
            wait_until(metrics.exists)
            driver.send_signal(signal.SIGSTOP)
            assert f"process {driver.pid}" in cli(*flags, "s", status=2).stderr
            assert [trial.state for trial in nago.load_study("s").trials] == [State.DONE, State.RUNNING]
        finally:
            driver.send_signal(stop)
            driver.send_signal(signal.SIGCONT)
    history = json.loads(metrics.read_text())["history"]
    cli(*flags, "s"), cli(*flags, "whole")
    assert json.loads(metrics.read_text())["history"][: len(history)] == history
    resumed, whole = (
        [replace(t, cost=0, finished=0, metrics=t.metrics["val_loss"]) for t in nago.load_study(name).trials]
        for name in ("s", "whole")
    )
    assert resumed == whole
