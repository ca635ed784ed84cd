import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import ConfigSpace as CS
import numpy as np
import torch
from PIL import Image

import nago
from nago.methods.registry import KEYS, METHODS
from nago.models.baselines import find_model
from nago.models.trunk import measured_trunk
from nago.study import journal

ROOT = Path(__file__).parent.parent
TINY = nago.Generator(nago.WS(3, 2, 0.5), nago.ER(1, 0.5), nago.WS(3, 2, 0.5), max_params=6000)
VARIED = nago.Generator(
    *(nago.WS(4, 4, 0.5), nago.ER(2, 0.5), nago.WS(4, 4, 0.5)),
    max_params=30_000,
    ops="conv3x3=3,conv1x1=1,conv3x1=1,pool3x3=1",
    separable=0.3,
    top_merge="sum,concat",
    bottom_merge="sum,concat,attention",
)
DIGITS_ARCH = TINY.sample(0, image_size=8, channels=1)
SMALL_SEARCH = {
    "space": "hnag-small",
    "pins": {"top_n": 3, "mid_n": 1},
    "max_params": 6000,
    "train_size": 200,
    "val_size": 50,
    "batch_size": 50,
    "device": "cpu",
}
SMALL_FLAGS = [
    *("--space", "hnag-small", "--pin", "top_n=3,mid_n=1", "--max-params", "6k", "--train-size", "200"),
    *("--val-size", "50", "--batch-size", "50", "--device", "cpu"),
]
OF_GENERATORS = [name for name, method in METHODS.items() if KEYS in method.searches]
FIXTURES = ROOT / "tests" / "fixtures"
VERSION_1, VERSION_2 = (FIXTURES / name / "run" for name in ("version-1", "version-2"))
"""Runs of the two earlier releases, for `splits_of`."""
NAGO = [sys.executable, "-m", "nago"]


def plane():
    return CS.ConfigurationSpace({"x": (0.0, 1.0), "y": (0.0, 1.0)})


def bowl(config, budget, seed):
    return {"error": (config["x"] - 0.3) ** 2 + (config["y"] - 0.6) ** 2}


def python(code, *args, **options):
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def image_folder(root, classes=("blue", "red"), count=10, size=(12, 12)):
    """A class folder for each colour name, of images in that colour with some noise."""
    rng = np.random.default_rng(0)
    for name in classes:
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = np.asarray(Image.new("RGB", size, name)) * 0.8 + rng.integers(50, size=(*size[::-1], 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


def standardised(model, inputs):
    """What the module takes for the raw `inputs` of its ONNX file."""
    mean, std = (torch.tensor(one).view(-1, *[1] * (inputs.ndim - 2)) for one in (model.mean, model.std))
    return (inputs - mean) / std


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def create_baseline(name, *arguments, **options):
    return find_model(name).build(*arguments, **options)


def few_cifar_images():
    for split in "train", "test":
        for source in Path(os.environ["NAGO_CIFAR10"], split).iterdir():
            Path("few", split, source.name).mkdir(parents=True)
            for file in sorted(source.iterdir())[:30]:
                shutil.copy(file, Path("few", split, source.name))
    return "few"


def saved_weights(architecture, folder="weights", deviation=0.2, change=lambda model: None):
    """A folder with random weights for one of timm's networks."""
    import timm

    model = timm.create_model(architecture, pretrained_cfg_overlay={"license": "mit", "mean": (0.1, 0.2, 0.6)})
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=deviation)
    change(model)
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return folder


def trunk_network(folder, cut=2, side=32):
    """A small network for two classes, on the weights in `folder`."""
    trunk = measured_trunk(find_model(str(folder)).pretrained, cut, (3, side, side))
    return nago.TrunkGenerator(trunk, max_params=trunk.params + 200 * trunk.width).sample(classes=2)


def rewrite_journal(study, change):
    """Store each event of a study as `change` makes it."""
    path = Path(study, journal.JOURNAL)
    events = journal.Writer(path).events
    path.unlink()
    writer = journal.Writer(path)
    for event in events:
        writer.append(change(event))
