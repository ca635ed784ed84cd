"""How many images of each set are taken for near copies, how many neighbouring frames are found, and how time grows.

Each SET has a folder for each class. Frames are made from the last set, by a camera that pans and dims.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from common import files_by_class, record
from PIL import Image
from sklearn.datasets import load_digits

import nago
from nago.data import near_copies

PER_CLASS, FRAMES = 1_000, 4


def clusters(images: list[Image.Image], classes: np.ndarray) -> np.ndarray:
    small = np.stack([near_copies.thumbnail(image.convert("RGB")) for image in images])
    return near_copies.clusters(np.arange(1, len(images) + 1, dtype=np.uint64), small, classes)


def alarms(images: list[Image.Image], classes: np.ndarray) -> dict[str, float]:
    _, places, sizes = np.unique(clusters(images, classes), return_inverse=True, return_counts=True)
    return {"images": len(images), "share": float(np.mean(sizes[places] > 1)), "largest": int(sizes.max())}


def found_frames(images: list[Image.Image], classes: np.ndarray, step: float) -> float:
    """The share of videos whose frames all stay together."""

    def frame(image: Image.Image, at: int) -> Image.Image:
        width, height = (0.8 * side for side in image.size)
        return image.crop((at * step * width, 0, (1 + at * step) * width, height)).point(lambda x: x * (1 - 0.03 * at))

    found = clusters([frame(image, at) for image in images for at in range(FRAMES)], classes.repeat(FRAMES))
    return float(np.mean(np.ptp(found.reshape(-1, FRAMES), axis=1) == 0))


def write_signals(folder: Path, count: int) -> Path:
    rows = np.column_stack([np.arange(count) % 5, np.random.default_rng(0).normal(size=(count, 100))])
    np.savetxt(folder / "a_TRAIN.tsv", rows, "%.5g", "\t")
    return folder


def write_sounds(folder: Path, count: int) -> Path:
    for index, samples in enumerate(np.random.default_rng(0).uniform(-1, 1, (count, 4_000))):
        (folder / str(index % 5)).mkdir(exist_ok=True)
        soundfile.write(folder / f"{index % 5}/{index}.wav", samples, 8_000)
    return folder


def write_images(folder: Path, count: int) -> Path:
    x = np.random.default_rng(0).integers(256, size=(count, 16, 16, 3), dtype=np.uint8)
    np.savez(folder / "a.npz", x=x, y=np.arange(count) % 5)
    return folder / "a.npz"


def load_seconds(write: Callable[[Path, int], Path], count: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        source = write(Path(scratch), count)
        started = time.process_time()
        nago.load_dataset(source)
        return time.process_time() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", metavar="NAME=SET")
    digits = load_digits()
    found: dict[str, Any] = {"Digits": alarms([Image.fromarray(15 * x) for x in digits.images], digits.target)}
    for name, folder in (text.split("=") for text in parser.parse_args().sets):
        listed = [(file, label) for label, own in enumerate(files_by_class(Path(folder))) for file in own[:PER_CLASS]]
        images, classes = [Image.open(file).convert("RGB") for file, _ in listed], np.array([one for _, one in listed])
        found[name] = alarms(images, classes)
    frames = {f"{step:.0%}": found_frames(images[::10], classes[::10], step) for step in (0.01, 0.03, 0.06)}
    sizes = {"UCR signals": (write_signals, 5_000), "WAV files": (write_sounds, 500), "Arrays": (write_images, 10_000)}
    load_seconds(write_sounds, 20)  # For the imports.
    loading = {name: {size: load_seconds(write, size) for size in (n, 10 * n)} for name, (write, n) in sizes.items()}
    record("near_copies", {"sets": found, "frames": frames, "loading": loading})
