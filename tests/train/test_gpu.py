import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DIGITS_ARCH, VARIED, python
from properties import images_for

import nago
from nago.models.spec import SampledModel
from nago.train import fit
from nago.train.lesson import Lesson

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["auto", "float16", "float32"])
@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"recipe": "paper"},
        {"optimizer": "adamw"},
        {"mixup": 0.2, "class_weights": "balanced"},
        {"drop_path": 0.2, "aux_weight": 0.4},
        pytest.param({"compile": True, "backend": "graph"}, marks=pytest.mark.slow),
        {"backend": "graph"},
        {"low_memory": True},
    ],
)
def test_the_step_is_replayed_and_learns(precision, extra):
    result = nago.fit(DIGITS_ARCH, epochs=8, device="cuda", precision=precision, **{"backend": "triton"} | extra)
    assert (result.metrics["backend"], result.metrics["cuda_graph"]) == (extra.get("backend", "triton"), True)
    assert result.test_accuracy > 0.9


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tuned_logits_and_gradients_equal_the_plain_ones(compile):
    arch, found = VARIED.sample(), []
    for options in {"tuned": False}, {"compile": compile}:
        torch.manual_seed(0)
        model = nago.create_model(arch, **options).to("cuda", torch.float64)
        logits = model(images_for(arch, 4).to("cuda", torch.float64))
        found.append([logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))])
    torch.testing.assert_close(*found)


def test_every_back_end_passes_its_trial():
    metrics = nago.fit(DIGITS_ARCH, epochs=1, device="cuda").metrics
    assert [verdict["sound"] for verdict in metrics["backend_verdicts"].values()] == [True] * 3


@pytest.mark.parametrize("name", ["paper", "large"])
def test_the_triton_back_end_is_accepted_on_several_streams_in_a_large_network(name):
    arch = nago.BENCHMARK_GENERATORS[name].sample(0, image_size=8, channels=1)
    assert nago.fit(arch, epochs=1, device="cuda", backend="triton", drop_path=0.1).metrics["backend"] == "triton"


def test_no_step_waits_for_the_device():
    def on_step(done, total):
        torch.cuda.set_sync_debug_mode("error" if done < total else "default")

    try:
        assert nago.fit(
            DIGITS_ARCH, epochs=1, augment="crop", cutout=2, device="cuda", backend="triton", on_step=on_step
        ).history
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_checkpoint_from_the_gpu_resumes_without_one():
    with pytest.raises(ZeroDivisionError):
        nago.fit(
            DIGITS_ARCH,
            epochs=6,
            device="cuda",
            backend="triton",
            output="run",
            on_epoch=lambda epoch: 1 / (epoch["epoch"] - 3),
        )
    code = "import nago; print(nago.fit('run/architecture.json', epochs=6, output='run').test_accuracy)"
    assert float(python(code, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})) > 0.9


def test_training_goes_on_after_a_capture_has_failed():
    def loss(logits, labels):
        labels[0].item()  # A capture allows no read.
        return torch.nn.functional.cross_entropy(logits, labels)

    result = nago.fit(DIGITS_ARCH, epochs=8, device="cuda", backend="triton", drop_path=0.1, loss=loss)
    assert not result.metrics["cuda_graph"]
    assert result.test_accuracy > 0.9


def test_padded_pools_have_the_gradients_that_they_have_on_the_cpu():
    arch, found = replace(VARIED, ops="pool3x3").sample(), []
    for device in "cpu", "cuda":
        torch.manual_seed(0)
        model = nago.create_model(arch).to(device, torch.float64)
        logits = model(images_for(arch, 4).to(device, torch.float64))
        found.append(torch.autograd.grad(logits.square().sum(), list(model.parameters())))
    torch.testing.assert_close(*found, check_device=False)


def test_a_teachers_targets_train_a_replayed_step():
    data = nago.load_dataset("digits")
    lesson = Lesson("teacher", Path("lesson.npz").absolute(), None)
    lesson.write(data.train.keys, np.eye(10, dtype=np.float32)[data.train.labels[data.train.rows]])
    spec = fit.plan_training(SampledModel(DIGITS_ARCH), {"epochs": 8, "device": "cuda", "backend": "graph"})
    result = fit.run_training(replace(spec, lesson=lesson))
    assert result.metrics["cuda_graph"] and result.test_accuracy > 0.8
