import gzip
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import nago
from nago.data import splitting
from nago.data.formats import published, tables

CLASSES = ("blue", "green", "red")
HEADER = "path,label,split,group\n"


@pytest.fixture
def rows():
    """Class folders below images/, with a row for each file. A patient has two images."""
    rng = np.random.default_rng(0)
    found = []
    for split, count in ("train", 20), ("test", 4):
        for name in CLASSES:
            Path("images", split, name).mkdir(parents=True)
            for index in range(count):
                path = f"images/{split}/{name}/{index:02}.png"
                pixels = np.asarray(Image.new("RGB", (8, 8), name)) * 0.8 + rng.integers(50, size=(8, 8, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(path)
                found.append({"path": path, "label": name, "split": split, "group": f"{split}-{name}-{index // 2}"})
    return pd.DataFrame(found)


def arrays_of(rows):
    found = {}
    for split, part in rows.groupby("split"):
        found[f"x_{split}"] = np.stack([np.asarray(Image.open(path)) for path in part.path])
        found[f"y_{split}"] = np.array(part.label.tolist())
    return found


def write_parquet(rows, path, names=CLASSES):
    """As the library `datasets` stores an Image and a ClassLabel."""
    images = [{"bytes": Path(name).read_bytes(), "path": Path(name).name} for name in rows.path]
    labels = [names.index(name) if name in names else name for name in rows.label]
    table = pa.table({"image": images, "label": labels} | rows.drop(columns=["path", "label"]).to_dict("list"))
    label = {"names": names, "_type": "ClassLabel"}
    features = {"image": {"_type": "Image"}, "label": [label] if isinstance(labels[0], list) else label}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)


def batches(source):
    data = nago.load_dataset(source)
    train, test = (nago.Batches(part, 8, *data.normalisation, torch.device("cpu")) for part in (data.train, data.test))
    found = [*train.shuffled(8, "crop", 0, seed=1), *test.in_order(8)]
    return data.class_names, [(images.tolist(), labels.tolist()) for images, labels in found]


def test_the_same_images_give_the_same_batches_from_every_source(rows):
    rows.sample(frac=1, random_state=0).to_csv("labels.csv", index=False)
    given = arrays_of(rows)
    np.savez("data.npz", **given)
    planes = {key: torch.tensor(x).permute(0, 3, 1, 2) / 255 if key[0] == "x" else list(x) for key, x in given.items()}
    Path("arrays").mkdir()
    for key, array in given.items():
        np.save(f"arrays/{key}.npy", array)
    write_parquet(rows.sample(frac=1, random_state=1), "all.parquet")
    for split, part in rows.drop(columns="group").groupby("split"):
        for shard in 0, 1:
            write_parquet(part[shard::2].drop(columns="split"), f"hub/data/{split}-0000{shard}-of-00002.parquet")
    sources = ["all.parquet", "hub", "arrays", "arrays/x_train.npy"]
    sources += ["labels.csv", "data.npz", nago.Dataset.from_arrays(**given), nago.Dataset.from_arrays(**planes)]
    for transform in None, torchvision.transforms.ToTensor():
        folders = (torchvision.datasets.ImageFolder(f"images/{split}", transform) for split in ("train", "test"))
        sources.append(nago.Dataset.from_torch(*folders))
    expected = batches("images")
    for source in sources:
        assert batches(source) == expected


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n") + ";;;\r\n",
        lambda text: "Labels of my images\n\n" + text.replace(HEADER, "File , CLASS,Split,Group\n"),
        lambda text: text.replace("/", "\\").replace(",train,", ", Training ,"),
        lambda text: text.replace("images/", f"{Path.cwd()}/images/").replace(",", "\t"),
        lambda text: "".join(f"{index or ''},{line}\n" for index, line in enumerate(text.splitlines())),
    ],
)
def test_a_csv_as_people_save_it_reads_as_a_clean_one(rows, saved):
    Path("labels.csv").write_bytes(saved(rows.to_csv(index=False)).encode())
    assert batches("labels.csv") == batches("images")


@pytest.mark.parametrize("form", ["{}", "{}.0"])
def test_whole_numbers_are_classes_in_the_order_of_their_values(rows, form):
    rows["label"] = rows.label.map({"blue": 10, "green": -1, "red": 9})
    np.savez("data.npz", **arrays_of(rows))
    rows.assign(label=rows.label.map(form.format)).to_csv("labels.csv", index=False)
    for source in "labels.csv", "data.npz":
        data = nago.load_dataset(source)
        assert data.class_names == ("-1", "9", "10")
        assert [data.test.images[data.test.labels == label].mean((0, 1, 2)).argmax() for label in range(3)] == [1, 0, 2]


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("path", "images/gone.png", "row 7: there is no file 'images/gone.png'"),
        ("path", "images/train/red/00.png", "row 42: .* has another label"),
        ("label", "", "row 7: label is ''"),
        ("label", "NaN", "row 7: label is 'NaN'"),
        ("group", "#DIV/0!", "row 7: group is '#DIV/0!'"),
        ("label", "bl\tue", "row 7: .* control characters"),
        ("label", "Blue", "'blue', and elsewhere 'Blue'"),
        ("split", "holdout", "row 7: split is 'holdout'"),
        ("split", "test", "row 7: the group 'train-blue-2' is in test"),
        ("group", "", "row 7: group is ''"),
    ],
)
def test_a_bad_cell_is_named_by_its_row(rows, column, value, cause):
    rows.loc[5, column] = value
    rows.to_csv("labels.csv", index=False)
    with pytest.raises(nago.ConfigError, match=cause):
        nago.search("labels.csv", output="study")
    assert not Path("study").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows.rename(columns={"label": "kind"}), "named label or class, and has path, kind"),
        (lambda rows: rows.assign(image=rows.path), "path, image, which mean the same"),
        (lambda rows: rows.assign(label=np.arange(len(rows)) / 4), "row 3: label is '0.25', a measurement"),
        (lambda rows: rows.assign(label="cat"), "only the class 'cat'"),
        (lambda rows: rows[rows.split == "test"], "no row whose split is train"),
        (lambda rows: rows[(rows.split == "test") | (rows.label != "red")], "row 50: no training row has the class"),
        (lambda rows: rows.assign(group=rows.label, split="train"), "No group of the 3 can be held out"),
    ],
)
def test_a_csv_that_cannot_be_trained_on_is_refused(rows, change, cause):
    change(rows).to_csv("labels.csv", index=False)
    with pytest.raises(nago.ConfigError, match=cause):
        nago.load_dataset("labels.csv")


@pytest.mark.parametrize("column", ["patient_id", "SubjectID", "hospital", "taken by"])
@pytest.mark.parametrize("source", ["labels.csv", "all.parquet", "data.npz"])
def test_a_column_that_may_name_groups_is_refused_until_the_user_says(rows, column, source):
    rows = rows[:60].drop(columns="split").assign(group=[f"p{row % 20}" for row in range(60)])
    table = rows.rename(columns={"group": column})
    table.to_csv("labels.csv", index=False)
    write_parquet(table, "all.parquet")
    given = arrays_of(rows.assign(split="train"))
    np.savez("data.npz", **given, **{column: np.array(rows.group.tolist())})
    with pytest.raises(nago.ConfigError, match=f"--group-column '{column}'.*--group-column none"):
        nago.load_dataset(source)
    patients = {image.tobytes(): group for image, group in zip(given["x_train"], rows.group, strict=True)}

    def shared(group_column):
        data = nago.load_dataset(source, group_column=group_column)
        train, test = ({patients[x.tobytes()] for x in part.images[part.rows]} for part in (data.train, data.test))
        return train & test

    assert not shared(column)
    assert shared("none")


def test_columns_that_cannot_name_groups_are_only_pointed_out(rows, caplog):
    others = {"image_id": range(72), "class_id": rows.label.map(CLASSES.index), "width": [8, 9] * 36, "note": ""}
    rows.drop(columns="group").assign(**others).to_csv("labels.csv", index=False)
    nago.load_dataset("labels.csv")
    assert "unused: image_id, class_id, width, note" in caplog.text


def test_a_group_in_two_splits_of_arrays_is_refused(rows):
    given = arrays_of(rows)
    np.savez("data.npz", **given, group=np.arange(60) // 2, group_test=np.arange(12) + 29)
    with pytest.raises(nago.ConfigError, match=r"groups_test\[0\]: the group '29' is in test, and also in train"):
        nago.load_dataset("data.npz")


def test_validation_rows_validate_and_alone_they_test(rows):
    rows.loc[rows.group.str.fullmatch("train-.*-0"), "split"] = "val"
    for part, counts in (rows, {"train": 54, "val": 6, "test": 12}), (rows[:60], {"train": 54, "test": 6}):
        part.to_csv("labels.csv", index=False)
        np.savez("data.npz", **arrays_of(part))
        for source in "labels.csv", "data.npz":
            assert nago.check_dataset(source)["images"] == counts
            assert nago.describe_dataset(source).val_images == counts.get("val", 0)
            assert nago.load_dataset(source, image_size=4, test=False).test is None


@pytest.mark.parametrize("kind", ["csv", "arrays"])
def test_no_group_lies_in_two_splits(rows, kind):
    rows = rows.assign(split="train", group=np.arange(len(rows)) % 13)
    rows.to_csv("labels.csv", index=False)
    given = arrays_of(rows)
    patients = {image.tobytes(): group for image, group in zip(given["x_train"], rows.group, strict=True)}
    data = nago.load_dataset("labels.csv") if kind == "csv" else nago.Dataset.from_arrays(**given, groups=rows.group)
    for seed in range(5):
        searched = data.for_search(None, 14, seed)
        parts = searched.train, searched.test, data.test
        seen = [{patients[image.tobytes()] for image in part.images[part.rows]} for part in parts]
        assert all(seen)
        assert sum(map(len, seen)) == 13
        assert sum(map(len, parts)) == len(rows)


def test_other_groups_are_other_data(rows):
    identities = set()
    for table in rows, rows.assign(group=rows.path):
        table.to_csv("labels.csv", index=False)
        identities.add(nago.load_dataset("labels.csv").identity())
    assert len(identities) == 2


@given(st.integers(0, 999), st.integers(2, 5), st.integers(1, 8), st.booleans())
def test_whole_groups_come_near_each_share_and_keep_copies_together(seed, classes, size, is_mixed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(800 // size, size=800)
    labels = rng.integers(classes, size=800) if is_mixed else groups % classes
    copies = np.arange(800, dtype=np.uint64)
    copies[:20] = copies[20:40]
    held = splitting.whole_groups(labels, groups, copies, 160, seed)
    assert not set(groups[held]) & set(groups[~held])
    assert not set(copies[held]) & set(copies[~held])
    np.testing.assert_allclose(np.bincount(labels[held]), np.bincount(labels) / 5, atol=3 * size + 4)


def test_two_files_in_one_folder_keep_their_own_caches(rows, caplog):
    rows.to_csv("all.csv", index=False)
    rows[::2].to_csv("half.csv", index=False)
    for name in "all.csv", "half.csv":
        nago.load_dataset(name)
    caplog.clear()
    with caplog.at_level("INFO"):
        assert len(nago.load_dataset("all.csv").train) == 60
    assert "Decoding" not in caplog.text


@pytest.mark.parametrize("source", ["labels.csv", "data.npz", "all.parquet"])
def test_a_file_goes_from_a_search_to_a_prediction(rows, cli, source):
    rows.to_csv("labels.csv", index=False)
    np.savez("data.npz", **arrays_of(rows))
    write_parquet(rows, "all.parquet")
    cli("data", "check", source)
    study = nago.search(source, space="hnag-plus-small", max_params=2e4, budgets=[1], trials=1, output="study")
    assert study.best().metrics["val_error"] <= 1
    cli("train", "study", "--epochs", "9", "--batch-size", "8", "--output", "run")
    assert nago.evaluate("run")["test_accuracy"] == 1
    assert "red" in cli("predict", "run", "images/test/red/00.png").stdout.replace("test/red", "")
    cli("predict", "run", source, "--output", "found.csv")
    assert pd.read_csv("found.csv")["class"].tolist() == rows.label.tolist()[60 if "npz" in source else 0 :]


def test_parquet_keeps_its_order_of_classes_and_leaves_an_unlabelled_test_split_out(rows, caplog):
    rows = rows.drop(columns=["split", "group"])
    write_parquet(rows[:60], "hub/train.parquet", names=CLASSES[::-1])
    write_parquet(rows[60:].assign(label=-1), "hub/test.parquet", names=CLASSES[::-1])
    data = nago.load_dataset("hub")
    assert (data.class_names, data.split, len(data.train)) == (CLASSES[::-1], "80/20", 60 - len(data.test))
    assert data.train.images[data.train.labels == 0].mean((0, 1, 2)).argmax() == 0
    assert "12 test rows" in caplog.text


def test_shards_that_number_their_classes_differently_are_refused(rows):
    rows = rows.drop(columns=["split", "group"])
    write_parquet(rows[:60], "hub/train.parquet")
    write_parquet(rows[60:], "hub/test.parquet", names=CLASSES[::-1])
    with pytest.raises(nago.ConfigError, match="the same classes in all its files"):
        nago.load_dataset("hub")


def test_parquet_holds_lists_of_labels_and_streams_as_photographs(rows, monkeypatch):
    monkeypatch.setattr(nago.data.formats.images, "CACHED_PIXELS", 0)
    write_parquet(rows.assign(label=[[], [2], [0, 2]] * 24), "all.parquet")
    data = nago.load_dataset("all.parquet", target="labels", image_size=72)
    images, labels = next(nago.Batches(data.test, 72, *data.normalisation, torch.device("cpu")).in_order(12))
    assert (data.class_names, images.shape, labels.sum(0).tolist()) == (("blue", "red"), (12, 3, 72, 72), [4, 8])


def test_a_parquet_file_that_is_damaged_too_large_or_short_of_a_label_is_refused(rows, monkeypatch):
    write_parquet(rows.assign(label=rows.label.where(rows.index != 5, -1)), "unlabelled.parquet")
    Path("damaged.parquet").write_bytes(Path("unlabelled.parquet").read_bytes()[:900])
    for name, cause in {
        "unlabelled": "row 5: label is '-1', which names no class",
        "damaged": "cannot be read",
    }.items():
        with pytest.raises(nago.ConfigError, match=cause):
            nago.load_dataset(f"{name}.parquet")
    monkeypatch.setattr(tables, "MAX_BYTES", 1000)
    with pytest.raises(nago.ConfigError, match="its images pass"):
        nago.load_dataset("unlabelled.parquet")


def test_flags_name_the_columns_and_a_study_and_its_run_remember_them(rows, cli):
    renamed = {"path": "scan", "label": "finding", "split": "fold", "group": "patient"}
    rows.rename(columns=renamed).assign(label="other").to_csv("labels.csv", index=False)
    flags = [word for key, name in renamed.items() for word in (f"--{key}-column", name.upper())]
    assert json.loads(cli("data", "check", "labels.csv", *flags, "--json").stdout)["classes"] == list(CLASSES)
    small = "--space=hnag-plus-small", "--max-params=20k", "--budgets=1", "--trials=1", "--no-compile"
    cli("search", "--dataset", "labels.csv", *flags, *small, "--output", "study")
    cli("search", "study", "--trials=2")
    following = shlex.split(cli("sample", "study").stdout.split("Next: nago ")[1])
    cli(*following, "--epochs=1")
    assert nago.evaluate("runs/study-final")["test_images"] == 12
    assert len(nago.predict("runs/study-final", "labels.csv")) == 72
    for source, settings in ("images", {"label_column": "x"}), ("labels.csv", {"layout": "nhw"}):
        with pytest.raises(nago.ConfigError, match="has no effect"):
            nago.load_dataset(source, **settings)
    with pytest.raises(nago.ConfigError, match="has classes"):
        nago.load_dataset("images", target="number")


def table_targets(text, **settings):
    Path("labels.csv").write_text(text.replace("@", "images/train/red/0"))
    data = nago.load_dataset("labels.csv", **settings)
    return data.class_names, data.train.labels.tolist()


@pytest.mark.parametrize(
    "cells",
    [["a;b", "b", ""], ['"b, a"', "b", ""], ["a|b", "b|", ""], ["a b", "b", ""], ["\"['a', 'b']\"", "['b']", "[]"]],
)
def test_several_labels_are_read_however_they_are_listed(rows, cells):
    text = "path,labels,split\n" + "".join(f"@{row}.png,{cell},train\n" for row, cell in enumerate(cells))
    assert table_targets(f"{text}@3.png,a,test", target="labels") == (("a", "b"), [[1, 1], [0, 1], [0, 0]])


def test_several_labels_may_have_a_column_or_a_row_each(rows):
    expected = ("a", "b"), [[1, 1], [0, 1]]
    wide = "path,a,b,split\n@0.png,1,TRUE,train\n@1.png,0.0,yes,train\n@2.png,1,0,test"
    assert table_targets(wide, target="labels", label_column="a,b") == expected
    long = "path,label,split\n@0.png,a,train\n@1.png,b,train\n@0.png,b,train\n@2.png,a,test"
    assert table_targets(long, target="labels") == expected
    with pytest.raises(nago.ConfigError, match=r"row 3: a is '2'\. Write 1 or 0"):
        table_targets(wide.replace("0.0", "2"), target="labels", label_column="a,b")
    with pytest.raises(nago.ConfigError, match="row 3: label is 'a;b', which may be several labels"):
        table_targets("path,label\n@0.png,a\n@1.png,a;b")


def test_numbers_are_read_with_either_decimal_mark_and_a_bad_one_is_named(rows):
    text = "path;x;y;split\n@0.png;1.5;-2;train\n@1.png;0.25;1e3;train\n@2.png;3;4;test"
    settings = {"target": "number", "label_column": ["y", "x"]}
    for saved in text.replace(";", ","), text.replace("1.5", "1,5").replace("0.25", "0,25"):
        assert table_targets(saved, **settings) == (("y", "x"), [[-2, 1.5], [1000, 0.25]])
    assert nago.describe_dataset("labels.csv", **settings) == nago.load_dataset("labels.csv", **settings).info
    assert nago.load_dataset("labels.csv", **settings).augment == "none"
    for cell in "12 kg", "NaN", "inf", "":
        with pytest.raises(nago.ConfigError, match=f"row 3: y is '{cell}'"):
            table_targets(text.replace("1e3", cell), **settings)


def idx_files(folder, seed):
    folder.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for part, count in ("train", 30), ("t10k", 10):
        for name, content in (
            ("images-idx3", rng.integers(256, size=(count, 28, 28))),
            ("labels-idx1", np.arange(count) % 10),
        ):
            head = np.array([0x800 + content.ndim, *content.shape], ">u4").tobytes()
            (folder / f"{part}-{name}-ubyte").write_bytes(head + content.astype(np.uint8).tobytes())


@pytest.mark.parametrize(("name", "own"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_the_mnists_read_as_torchvision_reads_them(name, own):
    idx_files(Path("data/MNIST/raw"), 0)
    idx_files(Path("data/FashionMNIST/raw"), 1)
    Path("packed").mkdir()
    for path in Path("data", own, "raw").iterdir():
        Path("packed", f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    theirs = getattr(torchvision.datasets, own)("data", train=False)
    for source, folder in (name, "data"), (name, "packed"), (f"data/{own}", None):
        data = nago.load_dataset(source, data_dir=folder)
        np.testing.assert_array_equal(data.test.images[..., 0], theirs.data)
        np.testing.assert_array_equal(data.test.labels, theirs.targets)
        assert all(long.startswith(short) for long, short in zip(theirs.classes, data.class_names, strict=True))
        assert data.augment == ("shift" if name == "mnist" else "crop")


def test_a_missing_mnist_is_downloaded_and_a_damaged_one_is_named(monkeypatch):
    monkeypatch.setattr(torchvision.datasets.MNIST, "download", lambda self: idx_files(Path(self.raw_folder), 0))
    assert len(nago.load_dataset("mnist", data_dir="data").train) == 30
    Path("data/MNIST/raw/train-labels-idx1-ubyte").write_bytes(b"<html>")
    with pytest.raises(nago.ConfigError, match="train-labels-idx1-ubyte cannot be read"):
        nago.load_dataset("mnist", data_dir="data")


def test_a_folder_of_images_called_mnist_is_still_that_folder(rows):
    idx_files(Path("mnist/raw"), 0)
    shutil.move("images/train", "mnist/train/train")
    assert nago.load_dataset("mnist").class_names == CLASSES


def test_mnist_beside_cifar_leaves_that_folder_cifars():
    idx_files(Path("data/MNIST/raw"), 0)
    Path("data/cifar-10-batches-bin").mkdir()
    Path("data/cifar-10-batches-bin/data_batch_1.bin").touch()
    assert published.recognise(Path("data"))[0] == "cifar10"
