"""Pretrained models as ordinary models. All but one test use small networks with random weights."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import assert_same_weights, few_cifar_images, image_folder, saved_weights, standardised
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits

import nago

QUICK = {"epochs": 1, "image_size": 32, "device": "cpu", "precision": "float32"}
STILL = QUICK | {"learning_rate": 1e-9}
"""A training that leaves the weights as they began."""
NAME = "timm/test_resnet.r160_in1k"


@pytest.fixture
def weights():
    return saved_weights("test_resnet")


@pytest.fixture
def colours():
    return image_folder(Path("colours"), count=20)


@pytest.fixture
def hub(monkeypatch, weights):
    """A hub that holds NAME, and an empty cache. The list has what was downloaded."""
    asked = []

    def download(repository, file):
        asked.append(repository)
        return str(Path(weights, file).absolute())

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


def stored(run):
    return json.loads(Path(run, "run.json").read_text())


def test_a_tag_starts_from_those_weights_with_the_stem_as_it_is(hub, colours):
    model = nago.fit(NAME, colours, **STILL).model
    assert set(hub) == {NAME}
    assert model.conv1[0].stride == (2, 2)
    theirs = load_file("weights/model.safetensors")
    body = {name: x for name, x in model.named_parameters() if not name.startswith("fc.")}
    torch.testing.assert_close(body, {name: theirs[name] for name in body})


def test_without_a_tag_the_weights_are_random_and_it_says_so(cli, hub, colours):
    said = cli("train", "timm/test_resnet", "--dataset", colours, "--epochs", 1).stderr
    assert "Initial weights: random" in said and not hub


def test_a_run_records_the_name_hash_and_licence(weights, colours):
    nago.fit(weights, colours, output="run", **QUICK)
    digest = hashlib.sha256(Path("weights/model.safetensors").read_bytes()).hexdigest()
    expected = {"name": os.path.realpath(weights), "sha256": digest, "licence": "mit"}
    assert stored("run")["pretrained"].items() >= expected.items()


def test_it_has_its_own_size_scaling_and_recipe(weights, colours):
    nago.fit(weights, colours, epochs=1, output="run")
    run = stored("run")
    assert (run["input_shape"], run["mean"]) == ([3, 160, 160], [0.1, 0.2, 0.6])
    assert run["settings"].items() >= {"recipe": "finetune", "optimizer": "adamw"}.items()


@pytest.mark.parametrize(("given", "is_low"), [({}, True), ({"optimizer": "sgd"}, False), ({"recipe": "fast"}, False)])
def test_a_transformer_takes_a_lower_rate_which_is_for_adamw_alone(colours, given, is_low):
    nago.fit(saved_weights("test_vit"), colours, output="run", **QUICK, **given)
    assert (stored("run")["settings"]["learning_rate"] == 1e-4) == is_low


@pytest.mark.parametrize(("deviation", "rate"), [(0.035, 4e-4), (0.1, 1e-3), (1.0, 4e-3)])
def test_small_weights_take_a_lower_rate(colours, deviation, rate):
    nago.fit(saved_weights("test_resnet", deviation=deviation), colours, output="run", **QUICK)
    assert stored("run")["settings"]["learning_rate"] == rate


@pytest.mark.parametrize(
    ("target", "figure", "least"), [("class", "accuracy", 0.7), ("labels", "mean_ap", 0.7), ("number", "r2", 0.3)]
)
def test_the_head_starts_as_a_probe_for_every_target(weights, target, figure, least):
    """The training moves nothing, so all that the network knows is the probe's."""
    digits = load_digits(n_class=4)
    images = np.kron(15 * digits.images, np.ones((4, 4))).astype(np.uint8)
    y = {"class": digits.target, "labels": np.stack([digits.target < 2, digits.target % 2], 1)}
    data = nago.Dataset.from_arrays(images, y.get(target, 50.0 + digits.target), target=target)
    assert nago.fit(weights, data, **STILL).metrics[f"test_{figure}"] > least


@pytest.mark.parametrize(("channels", "kind"), [(1, np.uint8), (5, np.uint8), (5, np.float32)])
def test_it_takes_grey_and_many_channel_images(weights, channels, kind):
    y = np.arange(60) % 2
    x = (np.random.default_rng(0).uniform(0, 99, (60, 32, 32, channels)) + 150 * y[:, None, None, None]).astype(kind)
    result = nago.fit(weights, nago.Dataset.from_arrays(x, y, layout="nhwc"), **QUICK | {"epochs": 3})
    assert result.test_accuracy == 1
    assert result.model.mean == pytest.approx([0.3 if kind is np.uint8 else x.mean()] * channels, rel=0.1)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_a_finished_run_needs_its_pretrained_weights_no_more(colours, architecture):
    result = nago.fit(saved_weights(architecture), colours, output="run", **QUICK)
    shutil.rmtree("weights")
    assert_same_weights(nago.load_model("run"), result.model)
    assert nago.evaluate("run", precision="float32")["test_loss"] == pytest.approx(result.metrics["test_loss"], 1e-4)
    assert nago.predict("run", colours / "red" / "0.png")[0]["class"] == "red"
    images = torch.randn(3, 3, 32, 32)
    [logits] = onnxruntime.InferenceSession(nago.export("run", "run.onnx")).run(None, {"images": images.numpy()})
    assert logits == pytest.approx(
        result.model(standardised(result.model, images)).detach().numpy(), rel=1e-3, abs=1e-3
    )
    assert nago.fit("run", init_from="run", epochs=1).model.input_shape == (3, 32, 32)


def test_the_result_and_the_report_name_the_weights(cli, hub, colours):
    said = cli("train", NAME, "--dataset", colours, "--image-size", 32, "--epochs", 1, "--output", "run").stdout
    assert f"pretrained {NAME}" in " ".join(said.split())
    assert f"{NAME} (licence: apache-2.0)" in nago.report("run").files[0].read_text()


@pytest.mark.parametrize(("architecture", "precision"), [("test_efficientnet", "float32"), ("test_resnet", "bfloat16")])
def test_depthwise_convolutions_train_in_float32_on_a_cpu(colours, monkeypatch, architecture, precision):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert (
        nago.fit(saved_weights(architecture), colours, **QUICK | {"precision": "auto"}).metrics["precision"]
        == precision
    )


def test_a_stopped_run_goes_on_to_the_same_weights(weights, colours):
    def stop(_):
        raise KeyboardInterrupt

    settings = QUICK | {"epochs": 2}
    with pytest.raises(KeyboardInterrupt):
        nago.fit(weights, colours, output="run", on_epoch=stop, **settings)
    assert_same_weights(
        nago.fit(weights, colours, output="run", **settings).model, nago.fit(weights, colours, **settings).model
    )


def test_a_run_does_not_resume_from_other_weights(weights, colours):
    nago.fit(weights, colours, output="run", **QUICK)
    with pytest.raises(nago.ConfigError, match="other settings: model was"):
        nago.fit(saved_weights("test_resnet"), colours, output="run", **QUICK)


def test_as_a_baseline_it_keeps_its_size_and_recipe_and_validates_on_the_studys_images(weights, colours):
    settings = {"space": "hnag-small", "max_params": 8000, "budgets": [1], "trials": 1, "compile": False}
    study = nago.search(colours, baselines=weights, keep_checkpoints=True, **settings)
    [run] = (path.parent for path in study.folder.glob("baselines/*/run.json"))
    assert (stored(run)["input_shape"], stored(run)["settings"]["recipe"]) == ([3, 160, 160], "finetune")
    ours, theirs = (np.load(folder / "seen.npz")["validated"].tolist() for folder in (study.trial_folder(0), run))
    assert ours == theirs != []


def test_without_a_network_the_message_says_how_to_fetch_the_weights(hub, monkeypatch):
    def offline(*_):
        raise OSError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(nago.ConfigError, match=f"login node, run: hf download {NAME} config.json model.safetensors"):
        nago.fit(NAME, output="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: os.rename("weights/model.safetensors", "weights/pytorch_model.bin"), "no pickled weights"),
        (lambda: Path("weights/model.safetensors").write_bytes(b"version https://git-lfs"), "is damaged"),
        (lambda: Path("weights/config.json").write_text('{"model_type": "vit"}'), "is not timm's"),
        (lambda: save_file({"other": torch.ones(2)}, "weights/model.safetensors"), "does not fit"),
    ],
)
def test_a_faulty_folder_is_refused_before_anything_is_written(weights, colours, spoil, cause):
    spoil()
    with pytest.raises(nago.ConfigError, match=cause):
        nago.fit(weights, colours, output="run", **QUICK)
    assert not Path("run").exists()


def test_an_unknown_tag_is_refused_with_those_that_exist():
    with pytest.raises(nago.ConfigError, match=r"test_resnet\.r160_in1k"):
        nago.fit("timm/test_resnet.r160_in21k")


@pytest.mark.cifar
@pytest.mark.pretrained
@pytest.mark.slow
def test_real_weights_learn_from_a_few_images_what_random_ones_cannot():
    few_cifar_images()
    names = "timm/mobilenetv3_small_100.lamb_in1k", "timm/mobilenetv3_small_100"
    pretrained, random = (nago.fit(name, "few", image_size=96, epochs=2).test_accuracy for name in names)
    assert pretrained > 0.45 > 0.3 > random
