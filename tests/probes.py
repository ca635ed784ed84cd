"""Images that carry their own number, and a probe that records what NAGO's networks are given."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import nago

TINY_SPACE = {
    "space": "hnag-small",
    "pins": {"top_n": 3, "mid_n": 1, "bottom_n": 3},
    "max_params": 3000,
    "device": "cpu",
    "precision": "float32",
    "compile": False,
}
TINY_FLAGS = ["--space", "hnag-small", "--pin", "top_n=3,mid_n=1,bottom_n=3", "--max-params", "3k", "--no-compile"]


def marked_image(number, label):
    """8x8 pixels. Red holds `number` in its first row, and a bright and a dark pixel below. Green shows `label`."""
    pixels = np.random.default_rng(number).integers(20, 60, (8, 8, 3), np.uint8)
    pixels[0, :, 0] = 255 * np.unpackbits(np.uint8(number))
    pixels[1, :2, 0] = 255, 0
    pixels[..., 1] += 60 * label
    return pixels


def write_marked(root, classes):
    """A folder for each class, with its numbered images. A number that comes again is a copy."""
    for label, (name, numbers) in enumerate(classes.items()):
        (Path(root) / name).mkdir(parents=True, exist_ok=True)
        for index, number in enumerate(numbers):
            Image.fromarray(marked_image(number, label)).save(Path(root) / name / f"{index:02d}.bmp")
    return Path(root)


def plain_folder(root="plain"):
    return write_marked(root, {"ant": range(20), "bee": range(20, 40)})


def folder_with_copies(root="copies"):
    """Each of eight ants comes three times, and the last class is rare."""
    return write_marked(root, {"ant": [*range(8)] * 3, "bee": range(20, 44), "cat": [50, 51]})


def folder_with_val(root="with-val"):
    """Numbers below 100 are for training, those from 100 for validation, and those from 200 for testing."""
    for part, first, count in ("train", 0, 10), ("val", 100, 3), ("test", 200, 4):
        write_marked(
            Path(root) / part, {"ant": range(first, first + count), "bee": range(first + 20, first + 20 + count)}
        )
    return Path(root)


def numbers_of(images):
    """Those of the images that are marked, however they were normalised."""
    found = []
    for red in images[:, 0].float():
        bright = red[0] == red[1, 0]
        if red[1, 0] > red[1, 1] and (bright | (red[0] == red[1, 1])).all():
            found.append(int(np.packbits(bright.numpy())[0]))
    return found


@dataclass
class Step:
    """A forward pass in training, and the weights that it was made with."""

    images: torch.Tensor
    outputs: tuple
    weights: torch.Tensor
    drop_rate: float


@dataclass
class Seen:
    steps: list = field(default_factory=list)
    scored: list = field(default_factory=list)
    logits: list = field(default_factory=list)

    @property
    def trained(self):
        return [number for step in self.steps for number in numbers_of(step.images)]

    def splits(self):
        return {"trained": sorted(set(self.trained)), "scored": sorted(set(self.scored))}

    def update(self, step):
        """What that step added to the weights."""
        return self.steps[step + 1].weights - self.steps[step].weights


@contextlib.contextmanager
def probe():
    seen = Seen()

    def record(module, inputs, output):
        if type(module).__name__ != "Network":
            return
        if not module.training:
            seen.scored += (numbers := numbers_of(inputs[0]))
            seen.logits += [output] if numbers else []
            return
        weights = [x.detach().flatten() for name, x in module.named_parameters() if not name.startswith("aux.")]
        outputs = tuple(x.detach().clone() for x in (output if isinstance(output, tuple) else [output]))
        seen.steps.append(Step(inputs[0].clone(), outputs, torch.cat(weights), float(module.drop_rate)))

    with torch.nn.modules.module.register_module_forward_hook(record):
        yield seen


def own_data():
    """Images of mixed shapes, and a table with what is refused today: a column of patients, and NA as a class."""
    for path in plain_folder("oblong").glob("*/*"):
        Image.open(path).resize((8 + int(path.stem) % 5, 8)).save(path)
    paths = sorted(plain_folder("ages").glob("*/*"))
    rows = [f"{path},{('0', '1', 'NA')[row % 3]},p{row // 2}\n" for row, path in enumerate(paths)]
    Path("ages.csv").write_text("path,label,patient\n" + "".join(rows))


def arrays():
    return nago.Dataset.from_arrays([marked_image(number, number % 2) for number in range(40)], np.arange(40) % 2)


OWN_DATA = {
    "copies": ("copies", {}),
    "oblong": ("oblong", {"image_size": 8}),
    "table": ("ages.csv", {}),
    "arrays": (arrays, {}),
}
"""What the runs in fixtures/version-2/own-data trained on."""
