import errno
import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from export_agreement import gaps
from helpers import DIGITS_ARCH, NAGO, TINY, assert_same_weights, image_folder, wait_until
from PIL import Image
from properties import draw
from sklearn.metrics import top_k_accuracy_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nago
from nago.core import files

RANK = """
import os, nago.cli, torch

def stop(epoch):
    if epoch["epoch"] == 2:
        raise KeyboardInterrupt

settings = dict(epochs=3, batch_size=45, train_size=450, drop_path=0.2, aux_weight=0.4, device="cpu", compile=False)
whole = nago.fit("a.json", output="whole", **settings)
try:
    nago.fit("a.json", output="cut", on_epoch=stop, **settings)
except KeyboardInterrupt:
    epochs = []
    resumed = nago.fit("a.json", output="cut", on_epoch=epochs.append, **settings)
assert nago.fit("a.json", output="whole", **settings).metrics == whole.metrics
torch.save([whole.model.state_dict(), resumed.model.state_dict(), whole.metrics, len(epochs)], os.environ["RANK"])
nago.cli.main()
"""


def torchrun(*words):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = socket.if_indextoname(1)
    done = subprocess.run(
        [*command, f"--master-port={port}", *words],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_two_ranks_score_each_number_once():
    x = np.random.default_rng(0).normal(size=(104, 20))
    np.savez("data.npz", x_train=x, y_train=x.mean(1))
    flags = "--dataset=data.npz", "--target=number", "--epochs=1", "--device=cpu", "--no-compile", "--json"
    shared = json.loads(torchrun("-m", "nago", "train", "speedrun", *flags))
    alone = nago.evaluate("runs/final", device="cpu")
    assert shared["test_images"] == alone["test_images"] == 19
    assert shared["test_rmse"] == pytest.approx(alone["test_rmse"], rel=1e-4)


@pytest.mark.slow
def test_two_ranks_keep_equal_weights_count_each_test_image_once_and_resume():
    DIGITS_ARCH.save("a.json"), Path("rank.py").write_text(RANK)
    flags = ["--epochs=1", "--train-size=200", "--device=cpu", "--no-compile", "--json"]
    assert json.loads(torchrun("rank.py", "train", "a.json", "a.json", *flags))["count"] == 2  # It is printed once.
    (whole, resumed, metrics, epochs), other = torch.load("0"), torch.load("1")
    for state in resumed, other[0], other[1]:
        torch.testing.assert_close(state, whole, rtol=0, atol=0)
    assert other[2] == metrics
    alone = nago.evaluate("whole", device="cpu")
    assert (metrics["ranks"], epochs, metrics["test_images"]) == (2, 1, len(nago.load_dataset("digits").test))
    assert metrics["test_loss"] == pytest.approx(alone["test_loss"], rel=0.01)


@pytest.mark.slow
def test_training_that_is_killed_at_random_moments_ends_with_the_same_weights(cli):
    DIGITS_ARCH.save("a.json")
    flags, rng = ["train", "a.json", "--epochs=40", "--train-size=96", "--device=cpu", "--no-compile"], random.Random(0)
    for _ in range(2):
        before = Path("cut/metrics.json").read_bytes() if Path("cut").exists() else b""
        with subprocess.Popen([*NAGO, *flags, "--output=cut"]) as process:
            wait_until(
                lambda old=before: Path("cut/metrics.json").exists() and Path("cut/metrics.json").read_bytes() != old
            )
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
        assert not Path("cut/weights.safetensors").exists()
    cli(*flags, "--output=cut"), cli(*flags, "--output=whole")
    assert_same_weights(nago.load_model("cut"), nago.load_model("whole"))


def test_a_disk_that_fills_up_at_any_write_loses_nothing(monkeypatch):
    settings, writes, fsync = {"epochs": 2, "train_size": 96, "device": "cpu", "compile": False}, [], os.fsync

    def full_from(limit):
        def flush(descriptor):
            writes.append(descriptor)
            if len(writes) > limit:
                os.ftruncate(descriptor, 10)
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        writes.clear()
        monkeypatch.setattr(files.os, "fsync", flush)

    full_from(99)
    whole = nago.fit(DIGITS_ARCH, output="whole", **settings)
    for limit in range(len(writes)):
        full_from(limit)
        with pytest.raises(OSError, match=f"No space left on device: 'run{limit}/"):
            nago.fit(DIGITS_ARCH, output=f"run{limit}", **settings)
        full_from(99)
        assert_same_weights(nago.fit(DIGITS_ARCH, output=f"run{limit}", **settings).model, whole.model)


def test_top_5_is_scikit_learns_and_smoothing_keeps_the_loss_above_its_floor():
    result, test = (
        nago.fit(DIGITS_ARCH, epochs=1, train_size=500, precision="float32"),
        nago.load_dataset("digits").test,
    )
    images = (
        torch.from_numpy(test.images[test.rows]).permute(0, 3, 1, 2) / 255 - result.model.mean[0]
    ) / result.model.std[0]
    expected = top_k_accuracy_score(test.labels[test.rows], result.model(images).detach(), k=5)
    assert result.metrics["test_top5_accuracy"] == pytest.approx(expected) != 1
    smoothed = nago.fit(DIGITS_ARCH, epochs=6, label_smoothing=0.5).metrics
    floor = -0.55 * np.log(0.55) - 9 * 0.05 * np.log(0.05)
    assert floor < smoothed["train_loss"] < floor + 0.4


@pytest.mark.parametrize("seed", range(8))
def test_onnxruntime_gives_pytorchs_logits_for_any_batch(seed):
    assert gaps(draw(seed, "hnag-full-small")[0], Path("m.onnx"))["onnxruntime"] < 1e-4
    onnx.checker.check_model("m.onnx", full_check=True)
    assert "BatchNormalization" not in {node.op_type for node in onnx.load("m.onnx").graph.node}


def test_a_colleague_gets_the_same_answers_from_predict_and_from_the_onnx_file_alone(cli):
    root = image_folder(Path("d"), ["blue", "red", "green"])
    nago.fit(TINY.sample(0, 12, 3, 3), root, epochs=25, augment="none", output="run")
    predicted = json.loads(cli("predict", "run", "d/red/0.png", "d/green", "--top", 2, "--json").stdout)
    assert [row["class"] for row in predicted] == ["red"] + ["green"] * 10
    cli("export", "run", "--output", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    notes = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    pixels = (np.asarray(Image.open("d/red/0.png")) / 255 - notes["mean"]) / notes["std"]
    [[logits]] = session.run(["logits"], {"images": pixels.transpose(2, 0, 1)[None].astype(np.float32)})
    chances = dict(zip(notes["class_names"], np.exp(logits) / np.exp(logits).sum(), strict=True))
    assert predicted[0]["probability"] == pytest.approx(chances["red"], abs=1e-5)
    Path("bad.jpg").touch()
    assert "bad.jpg" in cli("predict", "run", "bad.jpg", status=2).stderr


def test_tensorboard_has_each_epoch_once_after_a_resume():
    def stop(epoch):
        raise KeyboardInterrupt

    settings = {"epochs": 3, "train_size": 96, "output": "run", "tensorboard": True}
    with pytest.raises(KeyboardInterrupt):
        nago.fit(DIGITS_ARCH, on_epoch=stop, **settings)
    result, logs = nago.fit(DIGITS_ARCH, **settings), EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in logs.Scalars("train_loss")] == pytest.approx(
        [e["train_loss"] for e in result.history]
    )
    assert logs.Scalars("test_accuracy")[0].step == 3


def test_the_preset_is_the_published_generator(cli):
    cli("sample", "--preset", "cifar10", "--output", "a.json")
    assert (
        nago.Architecture.load("a.json")
        == nago.Generator("ws:n=8,k=5,p=0.6", "er:n=1,p=0.7", "ws:n=5,k=4,p=0.2").sample()
    )
