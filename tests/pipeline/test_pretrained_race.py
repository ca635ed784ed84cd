"""nago auto with pretrained networks. Where a test needs no real ones, small ones with random weights serve."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from clocks import counted_time
from helpers import few_cifar_images, image_folder, saved_weights

import nago
from nago.pipeline import probing, race
from nago.study.contenders import Judge, StoredAuto
from nago.train.run import Run, Seen

SETTINGS = {"max_hours": 0.025, "limits": {"flops": 1.2e7}, "device": "cpu", "output": "a", "compile": False}


@pytest.fixture
def colours():
    return image_folder(Path("colours"), ("blue", "red", "green"), count=40, size=(16, 16))


def keep_the_signal(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.reset_parameters()


@pytest.fixture
def networks(monkeypatch):
    counted_time(monkeypatch, 0.015)
    monkeypatch.setattr(probing, "SMALL_NETWORKS", [saved_weights("test_efficientnet", "small", 0.1)])
    monkeypatch.setattr(probing, "LARGE_NETWORK", saved_weights("test_vit", "large", 0.05, keep_the_signal))
    monkeypatch.setattr(probing, "_TINY_FLOPS", 0)
    monkeypatch.setattr(probing, "_LARGE_PIXEL_FLOPS", 1)
    monkeypatch.setattr(probing, "_LARGE_SIDES", (112,))
    monkeypatch.setattr(probing, "_CLEARLY_BETTER", 1e9)
    monkeypatch.setattr(race, "_search", lambda *_: None)


def favouring(monkeypatch, *families):
    """All learn the colours at once, so the test says who validates best."""
    order = {family: place for place, family in enumerate(families)}
    monkeypatch.setattr(Judge, "error", lambda _, one: 0.05 * (1 + order.get(one.family, 15)))
    monkeypatch.setattr(Judge, "score", Judge.error)


def families_in(step):
    return {one.family for one in StoredAuto.read(Path("a")).contenders(step)}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["cut", "trunk"])
def test_every_family_races_and_a_pretrained_winner_needs_its_weights_no_more(family, networks, colours, monkeypatch):
    favouring(monkeypatch, family, "cut" if family == "trunk" else "trunk")
    monkeypatch.setattr("nago.pipeline.schedule.HEATS_SHARE", 1)
    result = nago.auto(colours, **SETTINGS)
    assert families_in("heats") == {"cut", "trunk", "probe", "scratch", "baseline"}
    assert (result.metrics["family"], result.metrics["pretrained"]) == (family, str(Path("small").resolve()))
    assert result.metrics["flops"] <= 1.2e7 and "teacher" not in result.metrics
    assert nago.fit("a/final", epochs=1, tune_epochs=0).metrics["flops"] == result.metrics["flops"]
    Path("small").rename("gone")
    assert nago.evaluate("a")["test_accuracy"] == result.test_accuracy
    assert onnxruntime.InferenceSession("a/model.onnx").get_inputs()[0].shape[1:] == list(result.model.input_shape)


@pytest.mark.slow
@pytest.mark.parametrize("path_column", [None, "shot"])
def test_a_better_teacher_labels_only_inputs_that_the_data_lack(path_column, networks, colours, monkeypatch):
    favouring(monkeypatch, "probe", "scratch")
    more = image_folder(Path("more"), ("yellow",), count=70, size=(20, 20))
    (more / "known").symlink_to(colours.resolve())
    if path_column:
        rows = [f"{file},{file.parent.name}" for file in sorted(colours.glob("*/*"))]
        (colours := Path("colours.csv")).write_text("\n".join(["shot,label", *rows]))
        rows = [f"{file},shop" for file in [*more.glob("yellow/*"), *more.glob("known/*/*")]]
        (more := Path("more.csv")).write_text("\n".join(["shot,source", *rows]))
    result = nago.auto(colours, unlabelled=more, path_column=path_column, **SETTINGS)
    data = nago.load_dataset(colours, path_column=path_column)
    trained = Seen.load(Path("a/final/seen.npz")).trained
    assert result.metrics["teacher"] == str(Path("large").resolve())
    assert "labelled 70 more inputs" in result.verdict
    assert len(trained) == len(data.train) + 70 and not np.isin(data.test.keys, trained).any()


@pytest.mark.slow
def test_a_probe_within_the_limits_can_be_the_result(networks, colours, monkeypatch):
    favouring(monkeypatch, "probe")
    result = nago.auto(colours, **SETTINGS | {"limits": None})
    assert (result.metrics["family"], result.metrics["trunk_tuned"], result.test_accuracy) == ("probe", False, 1)
    assert Run(Path("a/final")).manifest().settings.train_size == len(nago.load_dataset(colours).train)


@pytest.mark.parametrize("why", ["asked", "imagenet"])
@pytest.mark.slow
def test_no_pretrained_network_is_touched_if_told_so_or_on_imagenets_classes(why, colours, monkeypatch):
    counted_time(monkeypatch, 0.015)
    monkeypatch.setattr(probing, "Prober", None)
    for number, folder in enumerate(list(colours.iterdir()) if why == "imagenet" else []):
        folder.rename(colours / f"n0144076{number}")
    monkeypatch.setattr(race, "_search", lambda *_: None)
    result = nago.auto(colours, pretrained=why != "asked", epochs=1, **SETTINGS)
    assert families_in("heats") == {"scratch", "baseline"}
    assert ("they have learnt from ImageNet itself" in result.verdict) == (why == "imagenet")


@pytest.mark.slow
def test_a_hub_that_never_answers_is_asked_once_and_it_goes_on_from_scratch(colours):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_CACHE": "empty", "NO_PROXY": "*"}
        environment = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"} | own
        code = (
            "import json, nago; from nago.pipeline import race; race._search = lambda *_: None;"
            "print(json.dumps(nago.auto('colours', max_hours=0.1, epochs=1, limits='flops=1e6', device='cpu').metrics))"
        )
        code = "from nago.pipeline import schedule; schedule.Shares.heat = lambda *_: 1;" + code
        code = "from nago.pipeline import schedule; schedule.Shares.finalist = lambda *_: 1;" + code
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
        hub.setblocking(False)
        requests = []
        with contextlib.suppress(BlockingIOError):
            while True:
                with hub.accept()[0] as connection:
                    requests.append(connection.recv(1024))
    assert sum(b"model.safetensors" in request for request in requests) == 1
    result = json.loads(done.stdout)
    assert result["pretrained"] is None
    assert "could not be downloaded. So it went on from scratch." in result["verdict"]


@pytest.mark.slow
@pytest.mark.cifar
@pytest.mark.pretrained
def test_on_a_few_photographs_real_weights_win(monkeypatch):
    counted_time(monkeypatch, 0.01)
    monkeypatch.setattr(race, "_search", lambda *_: None)
    monkeypatch.setattr(probing, "SMALL_NETWORKS", probing.SMALL_NETWORKS[:1])
    monkeypatch.setattr(probing, "_LARGE_SIDES", ())
    monkeypatch.setattr("nago.pipeline.conditions._TUNING_SLOWNESS", 1)
    result = nago.auto(few_cifar_images(), max_hours=0.02, epochs=2, limits="flops=3.7e7", device="cpu", output="a")
    assert result.metrics["family"] in ("cut", "trunk")
    assert "timm/mobilenetv3_small_100.lamb_in1k, pretrained on ImageNet-1k" in result.verdict
    assert result.test_accuracy > 0.35
