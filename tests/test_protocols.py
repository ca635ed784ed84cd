"""A file format, a source of models and a kind of target, each in one file outside the package."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from helpers import NAGO, ROOT, SMALL_SEARCH, assert_same_weights, image_folder
from PIL import Image
from sklearn.datasets import load_digits

import nago

MATLAB, MLP, ANGLES = (str(ROOT / "examples" / f"{name}.py") for name in ("matlab", "mlp", "angles"))
QUICK = {"epochs": 2, "device": "cpu"}


@pytest.fixture
def digits():
    """The same arrays in a .mat and in an .npz file."""
    found = load_digits()
    arrays = {"x": found.images[:400], "y": found.target[:400]}
    scipy.io.savemat("d.mat", arrays)
    np.savez("d.npz", **arrays)


@pytest.fixture
def dials():
    """Pictures of a slope, and its direction in degrees. All lie within 60 of 0, so half of them above 300."""
    degrees = np.random.default_rng(0).uniform(-60, 60, 300) % 360
    rows, columns = np.mgrid[-4:4, -4:4]
    radians = np.radians(degrees)[:, None, None]
    return (128 + 20 * (columns * np.cos(radians) + rows * np.sin(radians))).astype(np.uint8), degrees


def off_by(predictions, degrees):
    found = np.array([row["numbers"]["degrees"] for row in predictions])
    return abs((found - degrees + 180) % 360 - 180).mean()


def test_a_format_trains_as_the_same_arrays_do_in_a_built_in_one(digits):
    theirs, ours = (nago.fit("mlp/8", file, plugins=[MATLAB, MLP], **QUICK) for file in ("d.mat", "d.npz"))
    assert_same_weights(theirs.model, ours.model)


def test_a_format_is_checked_scored_and_predicted_for(digits):
    run = nago.fit("mlp/8", "d.mat", plugins=[MATLAB, MLP], output="run", **QUICK)
    assert nago.check_dataset("d.mat") | {"dataset": "d.npz"} == nago.check_dataset("d.npz")
    assert nago.evaluate("run", precision=run.metrics["precision"])["test_accuracy"] == run.test_accuracy
    assert nago.predict("run", "d.mat") == nago.predict("run", "d.npz")


def test_a_file_of_an_unknown_format_is_refused_with_the_way_out(digits):
    with pytest.raises(nago.ConfigError, match=r"none of \.npz.*--plugin"):
        nago.load_dataset("d.mat")


def test_a_file_that_a_format_cannot_read_is_refused_by_name():
    nago.load_plugin(MATLAB)
    Path("empty.mat").touch()
    with pytest.raises(nago.ConfigError, match=r"Matlab cannot read .*empty\.mat"):
        nago.load_dataset("empty.mat")


def test_a_model_of_a_source_is_trained_stored_and_built_again(cli):
    result = json.loads(cli("train", "mlp/32", "--plugin", MLP, "--epochs", 5, "--output", "run", "--json").stdout)
    assert result["test_accuracy"] > 0.9
    assert nago.load_model("run")[1].weight.shape == (32, 64)


@pytest.mark.parametrize(("given", "used"), [({}, "adamw"), ({"optimizer": "sgd"}, "sgd")])
def test_a_model_has_its_own_recipe_unless_the_user_gives_one(given, used):
    nago.fit("mlp/4", plugins=MLP, output="run", **QUICK, **given)
    assert json.loads(Path("run/run.json").read_text())["settings"]["optimizer"] == used


def test_a_model_sets_the_size_and_the_scaling_of_its_inputs():
    @nago.register_model_source("fixed")
    class Fixed(nago.ModelSpec):
        image_size = 6
        normalisation = (0.5, 0.4, 0.3), (0.2, 0.2, 0.1)

        def build(self, shape, outputs):
            return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(108, outputs))

    nago.fit("fixed/one", image_folder(Path("d")), output="run", **QUICK)
    model = nago.load_model("run")
    assert (model.input_shape, model.mean, model.std) == ((3, 6, 6), *Fixed.normalisation)


def test_a_model_that_cannot_be_built_is_refused_before_anything_is_written():
    with pytest.raises(nago.ConfigError, match="mlp/wide cannot be built: ValueError"):
        nago.fit("mlp/wide", plugins=MLP, output="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("source", ["arrays", "table"])
def test_a_target_reads_learns_and_decodes_in_its_own_way(dials, source):
    images, degrees = dials
    np.savez("dials.npz", x=images, y=degrees)
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{index}.png")
    Path("dials.csv").write_text("path,label\n" + "".join(f"{i}.png,{angle}\n" for i, angle in enumerate(degrees)))
    file = "dials.npz" if source == "arrays" else "dials.csv"
    nago.fit("mlp/32", file, target="angle", plugins=[MLP, ANGLES], epochs=20, image_size=8, output="run")
    assert nago.evaluate("run")["test_per_number"].keys() == {"cos", "sin"}
    assert off_by(nago.predict("run", file), degrees) < 5


def test_an_unknown_target_is_refused_with_the_way_out(digits):
    with pytest.raises(nago.ConfigError, match=r"angle.*--plugin"):
        nago.fit("speedrun", "d.npz", target="angle")


@pytest.mark.slow
def test_all_three_reach_the_workers_of_a_search_and_are_kept_for_its_final_training(dials):
    scipy.io.savemat("dials.mat", dict(zip("xy", dials, strict=True)))
    settings = SMALL_SEARCH | {"train_size": 100, "budgets": [1], "trials": 1, "compile": False, "engine": "local"}
    plugins = [MATLAB, MLP, ANGLES]
    study = nago.search("dials.mat", target="angle", baselines="mlp/8", plugins=plugins, output="s", **settings)
    assert [study.trials[0].state, study.baselines()[0]["state"]] == ["done", "done"]
    subprocess.run([*NAGO, "train", "s", "--epochs", "1", "--no-compile", "--output", "final"], check=True)
    assert "degrees" in nago.predict("final", dials[0][:2])[0]["numbers"]


@pytest.mark.parametrize(
    ("register", "base", "fault"),
    [
        (nago.register_format, nago.ArrayFormat, "must define read"),
        (nago.register_model_source, nago.ModelSpec, "must define build"),
        (nago.register_target, nago.Target, "must define averaged, census"),
        (nago.register_target, object, "must subclass nago.Target"),
    ],
)
def test_an_incomplete_class_is_refused_when_it_is_registered(register, base, fault):
    with pytest.raises(nago.PluginError, match=fault):
        register("mine")(type("Mine", (base,), {"__module__": __name__}))


@pytest.mark.parametrize(("plugin", "kind"), [(MATLAB, "format"), (MLP, "source of models"), (ANGLES, "target")])
def test_check_plugin_lists_it(cli, plugin, kind):
    assert [row["kind"] for row in json.loads(cli("check-plugin", plugin, "--json").stdout)] == [kind]
