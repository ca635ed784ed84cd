"""A number and several labels, made from Fashion-MNIST, from `nago auto` to ONNX, on one core.

angle: by how many degrees a garment is turned, up to 60 either way. pair: which classes two garments side by side have.
The ONNX file is scored by scikit-learn, beside predicting the mean of the training targets.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from common import record
from PIL import Image
from sklearn import metrics

import nago

HOURS = 0.1
ROWS = {"train": 6_000, "test": 2_000}


def angles(split: nago.Split, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    degrees = rng.uniform(-60, 60, count)
    turned = [
        Image.fromarray(image).rotate(angle, Image.Resampling.BILINEAR)
        for image, angle in zip(split.array[:count, ..., 0], degrees, strict=True)
    ]
    return np.stack(turned)[:, None], degrees


def pairs(split: nago.Split, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    left, right = rng.permutation(len(split))[: 2 * count].reshape(2, count)
    images = np.concatenate([split.array[left], split.array[right]], axis=2)
    return images.transpose(0, 3, 1, 2), np.eye(10, dtype=bool)[[split.labels[left], split.labels[right]]].any(0)


def measure(task: str, fashion: nago.Dataset, folder: Path) -> dict[str, object]:
    make, target, figure, score = {
        "angle": (angles, "number", "test_rmse", metrics.root_mean_squared_error),
        "pair": (pairs, "labels", "test_mean_ap", metrics.average_precision_score),
    }[task]
    rng = np.random.default_rng(0)
    arrays = {}
    for part, count in ROWS.items():
        arrays[f"x_{part}"], arrays[f"y_{part}"] = make(getattr(fashion, part), count, rng)
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "data.npz", **arrays)
    result = nago.auto(folder / "data.npz", target=target, max_hours=HOURS, device="cpu", output=folder / "auto")

    session = onnxruntime.InferenceSession(result.output / "model.onnx")
    notes = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    normalised = (arrays["x_test"] / 255 - notes["mean"][0]) / notes["std"][0]
    [outputs] = session.run(None, {"images": normalised.astype(np.float32)})
    truth = arrays["y_test"]
    return {
        "figure": figure,
        "nago": result.metrics[figure],
        "onnx": float(score(truth, outputs)),
        "predicting_the_mean": float(score(truth, np.broadcast_to(arrays["y_train"].mean(0), truth.shape))),
    } | {key: result.metrics[key] for key in ("epochs", "params", "seconds", "verdict")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", help="Where Fashion-MNIST lies. Default: it is downloaded.")
    parser.add_argument("--output", type=Path, default=Path("runs/targets"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    fashion = nago.load_dataset("fashion-mnist", data_dir=args.data_dir)
    record("targets", {task: measure(task, fashion, args.output / task) for task in ("angle", "pair")})


if __name__ == "__main__":
    main()
