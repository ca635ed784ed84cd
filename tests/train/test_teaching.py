"""Training by a teacher's targets, on inputs without labels, and against the clock."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, image_folder
from PIL import Image

import nago
from nago.data.unlabelled import Unlabelled
from nago.models.spec import SampledModel
from nago.train import fit, loop, step
from nago.train.lesson import Lesson, TaughtBatches

NETWORK = SampledModel(nago.PlusGenerator(max_params=5_000).sample(image_size=12, classes=2))


@pytest.fixture
def colours():
    return nago.load_dataset(image_folder(Path("colours"), count=40))


def planned(**settings):
    return fit.plan_training(
        NETWORK, {"dataset": Path("colours").absolute(), "epochs": 6, "batch_size": 16, "device": "cpu"} | settings
    )


def lesson_on_green(colours, target):
    """The teacher is unsure of every labelled image, and gives each green one that `target`."""
    green = Unlabelled.beside(image_folder(Path(f"green-{target}"), ("green",), count=48), colours, seed=0)
    lesson = Lesson("teacher", Path(f"lesson-{target}.npz").absolute(), green)
    targets = np.concatenate([np.full((len(colours.train), 2), 0.5), np.eye(2)[[target] * len(green)]])
    lesson.write(np.concatenate([colours.train.keys, green.keys]), targets.astype(np.float32))
    return lesson


@pytest.mark.parametrize("target", [0, 1])
def test_a_student_learns_the_labels_and_what_its_teacher_says_of_other_inputs(colours, target):
    spec = planned(epochs=20, output=Path("run").absolute())
    result = fit.run_training(replace(spec, lesson=lesson_on_green(colours, target)))
    assert result.test_accuracy == 1
    assert {row["label"] for row in nago.predict("run", f"green-{target}")} == {target}


def test_a_teacher_that_runs_in_16_bits_gives_float32_outputs(colours):
    spec = planned(precision="bfloat16")
    teacher = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 12 * 12, 2))
    assert fit.outputs_on(teacher, spec, colours.train).dtype == torch.float32


def test_an_epoch_has_each_input_once_with_a_target_half_way_from_its_label_to_the_teachers(colours):
    def batches_of(split):
        return nago.Batches(split, 12, (0, 0, 0), (1, 1, 1), torch.device("cpu"))

    taught = TaughtBatches(lesson_on_green(colours, 1), colours, batches_of, torch.device("cpu"))
    images, targets = map(
        torch.cat, zip(*taught.shuffled(len(colours.train) + 48, "none", 0, 0, 0, taught.generator(0)), strict=True)
    )
    expected = torch.tensor([[0.25, 0.75], [0, 1], [0.75, 0.25]])[images.mean((2, 3)).argmax(1)]
    assert len(images.unique(dim=0)) == len(images) == len(colours.train) + 48
    torch.testing.assert_close(targets, expected)


def test_a_taught_run_resumes_to_the_same_weights_and_refuses_another_lesson(colours):
    def stop(metrics):
        if metrics["epoch"] == 2:
            raise KeyboardInterrupt

    spec = replace(planned(epochs=3, output=Path("run").absolute()), lesson=lesson_on_green(colours, 0))
    with pytest.raises(KeyboardInterrupt):
        fit.run_training(spec, stop)
    with pytest.raises(nago.ConfigError, match="lesson"):
        fit.run_training(replace(spec, lesson=lesson_on_green(colours, 1)))
    assert_same_weights(fit.run_training(spec).model, fit.run_training(replace(spec, folder=None)).model)


def test_unlabelled_inputs_lose_copies_broken_files_and_all_that_the_data_hold(colours, caplog):
    more = image_folder(Path("more"), ("green",), count=5)
    for file in Path("colours/red").iterdir():  # In another format, and under another name.
        Image.open(file).save(more / f"copy of {file.stem}.bmp")
    Image.open(more / "green/0.png").save(more / "again.tif")
    (more / "broken.jpg").write_bytes(b"no image")
    found = Unlabelled.beside(more, colours, seed=0)
    assert (len(found), found.known) == (5, 40)
    assert "broken.jpg" in caplog.text


def test_unlabelled_arrays_are_read_as_the_training_arrays_were():
    x = np.random.default_rng(0).integers(256, size=(30, 3, 8, 8), dtype=np.uint8)
    data = nago.Dataset.from_arrays(x[:10], np.arange(10) % 2, x[10:20], np.arange(10) % 2, layout="nchw")
    np.save("more.npy", x[5:])
    found = Unlabelled.beside(Path("more.npy"), data, seed=0)
    np.testing.assert_array_equal(found.split(data).array, x[5:][found.rows].transpose(0, 2, 3, 1))
    assert sorted(found.rows + 5) == list(range(20, 30))


@pytest.mark.parametrize(
    ("array", "cause"),
    [(np.zeros((4, 8, 8), np.uint8), "needs the axes"), (np.ones((4, 12, 12, 3)), "Save both in one type")],
)
def test_unlabelled_arrays_of_another_kind_are_refused(colours, array, cause):
    np.save("more.npy", array)
    with pytest.raises(nago.ConfigError, match=cause):
        Unlabelled.beside(Path("more.npy"), colours, seed=0)


@pytest.mark.parametrize(("seconds", "steps"), [(1_000, 49), (24, 24), (4, 4)])
def test_a_run_that_is_behind_its_clock_leaves_batches_out_and_still_ends_its_schedule(
    colours, monkeypatch, seconds, steps
):
    rates = []
    clock = SimpleNamespace(perf_counter=lambda: len(rates))  # Each step takes a second.
    set_rate = step.Step.set_rate
    monkeypatch.setattr(step.Step, "set_rate", lambda self, rate: (rates.append(rate), set_rate(self, rate)))
    for module in fit, loop:
        monkeypatch.setattr(module, "time", clock)
    spec = replace(planned(batch_size=8, train_size=56, epochs=7, backend="plain"), seconds=seconds)
    result = fit.run_training(spec)
    assert len(rates) == pytest.approx(steps, abs=2)
    assert result.history[-1]["epoch"] == 7 and rates[-1] == spec.recipe.rate_at(48, 7)
    assert sum(epoch["images_per_second"] * epoch["seconds"] for epoch in result.history) == pytest.approx(
        8 * len(rates)
    )


def test_turning_gives_each_of_the_eight_views_about_as_often():
    image = np.random.default_rng(0).integers(256, size=(1, 4, 4, 1), dtype=np.uint8)
    views = [np.rot90(one, turns).tobytes() for one in (image[0], image[0, ::-1]) for turns in range(4)]
    batches = nago.Batches(nago.Split(image.repeat(800, 0), np.zeros(800, int)), 4, (0,), (1,), torch.device("cpu"))
    [(found, _)] = batches.shuffled(800, "turn", 0, seed=0)
    counts = np.bincount([views.index((255 * one).round().byte().numpy().tobytes()) for one in found], minlength=8)
    assert counts.min() > 70
