import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import DIGITS_ARCH, ROOT, TINY
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import nago
from nago.generators.edits import Draft
from nago.methods import morph
from nago.methods.morph import fitted, random_move
from nago.reporting.hpbandster import export_hpbandster
from nago.search_spaces.networks import GeneratedNetworks
from nago.train.run import WEIGHTS, Run

TRAINING = {"train_size": 300, "val_size": 100, "batch_size": 50, "epochs": 4, "device": "cpu", "compile": False}
ROUND = ["control", *["inherited"] * 8, "model"]


@pytest.fixture(autouse=True)
def _few_candidates(monkeypatch):
    monkeypatch.setattr(morph, "CANDIDATES", 3)


def study_of(arch=DIGITS_ARCH, **settings):
    space = GeneratedNetworks.new({"architecture": arch.to_dict(), "pool": 8, "seed": 0, "max_params": arch.params})
    return nago.create_study(space=space, method="morph", dataset="digits", budgets=[1, 4], **settings)


def true_error(arch):
    """Each operation costs a point, and a first stage of twice the width gains two."""
    return len(arch.operations) - 2 * np.log2(arch.widths[0])


def told(study, trial, error=true_error):
    """As in real training, the luck of the initial weights outweighs an edit, and passes to the children."""
    own = trial.id if trial.parent is None else trial.parent
    luck = 2 * np.random.default_rng(own).normal() + 0.2 * np.random.default_rng([trial.id, 1]).normal()
    return study.tell(trial, error(study.architecture(trial.id)) + luck + 5 * (trial.budget == 1))


def test_rounds_find_what_the_luck_of_full_trials_hides_and_add_no_cost():
    with study_of() as study:
        trials = [told(study, study.ask()) for _ in range(22)]
    assert [trial.source for trial in trials] == ["given", "random", *ROUND, *ROUND]
    assert true_error(study.architecture(21)) < true_error(DIGITS_ARCH) - 2.5
    pool = map(study.space.domain.member, range(8))
    most = max(nago.count_costs(study.space.origin(config)).flops for config in pool)
    assert all(trial.metrics["params"] <= DIGITS_ARCH.params and trial.metrics["flops"] <= most for trial in trials)


def test_children_are_fitted_to_a_limit_and_not_turned_away():
    flops = nago.count_costs(DIGITS_ARCH).flops
    with study_of(limits={"flops": flops}) as study:
        trials = [told(study, study.ask()) for _ in range(11)]
    assert all(0.7 * flops < trial.metrics["flops"] <= flops for trial in trials[3:])
    assert not [event for event in study.rejections if event.source == "inherited"]


def test_a_node_that_only_seems_harmless_is_not_added():
    with study_of() as study:
        for _ in range(22):
            told(study, study.ask(), error=lambda arch: 0)
    full = [trial for trial in study.trials if trial.source == "model"]
    assert all(len(study.architecture(trial.id).operations) < len(DIGITS_ARCH.operations) for trial in full)


def test_with_parallel_and_failing_trials_it_goes_on_and_resumes_with_the_same_proposal():
    with study_of(output="first") as study:
        for batch in range(6):
            for trial in reversed([study.ask() for _ in range(4)]):
                study.tell(trial, error="lost") if (trial.id + batch) % 4 == 0 else told(study, trial)
        shutil.copytree("first", "copy")
        expected = study.ask()
    assert "model" in [trial.source for trial in study.trials]
    parents = [study.trial(trial.parent) for trial in study.trials if trial.parent is not None]
    assert {(parent.state, parent.budget) for parent in parents} == {("done", 4)}
    with study_of(output="copy") as again:
        assert again.ask() == expected


def test_a_move_of_a_large_network_changes_many_nodes_of_one_stage():
    arch = nago.Generator(nago.WS(6, 4, 0.5), nago.ER(4, 0.5), nago.WS(8, 4, 0.5), 200_000).sample(0, 8, 1)
    stages = {node.id: node.stage for node in arch.nodes}
    moves = [random_move(Draft(arch), ["conv1x1", "conv3x3"], np.random.default_rng(seed)) for seed in range(12)]
    for move in [move for move in moves if move[0].kind in ("op", "delete", "insert")]:
        assert len(move) == len(arch.nodes) // 24 > 5
        assert len({(edit.kind, edit.value, stages[edit.node]) for edit in move}) == 1
    assert max(map(len, moves)) > 5


def test_what_an_edit_saves_goes_into_width():
    arch = TINY.sample(0)
    last = nago.Edit("delete", arch.operations[-1].id)
    child = nago.apply_edits(arch, fitted(arch, [last], {"params": 6000}))
    assert nago.apply_edits(arch, last).params < 5400 < child.params <= 6000
    assert fitted(arch, [last], {"params": 10}) is None


def test_the_regression_agrees_with_a_gaussian_process(monkeypatch):
    monkeypatch.setattr(morph, "NOISES", [2.0])
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(9, 5)), rng.normal(size=6)
    rows = [dict(enumerate(row)) for row in x]
    mean, deviation = morph.Regression(rows[:6], y + 3 * x[:6, 0], prior={0: 3})(rows[6:])
    other = GaussianProcessRegressor(kernels.DotProduct(0, "fixed"), alpha=2.0).fit(x[:6], y)
    other_mean, other_deviation = other.predict(x[6:], return_std=True)
    assert mean == pytest.approx(other_mean + 3 * x[6:, 0])
    assert deviation == pytest.approx(other_deviation * np.sqrt(y @ other.alpha_ / 6))


def test_a_dry_run_plans_rounds_of_short_trials(cli):
    DIGITS_ARCH.save("arch.json")
    plan = cli("refine", "arch.json", "--method=morph", "--epochs=4", "--dry-run", "--no-estimate", "--json").stdout
    assert json.loads(plan)["trials_by_budget"] == {"1": 89, "4": 11}


def test_a_parent_whose_weights_are_missing_is_named(cli):
    study = nago.refine(DIGITS_ARCH, method="morph", trials=2, output="s", **TRAINING)
    for id in 0, 1:
        (study.trial_folder(id) / WEIGHTS).unlink()
    assert "is missing" in cli("search", "s", "--trials", 3, status=2).output


@pytest.mark.slow
def test_children_start_from_the_weights_of_their_parent_also_after_the_study_has_moved(cli):
    nago.refine(DIGITS_ARCH, method="morph", trials=3, output="first", **TRAINING)
    Path("first").rename("moved")
    status = json.loads(cli("search", "moved", "--trials", 12, "--no-compile", "--json").stdout)
    study = nago.load_study("moved")
    assert [(trial.source, trial.state) for trial in study.trials[2:]] == [(source, "done") for source in ROUND]
    runs = [Run(study.trial_folder(id)) for id in range(12)]
    first_losses = [run.metrics().history[0]["train_loss"] for run in runs]
    assert np.median(first_losses[2:11]) < min(first_losses[0], first_losses[1], first_losses[11]) - 0.3
    assert len({run.manifest().settings.seed for run in runs[2:11]}) == 1
    assert [id for id, run in enumerate(runs) if (run.folder / WEIGHTS).exists()] == [0, 1, 11]
    assert status["best"]["budget"] == 4
    export_hpbandster(study, Path("logs"))
    logged = [json.loads(line)[1] for line in Path("logs/configs.json").read_text().splitlines()]
    assert logged == [trial.config for trial in study.trials]


@pytest.mark.slow
def test_workers_inherit_weights_with_a_plugged_in_operation():
    nago.load_plugin(ROOT / "examples/squeeze.py")
    arch = nago.apply_edits(DIGITS_ARCH, "op 2 squeeze")
    settings = {"engine": "local", "parallel": 2, "plugins": ROOT / "examples/squeeze.py"}
    study = nago.refine(arch, method="morph", trials=8, **settings, **TRAINING)
    assert {trial.state for trial in study.trials} == {"done"}
    assert "inherited" in [trial.source for trial in study.trials]


@pytest.mark.parametrize(("settings", "message"), [({"epochs": 1}, "2 or more epochs"), ({"repeats": 2}, "no effect")])
def test_bad_settings_are_refused_before_anything_is_written(settings, message):
    with pytest.raises(nago.ConfigError, match=message):
        nago.refine(DIGITS_ARCH, method="morph", output="out", **TRAINING | settings)
    assert not Path("out").exists()


def test_a_table_of_cells_is_refused_before_anything_is_written():
    Path("cells.csv").write_text("e01,e02,e12,e03,e13,e23,error\n3,3,3,1,3,3,0.1\n3,3,3,1,3,2,0.2\n")
    with pytest.raises(nago.ConfigError, match=r"morph.*weights"):
        nago.search(task=nago.NasBench201("cells.csv", lambda row, budget: row["error"]), method="morph", output="out")
    assert not Path("out").exists()
