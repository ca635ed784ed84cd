import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import bowl, plane

import nago

hpbandster = pytest.importorskip("hpbandster.core.result")


def logged(budgets=(100 / 3, 100.0)):
    """Logs by HpBandSter's own logger: a promoted config, a crashed one, a diverged one, and one that never ran."""
    logger = hpbandster.json_result_logger("logs")
    for index in range(4):
        logger.new_config((0, 0, index), {"a": index / 10 + 0.1, "y": 0.5}, {"model_based_pick": index == 1})
    runs = [
        (0, budgets[0], {"loss": 0.4, "info": {"accuracy": 0.6}}, None),
        (1, budgets[0], None, "Traceback (most recent call last):\n  ...\nKeyError: 'x'\n"),
        (2, budgets[0], {"loss": float("nan"), "info": "text"}, None),
        (0, budgets[1], {"loss": 0.3, "info": [1, 2]}, None),
    ]
    for at, (index, budget, result, exception) in enumerate(runs):
        times = {"submitted": 10.0 * at, "started": 10.0 * at + 1, "finished": 10.0 * at + 6}
        job = {"id": (0, 0, index), "kwargs": {"budget": budget}, "timestamps": times}
        logger(SimpleNamespace(**job, result=result, exception=exception))


@pytest.mark.parametrize("repeats", [1, 2])
def test_hpbandster_reads_every_ended_trial_and_so_do_we(repeats):
    def task(config, budget, seed):
        return bowl(config, budget, seed) if config["x"] < 0.8 else 1 / 0

    study = nago.search(space=plane(), task=task, budgets=[1, 3], trials=30, repeats=repeats, output="s")
    nago.report(study, formats="hpbandster")
    theirs = hpbandster.logged_results_to_HBS_result("s/report/hpbandster")
    configs = theirs.get_id2config_mapping()
    ours = [(trial.config, trial.budget, trial.metrics.get("error")) for trial in study.trials]
    runs = sorted(theirs.get_all_runs(), key=lambda run: run.time_stamps["finished"])
    assert [(configs[run.config_id]["config"], run.budget, run.loss) for run in runs] == ours
    assert configs[theirs.get_incumbent_id()]["config"] == study.best().config
    assert any(len(theirs.get_runs_by_id(id)) == 2 for id in configs) and None in [run.loss for run in runs]
    again = nago.import_hpbandster("s/report/hpbandster", "again")
    assert [(trial.config, trial.budget, trial.metrics.get("loss")) for trial in again.trials] == ours


@pytest.mark.parametrize(
    "saved", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"), lambda text: text + "[[0, 0"]
)
def test_old_logs_can_be_viewed_and_started_from(cli, saved):
    logged()
    for path in Path("logs").iterdir():
        path.write_bytes(saved(path.read_text()).encode())
    for _ in range(2):
        status = json.loads(cli("import-hpbandster", "logs", "--rename", "a=x", "--output", "old", "--json").stdout)
    assert [(t["state"], t["budget"], t["source"], t["cost"]) for t in status["trials"]] == [
        *(("done", 33, "random", 5), ("failed", 33, "model", 5)),
        *(("failed", 33, "random", 5), ("done", 100, "promotion", 5)),
    ]
    assert status["trials"][0]["metrics"] == {"accuracy": 0.6, "loss": 0.4}
    assert nago.report("old").tables["failures"].cause.tolist() == ["KeyError", "diverged"]
    study = nago.search(space=plane(), task=bowl, start_from="old", trials=1, output="new")
    assert study.trials[0].config == {"x": 0.1, "y": 0.5}


def test_budgets_that_are_no_epochs_need_a_scale():
    logged(budgets=(1 / 9, 1 / 3))
    with pytest.raises(nago.ConfigError, match=r"line 1, .* rounds to 0.*--budget-scale"):
        nago.import_hpbandster("logs", "old")
    assert nago.import_hpbandster("logs", "old", budget_scale=9).budgets == [1, 3]


@pytest.mark.parametrize(
    ("file", "line", "cause"),
    [
        ("results", "nonsense", "line 5, is not one JSON value"),
        ("results", "[1, 2]", "line 5, is damaged"),
        ("results", "[[9, 9, 9], 1, {}, null, null]", "which configs.json lacks"),
        ("results", "[[0, 0, 3], 33.1, {}, null, null]", "as another one does"),
        ("configs", '[[0, 0, 0], {"a": 1}]', "a second config"),
        ("configs", '[[0, 0, 7], {"a": NaN}]', "line 5, is damaged"),
    ],
)
def test_damaged_logs_are_refused_by_line(file, line, cause):
    logged()
    with open(f"logs/{file}.json", "a") as log:
        print(line, file=log)
    with pytest.raises(nago.ConfigError, match=cause):
        nago.import_hpbandster("logs", "old")
    assert not Path("old").exists()


def test_an_import_overwrites_nothing():
    logged()
    nago.search(space=plane(), task=bowl, trials=1, output="s")
    nago.import_hpbandster("logs", "old")
    for output, options, cause in [
        ("s", {}, "a study already"),
        ("logs", {}, "other files"),
        ("old", {"rename": "a=x"}, "other settings"),
        ("new", {"rename": "b=x"}, "No config has the key 'b'"),
        ("new", {"rename": "a=y"}, "one name"),
    ]:
        with pytest.raises(nago.ConfigError, match=cause):
            nago.import_hpbandster("logs", output, **options)
