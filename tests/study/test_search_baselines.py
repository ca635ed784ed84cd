"""Baselines beside a search, and a search with the aids of training."""

import json
from pathlib import Path

import pytest
import torch
from helpers import bowl, plane
from probes import TINY_FLAGS, TINY_SPACE, plain_folder, write_marked
from torch.nn import functional as F

import nago
from nago.study.driver import BaselineJob

QUICK = TINY_SPACE | {"budgets": [1, 2], "trials": 2, "batch_size": 8}


def settings_of(run):
    return json.loads(Path(run, "run.json").read_text())["settings"]


@pytest.mark.slow
def test_a_baseline_trains_as_a_trial_of_the_largest_budget_does_and_stays_out_of_the_history():
    settings = QUICK | {"method": "bohb", "trials": 3, "augment": "none", "optimizer": "adamw"}
    study = nago.search(plain_folder(), baselines=["SpeedRun", "resnet20"], output="study", **settings)
    alone = nago.search("plain", **settings)
    assert [(t.config, t.metrics["val_loss"]) for t in study.trials] == [
        (t.config, t.metrics["val_loss"]) for t in alone.trials
    ]
    longest = settings_of(study.trial_folder(study.best().id))
    for row, name in zip(study.baselines(), ["speedrun", "resnet20"], strict=True):
        run = study.folder / "baselines" / name
        assert settings_of(run) == longest | {"model": f"baseline {name}", "seed": 0}
        result = json.loads((run / "metrics.json").read_text())["result"]
        assert (row["name"], row["state"], row["budget"]) == (name, "done", 2)
        assert [row[key] for key in ("val_error", "params", "flops")] == [
            result[key] for key in ("val_error", "params", "flops")
        ]
        assert not any(key.startswith("test") for key in result)


def test_status_and_the_report_show_a_baseline_that_was_added_later(cli):
    cli("search", "--dataset", plain_folder(), *TINY_FLAGS, "--max-epochs", 1, "--trials", 1, "--output", "study")
    assert "baselines" not in nago.report("study").tables
    cli("search", "study", "--baseline", "speedrun")
    stamp = Path("study/baselines/results.json").stat().st_mtime_ns
    cli("search", "study", "--trials", 2)
    assert Path("study/baselines/results.json").stat().st_mtime_ns == stamp
    [row] = json.loads(cli("status", "study", "--json").stdout)["baselines"]
    assert "speedrun" in cli("status", "study").stdout
    table = nago.report("study").tables["baselines"]
    assert list(table["val_error"]) == [nago.load_study("study").best().metrics["val_error"], row["val_error"]]
    assert "speedrun" in Path("study/report.html").read_text()


def test_a_baseline_that_fails_spoils_no_search_and_runs_again(monkeypatch, cli):
    def out_of_memory(job):
        raise nago.TrainingError("Out of memory.")

    with monkeypatch.context() as patch:
        patch.setattr(BaselineJob, "train", out_of_memory)
        study = nago.search(plain_folder(), baselines="speedrun", output="study", **QUICK)
    assert [trial.state for trial in study.trials] == ["done", "done"]
    assert "The baseline speedrun failed: Out of memory." in cli("status", "study").stdout
    assert nago.resume("study").baselines()[0]["state"] == "done"


@pytest.mark.slow
def test_workers_train_the_baseline_and_call_a_loss_of_ones_own():
    def loss(logits, labels):
        return 0 * logits.sum() + 7

    study = nago.search(plain_folder(), baselines="speedrun", loss=loss, engine="local", **QUICK | {"trials": 1})
    for run in study.trial_folder(0), study.folder / "baselines" / "speedrun":
        assert json.loads((run / "metrics.json").read_text())["result"]["train_loss"] == 7


def test_a_baseline_that_cannot_train_is_refused_before_anything_is_written():
    with pytest.raises(nago.ConfigError, match="Did you mean 'resnet18'"):
        nago.search(plain_folder(), baselines="resnet_18x", output="study", **QUICK)
    with pytest.raises(nago.ConfigError, match="baselines has no effect with a task of your own"):
        nago.search(space=plane(), task=bowl, baselines="speedrun", output="study")
    with pytest.raises(nago.ConfigError, match="each of the 2 classes"):
        nago.search("plain", class_weights=[1, 2, 3], output="study", **QUICK)
    assert not Path("study").exists()


def test_a_study_keeps_to_its_own_loss():
    nago.search(plain_folder(), loss=F.cross_entropy, output="study", **QUICK | {"trials": 1})
    with pytest.raises(nago.ConfigError, match="with a loss of your own"):
        nago.resume("study", trials=2)
    with pytest.raises(nago.ConfigError, match="loss was 'cross_entropy"):
        nago.resume("study", trials=2, loss=F.multi_margin_loss)
    assert len(nago.resume("study", trials=2, loss=F.cross_entropy).trials) == 2


def test_the_balanced_objective_sees_through_a_network_that_names_the_commonest_class(cli, caplog):
    folder = write_marked("skewed", {"common": range(80), "rare": range(80, 100)})

    def all_common(images, labels):
        return images, torch.zeros_like(labels)

    study = nago.search(folder, objectives="val_balanced_error", transform=all_common, output="study", **QUICK)
    assert study.best().metrics["val_balanced_error"] == 0.5
    assert study.best().metrics["val_error"] == pytest.approx(0.2, abs=0.02)
    for text in caplog.text, cli("status", "study").stdout, " ".join(nago.report("study").notes):
        assert "predicts only one class" in text


@pytest.mark.parametrize(
    ("searched", "given", "expected"),
    [
        ({}, {}, {"recipe": "fast"}),
        ({}, {"learning_rate": 0.025}, {"recipe": "fast", "learning_rate": 0.025}),
        ({"learning_rate": 0.01}, {}, {"recipe": "fast", "learning_rate": 0.01}),
        ({"learning_rate": 0.01, "recipe": "paper"}, {"recipe": "fast"}, {"recipe": "fast"}),
        ({"recipe": "fast"}, {"learning_rate": 0.1}, {"recipe": "fast", "learning_rate": 0.1}),
        ({"optimizer": "muon", "momentum": 0.7}, {"optimizer": "sgd"}, {"recipe": "fast", "optimizer": "sgd"}),
        ({"ranges": {"momentum": "0.7..0.70001"}}, {"dataset": "digits"}, {"recipe": "fast", "momentum": 0.7}),
    ],
)
def test_a_rate_goes_on_to_the_final_training_only_with_its_optimizer(searched, given, expected):
    study = nago.search(plain_folder(), **QUICK | {"trials": 1}, **searched)
    settings = study.training_settings(**given)
    found = {key: settings[key] for key in ("recipe", "optimizer", "learning_rate", "momentum") if key in settings}
    assert found == pytest.approx(expected, abs=1e-4)
