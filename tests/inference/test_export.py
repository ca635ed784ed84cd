"""An exported file is checked, stands alone, and serves wherever its run does."""

import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torchvision
from helpers import DIGITS_ARCH, ROOT, image_folder, python
from PIL import Image, ImageCms
from torch import nn

import nago
from nago.inference import graph

exporting = importlib.import_module("nago.inference.export")


def small(channels, outputs):
    return nn.Sequential(
        nn.Conv2d(channels, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, outputs)
    )


def scripted(script, *paths):
    return subprocess.run(
        [sys.executable, script, *paths], check=True, capture_output=True, text=True
    ).stdout.splitlines()


def assert_agrees(lines, rows):
    assert [line.split()[0] for line in lines] == [row["class"] for row in rows]
    shares = [float(line.split()[1].rstrip("%")) / 100 for line in lines]
    assert shares == pytest.approx([row["probability"] for row in rows], abs=6e-4)


@pytest.fixture
def run():
    """It is unsure of itself, so any change of an input shows in its probabilities."""
    image_folder(Path("data"), ["blue", "red", "gray"], count=20)
    nago.fit("speedrun", "data", epochs=2, augment="none", output="run")
    return "run"


def test_the_figures_are_those_of_the_file_on_raw_pixels(run, cli):
    found = json.loads(cli("export", run, "--output=m.onnx", "--json").stdout)
    test = nago.load_dataset("data").test
    pixels = (test.array[test.rows] / 255).transpose(0, 3, 1, 2).astype(np.float32)
    session = onnxruntime.InferenceSession("m.onnx")
    accuracy = (session.run(None, {"images": pixels})[0].argmax(1) == test.labels[test.rows]).mean()
    assert (found["bytes"], found["test_accuracy"], found["agreement"]) == (Path("m.onnx").stat().st_size, accuracy, 1)
    notes = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert (notes["mean"], notes["std"]) == ([0, 0, 0], [1, 1, 1])
    assert str(Path.cwd()).encode() not in Path("m.onnx").read_bytes()
    onnx.checker.check_model("m.onnx", full_check=True)


def test_without_its_data_a_run_is_exported_unscored_but_not_in_int8(run, cli):
    shutil.move("data", "moved")
    found = json.loads(cli("export", run, "--json").stdout)
    assert (found["test_accuracy"], found["agreement"]) == (None, None)
    assert "calibrated on training inputs" in cli("export", run, "--int8", status=2).stderr
    found = json.loads(cli("export", run, "--int8", "--dataset=moved", "--json").stdout)
    assert found["int8"] and found["test_images"] == nago.evaluate(run, "moved")["test_images"]


def test_a_file_that_standardises_wrongly_is_not_written(run, monkeypatch):
    standalone = graph.standalone
    monkeypatch.setattr(graph, "standalone", lambda network, scaling, *more: standalone(network, None, *more))
    with pytest.raises(nago.ConfigError, match="outputs are off by"):
        nago.export(run, "m.onnx")
    assert not list(Path().glob("m.onnx*"))


def test_a_file_over_a_limit_is_not_written(run, cli):
    size = nago.export(run, "first.onnx").stat().st_size
    cli("export", run, "--output=fits.onnx", f"--limit=bytes={size}", "--limit=latency=1000")
    assert "Give --int8" in cli("export", run, "--output=m.onnx", f"--limit=bytes={size - 1}", status=2).stderr
    assert "latency" in cli("export", run, "--output=m.onnx", "--limit=latency=1e-5", status=2).stderr
    assert not Path("m.onnx").exists()


def test_eval_and_predict_take_the_file_wherever_it_is_copied(run, cli):
    Path("elsewhere").mkdir()
    copy = shutil.copy(nago.export(run, "m.onnx"), "elsewhere")
    scored, expected = json.loads(cli("eval", copy, "--json").stdout), nago.evaluate(run, precision="float32")
    assert scored["test_images"] == expected["test_images"]
    assert scored["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-4)
    rows = json.loads(cli("predict", copy, "data/red", "--json").stdout)
    assert [row["probability"] for row in rows] == pytest.approx(
        [row["probability"] for row in nago.predict(run, "data/red")], abs=1e-5
    )


def test_a_file_without_its_run_is_never_scored_on_its_training_inputs(run):
    expected = nago.evaluate(run)["test_images"]
    nago.export(run, "m.onnx")
    shutil.rmtree(run)
    assert nago.evaluate("m.onnx", "data")["test_images"] == expected
    Path("data/red/0.png").unlink()
    image_folder(Path("more"), ["red"], count=40, size=(13, 12))
    shutil.move("more/red", "data/red/more")
    with pytest.raises(nago.ConfigError, match="may hold some of them"):
        nago.evaluate("m.onnx", "data")


@pytest.mark.parametrize(("content", "message"), [(b"", "cannot load"), (b"\x08junk" * 9, "cannot load")])
def test_a_damaged_file_is_refused(content, message, cli):
    Path("m.onnx").write_bytes(content)
    assert message in cli("eval", "m.onnx", status=2).stderr


def awkward_images():
    rng = np.random.default_rng(0)
    colour = Image.fromarray(rng.integers(256, size=(9, 7, 3), dtype=np.uint8)).resize((90, 70))
    levels = np.asarray(colour.convert("L"))
    clear = colour.convert("RGBA")
    clear.putalpha(colour.convert("L"))
    turned = Image.Exif()
    turned[274] = 6
    lab = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    saved = {
        "clear.png": (clear, {}),
        "grey and clear.png": (clear.convert("LA"), {}),
        "palette.png": (colour.convert("P"), {"transparency": 0}),
        "deep.png": (Image.fromarray(levels.astype(np.uint16) * 257), {}),
        "float.tiff": (Image.fromarray(levels.astype(np.float32) / 255), {}),
        "bits.png": (colour.convert("1"), {}),
        "turned.jpg": (colour, {"exif": turned}),
        "turned.tiff": (colour, {"exif": turned}),
        "print.jpg": (colour.convert("CMYK"), {}),
        "unfit profile.png": (colour, {"icc_profile": lab}),
    }
    for name, (image, options) in saved.items():
        image.save(name, **options)
    return list(saved)


def test_the_script_agrees_with_predict_on_awkward_images(run):
    names = awkward_images()
    nago.export(run, "m.onnx")
    assert_agrees(scripted("m.onnx.py", *names), nago.predict(run, names))


def test_the_script_agrees_for_grey_arrays_and_for_deep_grey_files():
    names = awkward_images()
    nago.fit(DIGITS_ARCH, epochs=1, output="grey")
    nago.export("grey", "grey.onnx")
    assert_agrees(scripted("grey.onnx.py", *names), nago.predict("grey", names))
    rng = np.random.default_rng(0)
    for index in range(20):
        Path("data", str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(4096, size=(9, 9), dtype=np.uint16)).save(f"data/{index % 2}/{index}.png")
    nago.fit("speedrun", "data", epochs=2, image_size=6, output="deep")
    nago.export("deep", "deep.onnx")
    assert_agrees(scripted("deep.onnx.py", "data/0/0.png"), nago.predict("deep", "data/0/0.png"))


@pytest.mark.parametrize(
    ("shape", "layout", "kind", "offset", "size"),
    [
        ((3, 10, 10), "nchw", np.uint8, 0, 6),
        ((10, 10), "nhw", np.float32, -40, 6),
        ((20, 2), "nlc", np.int16, 0, None),
        ((20,), "nl", np.float64, 1.7e9, None),
    ],
)
def test_the_script_and_the_file_agree_with_the_run_on_arrays(shape, layout, kind, offset, size):
    x = (np.random.default_rng(0).uniform(0, 255, (40, *shape)) + offset).astype(kind)
    np.savez("data.npz", x=x, y=np.arange(40) % 2)
    nago.fit("speedrun", "data.npz", layout=layout, image_size=size, epochs=2, output="run")
    nago.export("run", "m.onnx")
    np.save("rows.npy", x[:3])
    np.save("one.npy", x[3])
    expected = nago.predict("run", x[:4])
    assert_agrees(scripted("m.onnx.py", "rows.npy", "one.npy"), expected)
    found = nago.predict("m.onnx", x[:4])
    assert [row["probability"] for row in found] == pytest.approx([row["probability"] for row in expected], abs=1e-5)


def test_the_script_gives_labels_and_numbers():
    x = np.random.default_rng(0).normal(size=(40, 20))
    for target, y in ("labels", x[:, :3] > 0), ("number", 1000 + 50 * x[:, :2]):
        nago.fit("speedrun", nago.Dataset.from_arrays(x, y, target=target), epochs=2, output=target)
        nago.export(target, f"{target}.onnx")
    np.save("rows.npy", x[:5])
    assert scripted("labels.onnx.py", "rows.npy") == [";".join(row["labels"]) for row in nago.predict("labels", x[:5])]
    numbers = [list(map(float, line.split())) for line in scripted("number.onnx.py", "rows.npy")]
    np.testing.assert_allclose(numbers, [list(row["numbers"].values()) for row in nago.predict("number", x[:5])], 1e-5)


def test_the_tutorial_has_the_script_and_it_runs_a_file_that_onnxruntime_has_quantised(run):
    [script] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    assert script == exporting.SCRIPT.read_text().replace('__file__.removesuffix(".py")', '"runs/auto/model.onnx"')
    Path("runs/auto").mkdir(parents=True)
    nago.export(run, "m.onnx")
    python("from onnxruntime import quantization as q; q.quantize_dynamic('m.onnx', 'runs/auto/model.onnx')")
    assert python(script, "data/red/0.png").split()[0] in ("blue", "red", "gray")


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = self.encoder(x)
        return self.attention(x, x, x, need_weights=False)[0].mean(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (Attending, (5, 8)),
        (lambda: nn.Sequential(nn.RMSNorm(8), nn.Flatten()), (5, 8)),
        (lambda: nn.Sequential(torchvision.models.alexnet().features[:3], nn.AdaptiveAvgPool2d(6)), (3, 32, 32)),
    ],
)
def test_what_the_tracer_lacks_is_exported_all_the_same(build, shape, capfd):
    model, inputs = build().eval(), torch.randn(4, *shape)
    [outputs] = onnxruntime.InferenceSession(nago.export(model, "m.onnx", shape=shape)).run(
        None, {"images": inputs.numpy()}
    )
    np.testing.assert_allclose(outputs, model(inputs).detach(), atol=1e-4)
    assert capfd.readouterr() == ("", "")
    assert b"site-packages" not in Path("m.onnx").read_bytes()


def test_a_failure_takes_three_lines(capfd):
    class Eigenvalues(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x)

    with pytest.raises(nago.ConfigError, match="cannot be exported") as caught:
        nago.export(Eigenvalues(), "m.onnx", shape=(4, 4))
    assert len(str(caught.value).splitlines()) == 3 and len(str(caught.value)) < 600
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("name", "options"), [("test_resnet", {"drop_rate": 0.1}), ("test_vit", {"img_size": 32})])
def test_the_run_of_a_module_of_timm_predicts_and_exports_without_the_module(name, options):
    data = image_folder(Path("data"), size=(32, 32))
    trained = nago.fit(timm.create_model(name, num_classes=2, **options), data, epochs=1, output="run").model
    expected = [row["probability"] for row in nago.predict(trained, "data/red")]
    for model in "run", nago.export("run", "m.onnx"):
        assert [row["probability"] for row in nago.predict(model, "data/red")] == pytest.approx(expected, abs=1e-4)


def test_a_module_of_timm_that_was_changed_is_not_mistaken_for_the_original():
    module = timm.create_model("test_resnet", num_classes=2)
    module.act1 = nn.Tanh()
    nago.fit(module, image_folder(Path("data"), size=(32, 32)), epochs=1, output="run")
    with pytest.raises(nago.ConfigError, match="a module of your own"):
        nago.predict("run", "data/red")
