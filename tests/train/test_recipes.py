"""The recipes, their optimizers, and what they do to batches and losses."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DIGITS_ARCH, ROOT, VARIED, assert_same_weights
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2

import nago
from nago.train.step import OPTIMIZERS, Step, orthogonalized

QUICK = {"train_size": 200, "batch_size": 50, "device": "cpu", "compile": False}
CPU = torch.device("cpu")


def stored(run):
    return json.loads(Path(run, "run.json").read_text())["settings"]


def stop_after(epoch):
    def on_epoch(metrics):
        if metrics["epoch"] == epoch:
            raise KeyboardInterrupt

    return on_epoch


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


@pytest.mark.parametrize(
    ("settings", "recipe", "optimizer"),
    [
        ({}, "fast", "muon"),
        ({"recipe": "paper"}, "paper", "sgd"),
        ({"learning_rate": 0.1}, "fast", "muon"),
        ({"momentum": 0.5}, "fast", "muon"),
        ({"weight_decay": 3e-4}, "fast", "muon"),
        ({"learning_rate": 0.01, "optimizer": "adamw"}, "fast", "adamw"),
        ({"learning_rate": 0.1, "recipe": "fast"}, "fast", "muon"),
    ],
)
def test_a_setting_changes_only_itself(settings, recipe, optimizer):
    nago.fit(DIGITS_ARCH, epochs=1, output="run", **QUICK, **settings)
    for found in stored("run"), nago.plan_search(**settings):
        assert (found["recipe"], found["optimizer"]) == (recipe, optimizer)


@pytest.mark.parametrize(
    ("recipe", "epochs", "drop_path", "aux_weight"),
    [
        ("paper", 99, 0, 0),
        ("paper", 100, 0.2, 0.4),
        ("fast", 99, 0, 0),
        ("fast", 299, 0, 0.4),
        ("fast", 300, 0.2, 0.4),
        ("finetune", 300, 0, 0),
    ],
)
def test_only_a_long_run_gets_the_tower_and_drop_path(recipe, epochs, drop_path, aux_weight):
    found = nago.Recipe.suited({"recipe": recipe, "epochs": epochs}, "crop", 32, images=8000)
    assert (found.drop_path, found.aux_weight) == (drop_path, aux_weight)


def test_a_run_that_began_with_drop_path_goes_on_with_it():
    settings = QUICK | {"epochs": 100, "output": "run"}
    for epoch, own in (1, {"drop_path": 0.2}), (2, {}):
        with pytest.raises(KeyboardInterrupt):
            nago.fit(DIGITS_ARCH, on_epoch=stop_after(epoch), **settings, **own)
    assert stored("run")["drop_path"] == 0.2


def test_a_range_to_search_keeps_the_fast_recipe():
    assert nago.plan_search(ranges={"learning_rate": "0.02..0.3"})["optimizer"] == "muon"


def test_work_of_version_1_keeps_the_papers_recipe(cli):
    shutil.copytree(ROOT / "tests" / "fixtures" / "version-1" / "study", "study")
    assert nago.resume("study", trials=4, compile=False).manifest.settings.recipe.recipe == "paper"
    cli("train", "study", "--epochs", 1, "--train-size", 100, "--output", "run")
    assert stored("study/trials/0003")["optimizer"] == stored("run")["optimizer"] == "sgd"


def test_the_papers_recipe_files_name_it():
    assert all("recipe: paper" in path.read_text() for path in (ROOT / "experiments" / "recipes").iterdir())


def test_fast_learns_more_than_paper_in_a_short_run():
    arch = nago.Generator("ws:n=4,k=2,p=0.5", bottom="ws:n=4,k=2,p=0.5", max_params=20_000).sample(0, 8, 1)
    fast, paper = (nago.fit(arch, epochs=2, recipe=name, compile=False).test_accuracy for name in ("fast", "paper"))
    assert 1 - fast < 0.5 * (1 - paper)


@given(rows=st.integers(1, 40), columns=st.integers(1, 40))
def test_orthogonalising_applies_the_published_polynomial_to_the_singular_values(rows, columns):
    x = torch.randn(2, rows, columns, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x /= x.norm(dim=(1, 2), keepdim=True)
    u, s, v = torch.linalg.svd(x, full_matrices=False)
    for _ in range(3):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalized(x), u @ s.diag_embed() @ v)


def small_network():
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Conv2d(6, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 3)]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(24, 256), nn.ReLU(), nn.Linear(256, 10))


def train_beside(name, fused, reference_step):
    """Three steps of our optimizer, and of `reference_step` on a copy of the network."""
    model = small_network().double().to(memory_format=torch.channels_last if fused else torch.contiguous_format)
    reference = small_network().double()
    recipe = nago.Recipe.suited(
        {"recipe": "paper", "optimizer": name, "momentum": 0.6, "weight_decay": 0.1}, "none", 8, 100
    )
    optimizer = OPTIMIZERS[name](model, recipe, CPU, fused)
    optimizer.set_rate(0.01)
    step = reference_step(reference)
    for _ in range(3):
        images, labels = torch.randn(8, 3, 8, 8).double(), torch.randint(10, (8,))
        for network in model, reference:
            network.zero_grad()
            F.cross_entropy(network(images), labels).backward()
        optimizer.step()
        step()
    model[0].bias = reference[0].bias  # Before a BatchNorm, its gradient is rounding alone.
    torch.testing.assert_close(dict(model.named_parameters()), dict(reference.named_parameters()), atol=1e-6, rtol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_adamw_equals_pytorchs(fused):
    def reference(model):
        groups = [{"params": [x for x in model.parameters() if (x.ndim > 1) == decays]} for decays in (True, False)]
        groups[1]["weight_decay"] = 0
        return torch.optim.AdamW(groups, 0.01, betas=(0.6, 0.999), weight_decay=0.1).step

    train_beside("adamw", fused, reference)


@pytest.mark.parametrize("fused", [False, True])
def test_batched_muon_equals_a_loop_over_the_matrices(fused):
    def reference(model):
        matrices = {model[index].weight: 0 for index in (0, 2, 4, 6)}
        others = {"params": [x for x in model.parameters() if x.ndim == 1]}
        classifier = {"params": [model[8].weight], "lr": 0.05 * 128 / 256}
        sgd = torch.optim.SGD([others, classifier], 0.05, momentum=0.9, weight_decay=0.1, nesterov=True)

        @torch.no_grad()
        def step():
            sgd.step()
            for x in matrices:
                matrices[x] = 0.6 * matrices[x] + x.grad
                direction = (x.grad + 0.6 * matrices[x]).flatten(1)
                norm = x.norm()
                x -= 0.01 * norm / len(x) ** 0.5 * orthogonalized(direction[None] / direction.norm()).view(x.shape)
                x *= norm / x.norm()

        return step

    train_beside("muon", fused, reference)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_step_that_overflows_in_float16_changes_no_weight_and_no_momentum(optimizer):
    recipe = nago.Recipe.suited({"recipe": "paper", "optimizer": optimizer}, "none", 8, 100)
    step = Step(small_network(), recipe, CPU, torch.float16)
    step.set_rate(0.01)
    step._scaler._scale.fill_(1)
    images, labels = torch.randn(8, 3, 8, 8), torch.randint(10, (8,))
    step(images, labels)
    before = copy.deepcopy([list(step.model.parameters()), step.state()["momentum"]])
    step._scaler._scale.fill_(1e30)
    step(images, labels)
    torch.testing.assert_close([list(step.model.parameters()), step.state()["momentum"]], before)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_run_with_every_aid_resumes_to_identical_weights(optimizer):
    settings = QUICK | {"epochs": 3, "optimizer": optimizer, "drop_path": 0.2, "aux_weight": 0.4, "augment": "strong"}
    settings |= {"mixup": 0.2, "cutmix": 1, "class_weights": "balanced", "val_size": 50, "keep_best": True}
    settings["transform"] = lambda images: images + torch.randn_like(images) / 10
    arch = VARIED.sample(0, 8, 1)
    whole = nago.fit(arch, **settings)
    with pytest.raises(KeyboardInterrupt):
        nago.fit(arch, output="run", on_epoch=stop_after(2), **settings)
    resumed = nago.fit(arch, output="run", **settings)
    assert_same_weights(resumed.model, whole.model)
    assert [epoch["val_loss"] for epoch in resumed.history] == [epoch["val_loss"] for epoch in whole.history]


def test_the_result_has_the_average_of_the_steps_weights():
    model, seen = linear(), []
    settings = QUICK | {"epochs": 3, "average": 0.5}
    nago.fit(model, on_step=lambda *_: seen.append(model[1].weight.detach().clone()), **settings)
    # With this share, step t has the weight t + 1.
    expected = sum((index + 1) * weight for index, weight in enumerate(seen)) / sum(range(len(seen) + 1))
    torch.testing.assert_close(model[1].weight, expected)
    assert not torch.allclose(model[1].weight, seen[-1])


@pytest.mark.parametrize(
    ("schedule", "shares"), [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])]
)
def test_the_rate_follows_its_schedule(schedule, shares):
    recipe = {"recipe": "fast", "schedule": schedule, "learning_rate": 1e-2, "warmup_epochs": 0}
    history = nago.fit(linear(), epochs=4, **recipe, **QUICK).history
    assert [100 * epoch["learning_rate"] for epoch in history] == pytest.approx(shares, abs=1e-3)


@pytest.mark.parametrize("setting", ["mixup", "cutmix"])
def test_mixing_gives_the_loss_probabilities_of_two_classes(setting):
    targets = []

    def loss(logits, target):
        targets.append(target)
        return F.cross_entropy(logits, target)

    nago.fit(linear(), epochs=2, loss=loss, **QUICK, **{setting: 2})
    torch.testing.assert_close(torch.cat(targets).sum(1), torch.ones(400))
    assert (torch.cat(targets) > 0).sum(1).max() == 2


def test_ones_own_loss_trains_as_the_built_in_one_does_and_keys_the_run():
    ours = nago.fit(linear(), epochs=2, label_smoothing=0.3, **QUICK)
    own = nago.fit(linear(), epochs=2, loss=nn.CrossEntropyLoss(label_smoothing=0.3), output="run", **QUICK)
    torch.testing.assert_close(own.model.state_dict(), ours.model.state_dict())
    assert nago.fit(linear(), epochs=2, loss=nn.CrossEntropyLoss(label_smoothing=0.3), output="run", **QUICK).history
    with pytest.raises(nago.ConfigError, match="loss was 'CrossEntropyLoss"):
        nago.fit(linear(), epochs=2, loss=nn.CrossEntropyLoss(label_smoothing=0.2), output="run", **QUICK)
    with pytest.raises(nago.ConfigError, match="no effect on a loss of your own"):
        nago.fit(linear(), loss=F.cross_entropy, class_weights="balanced")


def test_a_transform_changes_the_training_batches_alone():
    shifted = nago.fit(linear(), epochs=5, transform=lambda images, labels: (images, (labels + 1) % 10), **QUICK)
    matrix = np.array(shifted.metrics["test_confusion_matrix"])
    assert np.trace(np.roll(matrix, -1, 1)) > 0.7 * matrix.sum()
    assert nago.fit(linear(), epochs=5, transform=v2.MixUp(alpha=0.2, num_classes=10), **QUICK).test_accuracy > 0.7


@pytest.mark.parametrize(
    ("epochs", "batch_size", "augment", "cutout", "rate", "warmup"),
    [
        (4, 64, "flip", 0, 0.12, 0.6),
        (5, 64, "light", 0, 0.12 * (500 / 625) ** 0.5, 0.75),
        (16, 96, "light", 0, 0.12 * (500 / 1328) ** 0.5, 2.4),
        (30, 96, "crop", 0, 0.12 * (500 / 2490) ** 0.5, 0),
        (100, 96, "crop", 16, 0.12 * (500 / 8300) ** 0.5, 0),
    ],
)
def test_the_defaults_of_fast_follow_the_runs_length(epochs, batch_size, augment, cutout, rate, warmup):
    recipe = nago.Recipe.suited({"recipe": "fast", "epochs": epochs}, "crop", 32, images=8000)
    assert (recipe.batch_size, recipe.augment, recipe.cutout) == (batch_size, augment, cutout)
    assert (recipe.learning_rate, recipe.warmup_epochs) == pytest.approx((rate, warmup))


@pytest.mark.parametrize(
    ("recipe", "epochs", "augment"),
    [
        ("fast", 15, "light"),
        ("fast", 60, "light"),
        ("fast", 61, "photo"),
        ("paper", 15, "photo"),
        ("finetune", 15, "photo"),
    ],
)
def test_from_scratch_only_a_long_fast_run_gets_the_augmentation_of_photographs(recipe, epochs, augment):
    assert nago.Recipe.suited({"recipe": recipe, "epochs": epochs}, "photo", 224, images=8000).augment == augment


def test_muon_halves_its_steps_in_a_model_with_sixteen_times_as_many_layers():
    def first_step(layers):
        model = nn.Sequential(*(nn.Conv2d(4, 4, 1, bias=False) for _ in range(layers)))
        for layer in model:
            layer.weight.data = torch.eye(4).view(4, 4, 1, 1)
            layer.weight.grad = torch.eye(4).roll(1, 0).view(4, 4, 1, 1)
        recipe = nago.Recipe.suited({"recipe": "fast"}, "none", 8, images=100)
        optimizer = OPTIMIZERS["muon"](model, recipe, torch.device("cpu"), fused=False)
        optimizer.set_rate(1e-3)
        optimizer.step()
        return model[0].weight[1, 0].item()

    assert first_step(2) == first_step(6) == pytest.approx(2 * first_step(96), rel=1e-3)
    assert first_step(6) < 0
