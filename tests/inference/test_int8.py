"""int8 files are small and lose under a point, and a limit in bytes holds for the file."""

import importlib
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from clocks import counted_time
from helpers import SMALL_FLAGS, few_cifar_images, image_folder
from properties import draw
from torch import nn

import nago
from nago.architecture.network import counted_costs
from nago.inference import int8
from nago.inference.export import exported


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_a_plain_network_computes_in_int8_at_a_third_of_the_bytes(cli):
    nago.fit("speedrun", epochs=4, output="run")
    found = json.loads(cli("export", "run", "--int8", "--json").stdout)
    assert found["bytes"] == Path("run/model.onnx").stat().st_size < 0.3 * found["float32"]["bytes"]
    assert found["int8_layers"] == found["layers"] - 1 and "QuantizeLinear" in operators("run/model.onnx")
    assert found["test_accuracy"] == nago.evaluate("run/model.onnx")["test_accuracy"]
    assert found["float32"]["test_accuracy"] - found["test_accuracy"] < 0.01
    onnx.checker.check_model("run/model.onnx", full_check=True)


def with_a_loud_channel():
    """One channel of the first map is 3,000 times as large, and the next layer ignores it."""
    layers = [part for width in (1, 16, 16, 16) for part in (nn.Conv2d(width, 16, 3, padding=1), nn.ReLU())]
    model = nago.fit(nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10)), epochs=3, optimizer="adamw").model
    with torch.no_grad():
        loudest = model[0].bias.argmax()
        model[0].weight[loudest] *= 3000
        model[0].bias[loudest] *= 3000
        model[2].weight[:, loudest] = 0
    return model


def test_a_sensitive_layer_stays_wide_and_the_others_do_not():
    found = exported(with_a_loud_channel(), "m.onnx", int8=True, dataset="digits")
    assert 0 < found["int8_layers"] < found["layers"] - 1
    assert found["float32"]["test_accuracy"] - found["test_accuracy"] < 0.01 and found["agreement"] > 0.98


def test_where_no_form_validates_the_float_file_is_kept(monkeypatch, caplog):
    narrow = int8._narrow_weights

    def ruin(model, most):
        narrow(model, most)
        for tensor in model.graph.initializer:
            if tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1:
                tensor.raw_data = tensor.raw_data[::-1]

    monkeypatch.setattr(int8, "_narrow_weights", ruin)
    nago.fit("speedrun", epochs=1, output="run")
    found = exported("run", "m.onnx", int8=True)
    assert not found["int8"] and found["agreement"] == 1 and "so the file is float32" in caplog.text
    assert "QuantizeLinear" not in operators("m.onnx")


def test_the_test_split_has_no_part_in_the_file():
    x = np.random.default_rng(0).normal(size=(300, 24))
    y = 500 + 20 * x[:, :12].sum(1)
    contents = set()
    for test in slice(200, 250), slice(250, 300):
        data = nago.Dataset.from_arrays(x[:200], y[:200], x[test], y[test], target="number")
        model = nago.fit("speedrun", data, epochs=3).model
        found = exported(model, "m.onnx", int8=True, dataset=data)
        assert found["int8"] and found["test_rmse"] == pytest.approx(found["float32"]["test_rmse"], rel=0.03)
        contents.add(onnx.load("m.onnx").graph.SerializeToString())
    assert len(contents) == 1


@pytest.mark.slow
@pytest.mark.cifar
@pytest.mark.pretrained
def test_mobilenet_keeps_its_answers():
    nago.fit("timm/mobilenetv3_small_100.lamb_in1k", few_cifar_images(), image_size=96, epochs=2, output="run")
    found = exported("run", "m.onnx", int8=True)
    assert found["int8"] and found["agreement"] > 0.95 and found["bytes"] < 0.35 * found["float32"]["bytes"]


@pytest.mark.parametrize("seed", range(6))
def test_the_counted_bytes_are_a_close_bound(seed):
    arch = draw(seed, "hnag-full-small")[0]
    model = nago.create_model(arch)
    with torch.no_grad():  # Equal tensors would be stored once.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.01)
    assert 0.85 < nago.export(model, "m.onnx").stat().st_size / counted_costs(arch)["bytes"] <= 1


@pytest.mark.slow
def test_a_search_within_bytes_gives_a_file_within_them(cli):
    flags = [*SMALL_FLAGS[:4], "--max-params=100k", *SMALL_FLAGS[6:], "--budgets=1", "--trials=2", "--method=random"]
    cli("search", *flags, "--limit=bytes=40k", "--baseline=speedrun", "--output=s")
    assert "bytes" in nago.load_study("s").baselines()[0]["over_limits"]
    cli("train", "s", "--epochs=1", "--output=run")
    assert 28_000 < nago.export("run", "m.onnx").stat().st_size <= 40_000


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_auto_writes_a_file_within_its_limits_and_says_where_it_was_timed(int8, monkeypatch):
    counted_time(monkeypatch)
    image_folder(Path("data"), count=60, size=(8, 8))
    limits = {"bytes": "30k", "latency": 50}
    result = nago.auto("data", max_hours=0.03, limits=limits, int8=int8, pretrained=False, output="a")
    found = result.metrics["export"]
    assert found["bytes"] == Path("a/model.onnx").stat().st_size <= 30_000 and found["int8"] is int8
    assert (result.metrics["params"] > 30_000 / 4) is int8
    assert found["test_accuracy"] == 1 and found["machine"] in result.verdict
    assert nago.load_study("a/timing").manifest.settings.latency == "onnx"


def test_auto_never_keeps_a_network_whose_file_is_over_a_limit(monkeypatch):
    counted_time(monkeypatch)
    monkeypatch.setattr(importlib.import_module("nago.inference.export"), "file_latency", lambda *_: 9.0)
    with pytest.raises(nago.TrainingError, match="latency 9 is over the limit of 1"):
        nago.auto(image_folder(Path("data")), max_hours=0.001, limits={"latency": 1}, output="a")
    assert not Path("a/model.onnx").exists()
