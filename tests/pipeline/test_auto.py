"""nago auto from scratch: its time, its best network so far, its rows, and going on."""

import json
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from clocks import counted_time
from helpers import ROOT, image_folder
from typer.testing import CliRunner

import nago
from nago.cli import app
from nago.engines.driver import is_detached, is_in_use
from nago.pipeline import best
from nago.pipeline.studies import Studies
from nago.study.contenders import StoredAuto
from nago.train.run import Run, Seen

SETTINGS = {"max_hours": 0.08, "limits": {"params": 30_000}, "device": "cpu", "output": "a"}
SECONDS = 3600 * SETTINGS["max_hours"]


@pytest.fixture
def clock(monkeypatch):
    return counted_time(monkeypatch)


@pytest.fixture
def colours():
    return image_folder(Path("colours"), ("blue", "red", "green"), count=40, size=(8, 8))


def usable_model():
    """What a user finds in the folder `a`, who has just stopped it."""
    [predicted] = nago.predict("a/final", "colours/red/0.png")
    return SimpleNamespace(
        status=CliRunner().invoke(app, ["status", "a", "--watch"]).stdout,
        accuracy=nago.evaluate("a/final")["test_accuracy"],
        predicted=predicted["class"],
        onnx_shape=onnxruntime.InferenceSession("a/model.onnx").get_inputs()[0].shape[1:],
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """`auto` in the folder `a`, after interruptions in its search and in its final training."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("auto"))
        clock, stops = counted_time(patch), []
        colours = image_folder(Path("colours"), ("blue", "red", "green"), count=40, size=(8, 8))
        for clock.alarm in 70, 250:
            with pytest.raises(KeyboardInterrupt):
                nago.auto(colours, **SETTINGS)
            stops.append(usable_model())
        return SimpleNamespace(result=nago.auto(colours, **SETTINGS), seconds=clock.now, stops=stops, home=home)


@pytest.fixture
def result(finished, monkeypatch):
    monkeypatch.chdir(finished.home)
    return finished.result


@pytest.fixture
def copied(finished):
    shutil.copytree(finished.home, ".", dirs_exist_ok=True)
    return finished.result


one_auto = pytest.mark.xdist_group("auto")


@one_auto
@pytest.mark.slow
def test_it_ends_on_time_also_when_interrupted(finished):
    assert finished.seconds == pytest.approx(SECONDS, rel=0.05)
    assert finished.result.metrics["seconds"] == pytest.approx(finished.seconds)


@one_auto
@pytest.mark.slow
def test_stopping_leaves_a_usable_best_network(finished):
    for stop in finished.stops:
        assert (stop.accuracy, stop.predicted, stop.onnx_shape) == (1, "red", [3, 8, 8])
    assert "a/search" in finished.stops[0].status
    assert "a/training" in finished.stops[1].status


@one_auto
@pytest.mark.slow
def test_its_model_learns_keeps_the_limit_and_trains_on_all_images(result):
    assert result.test_accuracy == nago.evaluate("a")["test_accuracy"] == 1
    assert result.metrics["params"] == result.model.arch.params <= 30_000
    assert (result.metrics["family"], result.metrics["pretrained"]) == ("scratch", None)
    assert not Run(Path("a/final")).manifest().settings.init_from
    assert Run(Path("a/final")).manifest().settings.train_size == len(nago.load_dataset("colours").train)


@one_auto
@pytest.mark.slow
def test_its_verdict_names_the_baseline_and_says_at_what_length_it_compares(result):
    [baseline] = result.metrics["baselines"]
    assert f"{baseline['val_error']:.2%} for speedrun, which is over your limits" in result.verdict
    assert "None of this compares them at the final training's length" in result.verdict


@one_auto
@pytest.mark.slow
def test_plain_colours_are_found_safe_to_mirror_and_to_turn(result):
    assert "mirrored and turned, since a test showed that mirroring is safe" in result.verdict
    assert Run(Path("a/final")).manifest().settings.recipe.augment == result.metrics["augment"] == "turn"


@one_auto
@pytest.mark.slow
def test_its_report_and_status_open_with_the_final_network(result, cli):
    opening = Path("a/report.html").read_text().partition("<nav>")[0]
    assert "The final network reaches 100.00% test accuracy." in opening
    assert {"answer", "contenders", "classes", "front"} <= nago.report("a").tables.keys()
    assert json.loads(cli("status", "a", "--json").stdout)["output"] == "a/final"


@one_auto
@pytest.mark.slow
def test_the_searchs_best_is_a_finalist_on_other_rows_with_another_seed(result):
    search = nago.load_study("a/search")
    heat, finalist = (Run(next(Path("a", name).glob("*-scratch"))) for name in ("heats", "finalists"))
    first, other = (Seen.load(run.folder / "seen.npz").validated for run in (heat, finalist))
    assert len(search.trials) > 5
    assert Run(Path("a/finalists/0-scratch")).architecture() == search.best_architecture()
    assert Run(search.trial_folder(0)).metrics().scored_on == heat.metrics().scored_on
    assert min(len(first), len(other)) > 15 and not np.isin(first, other).any()
    assert heat.manifest().settings.seed != finalist.manifest().settings.seed


@one_auto
@pytest.mark.slow
def test_only_the_final_training_reads_the_test_split(result):
    tested = {path.parent.name for path in Path("a").rglob("metrics.json") if "test_images" in path.read_text()}
    assert tested == {"training", "final"}


@one_auto
@pytest.mark.slow
def test_the_same_command_again_trains_nothing_and_other_limits_are_refused(result, cli, clock):
    flags = "--dataset", "colours", "--limit", "params=30k", "--device", "cpu", "--output", "a"
    again = json.loads(cli("auto", *flags, "--max-hours", SETTINGS["max_hours"], "--json").stdout)
    assert (again, clock.now) == (result.metrics, 0)
    with pytest.raises(nago.ConfigError, match="limits"):
        nago.auto("colours", **SETTINGS | {"limits": {"params": 20_000}})


@one_auto
@pytest.mark.slow
def test_with_a_little_more_time_its_network_trains_on(copied, clock):
    more = nago.auto("colours", **SETTINGS | {"max_hours": 0.09})
    assert more.metrics["seconds"] == pytest.approx(324, rel=0.03)
    assert more.metrics["seconds"] == pytest.approx(copied.metrics["seconds"] + clock.now)
    assert Run(Path("a/final")).manifest().settings.init_from
    assert "went on from its earlier training" in more.verdict
    assert not Path("a/heats-2").exists()


@one_auto
@pytest.mark.slow
def test_with_much_more_time_it_races_again_and_keeps_the_earlier_work(copied, clock):
    trials = nago.load_study("a/search").trials
    more = nago.auto("colours", **SETTINGS | {"max_hours": 0.2})
    assert more.metrics["seconds"] == pytest.approx(720, rel=0.05)
    assert more.metrics["epochs"] > copied.metrics["epochs"]
    assert nago.load_study("a/search").trials == trials and nago.load_study("a/search-2").trials
    assert nago.evaluate("a/training")["test_accuracy"] == copied.test_accuracy


@one_auto
@pytest.mark.slow
def test_a_kill_between_the_two_renames_loses_no_network(copied):
    Path("a/final").rename("a/.final-old")
    best.repair(Path("a"))
    assert nago.evaluate("a/final")["test_accuracy"] == 1


@pytest.mark.slow
def test_with_the_final_length_given_the_search_takes_the_rest(clock, colours):
    result = nago.auto(colours, max_hours=0.04, epochs=3, limits={"params": 10_000}, device="cpu")
    assert result.metrics["epochs"] == 3
    assert clock.now == pytest.approx(144, rel=0.1)


@pytest.mark.parametrize(("limits", "network"), [(None, "the baseline speedrun"), ("params=9k", "a sample within")])
def test_too_little_time_gets_the_baseline_and_a_note(clock, colours, limits, network):
    result = nago.auto(colours, max_hours=0.005, limits=limits, device="cpu")
    assert f"too little for a search, so this is {network}" in result.verdict
    assert (result.metrics["params"] < 9000) == bool(limits)
    assert 13 < clock.now < 18
    assert not (result.output / "search").exists()


def test_time_that_cannot_be_kept_is_said_before_any_training(clock, colours, caplog):
    clock.alarm = -1
    with pytest.raises(KeyboardInterrupt):
        nago.auto(colours, max_hours=0.001, device="cpu")
    assert "needs about 8 s" in caplog.text


@pytest.mark.slow
def test_without_time_for_a_longer_training_the_best_contender_is_the_result(clock, colours, monkeypatch):
    search = Studies.search

    def slow(self, *arguments):
        study = search(self, *arguments)
        clock.now = SECONDS
        return study

    monkeypatch.setattr(Studies, "search", slow)
    result = nago.auto(colours, **SETTINGS)
    source = Path("a", StoredAuto.read(Path("a")).best["run"])
    assert source.parent.name in ("heats", "finalists") and not Path("a/training").exists()
    assert (source / "weights.safetensors").read_bytes() == Path("a/final/weights.safetensors").read_bytes()
    assert result.test_accuracy == nago.evaluate("a/final")["test_accuracy"] == 1


def test_stopped_while_it_times_it_takes_a_tighter_limit(clock, colours):
    clock.alarm = 3
    with pytest.raises(KeyboardInterrupt):
        nago.auto(colours, **SETTINGS)
    assert nago.load_study("a/timing").trials
    assert nago.auto(colours, **SETTINGS | {"max_hours": 0.004, "limits": "params=5k"}).metrics["params"] <= 5_000


@pytest.mark.slow
@pytest.mark.parametrize(("image_seconds", "slow_until"), [(1 / 260, 0), (1 / 2000, 9)])
def test_the_demo_searches_on_a_slow_machine_and_after_a_busy_moment(clock, monkeypatch, image_seconds, slow_until):
    timing = Studies.time

    def timed(self):
        clock.image_seconds = 1 / 200 if slow_until else image_seconds
        found = timing(self)
        clock.image_seconds = image_seconds
        clock.now += 10  # For the imports.
        return found

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Studies, "time", timed)
    monkeypatch.setattr(Studies, "search", stop)
    [hours] = re.findall(r"nago auto --dataset digits --max-hours ([\d.]+)", (ROOT / "Makefile").read_text())
    assert float(hours) * 3600 * 1.1 < 170
    with pytest.raises(KeyboardInterrupt):
        nago.auto("digits", max_hours=hours, device="cpu")


@pytest.mark.slow
def test_it_runs_on_workers():
    result = nago.auto("digits", max_hours=0.02, engine="local", parallel=2, device="cpu")
    assert result.test_accuracy > 0.9
    assert (result.output / "timing" / "jobs").exists()


@pytest.mark.slow
def test_it_detaches_and_is_cancelled(colours, cli):
    said = cli("auto", "--dataset", colours, "--max-hours", 1, "--device", "cpu", "--output", "a", "--detach").stdout
    try:
        assert "nago status a --watch" in said
        cli("status", "a")
        for _ in range(1200):
            if any(Path("a/heats").glob("*/run.json")):
                break
            time.sleep(0.1)
    finally:
        assert nago.cancel("a")["drivers"] == 1
    assert not is_detached(Path("a")) and not is_in_use(Path("a/jobs"))
    assert nago.evaluate("a")["test_images"] > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "Give --max-hours"),
        ({"max_hours": 1, "limits": {"flops": 10}}, "narrowest"),
        ({"max_hours": 1, "space": "hnag"}, "Unknown setting of auto"),
        ({"max_hours": 1, "objective": "val_rmse"}, "Unknown objective"),
        ({"max_hours": 1, "class_weights": "1,2"}, "each of the 10 classes"),
        ({"max_hours": 1, "unlabelled": "missing"}, "does not exist"),
        ({"max_hours": 1, "unlabelled": ".", "pretrained": False}, "needs a pretrained teacher"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(settings, cause):
    with pytest.raises(nago.ConfigError, match=cause):
        nago.auto(**settings, output="a")
    assert not Path("a").exists()


@pytest.mark.slow
def test_on_unknown_arrays_it_tries_augmentations_and_leaves_flips_out_where_they_harm(clock):
    """The number is the slope of a ramp, which a flip reverses."""
    rng = np.random.default_rng(0)
    slopes = rng.uniform(-1, 1, 120)
    images = slopes[:, None, None] * np.arange(-3.5, 4) + rng.normal(0, 0.1, (120, 8, 8))
    data = nago.Dataset.from_arrays(images, slopes, target="number")
    result = nago.auto(data, max_hours=0.1, limits={"params": 10_000}, device="cpu", output="a")
    errors = {name: Run(Path("a/augmenting", name)).metrics().result["val_error"] for name in ("none", "shift")}
    chosen = min(errors, key=errors.get)
    assert f"Of the augmentations, {chosen} validated best" in result.verdict
    assert "No image is mirrored, since a test showed that mirroring does harm" in result.verdict
    assert Run(Path("a/final")).manifest().settings.recipe.augment == chosen
    assert result.metrics["test_r2"] > 0.9
    assert clock.now == pytest.approx(360, rel=0.1)


@pytest.mark.slow
def test_a_users_validation_split_is_halved_and_a_changed_test_split_is_scored_again(clock):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    x = (rng.integers(100, size=(200, 8, 8)) + 100 * y[:, None, None]).astype(np.uint8)
    given = {"x_train": x[:120], "y_train": y[:120], "x_val": x[120:160], "y_val": y[120:160]}
    Path("d").mkdir()
    for name, array in (given | {"x_test": x[160:], "y_test": y[160:]}).items():
        np.save(f"d/{name}.npy", array)
    settings = {"max_hours": 0.04, "epochs": 3, "augment": "none", "limits": {"params": 10_000}, "device": "cpu"}
    first = nago.auto("d", output="a", **settings)
    heat, finalist = (Seen.load(next(Path("a", name).glob("*/seen.npz"))).validated for name in ("heats", "finalists"))
    assert len(heat) == len(finalist) == 20 and not np.isin(heat, finalist).any()
    assert (first.metrics["augment"], first.metrics["mirror_test"]) == ("none", None)

    np.save("d/y_test.npy", 1 - y[160:])
    again = nago.auto("d", output="a", **settings)
    assert again.test_accuracy == pytest.approx(1 - first.test_accuracy)
    assert f"{again.test_accuracy:.2%} test accuracy" in Path("a/report.html").read_text()


def test_a_rare_class_is_learnt_and_the_balanced_figure_leads(clock):
    """The classes overlap so much that always naming the common one is nearly the best for the plain accuracy."""
    rng = np.random.default_rng(0)
    y = (np.arange(2500) % 25 == 0).astype(int)
    x = rng.normal(0, 0.01, (2500, 4, 4)) + (rng.normal(size=2500) + 1.5 * y)[:, None, None]
    clock.image_seconds = 0.002
    data = nago.Dataset.from_arrays(x[:1000], y[:1000], x[1000:], y[1000:], layout="nhw")
    result = nago.auto(data, max_hours=0.004, limits="params=3k", augment="none", device="cpu")
    assert result.metrics["test_per_class"]["1"]["recall"] > 0.5
    assert result.verdict.startswith(f"It reaches {result.metrics['test_balanced_accuracy']:.2%} test balanced")


@pytest.mark.slow
def test_a_family_from_a_plug_in_takes_part(clock, colours, monkeypatch):
    monkeypatch.setattr(Studies, "search", lambda *_: None)
    settings = {"max_hours": 0.03, "epochs": 1, "device": "cpu", "plugins": [ROOT / "examples" / "resnets.py"]}
    assert "for resnet20" in nago.auto(colours, **settings).verdict
