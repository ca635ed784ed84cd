import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import DIGITS_ARCH, TINY, VARIED, assert_same_weights, image_folder, python
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nago
from nago.core import machine
from nago.models import spec
from nago.models.modules import memory_format
from nago.models.network import Network
from nago.train.step import Step

QUICK = {"train_size": 200, "batch_size": 50, "device": "cpu"}
CPU = torch.device("cpu")


class Stop(Exception):
    pass


def stop_at(step):
    def on_step(done, total):
        if done == step:
            raise Stop

    return on_step


def make_step(tuned=True, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    recipe = nago.Recipe.suited({"recipe": "paper", "drop_path": 0.2, "aux_weight": 0.4} | settings, "crop", 8, 100)
    model = nago.create_model(VARIED.sample(image_size=8), tuned, recipe.aux_weight > 0, recipe.drop_path)
    return Step(model, recipe, CPU, dtype, layout=memory_format(model, (3, 8, 8), tuned, CPU), fused=tuned)


def batch():
    return torch.randn(6, 3, 8, 8), torch.randint(10, (6,))


@pytest.mark.parametrize("settings", [{}, {"backend": "plain"}, {"low_memory": True}, {"precision": "bfloat16"}])
def test_a_small_network_learns_the_digits(settings):
    epochs = []
    result = nago.fit(DIGITS_ARCH, epochs=10, on_epoch=epochs.append, **settings)
    assert result.test_accuracy > 0.9
    assert [epoch["epoch"] for epoch in epochs] == list(range(1, 11))
    assert len(nago.load_dataset("digits").train) + result.test_images == 1797


@pytest.mark.parametrize("tuned", [False, True])
def test_steps_equal_a_textbook_sgd_loop(tuned):
    step, reference = make_step(tuned, drop_path=0), make_step(False, drop_path=0).model.double()
    step.model.classifier[0].p = reference.classifier[0].p = 0
    sgd = torch.optim.SGD(reference.parameters(), 1e-3, momentum=0.9, weight_decay=3e-4)
    start = torch.nn.utils.parameters_to_vector(reference.parameters()).detach()
    step.set_rate(1e-3)
    for images, labels in batch(), batch():
        step(images, labels)
        sgd.zero_grad()
        logits, tower = reference(images.double())
        (F.cross_entropy(logits, labels) + 0.4 * F.cross_entropy(tower, labels)).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 5)
        sgd.step()
    found, expected = (torch.cat([x.flatten() for x in model.parameters()]) for model in (step.model, reference))
    assert (found - expected).norm() < 0.01 * (expected - start).norm()


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiler)])
def test_a_resumed_run_ends_with_identical_weights(compile):
    settings = QUICK | {"epochs": 4, "augment": "crop", "cutout": 2, "drop_path": 0.3, "aux_weight": 0.4}
    whole = nago.fit(DIGITS_ARCH, compile=compile, **settings)
    with pytest.raises(Stop):
        nago.fit(DIGITS_ARCH, output="run", compile=compile, on_step=stop_at(10), **settings)
    epochs = []
    resumed = nago.fit(DIGITS_ARCH, output="run", compile=compile, on_epoch=epochs.append, **settings)
    assert [epoch["epoch"] for epoch in epochs] == [3, 4]
    assert_same_weights(resumed.model, whole.model)


@pytest.mark.parametrize("first", [False, True])
def test_a_checkpoint_of_one_path_resumes_on_the_other(first):
    settings = QUICK | {"epochs": 2, "precision": "float32", "learning_rate": 0.01}
    with pytest.raises(Stop):
        nago.fit(DIGITS_ARCH, output="run", backend="auto" if first else "plain", on_step=stop_at(5), **settings)
    mixed, whole = (
        nago.fit(DIGITS_ARCH, output="run", backend="plain" if first else "auto", **settings),
        nago.fit(DIGITS_ARCH, **settings),
    )
    torch.testing.assert_close(mixed.model.state_dict(), whole.model.state_dict(), atol=2e-3, rtol=1e-2)


def test_a_run_refuses_other_settings_and_keeps_its_result():
    first = nago.fit(DIGITS_ARCH, epochs=1, output="run", **QUICK)
    with pytest.raises(nago.ConfigError, match="epochs was 1 and is now 2"):
        nago.fit(DIGITS_ARCH, epochs=2, output="run", **QUICK)
    with pytest.raises(nago.ConfigError, match="another architecture"):
        nago.fit(VARIED.sample(0, 8, 1), epochs=1, output="run", **QUICK)
    assert nago.fit(DIGITS_ARCH, epochs=1, output="run", on_step=stop_at(1), **QUICK).metrics == first.metrics


def test_a_moved_run_gives_the_same_logits_in_a_new_process(tmp_path):
    image_folder(tmp_path / "project" / "images")
    result = nago.fit(TINY.sample(0, 12, 3, 2), "project/images", epochs=2, aux_weight=0.4, output="project/run")
    shutil.move("project", "moved")
    code = (
        "import json, torch, nago; m = nago.load_model('moved/run'); "
        "print(json.dumps([m(torch.ones(1, 3, 12, 12)).tolist(), m.class_names, m.mean, nago.evaluate('moved/run')]))"
    )
    logits, names, mean, score = json.loads(python(code))
    torch.testing.assert_close(torch.tensor(logits), result.model(torch.ones(1, 3, 12, 12)))
    assert names == ["blue", "red"]
    assert mean == pytest.approx(nago.load_dataset("moved/images").train.images.mean((0, 1, 2)) / 255, abs=1e-4)
    assert score["test_loss"] == pytest.approx(result.metrics["test_loss"])


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


def test_a_checkpoint_cannot_run_code():
    with pytest.raises(Stop):
        nago.fit(DIGITS_ARCH, epochs=2, output="run", on_step=stop_at(5), **QUICK)
    torch.save({"model": Planted()}, "run/checkpoint.pt")
    with pytest.raises(nago.ConfigError, match=r"checkpoint\.pt"):
        nago.fit(DIGITS_ARCH, epochs=2, output="run", **QUICK)
    assert not Path("planted").exists()


def test_divergence_is_an_error():
    with pytest.raises(nago.TrainingError, match="diverged"):
        nago.fit(DIGITS_ARCH, epochs=2, learning_rate=1e30, grad_clip=0, **QUICK)


@pytest.mark.slow
def test_a_batch_that_does_not_fit_is_split_and_that_is_recorded(monkeypatch, caplog):
    forward = Network.forward

    def cramped(model, images):
        if model.training and len(images) > 15:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(model, images)

    monkeypatch.setattr(Network, "forward", cramped)
    result = nago.fit(DIGITS_ARCH, epochs=3, batch_size=50)
    assert result.metrics["batch_splits"] == 4
    assert result.test_accuracy > 0.8
    assert "4 parts" in caplog.text


def test_a_batch_is_split_before_the_host_runs_out_of_memory(monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", lambda: nago.count_costs(DIGITS_ARCH).memory * 2**20 * 50)
    assert nago.fit(DIGITS_ARCH, epochs=1, **QUICK).metrics["batch_splits"] == 2


def test_the_parts_of_a_batch_add_up_to_its_gradient():
    (images, labels), found = batch(), []
    for splits in 1, 3:
        step = make_step(drop_path=0, aux_weight=0)
        step.splits = splits
        step.model.eval()  # BatchNorm's statistics would differ between the parts.
        step(images, labels)
        found.append(step.state()["momentum"])
    torch.testing.assert_close(*found)


@pytest.mark.compiler
def test_only_runs_that_repay_it_compile(monkeypatch):
    monkeypatch.setattr(spec, "COMPILE_FROM_MIB", nago.count_costs(DIGITS_ARCH).memory * 300)
    runs = [{"epochs": 1}, {"epochs": 2}, {"epochs": 1, "compile": True}, {"epochs": 2, "compile": False}]
    assert [nago.fit(DIGITS_ARCH, **run, **QUICK).metrics["compiled"] for run in runs] == [False, True, True, False]


def test_training_leaves_the_global_random_state_alone():
    before = torch.get_rng_state()
    nago.fit(DIGITS_ARCH, epochs=1, **QUICK)
    assert torch.equal(before, torch.get_rng_state())


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append((function, [x.shape for x in tree_leaves(result) if isinstance(x, torch.Tensor)]))
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("fused", "optimizer"), [(False, "sgd"), (True, "sgd"), (False, "muon"), (False, "adamw")])
def test_a_step_has_fixed_shapes_and_reads_nothing_back(dtype, fused, optimizer, monkeypatch):
    from nago.models.blocks import Plain

    step, traces = make_step(dtype=dtype, optimizer=optimizer), []
    if not fused:  # As on a GPU without --compile.
        monkeypatch.setattr(step.model, "execution", lambda images: Plain())
    for rate in 0.1, 0.5:
        images, labels = batch()
        step.set_rate(rate / 100)
        step.model.set_drop_path(rate)
        with Trace() as trace:
            step(images, labels)
        traces.append(trace.calls)
    assert traces[0] == traces[1]
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert [function for function, _ in traces[0] if reads & set(function.tags)] == []


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": 0}, "epochs must be"),
        ({"batch_size": 1}, "batch_size"),
        ({"device": "cuda:99"}, "GPUs"),
        ({"dataset": "CIFAR-10"}, "1 channels"),
        ({"train_size": 10**6}, "train_size"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, named):
    with pytest.raises(nago.ConfigError, match=named):
        nago.fit(DIGITS_ARCH, output="run", **settings)
    assert not Path("run").exists()


@pytest.mark.cifar
@pytest.mark.slow
def test_a_short_run_on_cifar10_learns():
    arch = nago.Generator("chain:n=3", bottom="chain:n=2", max_params=30_000).sample()
    result = nago.fit(arch, os.environ["NAGO_CIFAR10"], train_size=4000, epochs=3, batch_size=64, compile=True)
    assert result.test_images == 10_000
    assert result.test_accuracy > 0.35
    assert result.model.mean == pytest.approx([0.491, 0.482, 0.447], abs=0.01)  # The published means.
