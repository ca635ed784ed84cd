"""An objective may be maximised, by every method and in all that is read from a study."""

import json
import re

import pytest
from helpers import OF_GENERATORS, TINY, plane

import nago
from nago.methods.registry import METHODS, NETWORKS

QUICK = {"objectives": "accuracy", "directions": "maximize", "method": "random", "trials": 6}


def hill(config, budget, seed):
    return {"accuracy": 1 - (config["x"] - 0.3) ** 2 - (config["y"] - 0.6) ** 2}


def hollow(config, budget, seed):
    return {"error": -hill(config, budget, seed)["accuracy"]}


def configs(trials):
    return [trial.config for trial in trials]


@pytest.mark.parametrize("method", OF_GENERATORS)
def test_every_method_maximises_as_it_minimises_the_negative_also_after_a_resume(method):
    trials = 8 if method in ("bo", "mobo", "mobo-bnn", "mf-bo") else 30
    settings = {"space": plane(), "method": method, "budgets": [1, 2]}
    for count in trials - 2, trials:
        high = nago.search(task=hill, objectives="accuracy", direction="max", trials=count, output="high", **settings)
        low = nago.search(task=hollow, trials=count, output="low", **settings)
    assert configs(high.trials) == configs(low.trials)
    longest = [trial for trial in high.trials if trial.budget == high.best().budget]
    assert high.best().metrics == {"accuracy": max(trial.metrics["accuracy"] for trial in longest)}
    assert high.best().metrics["accuracy"] > 0.9
    assert configs(high.ranking()) == configs(low.ranking())


@pytest.mark.parametrize(
    "method", [name for name, method in METHODS.items() if NETWORKS in method.searches and not method.inherits]
)
def test_every_refiner_of_cells_maximises_as_it_minimises_the_negative(method, tmp_path):
    rows = [f"{a},{b},{c},3,3,3,{a + 5 * b + 25 * c}" for a in range(5) for b in range(5) for c in (2, 3)]
    (tmp_path / "cells.csv").write_text("\n".join(["e01,e02,e12,e03,e13,e23,value", *rows]))
    proxies = dict.fromkeys(["naswot", "zen"], lambda config: len(str(config)))
    found = []
    for sign, direction in (1, "maximize"), (-1, "minimize"):
        table = nago.NasBench201("cells.csv", lambda row, budget, sign=sign: sign * row["value"], proxies=proxies)
        options = {"pairs": 4} if "pairs" in METHODS[method].options else {}
        if "encoder" in METHODS[method].options:
            options["encoder"] = nago.pretrain_encoder(table.space, steps=2)
        found.append(
            nago.search(task=table, objectives="value", direction=direction, method=method, trials=12, **options)
        )
    assert configs(found[0].trials) == configs(found[1].trials)
    assert found[0].best().metrics["value"] == max(trial.metrics["value"] for trial in found[0].trials)


@pytest.mark.parametrize("method", ["mobo", "mo-bohb", "evolution"])
def test_a_known_cost_may_be_maximised_up_to_its_limit(method):
    study = nago.search(
        space=plane(),
        task=lambda config, budget, seed: config["x"] + config["y"],
        known=lambda config: {"capacity": 100 * config["x"]},
        objectives=["error", "capacity"],
        directions={"capacity": "maximize"},
        limits={"capacity": 80},
        method=method,
        budgets=[1],
        trials=8 if method == "mobo" else 24,
    )
    points = {trial.id: (trial.metrics["error"], -trial.metrics["capacity"]) for trial in study.trials}
    beaten = {id for id, a in points.items() for b in points.values() if a != b and b[0] <= a[0] and b[1] <= a[1]}
    assert {trial.id for trial in study.pareto_front()} == points.keys() - beaten
    assert 50 < max(trial.metrics["capacity"] for trial in study.pareto_front()) <= 80


def test_a_counted_cost_may_be_maximised():
    settings = {"space": "hnag-small", "dataset": "digits", "max_params": TINY.max_params, "pins": "top_n=3,mid_n=1"}
    study = nago.search(task=lambda *_: {}, **QUICK | {"objectives": "flops", "trials": 3}, **settings)
    assert study.best().metrics["flops"] == max(trial.metrics["flops"] for trial in study.trials)


def test_repeats_are_promoted_and_ranked_by_their_highest_mean():
    def noisy(config, budget, seed):
        return config["x"] + seed % 100 / 1e5

    study = nago.search(
        space=plane(), task=noisy, **QUICK | {"method": "bohb", "trials": 10}, budgets=[1, 4], repeats=2
    )
    assert study.trials[8].config["x"] == max(trial.config["x"] for trial in study.trials[:8])
    assert study.best().metrics["accuracy"] == pytest.approx(study.trials[8].config["x"], abs=1e-3)
    assert [list(sample) for sample in study.best().samples] == [["accuracy"]] * 2


def test_status_the_report_and_a_later_search_take_the_highest(cli):
    study = nago.search(space=plane(), task=hill, output="study", **QUICK)
    best = max(study.trials, key=lambda trial: trial.metrics["accuracy"])
    shown = cli("status", "study").stdout
    assert "maximize accuracy" in shown and f"Best: trial {best.id}, accuracy 0.9" in shown
    summary = json.loads(cli("status", "study", "--json").stdout)
    assert (summary["directions"], summary["best"]["id"]) == (["maximize"], best.id)
    assert [trial["id"] for trial in summary["pareto_front"]] == [best.id]
    nago.report("study", formats="csv")
    assert re.search(rf"(^|,){best.id},", (study.folder / "report" / "winner.csv").read_text().splitlines()[1])
    assert nago.search(space=plane(), task=hill, start_from="study", **QUICK).trials[0].config == best.config


def test_a_direction_cannot_change_on_resuming():
    nago.search(space=plane(), task=hill, output="study", **QUICK)
    with pytest.raises(nago.ConfigError, match=r"directions was .*maximize"):
        nago.search(space=plane(), task=hill, output="study", **QUICK | {"directions": "minimize"})


@pytest.mark.parametrize(
    "name", ["accuracy", "kappa", "F1", "size", "neg_loss", "val_neg_mse", "1-error", "error_free"]
)
def test_a_metric_of_ones_own_needs_its_direction(name, tmp_path):
    with pytest.raises(nago.ConfigError, match=f"'{name}' is to be low or high"):
        nago.search(space=plane(), task=hill, objectives=name)
    assert not list(tmp_path.iterdir())
    assert nago.plan_search(space=plane(), task=hill, objectives=name, direction="max")["directions"] == ["maximize"]


@pytest.mark.parametrize("name", ["error", "top1_error", "dice_loss", "RMSE", "latency", "val_accuracy", "val_r2"])
def test_our_own_metrics_and_plain_errors_have_their_direction(name):
    expected = "maximize" if name.startswith("val_") else "minimize"
    assert nago.plan_search(space=plane(), task=hill, objectives=name)["directions"] == [expected]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"directions": "up"}, "minimize, maximize"),
        ({"directions": ["maximize", "minimize"]}, "one for each"),
        ({"directions": {"acuracy": "maximize"}}, "Did you mean 'accuracy'"),
        ({"n_trials": 3}, "Did you mean 'trials'"),
        ({"mode": "max"}, "directions"),
    ],
)
def test_a_habit_from_another_tuner_is_answered_with_our_word(settings, named, tmp_path):
    with pytest.raises(nago.ConfigError, match=named):
        nago.search(space=plane(), task=hill, objectives="accuracy", **settings)
    assert not list(tmp_path.iterdir())


def test_maximising_the_error_of_real_training_warns(caplog):
    nago.plan_search(space="hnag-small", direction="maximize")
    assert "val_accuracy" in caplog.text
