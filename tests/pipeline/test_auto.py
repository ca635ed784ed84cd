"""nago auto. Its clock is replaced by one that counts training steps, so no test depends on the machine's speed."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, image_folder
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import nago
from nago.cli import app
from nago.data.dataset import DataInfo
from nago.pipeline import auto
from nago.pipeline import steps as pipeline_steps
from nago.pipeline.steps import Steps
from nago.reporting.auto import verdict
from nago.settings import AutoSettings
from nago.study.contenders import Contender
from nago.train import loop, step
from nago.train.run import Run
from nago.train.spec import DataSpec

IMAGE_SECONDS = 0.02
SETTINGS = {"max_hours": 0.1, "limits": {"params": 30_000}, "device": "cpu", "output": "a"}
ORDINARY = Contender(
    **{
        "name": "ours",
        "kind": "search",
        "run": "",
        "budget": 2,
        "train_size": 1000,
        "val_size": 1000,
        "val_error": 0.1,
    },
    **{"val_loss": 1, "params": 200_000, "flops": 4e7, "latency": 1, "image_seconds": 0.01, "keeps_limits": True},
)


@pytest.fixture
def clock(monkeypatch):
    return counted_time(monkeypatch)


def counted_time(monkeypatch):
    """Each trained image takes IMAGE_SECONDS, and nothing else takes any time. At `alarm`, the user presses Ctrl-C."""
    clock = SimpleNamespace(now=0.0, alarm=None)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    call = step.Step.__call__

    def timed(self, images, labels):
        if clock.alarm and clock.now > clock.alarm:
            clock.alarm = None
            raise KeyboardInterrupt
        clock.now += IMAGE_SECONDS * len(images)
        call(self, images, labels)

    monkeypatch.setattr(step.Step, "__call__", timed)
    monkeypatch.setattr(pipeline_steps, "_FULL_TRIALS", 8)
    for module in pipeline_steps, auto, loop:
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def colours():
    return image_folder(Path("colours"), ("blue", "red", "green"), count=40, size=(8, 8))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """`auto` in the folder `a`, after two interruptions. `stops` has what `nago status` said at each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("auto"))
        clock, stops = counted_time(patch), []
        colours = image_folder(Path("colours"), ("blue", "red", "green"), count=40, size=(8, 8))
        for clock.alarm in 60, 330:
            with pytest.raises(KeyboardInterrupt):
                nago.auto(colours, **SETTINGS)
            stops.append(CliRunner().invoke(app, ["status", "a", "--watch"]).stdout)
        return SimpleNamespace(result=nago.auto(colours, **SETTINGS), seconds=clock.now, stops=stops, home=home)


@pytest.fixture
def result(finished, monkeypatch):
    monkeypatch.chdir(finished.home)
    return finished.result


one_auto = pytest.mark.xdist_group("auto")


@one_auto
def test_it_ends_on_time_also_when_interrupted(finished):
    assert ["Next: nago" in said for said in finished.stops] == [True, True]
    assert finished.seconds == pytest.approx(360, rel=0.1)
    assert finished.result.metrics["seconds"] == pytest.approx(finished.seconds)


@one_auto
def test_its_model_learns_keeps_the_limit_and_is_exported(result):
    assert result.test_accuracy == nago.evaluate("a/final")["test_accuracy"] == 1
    assert result.metrics["params"] == result.model.arch.params <= 30_000
    assert onnxruntime.InferenceSession("a/model.onnx").get_inputs()[0].shape[1:] == [3, 8, 8]


@one_auto
def test_its_verdict_names_the_rivals_and_the_mirroring(result):
    assert "speedrun, which is over your limits" in result.verdict
    assert "random sample" in result.verdict
    assert "mirrored, since a test showed that mirroring is safe" in result.verdict
    assert json.loads(Path("a/final/run.json").read_text())["settings"]["augment"] in ("light", "crop")


@one_auto
def test_its_report_and_status_open_with_the_final_network(result, cli):
    opening = Path("a/report.html").read_text().partition("<nav>")[0]
    assert "The final network reaches 100.00% test accuracy. The search" in opening
    assert "The final network is" in opening and "The mean of" in opening
    assert {"answer", "contenders", "classes", "front"} <= nago.report("a").tables.keys()
    assert json.loads(cli("status", "a", "--json").stdout)["output"] == "a/final"


@one_auto
def test_it_confirms_the_searchs_best_and_trains_on_all_images(result):
    colours = "colours"
    search, confirming = nago.load_study("a/search"), nago.load_study("a/confirming")
    assert len(search.trials) > 5
    assert confirming.trials[0].config == search.best().config
    assert json.loads(Path("a/final/run.json").read_text())["settings"]["train_size"] == len(
        nago.load_dataset(colours).train
    )


@one_auto
def test_the_same_command_again_trains_nothing_and_other_hours_are_refused(result, cli, clock):
    flags = "--dataset", "colours", "--limit", "params=30k", "--device", "cpu", "--output", "a"
    again = json.loads(cli("auto", *flags, "--max-hours", "0.1", "--json").stdout)
    assert (again, clock.now) == (result.metrics, 0)
    assert again["baselines"][0].keys() >= {"name", "val_error", "params", "flops"}
    with pytest.raises(nago.ConfigError, match="max_hours"):
        nago.auto("colours", **SETTINGS | {"max_hours": 2})


@pytest.mark.slow
def test_with_the_final_length_given_the_search_takes_the_rest(clock, colours):
    result = nago.auto(colours, max_hours=0.04, epochs=3, limits={"params": 10_000}, device="cpu")
    assert result.metrics["epochs"] == 3
    assert clock.now == pytest.approx(144, rel=0.1)


@pytest.mark.parametrize(("limits", "network"), [(None, "the baseline speedrun"), ("params=9k", "a sample within")])
@pytest.mark.slow
def test_too_little_time_gets_the_baseline_and_a_note(clock, colours, limits, network):
    result = nago.auto(colours, max_hours=0.005, limits=limits, device="cpu")
    assert f"too little for a search, so this is {network}" in result.verdict
    assert (result.metrics["params"] < 9000) == bool(limits)
    assert clock.now == pytest.approx(18, rel=0.15)
    assert not (result.output / "search").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("image_seconds", "slow_until"), [(1 / 260, 0), (1 / 2000, 9)])
def test_the_demo_searches_on_a_slow_machine_and_after_a_busy_moment(clock, monkeypatch, image_seconds, slow_until):
    call = step.Step.__call__

    def timed(self, images, labels):
        clock.now += len(images) * ((1 / 200 if clock.now < slow_until else image_seconds) - IMAGE_SECONDS)
        call(self, images, labels)

    def stop(self, plan):
        raise KeyboardInterrupt

    monkeypatch.setattr(step.Step, "__call__", timed)
    monkeypatch.setattr(pipeline_steps, "_FULL_TRIALS", 24)
    monkeypatch.setattr(Steps, "search", stop)
    [hours] = re.findall(r"nago auto --dataset digits --max-hours ([\d.]+)", (ROOT / "Makefile").read_text())
    assert float(hours) * 3600 * 1.1 < 170
    with pytest.raises(KeyboardInterrupt):
        nago.auto("digits", max_hours=hours, device="cpu")


@pytest.mark.slow
def test_it_runs_on_workers():
    result = nago.auto("digits", max_hours=0.03, engine="local", parallel=2, device="cpu")
    assert result.test_accuracy > 0.9
    assert (result.output / "final" / "jobs").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "Give --max-hours"),
        ({"max_hours": 1, "limits": {"flops": 10}}, "narrowest"),
        ({"max_hours": 1, "space": "hnag"}, "Unknown setting of auto"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(settings, cause):
    with pytest.raises(nago.ConfigError, match=cause):
        nago.auto(**settings, output="a")
    assert not Path("a").exists()


@given(st.floats(1, 1e6), st.floats(1e-6, 0.1), st.integers(100, 10**6), st.integers(1, 64), st.none() | st.just(9))
def test_a_plan_fits_its_time_and_its_data(seconds, image_seconds, images, workers, epochs):
    baseline = replace(ORDINARY, image_seconds=image_seconds)
    plan = pipeline_steps.plan_for(
        baseline, DataInfo(32, 3, 10, images, "crop"), seconds, workers, {"flops": 1e9}, epochs
    )
    if plan:
        trial = plan.budgets[-1] * plan.train_size * image_seconds * plan.limits["flops"] / 4e7
        assert plan.final_seconds + 8 * trial <= seconds * 1.001
        assert plan.train_size < images
        assert 4e7 <= plan.limits["flops"] <= 1e9
    else:
        assert seconds < 50_000 * image_seconds + (epochs or 0) * images * image_seconds * 3


@pytest.mark.parametrize(
    ("error", "slowdown", "chosen"), [(0.245, 8, "quick"), (0.2, 8, "slow"), (0.245, 1.5, "slow"), (0.26, 8, "quick")]
)
def test_a_near_tie_goes_to_the_network_that_can_train_long_enough(error, slowdown, chosen):
    info = DataInfo(32, 3, 10, 9600, "crop")
    steps = Steps(Path(), AutoSettings(max_hours=1), {}, info, 0, 1, SimpleNamespace(seconds=0))
    quick = replace(ORDINARY, name="quick", val_error=0.25)
    slow = replace(ORDINARY, name="slow", val_error=error, image_seconds=0.01 * slowdown)
    assert steps.choose([slow, quick], has_searched=True).name == chosen


@pytest.mark.parametrize(("error", "said"), [(0.2, "gained 10.00"), (0.11, "no gain is shown"), (0.02, "lost 8.00")])
def test_the_verdict_claims_only_a_gain_beyond_the_noise(error, said):
    found = ORDINARY
    baseline = replace(found, name="speedrun", kind="baseline", val_error=error)
    assert said in verdict([found, baseline], found)[1]


@pytest.mark.slow
def test_on_unknown_arrays_it_tries_flips_and_leaves_them_out_where_they_harm(clock):
    """The number is the slope of a ramp, which a flip reverses."""
    rng = np.random.default_rng(0)
    slopes = rng.uniform(-1, 1, 120)
    images = slopes[:, None, None] * np.arange(-3.5, 4) + rng.normal(0, 0.1, (120, 8, 8))
    data = nago.Dataset.from_arrays(images, slopes, target="number")
    result = nago.auto(data, max_hours=0.1, limits={"params": 10_000}, device="cpu", output="a")
    errors = {trial.config["augment"]: trial.metrics["val_error"] for trial in nago.load_study("a/augmenting").trials}
    assert list(errors) == ["none", "shift"]
    chosen = min(errors, key=errors.get)
    assert f"Of the augmentations, {chosen} validated best" in result.verdict
    assert "No image is mirrored, since a test showed that mirroring does harm" in result.verdict
    assert json.loads(Path("a/final/run.json").read_text())["settings"]["augment"] == chosen
    assert nago.load_study("a/search").manifest.chosen == {"augment": chosen}
    assert result.metrics["test_r2"] > 0.9
    assert "its test RMSE" in result.verdict
    assert clock.now == pytest.approx(360, rel=0.1)


def validated_on(study):
    """The images that the trials of a study in `auto` validated on."""
    settings = nago.load_study(study).manifest.settings
    given = {key: getattr(settings, key) for key in ("train_size", "val_size", "avoid_seed")} | {"dataset": "d"}
    split = DataSpec.of(given, settings.seed, for_search=True).chosen.validation
    assert Run(Path(study, "trials/0000")).metrics().scored_on == split.fingerprint()
    return set(split.keys.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("has_val", [True, False])
def test_finalists_are_confirmed_on_other_rows_and_a_changed_test_split_is_scored_again(clock, has_val):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    x = (rng.integers(100, size=(200, 8, 8)) + 100 * y[:, None, None]).astype(np.uint8)
    given = {"x_train": x[:120], "y_train": y[:120], "x_test": x[160:], "y_test": y[160:]}
    given |= {"x_val": x[120:160], "y_val": y[120:160]} if has_val else {}
    Path("d").mkdir()
    for name, array in given.items():
        np.save(f"d/{name}.npy", array)
    settings = {"max_hours": 0.04, "epochs": 3, "augment": "none", "limits": {"params": 10_000}, "device": "cpu"}
    first = nago.auto("d", output="a", **settings)
    searched, confirmed = validated_on("a/search"), validated_on("a/confirming")
    assert len(searched) == len(confirmed) >= 20
    assert not searched & confirmed
    assert nago.load_study("a/search").manifest.settings.seed != nago.load_study("a/confirming").manifest.settings.seed
    assert (first.metrics["augment"], first.metrics["mirror_test"]) == ("none", None)

    opening = nago.report("a/confirming").tables["answer"].answer.str.cat()
    assert ("no gain is shown" in first.verdict.partition("The mean")[0]) == ("differ from the baseline" in opening)

    np.save("d/y_test.npy", 1 - y[160:])
    again = nago.auto("d", output="a", **settings)
    assert again.test_accuracy == pytest.approx(1 - first.test_accuracy)
    assert f"{again.test_accuracy:.2%} test accuracy" in Path("a/report.html").read_text()


@pytest.mark.parametrize(
    ("outcome", "shared", "augment"),
    [("safe", {}, "light"), ("safe", {"augment": "none"}, "flip"), ("harmful", {}, None), ("unclear", {}, None)],
)
def test_the_final_training_mirrors_only_if_that_was_found_safe(outcome, shared, augment, monkeypatch):
    monkeypatch.setattr(pipeline_steps, "fit_many", lambda _, **settings: {"runs": [settings]})
    info = DataInfo(32, 3, 10, 9600, "shift", is_known=False)
    steps = Steps(Path(), AutoSettings(max_hours=1), shared, info, 0, 1, SimpleNamespace(note_time=None))
    chosen = replace(ORDINARY, name="speedrun", kind="baseline", epochs=12)
    assert steps.train(chosen, {"outcome": outcome}).get("augment") == augment


def test_a_leader_that_breaks_the_limits_is_not_chosen():
    steps = Steps(
        Path(), AutoSettings(max_hours=1), {}, DataInfo(32, 3, 10, 960, "crop"), 0, 1, SimpleNamespace(seconds=0)
    )
    within = replace(ORDINARY, name="within", val_error=0.3)
    over = replace(ORDINARY, name="over", keeps_limits=False)
    assert steps.choose([over, within], has_searched=True).name == "within"


def test_the_verdict_allows_for_picking_the_best_as_a_report_does():
    """4.5 points of 1,000 images are a gain for one network, and not for the best of twenty."""
    found = replace(ORDINARY, val_error=0.2)
    baseline = replace(found, name="speedrun", kind="baseline", val_error=0.245)
    assert "gained" in verdict([found, baseline], found)[1]
    assert "no gain" in verdict([found, baseline, *[replace(found, kind="random")] * 19], found)[1]
