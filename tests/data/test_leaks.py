"""A network is never scored on what it or an ancestor trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, TINY
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from PIL import Image
from probes import TINY_FLAGS, marked_image, numbers_of
from torch import nn

import nago
from nago.data import splitting
from nago.data.formats import images as formats_images
from nago.train.run import Seen

FORMATS = ["folders", "streamed", "csv", "parquet", "npz", "python"]
FIT = {"epochs": 1, "augment": "none", "batch_size": 2, "device": "cpu", "precision": "float32", "compile": False}
ARCH = TINY.sample(0, 8, 3, 2)


def write(format, numbers, name="d", salt=""):
    """The marked images of these numbers, in their order and under names that `salt` changes. Odd ones are bees."""
    labels = [("ant", "bee")[number % 2] for number in numbers]
    images = np.stack([marked_image(number, number % 2) for number in numbers])
    if format == "python":
        return nago.Dataset.from_arrays(images, labels)
    if format == "npz":
        np.savez(f"{name}.npz", x_train=images, y_train=labels)
        return f"{name}.npz"
    shutil.rmtree(name, ignore_errors=True)
    paths = [f"{name}/{label}/{salt}{row}.png" for row, label in enumerate(labels)]
    for path, image in zip(paths, images, strict=True):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    if format == "csv":
        pd.DataFrame({"path": paths, "label": labels}).to_csv(f"{name}.csv", index=False)
    elif format == "parquet":
        pd.DataFrame({"image": [Path(path).read_bytes() for path in paths], "label": labels}).to_parquet(
            f"{name}.parquet"
        )
    return f"{name}.{format}" if format in ("csv", "parquet") else name


class Watcher(nn.Module):
    """Notes the numbers of the marked images that it, or any copy of it, trains on and is scored on."""

    trained = scored = None

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)

    @classmethod
    def reset(cls):
        cls.trained, cls.scored = set(), set()

    def forward(self, images):
        (Watcher.trained if self.training else Watcher.scored).update(numbers_of(images))
        return self.head(images.mean((2, 3)))


def sides(data):
    batches = (nago.Batches(part, 8, *data.normalisation, torch.device("cpu")) for part in (data.train, data.test))
    return [set(numbers_of(next(part.in_order(999))[0])) for part in batches]


@pytest.fixture(params=FORMATS)
def format(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(formats_images, "CACHED_PIXELS", 0)
        monkeypatch.setattr(formats_images, "is_photo_size", lambda size: True)
    return request.param


EDITS = st.lists(st.lists(st.integers(0, 29), min_size=6, max_size=24, unique=True), min_size=2, max_size=3)


@settings(max_examples=6, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(EDITS, st.booleans())
def test_no_edit_of_the_data_puts_a_trained_input_into_a_score(format, edits, validates):
    """Each list is the data after adding, removing, renaming and reordering.

    The classes are so small that sides move.
    """
    shutil.rmtree("runs", ignore_errors=True)
    Watcher.reset()
    parent = None
    for step, numbers in enumerate(edits):
        source = write(format, [*numbers, *range(100 + 8 * step, 108 + 8 * step)], salt=f"v{step}-")
        before = set(Watcher.trained)
        if parent:
            Watcher.scored.clear()
            result = nago.evaluate(nago.load_model(parent, model=Watcher()), source)
            assert len(Watcher.scored) == result["test_images"]
            assert not Watcher.scored & before
        Watcher.scored.clear()
        output = f"runs/{step}"
        nago.fit(Watcher(), source, init_from=parent, val_size=2 if validates else None, output=output, **FIT)
        assert Watcher.scored
        assert not Watcher.scored & Watcher.trained
        parent = output


def test_an_input_keeps_its_side_whatever_happens_to_the_others_and_in_any_format(format):
    rng = np.random.default_rng(0)
    train, test = sides(nago.load_dataset(write("npz", range(200))))
    assert 25 < len(test) < 55
    for salt in "ab":
        numbers = rng.permutation(200)[:150].tolist()
        assert sides(nago.load_dataset(write(format, numbers, salt=salt))) == [train & {*numbers}, test & {*numbers}]


def test_an_input_has_one_key_in_any_type_and_layout():
    x = np.random.default_rng(0).integers(256, size=(60, 6, 6), dtype=np.uint8)
    y = np.arange(60) % 2
    expected = nago.Dataset.from_arrays(x, y).test.rows.tolist()
    for same in x / 255, np.float32(x) / 255, x * 1.0, x.astype(">i2"), x[:, None], x[..., None].repeat(3, 3):
        assert nago.Dataset.from_arrays(same, y).test.rows.tolist() == expected
    signals = np.float32(np.random.default_rng(0).normal(size=(60, 20)))
    found = [nago.Dataset.from_arrays(one, y).test.rows.tolist() for one in (signals, np.float64(signals))]
    assert found[0] == found[1]


def test_a_group_keeps_its_side_when_others_come_and_go():
    def tested(groups):
        x = np.random.default_rng(len(groups)).random((2 * len(groups), 8))
        data = nago.Dataset.from_arrays(x, np.arange(len(x)) % 2, groups=np.repeat(groups, 2))
        return set(np.repeat(groups, 2)[data.test.rows])

    names = [f"patient {number}" for number in range(60)]
    assert tested(names[:14:-1]) == tested(names) - set(names[:15]) != set()


@given(st.lists(st.integers(1, 12), min_size=2, max_size=8), st.integers(0, 999))
def test_every_class_keeps_half_for_training_and_is_tested_if_it_has_two(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    keys = np.random.default_rng(seed).integers(1, 2**64, len(labels), np.uint64)
    held = np.bincount(labels[splitting.held_out_side(labels, keys)], minlength=len(counts))
    assert all(min(1, count // 2) <= tested <= count // 2 for tested, count in zip(held, counts, strict=True))


@pytest.mark.parametrize("format", ["folders", "csv", "npz", "python", "splits"])
def test_training_copies_of_test_inputs_are_left_out_and_counted(format):
    parts = {"train": range(20), "val": [4, 5, 6, 7, 40, 41], "test": [0, 1, 2, 3, 4, 5, 50]}
    x = {part: np.stack([marked_image(number, number % 2) for number in found]) for part, found in parts.items()}
    y = {part: np.array(found) % 2 for part, found in parts.items()}
    arrays = {f"x_{part}": x[part] for part in parts} | {f"y_{part}": y[part] for part in parts}
    np.savez("d.npz", **arrays)
    tables = [pd.read_csv(write("csv", found, f"d/{part}")).assign(split=part) for part, found in parts.items()]
    pd.concat(tables).to_csv("d.csv", index=False)
    train, val, test = (nago.Split(x[part], y[part]) for part in parts)
    source = {
        "python": lambda: nago.Dataset.from_arrays(**arrays),
        "splits": lambda: nago.Dataset(train, test, "ab", validation=val),
    }.get(format, lambda: {"folders": "d"}.get(format, f"d.{format}"))()
    data = nago.load_dataset(source)
    assert sides(data) == [set(range(8, 20)), set(parts["test"])]
    assert len(data.validation) == 4
    assert "10 copies of test or validation inputs" in data.describe()[-1]
    assert nago.load_dataset(source, test=False).identity() == data.identity()
    if isinstance(source, str):
        assert nago.check_dataset(source)["copies_left_out"] == 10


def test_a_published_set_keeps_its_splits_copies_and_all():
    write("folders", range(10), "d/train"), write("folders", [0, 1, 20, 21], "d/test")
    result = nago.fit(ARCH, "sport8", data_dir="d", output="run", **FIT)
    assert json.loads(Path("run/run.json").read_text())["settings"]["train_size"] == 10
    assert result.test_images == nago.evaluate("run")["test_images"] == 4


@pytest.mark.parametrize("layout", [*FORMATS[2:], "folders", "lone test", "one class", "x_test"])
def test_new_data_are_scored_whole_but_for_what_the_run_saw(layout, cli):
    nago.fit(ARCH, write("folders", range(40)), output="run", **FIT)
    trained = sorted(sides(nago.load_dataset("d"))[0])[:5]
    numbers = [number for number in [*range(100, 140), *trained] if layout != "one class" or number % 2]
    source = write(layout if layout in FORMATS else "folders", numbers, "new/test" if layout == "lone test" else "new")
    if layout == "x_test":
        stored = np.load(write("npz", numbers, "new"))
        np.savez(source := "only.npz", x_test=stored["x_train"], y_test=stored["y_train"])
    result = nago.evaluate("run", "new" if layout == "lone test" else source)
    seen = len(set(numbers) & set(trained))
    assert (result["test_images"], result["test_seen"]) == (len(numbers) - seen, seen)
    if layout == "folders":
        assert "on 40 inputs of new (split: all). " in cli("eval", "run", "--dataset", "new").stdout.replace("\n", " ")


def test_a_test_split_that_was_all_trained_on_is_refused_before_any_training():
    write("folders", range(20), "a/train"), write("folders", range(20, 30), "a/test")
    write("folders", range(20, 40), "b/train"), write("folders", range(10), "b/test")
    nago.fit(ARCH, "a", output="run", **FIT)
    for work in lambda: nago.evaluate("run", "b"), lambda: nago.fit(ARCH, "b", init_from="run", output="child", **FIT):
        with pytest.raises(nago.ConfigError, match="trained or validated on all 10"):
            work()
    with pytest.raises(nago.ConfigError, match="can validate"):
        nago.fit(ARCH, init_from="run", val_size=4, output="child", **FIT)
    assert not Path("child").exists()


def test_a_run_remembers_for_its_ancestors_also_when_they_are_gone_and_for_an_ensemble():
    nago.fit(ARCH, write("folders", range(20), "a"), output="first", **FIT)
    nago.fit(ARCH, write("folders", range(20, 40), "b"), init_from="first", output="second", **FIT)
    nago.fit(ARCH, write("folders", range(40, 60), "c"), output="other", **FIT)
    unseen = [len(nago.load_dataset(name).test) for name in "abc"]
    shutil.rmtree("first"), shutil.rmtree("a")
    everything = write("folders", range(60), "all")
    assert nago.evaluate("second", everything)["test_images"] == unseen[0] + unseen[1] + 20
    assert nago.evaluate(["second", "other"], everything)["test_images"] == sum(unseen)


def test_the_inputs_that_chose_a_runs_epoch_are_not_scored():
    nago.fit(ARCH, write("folders", range(40)), val_size=6, keep_best=True, output="run", **FIT)
    assert nago.evaluate("run", shutil.copytree("d", "moved"))["test_images"] == len(nago.load_dataset("d").test)


def test_a_module_remembers_until_its_weights_are_replaced():
    x = np.stack([marked_image(number, number % 2) for number in range(40)])
    y = np.arange(40) % 2
    model = Watcher()
    Watcher.reset()
    nago.fit(model, nago.Dataset.from_arrays(x[:20], y[:20], x[20:], y[20:]), **FIT)
    swapped = nago.Dataset.from_arrays(x[24:], y[24:], x[:24], y[:24])
    assert nago.evaluate(model, swapped)["test_images"] == 4
    assert nago.fit(nn.Sequential(model), swapped, **FIT).test_images == 4
    model.head.reset_parameters()
    assert nago.fit(model, swapped, **FIT).test_images == 24


@pytest.mark.slow
def test_a_worker_leaves_out_what_the_ancestors_saw_and_keeps_their_scaling():
    nago.fit(ARCH, write("folders", range(20), "a"), output="first", **FIT)
    write("folders", range(40, 60), "b/train"), write("folders", range(24), "b/test")
    summary = nago.fit_many([ARCH], "b", init_from="first", engine="local", output="second", **FIT)
    assert summary["test_images"] == 4 + len(nago.load_dataset("a").test)
    assert nago.load_model("second").mean == nago.load_model("first").mean


def test_an_input_is_known_again_at_another_size_and_in_another_format():
    nago.fit("speedrun", write("npz", range(40)), image_size=16, output="run", **FIT)
    assert nago.evaluate("run", write("folders", range(40), "new"))["test_images"] == len(
        nago.load_dataset("d.npz").test
    )


def test_groups_that_share_a_copy_lie_on_one_side():
    x = np.random.default_rng(0).random((60, 8)).repeat(2, 0)
    data = nago.Dataset.from_arrays(x, np.arange(120) // 2 % 2, groups=np.arange(120))
    assert len(data.test) and not set(data.train.keys) & set(data.test.keys)


def test_fine_tuning_validates_on_no_image_of_val_that_was_trained_on():
    write("folders", range(20), "a/train"), write("folders", range(20, 24), "a/test")
    (
        write("folders", range(40, 60), "b/train"),
        write("folders", range(14, 26), "b/val"),
        write("folders", [70, 71], "b/test"),
    )
    Watcher.reset()
    nago.fit(Watcher(), "a", output="first", **FIT)
    Watcher.reset()
    nago.fit(Watcher(), "b", init_from="first", val_size=12, **FIT)
    assert Watcher.scored == {*range(20, 26), 70, 71}


def test_a_million_inputs_take_eight_megabytes():
    keys = np.unique(np.random.default_rng(0).integers(1, 2**64, 10**6, np.uint64))
    Seen(keys).save(Path("seen.npz"))
    assert Path("seen.npz").stat().st_size < 8.01e6
    assert np.array_equal(Seen.load(Path("seen.npz")).trained, keys)
    Path("seen.npz").write_bytes(b"junk")
    with pytest.raises(nago.ConfigError, match="damaged"):
        Seen.load(Path("seen.npz"))


def test_training_a_study_keeps_its_groups_out_of_the_test_split(cli):
    table = pd.read_csv(write("csv", range(80))).assign(ward=np.arange(80) // 8)
    table.to_csv("d.csv", index=False)
    cli("search", "--dataset=d.csv", "--group-column=ward", *TINY_FLAGS, "--budgets=1", "--trials=1", "--output=s")
    cli("train", "s", "--epochs=1", "--no-compile", "--output=run")
    expected = nago.load_dataset("d.csv", group_column="ward").test
    assert json.loads(Path("run/metrics.json").read_text())["scored_on"] == expected.fingerprint()
    assert len(expected) % 8 == 0


@pytest.fixture(params=["version-1/class-folders/copies", "version-2/own-data/copies"])
def older(request):
    """A run and a study that an earlier release stored, on a bare folder."""
    from probes import folder_with_copies

    shutil.copytree((ROOT / "tests/fixtures" / request.param).parent, ".", dirs_exist_ok=True)
    folder_with_copies()
    return json.loads(Path("copies-run/metrics.json").read_text())["result"]


def test_an_older_run_is_scored_as_it_was_wherever_its_data_lie(older):
    for source in None, shutil.copytree("copies", "moved"), nago.load_dataset("copies"):
        found = nago.evaluate("copies-run", source, precision="float32")
        assert (found["test_images"], found["test_loss"]) == pytest.approx(
            (older["test_images"], older["test_loss"]), 1e-4
        )
    assert nago.fit("copies-run", init_from="copies-run", **FIT).test_images == older["test_images"]


def test_older_work_refuses_its_data_once_they_have_changed(older, cli):
    Path("copies/bee/03.bmp").unlink()
    for words in ["eval", "copies-run"], ["train", "--init-from=copies-run"], ["train", "copies-study", "--epochs=1"]:
        assert "have changed since" in cli(*words, status=2).stderr.replace("\n", " ")
    with pytest.raises(nago.ConfigError, match="did not note which inputs"):
        nago.evaluate(nago.load_model("copies-run"), shutil.copytree("copies", "moved"))
    cli("sample", "copies-study")


def test_an_older_run_knows_what_it_saw_by_its_data(older):
    for number in range(100, 110):
        Image.fromarray(marked_image(number, 1)).save(
            Path(shutil.copytree("copies", "grown", dirs_exist_ok=True), f"bee/n{number}.bmp")
        )
    assert nago.evaluate("copies-run", "grown")["test_images"] <= older["test_images"] + 10 + 16
    assert nago.evaluate("copies-run", "grown")["test_per_class"]["bee"]["images"] == 5 + 10
