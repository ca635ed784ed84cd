"""A network on a trunk: its frozen epochs on cached maps, and the tuning of all of it."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, image_folder, saved_weights, trunk_network
from PIL import Image
from safetensors.torch import load_file

import nago
from nago.train import maps as train_maps

FROZEN = {"device": "cpu", "precision": "float32", "compile": False, "batch_size": 8, "epochs": 2, "tune_epochs": 0}
FROZEN |= {"augment": "flip"}
TUNED = FROZEN | {"tune_epochs": 2, "val_size": 8}


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NAGO_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def colours():
    return image_folder(Path("colours"), count=20)


@pytest.fixture(scope="module")
def arch(tmp_path_factory):
    def keep_the_signal(model):
        for norm in filter(lambda layer: isinstance(layer, torch.nn.BatchNorm2d), model.modules()):
            torch.nn.init.ones_(norm.weight)

    return trunk_network(saved_weights("test_resnet", tmp_path_factory.mktemp("weights"), 0.08, keep_the_signal))


def entries():
    return {path.parent.name: path.stat().st_ino for path in Path("cache/maps").glob("*/maps.f16")}


def trunk_is_as_pretrained(model):
    theirs = load_file(Path(model.arch.trunk.weights.name, "model.safetensors"))
    return all(torch.equal(x, theirs[name]) for name, x in model.trunk.network.state_dict().items())


def with_trunk_calls(train):
    """How many images pass through a trunk while `train` takes its steps."""
    counts, at_last_step = [], []

    def count(module, inputs):
        counts.extend([len(inputs[0])] * (type(module).__name__ == "TrunkModule"))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        train(lambda *_: at_last_step.append(sum(counts)))
    return at_last_step[-1]


def test_a_frozen_trunk_keeps_its_weights_and_statistics(arch, colours):
    result = nago.fit(arch, colours, **FROZEN)
    assert (trunk_is_as_pretrained(result.model), result.test_accuracy) == (True, 1)


def test_each_view_passes_the_trunk_once_for_all_epochs_and_trainings(arch, colours):
    def calls(seed):
        return with_trunk_calls(lambda on_step: nago.fit(arch, colours, on_step=on_step, seed=seed, **FROZEN))

    first, second = calls(seed=0), calls(seed=1)
    assert (first, second) == (2 * len(nago.load_dataset(colours).train), 0)


def test_the_cached_views_are_the_images_and_their_mirror_images(arch, colours):
    nago.fit(arch, colours, **FROZEN)
    data = nago.load_dataset(colours, image_size=32)
    pixels = torch.tensor(data.train.images[data.train.rows]) / 255
    images = ((pixels - torch.tensor([0.1, 0.2, 0.6])) / torch.tensor(arch.trunk.weights.config["std"])).permute(
        0, 3, 1, 2
    )
    trunk = nago.create_model(arch).trunk
    expected = [trunk(x).permute(0, 2, 3, 1).flatten().numpy() for x in (images, images.flip(3))]
    stored = [np.fromfile(path, np.float16) for path in Path("cache/maps").glob("*/maps.f16")]
    assert sorted([np.allclose(one, x, rtol=2e-3, atol=1e-2) for x in expected] for one in stored) == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("augment", "epochs", "views"),
    [("none", 16, 1), ("flip", 16, 2), ("shift", 2, 2), ("light", 2, 2), ("light", 16, 3)],
)
def test_a_longer_run_with_more_augmentation_has_more_views(arch, colours, augment, epochs, views):
    nago.fit(arch, colours, **FROZEN | {"augment": augment, "epochs": epochs, "batch_size": 24})
    assert len({path.read_bytes() for path in Path("cache/maps").glob("*/maps.f16")}) == views


def test_cached_maps_train_and_validate_as_maps_that_are_computed_as_they_go(arch, colours):
    settings = FROZEN | {"augment": "none", "val_size": 8, "optimizer": "sgd", "learning_rate": 0.01}
    cached, computed = (nago.fit(arch, colours, map_cache=bound, **settings).history[-1] for bound in (1, 0))
    for name in "train_loss", "val_loss":
        assert cached[name] == pytest.approx(computed[name], rel=0.01)


@pytest.mark.parametrize(("views_in_bound", "stored"), [(2.5, 2), (1.5, 0)])
def test_past_its_bound_a_training_takes_fewer_views_or_none(arch, colours, views_in_bound, stored):
    view = len(nago.load_dataset(colours).train) * arch.trunk.width * np.prod(arch.trunk.sides) * 2
    settings = FROZEN | {"augment": "light", "epochs": 16, "batch_size": 24, "map_cache": views_in_bound * view / 2**30}
    assert (nago.fit(arch, colours, **settings).test_accuracy, len(entries())) == (1, stored)


def other_pixels(arch, colours):
    for path in colours.glob("red/*.png"):
        Image.open(path).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(path)
    return arch


@pytest.mark.parametrize(
    "change",
    [
        other_pixels,
        lambda arch, _: trunk_network(saved_weights("test_resnet")),
        lambda arch, _: trunk_network(arch.trunk.weights.name, cut=3),
        lambda arch, _: trunk_network(arch.trunk.weights.name, side=31),
    ],
    ids=["pixels", "weights", "cut", "size"],
)
def test_the_maps_are_keyed_by_all_that_they_depend_on(arch, colours, change):
    nago.fit(arch, colours, **FROZEN)
    nago.fit(change(arch, colours), colours, **FROZEN)
    assert len(entries()) == 4


def test_the_maps_of_a_tuned_trunk_are_not_those_of_the_pretrained_one(arch, colours):
    assert nago.fit(arch, colours, output="run", **TUNED | {"learning_rate": 1e-6}).metrics["trunk_tuned"]
    nago.fit("run", init_from="run", **FROZEN)
    assert len(entries()) == 4


def test_a_transform_acts_on_the_images(arch, colours):
    shapes = set()
    nago.fit(arch, colours, transform=lambda images: shapes.add(images.shape[1:]) or images, **FROZEN)
    assert shapes == {(3, 32, 32)}


def test_tuning_is_kept_where_it_validates_better(arch, colours):
    """The stages learn nothing while the trunk is frozen."""
    result = nago.fit(arch, colours, **TUNED | {"learning_rate": 1e-6})
    assert (result.metrics["trunk_tuned"], trunk_is_as_pretrained(result.model)) == (True, False)
    assert result.metrics["val_loss"] == pytest.approx(result.history[3]["val_loss"], rel=1e-4)


def test_tuning_is_dropped_where_it_validates_worse(arch, colours):
    steps = []

    def spoil(images, labels):
        return images, labels if len(steps) < 2 * per_epoch else 1 - labels

    per_epoch = (len(nago.load_dataset(colours).train) - 8) // 8
    result = nago.fit(arch, colours, transform=spoil, on_step=lambda *_: steps.append(0), **TUNED)
    assert (result.metrics["trunk_tuned"], trunk_is_as_pretrained(result.model)) == (False, True)
    assert result.metrics["val_loss"] == pytest.approx(result.history[1]["val_loss"], rel=5e-3)


def test_tuning_holds_out_training_images_to_judge_by_unless_it_is_off(arch, colours):
    for name, epochs in ("tuned", 1), ("frozen", 0):
        nago.fit(arch, colours, output=name, **FROZEN | {"tune_epochs": epochs})
    tuned, frozen = (np.load(f"{name}/seen.npz") for name in ("tuned", "frozen"))
    assert len(tuned["validated"]) > 0 == len(frozen["validated"])
    assert sorted([*tuned["trained"], *tuned["validated"]]) == sorted(frozen["trained"])


@pytest.mark.parametrize("after", [1, 2, 3, 4])
def test_a_run_that_is_stopped_in_either_phase_goes_on_to_the_same_weights(arch, colours, after):
    def stop(epoch):
        if epoch["epoch"] == after:
            raise KeyboardInterrupt

    settings = TUNED | {"learning_rate": 1e-3}
    with pytest.raises(KeyboardInterrupt):
        nago.fit(arch, colours, output="run", on_epoch=stop, **settings)
    assert_same_weights(
        nago.fit(arch, colours, output="run", **settings).model, nago.fit(arch, colours, **settings).model
    )


def test_a_run_does_not_resume_with_other_tuning(arch, colours):
    nago.fit(arch, colours, output="run", **TUNED)
    with pytest.raises(nago.ConfigError, match="tune_epochs was 2 and is now 3"):
        nago.fit(arch, colours, output="run", **TUNED | {"tune_epochs": 3})


def test_tune_epochs_is_refused_without_a_trunk(colours):
    with pytest.raises(nago.ConfigError, match="no frozen trunk"):
        nago.fit("speedrun", colours, tune_epochs=1)


def test_a_finished_run_is_fine_tuned_without_the_pretrained_weights(colours):
    nago.fit(trunk_network(saved_weights("test_resnet")), colours, output="run", **FROZEN)
    shutil.rmtree("weights")
    three = image_folder(Path("three"), ("green", "white", "yellow"))
    assert len(nago.fit("run", three, init_from="run", **FROZEN).model.class_names) == 3


def test_a_network_that_a_user_builds_and_trains_keeps_its_trunk(arch, colours):
    settings = {key: value for key, value in FROZEN.items() if key != "tune_epochs"}
    assert trunk_is_as_pretrained(nago.fit(nago.create_model(arch), colours, **settings).model)


def test_an_architecture_on_a_trunk_survives_its_file(arch):
    arch.save("arch.json")
    assert nago.Architecture.load("arch.json") == arch


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda record: record.update(image_size=64), "The trunk is for inputs of"),
        (lambda record: record["trunk"].pop("cut"), "trunk is not as NAGO wrote it"),
        (lambda record: record["trunk"].update(cut="deep"), "trunk's cut"),
        (lambda record: record.update(stem="whiten"), "Unknown stem"),
    ],
)
def test_a_bad_edit_of_its_file_is_refused(arch, edit, cause):
    edit(record := json.loads(json.dumps(arch.to_dict())))
    with pytest.raises(nago.ConfigError, match=cause):
        nago.Architecture.from_dict(record)


@pytest.mark.parametrize("seed", range(12))
def test_any_sample_keeps_its_limit_and_runs(arch, seed):
    rng = np.random.default_rng(seed)
    generator = nago.TrunkGenerator(
        arch.trunk,
        *(nago.ER(int(rng.integers(1, 4)), 0.5) for _ in range(3)),
        channel_ratios=[1, 2, 4][: rng.integers(1, 4)],
        ops=rng.choice(["depthwise3x3", "conv3x3", "inverted3x3"]),
        stem=rng.choice(["conv", "conv1x1"]),
        stem_halvings=int(rng.integers(2)),
        residual=bool(rng.integers(2)),
        limits={"flops": (limit := arch.trunk.flops + rng.uniform(1e6, 5e6))},
    )
    sample = generator.sample(seed, classes=7)
    measured = nago.count_costs(nago.create_model(sample, pretrained=False))
    assert dataclasses.astuple(measured)[:2] == dataclasses.astuple(nago.count_costs(sample))[:2]
    assert measured.flops <= limit


def test_onnx_runtime_gives_pytorchs_maps_once_there_are_enough_and_is_exported_once(arch, colours, monkeypatch):
    def stored():
        return {path.parent.name: np.fromfile(path, np.float16) for path in Path("cache/maps").glob("*/maps.f16")}

    nago.fit(arch, colours, **FROZEN)
    eager = stored()
    exports, export = [], train_maps.checked_graph
    monkeypatch.setattr(train_maps, "checked_graph", lambda *given: exports.append(1) or export(*given))
    monkeypatch.setattr(train_maps, "LEAST_EXPORTED_FLOPS", 0)
    monkeypatch.setattr(train_maps, "_sessions", {})
    nago.fit(arch, colours, **FROZEN)
    nago.fit(arch, colours, **FROZEN | {"map_cache": 0})
    exported = [maps for key, maps in stored().items() if key not in eager]
    assert exports == [1]
    assert None not in train_maps._sessions.values()
    assert len(exported) == len(eager) == 2
    assert all(any(np.allclose(one, other, rtol=2e-3, atol=1e-4) for other in eager.values()) for one in exported)
