"""All Python state that a captured step would freeze. A run on tape must equal the eager one, bit for bit."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DIGITS_ARCH, image_folder, saved_weights, trunk_network
from stand_ins import capture_on_tape
from torch import nn
from torch.nn import functional as F

import nago
from nago.models.spec import SampledModel
from nago.papers.darts import DartsNetwork
from nago.train import backends, fit
from nago.train.lesson import Lesson

SHORT = {"epochs": 3, "train_size": 48, "batch_size": 16, "device": "cpu", "compile": False, "precision": "float32"}


@pytest.fixture
def on_tape(monkeypatch):
    """Runs `train(backend)` eagerly and on tape, compares the weights, and gives the second result."""

    def compare(train):
        results = []
        for backend, capture in ("auto", None), ("graph", capture_on_tape):
            monkeypatch.setattr(backends, "capture_for", lambda device, capture=capture: capture)
            random.seed(0)
            torch.manual_seed(0)
            results.append(train(backend))
        torch.testing.assert_close(*(result.model.state_dict() for result in results), rtol=0, atol=0)
        eager, replayed = ([epoch["train_loss"] for epoch in result.history] for result in results)
        assert eager == replayed
        return results[1]

    return compare


def layers(*middle):
    stem = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, padding=1), nn.Dropout(0.1)
    return nn.Sequential(*stem, *middle, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10))


class LayerDrop(nn.Conv2d):
    def forward(self, x):
        return x if self.training and random.random() < 0.5 else super().forward(x)


class Gain(nn.Module):
    is_capturable = True
    factor = 1.0

    def forward(self, x):
        return self.factor * x


def with_hook(add):
    add(model := layers())
    return model


@pytest.mark.parametrize(
    "create",
    [
        lambda: DartsNetwork([("sep_conv_3x3", 0), ("max_pool_3x3", 1)] * 4, width=2, cells=3, channels=1),
        lambda: nago.create_model(DIGITS_ARCH),
    ],
    ids=["darts", "sampled"],
)
def test_drop_path_acts_in_a_module_that_was_built_without_it(on_tape, create):
    result = on_tape(lambda backend: nago.fit(create(), backend=backend, drop_path=0.6, **SHORT))
    torch.manual_seed(0)
    without = nago.fit(create(), backend="graph", drop_path=0, **SHORT)
    assert result.metrics["cuda_graph"]
    assert result.metrics["train_loss"] != without.metrics["train_loss"]


@pytest.mark.parametrize(
    ("create", "loss", "named"),
    [
        (lambda: layers(LayerDrop(4, 4, 1)), None, "LayerDrop"),
        (lambda: with_hook(lambda m: m[2].register_forward_hook(lambda *x: x[2] * random.random())), None, "lambda"),
        (lambda: with_hook(lambda m: m[2].weight.register_hook(lambda grad: grad * random.random())), None, "lambda"),
        (lambda: with_hook(lambda m: setattr(m[3], "forward", lambda x: x * random.random())), None, "lambda"),
        (layers, lambda logits, labels: random.random() * F.cross_entropy(logits, labels), "lambda"),
    ],
    ids=["module", "hook", "gradient hook", "forward", "loss"],
)
def test_code_that_may_draw_on_the_host_is_not_replayed(on_tape, create, loss, named, caplog):
    result = on_tape(lambda backend: nago.fit(create(), backend=backend, loss=loss, **SHORT))
    assert not result.metrics["cuda_graph"]
    assert named in caplog.text


@pytest.mark.parametrize("callback", ["on_epoch", "on_step"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[2].requires_grad_(False),
        lambda model: model[1].eval(),
        lambda model: setattr(model[3], "p", 0.5),
        lambda model: setattr(model[4], "factor", 3.0),
        lambda model: model.add_module("4", nn.ReLU()),
    ],
    ids=["frozen", "eval", "dropout", "attribute", "module"],
)
def test_a_change_by_a_callback_is_captured_anew(on_tape, callback, change):
    def train(backend, change=change):
        model = layers(Gain())
        return nago.fit(
            model, backend=backend, loss=nn.CrossEntropyLoss(), **{callback: lambda *_: change(model)}, **SHORT
        )

    result = on_tape(train)
    torch.manual_seed(0)
    assert result.metrics["cuda_graph"]
    assert result.metrics["train_loss"] != train("graph", lambda model: None).metrics["train_loss"]


@pytest.mark.parametrize("optimizer", ["muon", "sgd", "adamw"])
def test_a_layer_that_a_callback_freezes_stays_as_it_was(optimizer):
    model, kept = layers(), {}

    def freeze(metrics):
        model[1:3].requires_grad_(False).eval()
        kept.update({} if kept else {name: x.clone() for name, x in model[1:3].state_dict().items()})

    nago.fit(model, on_epoch=freeze, optimizer=optimizer, average=0, **SHORT)
    torch.testing.assert_close(dict(model[1:3].state_dict()), kept, rtol=0, atol=0)


def test_a_layer_that_a_callback_thaws_is_refused_since_it_would_never_train():
    model = layers()
    model[0].requires_grad_(False)
    with pytest.raises(nago.ConfigError, match=r"0\.weight was frozen"):
        nago.fit(model, on_epoch=lambda metrics: model.requires_grad_(), **SHORT)


def test_a_transform_may_vary_the_size(on_tape):
    def resized(images):
        return F.interpolate(images, random.choice([6, 8, 10]))

    assert on_tape(lambda backend: nago.fit(layers(), backend=backend, transform=resized, **SHORT)).metrics[
        "cuda_graph"
    ]


def test_stages_on_a_trunk_and_then_all_of_it_are_replayed(on_tape):
    arch = trunk_network(saved_weights("test_efficientnet"))
    settings = SHORT | {"train_size": None, "epochs": 2, "tune_epochs": 2}
    data = image_folder(Path("colours"), count=20)
    result = on_tape(lambda backend: nago.fit(arch, data, backend=backend, **settings))
    assert result.metrics["cuda_graph"]
    assert len(result.history) == 4


def test_a_teachers_targets_reach_every_replayed_step(on_tape):
    data = nago.load_dataset("digits")
    lesson = Lesson("teacher", Path("lesson.npz").absolute(), None)
    lesson.write(data.train.keys, np.random.default_rng(0).dirichlet(np.ones(10), len(data.train)).astype(np.float32))

    def train(backend):
        spec = fit.plan_training(SampledModel(DIGITS_ARCH), SHORT | {"backend": backend})
        return fit.run_training(replace(spec, lesson=lesson))

    assert on_tape(train).metrics["cuda_graph"]
