"""Signals, and images that are not square or have more than 8 bits."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import VERSION_1, create_baseline
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import nago
from nago.architecture.plan import OPERATIONS
from nago.data import augment

CPU = torch.device("cpu")
SIZES = [(1, 5), (1, 46), (1, 700), (12, 40), (33, 9), (2, 30)]


def waves(count=200, length=40):
    """Two channels, of which the second has one of three frequencies."""
    rng = np.random.default_rng(0)
    y = np.arange(count) % 3 - 1
    x = rng.normal(size=(count, length, 2))
    x[..., 1] += 3 * np.sin((y[:, None] + 2) * 0.5 * np.arange(length) + rng.uniform(0, 7, (count, 1)))
    return {"x_train": x[30:], "y_train": y[30:], "x_test": x[:30], "y_test": y[:30]}


def drawn(seed):
    size = SIZES[seed % len(SIZES)]
    name = "hnag-full-small" if seed % 5 == 0 else "hnag-plus"
    space = nago.SearchSpace.named(name, size, max_params=3e6 if size[0] == 1 else 3e5)
    config = space.sample(np.random.default_rng(seed))
    return space.blueprint.generator(config).sample(seed, size, channels=1 + seed % 7, classes=3)


@pytest.mark.parametrize("seed", range(18))
def test_a_sample_of_any_shape_costs_what_was_counted(seed):
    arch = drawn(seed)
    model = nago.create_model(arch, tuned=False).eval()
    with FlopCounterMode(display=False) as counter:
        assert model(torch.randn(1, *arch.input_shape)).shape == (1, 3)
    counted = nago.count_costs(arch)
    assert counted.flops == counter.get_total_flops()
    assert counted.params == sum(weight.numel() for weight in model.parameters())
    statistics = sum(norm.num_features for norm in model.modules() if isinstance(norm, nn.BatchNorm2d)) * 4 / 2**20
    assert counted.memory + statistics == pytest.approx(nago.count_costs(model).memory, rel=0.06)
    arch.save("arch.json")
    assert nago.Architecture.load("arch.json") == arch
    assert json.loads(Path("arch.json").read_text())["version"] == 3


@pytest.mark.parametrize("size", [(1, 37), (9, 22)])
@pytest.mark.parametrize("downsample", ["max", "blur", "stride"])
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiler)])
def test_fused_steps_give_the_plain_gradients(size, downsample, compile):
    generator = nago.PlusGenerator("er:n=4,p=0.6", 2e5, ops=list(OPERATIONS.entries), downsample=downsample, dilation=2)
    arch = replace(generator, activation="silu").sample(len(downsample), size)
    plain = nago.create_model(arch, tuned=False)
    fused = nago.create_model(arch, compile=compile)
    fused.load_state_dict(plain.state_dict())
    x = torch.randn(16, *arch.input_shape, generator=torch.Generator().manual_seed(0))
    gradients = []
    for model in plain, fused:
        model(x).square().sum().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert torch.dist(*gradients) < 0.01 * gradients[0].norm()


def test_a_signals_kernel_length_and_dilation_are_searched_and_reach_its_convolutions():
    for name in "hnag-plus-small", "hnag-small":
        assert not {"kernel_size", "dilation"} & nago.SearchSpace.named(name).keys.keys()
        space = nago.SearchSpace.named(name, (1, 64))
        generator = space.blueprint.generator(
            space.sample(np.random.default_rng(0)) | {"kernel_size": 6, "dilation": 3}
        )
        model = nago.create_model(generator.sample(0, (1, 64)))
        for part, dilation in (model.stem, 1), (model.nodes, 3):
            layers = [layer for layer in part.modules() if isinstance(layer, nn.Conv2d) and layer.kernel_size != (1, 1)]
            assert {(layer.kernel_size, layer.dilation[1]) for layer in layers} == {((1, 7), dilation)}
        assert generator.sample(0, 32).to_dict().keys().isdisjoint(["kernel_size", "dilation"])


def test_inception_time_has_the_papers_layers():
    """With odd kernels: six modules of 32 filters a branch, and two shortcuts."""
    first = 32 * (39 + 19 + 9) + 32 + 256
    later = 2 * 128 * 32 + 32 * 32 * (39 + 19 + 9) + 256
    shortcuts = 128 + 128 * 128 + 2 * 256
    assert nago.count_costs(create_baseline("InceptionTime", (1, 50), 2)).params == first + 5 * later + shortcuts + 258
    for name, shape in ("resnet20", (1, 50)), ("inceptiontime", (3, 8, 8)):
        with pytest.raises(nago.ConfigError, match=f"{name} takes"):
            create_baseline(name, shape, 2)


@pytest.mark.slow
def test_signals_go_from_a_search_to_onnx(cli):
    given = waves()
    np.savez("data.npz", **given)
    assert "length 40" in cli("data", "check", "data.npz").stdout
    small = "--space=hnag-plus-small", "--max-params=20k", "--budgets=1", "--trials=2", "--no-compile"
    baselines = "--baseline=speedrun", "--baseline=inceptiontime"
    cli("search", "--dataset=data.npz", "--layout=nlc", *small, "--dry-run")
    cli("search", "--dataset=data.npz", "--layout=nlc", *small, *baselines, "--latency=onnx", "--output=s")
    cli("search", "s", "--trials=3")
    assert [row["state"] for row in nago.load_study("s").baselines()] == ["done", "done"]
    cli("report", "s")
    cli("sample", "s", "--output=a.json")
    assert "2x40 to 3" in cli("info", "a.json", "--latency").stdout
    cli("draw", "a.json")
    cli("train", "s", "--epochs=10", "--batch-size=16", "--augment=warp", "--no-compile", "--output=run")
    assert nago.evaluate("run")["test_accuracy"] > 0.9

    np.save("new.npy", given["x_test"].transpose(0, 2, 1))
    cli("predict", "run", "new.npy", "--output", "found.csv")
    found = pd.read_csv("found.csv")
    assert (found["class"] == given["y_test"]).mean() > 0.9
    assert [row["probability"] for row in nago.predict("run", given["x_test"])] == pytest.approx(
        list(found.probability)
    )
    session = onnxruntime.InferenceSession(nago.export("run", "model.onnx"))
    notes = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    signals = ((given["x_test"] - notes["mean"]) / notes["std"]).transpose(0, 2, 1).astype(np.float32)
    [logits] = session.run(None, {"images": signals})
    np.testing.assert_allclose(torch.tensor(logits).softmax(1).amax(1), found.probability, atol=1e-4)


@pytest.mark.slow
def test_a_network_for_signals_is_refined():
    np.savez("data.npz", **waves())
    arch = nago.PlusGenerator("er:n=3,p=0.5", 3e4).sample(0, (1, 40), 2, 3)
    study = nago.refine(arch, dataset="data.npz", epochs=1, trials=3, pool=4, pairs=4, compile=False, output="r")
    assert nago.resume("r", trials=4).sample()[0].input_shape == (2, 40)
    assert [trial.state for trial in study.trials] == ["done"] * 3


def test_a_module_of_your_own_gets_signals_as_conv1d_takes_them(caplog):
    model = nn.Sequential(nn.Conv1d(2, 8, 9), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 3))
    data = nago.Dataset.from_arrays(**waves())
    assert nago.fit(model, data, epochs=10, batch_size=16, cutmix=1).test_accuracy > 0.9
    with pytest.raises(nago.ConfigError, match="colours of 8-bit images"):
        nago.fit(model, data, augment="strong")


def test_predict_names_arrays_that_do_not_fit():
    np.savez("data.npz", **waves())
    nago.fit("speedrun", "data.npz", epochs=1, output="run")
    x = waves()["x_test"]
    for bad, cause in (
        (x[:, :30], r"takes rows of \(2, 40\)"),
        (x[0, 0], "takes rows"),
        (x * np.nan, r"\[0\] holds nan"),
    ):
        with pytest.raises(nago.ConfigError, match=cause):
            nago.predict("run", bad)
    nago.predict("run", torch.tensor(x))
    with pytest.raises(nago.ConfigError, match="trained on values from"):
        nago.predict("run", 1000 * x)
    with pytest.raises(nago.ConfigError, match="signals are not resized"):
        nago.load_dataset("data.npz", image_size=(1, 20))


def test_a_class_that_is_a_formula_stays_text_in_the_csv_file():
    given = waves()
    names = ["=1+1", "-1", "@x"]
    data = nago.Dataset.from_arrays(given["x_train"], given["y_train"] + 1, class_names=names)
    nago.fit("speedrun", data, epochs=1, output="run")
    nago.predict("run", given["x_test"][:1], output="found.csv")
    assert set(pd.read_csv("found.csv", dtype=str).filter(like="class").iloc[0]) == {"'=1+1", "-1", "'@x"}


@given(st.integers(0, 999))
def test_a_warp_is_a_stretch_and_a_shift_that_all_channels_share(seed):
    ramp = torch.arange(100.0).view(1, 1, 100, 1)
    warped = augment.warp(torch.cat([ramp, torch.ones_like(ramp)], 3), torch.Generator().manual_seed(seed))[0, 0]
    gain = warped[:, 1]
    times = warped[:, 0] / gain
    steps = times[25:75].diff()
    assert 0.9 <= gain.min() == gain.max() <= 1.1
    assert steps.std() < 1e-4 < abs(steps.mean() - 1) <= 0.2
    assert abs(times[49:51].mean() - 49.5) <= 10


@pytest.mark.parametrize(("size", "shifts"), [((1, 16), 5), ((8, 16), 15)])
def test_a_shift_follows_each_side_and_never_mirrors(size, shifts):
    x = np.zeros((400, *size, 1))
    x[:, size[0] // 2, 7:9, 0] = 1, 2
    batches = nago.Batches(nago.Split(x, np.zeros(400, int)), size, [0], [1], CPU)
    found = next(batches.shuffled(400, "shift", 0, seed=0))[0].flatten(1)
    assert len(found.argmax(1).unique()) == shifts
    assert (found.gather(1, found.argmax(1, keepdim=True) - 1) == 1).all()


def test_long_runs_mask_an_eighth_of_a_signal():
    def cutout(epochs, **given):
        return nago.Recipe.suited({"recipe": "fast", "epochs": epochs} | given, "shift", (1, 80), 100).cutout

    assert (cutout(5), cutout(10), cutout(50, augment="none"), cutout(1, augment="mask")) == (0, 10, 0, 10)
    masked = augment.cut_out(torch.ones(200, 1, 80, 2), 10, torch.Generator().manual_seed(0))
    assert set((masked == 0).sum(2).flatten().tolist()) == set(range(5, 11))


def marks_at_the_ends(size, deep=False):
    rng = np.random.default_rng(0)
    for name, column in ("left", 0), ("none", None):
        Path("images", name).mkdir(parents=True)
        for index in range(20):
            pixels = rng.integers(1000, 1010, size, np.uint16) if deep else rng.integers(50, size=size, dtype=np.uint8)
            if column is not None:
                pixels[:, :3] += 100
            Image.fromarray(pixels).save(f"images/{name}/{index}.png")


@pytest.mark.parametrize("deep", [False, True])
def test_a_long_or_deep_image_keeps_its_ends_and_its_levels(deep, caplog):
    marks_at_the_ends((16, 48), deep)
    data = nago.load_dataset("images")
    assert data.info == nago.describe_dataset("images")
    assert data.shape == (3, 16, 48)
    stored = {image[..., 0].astype(int).tobytes() for part in (data.train, data.test) for image in part.images}
    assert stored == {np.asarray(Image.open(path), int).tobytes() for path in Path("images").glob("*/*")}
    assert "WARNING" not in caplog.text
    assert nago.load_dataset("images", splits_of=VERSION_1).shape == (3, 16, 16)


@pytest.mark.parametrize("deep", [False, True])
def test_the_ends_of_a_long_or_deep_image_are_learnt_and_predicted(deep):
    marks_at_the_ends((16, 48), deep)
    assert nago.fit("speedrun", "images", epochs=8, batch_size=8, output="run").test_accuracy == 1
    assert {row["class"] for row in nago.predict("run", "images/left")} == {"left"}
    assert nago.predict("run", np.asarray(Image.open("images/none/0.png"))[None])[0]["class"] == "none"


def test_a_given_size_shows_the_whole_image_and_a_large_one_keeps_its_proportions(cli):
    marks_at_the_ends((200, 800))
    assert nago.describe_dataset("images").image_size == (112, 448)
    train = nago.load_dataset("images", image_size="10x200").train
    assert train.images[train.labels == 0][:, :, 0].min() > train.images[train.labels == 1].max()
    cli("sample", "--preset=cifar10", "--max-params=1e5", "--image-size=10x200", "--output=a.json")
    assert nago.Architecture.load("a.json").input_shape == (3, 10, 200)
    assert "HEIGHTxWIDTH" in cli("sample", "--preset=cifar10", "--image-size=3x10x200", status=2).stderr
