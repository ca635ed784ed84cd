"""How `auto` divides its time, ranks its contenders, and words its verdict."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nago.data.dataset import DataInfo
from nago.pipeline import mirroring, schedule
from nago.pipeline.rounds import Entry
from nago.reporting import units
from nago.reporting.verdict import Verdict
from nago.study.contenders import Contender, Judge, StoredAuto
from nago.targets import CLASSES

JUDGE = Judge("val_error", CLASSES)


def contender(name, error, loss=1.0, **changes):
    sizes = {"budget": 2, "train_size": 1000, "val_size": 1000, "params": 200_000, "flops": 4e7, "latency": 1}
    times = {"images": 2000, "seconds": 20, "image_seconds": 0.01}
    metrics = {"val_error": error, "val_accuracy": 1 - error, "val_loss": loss}
    return replace(
        Contender(name=name, family=name, run="", metrics=metrics, keeps_limits=True, **sizes, **times), **changes
    )


def verdict_on(*heats):
    steps = {"goal": {"metric": "val_error"}, "heats": [one.to_dict() for one in heats]}
    final = SimpleNamespace(target=CLASSES, unit=lambda name: units.of_training(name, CLASSES), seconds=400)
    return Verdict(StoredAuto({}, steps=steps, best=heats[0].to_dict()), final)


@given(st.floats(1, 1e6), st.floats(1e-6, 0.1), st.integers(100, 10**6), st.integers(1, 64), st.none() | st.just(9))
def test_a_search_has_room_for_several_trials_within_its_time_and_its_data(seconds, speed, images, workers, epochs):
    found = schedule.Shares(1, workers, speed).trials(
        seconds, contender("a", 0.1, image_seconds=speed), images, 10, epochs
    )
    if found:
        assert 6 * found["budgets"][-1] * found["train_size"] * speed <= seconds * 1.001
        assert found["train_size"] <= images
    else:
        assert seconds < 6 * 200 * 12 * speed


@given(st.floats(0.1, 1e4), st.floats(1e-5, 0.1), st.integers(100, 10**6))
def test_the_epochs_of_an_entry_fill_its_seconds_with_less_than_one_to_spare(seconds, speed, images):
    entry = Entry(name="", family="", run="", model={}, image_size=32, image_seconds=speed)
    epochs = entry.filling(SimpleNamespace(trunk=None, pretrained=None), seconds, images).epochs
    assert (epochs - 1) * max(images / 2, images - 95) * speed <= seconds * 1.001
    assert epochs == 600 or epochs * images * speed >= seconds * 0.999


def test_more_workers_give_each_heat_more_time():
    one, four = (schedule.Shares(3600, workers, 1e-3).heat(8) for workers in (1, 4))
    assert four == pytest.approx(4 * one)


@pytest.mark.parametrize("metric", ["val_error", "val_accuracy"])
def test_the_error_ranks_and_the_loss_breaks_ties(metric):
    unsure, sure, poor = contender("unsure", 0.02, 0.5), contender("sure", 0.02, 0.3), contender("poor", 0.03, 0.1)
    assert Judge(metric, CLASSES).ranked([unsure, poor, sure]) == [sure, unsure, poor]


@pytest.mark.parametrize(("error", "teaches"), [(0.1, True), (0.18, False), (0.3, False)])
def test_only_a_clearly_better_network_teaches(error, teaches):
    assert schedule.can_teach(contender("probe", error), contender("cut", 0.2), JUDGE) == teaches


def test_the_best_of_each_family_within_reach_goes_on_before_a_second_of_one():
    heats = [
        contender("cut", 0.1),
        contender("second", 0.105, family="cut"),
        contender("trunk", 0.14),
        contender("far", 0.5),
    ]
    assert [one.name for one in schedule.finalists_among(heats, JUDGE)] == ["cut", "trunk", "second"]


@pytest.mark.parametrize(
    ("error", "said"), [(0.2, "10.00 points better, beyond"), (0.11, "within the noise"), (0.02, "8.00 points worse")]
)
def test_the_verdict_claims_only_a_gain_beyond_the_noise(error, said):
    [line] = verdict_on(contender("ours", 0.1), contender("speedrun", error, family="baseline")).baselines()
    assert said in line and "after 20 s of training" in line


def test_the_verdict_allows_for_picking_the_best_as_a_report_does():
    """4.5 points of 1,000 images are a gain for one network, and not for the best of twenty."""
    ours, baseline = contender("ours", 0.2), contender("speedrun", 0.245, family="baseline")
    assert "beyond the noise" in verdict_on(ours, baseline).baselines()[0]
    assert "within the noise" in verdict_on(ours, baseline, *[contender("other", 0.3)] * 19).baselines()[0]


def test_the_verdict_names_the_cheaper_models_that_came_close():
    heats = (
        contender("ours", 0.1),
        contender("close", 0.11, flops=2e7),
        contender("far", 0.2, flops=1e7),
        contender("dear", 0.1),
    )
    assert verdict_on(*heats).cheaper() == [
        "At lower cost, within the noise: close (20M FLOPs, 11.00% against 10.00%)."
    ]


@pytest.mark.parametrize(
    ("test", "chosen", "augment"),
    [
        ({"outcome": "safe", "turning": "harmful"}, None, "light"),
        ({"outcome": "safe", "turning": "unclear"}, "shift", "light"),
        ({"outcome": "safe", "turning": "safe"}, None, "turn"),
        ({"outcome": "safe", "turning": "safe"}, "none", "flip"),
        ({"outcome": "harmful"}, None, None),
        ({"outcome": "unclear"}, "shift", "shift"),
    ],
)
def test_the_final_training_mirrors_and_turns_only_if_that_was_found_safe(test, chosen, augment):
    assert mirroring.augment_after(test, chosen, DataInfo(32, 3, 10, 9600, "shift", is_known=False), 12) == augment


@pytest.mark.parametrize(
    ("error", "images", "pretrained", "winner"),
    [(0.11, 900, "a", "cut"), (0.2, 900, "a", "trunk"), (0.11, 1500, "a", "trunk"), (0.11, 900, None, "trunk")],
)
def test_a_pretrained_finalist_that_is_level_after_half_the_epochs_wins(error, images, pretrained, winner):
    ranked = [contender("trunk", 0.1, pretrained="a"), contender("cut", error, images=images, pretrained=pretrained)]
    assert schedule.winner_among(ranked, JUDGE).name == winner
