"""Users' folders are read as they were meant, or the reading says what it doubts."""

import os
import unicodedata
from pathlib import Path

import pytest
from helpers import VERSION_2
from miniatures import imagenet, mit67, noise, tree

import nago
from nago.data import cache
from nago.data.formats import images
from nago.targets.cells import match_classes


@pytest.fixture(autouse=True)
def _only_warnings(caplog):
    caplog.set_level("WARNING", "nago")


def splits(*names):
    """Two classes in each folder: of 10 images in the first, then of 3, then of 2."""
    return {
        f"{name}/{label}": count for name, count in zip(names, (10, 3, 2), strict=False) for label in ("cat", "dog")
    }


LAYOUTS = {  # The folders; the training, validation and test images; what a warning names.
    "sets": (splits("training_set", "test_set"), (20, 0, 6), ""),
    "camel case": (splits("TrainData", "testset2"), (20, 0, 6), ""),
    "wrapped": (splits("seg_train/seg_train", "seg_test/seg_test") | {"seg_pred/seg_pred": 2}, (20, 0, 6), "seg_pred/"),
    "images inside": (splits("train/images", "test/images"), (20, 0, 6), ""),
    "train and test_set": (splits("train", "test_set"), (20, 0, 6), ""),
    "eval": (splits("train", "eval"), (20, 0, 6), ""),
    "val and test": (splits("train", "val", "test"), (20, 6, 4), ""),
    "val and flat test": (splits("train", "dev") | {"test": 5}, (20, 0, 6), "test/"),
    "val and unlabelled test": (splits("train", "val") | {"test/unknown": 5}, (20, 0, 6), "test/"),
    "flat test alone": (splits("train") | {"test1": 5}, (16, 0, 4), "test1/"),
    "another folder": (splits("train", "test", "extra"), (20, 0, 6), "extra/"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_split_folders_give_the_real_classes_and_unused_ones_are_named(layout, caplog):
    folders, sizes, unused = LAYOUTS[layout]
    root = tree(Path("d"), folders)
    info = nago.describe_dataset(root)
    data = nago.load_dataset(root)
    assert data.class_names == ("cat", "dog")
    assert (len(data.train), len(data.validation or ()), len(data.test)) == sizes
    assert info == data.info == nago.load_dataset(root, test=False).info
    assert f"unused: {unused}" in caplog.text if unused else not caplog.text
    assert unused in data.describe()[-1]


@pytest.mark.parametrize("names", [("train_images", "test_images"), ("train", "test1"), ("train", "val", "masks")])
def test_flat_split_folders_are_refused_with_the_cause(names):
    root = tree(Path("d"), dict.fromkeys(names, 5))
    (root / "labels.csv").write_text("file,label\n")
    with pytest.raises(nago.ConfigError, match=r"no labels.*labels\.csv"):
        nago.load_dataset(root, test=False)


@pytest.mark.parametrize("names", [("test_tube", "train"), ("bus", "car", "train"), ("airport", "train_station")])
def test_classes_may_be_named_like_splits(names, caplog):
    assert nago.load_dataset(tree(Path("d"), dict.fromkeys(names, 5))).class_names == names
    assert not caplog.text


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (splits("day", "night"), "share the subfolders cat, dog"),
        ({"a/train": 4, "a/test": 1, "b/train": 4, "b/test": 1}, "named like a split"),
        (splits("GTSRB/Final_Training/Images") | {"GTSRB_Test/Final_Test/Images": 4}, "named like a split"),
        ({"cat": 4, "dog": 4, "test": 4}, "'test' is named like a split"),
        ({"cat": 4, "dog": 4, "ant": 4, "train": 4, "test": 4}, "named like splits"),
        ({"cat": 4, "Cat": 4, "dog": 4}, "'cat', and elsewhere 'Cat'"),
        ({"0": 4, "1": 4, "nan": 4}, "'nan', which marks a missing value"),
    ],
)
def test_top_folders_that_are_not_the_classes_are_refused(folders, cause):
    with pytest.raises(nago.ConfigError, match=cause):
        nago.load_dataset(tree(Path("d"), folders))
    assert nago.load_dataset("d", splits_of=VERSION_2).class_names == tuple(sorted(os.listdir("d")))


@pytest.mark.parametrize("home", ["", "train/"])
@pytest.mark.parametrize("table", ["metadata.csv", "shard0/metadata.csv", "metadata.jsonl"])
def test_shards_are_not_taken_for_the_classes_that_a_table_gives(home, table):
    root = tree(Path("d"), {f"{home}shard0": 4, f"{home}shard1": 4}) / home
    prefix = "" if "/" in table else "shard0/"
    (root / table).write_text("file_name,label\n" + "".join(f"{prefix}{n}.bmp,{'ab'[n % 2]}\n" for n in range(4)))
    with pytest.raises(nago.ConfigError, match="are not the classes that"):
        nago.load_dataset("d")


def test_class_folders_may_have_a_table_that_agrees_and_may_be_letters_of_either_case():
    root = tree(Path("d"), {"A": 4, "a": 4})
    (root / "metadata.csv").write_text("file_name,label\nA/0.bmp,upper\nA/1.bmp,upper\na/0.bmp,lower\n")
    assert nago.load_dataset(root).class_names == ("A", "a")


def test_a_search_validates_on_the_val_folder_and_has_no_test_image(caplog):
    root = tree(Path("d"), splits("train", "val", "test"))
    data = nago.load_dataset(root, test=False)
    assert data.test is None
    noise(root / "test/cat/0.bmp", 999)
    assert nago.load_dataset(root, test=False).identity(validation=True) == data.identity(validation=True)
    search = data.for_search(None, None, seed=0)
    assert (len(search.train), search.test.fingerprint()) == (20, data.validation.fingerprint())
    assert "Validation: 6 images, from d/val." in search.describe()
    larger = data.for_search(10, 7, seed=0)
    assert larger.test.images is data.train.images
    assert "only 6 validation images" in caplog.text
    assert "3 training images not chosen by train_size" in larger.describe()[-1]
    with pytest.raises(nago.ConfigError, match="train_size is 21"):
        data.for_search(21, None, seed=0)


def test_a_split_that_would_be_dropped_or_replaced_is_refused():
    with pytest.raises(nago.ConfigError, match=r"val has classes that .* lacks"):
        nago.load_dataset(tree(Path("a"), splits("train", "test") | {"val/x": 1, "val/y": 1}))
    with pytest.raises(nago.ConfigError, match="split of its own"):
        nago.load_dataset(tree(Path("b"), splits("train", "test")), split="80/20")


def test_classes_match_whatever_their_case_and_unicode_form():
    decomposed = unicodedata.normalize("NFD", "école")
    root = tree(Path("d"), {"train/cat": 2, "train/école": 2, "test/Cat": 1, f"test/{decomposed}": 2})
    assert nago.load_dataset(root).test.labels.tolist() == [0, 1, 1]
    assert match_classes(["a", "A", "aB", "c"], ["a", "A", "ab", "AB"]) == {"a": "a", "A": "A"}


def test_tiny_imagenet_is_tested_on_its_annotated_val_folder():
    root = tree(
        Path("d"), {"train/n00000001/images": 3, "train/n00000002/images": 3, "val/images": 3, "test/images": 2}
    )
    (root / "val/val_annotations.txt").write_text("2.bmp\tn00000001\t0\n0.bmp\tn00000002\t0\n1.bmp\tn00000002\t0\n")
    data = nago.load_dataset(root)
    assert (data.split, data.test.labels.tolist()) == ("val folder", [1, 1, 0])


def test_a_test_split_that_training_would_refuse_is_refused_before_a_search():
    tree(Path("own"), splits("train", "test") | {"test/bird": 1})
    imagenet(Path("imagenet"), "kaggle")
    Path("imagenet/LOC_val_solution.csv").unlink()
    mit67(Path("indoor"), "Images")
    Path("indoor/TestImages.txt").unlink()
    for folder, cause in ("own", "bird"), ("./imagenet", "LOC_val_solution"), ("indoor", "TestImages"):
        with pytest.raises(nago.ConfigError, match=cause):
            nago.load_dataset(folder, test=False)


@pytest.mark.parametrize("folders", [splits("train"), {"cat": 10, "dog": 10}])
def test_dead_links_loops_and_pipes_are_named_and_left_out(folders, caplog):
    root = tree(Path("d"), folders)
    noise(Path("beside/0.bmp"), 99)
    cat = root / next(iter(folders))
    (root / "val").symlink_to("nowhere")
    (root / "round").symlink_to("round")
    (cat / "self.png").symlink_to("self.png")
    (cat / "up").symlink_to(Path.cwd())
    os.mkfifo(cat / "pipe.png")
    data = nago.load_dataset(root)
    assert len(data.train) + len(data.test) == 20
    assert all(
        name in caplog.text for name in ("round, val" if "cat" in folders else "val (a dead", "self.png", "pipe")
    )
    assert sorted(Path(path).name for path in nago.check_dataset(root)["broken"]) == ["pipe.png", "self.png"]


def test_odd_class_names_are_shown_as_text(cli, caplog):
    names = os.fsdecode(b"caf\xe9"), "\x1b[2Jred"
    root = tree(Path("d"), dict.fromkeys(names, 5))
    for name in names:
        (root / name / "bad.png").touch()
        (root / name / f"x.{name}").touch()
        (root / f"empty {name}").mkdir()
        noise(root / name / "copy.bmp", 99, (9, 8))
    result = cli("data", "check", root)
    text = result.output + "\n".join(nago.load_dataset(root, image_size=8).describe()) + "".join(caplog.messages)
    assert text.replace("\n", "").isprintable()
    assert r"caf\udce9/bad.png" in result.stdout


def test_describing_a_large_folder_decodes_nothing(monkeypatch):
    monkeypatch.setattr(images, "_DESCRIBED_EXACTLY", 9)
    monkeypatch.setattr(images, "survey", None)
    monkeypatch.setattr(cache, "decode", None)
    monkeypatch.setattr(cache, "survey", None)
    assert nago.describe_dataset(tree(Path("d"), {"a": 5, "b": 5})).train_images == 8
