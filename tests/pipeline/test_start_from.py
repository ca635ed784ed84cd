"""`auto` goes on from an old one when the data have grown."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from clocks import counted_time
from helpers import image_folder

import nago
from nago.train.inheritance import WarmStart
from nago.train.run import Run, Seen


@pytest.fixture
def old(monkeypatch):
    counted_time(monkeypatch)
    image_folder(Path("data"), count=30, size=(8, 8))
    return nago.auto("data", max_hours=0.003, limits={"flops": 1e6}, augment="none", pretrained=False, output="old")


def test_it_keeps_the_splits_and_choices_takes_a_new_class_and_compares(old):
    before, weights = nago.load_dataset("data"), Path("old/final/weights.safetensors").read_bytes()
    for path in image_folder(Path("more"), ["green", "red"], count=30, size=(9, 8)).glob("*/*"):
        Path("data", path.parent.name).mkdir(exist_ok=True)
        shutil.move(path, f"data/{path.parent.name}/new-{path.name}")
    new = nago.auto(start_from="old", max_hours=0.003, output="new")
    assert new.model.class_names == ("blue", "green", "red") and new.metrics["augment"] == "none"
    assert new.metrics["flops"] <= 1e6 and Run(Path("new/final")).manifest().settings.init_from
    trained = Seen.load(Path("new/final/seen.npz")).trained
    assert np.isin(before.train.keys, trained).all() and not np.isin(before.test.keys, trained).any()
    found, test = new.metrics["comparison"], nago.load_dataset("data").test
    assert found["new_classes"] == ["green"] and "that neither has seen" in new.verdict
    assert found["old"]["test_images"] == found["new"]["test_images"] == (test.labels != 1).sum() < len(test)
    assert Path("old/final/weights.safetensors").read_bytes() == weights
    assert nago.auto(start_from="old", max_hours=0.003, output="new").metrics == new.metrics


def test_what_the_old_one_trained_on_is_never_tested(old):
    before = nago.load_dataset("data")
    shutil.copytree("data", "other/test")
    image_folder(Path("other/train"), count=10, size=(9, 8))
    new = nago.auto("other", start_from="old", max_hours=0.003, output="new")
    assert new.metrics["test_images"] == new.metrics["comparison"]["old"]["test_images"] == len(before.test)


def test_it_refuses_its_own_folder_and_other_kinds_of_input(old):
    with pytest.raises(nago.ConfigError, match="Choose another --output"):
        nago.auto(start_from="old", max_hours=0.003, output="old")
    with pytest.raises(nago.ConfigError, match="takes other inputs"):
        nago.auto("digits", start_from="old", max_hours=0.003, output="new")
    assert not Path("new").exists()


def test_the_head_keeps_the_rows_of_the_classes_that_it_knew():
    trained = nago.fit("speedrun", image_folder(Path("two")), epochs=1, output="run").model
    data = nago.load_dataset(image_folder(Path("three"), ["blue", "green", "red"]))
    model = Run(Path("run")).model().build(data.shape, 3)
    WarmStart.of(Path("run"), data, keeps_rows=True).load_into(model)
    assert torch.equal(model.classifier.weight[[0, 2]], trained.classifier.weight)
