"""Stored work stays where it was opened, and counts only for what it was made from."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import bowl, plane
from PIL import Image
from probes import TINY_SPACE, folder_with_val, marked_image, plain_folder, probe, write_marked

import nago
from nago.engines.base import Outcome, Ticket

ARCH = nago.Generator(nago.Chain(3), max_params=1000).sample(0, image_size=8, classes=2)
FIT = {"epochs": 2, "batch_size": 10, "device": "cpu", "precision": "float32", "compile": False}
SEARCH = {"method": "random", "max_epochs": 1, "trials": 2, "batch_size": 10, "output": "study", **TINY_SPACE}
OWN = {"space": plane(), "method": "random", "trials": 3, "output": "study"}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).absolute().rglob("[!.]*") if path.is_file()}


def results(study):
    return [(trial.config, trial.seed, trial.metrics["val_loss"]) for trial in study.trials]


def cut_journal(lines):
    journal = Path("study/trials.jsonl")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:lines]))


@pytest.mark.parametrize("reopened", [False, True])
def test_a_study_stays_where_it_was_opened(tmp_path, reopened):
    nago.search(task=bowl, **OWN | {"output": "other/study"})
    before = contents("other")
    study = nago.create_study(**OWN)
    if reopened:
        study.close()
        study = nago.load_study("study")
    os.chdir("other")
    with study:
        study.tell(study.ask(), 0.5)
    assert contents(".") == before
    assert [trial.metrics for trial in nago.load_study(tmp_path / "study").trials] == [{"error": 0.5}]
    nago.report(study)
    assert (tmp_path / "study" / "report.html").exists() and contents(".") == before


@pytest.mark.parametrize("output", ["study", None])
def test_a_task_may_change_the_working_folder(tmp_path, output):
    (tmp_path / "other").mkdir()
    study = nago.search(task=lambda *_: os.chdir(tmp_path / "other") or 0.5, **OWN | {"output": output})
    assert len(nago.load_study(study.folder).trials) == 3
    assert not list((tmp_path / "other").iterdir())


def test_callbacks_may_change_the_working_folder(tmp_path):
    def leave(*_):
        os.chdir(tmp_path / "other")

    (tmp_path / "other").mkdir()
    tested = len(nago.load_dataset(plain_folder()).test)
    nago.fit(ARCH, "plain", output="run", on_epoch=leave, tensorboard=True, **FIT)
    os.chdir(tmp_path)
    nago.fit_many([ARCH, ARCH], "plain", output="runs", on_epoch=leave, **FIT)
    os.chdir(tmp_path)
    study = nago.search("plain", on_trial=leave, **SEARCH)
    assert [trial.state for trial in study.trials] == ["done", "done"]
    assert Path(study.training_settings()["dataset"]) == tmp_path / "plain"
    assert [nago.evaluate(tmp_path / run)["test_images"] for run in ("run", "runs/sample-1")] == [tested] * 2
    assert not list((tmp_path / "other").iterdir())


def test_a_journal_that_was_cut_back_gets_the_stored_trials_again_without_training():
    first = results(nago.search(plain_folder(), **SEARCH))
    cut_journal(2)
    with probe() as seen:
        assert results(nago.resume("study")) == first
    assert not seen.steps


def test_a_new_limit_after_a_cut_never_gives_a_new_config_an_old_score(caplog):
    old = nago.search(plain_folder(), **SEARCH | {"pins": {"top_n": 3, "mid_n": 1}})
    limits = {"memory": 0.99 * old.trials[1].metrics["memory"]}
    cut_journal(2)
    shutil.copytree("study", "clean", ignore=shutil.ignore_patterns("0001"))
    new = nago.resume("study", limits=limits)
    assert results(new) == results(nago.resume("clean", limits=limits))
    assert new.trials[1].config != old.trials[1].config
    assert new.architecture(1) == new.generator(1).sample(new.trials[1].seed, image_size=8, classes=2)
    assert Path("study/set-aside/1/0001/metrics.json").exists() and "set-aside" in caplog.text


@pytest.mark.parametrize("change", [{"max_epochs": 2, "seed": 1}, {"cutout": 3}, {"train_size": 12}], ids=str)
def test_without_its_journal_a_study_starts_from_scratch_under_new_settings(change):
    nago.search(plain_folder(), **SEARCH | {"trials": 1})
    Path("study/trials.jsonl").unlink()
    settings = SEARCH | {"trials": 1} | change
    assert results(nago.search("plain", **settings)) == results(nago.search("plain", **settings | {"output": "clean"}))
    assert Path("study/set-aside/1/trials/0000/metrics.json").exists()


@pytest.mark.slow
def test_a_trial_folder_from_a_search_on_other_images_is_not_trusted():
    other = write_marked("other", {"ant": range(100, 120), "bee": range(140, 160)})
    nago.search(other, **SEARCH | {"output": "foreign"})
    clean = nago.search(plain_folder(), **SEARCH | {"output": "clean"})
    nago.search("plain", **SEARCH | {"trials": 1})
    shutil.copytree("foreign/trials/0001", "study/trials/0001")
    assert results(nago.resume("study", trials=2)) == results(clean)


@pytest.mark.slow
def test_a_result_that_another_config_left_in_a_trials_folder_is_not_collected(monkeypatch):
    """The driver dies before it clears its ticket. Its journal is lost, and the study begins anew with another seed."""

    def die(*_, **__):
        raise KeyboardInterrupt

    settings = {"space": plane(), "task": bowl, "method": "random", "trials": 1, "engine": "local", "output": "s"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(nago.Study, "tell", die)
        nago.search(**settings)
    assert Ticket.of(Path("s/jobs"), 0).result()
    Path("s/trials.jsonl").unlink()
    [trial] = nago.search(seed=1, **settings).trials
    assert trial.metrics["error"] == bowl(trial.config, 1, 0)["error"]


def test_a_stale_ticket_gives_no_trial_its_result():
    nago.search(task=bowl, **OWN | {"trials": 1})
    for id, key in (1, "of another config"), (2, None):
        ticket = Ticket.of(Path("study/jobs").absolute(), id)
        ticket.write(b"")
        ticket._store(Outcome({"error": -1.0}, seconds=1.0))
        if key:
            ticket.set_key(key)
    study = nago.search(task=lambda config, budget, seed: config["x"], engine="local", parallel=1, **OWN)
    assert [trial.metrics["error"] for trial in study.trials[1:]] == [trial.config["x"] for trial in study.trials[1:]]


def test_a_finished_run_is_scored_again_when_its_test_images_change():
    first = nago.fit(ARCH, folder_with_val(), output="run", **FIT)
    Image.fromarray(marked_image(250, 0)).save("with-val/test/ant/new.bmp")
    with probe() as seen:
        added = nago.fit(ARCH, "with-val", output="run", **FIT)
        Image.fromarray(marked_image(251, 1)).save("with-val/test/ant/new.bmp")
        replaced = nago.fit(ARCH, "with-val", output="run", **FIT)
    assert (first.test_images, added.test_images, seen.steps) == (8, 9, [])
    assert replaced.metrics["test_loss"] != added.metrics["test_loss"]
    assert json.loads(Path("run/metrics.json").read_text())["result"] == replaced.metrics


@pytest.mark.parametrize(("part", "work"), [("train", "run"), ("train", "study"), ("val", "study")])
def test_stored_work_is_refused_when_an_image_that_it_rests_on_is_replaced(part, work):
    def run():
        return nago.fit(ARCH, "with-val", output="run", **FIT) if work == "run" else nago.search("with-val", **settings)

    settings = SEARCH | {"trials": 1}
    folder_with_val()
    run()
    before = contents(work)
    Image.fromarray(marked_image(99, 0)).save(f"with-val/{part}/ant/00.bmp")
    with pytest.raises(nago.ConfigError, match="dataset differs"):
        run()
    assert contents(work) == before


@pytest.mark.parametrize("mended", [{}, {"objectives": "loss"}], ids=["in the task", "in the settings"])
def test_a_search_in_which_all_failed_runs_once_it_is_mended(mended):
    with pytest.raises(nago.SearchError, match="All 3"):
        nago.search(task=lambda *_: {"loss": 0.5}, **OWN)
    study = nago.search(task=(lambda *_: {"loss": 0.5}) if mended else bowl, **OWN | mended)
    assert [trial.state for trial in study.trials] == ["done"] * 3
    assert "failed" in Path("study/set-aside/1/trials.jsonl").read_text()


@pytest.mark.parametrize(
    "words",
    [
        "search loop",
        "search --dataset loop",
        "search --output loop",
        "search --plugin loop.py",
        "search --start-from loop",
        "train loop",
        "train loop.py --config loop",
        "refine loop",
        "check-plugin loop.py",
        *(f"{name} loop" for name in ("status", "report", "cancel", "sample", "eval", "info", "data check")),
    ],
)
def test_a_file_linked_to_itself_is_refused_by_name(words, cli):
    for name in "loop", "loop.py":
        Path(name).symlink_to(name)
    assert "loop" in cli(*words.split(), status=2).stderr
