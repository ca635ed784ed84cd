"""Time the loader of photographs against torchvision's ImageFolder, and the index at ImageNet's size.

The images are made here. Their files are in the operating system's cache, so this measures decoding and not a disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import record, spread
from PIL import Image
from torchvision import datasets, transforms

import nago

WORKERS, BATCH, ROUNDS = 2, 32, 3
OPEN = """
import json, sys, time, nago
load, started = nago.load_dataset, time.perf_counter()
load(sys.argv[1], image_size=224, test=False)
peak = int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]) / 1024
print(json.dumps({"seconds": time.perf_counter() - started, "peak_mib": peak}))
"""


def photographs(root: Path, count: int, size: tuple[int, int], distinct: int = 32) -> Path:
    """Smooth colours with grain, which compress about as photographs do. Further files are links to the first."""
    rng, originals = np.random.default_rng(0), [root / f".{index}.jpg" for index in range(distinct)]
    root.mkdir()
    for path in originals:
        smooth = np.asarray(Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize(size))
        Image.fromarray((smooth + rng.normal(0, 8, smooth.shape)).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    classes = max(2, count // 1300)
    for part, files in ("train", count), ("val", classes):
        for index in range(files):
            folder = f"{root}/{part}/n{index % classes:08d}"
            if index < classes:
                os.makedirs(folder)
            os.link(originals[index % distinct], f"{folder}/n{index % classes:08d}_{index}.JPEG")
    return root


def rate(batches: Callable[[], Iterable[Any]], count: int = 24) -> float:
    """Images a second, from the start of an epoch."""
    started = time.perf_counter()
    images = sum(len(labels) for _, (_, labels) in zip(range(count), batches(), strict=False))
    return images / (time.perf_counter() - started)


def compare(root: Path, count: int) -> dict[str, Any]:
    started = time.perf_counter()
    data = nago.load_dataset(root, test=False)
    opening = time.perf_counter() - started
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.2),
    ]
    steps += [transforms.ToTensor(), transforms.Normalize(*data.normalisation)]
    folder = datasets.ImageFolder(root / "train", transforms.Compose(steps))
    theirs = torch.utils.data.DataLoader(folder, BATCH, shuffle=True, num_workers=WORKERS)
    ours = nago.Batches(data.train, 224, *data.normalisation, torch.device("cpu"), WORKERS)
    rates = [
        (rate(lambda: ours.shuffled(BATCH, "photo", 0, 0), count), rate(lambda: theirs, count)) for _ in range(ROUNDS)
    ]
    means = dict(zip(("nago", "image_folder"), np.mean(rates, axis=0).tolist(), strict=True))
    return {
        "times_as_fast": spread([a / b for a, b in rates]),
        "images_per_second": means,
        "first_opening_seconds": opening,
    }


def opening(root: Path) -> dict[str, Any]:
    command = [sys.executable, "-c", OPEN, str(root)]
    return {
        key: json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        for key in ("first", "again")
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "index"])
    part = parser.parse_args().part
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NAGO_CACHE"] = f"{scratch}/cache"
        if part == "speed":
            result = {
                "streamed, 500x375": compare(photographs(Path(scratch, "many"), 40_000, (500, 375)), 24),
                "cached, 1600x1200": compare(photographs(Path(scratch, "large"), 384, (1600, 1200)), 12),
            }
        else:
            result = {str(n): opening(photographs(Path(scratch, str(n)), n, (16, 12))) for n in (130_000, 1_300_000)}
    record(f"loader_{part}", result)
