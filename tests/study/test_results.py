import gzip
import statistics
from pathlib import Path

import ConfigSpace as CS
import numpy as np
import pytest
from helpers import bowl, plane

import nago

CSV = "op,depth,epochs,error,train_seconds\n" + "".join(
    f"{op},{depth},{epochs},{error + depth / 10 + 1 / epochs},{epochs * depth}\n"
    for op, error in (("none", 0.5), ("conv", 0.1))
    for depth in (1, 2, 4)
    for epochs in (1, 2)
)


def shaky(config, budget, seed):
    return bowl(config, budget, seed)["error"] + np.random.default_rng(seed).normal(0, 0.08)


def test_repeats_are_separate_trials_and_their_mean_is_what_is_promoted():
    study = nago.search(space=plane(), task=shaky, method="bohb", repeats=3, budgets=[1, 2], trials=9, output="s")
    groups = [study.trials[start : start + 3] for start in (0, 3, 6)]
    assert [[trial.repeat_of for trial in group] for group in groups] == [[None, id, id] for id in (0, 3, 6)]
    assert len({trial.seed for trial in study.trials}) == 9
    means = [statistics.fmean(trial.metrics["error"] for trial in group) for group in groups]
    assert {trial.parent for trial in groups[2]} == {3 * int(means[1] < means[0])}
    best = nago.load_study("s").best()
    assert (best.id, len(best.samples), best.metrics["error"]) == (6, 3, pytest.approx(means[2]))


def test_best_beats_the_luckiest_trial_where_results_are_noisy():
    gaps = []
    for seed in range(8):
        study = nago.search(space=plane(), task=shaky, method="random", trials=80, seed=seed)
        luckiest = min(study.trials, key=lambda trial: trial.metrics["error"])
        gaps.append([bowl(trial.config, 1, 0)["error"] for trial in (study.best(), luckiest)])
    ours, lucky = np.mean(gaps, axis=0)
    assert ours < 0.7 * lucky


@pytest.mark.parametrize("method", ["random", "bohb"])
@pytest.mark.parametrize("shape", [lambda x: x, np.sqrt, lambda x: abs(x - 0.2), lambda x: np.floor(20 * x)])
def test_without_noise_best_is_the_lowest(method, shape):
    for seed in range(3):
        settings = {"space": plane(), "method": method, "budgets": [1], "trials": 40, "seed": seed}
        study = nago.search(task=lambda *trial: shape(bowl(*trial)["error"]), **settings)
        assert study.best().metrics["error"] == min(trial.metrics["error"] for trial in study.trials)


def test_one_lucky_sample_does_not_beat_a_steady_mean():
    results = {"steady": [0.20, 0.21, 0.22], "lucky": [0.10, 0.4, 0.4], "poor": [0.5, 0.4, 0.6]}
    space, starts = CS.ConfigurationSpace({"kind": list(results)}), [{"kind": kind} for kind in results]
    settings = {"space": space, "start_from": starts, "repeats": 3, "trials": 9, "method": "random"}
    assert nago.search(task=lambda c, *_: results[c["kind"]].pop(), **settings).best().config == {"kind": "steady"}


def test_a_search_starts_from_given_configs_and_from_an_earlier_study():
    first = nago.search(space=plane(), task=bowl, start_from=["x=0.3,y=0.6", {"x": 1}], trials=13, output="first")
    assert (first.trials[0].config, first.trials[1].config["x"]) == ({"x": 0.3, "y": 0.6}, 1)
    assert [trial.source for trial in first.trials[:3]] == ["given", "given", "random"]
    wider = {"space": CS.ConfigurationSpace({"x": (0.0, 1.0), "y": (0.0, 1.0), "z": (1, 3)}), "task": bowl}
    second = nago.search(start_from="first", trials=1, output="second", **wider)
    assert second.trials[0].config.items() > {"x": 0.3, "y": 0.6}.items()
    nago.search(space=plane(), task=bowl, start_from=["x=0.3,y=0.6", {"x": 1}], trials=40, output="first")
    assert len(nago.search(start_from="first", trials=2, output="second", **wider).trials) == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CSV.encode()),
        ("t.csv", CSV.replace("\n", "\r\n").replace(",", ", ").encode("utf-8-sig") + b"\r\n,,,,\r\n"),
        ("t.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
    ],
    ids=["clean", "spreadsheet", "compressed"],
)
def test_a_table_is_searched_however_it_was_saved(name, content):
    Path(name).write_bytes(content)
    table = nago.Table(name, ["op"], ["depth"], epochs="epochs")
    best = nago.search(task=table, method="random", budgets=[1, 2], trials=30, engine="simulated").best()
    assert (best.config, best.metrics["error"], best.cost) == ({"op": "conv", "depth": 1}, pytest.approx(0.7), 2)


@pytest.mark.parametrize("method", ["bohb", "bo", "evolution", "hpbandster"])
def test_a_table_with_gaps_is_asked_only_for_its_rows_and_the_seed_picks_a_sample(method):
    rows = [("ws", 2, 0.1), ("ws", 4, 0.2), ("er", "", 0.3), ("ba", 3, 0.4)]
    Path("t.csv").write_text("family,k,error\n" + "".join(f"{a},{b},{c + n}\n" for a, b, c in rows for n in (0, 1)))
    table = nago.Table("t.csv", "family", "k")
    trials = nago.search(task=table, method=method, budgets=[1], trials=16).trials
    assert all(trial.config in table.configs() and trial.state == "done" for trial in trials)
    assert {trial.metrics["error"] > 1 for trial in trials} == {False, True}


@pytest.mark.parametrize(
    ("text", "options", "named"),
    [
        (CSV.replace(",", " "), {}, "commas"),
        (CSV.replace("op,", "error,", 1), {}, "two columns"),
        (CSV.replace("depth", "dept"), {}, "'dept'"),
        (CSV.replace("conv,4", "conv,deep"), {}, "deep"),
        ("op,depth,epochs,error\nconv,,1,0.5\nconv,,2,0.4\n", {}, "depth .* is empty"),
        (CSV + "a,1,1,1,1,1\n", {}, "line 14"),
        (CSV, {"metrics": lambda row, budget: row["eror"]}, "'error'"),
        (CSV.partition("none,1,2")[0], {}, "epochs 2"),
        ("", {}, "CSV"),
    ],
    ids=range(9),
)
def test_a_bad_table_is_refused_with_the_cause(text, options, named):
    Path("t.csv").write_text(text)
    with pytest.raises(nago.ConfigError, match=named):
        nago.search(task=nago.Table("t.csv", "op", "depth", epochs="epochs", **options), budgets=[1, 2])


def test_simulated_workers_run_side_by_side_and_the_clock_ends_the_search():
    settings = {"space": plane(), "task": lambda *_: {"error": 0, "train_seconds": 600}, "engine": "simulated"}
    study = nago.search(parallel=8, max_hours=1, output="s", **settings)
    assert (study.elapsed, len(study.trials)) == (3600, 48)
    assert [trial.finished for trial in study.trials[:16]] == [600] * 8 + [1200] * 8
    assert nago.search(parallel=2, trials=50, max_hours="none", output="s", **settings).elapsed == study.elapsed + 600


def test_a_trial_beyond_a_limit_that_came_later_is_no_longer_the_best():
    sizes = {"known": lambda config: {"size": config["x"]}, "task": lambda config, *_: -config["x"]}
    settings = {"space": plane(), "method": "random", "budgets": [1], "trials": 12, "output": "s"} | sizes
    values = [trial.config["x"] for trial in nago.search(**settings).trials]
    limit = statistics.median(values)
    assert nago.search(limits={"size": limit}, **settings).best().config["x"] == max(x for x in values if x <= limit)


def test_the_samples_of_a_study_start_at_the_seed():
    study = nago.search(space="hnag-small", task=lambda *_: 0.5, budgets=[1], trials=1)
    assert [arch.origin["seed"] for arch in study.sample(2, seed=5)] == [5, 6]
