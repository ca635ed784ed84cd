"""What a user sets lasts across a resume, and reaches the final training and a refinement."""

import json
import shlex
from pathlib import Path

import ConfigSpace as CS
import pytest
from helpers import bowl, plane
from probes import TINY_FLAGS, TINY_SPACE, plain_folder, probe

import nago

SEARCH = {"method": "random", "max_epochs": 2, "trials": 1, "output": "study", **TINY_SPACE}
CHOSEN = {"augment": "none", "batch_size": 8, "learning_rate": 0.03, "warmup_epochs": 0.5, "cutout": 2}
OWN = {"space": plane(), "task": bowl, "method": "random", "budgets": [2], "output": "study"}


def settings_of(run, *names):
    stored = json.loads((Path(run) / "run.json").read_text())["settings"]
    return {name: stored[name] for name in names}


def test_training_a_study_keeps_its_recipe_but_no_size_and_scales_the_warm_up(cli):
    nago.search(plain_folder(), train_size=16, val_size=4, **CHOSEN, **SEARCH)
    cli("train", "study", "--epochs", 4, "--no-compile", "--output", "final")
    all_images = len(nago.load_dataset("plain").train)
    assert settings_of("final", *CHOSEN, "train_size") == CHOSEN | {"warmup_epochs": 1, "train_size": all_images}
    cli("train", "study", "--epochs", 1, "--image-size", 16, "--augment", "flip", "--no-compile", "--output", "large")
    assert settings_of("large", *CHOSEN) == CHOSEN | {"warmup_epochs": 0.25, "cutout": 4, "augment": "flip"}


def test_the_next_command_of_sample_carries_the_recipe(cli):
    nago.search(plain_folder(), **CHOSEN | {"warmup_epochs": 0}, **SEARCH)
    words = shlex.split(cli("sample", "study").stdout.partition("Next: nago")[2])
    cli(*words, "--epochs", 1, "--no-compile")
    assert settings_of("runs/study-final", *CHOSEN) == CHOSEN | {"warmup_epochs": 0}


def test_defaults_that_suit_a_short_trial_do_not_carry_over_even_after_a_resume():
    nago.search(plain_folder(), batch_size=8, **SEARCH)
    settings = nago.resume("study", trials=2).training_settings()
    assert settings.keys() & vars(nago.Recipe)["__annotations__"].keys() <= {"batch_size", "recipe", "optimizer"}


def test_defaults_do_not_carry_over_from_a_study_that_started_from_scratch(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(nago.SearchError):
        patch.setattr("torch.nn.functional.cross_entropy", lambda *_, **__: (_ for _ in ()).throw(RuntimeError("no")))
        nago.search(plain_folder(), batch_size=8, **SEARCH)
    settings = nago.resume("study").training_settings()
    assert settings["batch_size"] == 8 and "cutout" not in settings


def test_a_searched_recipe_is_trained_with_and_the_winners_carries_over(cli):
    ranges = ["--range", "learning_rate=0.01..0.3", "--range", "augment=none,flip", "--pin", "momentum=0.5"]
    flags = ["--dataset", plain_folder(), "--method", "random", "--max-epochs", 1, "--trials", 1, "--output", "study"]
    assert "learning_rate=searched" in cli("search", *TINY_FLAGS, *ranges, *flags).stderr
    cli("search", "study", "--trials", 2)
    study = nago.load_study("study")
    names = "learning_rate", "augment", "momentum"
    searched = [{name: trial.config[name] for name in names} for trial in study.trials]
    assert searched[0] != searched[1]
    assert [settings_of(study.trial_folder(id), *names) for id in (0, 1)] == searched
    other = 1 - study.best().id
    cli("train", "study", "--epochs", 1, "--no-compile", "--output", "best")
    cli("train", "study", "--trial", other, "--epochs", 1, "--no-compile", "--output", "other")
    refined = nago.refine("study", method="random", pool=2, trials=1, compile=False)
    assert settings_of("best", *names) == settings_of(refined.trial_folder(0), *names) == searched[study.best().id]
    assert settings_of("other", *names) == searched[other]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"ranges": {"learning_rate": "0.01..0.1"}, "learning_rate": 0.1}, "both set and searched"),
        ({"ranges": {"momentum": "0.5..2"}}, "momentum"),
        ({"ranges": {"batch_size": "1..8"}}, "batch_size"),
        ({"ranges": {"augment": "none,blur"}}, "blur"),
        ({"ranges": {"epochs": "1..8"}}, "epochs"),
    ],
)
def test_a_range_that_training_cannot_take_is_refused_before_it(settings, named):
    with pytest.raises(nago.ConfigError, match=named):
        nago.search(**SEARCH | settings)
    assert not Path("study").exists()


def test_a_refinement_inherits_the_recipe_the_subset_and_the_limits():
    nago.search(plain_folder(), train_size=16, limits={"flops": 1e9}, **CHOSEN, **SEARCH)
    settings = {"method": "random", "pool": 2, "trials": 1, "epochs": 1, "compile": False}
    refined = nago.refine("study", limits={"params": 1e6}, output="refined", **settings)
    expected = CHOSEN | {"warmup_epochs": 0.25, "train_size": 16}
    assert settings_of(refined.trial_folder(0), *expected) == expected
    assert refined.summary()["limits"] == {"flops": 1e9, "params": 1e6}
    assert refined.training_settings(epochs=8).items() >= (CHOSEN | {"warmup_epochs": 2}).items()
    assert nago.refine("study", limits={"flops": "none"}, **settings).summary()["limits"] == {}


def test_a_limit_on_length_lasts_until_none_lifts_it():
    assert len(nago.search(total_epochs=10, **OWN).trials) == 5
    held = nago.search(trials=30, **OWN)
    assert (len(held.trials), held.ended_by) == (5, "total_epochs")
    lifted = nago.search(total_epochs="none", **OWN)
    assert (len(lifted.trials), lifted.ended_by) == (30, "trials")


def test_the_default_of_100_trials_gives_way_to_a_limit_of_the_users():
    assert len(nago.search(**OWN).trials) == 100
    assert len(nago.search(total_epochs=210, **OWN).trials) == 105


def test_limits_and_execution_last_across_a_resume_and_the_output_names_the_end(cli):
    flags = ["--dataset", plain_folder(), "--method", "random", "--max-epochs", 1, "--output", "study", *TINY_FLAGS]
    execution = ["--backend", "plain", "--precision", "float32", "--keep-checkpoints"]
    cli("search", *flags, *execution, "--limit", "flops=1e9", "--total-epochs", 2, "--trials", 1)
    assert "total_epochs=2" in cli("search", "study", "--trials", 30, "--limit", "params=1e6").stdout
    study = nago.load_study("study")
    assert study.summary()["limits"] == {"flops": 1e9, "params": 1e6}
    assert study.manifest.execution.items() >= {"backend": "plain", "precision": "float32", "compile": False}.items()
    assert (study.trial_folder(1) / "weights.safetensors").exists()
    summary = json.loads(cli("search", *flags, "--limit", "flops=none", "--json").stdout)
    assert (summary["limits"], summary["done"], summary["ended_by"]) == ({"params": 1e6}, 2, "total_epochs")


def test_a_study_that_starts_from_scratch_under_new_settings_forgets_its_limits():
    with pytest.raises(nago.SearchError):
        nago.search(**OWN | {"task": lambda *_: None}, known=lambda config: {"size": 1}, limits={"size": 2}, trials=2)
    study = nago.search(**OWN | {"seed": 1}, total_epochs=10)
    assert (len(study.trials), study.summary()["limits"]) == (5, {})


def test_a_key_that_is_added_to_a_named_space_is_searched():
    space = nago.SearchSpace.named("hnag-small", image_size=8, pins=TINY_SPACE["pins"], max_params=3000)
    space.configuration_space.add(CS.Categorical("batch_size", [4, 8]))
    settings = {key: value for key, value in SEARCH.items() if key not in ("pins", "max_params")} | {"space": space}
    with probe() as seen:
        nago.search(plain_folder(), **settings)
        study = nago.resume("study", trials=2)
    assert {len(step.images) for step in seen.steps} == {trial.config["batch_size"] for trial in study.trials}
    assert study.training_settings()["batch_size"] == study.best().config["batch_size"]

    space.configuration_space.add(CS.Float("dropout", (0.0, 0.5)))
    with pytest.raises(nago.ConfigError, match="dropout would have no effect"):
        nago.search("plain", **settings | {"output": "unused"})
    own = nago.search(space=space, task=lambda config, budget, seed: config["dropout"], trials=2)
    assert [trial.state for trial in own.trials] == ["done", "done"]


def test_training_a_run_again_says_that_it_starts_from_scratch(cli):
    arch = nago.Generator(nago.Chain(3), max_params=1000).sample(0, image_size=8, classes=2)
    nago.fit(arch, plain_folder(), epochs=1, compile=False, output="run")
    assert "starts from scratch" in cli("train", "run", "--dataset", "plain", "--epochs", 1, "--no-compile").stderr


def test_a_task_on_a_named_space_says_which_shape_it_assumes(caplog):
    settings = {"space": "hnag-small", "pins": TINY_SPACE["pins"], "task": lambda *_: 0.5, "trials": 1}
    nago.search(dataset="digits", **settings)
    assert "3x32x32" not in caplog.text
    nago.search(**settings)
    assert "3x32x32" in caplog.text
