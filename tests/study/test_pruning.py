"""Stopping trials early, and proposals that weigh time."""

import pytest
from helpers import SMALL_SEARCH, bowl, plane

import nago
from nago import State
from nago.train.run import Run


def falling(config, budget, seed):
    for epoch in range(1, budget + 1):
        yield {"error": config["x"] + 1 / epoch, "accuracy": -config["x"] - 1 / epoch}


CURVES = {"space": plane(), "task": falling, "method": "random", "max_epochs": 10}


def outline(study):
    return [(trial.state, trial.epochs, trial.config) for trial in study.trials]


def test_a_generator_without_pruning_gives_its_last_yield_or_what_it_returns():
    def returning(config, budget, seed):
        yield 5
        return 7

    [trial] = nago.search(**CURVES, trials=1).trials
    assert trial.metrics["error"] == trial.config["x"] + 0.1
    assert nago.search(**CURVES | {"task": returning}, trials=1).best().metrics == {"error": 7}


@pytest.mark.parametrize("objective", [{}, {"objectives": "accuracy", "directions": "maximize"}])
def test_pruning_finds_the_same_winner_for_far_fewer_epochs(objective):
    ran = []

    def counting(*arguments):
        for metrics in falling(*arguments):
            ran.append(metrics)
            yield metrics

    whole = nago.search(**CURVES, **objective, trials=60)
    pruned = nago.search(**CURVES | {"task": counting}, **objective, trials=60, prune=True)
    assert pruned.best().config == whole.best().config
    assert pruned.epochs == len(ran) <= 0.6 * whole.epochs
    assert pruned.summary()["pruned"] + pruned.summary()["done"] == 60


def test_a_resumed_search_prunes_as_an_unbroken_one_and_says_so(cli):
    nago.search(**CURVES, trials=7, prune=True, output="s")
    resumed = nago.search(**CURVES, trials=20, prune=True, output="s")
    assert outline(resumed) == outline(nago.search(**CURVES, trials=20, prune=True))
    assert f"{resumed.summary()['pruned']} pruned" in cli("status", "s").output
    assert nago.report("s", formats="hpbandster").tables["studies"]["pruned"][0] == resumed.summary()["pruned"]


def test_workers_in_other_processes_prune():
    def task(config, budget, seed):
        yield from [config["x"]] * budget

    study = nago.search(**CURVES | {"task": task}, trials=12, prune=True, engine="local", parallel=2)
    assert {trial.state for trial in study.trials} == {State.DONE, State.PRUNED}
    assert study.best().config["x"] == min(trial.config["x"] for trial in study.trials)


@pytest.mark.parametrize("method", ["bohb", "mf-bo", "evolution"])
def test_methods_go_on_after_pruned_trials(method):
    study = nago.search(**CURVES | {"method": method}, trials=30, prune=True)
    assert {trial.state for trial in study.trials} == {State.DONE, State.PRUNED}
    assert study.best().config["x"] < 0.2


def test_a_cheap_trial_is_not_pruned_for_being_behind_dearer_ones():
    settings = {
        "known": lambda config: {"cost": -config["x"]},
        "objectives": ["error", "cost"],
        "directions": "min,min",
    }
    study = nago.search(**CURVES, **settings, trials=20, prune=True)
    assert len(study.pareto_front()) == 20


def test_a_curve_that_diverges_is_pruned():
    def task(config, budget, seed):
        yield from [float("nan") if config["x"] > 0.8 else 1.0] * budget

    starts = [f"x={x}" for x in (0.1, 0.2, 0.3, 0.9)]
    last = nago.search(**CURVES | {"task": task}, start_from=starts, trials=4, prune=True).trials[-1]
    assert (last.state, last.curve) == (State.PRUNED, [None, None])


def test_real_training_stops_a_network_that_does_not_learn_also_if_its_result_was_lost(monkeypatch):
    starts = [f"learning_rate={rate}" for rate in (0.1, 0.11, 0.12, 1e-6)]
    settings = SMALL_SEARCH | {"ranges": {"learning_rate": "1e-6..0.2"}, "start_from": starts, "method": "random"}
    settings |= {"space": "hnag-plus-small", "pins": {"bottom_n": 1}, "max_params": 2e4, "objectives": "val_loss"}
    nago.search(**settings, max_epochs=5, trials=3, prune=True, output="s")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(nago.Study, "tell", lambda *_, **__: 1 / 0)
        nago.resume("s", trials=4)
    stored = Run(nago.load_study("s").trial_folder(3)).metrics().history
    study = nago.resume("s")
    first, last = study.trials[0], study.trials[-1]
    assert first.curve[-1] == pytest.approx(first.metrics["val_loss"])
    assert last.state is State.PRUNED
    assert last.curve == [epoch["val_loss"] for epoch in stored]
    assert study.epochs == 15 + len(stored) < 20


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"repeats": 2}, "luckiest"),
        ({"objectives": ["val_error", "val_loss"], "method": "mobo"}, "exactly one objective"),
        ({"objectives": "train_seconds"}, "has none"),
    ],
)
def test_what_cannot_be_pruned_is_refused(settings, cause):
    with pytest.raises(nago.ConfigError, match=cause):
        nago.plan_search(prune=True, **settings)


def test_a_plain_function_gets_a_warning(caplog):
    nago.search(space=plane(), task=bowl, trials=1, prune=True)
    assert "Only a task that yields" in caplog.text
