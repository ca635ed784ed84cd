import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import nago
from nago.data import arrays, published, splitting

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
    sources = ["labels.csv", "data.npz", nago.Dataset.from_arrays(**given), nago.Dataset.from_arrays(**planes)]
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
        (lambda rows: rows.assign(label=np.arange(len(rows)) / 4), "row 3: label is 0.25, a measurement"),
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


def test_a_column_of_patients_that_is_not_used_is_pointed_out(rows, caplog):
    rows.rename(columns={"group": "patient"}).to_csv("labels.csv", index=False)
    nago.load_dataset("labels.csv")
    assert re.search("unused: patient.*name that column group", caplog.text)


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


@pytest.mark.parametrize("source", ["labels.csv", "data.npz"])
def test_a_file_goes_from_a_search_to_a_prediction(rows, cli, source):
    rows.to_csv("labels.csv", index=False)
    np.savez("data.npz", **arrays_of(rows))
    cli("data", "check", source)
    study = nago.search(source, space="hnag-plus-small", max_params=2e4, budgets=[1], trials=1, output="study")
    assert study.best().metrics["val_error"] <= 1
    cli("train", "study", "--epochs", "9", "--batch-size", "8", "--output", "run")
    assert nago.evaluate("run")["test_accuracy"] == 1
    assert json.loads(Path("run/run.json").read_text())["settings"]["augment"] == (
        "none" if "npz" in source else "light"
    )
    assert "red" in cli("predict", "run", "images/test/red/00.png").stdout.replace("test/red", "")


X = np.random.default_rng(0).integers(256, size=(10, 6, 6, 3), dtype=np.uint8)
Y = np.arange(10) % 2


def with_pixel(images, value):
    images[7, 1, 1, 1] = value
    return images


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x_train": with_pixel(X / 255, np.nan)}, r"x_train\[7\] holds nan"),
        ({"x_train": with_pixel(X * 1.0, np.nan)}, r"x_train\[7\] holds nan"),
        ({"x_train": with_pixel(X.astype(np.uint16), 4000)}, r"x_train\[7\] holds 4000"),
        ({"x_train": X / 100 - 1}, "without normalising"),
        ({"x_train": X[:, :3, :3]}, "first or last"),
        ({"x_train": X[:, :5]}, "5x6 px"),
        ({"x_train": X.reshape(10, -1)}, r"\(10, 108\), which does not hold images"),
        ({"y_train": Y[:9]}, r"y_train has the shape \(9,\)"),
        ({"y_train": np.eye(2)[Y]}, "argmax"),
        ({"y_train": Y / 2}, r"y_train\[1\] is 0.5"),
        ({"y_train": Y * 0}, "only the class 0"),
        ({"x_test": X}, "y_test is missing"),
        ({"x_test": X, "y_test": Y + 1}, r"y_test\[1\] is 2, but the classes are 0, 1"),
        ({"x_test": X, "y_test": Y.astype(str)}, "y_test must hold whole numbers"),
        ({"x_test": X / 255, "y_test": Y}, r"x_test\[0\] holds"),
        ({"x_val": X[:, :5, :5], "y_val": Y}, r"x_val has the shape \(10, 5, 5, 3\)"),
    ],
)
def test_a_bad_array_is_named(changes, cause):
    np.savez("data.npz", **{"x_train": X, "y_train": Y} | changes)
    with pytest.raises(nago.ConfigError, match=f"data.npz: .*{cause}"):
        nago.load_dataset("data.npz")


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_an_npz_that_is_pickled_damaged_misnamed_or_too_large_is_refused(monkeypatch):
    np.savez("pickled.npz", x_train=X, y_train=np.array([Touches()] * 10))
    np.savez("misnamed.npz", images=X, labels=Y)
    np.savez_compressed("large.npz", x_train=np.zeros((10**4, 6, 6)), y_train=Y)
    Path("damaged.npz").write_bytes(Path("misnamed.npz").read_bytes()[:500])
    monkeypatch.setattr(arrays, "MAX_NPZ_BYTES", 10**6)
    causes = {"pickled": "Object arrays", "misnamed": "holds images, labels", "large": "unpacks", "damaged": "zip"}
    for name, cause in causes.items():
        with pytest.raises(nago.ConfigError, match=cause):
            nago.load_dataset(f"{name}.npz")
    assert not Path("touched").exists()


@given(st.sampled_from(["nhwc", "nchw"]), st.integers(1, 7), st.sampled_from(["u1", "i8", "f2", "f4", "f8"]))
def test_a_named_layout_keeps_every_pixel(layout, channels, kind):
    images = np.random.default_rng(0).integers(256, size=(4, 5, 5, channels), dtype=np.uint8)
    x = (images / 255 if kind[0] == "f" else images).astype(kind)
    x = x.transpose(0, 3, 1, 2) if layout == "nchw" else x
    data = nago.Dataset.from_arrays(x, Y[:4], x, Y[:4], layout=layout)
    np.testing.assert_array_equal(data.train.images, images)


def test_an_item_of_a_torch_dataset_that_does_not_fit_is_named():
    with pytest.raises(nago.ConfigError, match=r"train\[1\] has the shape \(5, 5, 3\)"):
        nago.Dataset.from_torch([(X[0], 0), (X[1, :5, :5], 1)])
    with pytest.raises(nago.ConfigError, match=r"test\[0\] must be a pair"):
        nago.Dataset.from_torch(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), [{"image": X[0]}])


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
