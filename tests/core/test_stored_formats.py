"""Each folder in fixtures/ was stored by the release with that format version, and never changes."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import FIXTURES

import nago

VERSIONS = sorted(FIXTURES.iterdir())


with_studies = pytest.mark.parametrize("expected", VERSIONS[:2], ids=lambda path: path.name, indirect=True)
"""The study of version 3 stands on a trunk, and has tests of its own."""


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def expected(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_a_stored_architecture_and_run_give_their_logits(expected):
    model = nago.load_model("run")
    assert model.arch == nago.Architecture.load("architecture.json")
    assert model.class_names == tuple("0123456789")
    logits = model(torch.linspace(-1, 1, 64).view(1, 1, 8, 8))[0]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)
    assert nago.evaluate("run", precision="float32")["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-4)


def test_a_stored_checkpoint_resumes_to_the_same_result(expected):
    epochs = []
    result = nago.fit("architecture.json", output="stopped-run", on_epoch=epochs.append, **expected["fit"])
    assert [epoch["epoch"] for epoch in epochs] == [2]
    assert result.metrics["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-2)


@with_studies
def test_a_stored_study_opens_whole_and_goes_on(expected):
    stored = nago.load_study("study")
    assert [[trial.state, trial.metrics.get("val_loss")] for trial in stored.trials] == expected["trials"]
    assert stored.best_generator().to_dict()["bottom"]["model"] == "fading"
    assert {row["name"]: row["val_error"] for row in stored.baselines()} == expected.get("baselines", {})
    resumed = nago.resume("study", compile=False).trials
    assert (resumed[:2], [trial.state for trial in resumed]) == (stored.trials[:2], ["done"] * 3)


@pytest.mark.parametrize("file", ["architecture.json", "run/run.json", "study/study.json", "study/trials.jsonl"])
@with_studies
def test_a_later_version_is_refused_by_name(expected, file):
    Path(file).write_text(re.sub(r'"version": \d', '"version": 99', Path(file).read_text(), count=1))
    with pytest.raises(nago.ConfigError, match=rf"{file}.* version 99"):
        nago.Architecture.load("architecture.json"), nago.load_model("run"), nago.load_study("study")


@pytest.mark.parametrize("name", ["delta-nas", "arch2vec-bo"])
@with_studies
def test_a_stored_refinement_opens_whole_and_goes_on(expected, name):
    stored = nago.load_study(name)
    assert [trial.config for trial in stored.trials] == expected[name]
    assert stored.best_architecture() == nago.Architecture.load(f"{name}/architecture.json")
    resumed = nago.resume(name, trials=6, compile=False).trials
    assert (resumed[:5], resumed[5].state, resumed[5].source) == (stored.trials, "done", "model")


def test_a_stored_run_on_signals_gives_its_numbers_and_one_that_was_paused_goes_on():
    shutil.copytree(VERSIONS[1] / "signals", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    found = [row["numbers"]["y"] for row in nago.predict("run", "data.npz")]
    assert found == pytest.approx(expected["numbers"], rel=1e-4)
    assert nago.evaluate("run")["test_rmse"] == pytest.approx(expected["test_rmse"], rel=1e-4)
    steps = []
    resumed = nago.fit(
        "run", "data.npz", output="paused", on_step=lambda done, _: steps.append(done), **expected["fit"]
    )
    assert (steps, resumed.metrics["test_rmse"]) == ([3, 4], pytest.approx(expected["test_rmse"], rel=1e-2))


def test_a_run_of_version_3_remembers_what_it_has_seen():
    shutil.copytree(VERSIONS[2], ".", dirs_exist_ok=True)
    digits = nago.load_dataset("digits").train
    mixed = nago.Dataset.from_arrays(digits.images, digits.labels)
    assert nago.evaluate("run", mixed)["test_seen"] == 200


def test_a_stored_run_on_a_trunk_gives_its_logits_without_the_pretrained_weights():
    expected = json.loads((VERSIONS[2] / "trunk" / "expected.json").read_text())
    logits = nago.load_model(VERSIONS[2] / "trunk" / "run")(torch.linspace(-1, 1, 256).view(1, 1, 16, 16))[0]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)


def test_a_stored_study_on_a_trunk_opens_whole_and_gives_its_sample():
    expected = json.loads((VERSIONS[2] / "trunk" / "expected.json").read_text())
    study = nago.load_study(VERSIONS[2] / "trunk" / "study")
    assert [[trial.config["trunk"], trial.metrics["val_loss"]] for trial in study.trials] == expected["trials"]
    assert study.sample() == [nago.Architecture.load(VERSIONS[2] / "trunk" / "run" / "architecture.json")]
