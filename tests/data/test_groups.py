"""Groups and near copies stay on one side, and figures count groups."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import image_folder
from PIL import Image
from scipy import ndimage, stats

import nago
from nago import targets
from nago.data import near_copies
from nago.study.statistics import interval
from nago.targets.groups import effective_count

PATTERNS = {"label_pattern": "^([a-z]+)_", "group_pattern": r"_(p\d+)_"}
FLAGS = [f"--{key.replace('_', '-')}={value}" for key, value in PATTERNS.items()]


def named_images(people=6, root="data"):
    Path(root).mkdir(parents=True)
    for path in image_folder(Path("sorted"), count=4 * people, size=(8, 8)).glob("*/*"):
        path.rename(f"{root}/{path.parent.name}_p{int(path.stem) % people}_{path.stem}.png")
    shutil.rmtree("sorted")
    return root


def test_labels_and_groups_come_from_names_and_data_check_shows_them(cli):
    found = json.loads(cli("data", "check", "--dataset", named_images(), *FLAGS, "--image-size=6", "--json").stdout)
    assert (found["classes"], found["image_size"]) == (["blue", "red"], 6)
    assert sorted(found["groups"]["train"] + found["groups"]["test"]) == [f"p{index}" for index in range(6)]
    data = nago.load_dataset("data", **PATTERNS)
    assert {name.split("_")[1] for name in data.test.names} == set(found["groups"]["test"])
    assert all(
        name.startswith(data.class_names[label]) for name, label in zip(data.test.names, data.test.labels, strict=True)
    )


def test_a_number_may_come_from_a_name_too():
    data = nago.load_dataset(named_images(), label_pattern=r"_(\d+)\.", target="number")
    assert data.test.labels[:, 0].tolist() == [int(Path(name).stem.split("_")[2]) for name in data.test.names]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label_pattern": "(["}, "no regular expression"),
        ({"label_pattern": "^(red)_"}, "finds nothing in .*blue_p0_0.png"),
        ({}, "or give --label-pattern"),
    ],
)
def test_a_pattern_that_fails_is_refused(settings, message):
    with pytest.raises(nago.ConfigError, match=message):
        nago.load_dataset(named_images(), **settings)


def test_a_group_in_two_split_folders_is_refused():
    named_images(root="data/train")
    Path("data/test").mkdir()
    Path("data/train/red_p0_0.png").rename("data/test/red_p0_0.png")
    with pytest.raises(nago.ConfigError, match="the group 'p0' is in test, and also in train"):
        nago.load_dataset("data", **PATTERNS)


def test_a_result_names_its_few_groups_and_gives_no_interval(cli):
    shown = cli("train", "speedrun", "--dataset", named_images(4), *FLAGS, "--epochs=1", "--output=run").stdout
    groups = nago.evaluate("run")["test_per_group"]
    assert "too few for an interval" in shown and all(name in shown for name in groups)
    assert {one["images"] for one in groups.values()} == {8}
    nago.report("run")
    page = Path("run/report.html").read_text()
    assert "too few for an interval" in page and "95% interval of" not in page


def test_each_group_has_its_own_score_and_unlike_groups_widen_the_interval():
    rng = np.random.default_rng(0)
    y, groups = np.arange(600) % 2, np.arange(600) // 20
    x = rng.normal(size=(600, 16)) + 3 * (y ^ ((groups >= 20) & (groups % 2 == 1)))[:, None]
    arrays = {"x": x, "y": y, "groups": groups}
    parts = {"train": slice(400), "test": slice(400, None)}
    np.savez("data.npz", **{f"{key}_{part}": one[rows] for key, one in arrays.items() for part, rows in parts.items()})
    metrics = nago.fit("speedrun", "data.npz", epochs=3, output="run").metrics
    assert {name: one["accuracy"] for name, one in metrics["test_per_group"].items()} == {
        str(group): 1 - group % 2 for group in range(20, 30)
    }
    assert metrics["test_effective_images"] < 10
    nago.report("run")
    assert "They come from 10 groups" in Path("run/report.html").read_text()


@pytest.mark.parametrize("count", [3, 6, 12, 40])
@pytest.mark.parametrize(("centre", "spread", "are_unequal"), [(1, 1, False), (2.5, 1.5, False), (3, 1.5, True)])
def test_the_interval_covers_the_truth_nine_times_in_ten(count, centre, spread, are_unequal):
    rng = np.random.default_rng(count)
    truth = stats.logistic.cdf(rng.normal(centre, spread, 10**5)).mean()
    covered = by_rows = 0
    for _ in range(300):
        sizes = np.ceil(rng.lognormal(3.5, are_unequal, count)).astype(int)
        hits = rng.binomial(sizes, stats.logistic.cdf(rng.normal(centre, spread, count)))
        mean = hits.sum() / sizes.sum()
        low, high = interval("test_accuracy", mean, effective_count(sizes, hits, mean * (1 - mean)), targets.CLASSES)
        covered += low <= truth <= high
        low, high = interval("test_accuracy", mean, sizes.sum(), targets.CLASSES)
        by_rows += low <= truth <= high
    assert covered >= 270 > by_rows


def test_the_interval_of_rows_is_scipys():
    assert interval("test_accuracy", 0.85, 40, targets.CLASSES) == pytest.approx(
        stats.binomtest(34, 40).proportion_ci(method="wilson")
    )


def test_folds_hold_out_each_group_once_and_eval_finds_a_fold_again(cli):
    command = "train", "speedrun", "--dataset", named_images(), *FLAGS, "--folds=3", "--epochs=2", "--output=runs"
    found = json.loads(cli(*command, "--json").stdout)
    assert sorted(name for fold in found["folds"] for name in fold["groups"]) == [f"p{index}" for index in range(6)]
    assert found["test_accuracy"] == pytest.approx(np.mean([fold["test_accuracy"] for fold in found["folds"]]))
    assert list(nago.evaluate("runs/fold-2")["test_per_group"]) == found["folds"][1]["groups"]
    assert "They come from 6 groups" in cli(*command).stdout
    assert "6 groups to divide, too few for 7 folds" in cli(*command[:-3], "--folds=7", status=2).stderr


@pytest.mark.parametrize("engine", ["inline", pytest.param("local", marks=pytest.mark.slow)])
def test_folds_are_stratified_and_leave_a_given_test_split_alone(engine):
    x, y = np.random.default_rng(0).normal(size=(80, 12)), np.arange(80) % 4 // 3
    np.savez("data.npz", x_train=x[:60], y_train=y[:60], x_test=x[60:], y_test=y[60:])
    runs = nago.fit_many(["speedrun"], "data.npz", folds=3, epochs=1, engine=engine, output="runs")["runs"]
    assert [[one["images"] for one in run["test_per_class"].values()] for run in runs] == [[15, 5]] * 3
    trained = [set(np.load(f"runs/fold-{number}/seen.npz")["trained"]) for number in (1, 2, 3)]
    assert len(set.union(*trained)) == 60 and not set.intersection(*trained)
    assert nago.evaluate("runs")["test_images"] == 20


def videos(count=30, frames=6):
    """A camera pans over a scene of its own, with noise."""
    rng = np.random.default_rng(0)
    scenes = ndimage.gaussian_filter(rng.normal(size=(count, 32, 32 + frames, 3)), (0, 3, 3, 0))
    x = np.stack([scene[:, at : at + 32] for scene in scenes for at in range(frames)])
    return (128 + 500 * x + rng.normal(0, 3, x.shape)).clip(0, 255).astype(np.uint8), np.arange(len(x)) // frames


@pytest.mark.parametrize("as_files", [False, True])
def test_neighbouring_frames_stay_on_one_side_of_every_drawn_split(as_files):
    x, video = videos()
    np.savez("data.npz", x=x, y=video % 2)
    for row, pixels in enumerate(x if as_files else ()):
        Path("data", str(video[row] % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"data/{video[row] % 2}/{row}.jpg", quality=90)
    data = nago.load_dataset("data" if as_files else "data.npz", image_size=16)
    search = data.for_search(None, 30, seed=1)
    whole = nago.load_dataset("data.npz")
    by_key = dict(zip(whole.train.content.all(), video, strict=True))

    def videos_in(split):
        return (
            {video[int(Path(split.names[row]).stem)] for row in split.rows}
            if as_files
            else set(map(by_key.get, split.keys))
        )

    found = list(map(videos_in, [search.train, search.test, data.test]))
    assert all(found) and sum(map(len, found)) == 30
    assert nago.check_dataset("data" if as_files else "data.npz")["near_copies"] == len(data.train)


def test_images_of_one_template_are_no_near_copies():
    rng = np.random.default_rng(0)
    x = 3 * videos(1, 1)[0] + rng.normal(0, 20, (200, 32, 32, 3))
    keys = np.arange(1, 201, dtype=np.uint64)
    assert (near_copies.clusters(keys, near_copies.thumbnails(x), np.zeros(200, int)) == keys).all()


def test_a_continuum_of_images_still_leaves_a_test_split():
    rng = np.random.default_rng(0)
    slopes = rng.uniform(-1, 1, 120)
    images = slopes[:, None, None] * np.arange(-3.5, 4) + rng.normal(0, 0.1, (120, 8, 8))
    assert 15 <= len(nago.Dataset.from_arrays(images, slopes, target="number").test) <= 35


def test_a_search_trains_where_whole_groups_leave_less_than_a_batch():
    x = np.random.default_rng(0).normal(size=(40, 1, 16))
    data = nago.Dataset.from_arrays(x, np.arange(40) % 2, groups=np.arange(40) // 10, layout="ncl")
    study = nago.search(data, space="hnag-plus-small", method="random", budgets=[1], trials=1, output="s")
    assert study.manifest.settings.recipe.batch_size > 20
    assert [trial.state for trial in study.trials] == ["done"]


def test_near_copies_are_found_among_many_whatever_their_order():
    rng = np.random.default_rng(0)
    scenes = rng.normal(0, 30, (10_000, near_copies.LENGTH))
    small = np.concatenate([scenes, scenes + rng.normal(0, 6, scenes.shape)]).clip(-127, 127).astype(np.int8)
    keys, classes = rng.integers(2**64, size=20_000, dtype=np.uint64), np.zeros(20_000, int)
    found = near_copies.clusters(keys, small, classes)
    assert (found[:10_000] == found[10_000:]).mean() > 0.98 and len(set(found)) >= 10_000
    assert (near_copies.clusters(keys[::-1], small[::-1], classes)[::-1] == found).all()
    assert (found < 2**64 / 5).mean() == pytest.approx(0.2, abs=0.02)
