"""Several labels and numbers as targets."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn

import nago
from nago.targets import named
from nago.targets.labels import LabelScores
from nago.targets.numbers import NumberScores

SMALL = ["--space=hnag-plus-small", "--max-params=12k", "--budgets=2", "--trials=2", "--no-compile"]
ARCH = nago.PlusGenerator(max_params=12_000, head="average").sample(0, (8, 12), 3, 3)


def arrays(target, count=300):
    """Each channel's brightness gives one output. The numbers lie far from 0, each in a unit of its own."""
    rng = np.random.default_rng(0)
    levels = rng.random((count, 3))
    x = (200 * levels[:, None, None] + rng.integers(50, size=(count, 8, 12, 3))).astype(np.uint8)
    y = levels > 0.6 if target == "labels" else 5000 + levels * [1000, 1, -30]
    return {"x_train": x[60:], "y_train": y[60:], "x_test": x[:60], "y_test": y[:60]}


def outputs_of(model, x):
    with torch.no_grad():
        return model(torch.tensor((x / 255 - model.mean) / model.std).float().permute(0, 3, 1, 2)).numpy()


@given(st.integers(0, 999), st.integers(1, 4))
def test_the_figures_are_those_of_scikit_learn(seed, outputs):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(40, outputs))
    found = (truth + rng.normal(size=truth.shape)).round()  # With ties.
    numbers = NumberScores(truth, found, [1] * outputs).summary()
    assert numbers["rmse"] == pytest.approx(metrics.mean_squared_error(truth, found) ** 0.5)
    assert numbers["mae"] == pytest.approx(metrics.mean_absolute_error(truth, found))
    assert numbers["r2"] == pytest.approx(metrics.r2_score(truth, found))
    labels = LabelScores(np.c_[truth > 0, np.zeros(40, bool)], np.c_[found, -np.ones(40)]).summary()
    assert labels["mean_ap"] == pytest.approx(metrics.average_precision_score(truth > 0, found))
    assert labels["f1"] == pytest.approx(metrics.f1_score(truth.ravel() > 0, found.ravel() > 0))


@pytest.mark.parametrize("target", ["number", "labels"])
@pytest.mark.slow
def test_a_target_goes_from_a_search_to_onnx(target, cli):
    given = arrays(target)
    np.savez("data.npz", **given)
    assert f"3 {target}" in cli("data", "check", "data.npz", "--target", target).stdout
    cli("search", "--dataset=data.npz", f"--target={target}", *SMALL, "--baseline=speedrun", "--prune", "--output=s")
    cli("search", "s", "--trials=3")
    study = nago.load_study("s")
    goal = {"number": ("val_error", "minimize"), "labels": ("val_mean_ap", "maximize")}[target]
    assert (*study.objectives, *study.directions) == goal
    assert goal[0] in cli("status", "s").stdout
    cli("report", "s")
    assert goal[0] in Path("s/report.html").read_text()
    flags = "--epochs=8", "--batch-size=24", "--val-size=24", "--keep-best", "--output=run", "--no-compile"
    assert "Test " in cli("train", "s", *flags).stdout
    result = json.loads(cli("train", "s", *flags, "--json").stdout)
    assert "test_accuracy" not in result
    cli("eval", "run")

    cli("export", "run")
    session = onnxruntime.InferenceSession("run/model.onnx")
    notes = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    images = ((given["x_test"] / 255 - notes["mean"]) / notes["std"]).transpose(0, 3, 1, 2).astype(np.float32)
    [outputs] = session.run(None, {"images": images})
    assert notes["target"] == target
    cli("predict", "run", "data.npz", "--output", "found.csv")
    found = pd.read_csv("found.csv")[notes["class_names"]]
    truth = given["y_test"]
    if target == "number":
        assert result["test_rmse"] == pytest.approx(metrics.mean_squared_error(truth, outputs) ** 0.5, rel=1e-3)
        assert metrics.r2_score(truth, outputs, multioutput="raw_values").min() > 0.7
        assert nago.evaluate("run")["test_rmse"] == pytest.approx(result["test_rmse"])
        np.testing.assert_allclose(found, outputs, rtol=1e-5)
    else:
        assert result["test_mean_ap"] == pytest.approx(metrics.average_precision_score(truth, outputs), abs=0.01)
        assert result["test_mean_ap"] > 0.9
        np.testing.assert_allclose(found, torch.tensor(outputs).sigmoid(), atol=0.02)


@pytest.mark.slow
def test_one_number_is_searched_by_its_rmse_on_workers():
    given = {key: x if key[0] == "x" else x[:, 0] for key, x in arrays("number").items()}
    np.savez("data.npz", **given)
    settings = {"space": "hnag-plus-small", "max_params": 12_000, "budgets": [3], "trials": 1, "compile": False}
    study = nago.search("data.npz", target="number", engine="local", parallel=1, output="s", **settings)
    best = study.best().metrics
    assert study.objectives == ["val_rmse"]
    assert best["val_error"] == pytest.approx(best["val_rmse"] / given["y_train"].std(), rel=0.1)
    with pytest.raises(nago.ConfigError, match="Unknown objective"):
        nago.plan_search(dataset="data.npz", target="number", objectives="val_accuracy")


def test_a_module_of_your_own_gives_the_datas_units_also_when_it_is_trained_again():
    given = arrays("number")
    data = nago.Dataset.from_arrays(**given, target="number")
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    for _ in range(2):
        result = nago.fit(model, data, epochs=10, batch_size=24, optimizer="sgd", val_size=20)
        assert metrics.r2_score(given["y_test"], outputs_of(model, given["x_test"])) > 0.99
        assert result.history[-1]["val_r2"] > 0.99
        assert result.history[-1]["train_loss"] < 0.01
    with pytest.raises(nago.ConfigError, match="test_rmse"):
        result.test_accuracy  # noqa: B018
    with pytest.raises(nago.ConfigError, match=r"needs \(2, 3\), as it has 3 numbers"):
        nago.fit(nn.Sequential(nn.Flatten(), nn.Linear(288, 4)), data)


@pytest.mark.parametrize("target", ["number", "labels"])
def test_several_runs_are_summed_up_and_averaged(target, cli):
    given = arrays(target)
    np.savez("data.npz", **given)
    ARCH.save("a.json")
    flags = "--dataset=data.npz", f"--target={target}", "--epochs=1", "--mixup=0.2", "--cutmix=1", "--aux-weight=0.4"
    assert "±" in cli("train", "a.json", "a.json", *flags, "--no-compile", "--output=runs").stdout
    squash = torch.sigmoid if target == "labels" else lambda x: x
    members = [outputs_of(nago.load_model(path), given["x_test"]) for path in ("runs/0-a", "runs/1-a")]
    together = torch.tensor(outputs_of(nago.load_model("runs"), given["x_test"]))
    torch.testing.assert_close(squash(together), squash(torch.tensor(np.stack(members))).mean(0))
    assert nago.evaluate("runs")["test_images"] == 60


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"class_weights": "balanced"}, "class_weights has no effect"),
        ({"label_smoothing": 0.1}, "label_smoothing has no effect"),
        ({"augment": "warp"}, "for signals"),
        ({"target": "labels"}, "read already"),
    ],
)
def test_a_setting_that_numbers_cannot_take_is_refused(settings, cause):
    with pytest.raises(nago.ConfigError, match=cause):
        nago.fit(ARCH, nago.Dataset.from_arrays(**arrays("number"), target="number"), **settings)


def test_a_label_is_predicted_if_it_is_likelier_than_not():
    [row] = named("labels").decoded(torch.tensor([[0.1, -0.1, 3]]), "abc", top=5)
    assert row["labels"] == ["a", "c"]


def test_smoothing_pulls_each_label_towards_a_half():
    logits = torch.tensor([[2.0, -1.0]])
    expected = nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor([[0.9, 0.1]]), reduction="sum")
    torch.testing.assert_close(named("labels").loss(0.2, None)(logits, torch.tensor([[1.0, 0.0]])), expected)


def test_the_calibration_has_the_spread_of_the_predictions():
    true = np.arange(200.0)[:, None]
    [first, *_] = NumberScores(true, 3 * true, [1]).details(["y"])["calibration"]["y"]
    assert first == pytest.approx({"true": 9.5, "predicted": 28.5, "low": 2.85, "high": 54.15})


@pytest.mark.parametrize("target", ["number", "labels"])
def test_the_outputs_of_other_data_are_matched_by_name(target):
    given = arrays(target)
    data = nago.Dataset.from_arrays(**given, target=target, class_names="abc")
    result = nago.fit(ARCH, data, epochs=1, compile=False, precision="float32")
    turned = {key: x[:, ::-1] if key[0] == "y" else x for key, x in given.items()}
    found = nago.evaluate(
        result.model, nago.Dataset.from_arrays(**turned, target=target, class_names="cba"), precision="float32"
    )
    key = f"test_per_{named(target).noun}"
    assert found[key]["a"] == pytest.approx(result.metrics[key]["a"], rel=1e-4)
    assert found["test_loss"] == pytest.approx(result.metrics["test_loss"], rel=1e-4)
