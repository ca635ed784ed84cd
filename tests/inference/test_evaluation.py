"""Validation, figures by class, fine-tuning and ensembles."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import DIGITS_ARCH, TINY, image_folder, standardised
from sklearn import metrics
from torch import nn

import nago

QUICK = {"train_size": 200, "batch_size": 50, "device": "cpu", "compile": False, "precision": "float32"}


def logits_of(model, split):
    pixels = torch.from_numpy(split.images[split.rows]).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        return model((pixels - torch.tensor(model.mean)[:, None, None]) / torch.tensor(model.std)[:, None, None])


def imbalanced():
    """One pixel, a little brighter in the class that has one image in twenty."""
    rng = np.random.default_rng(0)
    labels = (np.arange(4000) % 20 == 0).astype(int)
    images = rng.normal(100 + 16 * labels, 20).astype(np.uint8).reshape(-1, 1, 1, 1)
    return nago.Dataset(nago.Split(images[:2000], labels[:2000]), nago.Split(images[2000:], labels[2000:]), "ab")


def test_figures_by_class_are_scikit_learns(cli):
    result = nago.fit(DIGITS_ARCH, epochs=2, output="run", **QUICK)
    test = nago.load_dataset("digits").test
    truth, predicted = test.labels[test.rows], logits_of(result.model, test).argmax(1)
    assert result.metrics["test_confusion_matrix"] == metrics.confusion_matrix(truth, predicted).tolist()
    assert result.metrics["test_balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, predicted))
    expected = metrics.precision_recall_fscore_support(truth, predicted, zero_division=0)
    for key, column in zip(("precision", "recall", "f1", "images"), expected, strict=True):
        assert [row[key] or 0 for row in result.metrics["test_per_class"].values()] == pytest.approx(column)
    assert "true \\ predicted" in cli("eval", "run").stdout


def test_class_weights_rescue_a_model_that_only_names_the_commonest_class(caplog):
    def balanced_accuracy(**settings):
        model = nn.Sequential(nn.Flatten(), nn.Linear(1, 2))
        return nago.fit(model, imbalanced(), epochs=5, augment="none", **settings).metrics["test_balanced_accuracy"]

    assert balanced_accuracy(class_weights="balanced") > 0.6
    assert balanced_accuracy(class_weights="1,19") > 0.6
    assert "predicts only" not in caplog.text
    assert balanced_accuracy() == 0.5
    assert "predicts only the class 'a'" in caplog.text
    with pytest.raises(nago.ConfigError, match="a weight for each"):
        balanced_accuracy(class_weights=[1, 2, 3])


def test_each_epoch_is_validated_on_unseen_images_and_the_best_is_kept():
    steps = []

    def spoil(images, labels):
        steps.append(len(images))
        return images, labels if len(steps) <= 12 else (labels + 1) % 10

    settings = QUICK | {"epochs": 6, "val_size": 100, "transform": spoil, "recipe": "fast"}
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    result = nago.fit(model, keep_best=True, **settings)
    errors = [epoch["val_error"] for epoch in result.history]
    assert result.metrics["best_epoch"] <= 3
    assert result.metrics["val_error"] == min(errors) < 0.4 < errors[-1]
    assert result.test_accuracy > 0.6
    validation = nago.load_dataset("digits").for_search(200, 100, 0).test
    wrong = logits_of(result.model, validation).argmax(1).numpy() != validation.labels[validation.rows]
    assert wrong.mean() == pytest.approx(min(errors))


def test_validating_leaves_the_training_as_it_is_and_prints_each_epoch(cli):
    data = nago.load_dataset("digits")
    alone = nago.fit(DIGITS_ARCH, replace(data, train=data.for_search(200, 100, 0).train), epochs=2, **QUICK)
    assert nago.fit(DIGITS_ARCH, epochs=2, val_size=100, **QUICK).metrics["test_loss"] == alone.metrics["test_loss"]
    DIGITS_ARCH.save("a.json")
    assert cli("train", "a.json", "--epochs", 2, "--val-size", 1300).stderr.count("validation error") == 2


@pytest.mark.parametrize("network", ["a.json", "speedrun"])
def test_fine_tuning_loads_the_weights_and_gives_new_classes_a_new_head(network, cli):
    (
        image_folder(Path("two")),
        image_folder(Path("other"), ["green", "white"]),
        image_folder(Path("more"), ["blue", "red", "tan"]),
    )
    TINY.sample(0, 12, 3, 2).save("a.json")
    cli("train", network, "--dataset", "two", "--epochs", 2, "--output", "old")
    old = dict(nago.load_model("old").named_parameters())
    head = list(old)[-2:]
    for data, said in ("two", "the head too"), ("other", "a new head"), ("more", "a new head"):
        flags = "--dataset", data, "--epochs", 1, "--recipe", "fast", "--learning-rate", 1e-9, "--seed", 1
        assert said in cli("train", "--init-from", "old", *flags, "--output", f"new-{data}").stderr
        new = dict(nago.load_model(f"new-{data}").named_parameters())
        changed = [
            name for name in old if old[name].shape != new[name].shape or not old[name].allclose(new[name], atol=1e-5)
        ]
        assert changed == ([] if data == "two" else head)
    message = cli("train", "resnet20", "--init-from", "old", "--dataset", "two", "--output", "x", status=2).stderr
    assert "another network" in message
    assert not Path("x").exists()


def test_an_ensemble_averages_the_probabilities_of_its_runs(cli):
    root = image_folder(Path("d"), ["blue", "red", "green"])
    archs = [TINY.sample(0, 12, 3, 3), "speedrun"]
    nago.fit_many(archs, root, epochs=1, train_size=6, output="both", precision="float32")
    runs = ["both/sample-0", "both/sample-1"]
    test = nago.load_dataset(root).test
    expected = torch.stack([logits_of(nago.load_model(run), test).softmax(1) for run in runs]).mean(0)
    loss = metrics.log_loss(test.labels[test.rows], expected)
    for given in runs, ["both"]:
        found = json.loads(cli("eval", *given, "--precision", "float32", "--json").stdout)
        assert found["test_loss"] == pytest.approx(loss, rel=1e-4)
    [together] = json.loads(cli("predict", *runs, "d/red/0.png", "--json").stdout)
    alone = [nago.predict(run, "d/red/0.png")[0]["top"]["red"] for run in runs]
    assert together["top"]["red"] == pytest.approx(np.mean(alone), abs=1e-5)
    images = torch.randn(3, 3, 12, 12)
    [exported] = onnxruntime.InferenceSession(nago.export(runs, "m.onnx")).run(None, {"images": images.numpy()})
    model = nago.load_model(runs)
    np.testing.assert_allclose(exported, model(standardised(model, images)).detach(), atol=1e-3)
    nago.fit(DIGITS_ARCH, epochs=1, output="digits-run", **QUICK)
    assert "one set of classes" in cli("eval", runs[0], "digits-run", status=2).stderr


def test_a_baseline_trains_by_name_and_is_an_ordinary_run(cli):
    flags = "--epochs", 3, "--train-size", 400, "--no-compile", "--json"
    result = json.loads(cli("train", "speedrun", *flags, "--output", "run").stdout)
    assert result["test_accuracy"] > 0.6
    assert json.loads(cli("info", "run", "--json").stdout)["flops"] == result["flops"]
    assert nago.evaluate("run")["test_accuracy"] == result["test_accuracy"]
    assert json.loads(cli("train", "speedrun", *flags, "--output", "run").stdout) == result
    assert "model was 'baseline speedrun'" in cli("train", "resnet20", *flags, "--output", "run", status=2).stderr
    assert "Did you mean 'resnet18'" in cli("train", "resnet-18x", status=2).stderr
    DIGITS_ARCH.save("speedrun")
    assert nago.fit("speedrun", epochs=1, **QUICK).model.arch == DIGITS_ARCH
