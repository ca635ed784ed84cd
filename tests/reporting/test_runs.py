"""Reports and status on trained runs."""

import base64
import io
import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import DIGITS_ARCH, ROOT, TINY, image_folder
from PIL import Image
from sklearn.metrics import confusion_matrix
from test_answers import findings
from test_values import plots
from torch import nn

import nago

QUICK = {"epochs": 2, "device": "cpu", "compile": False}


def section(report, key):
    return re.findall(f'<section id="{key}">.*?</section>', report.files[0].read_text(), re.S)[0]


def pictures(report):
    found = re.findall('base64,(.*?)"', section(report, "mistakes"))
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(picture)))) for picture in found]


@pytest.fixture
def run():
    """A run on 300 digits, and what its predictions for 200 more give."""
    digits = nago.load_dataset("digits").train
    x, y = digits.images[:500, ..., 0], digits.labels[:500]
    np.savez("d.npz", x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y[300:])
    result = nago.fit(DIGITS_ARCH, "d.npz", val_size=50, output="run", precision="float32", **QUICK)
    predictions = nago.predict("run", x[300:], top=10)
    taken = np.array([one["label"] for one in predictions])
    right = np.array([one["top"][str(label)] for one, label in zip(predictions, y[300:], strict=True)])
    worst = [row for row in np.argsort(right) if taken[row] != y[300 + row]][:12]
    return SimpleNamespace(x=x, y=y, result=result, taken=taken, worst=worst)


def test_a_run_shows_the_mistakes_that_its_predictions_give(run):
    x, y, taken, worst = run.x, run.y, run.taken, run.worst
    report = nago.report("run", with_inputs=True)
    assert f"reaches {np.mean(taken == y[300:]):.2%} test accuracy" in findings(report)["In short"]
    table = report.tables["mistakes"]
    assert (table.row.tolist(), table.predicted.tolist()) == (worst, list(map(str, taken[worst])))
    assert np.array_equal(pictures(report), x[300:][worst])


def test_a_run_shows_its_confusions_and_curves(run):
    y, taken, result = run.y, run.taken, run.result
    report = nago.report("run", formats="pdf")
    cells = re.findall(r'rgba\(.*?\)">(\d+)<', section(report, "classes"))
    assert list(map(int, cells)) == confusion_matrix(y[300:], taken).ravel().tolist()
    curves = [trace["y"] for trace in plots(report, "training")[0]["data"]]
    assert curves == [[epoch[key] for epoch in result.history] for key in ("train_loss", "val_loss")]
    assert Path("run/report/classes-1.pdf").exists()


def test_status_shows_a_runs_curves_confusions_and_mistakes(run, cli):
    result, worst = run.result, run.worst
    shown = cli("status", "run").stdout
    assert all(text in shown for text in ("2 of 2 epochs", "validation loss", "true \\ predicted", f"row {worst[0]}: "))
    status = json.loads(cli("status", "run", "--json", "--watch").stdout)
    assert (status["state"], status["history"], status["result"]) == ("finished", result.history, result.metrics)


def test_mistakes_keep_their_rows_but_get_no_pictures_once_the_data_have_changed(run):
    x, y, worst = run.x, run.y, run.worst
    np.savez("d.npz", x_train=x[:300], y_train=y[:300], x_test=x[300:][::-1], y_test=y[300:][::-1])
    changed = nago.report("run", with_inputs=True)
    assert not pictures(changed) and "test split has changed" in changed.notes[0]
    Path("d.npz").unlink()
    assert nago.report("run").tables["mistakes"].row.tolist() == worst


@pytest.mark.parametrize("size", [12, pytest.param(72, marks=pytest.mark.slow)])
def test_a_wrong_label_is_the_worst_mistake_and_its_file_is_named(size, cli):
    for split in "train", "test":
        image_folder(Path("images", split), size=(size + (split == "test"),) * 2)
    Path("images/test/red/4.png").rename("images/test/blue/odd <one>.png")
    Path("images/test/blue/0.png").write_bytes(b"broken")
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    for parameter in module.parameters():  # Twelve steps cannot undo every random start.
        nn.init.zeros_(parameter)
    nago.fit(module, "images", image_size=size, output="run", optimizer="sgd", **QUICK | {"epochs": 12})
    report = nago.report("run", with_inputs=True)
    assert report.tables["mistakes"][["file", "true", "predicted"]].values.tolist() == [
        ["blue/odd <one>.png", "blue", "red"]
    ]
    assert pictures(report)[0].mean((0, 1)).argmax() == 0
    assert "odd &lt;one&gt;.png" in section(report, "mistakes")
    assert not pictures(nago.report("run"))
    cli("report", "run", "--with-inputs")
    assert pictures(report)


def run_on_signals(target):
    """Its targets, its predictions, its report and its worst mistake."""
    x = np.random.default_rng(0).normal(size=(90, 2, 24))
    y = x.mean(2) > 0 if target == "labels" else x.mean(2) * [1, 100]
    np.savez("d.npz", x_train=x[:60], y_train=y[:60], x_test=x[60:], y_test=y[60:])
    arch = TINY.sample(0, image_size=(1, 24), channels=2, classes=2)
    nago.fit(arch, "d.npz", target=target, layout="ncl", output="run", **QUICK)
    predictions = nago.predict("run", x[60:], layout="ncl")
    found = np.array([list((one.get("numbers") or one["probabilities"]).values()) for one in predictions])
    report = nago.report("run", with_inputs=True)
    return y, found, report, report.tables["mistakes"].iloc[0]


@pytest.mark.parametrize("target", ["labels", "number"])
def test_several_labels_and_numbers_have_mistakes_of_their_kind(target):
    y, found, report, first = run_on_signals(target)
    if target == "labels":
        assert first.row == np.where(y[60:], found, 1 - found).prod(1).argmin()
        assert len(first.missed) == np.sum(y[60 + first.row] & (found[first.row] <= 0.5))
        assert plots(report, "classes")[0]["data"][0]["x"] == report.tables["classes"].average_precision.tolist()
    else:
        assert first.row == np.square((found - y[60:]) / y[:60].std(0)).sum(1).argmax()
        assert first.true in y[60 + first.row]
        groups = plots(report, "classes")[1]["data"][1]
        order = np.argsort(y[60:, 1]).reshape(10, 3)
        assert groups["y"] == pytest.approx(found[order, 1].mean(1), abs=1e-2)


@pytest.mark.parametrize("target", ["labels", "number"])
def test_signals_are_drawn_on_request_and_called_signals(cli, target):
    *_, report, first = run_on_signals(target)
    assert section(report, "mistakes").count("<polyline") == 2 * len(report.tables["mistakes"])
    assert "<polyline" not in section(nago.report("run"), "mistakes")
    assert "30 test signals" in findings(report)["How sure it is"]
    assert f"row {first.row}: " in cli("status", "run").stdout


@pytest.mark.parametrize("target", ["labels", "number"])
def test_the_offered_command_adds_a_baseline_for_any_target(cli, target):
    *_, report, _ = run_on_signals(target)
    cli(*shlex.split(report.tables["answer"].command.dropna().item())[1:])
    assert "the baseline speedrun" in findings(nago.report("run"))["In short"]


@pytest.mark.parametrize("release", ["version-1", "version-2"])
def test_runs_of_earlier_releases_open_and_stay_as_they_were(cli, release):
    for name in "run", "stopped-run":
        shutil.copytree(ROOT / "tests/fixtures" / release / name, name)
    before = Path("run/metrics.json").read_text()
    accuracy = json.loads(before)["result"]["test_accuracy"]
    report = nago.report("run", with_inputs=True)
    assert f"{accuracy:.2%} test accuracy" in findings(report)["In short"]
    assert len(pictures(report)) == 12 and len(report.tables["classes"]) == 10
    assert Path("run/metrics.json").read_text() == before
    assert f"Test accuracy {accuracy:.2%}" in cli("status", "run").stdout
    assert "After 1 of 2 epochs, the network has stopped" in findings(nago.report("stopped-run"))["In short"]
    assert "stopped" in cli("status", "stopped-run", "--watch").stdout


def test_several_runs_get_their_mean_and_arrays_need_no_file(cli):
    rng = np.random.default_rng(0)
    data = nago.Dataset.from_arrays(rng.integers(256, size=(300, 8, 8), dtype=np.uint8), np.arange(300) % 30)
    summary = nago.fit_many([TINY.sample(seed, 8, 1, 30) for seed in (0, 1)], data, output="runs", **QUICK)
    report = nago.report("runs", with_inputs=True)
    assert report.files == [Path("runs/report.html")]
    assert f"mean test accuracy of {summary['test_accuracy']:.2%}" in report.tables["answer"].answer[0]
    assert "the 20 of 30 classes that are confused most" in section(report, "classes")
    assert "arrays from Python" in report.notes[0] and len(report.tables["mistakes"]) == 24
    assert [one["state"] for one in json.loads(cli("status", "runs", "--json").stdout)["runs"]] == ["finished"] * 2
    assert "there is none" in cli("report", "runs", "--format", "hpbandster", status=2).stderr


def test_a_run_that_still_trains_says_so():
    seen = []

    def look(epoch):
        seen.append(findings(nago.report("run"))["In short"])

    nago.fit(DIGITS_ARCH, train_size=100, output="run", on_epoch=look, **QUICK)
    assert seen[0] == "After 1 of 2 epochs, the network is still training."
