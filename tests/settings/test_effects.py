"""What is asked for reaches the training step, in `fit` and in the trials of a search."""

import dataclasses
import functools
import itertools
import math

import pytest
import torch
from probes import TINY_SPACE, folder_with_copies, folder_with_val, numbers_of, plain_folder, probe
from torch import nn
from torch.nn import functional as F

import nago

ARCH = nago.Generator(nago.Complete(4), max_params=2000).sample(0, image_size=8, classes=2)
ON_CPU = {"device": "cpu", "precision": "float32", "compile": False}
BASE = {"epochs": 2, "batch_size": 8, "learning_rate": 0.1, "warmup_epochs": 0, "momentum": 0, "weight_decay": 0}
BASE |= {"grad_clip": 0, "augment": "none", "cutout": 0, "label_smoothing": 0, "drop_path": 0, "aux_weight": 0}
BASE |= {"recipe": "paper"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return plain_folder(tmp_path_factory.mktemp("plain"))


@functools.cache
def seen_in(where, folder, **changes):
    """Sixteen images, so by default two steps an epoch."""
    settings = BASE | changes | {"train_size": 16}
    with probe() as seen:
        if where == "fit":
            nago.fit(ARCH, folder, **settings, **ON_CPU)
        else:
            epochs = settings.pop("epochs")
            nago.search(folder, method="random", max_epochs=epochs, trials=1, **settings, **TINY_SPACE)
    return seen


def close(first, second):
    return torch.allclose(first, second, rtol=1e-2, atol=1e-6)


def cut_out(step):
    """The most pixels that any image has at 0 in all channels."""
    return int((step.images == 0).all(1).sum((1, 2)).max())


def is_partly_mirrored(base, seen):
    pairs = [pair for a, b in zip(base.steps, seen.steps, strict=True) for pair in zip(a.images, b.images, strict=True)]
    mirrored = sum(close(a.flip(2), b) for a, b in pairs)
    return 0 < mirrored < len(pairs) == mirrored + sum(close(a, b) for a, b in pairs)


def drops_paths(base, seen):
    """The rate is 0 in the first epoch, and half of the final one in the second."""
    rates = [step.drop_rate for step in seen.steps]
    return rates == [0, 0, 0.25, 0.25] and not close(base.steps[2].outputs[0], seen.steps[2].outputs[0])


def changes_the_gradient_alone(base, seen):
    return close(base.steps[0].outputs[0], seen.steps[0].outputs[0]) and not close(base.update(0), seen.update(0))


def mixes(base, seen):
    """Some pixels are no longer those of their own image."""
    return not all(close(a.images, b.images) for a, b in zip(base.steps, seen.steps, strict=True))


def steps_by_the_rate(base, seen):
    """Adam's first step is the sign of the gradient."""
    return close(seen.update(0).abs().median(), torch.tensor(0.1))


def scores_other_weights(base, seen):
    return close(base.steps[-1].weights, seen.steps[-1].weights) and not close(base.logits[-1], seen.logits[-1])


EFFECTS = {
    "recipe": ("fast", lambda base, seen: not close(base.update(0), seen.update(0))),
    "optimizer": ("adamw", steps_by_the_rate),
    "schedule": ("linear", lambda base, seen: close(base.update(1) * 0.75 / COSINE_1, seen.update(1))),
    "average": (0.9, scores_other_weights),
    "mixup": (5, mixes),
    "cutmix": (5, mixes),
    "class_weights": ((1, 9), changes_the_gradient_alone),
    "epochs": (3, lambda base, seen: [len(base.steps), len(seen.steps)] == [4, 6]),
    "batch_size": (4, lambda base, seen: [len(step.images) for step in seen.steps] == [4] * 8),
    "learning_rate": (0.3, lambda base, seen: close(3 * base.update(0), seen.update(0))),
    "warmup_epochs": (1, lambda base, seen: close(base.update(0) / 3, seen.update(0))),
    "momentum": (0.5, lambda base, seen: close(base.update(1) + 0.5 * base.update(0) * COSINE_1, seen.update(1))),
    "weight_decay": (0.5, lambda base, seen: close(base.update(0) - 0.05 * base.steps[0].weights, seen.update(0))),
    "grad_clip": (0.01, lambda base, seen: close(seen.update(0).norm(), torch.tensor(0.001))),
    "augment": ("flip", is_partly_mirrored),
    "cutout": (3, lambda base, seen: [cut_out(base.steps[0]), cut_out(seen.steps[0])] == [0, 9]),
    "label_smoothing": (0.5, changes_the_gradient_alone),
    "drop_path": (0.5, drops_paths),
    "aux_weight": (0.4, lambda base, seen: [len(base.steps[0].outputs), len(seen.steps[0].outputs)] == [1, 2]),
}
COSINE_1 = (1 + math.cos(math.pi / 4)) / 2
"""The share of the peak rate at the second of four steps."""
in_both = pytest.mark.parametrize("where", ["fit", "search"])


def test_every_setting_of_the_recipe_has_a_test_of_its_effect():
    assert {field.name for field in dataclasses.fields(nago.Recipe)} == EFFECTS.keys()


@in_both
@pytest.mark.parametrize("name", EFFECTS)
def test_a_setting_of_the_recipe_changes_what_the_step_sees(folder, where, name):
    value, has_effect = EFFECTS[name]
    assert has_effect(seen_in(where, folder), seen_in(where, folder, **{name: value}))


@in_both
def test_the_auxiliary_loss_counts_by_its_weight(folder, where):
    light, middle, heavy = (seen_in(where, folder, aux_weight=weight).update(0) for weight in (0.4, 0.8, 1.2))
    assert not close(light, middle)
    torch.testing.assert_close(heavy - middle, middle - light, rtol=1e-2, atol=1e-5)


@in_both
def test_every_epoch_takes_each_image_once_in_another_order(folder, where):
    trained = seen_in(where, folder, epochs=3).trained
    orders = [tuple(trained[start : start + 16]) for start in (0, 16, 32)]
    assert len(set(orders)) == 3
    assert len(set(trained)) == 16
    assert all(set(order) == set(trained) for order in orders)


def test_every_epoch_is_augmented_anew_and_scoring_never_is(folder):
    seen = seen_in("fit", folder, augment="flip", epochs=3)
    mirrored = [tuple(not numbers_of(image[None]) for image in step.images) for step in seen.steps]
    assert len({mirrored[first] + mirrored[first + 1] for first in (0, 2, 4)}) == 3
    assert len(seen.scored) == len(nago.load_dataset(folder).test)


def test_crop_also_shifts_the_images(folder):
    assert not is_partly_mirrored(seen_in("fit", folder), seen_in("fit", folder, augment="crop"))


def test_another_seed_gives_other_weights_and_another_order(folder):
    runs = []
    for seed in 0, 1:
        with probe() as seen:
            nago.fit(ARCH, folder, **BASE | {"epochs": 1, "batch_size": 11}, seed=seed, **ON_CPU)
        runs.append(seen)
    assert not close(runs[0].steps[0].weights, runs[1].steps[0].weights)
    assert runs[0].trained != runs[1].trained
    assert runs[0].splits() == runs[1].splits()


class Enough(Exception):
    pass


def stop_after_three_steps(*progress):
    if progress[-2] == 3:
        raise Enough


def test_a_long_run_is_regularised_by_default_and_a_long_trial_only_augmented(folder):
    settings = {
        "recipe": "paper",
        "augment": "crop",
        "batch_size": 8,
        "train_size": 16,
        "on_step": stop_after_three_steps,
    }
    with probe() as run, pytest.raises(Enough):
        nago.fit(ARCH, folder, epochs=100, **settings, **ON_CPU)
    with probe() as trial, pytest.raises(Enough):
        nago.search(folder, method="random", max_epochs=100, **settings, **TINY_SPACE)
    assert (len(run.steps[2].outputs), run.steps[2].drop_rate) == (2, pytest.approx(0.002))
    assert (len(trial.steps[2].outputs), trial.steps[2].drop_rate) == (1, 0)
    for seen in run, trial:
        assert max(map(cut_out, seen.steps)) == 16
        assert len(seen.trained) < 12


def test_a_short_trial_warms_up_for_the_same_share_as_a_long_one(folder):
    settings = BASE | {"batch_size": 4, "train_size": 16, "budgets": [1, 4], "trials": 1, **TINY_SPACE}
    del settings["epochs"]
    updates = []
    for warmup in 0, 2:
        with probe() as seen:
            nago.search(folder, **settings | {"warmup_epochs": warmup})
        assert len(seen.steps) == 4
        updates.append(seen.update(0))
    assert close(updates[0] / 3, updates[1])


def test_trials_warm_up_by_default(folder):
    study = nago.search(folder, method="random", max_epochs=2, trials=1, batch_size=4, learning_rate=0.1, **TINY_SPACE)
    assert study.manifest.settings.recipe.warmup_epochs > 0
    assert '"learning_rate": 0.1,' not in (study.trial_folder(0) / "metrics.json").read_text()


def test_a_searched_setting_reaches_each_trial_with_its_own_value(folder):
    with probe() as seen:
        settings = {"ranges": {"batch_size": "2..8"}, "train_size": 8, "max_epochs": 1, "trials": 3}
        study = nago.search(folder, method="random", **settings, **TINY_SPACE)
    sizes = [trial.config["batch_size"] for trial in study.trials]
    assert len(set(sizes)) > 1
    assert [len(step.images) for step in seen.steps] == [size for size in sizes for _ in range(8 // size)]


@pytest.mark.parametrize("make", [plain_folder, folder_with_copies, folder_with_val])
def test_a_search_never_trains_on_validation_images_and_never_sees_test_images(make, cli):
    with probe() as search:
        settings = {"method": "random", "max_epochs": 2, "trials": 2, "batch_size": 4, "augment": "none"}
        nago.search(make(), output="study", **settings, **TINY_SPACE)
    with probe() as final:
        cli("train", "study", "--epochs", 1, "--no-compile")
    half = len(search.scored) // 2
    assert half and search.scored[:half] == search.scored[half:]
    assert final.scored and search.trained and final.trained
    for first, second in itertools.combinations([search.trained, search.scored, final.scored], 2):
        assert not set(first) & set(second)
    assert not set(final.trained) & set(final.scored)


def test_a_search_validates_on_val_beside_a_labelled_test_split():
    with probe() as seen:
        nago.search(folder_with_val(), max_epochs=1, trials=1, batch_size=4, augment="none", **TINY_SPACE)
    assert seen.splits() == {"trained": [*range(10), *range(20, 30)], "scored": [100, 101, 102, 120, 121, 122]}


def test_the_scores_are_those_of_the_returned_model_on_the_test_split():
    result = nago.fit(ARCH, folder_with_val(), **BASE, **ON_CPU)
    test = nago.load_dataset("with-val").test
    images = (torch.tensor(test.images[test.rows]) / 255 - torch.tensor(result.model.mean)) / torch.tensor(
        result.model.std
    )
    labels = torch.tensor(test.labels[test.rows])
    logits = result.model(images.permute(0, 3, 1, 2))
    assert result.metrics["test_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-4)
    assert result.test_accuracy == (logits.argmax(1) == labels).float().mean()


@pytest.mark.parametrize("objective", ["val_error", "val_accuracy"])
def test_a_search_on_real_training_prefers_and_promotes_the_network_that_learns(objective):
    @nago.register_operation("blind")
    class Blind(nn.Conv2d):
        def __init__(self, inputs, outputs):
            super().__init__(inputs, outputs, 1)

        def forward(self, x):
            return super().forward(0 * x)

    @nago.register_generator("single")
    @dataclasses.dataclass(frozen=True)
    class Single:
        op: str = nago.tunable(choices=("blind", "conv3x3"))

        def sample(self, rng):
            graph = nago.Chain(1).sample(rng).to_directed()
            graph.add_node(0, op=self.op, stage=0)
            return graph

    settings = {"space": "single", "max_params": 3000, "budgets": [3, 6], "batch_size": 8, "augment": "none"}
    settings |= {"learning_rate": 0.1, "method": "bohb"}
    starts = [{"op": "blind"}, {"op": "conv3x3"}]
    study = nago.search(plain_folder(), objectives=objective, start_from=starts, trials=3, **settings, **ON_CPU)
    blind, seeing, promoted = study.trials
    assert blind.metrics["val_error"] == 0.5
    assert seeing.metrics["val_accuracy"] == 1 - seeing.metrics["val_error"] > 0.7
    assert (promoted.parent, promoted.budget) == (seeing.id, 6)
    assert study.best().config == {"op": "conv3x3"}
    assert study.ranking()[-1].id == blind.id


@in_both
def test_the_rate_decays_over_the_whole_run_and_not_within_each_epoch(folder, where):
    """Clipped this far, every gradient has the same norm, so an update's length shows its rate."""
    seen = seen_in(where, folder, grad_clip=0.01, epochs=3, schedule="linear")
    rates = [float(seen.update(step).norm()) / 0.01 for step in range(5)]
    assert rates == pytest.approx([0.1 * (6 - step) / 6 for step in range(5)], rel=1e-2)


def test_the_step_sees_pixels_normalised_by_the_training_images_alone():
    pixels = torch.randint(256, (24, 8, 8, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8).numpy()
    labels = torch.arange(24).numpy() % 2
    data = nago.Dataset(nago.Split(pixels[:16] // 4, labels[:16]), nago.Split(pixels[16:], labels[16:]), ["a", "b"])
    with probe() as seen:
        nago.fit(ARCH, data, **BASE | {"epochs": 1}, **ON_CPU)
    std, mean = torch.std_mean(torch.cat([step.images for step in seen.steps]), (0, 2, 3), correction=0)
    assert [*mean.tolist(), *std.tolist()] == pytest.approx([0, 0, 0, 1, 1, 1], abs=1e-3)
