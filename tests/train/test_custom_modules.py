"""`fit`, `evaluate` and `load_model` take any nn.Module."""

import copy
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights
from probes import plain_folder
from torch import nn

import nago

FIT = {"epochs": 2, "batch_size": 16, "device": "cpu", "precision": "float32"}


class Viewing(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.head = nn.Linear(256, outputs)

    def forward(self, x):
        return self.head(self.conv(x).relu().view(len(x), -1))


class PartlyIdle(Viewing):
    def __init__(self):
        super().__init__()
        self.conv.requires_grad_(False)
        self.unused = nn.Linear(2, 2)


class WithFeatures(Viewing):
    def forward(self, x):
        return super().forward(x), x.mean((2, 3))


class Tied(Viewing):
    def __init__(self):
        super().__init__()
        self.twin = self.head
        self.mean = nn.Parameter(torch.zeros(()))


def lazy():
    return nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.Dropout(), nn.LazyLinear(2))


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


def resnet18():
    return pytest.importorskip("torchvision").models.resnet18(num_classes=2)


class Stopped(Exception):
    pass


def stop(epoch):
    raise Stopped


@pytest.mark.parametrize(
    "build", [Viewing, PartlyIdle, WithFeatures, Tied, lazy, perceptron, pytest.param(resnet18, marks=pytest.mark.slow)]
)
def test_a_module_is_trained_resumed_scored_and_loaded(build):
    def fit(**settings):
        torch.manual_seed(0)
        return nago.fit(build(), "plain", **FIT, **settings)

    plain_folder()
    whole = fit()
    with pytest.raises(Stopped):
        fit(output="run", on_epoch=stop)
    epochs = []
    resumed = fit(output="run", on_epoch=epochs.append)
    assert [epoch["epoch"] for epoch in epochs] == [2]
    assert_same_weights(resumed.model, whole.model)
    loaded = nago.load_model("run", model=build())
    assert_same_weights(loaded, whole.model)
    assert loaded.class_names == ("ant", "bee")
    scored = nago.evaluate(loaded, "plain", precision="float32")
    assert scored["test_loss"] == pytest.approx(whole.metrics["test_loss"], rel=1e-4)
    assert whole.metrics["params"] > 0


def test_a_module_is_trained_in_place_but_for_its_frozen_and_unused_weights():
    module = PartlyIdle()
    before = copy.deepcopy(module.state_dict())
    assert nago.fit(module, plain_folder(), **FIT).model is module
    changed = {name for name, weight in module.state_dict().items() if not weight.equal(before[name])}
    assert changed == {"head.weight", "head.bias"}


def test_a_module_that_changed_its_training_mode_or_weights_is_left_alone_by_evaluate():
    module = perceptron()
    before = copy.deepcopy(module)
    assert nago.evaluate(module, plain_folder())["test_images"] == len(nago.load_dataset("plain").test)
    assert module.training
    assert_same_weights(module, before)


@pytest.mark.parametrize(
    ("module", "settings", "named"),
    [
        (Viewing(outputs=1), {}, r"\(2, 1\).*\(2, 2\)"),
        (nn.Conv2d(3, 2, 1), {}, "logit"),
        (nn.Conv2d(1, 2, 8), {}, "cannot be trained"),
        (Viewing().requires_grad_(False), {}, "cannot be trained"),
        (Viewing(), {"drop_path": 0.1}, "set_drop_path"),
        (Viewing(), {"aux_weight": 0.4}, "aux_weight"),
        (Viewing, {}, "nn.Module"),
    ],
)
def test_a_module_that_cannot_be_trained_as_asked_is_refused_before_anything_is_written(module, settings, named):
    with pytest.raises(nago.ConfigError, match=named):
        nago.fit(module, plain_folder(), output="run", **FIT, **settings)
    assert not Path("run").exists()


def test_a_run_of_a_module_refuses_another_and_says_how_to_load_it(cli):
    nago.fit(Viewing(), plain_folder(), output="run", **FIT)
    with pytest.raises(nago.ConfigError, match="model was"):
        nago.fit(perceptron(), "plain", output="run", **FIT)
    with pytest.raises(nago.ConfigError, match="does not fit"):
        nago.load_model("run", model=perceptron())
    assert "load_model(run, model=" in cli("eval", "run", status=2).stderr
