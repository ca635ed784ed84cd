"""Odd folders go through every stage, and each stage says what it understood before it trains."""

import json
import logging
import os
import shutil
import unicodedata
from pathlib import Path

import pytest
from helpers import python
from probes import TINY_FLAGS, TINY_SPACE, folder_with_val, plain_folder, write_marked

import nago

SEARCH = ["--method", "random", "--max-epochs", 1, "--trials", 1, "--output", "study", *TINY_FLAGS]
TRAIN = ["--epochs", 1, "--no-compile", "--output", "final"]
ARCH = nago.Generator(nago.Chain(3), max_params=1000).sample(0, image_size=8, classes=2)


def two_splits(trained, tested, name="test"):
    write_marked("data/train", dict(zip(trained, [range(10), range(20, 30)], strict=True)))
    write_marked(f"data/{name}", dict(zip(tested, [range(100, 103), range(120, 123)], strict=True)))


def other_case():
    two_splits(["cat", "dog"], ["Cat", "DOG"])


def other_normal_form():
    two_splits(["café", "thé"], [unicodedata.normalize("NFD", name) for name in ("café", "thé")])


def unlabelled_test():
    two_splits(["cat", "dog"], ["cat", "dog"], "val")
    write_marked("data", {"test": range(200, 204)})


def tiny_imagenet():
    write_marked("data/train", {"n01/images": range(10), "n02/images": range(20, 30)})
    write_marked("data", {"val/images": range(100, 106), "test/images": range(200, 204)})
    lines = [f"{index:02d}.bmp\tn0{1 + index % 2}\t0\t0\t7\t7\n" for index in range(6)]
    Path("data/val/val_annotations.txt").write_text("".join(lines))
    Path("data/wnids.txt").write_text("n01\nn02\n")


@pytest.mark.parametrize("make", [other_case, other_normal_form, unlabelled_test, tiny_imagenet])
def test_a_folder_that_a_search_takes_is_trained_on_and_scored_too(make, cli):
    make()
    assert "Validation: 4 images, from the training split" in cli("search", "--dataset", "data", *SEARCH).stderr
    trained = json.loads(cli("train", "study", *TRAIN, "--json").stdout)
    scored = json.loads(cli("eval", "final", "--json").stdout)
    assert trained["test_images"] == scored["test_images"] == 6
    assert trained["test_loss"] == pytest.approx(scored["test_loss"])


def test_a_test_class_that_training_lacks_is_named_before_the_search(cli):
    two_splits(["cat", "dog"], ["cat", "fox"])
    assert "fox" in cli("search", "--dataset", "data", *SEARCH, status=2).stderr
    assert not Path("study").exists()


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "red\x1b[31m", "[bold]{x}%s"], ids=ascii)
def test_odd_names_of_folders_are_shown_as_text(name, cli):
    write_marked(name, {name: range(10), "plain": range(20, 30)})
    output = f"{name}-study"
    shown = [
        cli("search", "--dataset", name, *SEARCH, "--output", output),
        cli("status", output, "--all"),
        cli("sample", output),
        cli("train", output, *TRAIN),
        cli("eval", "final"),
        cli("report", output),
    ]
    for text in [*(result.output for result in shown), Path(output, "report.html").read_text("utf-8")]:
        assert "\x1b" not in text and "\udce9" not in text
    assert ascii(name)[1:-1] in shown[0].stderr
    assert name in nago.load_model("final").class_names


class Started(Exception):
    pass


def start(*_):
    raise Started


@pytest.mark.parametrize("work", ["fit", "fit_many", "search", "refine"])
def test_a_run_says_what_it_understood_before_its_first_step(work, caplog):
    folder_with_val()
    Path("with-val/train/ant/broken.bmp").write_text("no image")
    settings = {"dataset": "with-val", "train_size": 12, "batch_size": 6, "device": "cpu", "compile": False}
    settings |= {"output": "out", "on_step": start}
    caplog.set_level(logging.INFO, "nago")
    with pytest.raises(Started):
        if work == "search":
            nago.search(max_epochs=3, **TINY_SPACE | settings)
        else:
            getattr(nago, work)([ARCH] if work == "fit_many" else ARCH, epochs=3, **settings | _method(work))
    held_out = "Test: 8 images" if work.startswith("fit") else "Validation: 6 images"
    for words in "2 classes (ant, bee)", "Training: 12 images", held_out, "Device: ", "epochs=3", "batch_size=6":
        assert words in caplog.text
    left_out = next(line for line in caplog.messages if line.startswith("Left out:"))
    assert "8 training images" in left_out and "1 " in left_out


def _method(work):
    return {"method": "random", "pool": 2} if work == "refine" else {}


def test_train_says_it_before_its_first_epoch_and_keeps_standard_output_for_the_result(cli):
    ARCH.save("arch.json")
    result = cli("train", "arch.json", "--dataset", plain_folder(), *TRAIN, "--json")
    before = result.stderr.partition("Epoch 1")[0]
    assert all(words in before for words in ("ant, bee", "Training: 33", "Test: 7", "Device: ", "Recipe"))
    assert json.loads(result.stdout)["test_images"] == 7


def test_without_logging_it_goes_to_standard_error():
    ARCH.save("arch.json")
    shutil.move(plain_folder(), "data")
    code = "import nago, sys; sys.stderr = sys.stdout; nago.fit('arch.json', 'data', epochs=1, compile=False)"
    assert "Training: 33 images" in python(code)
