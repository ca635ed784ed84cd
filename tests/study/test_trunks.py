"""Searches on pretrained trunks. All but the last test use timm's small test networks, with random weights."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import ROOT, few_cifar_images, image_folder, saved_weights, standardised
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import nago

ON_CPU = {"device": "cpu", "precision": "float32", "compile": False}
QUICK = ON_CPU | {"space": "hnag-small", "budgets": [1], "batch_size": 8, "image_size": 32, "max_params": 250_000}
ONE = QUICK | {"method": "random", "trials": 1, "pins": {"cut": 2}}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return image_folder(tmp_path_factory.mktemp("colours"), count=20)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return saved_weights("test_resnet", tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="module")
def study(tmp_path_factory, colours, resnet):
    """The data have 12 px, and the trunks other sizes."""
    settings = QUICK | {"image_size": None, "ranges": {"image_size": "32..48"}, "limits": {"flops": 9e6}, "trials": 4}
    return nago.search(colours, trunk=resnet, method="bohb", output=tmp_path_factory.mktemp("study"), **settings)


def labels(plan):
    return plan["ranges"]["trunk"].split(",")


def test_every_trunk_of_the_shortlist_is_tried_first(study):
    trunks = study.space.domain.keys["trunk"].choices
    assert [trial.config["trunk"] for trial in study.trials][: len(trunks)] == list(trunks)[:4]


def test_each_trial_trains_at_its_trunks_size_and_scaling(study):
    for trial in study.trials:
        run = json.loads((study.trial_folder(trial.id) / "run.json").read_text())
        side = int(trial.config["trunk"].rpartition("@")[2])
        assert (run["input_shape"], run["mean"]) == ([3, side, side], [0.1, 0.2, 0.6])


def test_costs_count_the_trunk_as_pytorch_does_and_keep_the_limit(study):
    for trial in study.trials:
        arch = study.architecture(trial.id)
        model = nago.create_model(arch).eval()
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, *arch.input_shape))
        costs = nago.count_costs(arch)
        assert (costs.flops, costs.params) == (counter.get_total_flops(), sum(x.numel() for x in model.parameters()))
        assert arch.trunk.flops < costs.flops <= 9e6
        assert costs.memory == pytest.approx(nago.count_costs(model).memory, rel=0.1)


@pytest.mark.parametrize(("architecture", "cut"), [("test_resnet", 2), ("test_efficientnet", 3), ("test_vit", 3)])
def test_a_trunk_gives_the_maps_of_timms_whole_network(colours, architecture, cut):
    folder = saved_weights(architecture)
    side = 160 if architecture == "test_vit" else 32
    arch = nago.search(colours, trunk=folder, **ONE | {"pins": {"cut": cut}, "image_size": side, "max_params": None})
    whole = timm.create_model(architecture).eval()
    whole.load_state_dict(load_file(Path(folder, "model.safetensors")))
    finer = {"extra_blocks": True} if architecture == "test_efficientnet" else {}
    images = torch.randn(2, 3, side, side)
    expected = whole.forward_intermediates(images, norm=True, **finer)[1][cut]
    torch.testing.assert_close(nago.create_model(arch.architecture()).trunk(images), expected, rtol=1e-3, atol=1e-3)


def test_probes_put_a_trunk_that_sees_nothing_last(colours, resnet):
    blind = saved_weights("test_resnet", "blind", change=lambda model: model.conv1[0].weight.data.fill_(0))
    study = nago.search(colours, trunk=[blind, resnet], **ONE | {"trials": 2})
    assert [study.architecture(id).trunk.weights.name for id in (0, 1)] == [str(resnet), os.path.realpath(blind)]


def test_the_size_is_the_largest_that_leaves_room_within_the_limit(colours, resnet):
    def side(flops):
        [label] = labels(nago.plan_search(dataset=colours, trunk=resnet, pins={"cut": 2}, limits={"flops": flops}))
        return int(label.rpartition("@")[2])

    assert side(2e8) == pytest.approx(2 * side(5e7), abs=16)


def test_a_dry_run_of_auto_downloads_nothing_and_lists_what_fits(cli, colours, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", None)
    flags = "--trunk auto --pin cut=4 --limit flops=3.7e7 --dry-run --json"
    found = labels(json.loads(cli("search", "--dataset", colours, *flags.split()).stdout))
    assert "mobilenetv3_large_100.ra_in1k:4@80" in found
    assert not any("dinov2" in label for label in found)


def test_without_a_network_one_message_says_how_to_fetch_all_weights(colours, monkeypatch):
    asked = []

    def offline(url, **_):
        asked.append(url)
        raise OSError("no route")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", offline)
    names = ["timm/test_resnet.r160_in1k", "timm/test_efficientnet.r160_in1k"]
    with pytest.raises(nago.ConfigError, match=f"login node, run: hf download {names[0]} .*; hf download {names[1]} "):
        nago.search(colours, trunk=names, output="study", **ONE | {"max_params": None})
    assert (asked, Path("study").exists()) == ([huggingface_hub.hf_hub_url(names[0], "model.safetensors")], False)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"limits": {"flops": 1e4}}, "leaves room for stages within the limits"),
        ({"pins": {"cut": 9}}, "has a cut in 9"),
        ({"space": "rnag"}, "On a trunk, the space is hnag or hnag-small"),
        ({"trunk": "timm/test_resnet"}, r"Unknown pretrained model.*test_resnet\.r160_in1k"),
        ({"objectives": "val_eror"}, "Unknown objective"),
        ({"pins": {"kut": 1}}, "Unknown key"),
        ({"task": lambda config, budget, seed: 0, "batch_size": None}, "trunks has no effect"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(colours, resnet, settings, cause):
    with pytest.raises(nago.ConfigError, match=cause):
        nago.search(colours, output="study", **ONE | {"trunk": resnet} | settings)
    assert not Path("study").exists()


def test_signals_are_refused(resnet):
    signals = nago.Dataset.from_arrays(np.random.default_rng(0).random((40, 1, 50)), np.arange(40) % 2, layout="ncl")
    with pytest.raises(nago.ConfigError, match="these are signals"):
        nago.search(signals, trunk=resnet)


@pytest.mark.parametrize("again", ["by its folder", "by the same call"])
def test_a_study_resumes_to_the_same_trials_without_probing_again(colours, resnet, again, caplog):
    settings = QUICK | {"trunk": resnet, "method": "random", "pins": {"cut": 2}}
    whole = nago.search(colours, trials=2, output="whole", **settings)
    nago.search(colours, trials=1, output="part", **settings)
    caplog.clear()
    caplog.set_level("INFO")
    is_call = again == "by the same call"
    resumed = nago.search(colours, trials=2, output="part", **settings) if is_call else nago.resume("part", trials=2)
    assert [one.metrics["val_loss"] for one in resumed.trials] == [one.metrics["val_loss"] for one in whole.trials]
    assert "Probing" not in caplog.text


def test_a_search_that_starts_from_a_study_still_chooses_the_trunks_size(study, resnet):
    plan = nago.plan_search(
        trunk=resnet, start_from=study.folder, ranges={"image_size": "32..48"}, limits={"flops": 9e6}
    )
    assert {label.rpartition("@")[2] for label in labels(plan)} <= {"32", "48"}


def test_a_study_does_not_resume_on_changed_weights(colours):
    nago.search(colours, trunk=saved_weights("test_resnet"), output="study", **ONE)
    saved_weights("test_resnet")
    with pytest.raises(nago.ConfigError, match="have changed since this work began"):
        nago.resume("study", trials=2)


@pytest.mark.parametrize("cost", ["flops", "memory", "latency"])
def test_a_search_for_a_front_spreads_its_trunks_over_the_costs(colours, resnet, cost):
    settings = QUICK | {"image_size": None, "pins": {"cut": 2}, "limits": {"flops": 4.8e7}, "trials": 3}
    study = nago.search(colours, trunk=resnet, method="mobo", objectives=["val_error", cost], **settings)
    flops = sorted(trial.metrics["flops"] for trial in study.trials)
    assert 2 * flops[0] < flops[-1] <= 4.8e7 and study.pareto_front()[0].metrics[cost] > 0


def test_plugged_in_graph_models_and_operations_stand_on_a_trunk(colours, resnet):
    plugins = [ROOT / "examples" / name for name in ("fading.py", "squeeze.py")]
    study = nago.search(colours, trunk=resnet, plugins=plugins, bottom="fading", ops="squeeze", **ONE)
    assert study.best_generator().to_dict()["bottom"]["model"] == "fading"
    assert {node.op for node in study.architecture().operations} == {"squeeze"}


@pytest.mark.parametrize(("target", "figure"), [("labels", "val_mean_ap"), ("number", "val_rmse")])
def test_arrays_with_other_targets_and_channels_are_resized_for_the_trunk(resnet, target, figure):
    x = np.random.default_rng(0).normal(size=(50, 10, 20, 5)).astype(np.float32)
    y = x.mean((1, 2))[:, :2] > 0 if target == "labels" else x.mean((1, 2, 3))
    data = nago.Dataset.from_arrays(x, y, layout="nhwc", target=target)
    study = nago.search(data, trunk=resnet, **ONE | {"image_size": None, "pins": {"cut": 2, "image_size": 32}})
    assert (study.architecture().input_shape, figure in study.best().metrics) == ((5, 23, 45), True)


def test_the_commands_take_a_study_to_an_onnx_file_that_needs_no_weights(cli, colours):
    flags = "--space hnag-small --pin cut=2,image_size=32 --max-epochs 1 --trials 1 --no-compile --output study"
    said = cli("search", "--dataset", colours, "--trunk", saved_weights("test_resnet"), *flags.split()).stdout
    assert "pretrained" in said
    cli("sample", "study")
    assert "trunk" in cli("info", "archs/sample-0.json").stdout
    trained = json.loads(cli("train", "study", "--epochs", 2, "--tune-epochs", 1, "--no-compile", "--json").stdout)
    shutil.rmtree("weights")
    assert json.loads(cli("eval", "runs/final", "--json").stdout)["test_accuracy"] == trained["test_accuracy"] == 1
    cli("export", "runs/final", "--output", "model.onnx")
    images = torch.randn(3, 3, 32, 32)
    [logits] = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images.numpy()})
    model = nago.load_model("runs/final")
    assert logits == pytest.approx(model(standardised(model, images)).detach().numpy(), rel=1e-3, abs=1e-3)
    assert "(licence: mit)" in nago.report("runs/final").files[0].read_text()


def test_a_report_of_a_study_names_its_trunk(study):
    assert study.best().config["trunk"] in nago.report(study.folder, "report.html").files[0].read_text()


def test_samples_for_other_images_have_their_trunk_measured_anew(study):
    [own], [grey] = study.sample(), study.sample(channels=1, image_size=24, classes=5)
    assert (grey.input_shape, grey.trunk.cut, grey.trunk.flops < own.trunk.flops) == ((1, 24, 24), own.trunk.cut, True)
    assert nago.create_model(grey)(torch.zeros(2, 1, 24, 24)).shape == (2, 5)


def test_samples_for_another_data_set_keep_the_trunks_size(cli, study):
    cli("sample", study.folder, "--dataset", image_folder(Path("other"), ("red", "green", "blue")))
    arch = nago.Architecture.load("archs/sample-0.json")
    assert (arch.trunk, arch.classes) == (study.architecture().trunk, 3)


def test_morph_edits_the_stages_from_their_parents_weights_and_keeps_the_trunk(study):
    refined = nago.refine(study, method="morph", epochs=2, trials=4, pool=4, **ON_CPU)
    assert [trial.state for trial in refined.trials if trial.source == "inherited"][:1] == ["done"]
    assert {refined.architecture(trial.id).trunk for trial in refined.trials} == {study.architecture().trunk}


def test_delta_nas_scores_the_stages_by_its_proxy(study):
    refined = nago.refine(
        study.architecture(), dataset=study.data_source()["dataset"], epochs=1, trials=2, pool=4, pairs=2, **ON_CPU
    )
    assert [trial.state for trial in refined.trials] == ["done", "done"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", "dask", pytest.param("slurm", marks=pytest.mark.slurm)])
def test_workers_share_the_maps_and_give_the_inline_results(colours, resnet, engine, monkeypatch, tmp_path):
    settings = ONE | {"trunk": resnet, "trials": 2}
    inline = nago.search(colours, **settings)
    monkeypatch.setenv("NAGO_CACHE", str(tmp_path / "cache"))
    if engine == "dask":
        import distributed

        with distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
            study = nago.search(colours, client=client, **settings)
    else:
        study = nago.search(
            colours, engine=engine, parallel=2, **settings, **{"poll_interval": 1} if engine == "slurm" else {}
        )
    assert [one.metrics["val_loss"] for one in study.trials] == [one.metrics["val_loss"] for one in inline.trials]
    assert len(list(tmp_path.glob("cache/maps/*/*.f16"))) == 1


@pytest.mark.cifar
@pytest.mark.pretrained
@pytest.mark.slow
def test_a_search_on_real_weights_learns_from_a_few_images():
    trunk = "timm/mobilenetv3_small_100.lamb_in1k"
    study = nago.search(few_cifar_images(), trunk=trunk, limits={"flops": 3e7}, budgets=[6], trials=2, augment="flip")
    assert nago.fit(study.sample()[0], "few", epochs=6, tune_epochs=1, augment="flip").test_accuracy > 0.45
