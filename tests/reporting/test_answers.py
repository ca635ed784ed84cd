"""What a report on a study says first, and how it spells its figures."""

import html
import json
import re
import statistics
from dataclasses import replace
from pathlib import Path

import ConfigSpace as CS
import numpy as np
import pytest
from helpers import SMALL_SEARCH, plane, rewrite_journal
from scipy import stats
from test_values import plots

import nago
from nago.reporting import units
from nago.study import statistics as study_statistics
from nago.study.statistics import Gap, Noise
from nago.targets import CLASSES


def findings(report):
    return dict(report.tables["answer"][["question", "answer"]].values)


def told(errors, method="random", budgets=(1,)):
    with nago.create_study(space=plane(), method=method, budgets=budgets, output="s") as study:
        for error in errors:
            study.tell(study.ask(), error)
    return study


RANDOM = [0.5, 0.52, 0.48, 0.55, 0.47, 0.51]


@pytest.mark.parametrize(("error", "verdict"), [(0.1, "is ahead of the mean of 6"), (0.6, "is one of")])
def test_the_winner_is_set_against_the_random_configs_alone(error, verdict):
    told([*RANDOM, error, 0.9])
    rewrite_journal("s", lambda trial: replace(trial, source="model") if trial.id >= 6 else trial)
    found = findings(nago.report("s"))
    assert verdict in found["In short"]
    mean, deviation = statistics.mean(RANDOM), statistics.stdev(RANDOM)
    assert (
        f"reach {mean:.4g} on average, with a standard deviation of {deviation:.4g}" in found["Against random samples"]
    )
    assert ("found nothing better" in found["Against random samples"]) == (error > 0.5)
    assert "the luck of a trial is not measured" in found["How sure it is"]


def test_trials_from_a_parents_weights_are_no_random_samples_and_no_short_trials():
    told([*RANDOM, *[0.01] * 20], "hyperband", [1, 2])

    def heir(trial):
        if trial.id < 6:
            return replace(trial, source="random", budget=2, config={"x": trial.id / 10, "y": 0.0})
        source = "control" if trial.id % 2 else "inherited"
        return replace(trial, source=source, budget=1, config={"x": trial.id % 10 / 10, "y": 0.0})

    rewrite_journal("s", heir)
    report = nago.report("s")
    assert "has error 0.47" in findings(report)["In short"]
    assert "6 random configs" in findings(report)["Against random samples"]
    assert any("leaves out 20 trials that began with a parent's weights" in note for note in report.notes)
    assert any("results at both the budgets 1 and 2, and s has 0" in note for note in report.notes)
    assert 0.01 not in [y for plot in plots(report, "progress") for trace in plot["data"] for y in trace["y"]]


def test_intervals_agree_with_scipys():
    wilson = stats.binomtest(7, 50).proportion_ci(method="wilson")
    assert study_statistics.interval("val_error", 0.14, 50, CLASSES) == pytest.approx(tuple(wilson))
    a, b = np.random.default_rng(0).normal(size=(2, 6))
    low, high = stats.ttest_1samp(a, 0).confidence_interval()
    assert Noise(0, stats.sem(a), 5).margin() == pytest.approx((high - low) / 2)
    low, high = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert (Noise(0, stats.sem(a), 5) + Noise(0, stats.sem(b), 5)).margin() >= (high - low) / 2


def test_the_luckiest_of_many_equal_networks_is_rarely_said_to_beat_another():
    errors = np.random.default_rng(0).binomial(500, 0.2, (400, 31)) / 500

    def is_claimed(baseline, others, picked_from):
        first, second = (
            Noise(study_statistics.sampling_error("val_error", x, 500, CLASSES)) for x in (baseline, min(others))
        )
        return Gap(baseline - min(others), first + second, picked_from).outcome == "better"

    assert np.mean([is_claimed(row[0], row[1:], 30) for row in errors]) < 0.03
    assert np.mean([is_claimed(row[0], row[1:], 1) for row in errors]) > 0.15
    assert np.mean([is_claimed(row[0] + 0.15, row[1:], 30) for row in errors]) > 0.95


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = {"objectives": ["val_error", "memory", "latency"], "method": "random", "compile": False}
    study = nago.search(
        budgets=[1], trials=2, baselines=["speedrun"], output=tmp_path_factory.mktemp("s"), **SMALL_SEARCH | settings
    )
    return study, nago.report(study)


def test_a_trained_study_opens_with_its_figures(trained):
    study, report = trained
    best, [baseline] = study.best().metrics, study.baselines()
    found = findings(report)
    assert f"reaches {best['val_error']:.2%} validation error" in found["In short"]
    assert f"speedrun reaches {baseline['val_error']:.2%}" in found["Against baselines"]
    low, high = stats.binomtest(round(50 * best["val_error"]), 50).proportion_ci(method="wilson")
    assert f"{low:.2%} to {high:.2%}" in found["How sure it is"]
    text = report.files[0].read_text()
    assert text.index("What was found") < text.index("<nav>") < text.index("Pareto front</h2>")


def test_each_figure_in_a_table_has_one_spelling_and_a_unit(trained):
    study, report = trained
    best = study.best().metrics
    text = html.unescape(report.files[0].read_text().partition("<script>")[0])
    assert "FLOPs count two for each multiply-add" in text
    cells = dict(re.findall(r'data-label="([^"]*)">([^<]*)', text.partition('id="winner"')[2].partition("</tr>\n")[0]))
    assert cells["validation error"] == f"{best['val_error']:.2%}"
    assert (cells["mean memory"], cells["latency"]) == (f"{best['memory']:.4g} MiB", f"{best['latency']:.4g} ms")


def test_plots_spell_their_figures_as_the_tables_do(trained):
    study, report = trained
    axes = {plot["layout"][axis]["title"]["text"] for plot in plots(report, "front") for axis in ("xaxis", "yaxis")}
    assert axes == {"validation error", "memory (MiB)", "latency (ms)"}
    assert f"validation error: {study.best().metrics['val_error']:.2%}" in json.dumps(plots(report, "front"))
    assert plots(report, "progress")[1]["layout"]["xaxis"]["title"]["text"] == "time of all trials so far (s)"


@pytest.mark.parametrize(
    ("found", "text"),
    [(units.count(999_990), "1M"), (units.count(36_754_000), "36.75M"), (units.duration(9000), "2.5 h")],
)
def test_large_figures_are_short(found, text):
    assert found == text


def test_studies_with_different_costs_share_each_plot_and_the_page_says_how_they_differ():
    settings = {"space": "hnag-small", "task": lambda config, *_: config["top_p"], "method": "random", "trials": 3}
    for cost, budget in ("flops", 1), ("params", 2):
        nago.search(objectives=["error", cost], budgets=[budget], output=cost, **settings)
    report = nago.report(["flops", "params"])
    shown = plots(report, "front")
    assert [plot["layout"]["xaxis"]["title"]["text"] for plot in shown] == ["mean FLOPs", "mean parameters"]
    assert all({trace["name"] for trace in plot["data"]} == {"flops", "params"} for plot in shown)
    assert (
        "These studies differ in their largest budget (flops: a budget of 1, params: a budget of 2), so"
        in report.notes[0]
    )


@pytest.mark.parametrize(
    ("fails", "shared"),
    [
        (lambda config: config["act"] == "tanh", r"act=tanh \(in 0 of"),
        (lambda config: config["x"] > 0.6, r"x of 0.6\d* or"),
    ],
)
def test_failures_show_their_configs_and_what_those_share(fails, shared):
    space = CS.ConfigurationSpace({"x": (0.0, 1.0), "act": ["relu", "tanh", "silu"]})
    settings = {"method": "random", "budgets": [1], "trials": 24, "output": "s"}
    study = nago.search(space=space, task=lambda config, *_: 1 / (not fails(config)), **settings)
    [row] = nago.report(study).tables["failures"].to_dict("records")
    assert re.match(shared, row["in common"])
    last = [trial for trial in study.trials if trial.state == "failed"][-1]
    assert f"trial {last.id}: act={last.config['act']} x={last.config['x']:.4g}" in Path("s/report.html").read_text()


def visible_text(report):
    """With the words of its plots."""
    return html.unescape(report.files[0].read_text().partition("<body>")[2].partition("<script>")[0])


def test_the_page_and_the_status_of_a_function_say_no_word_of_training(cli):
    for name in "st":
        nago.search(space=plane(), task=lambda config, budget, seed: config["x"], trials=30, output=name)
    assert not re.findall(
        r".{20}(?:epoch|train).{20}", visible_text(nago.report(["s", "t"])) + cli("status", "s").stdout
    )


def test_many_failures_open_the_page_with_the_choice_and_the_bound_that_they_share():
    space = CS.ConfigurationSpace({"optimizer": ["sgd", "adam"], "rate": (0.0, 1.0), "other": (0.0, 1.0)})

    def task(config, budget, seed):
        return np.nan if config["optimizer"] == "sgd" and config["rate"] > 0.5 else config["other"]

    study = nago.search(space=space, task=task, method="random", trials=60, output="s")
    failed = [trial.config["rate"] for trial in study.trials if trial.state == "failed"]
    found = findings(nago.report(study))
    assert f"Of its trials, {len(failed) / 60:.0%} failed." in found["In short"]
    assert list(found)[1] == "What failed"
    assert f"optimizer=sgd and rate of {min(failed):.4g} or more (in 0 of" in found["What failed"]


@pytest.mark.parametrize(
    ("cells", "named"), [([1, 1, 1, 1], 0), ([3, 1, 1, 1], 1), ([2, 2, 1, 1], 2), ([0, 0, 0, 0], 0), ([1, 1, 0, 0], 2)]
)
def test_no_confusion_is_called_the_commonest_over_one_that_ties_with_it(cells, named):
    matrix = [[9, *cells[:2]], [cells[2], 9, 0], [cells[3], 0, 9]]
    assert len(units.confusions("abc", matrix, most=3)) == named
    assert len(units.confusions("abc", matrix, most=1)) == (named == 1)


@pytest.mark.parametrize(("budget", "words"), [(1, "the winner of first leads"), (2, "cannot be ranked")])
def test_two_studies_are_ranked_or_said_not_to_be_and_keep_their_names_and_colours(budget, words):
    for name, shift, own in ("first", 0, 1), ("second", 0.2, budget):
        with nago.create_study(space=plane(), method="bohb", budgets=[own], output=name) as study:
            for error in RANDOM:
                study.tell(study.ask(), error + shift)
    report = nago.report(["first", "second"])
    assert words in report.tables["answer"].answer[0]
    colours = {"first": set(), "second": set()}
    for figure in re.findall(r'data-figure="([^"]*)"', report.files[0].read_text()):
        for trace in (one for one in json.loads(html.unescape(figure))["data"] if "text" in one):
            [name] = {re.match(r"first|second", text)[0] for text in trace["text"]}
            colours[name] |= {trace["marker"]["color"]} - {"#6b6b6b"}
    assert [len(own) for own in colours.values()] == [1, 1] and colours["first"] != colours["second"]


@pytest.mark.slow
def test_a_front_has_the_trained_networks_that_no_other_beats_at_their_own_costs():
    settings = SMALL_SEARCH | {"objectives": ["val_error", "flops"], "method": "random", "compile": False}
    study = nago.search(budgets=[1], trials=6, output="s", **settings)
    points = {
        one.id: (one.metrics["val_error"], nago.count_costs(study.architecture(one.id)).flops) for one in study.trials
    }
    beaten = {id for id, a in points.items() for b in points.values() if b != a and b[0] <= a[0] and b[1] <= a[1]}
    assert any(flops != study.trial(id).metrics["flops"] for id, (_, flops) in points.items())
    front = nago.report(study).tables["front"]
    assert dict(zip(front.trial, front.flops, strict=True)) == {id: points[id][1] for id in points.keys() - beaten}
