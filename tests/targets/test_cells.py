"""One reader of targets, with one set of checks, lies behind every format."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torchvision
from helpers import TINY, image_folder
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import r2_score

import nago

FORMATS = ["csv", "parquet", "npz", "python"]
QUICK = {"device": "cpu", "precision": "float32", "compile": False}


def load(format, train, test, names=None, **settings):
    """A data set with these targets. Its images are in their order, since their names and brightness rise."""
    cells = [*train, *test]
    x = np.random.default_rng(0).integers(2, size=(len(cells), 8, 8, 3), dtype=np.uint8)
    x += np.arange(len(cells), dtype=np.uint8)[:, None, None, None] * 2
    if format in ("npz", "python"):
        given = {"x_train": x[: len(train)], "y_train": train, "x_test": x[len(train) :], "y_test": test}
        if format == "python":
            return nago.Dataset.from_arrays(**given, class_names=names, **settings)
        np.savez("d.npz", **given)
        return nago.load_dataset("d.npz", **settings)
    paths = [f"{row:03}.png" for row in range(len(cells))]
    for path, image in zip(paths, x, strict=True):
        Image.fromarray(image).save(path)
    columns = {"path": paths, "label": cells, "split": ["train"] * len(train) + ["test"] * len(test)}
    if format == "csv":
        pd.DataFrame(columns).to_csv("d.csv", index=False)
    else:
        features = {"info": {"features": {"label": {"names": names or []}}}}
        pq.write_table(pa.table(columns).replace_schema_metadata({"huggingface": json.dumps(features)}), "d.parquet")
    return nago.load_dataset(f"d.{format}", **settings)


def targets_of(data):
    """Those of the training rows in their given order, by name."""
    labels = data.train.labels[np.argsort(data.train.images.min((1, 2, 3)))]
    names = np.array(data.class_names)
    return [names[row].tolist() for row in labels] if labels.dtype.kind != "f" else labels.tolist()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("target", ["class", "labels"])
@pytest.mark.parametrize(
    "odd", [unicodedata.normalize("NFD", "été"), " été", "été\u00a0", "\ufeffété", "é\u200bté"], ids=ascii
)
def test_a_name_that_looks_the_same_is_the_same(format, target, odd):
    data = load(format, ["été", odd, "hiver"], [odd], target=target)
    assert data.class_names == ("hiver", "été")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("target", ["class", "labels"])
@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [
        (["0", "1", "NA", "1"], ["0"], "is 'NA', which marks a missing"),
        (["0", "1", "?", "1"], ["0"], r"is '\?', which marks a missing"),
        (["cat", "dog", "nan", "cat"], ["cat"], "is 'nan', which marks a missing"),
        (["Cat", "dog", "cat", "dog"], ["dog"], "is 'cat', and elsewhere 'Cat'"),
        (["01", "2", "1", "2"], ["2"], "is '1', and elsewhere '01'"),
        (["1", "2", "2.5", "2"], ["2"], "is '2.5', a measurement"),
        (["cat", "dog"], ["cow"], "no training row has the (class|label) 'cow'"),
    ],
)
def test_a_doubtful_name_is_refused_by_its_row(format, target, train, test, cause):
    row = {"csv": "row 4", "parquet": "row 2"}.get(format, r"y_train\[2\]|y_test\[0\]")
    with pytest.raises(nago.ConfigError, match=f"({row}).*{cause}"):
        load(format, train, test, target=target)


@pytest.mark.parametrize("format", FORMATS)
def test_ages_are_classes_only_if_the_user_says_so(format):
    ages = [20 + row % 48 for row in range(80)]
    with pytest.raises(nago.ConfigError, match=r"48 different targets.*--target number"):
        load(format, ages, ages[:4])
    assert len(load(format, ages, ages[:4], target="class").class_names) == 48
    assert targets_of(load(format, ages, ages[:4], target="number")) == [[age] for age in ages]


MARKS = [[0, 1, 0, 1, 1], [1, 0, 1, 0, 0], [0, 0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("format", "spell"),
    [
        *((format, list) for format in FORMATS),
        ("parquet", lambda row: list(map(bool, row))),
        ("parquet", lambda row: list(map(float, row))),
        ("csv", lambda row: str(np.array(row, float))),
        ("csv", lambda row: str(list(map(bool, row)))),
        ("csv", lambda row: ";".join(map(str, row))),
        ("csv", lambda row: " ".join(map(str, row))),
        ("csv", tuple),
    ],
)
def test_a_list_of_0_and_1_has_a_place_for_each_label(format, spell):
    data = load(format, list(map(spell, MARKS)), [spell(MARKS[0])], target="labels")
    assert (data.class_names, data.train.labels.tolist()) == (tuple("01234"), MARKS)
    with pytest.raises(nago.ConfigError, match="--target labels"):
        load(format, list(map(spell, MARKS)), [spell(MARKS[0])])


def test_lists_of_0_and_1_of_two_lengths_are_refused():
    with pytest.raises(nago.ConfigError, match="another length"):
        load("csv", [[0, 1, 0], [1, 0]], [[0, 1, 0]], target="labels")


@pytest.mark.parametrize(
    ("format", "spell"),
    [("parquet", list), ("csv", str), ("csv", json.dumps), ("csv", lambda row: str(np.array(row))), ("csv", ";".join)],
)
@pytest.mark.parametrize("rows", [[["sea lion"], ["o'er"]], [["sea lion", "café"], ["tench, Tinca tinca"], []]])
def test_a_list_stays_a_list(format, spell, rows):
    data = load(format, list(map(spell, rows)), [spell(rows[0])], target="labels")
    assert list(map(set, targets_of(data))) == list(map(set, rows))


def test_spaces_that_may_or_may_not_separate_labels_are_refused():
    with pytest.raises(nago.ConfigError, match="row 2: label is 'sea lion', which may be one label or several"):
        load("csv", ["sea lion", "sea otter", "crab"], ["crab"], target="labels")


@pytest.mark.parametrize("format", ["csv", "parquet", "python"])
def test_a_list_of_numbers_has_an_output_for_each(format):
    assert targets_of(load(format, [[1.5, -2], [3, 4e3]], [[0, 1]], target="number")) == [[1.5, -2], [3, 4e3]]


@pytest.mark.parametrize("format", ["parquet", "python"])
def test_two_classes_of_one_name_stay_two(format):
    labels = [row // 10 for row in range(30)]
    data = load(format, labels, [2, 2, 2, 0, 1], names=["crane", "ant", "crane"])
    assert data.class_names == ("crane", "ant", "crane (2)")
    result = nago.fit(TINY.sample(0, 8, 3, 3), data, epochs=4, batch_size=10, output="run", **QUICK)
    assert nago.evaluate("run", data, precision="float32")["test_loss"] == pytest.approx(result.metrics["test_loss"])


def test_torch_datasets_match_their_classes_by_name():
    image_folder(Path("train"), ("blue", "green", "red"))
    image_folder(Path("test"), ("green", "red"), count=3, size=(12, 12))
    for path in Path("test").glob("*/*"):
        Image.open(path).rotate(90).save(path)
    train, test = (torchvision.datasets.ImageFolder(name) for name in ("train", "test"))
    wrapped = torch.utils.data.ConcatDataset(
        [torch.utils.data.Subset(test, [0, 1]), torch.utils.data.Subset(test, [5])]
    )
    for data in nago.Dataset.from_torch(train, test), nago.Dataset.from_torch(train, val=wrapped):
        brightest = data.test.images.mean((1, 2)).argmax(1)
        assert [data.class_names[label] for label in data.test.labels] == [("red", "green")[c] for c in brightest]
    with pytest.raises(nago.ConfigError, match="no training row has the class 'blue'"):
        nago.Dataset.from_torch(test, train)


@pytest.mark.parametrize("part", ["x_train", "y_train", "groups"])
def test_a_masked_entry_is_refused_by_its_row(part):
    given = {"x_train": np.random.default_rng(0).random((10, 6)), "y_train": np.arange(10.0), "groups": np.arange(10)}
    given[part][7, ...] = -9999
    given[part] = np.ma.masked_equal(given[part], -9999)
    with pytest.raises(nago.ConfigError, match=r"\[7\] is masked"):
        nago.Dataset.from_arrays(**given, target="number")


@pytest.mark.parametrize("format", ["parquet", "npz"])
def test_numbers_that_their_type_has_rounded_away_are_refused(format):
    numbers = list(np.float32(1.7e9 + np.random.default_rng(0).normal(0, 100, 20)))
    with pytest.raises(nago.ConfigError, match="float32 has steps of 128"):
        load(format, numbers, numbers[:2], target="number")


def test_numbers_far_from_zero_have_the_same_r2_in_training_prediction_an_ensemble_and_onnx():
    rng = np.random.default_rng(0)
    levels = rng.random(300)
    x = (200 * levels[:, None, None] + rng.integers(50, size=(300, 8, 8))).astype(np.uint8)
    found = []
    for run, offset in ("near", 0), ("far", 1.7e9):
        y = offset + 300 * levels
        data = nago.Dataset.from_arrays(x[60:], y[60:], x[:60], y[:60], target="number")
        result = nago.fit(TINY.sample(0, 8, 1, 1), data, epochs=6, batch_size=24, output=run, **QUICK)
        found.append(result.metrics["test_r2"])
    found += [
        r2_score(y[:60], [row["numbers"]["y"] for row in nago.predict(runs, x[:60])]) for runs in (run, [run] * 2)
    ]
    images = np.float32(x[:60, None] / 255)
    session = onnxruntime.InferenceSession(nago.export(run, "m.onnx"))
    found.append(r2_score(y[:60], session.run(None, {"images": images})[0]))
    assert found[0] > 0.8
    assert found == pytest.approx([found[0]] * 5, abs=0.01)


@given(st.integers(0, 999))
def test_a_rare_label_trains_in_every_split_and_subset(seed):
    rng = np.random.default_rng(seed)
    y = rng.random((60, 8)) < 0.3
    y[:, 2:] = np.eye(60, dtype=bool)[rng.choice(60, 6)].T
    data = nago.Dataset.from_arrays(rng.random((60, 8)), y, target="labels")
    for part in data, data.subset(10, seed), data.for_search(None, 20, seed), data.for_search(10, None, seed):
        assert part.train.labels[part.train.rows].any(0).all()
