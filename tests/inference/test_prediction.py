"""A run stores what its inputs were, and prediction holds new inputs to that."""

import configparser
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY
from packaging.requirements import Requirement
from PIL import Image

import nago

QUICK = {"epochs": 2, "batch_size": 20, "device": "cpu", "precision": "float32", "compile": False}
RNG = np.random.default_rng(0)
Y = np.arange(80) % 2
X = (RNG.integers(160, size=(80, 8, 8, 3)) + 90 * Y[:, None, None, None]).astype(np.uint8)
TRAINED_ON = {"uint8": X, "0..1": X / 255, "0..255": X + 0.25, "fine 0..1": (X + 0.25) / 256}


def trained(x, **settings):
    data = nago.Dataset.from_arrays(x, Y, **settings)
    nago.fit(TINY.sample(0, data.image_size, data.shape[0], 2), data, output="run", **QUICK)
    return "run"


def probabilities(run, x, **settings):
    return np.array([row["top"]["1"] for row in nago.predict(run, x, **settings)])


@pytest.mark.parametrize("scale", ["uint8", "0..1", "fine 0..1"])
def test_one_value_above_1_changes_no_other_row(scale):
    run = trained(TRAINED_ON[scale])
    x = X / 255
    expected = probabilities(run, x)
    for outlier in 1.001, 2, 200:
        x[0, 0, 0, 0] = outlier
        np.testing.assert_array_equal(probabilities(run, x)[1:], expected[1:])


def test_eight_bit_levels_are_the_same_in_any_type_however_dark():
    run = trained(X)
    for same in X / 255, np.float32(X), np.int64(X):
        np.testing.assert_allclose(probabilities(run, same), probabilities(run, X), atol=1e-6)
    np.testing.assert_allclose(probabilities(run, X // 64), probabilities(run, X // 64 / 255), atol=1e-6)


@pytest.mark.parametrize(
    ("scale", "given", "ranges"),
    [
        ("0..255", X / 255, "from 0 to 0.9765, but .* from 0.25 to 249.2"),
        ("0..255", (X - X.mean()) / X.std(), "from -1.9.* look standardised.* from 0.25 to 249.2"),
        ("uint8", (X - X.mean()) / X.std(), "from -1.9.* from 0 to 1, or as uint8 0 to 255"),
        ("0..1", X / 255 / 255, "from 0 to 0.003829, but .* from 0 to 1"),
        ("0..1", X + 0.25, "from 0.25 to 249.2, but .* from 0 to 1"),
        ("fine 0..1", X, "from 0 to 249, but .* to 0.97"),
    ],
)
def test_inputs_on_another_scale_are_refused_with_both_ranges(scale, given, ranges):
    run = trained(TRAINED_ON[scale])
    with pytest.raises(nago.ConfigError, match=ranges):
        nago.predict(run, given)
    with pytest.raises(nago.ConfigError, match="trained on values"):
        nago.predict(run, given[:1])
    if given.dtype != np.uint8:  # In a data set that stands for 0..1.
        with pytest.raises(nago.ConfigError, match="trained on values"):
            nago.evaluate(run, nago.Dataset.from_arrays(given[:, ::-1], Y))


def test_standardised_signals_are_refused_and_each_unusual_training_row_is_not():
    x = 3 * RNG.normal(size=(80, 50))
    x[:8] /= 50
    x[8] = 0
    x[9, 0] = 90
    run = trained(x)
    assert [len(nago.predict(run, row)) for row in x[:12]] == [1] * 12
    with pytest.raises(nago.ConfigError, match="look standardised"):
        nago.predict(run, (x - x.mean()) / x.std())


def test_an_ensemble_holds_inputs_to_the_range_of_each_member():
    shutil.move(trained(X + 0.25), "first")
    trained((X + 0.25) / 256)
    with pytest.raises(nago.ConfigError, match="trained on values"):
        nago.predict(["first", "run"], X + 0.25)


def test_deep_files_are_held_to_the_range_of_the_training_files():
    for row, image in enumerate(X[..., 0].astype(np.uint16)):
        Path(f"d/{Y[row]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(16 * image).save(f"d/{Y[row]}/{row:02}.png")
    nago.fit(TINY.sample(0, 8, 3, 2), "d", output="run", **QUICK)
    Image.fromarray(256 * image).save("full.png")
    Image.fromarray(X[0]).save("plain.png")
    assert len(nago.predict("run", "d")) == 80
    for name, cause in ("full.png", "trained on values"), ("plain.png", "no grey image of 16 bits"):
        with pytest.raises(nago.ConfigError, match=cause):
            nago.predict("run", name)


def test_an_older_run_holds_inputs_to_its_mean_and_deviation():
    shutil.copytree(ROOT / "tests/fixtures/version-2/signals", "old")
    x = np.load("old/data.npz")["x_train"]
    assert len(nago.predict("old/run", x)) == len(x)
    with pytest.raises(nago.ConfigError, match="trained on values"):
        nago.predict("old/run", 1000 * x)


@pytest.mark.parametrize(
    "x", [X, X.transpose(0, 3, 1, 2), X[..., 0], X[:, 0, :, 0] * 1.0, X[:, :2, :, 0] * 1.0], ids=lambda x: str(x.shape)
)
def test_one_input_is_one_row(x):
    run = trained(x)
    np.testing.assert_allclose(probabilities(run, x[5]), probabilities(run, x)[5:6], atol=1e-6)
    assert len(nago.predict(run, x[:3])) == 3


def test_the_layout_of_training_decides_where_the_shape_does_not():
    x = X[:, :3, :3]
    run = trained(x, layout="nchw")
    np.testing.assert_array_equal(probabilities(run, x), probabilities(run, x, layout="nchw"))
    assert not np.allclose(probabilities(run, x), probabilities(run, x, layout="nhwc"))


def test_image_files_of_height_1_predict_as_they_trained():
    for row, image in enumerate(X):
        Path(f"d/{Y[row]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.reshape(1, 64, 3)).save(f"d/{Y[row]}/{row:02}.png")
    nago.fit("speedrun", "d", output="run", **QUICK)
    from_array = probabilities("run", X[:1].reshape(1, 64, 3), layout="nlc")
    np.testing.assert_allclose(probabilities("run", "d/0/00.png"), from_array, atol=1e-6)


def test_the_typer_that_is_asked_for_works_with_todays_click():
    """0.16 and 0.17 end in a traceback beside click 8.3."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    [typer] = [one for one in map(Requirement, setup["options"]["install_requires"].split()) if one.name == "typer"]
    assert [version in typer.specifier for version in ("0.17.5", "0.18.0")] == [False, True]
