"""mf-bo's start from free signals: what it gains, how it recovers, and how the setting reaches a search."""

import json
import math
import shutil
import statistics
from pathlib import Path

import ConfigSpace as CS
import numpy as np
import pytest
from helpers import ROOT, SMALL_FLAGS, bowl, plane

import nago
from nago.methods import gp
from nago.methods.surrogate import Surrogate

KEYS = [f"x{index}" for index in range(8)]
RELEASED = ROOT / "tests" / "fixtures" / "version-1" / "mf-bo"


def cube():
    return CS.ConfigurationSpace(dict.fromkeys(KEYS, (0.0, 1.0)))


def size(config):
    """Half of the keys raise it, and the others lower it. Random configs have 0 ± 0.8."""
    return sum(config[key] for key in KEYS[:4]) - sum(config[key] for key in KEYS[4:])


def error(config, budget, seed):
    return 4 - size(config)


def searched(known, seed=0, **settings):
    settings = {"space": cube(), "task": error, "budgets": [1, 2], "trials": 7} | settings
    return nago.search(method="mf-bo", known=known, seed=seed, **settings).trials


def by_size(config):
    return {"size": size(config)}


def test_every_other_start_has_a_high_signal():
    trials = searched(by_size)
    assert [trial.source for trial in trials] == [*["signal", "random"] * 2, "signal", "promotion", "model"]
    assert min(size(trial.config) for trial in trials[:5:2]) > 1.5


def sources_of_short_trials(known, **settings):
    settings = {"budgets": [1, 100], "trials": 20} | settings
    return [trial.source for trial in searched(known, **settings)]


def test_with_short_trials_a_start_has_a_higher_signal_than_any_of_many_random_configs():
    """The best of 256 sums of eight uniform numbers passes 7 once in about 160 times: 256 / 8!."""
    assert size(searched(by_size, trials=1)[0].config) > 3 > size(searched(by_size, budgets=[1], trials=1)[0].config)


def test_a_true_signal_keeps_every_other_short_trial_and_a_wrong_one_loses_them():
    assert sources_of_short_trials(by_size, task=lambda config, *_: 4 - min(size(config), 2))[::2] == ["signal"] * 10
    wrong = sources_of_short_trials(lambda config: {"size": -size(config)})
    assert wrong.count("signal") == 6
    assert "signal" not in wrong[12:]


def test_even_a_true_signal_has_only_so_many_turns(monkeypatch):
    monkeypatch.setattr(gp, "_MOST_SIGNAL_TRIALS", 4)
    assert sources_of_short_trials(by_size, trials=11)[::2] == ["signal"] * 4 + ["model"] * 2


def test_with_one_budget_the_signals_choose_only_starts():
    assert sources_of_short_trials(by_size, budgets=[1], trials=9)[5:] == ["model"] * 4


def test_a_true_signal_guides_the_model_after_starts_that_are_the_same():
    starts = [dict(zip(KEYS, row, strict=True)) for row in np.random.default_rng(0).random((5, 8)).tolist()]
    settings = {"start_from": starts, "budgets": [1], "trials": 6}
    guided, blind = (searched(by_size, signals=signals, **settings)[5] for signals in ("known", "none"))
    assert size(guided.config) > size(blind.config) + 0.5


def test_results_overrule_a_signal_that_points_the_wrong_way():
    trials = searched(lambda config: {"size": -size(config)}, trials=12)
    assert size(trials[0].config) < -1.5
    assert statistics.fmean(size(trial.config) for trial in trials[-4:]) > 1.5


@pytest.mark.slow
def test_a_signal_that_is_noise_does_not_keep_the_search_from_the_optimum():
    def noise(config):
        return {"score": math.sin(1e6 * config["x"])}

    for seed in range(2):
        trials = searched(noise, seed, space=plane(), task=bowl, trials=24)
        assert min(trial.metrics["error"] for trial in trials) < 0.002


@pytest.mark.parametrize("slope", [-1, 1])
def test_the_slope_that_short_trials_show_is_steeper_at_the_full_budget(slope):
    """Only the signal differs among the configs, and the one full result says nothing about it."""
    signal = np.append(np.linspace(-2, 2, 20), 0)
    features, levels = np.column_stack([np.zeros(21), signal]), np.append(np.zeros(20, int), 1)
    posterior = Surrogate(np.array([0]), [1, 4]).posterior(
        features, levels, 5 + slope * signal, (features[:0], levels[:0])
    )
    short, full = (np.diff(posterior.belief(np.array([[0, -1], [0, 1]]), level).mean).item() for level in (0, 1))
    assert short * slope > 0
    assert full == pytest.approx(2 * short)


def test_starts_keep_a_limit_on_the_signal_itself():
    starts = searched(by_size, limits={"size": 0.5}, trials=5)[::2]
    assert [trial.source for trial in starts] == ["signal"] * 3
    assert all(0 < size(trial.config) <= 0.5 for trial in starts)


def test_a_search_proposes_the_same_trials_whatever_ends_it():
    stops = {}, {"max_hours": 1}, {"total_epochs": 10_000}
    first, *others = (
        [(one.config, one.budget, one.source) for one in searched(by_size, trials=9, **stop)] for stop in stops
    )
    assert others == [first, first]
    assert "signal" in [source for *_, source in first]


def test_metrics_that_say_nothing_of_capacity_change_nothing():
    def useless(config):
        return {"constant": 7, "gap": None, "text": "wide", "memory": size(config), "params": 1e6 + size(config)}

    with_it, without = (searched(known, trials=6) for known in (useless, None))
    assert [trial.config for trial in with_it] == [trial.config for trial in without]


def test_a_space_smaller_than_the_start_and_a_signal_with_gaps_need_no_fallback():
    space = CS.ConfigurationSpace({"n": (1, 3)})
    trials = searched(
        lambda config: {"score": None if config["n"] == 1 else config["n"]},
        space=space,
        task=lambda config, *_: 1 / config["n"],
    )
    assert trials[0].config == {"n": 3}
    assert "fallback" not in {trial.source for trial in trials}


def test_a_resumed_search_makes_the_same_proposals():
    whole = searched(by_size, trials=8)
    for count in 2, 6:
        searched(by_size, trials=count, output="s")
    assert [trial.config for trial in searched(by_size, trials=8, output="s")] == [trial.config for trial in whole]


def test_a_study_from_before_signals_goes_on_without_them():
    shutil.copytree(RELEASED, "s")
    space = CS.ConfigurationSpace({"a": (1, 9), "b": (1, 9)})
    settings = {"space": space, "task": lambda config, *_: abs(config["a"] - 3) + abs(config["b"] - 7) / 2}
    trials = searched(lambda config: {"size": config["a"]}, output="s", trials=9, **settings)
    stored = nago.load_study(RELEASED).trials
    assert (trials[: len(stored)], [trial.state for trial in trials]) == (stored, ["done"] * 9)
    assert "signals" not in json.loads(Path("s/study.json").read_text())["settings"]


@pytest.mark.parametrize(("first", "then"), [("known", "none"), ("none", "known")])
def test_signals_cannot_change_on_resuming(first, then):
    searched(by_size, signals=first, trials=1, output="s")
    with pytest.raises(nago.ConfigError, match=f"started with signals {first}, not {then}"):
        searched(by_size, signals=then, trials=2, output="s")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"signals": "flops"}, "naswot"),
        ({"signals": "known", "method": "bohb"}, "use mf-bo"),
        ({"signals": "known", "objectives": "error,size", "directions": "min,min"}, "one objective"),
        ({"signals": "zen"}, "this space has none"),
        ({"signals": "known", "known": None}, "need known="),
    ],
)
def test_signals_that_cannot_work_are_refused_before_anything_is_written(settings, named, tmp_path):
    with pytest.raises(nago.ConfigError, match=named):
        nago.search(space=cube(), task=error, output="s", **{"method": "mf-bo", "known": by_size} | settings)
    assert not list(tmp_path.iterdir())


def test_a_search_of_generators_starts_from_more_flops_than_random_ones_have():
    settings = {"space": "hnag-small", "dataset": "digits", "task": lambda *_: 1, "trials": 5}
    trials = searched(None, **settings)
    chosen, drawn = ([t.metrics["flops"] for t in trials if t.source == source] for source in ("signal", "random"))
    assert min(chosen) > max(drawn)


@pytest.mark.slow
@pytest.mark.parametrize("proxy", ["naswot", "zen", "synflow"])
def test_a_real_search_takes_a_proxy_from_a_flag_and_resumes_with_it(proxy, cli, monkeypatch):
    monkeypatch.setattr(gp, "PROBES", 12)
    flags = "--method", "mf-bo", "--signals", proxy, "--max-epochs", 1, "--trials", 1, "--no-compile"
    cli("search", *SMALL_FLAGS, *flags, "--output", "s")
    study = nago.resume("s", trials=6)
    assert [trial.source for trial in study.trials] == ["signal", "random", "signal", "random", "signal", "model"]
    assert len({trial.metrics[proxy] for trial in study.trials}) > 1
    if proxy == "synflow":  # It depends on the initial weights, so only its order of magnitude can be checked.
        model = nago.create_model(study.generator(0).sample(0, 8, 1), tuned=False)
        assert abs(math.log10(study.trials[0].metrics[proxy] / nago.synflow(model, (1, 8, 8)))) < 1
    nago.report("s")
