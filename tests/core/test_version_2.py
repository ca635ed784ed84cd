"""Work that NAGO 0.3 stored for a user's own data. expected.json says how that release went on with it."""

import json
import math
import shutil
from pathlib import Path

import onnx
import pytest
from clocks import counted_time
from helpers import FIXTURES
from PIL import Image
from probes import OWN_DATA, folder_with_copies, own_data

import nago

STORED = FIXTURES / "version-2" / "own-data"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _stored_work(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    folder_with_copies()
    own_data()


@pytest.mark.parametrize("name", OWN_DATA)
def test_a_run_resumes_and_scores_with_its_split_its_flips_and_its_crop(name):
    source, reading = OWN_DATA[name]
    data = source() if callable(source) else source
    found = [
        nago.fit(f"{name}-run/architecture.json", data, output=output, **reading, **EXPECTED["fit"]).metrics
        for output in (f"{name}-stopped", f"{name}-run")
    ]
    for run in f"{name}-stopped", f"{name}-run":
        found.append(nago.evaluate(run, data if callable(source) else None, precision="float32"))
    assert [one["test_images"] for one in found] == [EXPECTED[name]["test_images"]] * 4
    assert [one["test_loss"] for one in found] == pytest.approx([EXPECTED[name]["test_loss"]] * 4, rel=1e-3)


def test_a_run_that_cropped_is_scored_so_on_new_images():
    Path("new/test/ant").mkdir(parents=True)
    Image.open("oblong/ant/04.bmp").rotate(180).save("new/test/ant/a.png")
    probability = nago.predict("oblong-run", "new/test/ant/a.png")[0]["top"]["ant"]
    assert nago.evaluate("oblong-run", "new", precision="float32")["test_loss"] == pytest.approx(
        -math.log(probability), 1e-5
    )


def test_a_run_that_cropped_predicts_and_exports_so():
    assert nago.predict("oblong-run", "oblong/ant/04.bmp")[0]["top"] == pytest.approx(
        EXPECTED["oblong"]["predicted"], 1e-4
    )
    assert "centre_crop" in {entry.key for entry in onnx.load(nago.export("oblong-run", "m.onnx")).metadata_props}


@pytest.mark.parametrize("by", ["folder", "call"])
def test_a_study_goes_on_as_it_would_have(by):
    if by == "folder":
        study = nago.resume("copies-study", trials=2)
    else:
        study = nago.search("copies", output="copies-study", trials=2, **EXPECTED["search"])
    assert [trial.metrics["val_loss"] for trial in study.trials] == pytest.approx(EXPECTED["val_loss"], rel=1e-3)


@pytest.mark.slow
def test_an_auto_that_was_stopped_after_its_search_ends_on_its_split():
    searched = nago.load_study("auto/search").trials
    result = nago.auto("copies", output="auto", **EXPECTED["auto"])
    assert nago.load_study("auto/search").trials == searched
    assert (result.metrics["searched"], result.metrics["test_images"]) == (True, EXPECTED["copies"]["test_images"])


@pytest.mark.parametrize("steps", [(), ("final", "seconds")], ids=["finished", "stopped in its final training"])
def test_a_finished_auto_keeps_its_network_and_shows_all_its_contenders(steps):
    stored = json.loads(Path("auto-finished/auto.json").read_text())
    old = dict(stored["steps"])
    Path("auto-finished/auto.json").write_text(
        json.dumps(stored | {"steps": {key: old[key] for key in old if key not in steps}})
    )
    weights = Path("auto-finished/final/weights.safetensors").read_bytes()
    result = nago.auto("copies", output="auto-finished", **stored_settings(stored))
    shown = nago.report("auto-finished").tables["contenders"].query("round == 'finalists'")
    assert Path("auto-finished/final/weights.safetensors").read_bytes() == weights
    assert result.test_accuracy == old["final"]["test_accuracy"]
    assert dict(zip(shown.name, shown.val_error, strict=True)) == {
        one["name"]: one["val_error"] for one in old["confirming"]
    }


@pytest.mark.slow
def test_with_more_hours_a_finished_auto_goes_on_and_keeps_its_earlier_network(monkeypatch):
    counted_time(monkeypatch)
    monkeypatch.setattr("nago.pipeline.race._search", lambda *_: None)
    stored = json.loads(Path("auto-finished/auto.json").read_text())
    weights = Path("auto-finished/final/weights.safetensors").read_bytes()
    result = nago.auto("copies", output="auto-finished", **stored_settings(stored) | {"max_hours": 0.04})
    assert Path("auto-finished/training/weights.safetensors").read_bytes() == weights
    assert Path("auto-finished/final/weights.safetensors").read_bytes() != weights
    assert result.metrics["test_images"] == EXPECTED["copies"]["test_images"]


def stored_settings(stored):
    return EXPECTED["auto"] | {"max_hours": stored["settings"]["max_hours"]}
