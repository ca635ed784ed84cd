"""Nothing is mirrored, cropped, switched or dropped unasked, and what a user chose carries over."""

import copy
import json
import os
import resource
import sys
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import DIGITS_ARCH, TINY, image_folder
from PIL import Image
from probes import TINY_SPACE, plain_folder
from torch import nn

import nago
from nago.core import machine
from nago.pipeline import mirroring
from nago.settings import Execution
from nago.targets.base import Members
from nago.train import device

QUICK = {"device": "cpu", "precision": "float32", "compile": False}
ARCH = TINY.sample(0, 8, 3, 2)
SEARCH = {"method": "random", "budgets": [1], "trials": 1, **TINY_SPACE}


def stored(run):
    return json.loads(Path(run, "run.json").read_text())


@pytest.mark.parametrize("epochs", [1, 6, 12, 40])
@pytest.mark.parametrize("source", ["folder", "photographs", "splits"])
def test_a_users_images_are_never_mirrored_unasked(source, epochs):
    data = nago.load_dataset(plain_folder(), image_size=72 if source == "photographs" else 8)
    data = nago.Dataset(data.train, data.test, "ab") if source == "splits" else data
    assert nago.plan_search(dataset=data, max_epochs=epochs, estimate=False)["augment"] in ("none", "shift")


def test_the_output_says_whether_images_are_mirrored(cli):
    words = "train", "speedrun", "--dataset", plain_folder(), "--epochs=1", "--no-compile"
    assert "No image is mirrored" in cli(*words, "--output=a").stderr
    assert "Half of the training images are mirrored" in cli(*words, "--augment=flip", "--output=b").stderr


def test_a_published_set_keeps_its_flips():
    assert nago.plan_search(dataset="cifar10", max_epochs=30, estimate=False)["augment"] == "crop"


def arrows(count, mirror_matters):
    """A bright bar, whose side or else whose height is the class."""
    rng = np.random.default_rng(0)
    x = rng.integers(60, size=(count, 8, 8), dtype=np.uint8)
    places = rng.integers(2, size=(count, 2))
    for image, (down, right) in zip(x, places, strict=True):
        image[5 * down : 5 * down + 3, 5 * right : 5 * right + 3] += 150
    return nago.Dataset.from_arrays(x, places[:, int(mirror_matters)])


@pytest.mark.parametrize(
    ("mirror_matters", "rate", "outcome"), [(1, 0.1, "harmful"), (0, 0.1, "safe"), (0, 0, "unclear")]
)
def test_the_mirror_test_finds_harm_and_vouches_only_with_a_network_that_has_learnt(
    mirror_matters, rate, outcome, monkeypatch
):
    data = arrows(600, mirror_matters)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    nn.init.zeros_(model[1].weight)
    nago.fit(model, data, epochs=4, train_size=200, optimizer="sgd", learning_rate=rate or 1e-30, output="run", **QUICK)
    monkeypatch.setattr(mirroring, "load_model", lambda run: nago.load_model(run, model=copy.deepcopy(model)))
    found = mirroring.mirror_test([Path("run")], data, 1000, Execution("cpu"))
    assert (found.outcome, found.images) == (outcome, len(data.train) - 200)


def test_the_mirror_test_finds_one_harmed_class_among_a_hundred():
    rng = np.random.default_rng(0)
    members = Members(np.arange(2000), np.arange(2000) % 100)
    losses, mirrored = rng.exponential(0.5, (2, 2000))
    assert mirroring.judge(losses, mirrored, losses + 4, members) == ("safe", None)
    assert mirroring.judge(losses, mirrored + 3 * (members.classes == 7), losses + 4, members) == ("harmful", 7)


@pytest.mark.parametrize("size", ["32x32", 32, 72, None])
@pytest.mark.parametrize("source", ["d", "d.npz"])
def test_the_whole_image_is_kept(size, source):
    """Only the outer columns show the class."""
    x = np.random.default_rng(0).integers(30, size=(30, 16, 48, 3), dtype=np.uint8)
    x[1::2, :, :4] = x[1::2, :, -4:] = 255
    np.savez("d.npz", x_train=x, y_train=np.arange(30) % 2)
    for row, image in enumerate(x):
        Path(f"d/{row % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"d/{row % 2}/{row}.png")
    data = nago.load_dataset(source, image_size=size)
    images, labels = next(nago.Batches(data.test, data.image_size, [0] * 3, [1] * 3, torch.device("cpu")).in_order(99))
    assert ((images[:, :, :, [0, -1]].mean((1, 2, 3)) > 0.9) == labels).all()
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    nago.fit(model, source, image_size=size, epochs=1, output="run", **QUICK)
    assert stored("run")["centre_crop"] is None


def test_prediction_keeps_the_whole_image_as_training_did():
    image_folder(Path("d/train"), size=(24, 8))
    Path("d/test/red").mkdir(parents=True)
    picture = Image.new("RGB", (24, 8), "red")
    picture.paste("blue", (8, 0, 16, 8))
    picture.save("d/test/red/a.png")
    loss = nago.fit(ARCH, "d", epochs=3, output="run", **QUICK).metrics["test_loss"]
    for given in "d/test", np.asarray(picture)[None]:
        assert nago.predict("run", given)[0]["top"]["red"] == pytest.approx(np.exp(-loss), abs=1e-4)


def test_a_run_supplies_its_own_data_and_what_its_user_chose(cli):
    chosen = ["--augment=shift", "--cutout=2", "--label-smoothing=0.2", "--learning-rate=0.08"]
    cli("train", "speedrun", "--dataset", plain_folder(), "--image-size=16", *chosen, "--epochs=2", "--output=a")
    cli("train", "a", "--init-from=a", "--epochs=1", "--output=b")
    cli("train", "--init-from=b", "--cutout=0", "--epochs=1", "--output=c")
    cli("train", "a", "--epochs=1", "--output=d")
    nago.fit("speedrun", init_from="a", epochs=1, output="e")
    keys = "augment", "cutout", "label_smoothing", "learning_rate"
    found = {run: [stored(run)["settings"][key] for key in keys] for run in "bcde"}
    assert found == {run: ["shift", 0 if run == "c" else 2, 0.2, 0.08 if run == "d" else 0.02] for run in "bcde"}
    assert {(stored(run)["dataset_name"], stored(run)["input_shape"][1]) for run in "bcde"} == {("plain", 16)}


def test_flips_that_were_chosen_for_some_classes_do_not_reach_others():
    nago.fit(ARCH, plain_folder(), augment="flip", mixup=0.2, epochs=1, output="a", **QUICK)
    nago.fit(ARCH, image_folder(Path("other"), size=(8, 8)), init_from="a", epochs=1, output="b", **QUICK)
    assert (stored("b")["settings"]["augment"], stored("b")["settings"]["mixup"]) == ("none", 0.2)


def test_a_rate_carries_over_only_to_its_own_optimizer():
    nago.fit(ARCH, plain_folder(), learning_rate=0.5, momentum=0.1, epochs=1, output="a", **QUICK)
    nago.fit("a", optimizer="adamw", epochs=1, output="b", **QUICK)
    assert stored("b")["settings"]["learning_rate"] < 0.01
    assert stored("b")["settings"]["momentum"] == 0.9


def test_a_study_is_not_trained_on_without_its_own_loss():
    study = nago.search(plain_folder(), loss=(loss := nn.MultiMarginLoss()), **SEARCH)
    with pytest.raises(nago.ConfigError, match="a loss of your own"):
        study.training_settings()
    assert study.training_settings(loss=loss)["loss"] is loss


def test_a_refinement_on_other_data_keeps_the_studys_limits():
    nago.search(plain_folder(), limits={"flops": 3e5}, output="s", **SEARCH)
    other = image_folder(Path("other"), size=(8, 8))
    refined = nago.refine("s", dataset=other, method="random", pool=2, trials=1, output="r", **QUICK)
    assert refined.manifest.limits == {"flops": 3e5}


def test_a_seed_gives_the_same_sample_however_its_latency_varies():
    settings = SEARCH | {"pins": {"top_n": 5, "mid_n": 1}, "max_params": 12_000, "limits": "latency=5", "output": "s"}
    nago.search(plain_folder(), latency=lambda _: 1, **settings)
    latencies = iter([9, 1, 1, 1])

    def sample():
        return nago.search("plain", latency=lambda _: next(latencies), **settings).sample(seed=7)[0]

    first = sample()
    assert first.origin["seed"] != 7
    assert sample() == first


def test_a_run_that_names_no_data_asks_for_them():
    nago.fit(ARCH, nago.load_dataset(plain_folder()), epochs=1, output="a", **QUICK)
    with pytest.raises(nago.ConfigError, match="Give --dataset"):
        nago.fit("a", init_from="a")


def test_a_search_that_starts_from_a_study_has_its_data_and_choices_and_resumes_without_it():
    nago.search(plain_folder(), augment="shift", image_size=16, output="a", **SEARCH)
    for trials in 1, 2:
        study = nago.search(start_from="a", output="b", **SEARCH | {"trials": trials})
        settings = study.manifest.settings
        assert (study.manifest.dataset_name, settings.recipe.augment, settings.shape["image_size"]) == (
            "plain",
            "shift",
            16,
        )
        assert study.training_settings()["augment"] == "shift"
        Path("a/study.json").unlink(missing_ok=True)


def test_refining_the_network_of_a_run_takes_its_data_and_choices():
    nago.fit(ARCH, plain_folder(), augment="shift", epochs=1, output="a", **QUICK)
    manifest = nago.refine("a", method="random", epochs=1, trials=1, pool=4, output="r", **QUICK).manifest
    assert (manifest.dataset_name, manifest.settings.recipe.augment) == ("plain", "shift")


def test_weights_take_the_scaling_of_their_inputs_and_numbers_with_them():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 16)) + rng.normal(size=(900, 1))
    y = 100 + 10 * x.mean(1)
    old = nago.Dataset.from_arrays(x[:400], y[:400], target="number")
    is_new = (np.arange(900) >= 400) & (y > 105)
    new = nago.Dataset.from_arrays(x[is_new], y[is_new], target="number")
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 1))
    nago.fit(model, old, epochs=20, optimizer="sgd", learning_rate=0.02, output="a", **QUICK)
    still = {"epochs": 1, "optimizer": "sgd", "learning_rate": 1e-9, **QUICK}
    fresh = nn.Sequential(nn.Flatten(), nn.Linear(16, 1))
    assert nago.fit(fresh, new, init_from="a", output="b", **still).metrics["test_r2"] > 0.95
    assert nago.fit(model, new, **still).metrics["test_r2"] > 0.95
    assert [stored("b")[key] for key in ("mean", "std", "units")] == [
        stored("a")[key] for key in ("mean", "std", "units")
    ]

    scored = nago.fit(copy.deepcopy(model), new, **still).metrics
    assert scored["test_loss"] == pytest.approx((scored["test_rmse"] / new.train.labels[new.train.rows].std()) ** 2)

    other_units = nago.Dataset.from_arrays(x[is_new], 1000 * y[is_new], target="number")
    nago.fit(fresh, other_units, init_from="a", output="c", **still)
    assert stored("c")["units"][0][0] > 1e5


@pytest.mark.parametrize("mode", ["backbone in eval", "all in eval", "statistics alone"])
def test_what_is_frozen_stays_frozen(mode):
    backbone = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout())
    model = nn.Sequential(backbone, nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 10))
    backbone.requires_grad_(mode == "statistics alone")
    (model if mode == "all in eval" else backbone).eval()
    nago.fit(model, epochs=2, train_size=200, val_size=50, **QUICK)
    assert (backbone[1].running_mean == 0).all() and (backbone[1].running_var == 1).all()
    assert model[1].running_mean.abs().min() > 0


def test_a_baseline_over_the_limits_is_marked_wherever_it_is_shown(cli):
    study = nago.search(plain_folder(), limits={"params": 3000}, baselines="speedrun", output="s", **SEARCH)
    assert "params" in study.baselines()[0]["over_limits"]
    assert "speedrun is over your limits" in cli("status", "s").stdout
    assert any("speedrun is over your limits" in note for note in nago.report("s").notes)


def test_training_a_study_at_another_size_keeps_its_limits_until_they_are_lifted(cli):
    nago.search(plain_folder(), limits={"flops": 2e5}, output="s", **SEARCH)
    words = "train", "s", "--max-params=50k", "--epochs=1", "--no-compile", "--json"
    assert json.loads(cli(*words, "--output=a").stdout)["flops"] <= 2e5
    assert json.loads(cli(*words, "--limit=flops=none", "--output=b").stdout)["flops"] > 4e5


def milliseconds(model):
    return sum(weight.numel() for weight in model.parameters()) / 1000


@pytest.mark.slow
def test_a_limit_on_latency_holds_for_the_very_network_that_trains_and_for_larger_samples():
    """A latency that differs from sample to sample, so that the wrong one would show."""

    def by_wiring(model):
        return 1 + 8 * (zlib.crc32(json.dumps(model.arch.to_dict()["nodes"]).encode()) % 2)

    settings = SEARCH | {"trials": 6, "pins": {"top_n": 4, "mid_n": 1}, "max_params": 8000}
    study = nago.search(plain_folder(), latency=by_wiring, limits={"latency": 5}, output="s", **settings)
    assert [by_wiring(nago.create_model(study.architecture(trial.id))) for trial in study.trials] == [1] * 6
    assert [by_wiring(nago.create_model(arch)) for arch in study.sample(6)] == [1] * 6
    timed = nago.search("plain", latency="test_defaults:milliseconds", limits={"latency": 5}, output="t", **SEARCH)
    with pytest.raises(nago.ConfigError, match="over the limit of 5"):
        timed.sample(max_params=50_000)
    assert timed.sample(max_params=50_000, limits="latency=none")[0].params > 5000


def program(folder, name, output, monkeypatch):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!{sys.executable}\nprint({output!r})\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("settings", "is_refused"),
    [
        ({}, True),
        ({"partition": "cpu,large"}, True),
        ({"partition": "cpu"}, False),
        ({"device": "cpu"}, False),
        ({"gpus": 1}, False),
        ({"sbatch": "gpus-per-task=1"}, False),
    ],
)
def test_slurm_jobs_without_gpus_are_refused_where_the_partition_has_some(settings, is_refused, tmp_path, monkeypatch):
    program(tmp_path / "bin", "sinfo", "cpu (null)\nmain* gpu:a100:4(S:0-1)\nlarge tmp:9,gpu:8", monkeypatch)
    if is_refused:
        with pytest.raises(nago.ConfigError, match="--gpus 1, or --device cpu"):
            nago.plan_search(engine="slurm", estimate=False, **settings)
    else:
        assert nago.plan_search(engine="slurm", estimate=False, **settings)["engine"]


def test_a_card_that_pytorch_does_not_see_is_refused_for_training_only(tmp_path, monkeypatch):
    nago.fit(DIGITS_ARCH, epochs=1, train_size=100, output="run", **QUICK)
    program(tmp_path / "bin", "nvidia-smi", "GPU 0: Some card (UUID: GPU-1)", monkeypatch)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for work in lambda: nago.fit(DIGITS_ARCH, epochs=1), lambda: nago.search(trials=1, output="s"):
        with pytest.raises(nago.ConfigError, match=r"does not see it.*--device cpu"):
            work()
    assert not Path("s").exists()
    assert nago.evaluate("run")["test_images"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.training_device("auto").type == "cpu"


@pytest.mark.parametrize("limit", ["cgroup 1", "cgroup 2", "slurm", "ulimit"])
def test_arrays_that_a_size_would_take_beyond_the_jobs_memory_are_refused(limit, tmp_path, monkeypatch):
    np.savez("d.npz", x_train=np.random.default_rng(0).random((300, 8, 8)), y_train=np.arange(300) % 2)
    used = psutil.Process().memory_info()
    if limit == "slurm":
        monkeypatch.setenv("SLURM_MEM_PER_NODE", str(used.rss // 2**20 + 100))
    elif limit == "ulimit":
        monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (used.vms + 10**8, resource.RLIM_INFINITY))
    else:
        line, name = {
            "1": ("7:memory:/job/step", "memory/job/memory.limit_in_bytes"),
            "2": ("0::/job/step", "job/memory.max"),
        }[limit[-1]]
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(str(used.rss + 10**8))
        (tmp_path / "cgroup").write_text(f"3:cpu:/\n{line}\n")
        monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
        monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    with pytest.raises(nago.ConfigError, match=r"would take 4\.69 GiB.*--image-size"):
        nago.load_dataset("d.npz", image_size=2048)
    assert nago.load_dataset("d.npz", image_size=16).image_size == 16


def test_the_baselines_whitening_is_fitted_to_the_training_images():
    """Its first layer then gives uncorrelated channels, which no random filters do."""
    model = nago.fit("speedrun", epochs=1, **QUICK).model
    data = nago.load_dataset("digits")
    images, _ = next(nago.Batches(data.train, 8, *data.normalisation, torch.device("cpu")).in_order(1000))
    first = next(part for part in model.modules() if isinstance(part, nn.Conv2d))
    with torch.no_grad():
        maps = nn.functional.conv2d(images, first.weight).transpose(0, 1).flatten(1)
    half = maps[: len(maps) // 2]
    torch.testing.assert_close(half @ half.T / half.shape[1], torch.eye(len(half)), atol=0.1, rtol=0)


def test_a_class_whose_training_inputs_are_all_copies_of_test_inputs_is_named():
    x = np.random.default_rng(0).integers(256, size=(9, 8, 8, 3), dtype=np.uint8)
    y = np.array(["ant", "bee", "cat"]).repeat(3)
    data = nago.Dataset.from_arrays(x, y, x[6:], y[6:])
    assert data.describe()[-1] == "No training input is left of cat."
