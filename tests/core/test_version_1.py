"""Work that NAGO 0.1 stored for class folders and a table. expected.json says how that release went on with it."""

import json
import shutil

import pytest
from helpers import FIXTURES, ROOT
from probes import folder_with_copies, folder_with_val, probe
from typer.main import get_command

import nago
from nago.cli import app

STORED = FIXTURES / "version-1"
EXPECTED = json.loads((STORED / "class-folders" / "expected.json").read_text())
both_folders = pytest.mark.parametrize("data", ["copies", "with-val"])


@pytest.fixture(autouse=True)
def _stored_work(tmp_path):
    shutil.copytree(STORED / "class-folders", tmp_path, dirs_exist_ok=True)
    folder_with_copies(tmp_path / "copies")
    folder_with_val(tmp_path / "with-val")


@both_folders
def test_a_stopped_run_goes_on_with_its_split(data):
    with probe() as seen:
        result = nago.fit(f"{data}-run/architecture.json", data, output=f"{data}-stopped", **EXPECTED[data]["fit"])
    assert seen.splits() == EXPECTED[data]["stopped"]
    assert result.metrics["test_loss"] == pytest.approx(EXPECTED[data]["test_loss"], rel=1e-3)


@both_folders
def test_a_finished_run_is_not_trained_again_and_keeps_its_test_images(data):
    with probe() as seen:
        again = nago.fit(f"{data}-run/architecture.json", data, output=f"{data}-run", **EXPECTED[data]["fit"])
        scored = nago.evaluate(f"{data}-run", precision="float32")
    assert seen.splits() == EXPECTED[data]["stopped"] | {"trained": []}
    assert [again.metrics["test_loss"], scored["test_loss"]] == pytest.approx([EXPECTED[data]["test_loss"]] * 2, 1e-3)


@both_folders
@pytest.mark.parametrize("by", ["folder", "call"])
def test_a_study_goes_on_with_its_split(data, by):
    with probe() as seen:
        if by == "folder":
            study = nago.resume(f"{data}-study", trials=2, precision="float32")
        else:
            study = nago.search(data, output=f"{data}-study", **EXPECTED[data]["search"] | {"trials": 2})
    assert seen.splits() == EXPECTED[data]["resumed"]
    assert [trial.metrics["val_loss"] for trial in study.trials] == pytest.approx(EXPECTED[data]["val_loss"], rel=1e-3)


@both_folders
def test_the_winner_of_a_study_is_trained_and_tested_on_the_studys_split(data, cli):
    with probe() as seen:
        cli("train", f"{data}-study", "--epochs", 1, "--batch-size", 4, "--augment", "none", "--no-compile")
    assert seen.splits() == EXPECTED[data]["final"]


@both_folders
def test_a_refinement_of_a_study_validates_as_the_study_did(data):
    with probe() as seen:
        nago.refine(f"{data}-study", method="random", pool=2, trials=1, augment="none", compile=False)
    assert seen.splits()["scored"] == EXPECTED[data]["resumed"]["scored"]


def test_a_further_run_in_a_folder_of_runs_gets_their_split():
    settings = EXPECTED["copies"]["fit"] | {"epochs": 1}
    with probe() as seen:
        summary = nago.fit_many(["copies-run/architecture.json"] * 3, "copies", output="copies-runs", **settings)
    assert summary["count"] == 3
    assert seen.splits() == EXPECTED["further_run"]


@both_folders
def test_new_work_on_the_same_folders_is_split_in_the_new_way(data):
    with probe() as seen:
        nago.search(data, **EXPECTED[data]["search"])
    assert seen.splits()["scored"] != EXPECTED[data]["resumed"]["scored"]


def test_a_study_of_a_table_keeps_reading_its_codes_as_numbers():
    for trials in 4, 6:
        table = nago.Table("table.csv", ["code"], ["depth"])
        study = nago.search(task=table, method="random", trials=trials, output="table-study")
    assert [[trial.config, trial.metrics["error"]] for trial in study.trials] == EXPECTED["table"]


@pytest.mark.parametrize(("name", "released"), json.loads((STORED / "flags.json").read_text()).items())
def test_every_released_flag_is_still_there_or_has_its_upgrade_step(name, released):
    command = get_command(app)
    for word in name.split():
        command = command.commands[word]
    present = {flag for option in command.params for flag in option.opts + option.secondary_opts}
    upgrading = (ROOT / "docs" / "upgrading.md").read_text()
    assert [flag for flag in released.split() if flag not in present and f"`{flag}`" not in upgrading] == []
