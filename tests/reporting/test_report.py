import csv
import json
import shlex
import shutil
from pathlib import Path

import ConfigSpace as CS
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, SMALL_SEARCH, bowl, image_folder, plane
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

import nago
from nago.reporting.parts import Plot, Series
from nago.study import statistics

MARKUP = '<img src=x onerror="window.hit=1"><b>$\\x$ &lt;'
FORMULA = "=HYPERLINK(1)"


def noisy(config, budget, seed):
    """Only x matters. Samples of one config have a deviation of 0.02."""
    if config["y"] > 0.9:
        raise MemoryError(f"</script>{MARKUP}")
    return {"error": config["x"] + np.random.default_rng(seed).normal(0, 0.02), "size": 1 - config["x"], "n": FORMULA}


def searched(output="s", **settings):
    space = CS.ConfigurationSpace({"x": (0.0, 1.0), "y": (0.0, 1.0), "kind": [MARKUP, "b"]})
    defaults = {"method": "hyperband", "budgets": [1, 2], "repeats": 2, "trials": 160}
    return nago.search(space=space, task=noisy, output=output, **defaults | settings)


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    study = searched(tmp_path_factory.mktemp("s"))
    return study, nago.report(study).tables


def test_a_report_finds_the_winner_and_the_noise_that_were_put_into_the_task(reported):
    study, tables = reported
    assert tables["winner"].trial.tolist() == [study.best().id]
    assert tables["budgets"].correlation.item() > 0.9
    assert tables["spread"]["sd within"].item() == pytest.approx(0.02, rel=0.3)
    assert tables["spread"]["sd between"].item() == pytest.approx(12**-0.5, rel=0.3)  # That of a uniform x.


def test_a_report_finds_the_one_setting_that_matters(reported):
    _, tables = reported
    first, *others = tables["settings"].itertuples()
    assert first.setting == "x" and all(abs(other.importance) < 0.05 for other in others)
    assert tables["distribution"]["median"].item() == pytest.approx(0.5, abs=0.2)


def test_a_report_lists_every_trial_and_the_causes_of_failures(reported):
    study, tables = reported
    failed = [trial for trial in study.trials if trial.state == "failed"]
    assert tables["failures"][["cause", "count"]].values.tolist() == [["out of memory", len(failed)]]
    assert tables["trials"].id.tolist() == list(range(160))
    assert tables["trials"]["config.x"].tolist() == [trial.config["x"] for trial in study.trials]


@pytest.mark.parametrize("ended", [0, 1, 3])
def test_a_running_study_says_what_it_cannot_tell_yet(ended):
    with nago.create_study(space=plane(), budgets=[1, 2], output="s") as study:
        for trial in [study.ask() for _ in range(ended + 1)][:ended]:
            study.tell(trial, bowl(trial.config, 1, 0))
        written = nago.report("s", formats="csv,hpbandster")
    assert sum(note.startswith("Too few trials to tell") for note in written.notes) == 3 + bool(ended)
    assert written.tables["studies"][["state", "done", "running"]].values.tolist() == [["running", ended, 1]]
    assert not {"budgets", "spread", "settings", "distribution"} & written.tables.keys()


def test_noise_and_ties_are_not_sold_as_findings():
    for name, task in ("noise", lambda c, b, seed: np.random.default_rng(seed).random()), ("ties", lambda c, b, s: 1):
        study = nago.search(space=plane(), task=task, method="hyperband", budgets=[1, 2], trials=60, output=name)
        assert "settings" not in nago.report(study).tables
    nago.create_study(space=plane(), output="empty").close()
    written = nago.report(["noise", "ties", "empty", "ties/"])
    assert written.files == [Path("report.html")] and len(written.tables["studies"]) == 3
    assert "ties has no ranks, since results at budget 1 or 2 all tie." in written.notes


def test_a_plot_counts_the_results_that_it_leaves_out():
    cloud = Series("s", range(10), [0.11, 0.12, 0.9, 0.1, 0.13, 0.12, 0.14, 0.11, 0.1, 0.8], "cloud")
    plot = Plot("x", "y", [cloud], zoomed=True)
    assert plot.y_range[0] < 0.1 < 0.14 < plot.y_range[1] < 0.3 and plot.aside == "Results above the top: 2"
    on_the_front = Plot("x", "y", [cloud, Series("s", [2], [0.9])], zoomed=True)
    assert (on_the_front.y_range, on_the_front.aside) == (None, "")


def test_intervals_hold_the_truth_about_19_times_in_20():
    rng, truth = np.random.default_rng(0), 6 / np.pi * np.arcsin(0.8 / 2)  # Spearman's, for a normal r of 0.8.
    pairs = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], (300, 20))
    ranks = [statistics.rank_correlation(*sample.T) for sample in pairs]
    shares = [
        statistics.variance_components([rng.normal(mean, 1, 2 + i % 3) for i, mean in enumerate(m)])
        for m in pairs[..., 0]
    ]
    assert 0.92 < np.mean([found.low < truth < found.high for found in ranks]) < 0.99
    assert 0.92 < np.mean([found.share.low < 0.5 < found.share.high for found in shares]) < 0.99


@given(st.lists(st.lists(st.integers(0, 9), min_size=3, max_size=3, unique=True), min_size=2, max_size=6))
def test_the_share_between_configs_follows_from_the_f_statistic(groups):
    f, share = stats.f_oneway(*groups).statistic, statistics.variance_components(groups).share
    assert share.estimate == pytest.approx(max(0, (f - 1) / (f + 2)), abs=1e-9)
    assert 0 <= share.low <= share.estimate <= share.high <= 1


def test_figures_and_tables_keep_text_as_text(cli):
    study = searched("=s", method="random", objectives=["error", "size"], directions="min,min", trials=24)
    listed = json.loads(cli("report", "=s", "--format", "csv,PDF", "--format", "png", "--json").stdout)["files"]
    assert sorted(map(Path, listed)) == sorted([*Path("=s").glob("report.html"), *Path("=s/report").iterdir()])
    assert Path("=s/report/front-1.pdf").read_bytes().startswith(b"%PDF")
    assert np.asarray(Image.open("=s/report/progress-1.png")).std() > 5
    rows = list(csv.DictReader(Path("=s/report/trials.csv").read_text("utf-8-sig").splitlines()))
    assert {(row["study"], row["metrics.n"]) for row in rows if row["state"] == "done"} == {("'=s", f"'{FORMULA}")}
    assert [int(row["seed"]) for row in rows] == [trial.seed for trial in study.trials]
    assert pd.read_csv("=s/report/front.csv").trial.tolist() == [trial.id for trial in study.pareto_front()]


def test_a_report_runs_no_plugin_and_its_commands_give_each_points_networks(cli):
    shutil.copy(ROOT / "examples/fading.py", "fading.py")
    settings = {"space": "hnag-small", "bottom": "fading", "plugins": ["fading.py"], "budgets": [1], "trials": 3}
    study = nago.search(task=lambda config, budget, seed: config["top_p"], output="it's", **settings)
    [plugin] = Path("it's/plugins").glob("*.py")
    code = plugin.read_text()
    plugin.write_text("raise SystemExit")
    front = nago.report("it's").tables["front"]
    plugin.write_text(code)
    for row in front.itertuples():
        cli(*shlex.split(row.command)[1:], "--output", f"{row.trial}.json")
        assert nago.Architecture.load(f"{row.trial}.json") == study.generator(row.trial).sample(0)
        assert "bottom fading:n=" in row.generator


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["nowhere"], "not a study"), (["s", "--format", "svg"], "format 'svg'"), (["s", "--output", "s"], ".html")],
)
def test_bad_requests_name_their_cause(cli, words, cause):
    searched(trials=1)
    assert cause in cli("report", *words, status=2).stderr


@pytest.mark.chromium
@pytest.mark.slow
def test_the_page_renders_offline_and_keeps_markup_as_text():
    from playwright.sync_api import sync_playwright

    image_folder(Path("images"))
    Path("images/red").rename(Path("images") / MARKUP)
    small = SMALL_SEARCH | {"train_size": 10, "val_size": 4, "max_epochs": 2, "trials": 4, "compile": False}
    [page_file] = nago.report([nago.search("images", output="trained", **small), searched(MARKUP)]).files
    with sync_playwright() as playwright:
        page, requests, errors = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(url := page_file.resolve().as_uri())
        for section in "progress", "front", "budgets", "spread", "settings", "distribution", "curves":
            plots = page.locator(f"#{section} .plot").all()
            assert plots and all(plot.locator(".trace path").count() for plot in plots), section
        assert page.locator("#winner img").evaluate("image => image.naturalWidth") > 100
        for place in "h1", "#studies td:last-child", "#failures td.code", "#budgets figcaption", ".legendtext":
            assert any(MARKUP in text for text in page.locator(place).all_text_contents()), place
        assert page.locator("b, img[src=x], tspan[style*=bold]").count() == 0
        assert page.evaluate("window.hit") is None
    assert (requests, errors) == ([url], [])
